"""Seeded problems for the solver's fuzzer. `generate_problem(seed)` is the entry point."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from support.solver_reference import FitProblem

MAX_CANCELLATION = 1e12

# The size classes lie on both sides of each of the solver's choices of method.
SIZE_CLASS_PROBABILITIES = {
    "small": 0.62,
    "near_exact_hessian_limit": 0.09,  # rows * parameters² is 3e6 to 3e7
    "near_40_columns": 0.06,
    "tall": 0.035,
    "many_dense_columns": 0.015,
    "sparse_columns": 0.04,
    "sparse_indicators": 0.025,
    "wide_few_rows": 0.07,
    "wide_many_rows": 0.015,
    "over_6000_parameters": 0.02,
    "many_large_columns": 0.01,
}
LARGE_SIZE_CLASSES = {"sparse_indicators", "wide_many_rows", "over_6000_parameters"}


@dataclass(frozen=True, eq=False)
class FuzzCase:
    """A problem, and how to fit it.

    `method` is "fit", "path" or "cross_validation". The last two use `Cs`, and are checked at
    `checked_indices`. `warm_start` is None, "random_labels" or "other_C"; the earlier fit uses
    `warm_start_labels` and `warm_start_C`. `max_iter` is None for the library's default.
    """

    problem: FitProblem
    traits: list[str]
    layout: str = "C"
    method: str = "fit"
    max_iter: int | None = None
    Cs: np.ndarray | None = None
    checked_indices: tuple[int, ...] = ()
    folds: list[tuple[np.ndarray, np.ndarray]] | None = None
    warm_start: str | None = None
    warm_start_labels: np.ndarray | None = None
    warm_start_C: float | None = None


def _choose_option(rng, weights):
    probabilities = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(weights), p=probabilities / probabilities.sum())]


def _draw_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def _draw_shape(rng, size_class):
    """Return the counts of rows, columns and classes, and the density (None for dense data)."""
    class_count = _choose_option(rng, {2: 0.7, 3: 0.17, 4: 0.09, 6: 0.04})
    density = None
    match size_class:
        case "small":
            row_count = _draw_log_uniform(rng, 40, 2000)
            column_count = rng.integers(2, 13)
        case "near_exact_hessian_limit":
            output_count = 1 if class_count == 2 else class_count
            column_count = rng.integers(40, 100) // output_count
            row_count = _draw_log_uniform(rng, 3e6, 3e7) / (output_count * column_count) ** 2
            row_count = np.clip(row_count, 400, 6000)
        case "near_40_columns":
            class_count = min(class_count, 3)
            row_count = _draw_log_uniform(rng, 200, 4000)
            column_count = rng.integers(30, 52)
        case "tall":
            class_count = _choose_option(rng, {2: 0.85, 3: 0.15})
            row_count = _draw_log_uniform(rng, 20_000, 60_000)
            column_count = _draw_log_uniform(rng, 6, 31 if class_count == 2 else 10)
        case "many_dense_columns":
            class_count = 2
            row_count = rng.integers(1000, 2500)
            column_count = _draw_log_uniform(rng, 110, 350)
        case "sparse_columns":
            class_count = _choose_option(rng, {2: 0.8, 3: 0.2})
            row_count = _draw_log_uniform(rng, 600, 4000)
            column_count = _draw_log_uniform(rng, 200, 1500 if class_count == 2 else 350)
            density = rng.uniform(4, 15) / column_count
        case "sparse_indicators":
            class_count = 2
            row_count = rng.integers(400, 1001)
            column_count = 3 * row_count
            density = 8 / column_count
        case "wide_few_rows":
            class_count = min(class_count, 3)
            row_count = _draw_log_uniform(rng, 20, 390 if class_count == 2 else 80)
            column_count = row_count * _draw_log_uniform(rng, 1.1, 4)
        case "wide_many_rows":
            class_count = 2
            row_count = rng.integers(401, 500)
            column_count = row_count * rng.uniform(1.25, 2)
        case "over_6000_parameters":
            class_count = min(class_count, 3)
            column_count = rng.integers(6100, 8000) // (1 if class_count == 2 else 3)
            row_count = rng.integers(30, 80)
            if rng.random() < 0.6:
                row_count = rng.integers(300, 900) // (class_count - 1) ** 2
                density = rng.uniform(10, 40) / column_count
    return int(row_count), int(column_count), class_count, density


def _draw_labels(rng, X, class_count, traits):
    scores = X @ rng.normal(size=(X.shape[1], class_count))
    scores *= _draw_log_uniform(rng, 0.3, 3) / scores.std(axis=0).mean()
    if "complete_separation" not in traits:
        scores += rng.gumbel(size=scores.shape)
    if "rare_events" in traits:
        margins = scores[:, -1] - scores[:, :-1].max(axis=1)
        scores[:, -1] -= np.sort(margins)[-rng.integers(3, 9)] - 1e-9
    y = scores.argmax(axis=1)
    if np.bincount(y, minlength=class_count).min() < 3:
        y[rng.choice(len(y), 3 * class_count, replace=False)] = np.arange(3 * class_count) // 3
    return y


def _shift_column(rng, X, target, source):
    X[:, target] += X[:, target].std() * _draw_log_uniform(rng, 10, 1e9)


def _rescale_column(rng, X, target, source):
    X[:, target] *= _draw_log_uniform(rng, 1e-6, 1e6)


def _encode_as_difference(rng, X, target, source):
    """Make the signal of `target` the difference of two large columns."""
    X[:, source] *= X[:, target].std() / X[:, source].std() * _draw_log_uniform(rng, 1e2, 1e9)
    X[:, target] += X[:, source]


def _add_other_columns(rng, X, target, source):
    X[:, target] += X[:, source] + X[:, source - 1]


def _replace_with_powers(rng, X, target, source):
    degree = min(X.shape[1], rng.integers(2, 5))
    centered = X[:, target] - X[:, target].mean()
    base = np.round(centered / centered.std() * 10) + rng.choice([40, 300, 2000])
    X[:, (target + np.arange(degree)) % X.shape[1]] = base[:, None] ** np.arange(1, degree + 1)


BASIS_CHANGES = {
    "far_from_zero": _shift_column,
    "units": _rescale_column,
    "difference": _encode_as_difference,
    "column_sum": _add_other_columns,
    "powers": _replace_with_powers,
}


def _compute_cancellation(X):
    """Return the largest factor by which a combination of the columns and a constant cancels."""
    design = np.column_stack([X, np.ones(len(X))])
    singular_values = np.linalg.svd(design / np.linalg.norm(design, axis=0), compute_uv=False)
    return 1 / max(singular_values[-1], 1e-300)


def _apply_basis_changes(rng, columns, traits):
    for _ in range(rng.integers(1, 6)):
        name = _choose_option(rng, dict.fromkeys(BASIS_CHANGES, 1) | {"difference": 2})
        changed = columns.copy()
        BASIS_CHANGES[name](rng, changed, *rng.choice(columns.shape[1], 2, replace=False))
        if _compute_cancellation(changed[:2000]) < MAX_CANCELLATION:
            columns = changed
            traits.append(name)
    return columns


def _draw_discrete_columns(rng, y, traits):
    """Return a list of columns: rare dummies, a one-hot group, ties and constants."""
    row_count = len(y)
    class_rows = [np.flatnonzero(y == label) for label in range(y.max() + 1)]
    columns = []
    if rng.random() < 0.15:
        traits.append("rare_dummies")
        for _ in range(rng.integers(1, 5)):
            column = np.zeros(row_count)
            for rows in class_rows:
                column[rng.choice(rows, rng.integers(1, 4))] = 1
            columns.append(column)
    if rng.random() < 0.08:
        traits.append("separating_dummy")
        column = np.zeros(row_count)
        column[rng.choice(class_rows[rng.integers(len(class_rows))], rng.integers(1, 4))] = 1
        columns.append(column)
    if rng.random() < 0.04:
        traits.append("quasi_separation")
        distances = rng.integers(0, 4, row_count)
        columns.append(np.where(y == y.max(), distances, -distances) + rng.choice([0.0, 5.0]))
    if rng.random() < 0.12:
        traits.append("one_hot_group")
        level_count = rng.integers(2, 7)
        levels = rng.choice(level_count, row_count, p=rng.dirichlet(np.full(level_count, 2)))
        columns.extend(np.eye(level_count)[levels].T)
    if rng.random() < 0.04:
        traits.append("constant_column")
        columns.append(np.full(row_count, rng.choice([0, 1, 1234.5])))
    return columns


def _generate_data(rng, size_class, layout, traits):
    """Return X and y."""
    row_count, column_count, class_count, density = _draw_shape(rng, size_class)
    if rng.random() < (0.7 if size_class == "sparse_indicators" else 0.12):
        traits.append("rare_events")
    if rng.random() < 0.05:
        traits.append("complete_separation")
    if density is None:
        X = rng.normal(size=(row_count, column_count))
        if rng.random() < 0.15:
            traits.append("correlated")
            X = 0.05 * X + rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, column_count))
    else:
        X = sparse.random_array((row_count, column_count), density=density, format="csr", rng=rng)
        is_binary = size_class == "sparse_indicators" or rng.random() < 0.4
        X.data = np.ones(X.nnz) if is_binary else rng.normal(size=X.nnz)
        if size_class == "sparse_indicators":
            return X, _draw_labels(rng, X, class_count, traits)
        X = sparse.hstack([sparse.csr_array(rng.normal(size=(row_count, 3))), X], format="csr")
    y = _draw_labels(rng, X, class_count, traits)

    # Only the leading columns, which are dense, take part in basis changes and get outliers.
    leading_count = min(column_count, 8) if density is None else 3
    leading = X[:, :leading_count].copy() if density is None else X[:, :leading_count].toarray()
    trailing = X[:, leading_count:]
    if rng.random() < (0.5 if row_count < column_count else 0.1):
        traits.append("unscaled")
        scales = _draw_log_uniform(rng, 0.1, 10 ** rng.uniform(1, 4), X.shape[1])
        leading *= scales[:leading_count]
        trailing = trailing * scales[leading_count:]
    if layout != "float32" and rng.random() < 0.4:
        leading = _apply_basis_changes(rng, leading, traits)
    if rng.random() < 0.12:
        exponent = rng.choice([6, 9])
        traits.append(f"outliers_1e{exponent}")
        deviations = leading.std(axis=0)
        for row_index in rng.choice(row_count, rng.integers(1, 4), replace=False):
            index = rng.integers(leading_count)
            leading[row_index, index] += rng.choice([-1, 1]) * 10.0**exponent * deviations[index]
    extra_columns = _draw_discrete_columns(rng, y, traits)
    if rng.random() < 0.1:
        traits.append("duplicate_column")
        extra_columns.append(leading[:, rng.integers(leading_count)] * rng.choice([1, 1, -1, 2]))
    leading = np.column_stack([leading, *extra_columns])
    if density is None:
        return np.hstack([leading, trailing]), y
    return sparse.hstack([sparse.csr_array(leading), trailing], format="csr"), y


def generate_many_large_columns(rng, scale, row_count=3000, large_count=520):
    """Return X and y, where y depends only on the difference of the last two columns."""
    shape = (row_count, large_count)
    large = np.round(rng.normal(size=shape) * 6 * scale * (rng.random(shape) < 0.1))
    start = np.round(1.7e9 + scale * rng.normal(size=row_count))
    duration = rng.normal(size=row_count)
    y = 2 * duration + rng.logistic(size=row_count) > 0
    return np.column_stack([large, start, start + duration]), y.astype(int)


def _draw_sample_weight(rng, y, traits):
    weights = None
    if rng.random() < 0.25:
        traits.append("uneven_weights")
        weights = np.exp(rng.choice([0.5, 1, 3]) * rng.normal(size=len(y)))
    if rng.random() < 0.1:
        traits.append("zero_weights")
        is_retained = rng.random(len(y)) < 0.7
        for label in range(y.max() + 1):
            is_retained[np.flatnonzero(y == label)[:3]] = True
        weights = np.where(is_retained, 1.0 if weights is None else weights, 0.0)
    return weights


def _draw_penalty_factor(rng, column_count, traits):
    traits.append("factors")
    factors = _draw_log_uniform(rng, 0.1, 10, column_count)
    if rng.random() < 0.7:
        traits.append("zero_factors")
        factors[rng.choice(min(column_count, 16), rng.integers(1, 5))] = 0
    return factors


def _draw_bounds(rng, column_count, traits):
    kind = _choose_option(rng, {"loose": 3, "box": 2, "one_sided": 2, "mixed": 3})
    traits.append(f"{kind}_bounds")
    if kind == "loose":
        return -100.0, 100.0
    if kind == "box":
        return -_draw_log_uniform(rng, 0.02, 2), _draw_log_uniform(rng, 0.02, 2)
    if kind == "one_sided":
        return (0.0, None) if rng.random() < 0.7 else (None, 0.0)
    lower = rng.choice([-np.inf, -np.inf, -0.2, 0], column_count)
    upper = rng.choice([np.inf, np.inf, np.inf, 0.3], column_count)
    if rng.random() < 0.5:
        traits.append("fixed_coefficient")
        index = rng.integers(column_count)
        lower[index] = upper[index] = 0
    return lower, upper


def _move_bounds_off_zero(rng, X, bounds, traits):
    """Force one coefficient away from zero, if its column has ordinary magnitudes."""
    index = rng.integers(X.shape[1])
    if np.ndim(bounds[0]) == 1 and abs(X[:, [index]]).max() < 20:
        traits.append("bounds_exclude_zero")
        bounds[0][index] = 0.5
        bounds[1][index] = rng.choice([0.5, 2, np.inf])


def _draw_problem(rng, size_class, layout, method, traits):
    penalty_weights = {"l2": 0.37, "none": 0.25, "l1": 0.24, "elastic_net": 0.14}
    if size_class == "many_large_columns":
        X, y = generate_many_large_columns(
            rng, 10.0 ** rng.integers(6, 10), rng.integers(2000, 3001), rng.integers(505, 540)
        )
        penalty_weights["none"] = 0
    else:
        X, y = _generate_data(rng, size_class, layout, traits)
    if layout == "float32":
        X = X.astype(np.float32).astype(float)
    row_count, column_count = X.shape
    if size_class == "near_40_columns":
        penalty_weights["l1"] = 1
    if size_class == "sparse_indicators":
        penalty_weights["l2"] = 2
    if size_class in LARGE_SIZE_CLASSES or method != "fit":
        penalty_weights["none"] = 0
    elif column_count > 110:
        penalty_weights["none"] /= 3  # Their linear programs are slow.
    penalty = _choose_option(rng, penalty_weights)
    traits.append(penalty)
    C = 1.0 if rng.random() < 0.3 else _draw_log_uniform(rng, 1e-3, 1e4)
    l1_ratios = {"l1": 1.0, "elastic_net": float(rng.choice([0.1, 0.5, 0.9]))}

    offset = None
    if rng.random() < (0.8 if size_class == "sparse_indicators" else 0.25):
        deviation = rng.choice([1, 3, 7, 14])
        traits.append(f"offset_sd_{deviation}")
        offset = deviation * rng.normal(size=(row_count, y.max() + 1) if y.max() > 1 else row_count)
    penalty_factor = None
    if penalty != "none" and rng.random() < 0.2:
        penalty_factor = _draw_penalty_factor(rng, column_count, traits)
    bounds = None
    if rng.random() < 0.2:
        bounds = _draw_bounds(rng, column_count, traits)
        _move_bounds_off_zero(rng, X, bounds, traits)
    fit_intercept = bool(rng.random() < 0.85)
    if not fit_intercept:
        traits.append("no_intercept")
    return FitProblem(
        X,
        y,
        sample_weight=_draw_sample_weight(rng, y, traits),
        offset=offset,
        C=np.inf if penalty == "none" else float(C),
        l1_ratio=l1_ratios.get(penalty, 0.0),
        fit_intercept=fit_intercept,
        penalty_factor=penalty_factor,
        bounds=bounds,
    )


def _split_folds(problem, fold_count=3):
    """Return stratified folds, with the rows of positive weight spread evenly over them."""
    order = np.lexsort((problem.row_weights > 0, problem.y))
    fold_indices = np.argsort(order) % fold_count
    return [
        (np.flatnonzero(fold_indices != index), np.flatnonzero(fold_indices == index))
        for index in range(fold_count)
    ]


def generate_problem(seed):
    """Return the `FuzzCase` of `seed`."""
    rng = np.random.default_rng(seed)
    size_class = _choose_option(rng, SIZE_CLASS_PROBABILITIES)
    method = _choose_option(rng, {"fit": 0.86, "path": 0.1, "cross_validation": 0.04})
    layout_weights = {"C": 30, "Fortran": 15, "CSR": 20, "CSC": 10, "packed": 12, "float32": 8}
    if size_class in {"sparse_columns", "sparse_indicators", "over_6000_parameters"}:
        layout_weights |= {"C": 5, "Fortran": 2, "CSR": 50}
    elif method == "fit":
        layout_weights["Dask"] = 4
    layout = _choose_option(rng, layout_weights)
    traits = [size_class]
    problem = _draw_problem(rng, size_class, layout, method, traits)
    traits.append("two_classes" if problem.class_count == 2 else "softmax")

    options = {}
    if rng.random() < 0.05:
        options["max_iter"] = int(rng.integers(1, 4))
    if method == "fit":
        if rng.random() < (0.5 if size_class == "sparse_indicators" else 0.15):
            warm_start = _choose_option(rng, {"random_labels": 1, "other_C": 1})
            options["warm_start"] = warm_start
            if warm_start == "random_labels":
                options["warm_start_labels"] = rng.permutation(len(problem.y)) % problem.class_count
                options["warm_start_C"] = 1.0
            else:
                options["warm_start_labels"] = problem.y
                options["warm_start_C"] = float(_draw_log_uniform(rng, 1e-3, 1e4))
            traits.append(f"warm_start_{warm_start}")
    else:
        is_fine = rng.random() < (0.6 if method == "path" else 0.25)
        traits.append("fine_grid" if is_fine else "short_grid")
        point_count = int(rng.integers(30, 50) if is_fine else rng.integers(2, 7))
        ratio = _draw_log_uniform(rng, 10, 100 if is_fine else 1e4)
        options["Cs"] = np.geomspace(problem.C / ratio, problem.C, point_count)
        indices = rng.choice(point_count, 2, replace=False)
        options["checked_indices"] = tuple(sorted(indices.tolist()))
        if method == "cross_validation":
            options["folds"] = _split_folds(problem)
    return FuzzCase(problem, list(dict.fromkeys(traits)), layout, method, **options)
