"""Fit seeded problems through the public API, and check them against an independent reference.

    python tests/fuzz_solver.py START STOP [--jobs N] [--cache FILE]

It prints a line for each failure, and exits with status 1 if there is any. The kinds of failure:

silent_miss         no warning, and the relative gap exceeds `tol` beyond rounding
gap_too_small       `dual_gap_` is below the relative gap beyond rounding, or is NaN
gap_above_tol       no warning, and `dual_gap_` exceeds `tol`
unexpected_warning  a ConvergenceWarning other than separation, at the default `max_iter`
separation_missed   the linear program finds separation, and the fit does not warn of it
separation_false    the fit warns of separation, and the linear program finds none
infeasible          a coefficient is outside its bounds, or is not finite
exception           the library raised
"""

import argparse
import json
import sys
import time
import warnings
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from support.solver_problems import generate_problem
from support.solver_reference import (
    FitProblem,
    compute_objective,
    compute_rounding_error,
    compute_solution,
    is_separated,
)

import logit_kernels as lk

TOLERANCE = 1e-6  # The library's default `tol`.
MAX_CERTIFIED_UNPENALIZED_COUNT = 6000  # Above it, `dual_gap_` may be NaN.
VANISHED_OBJECTIVE = 2e-11  # Relative to the total weight.
SEPARATION_PREFIX = "Perfect separation"


@dataclass(frozen=True, eq=False)
class FittedPoint:
    """One solution from the library. `dual_gap` is None if the library does not report it."""

    label: str
    problem: FitProblem
    coef: np.ndarray
    intercept: np.ndarray
    dual_gap: float | None
    n_iter: int | None


@dataclass
class PointResult:
    """The checks of one `FittedPoint`. The gaps and the allowance are relative."""

    label: str
    dual_gap: float | None
    n_iter: int | None
    true_gap: float = np.nan
    rounding_allowance: float = np.nan
    is_separated: bool | None = None  # None if the linear program failed.
    failures: list[str] = field(default_factory=list)


@dataclass
class SeedResult:
    """The checks of one seed. `references` is its cache entry, keyed by `_compute_cache_key`."""

    seed: int
    description: str
    traits: list[str]
    references: dict[str, dict]
    points: list[PointResult] = field(default_factory=list)
    warning_messages: list[str] = field(default_factory=list)
    exception: str | None = None
    fit_seconds: float = 0.0
    reference_seconds: float = 0.0  # Includes the problem's generation.

    @property
    def failures(self):
        """The kinds of failure, each once."""
        if self.exception is not None:
            return ["exception"]
        return sorted({kind for point in self.points for kind in point.failures})


def _convert_layout(X, layout):
    match layout:
        case "CSR":
            return sparse.csr_array(X, copy=True)
        case "CSC":
            return sparse.csc_array(X)
        case "packed":
            return lk.pack(X)
        case "float32":
            return X.astype(np.float32)
    dense = X.toarray() if sparse.issparse(X) else X
    if layout == "Dask":
        import dask.array

        return dask.array.from_array(dense, chunks=(len(dense) // 3 + 1, -1))
    return np.array(dense, order="F" if layout == "Fortran" else "C")


def _get_dual_gap(result, attribute, index=()):
    gaps = getattr(result, attribute, None)
    return None if gaps is None else float(np.asarray(gaps)[index])


def _fit_estimator(case, X, data, options):
    problem = case.problem
    model = lk.LogisticRegression(l1_ratio=problem.l1_ratio, **options)
    if case.warm_start is not None:
        max_iter = model.max_iter
        model.set_params(C=case.warm_start_C, warm_start=True, max_iter=200)
        with warnings.catch_warnings(action="ignore"):
            model.fit(X, case.warm_start_labels, **(data if case.warm_start == "other_C" else {}))
        model.set_params(max_iter=max_iter)
    model.set_params(C=problem.C).fit(X, problem.y, **data)
    dual_gap = _get_dual_gap(model, "dual_gap_")
    n_iter = int(np.max(model.n_iter_))
    return [FittedPoint("fit", problem, model.coef_, model.intercept_, dual_gap, n_iter)]


def _fit_path(case, X, data, options):
    problem = case.problem
    path = lk.logistic_path(X, problem.y, case.Cs, problem.l1_ratio, **data, **options)
    return [
        FittedPoint(
            f"path[{index}]",
            replace(problem, C=float(path.Cs[index])),
            path.coef[index],
            path.intercept[index],
            _get_dual_gap(path, "dual_gap_", index),
            int(path.n_iter[index]),
        )
        for index in case.checked_indices
    ]


def _fit_cross_validation(case, X, data, options):
    """Return the refit, and one fold's solutions at `checked_indices`."""
    problem = case.problem
    model = lk.LogisticRegressionCV(
        Cs=case.Cs, l1_ratios=[problem.l1_ratio], cv=case.folds, **options
    ).fit(X, problem.y, **data)
    refit_problem = replace(problem, C=model.C_)
    dual_gap = _get_dual_gap(model, "dual_gap_")
    points = [FittedPoint("refit", refit_problem, model.coef_, model.intercept_, dual_gap, None)]
    fold_index = sum(case.checked_indices) % len(case.folds)
    fold_problem = problem.select_rows(case.folds[fold_index][0])
    for index in case.checked_indices:
        position = (fold_index, 0, index)
        parameters = model.coefs_paths_[position]
        points.append(
            FittedPoint(
                f"fold{fold_index}[{index}]",
                replace(fold_problem, C=float(model.Cs_[index])),
                parameters[:, : problem.X.shape[1]],
                parameters[:, -1] if problem.fit_intercept else np.zeros(len(parameters)),
                _get_dual_gap(model, "dual_gaps_", position),
                int(model.n_iter_[position]),
            )
        )
    return points


def fit_case(case):
    """Fit a `FuzzCase` with the library, and return its `FittedPoint`s."""
    problem = case.problem
    data = {"sample_weight": problem.sample_weight, "offset": problem.offset}
    options = {
        "fit_intercept": problem.fit_intercept,
        "penalty_factor": problem.penalty_factor,
        "bounds": problem.bounds,
    }
    if case.max_iter is not None:
        options["max_iter"] = case.max_iter
    fit = {"fit": _fit_estimator, "path": _fit_path, "cross_validation": _fit_cross_validation}
    return fit[case.method](case, _convert_layout(problem.X, case.layout), data, options)


def _compute_cache_key(problem):
    """Return a checksum of the problem, so that a changed generator invalidates the cache."""
    X = problem.X
    arrays = [X.data, X.indices, X.indptr] if sparse.issparse(X) else [X]
    arrays += [problem.y, problem.row_weights, problem.l1_strength, problem.l2_strength]
    arrays += [problem.lower, problem.upper]
    if problem.offset is not None:
        arrays.append(problem.offset)
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array), checksum)
    return f"{checksum:08x}"


def _compute_reference(point):
    problem = point.problem
    try:
        has_separation = is_separated(problem)
    except RuntimeError:
        has_separation = None
    start = (point.coef, point.intercept)
    solution = compute_solution(problem, start, max_iterations=10 if has_separation else 100)
    return {
        "optimum": solution.objective,
        "rounding_error": compute_rounding_error(problem, solution.coef, solution.intercept),
        "is_separated": has_separation,
    }


def _is_feasible(point):
    column_count = point.problem.X.shape[1]
    return (
        np.isfinite(point.coef).all()
        and np.isfinite(point.intercept).all()
        and (point.coef >= point.problem.lower[:, :column_count]).all()
        and (point.coef <= point.problem.upper[:, :column_count]).all()
    )


def _check_point(case, point, warning_messages, references):
    """Return the `PointResult` of `point`, and store its best known optimum in `references`."""
    problem = point.problem
    result = PointResult(point.label, point.dual_gap, point.n_iter)
    if not _is_feasible(point):
        result.failures.append("infeasible")
        return result
    key = _compute_cache_key(problem)
    reference = references.get(key) or _compute_reference(point)
    objective = compute_objective(problem, point.coef, point.intercept)
    rounding_error = compute_rounding_error(problem, point.coef, point.intercept)
    denominator = max(objective, np.finfo(float).tiny)
    result.true_gap = (objective - reference["optimum"]) / denominator
    # The allowance comes from the reference's point, so a fit that drifts to huge coefficients
    # along an exact dependency cannot widen it.
    result.rounding_allowance = reference["rounding_error"] / denominator
    result.is_separated = reference["is_separated"]
    if objective + rounding_error < reference["optimum"] + reference["rounding_error"]:
        reference = reference | {"optimum": objective, "rounding_error": rounding_error}
    references[key] = reference

    proven_gap = result.true_gap - result.rounding_allowance
    is_silent = not warning_messages
    if is_silent and not result.is_separated and proven_gap > TOLERANCE:
        result.failures.append("silent_miss")
    if point.dual_gap is not None:
        if np.isnan(point.dual_gap):
            if (problem.penalty_strength == 0).sum() <= MAX_CERTIFIED_UNPENALIZED_COUNT:
                result.failures.append("gap_too_small")
        elif point.dual_gap < proven_gap:
            result.failures.append("gap_too_small")
        if is_silent and point.dual_gap > TOLERANCE:
            result.failures.append("gap_above_tol")
    if case.max_iter is None:
        is_separation_warning = [text.startswith(SEPARATION_PREFIX) for text in warning_messages]
        if not all(is_separation_warning):
            result.failures.append("unexpected_warning")
        if case.method != "cross_validation":
            if result.is_separated and not any(is_separation_warning):
                result.failures.append("separation_missed")
            # The manual counts bounds that let the whole objective vanish as too wide to matter.
            has_vanished = objective < VANISHED_OBJECTIVE * problem.row_weights.sum()
            is_warning_allowed = problem.bounds is not None and has_vanished
            if (
                result.is_separated is False
                and any(is_separation_warning)
                and not is_warning_allowed
            ):
                result.failures.append("separation_false")
    return result


def _describe_case(case):
    problem = case.problem
    return (
        f"shape={problem.X.shape} classes={problem.class_count} traits={','.join(case.traits)} "
        f"method={case.method} layout={case.layout} C={problem.C:.3g} "
        f"l1_ratio={problem.l1_ratio} max_iter={case.max_iter}"
    )


def check_seed(seed, references=None):
    """Return the `SeedResult` of `seed`. `references` is that of an earlier result, if any."""
    start_time = time.perf_counter()
    case = generate_problem(seed)
    result = SeedResult(seed, _describe_case(case), case.traits, dict(references or {}))
    fit_start_time = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            points = fit_case(case)
        except Exception as error:
            points = []
            result.exception = f"{type(error).__name__}: {error}"
    result.fit_seconds = time.perf_counter() - fit_start_time
    result.warning_messages = [
        str(warning.message)
        for warning in caught
        if issubclass(warning.category, ConvergenceWarning)
    ]
    for point in points:
        result.points.append(_check_point(case, point, result.warning_messages, result.references))
    result.reference_seconds = time.perf_counter() - start_time - result.fit_seconds
    return result


def format_result(result):
    """Return one line that describes `result` and its failing points."""
    parts = [f"seed={result.seed}", ",".join(result.failures) or "passed", result.description]
    for point in [point for point in result.points if point.failures] or result.points:
        dual_gap = "absent" if point.dual_gap is None else f"{point.dual_gap:.2e}"
        parts.append(
            f"| {point.label}: true_gap={point.true_gap:.2e} dual_gap_={dual_gap} "
            f"rounding={point.rounding_allowance:.0e} n_iter={point.n_iter} "
            f"separated={point.is_separated}"
        )
    parts.append(f"| fit_seconds={result.fit_seconds:.2f}")
    parts.extend(repr(text) for text in dict.fromkeys(result.warning_messages))
    if result.exception is not None:
        parts.append(repr(result.exception))
    return " ".join(parts)


def _read_cache(path):
    """Return each seed's references. A later line overrides an earlier one."""
    if path is None or not path.exists():
        return {}
    entries = map(json.loads, path.read_text().splitlines())
    return {entry["seed"]: entry["references"] for entry in entries}


def _print_summary(results):
    points = [point for result in results for point in result.points]
    failure_counts = Counter(kind for result in results for kind in result.failures)
    failed_count = sum(bool(result.failures) for result in results)
    print(f"{len(results)} seeds, {failed_count} failed: {dict(failure_counts)}")
    print(
        f"{len(points)} points: {sum(bool(point.is_separated) for point in points)} separated, "
        f"{sum(point.is_separated is None for point in points)} without a separation verdict, "
        f"{sum(point.dual_gap is None for point in points)} without dual_gap_, "
        f"{sum(point.true_gap < -1e-9 for point in points)} below the cached optimum"
    )
    fit_seconds = np.mean([result.fit_seconds for result in results])
    reference_seconds = np.mean([result.reference_seconds for result in results])
    print(f"Mean seconds a seed: fit {fit_seconds:.3f}, reference {reference_seconds:.3f}")
    print("Slowest fits:")
    for result in sorted(results, key=lambda result: -result.fit_seconds)[:5]:
        print(f"  {result.fit_seconds:.2f} s seed={result.seed} {result.description}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one more than the last seed")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--cache", type=Path, help="a JSON Lines file of reference results")
    arguments = parser.parse_args()
    if arguments.stop <= arguments.start:
        parser.error(f"stop={arguments.stop} must exceed start={arguments.start}")
    seeds = range(arguments.start, arguments.stop)
    cache = _read_cache(arguments.cache)
    results = []
    with ExitStack() as stack:
        map_seeds = map
        if arguments.jobs > 1:
            map_seeds = stack.enter_context(ProcessPoolExecutor(arguments.jobs)).map
        for result in map_seeds(check_seed, seeds, [cache.get(seed) for seed in seeds]):
            results.append(result)
            if result.failures:
                print(format_result(result), flush=True)
            if arguments.cache is not None and result.references != cache.get(result.seed, {}):
                with arguments.cache.open("a") as cache_file:
                    entry = {"seed": result.seed, "references": result.references}
                    print(json.dumps(entry), file=cache_file)
    _print_summary(results)
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
