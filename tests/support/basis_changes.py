"""Well-conditioned problems after ill-conditioned changes of basis, and their fits' true gaps."""

import numpy as np
from scipy import sparse

import logit_kernels as lk
from support.solver_reference import FitProblem, compute_objective, compute_optimum


def _create_problem(X, y, weights, **options):
    X = sparse.csr_array(X, dtype=float) if sparse.issparse(X) else np.asarray(X, float)
    return FitProblem(X, np.asarray(y, int), weights, **options)


def _get_problem_and_solution(model, X, y, weights):
    options = {"C": model.C, "l1_ratio": model.l1_ratio, "fit_intercept": model.fit_intercept}
    return _create_problem(X, y, weights, **options), model.coef_, model.intercept_


def compute_model_objective(model, X, y, weights=None):
    return compute_objective(*_get_problem_and_solution(model, X, y, weights))


def compute_reference_optimum(X, y, C=1.0, fit_intercept=True, weights=None, l1_ratio=0):
    options = {"C": C, "fit_intercept": fit_intercept, "l1_ratio": l1_ratio}
    return compute_optimum(_create_problem(X, y, weights, **options))


def measure_gap(model, X, y, weights=None):
    """Return the relative distance of the objective of `model` from the reference optimum.

    The objective is convex, so the reference solver may start at the model's solution.
    """
    problem, coef, intercept = _get_problem_and_solution(model, X, y, weights)
    optimum = compute_optimum(problem, (coef, intercept))
    return compute_objective(problem, coef, intercept) / optimum - 1


def _shift_column(X, target, source, rng):
    X[:, target] += X[:, target].std() * 10 ** rng.uniform(1, 9)


def _rescale_column(X, target, source, rng):
    X[:, target] *= 10 ** rng.uniform(-6, 6)


def _encode_as_difference(X, target, source, rng):
    """Make the signal of `target` the difference of two large columns, as with two timestamps."""
    X[:, source] *= X[:, target].std() / X[:, source].std() * 10 ** rng.uniform(2, 9)
    X[:, target] += X[:, source]


def _add_other_columns(X, target, source, rng):
    X[:, target] += X[:, source] + X[:, source - 1]


def _copy_column(X, target, source, rng):
    X[:, target] = X[:, source]


def _replace_with_powers(X, target, source, rng):
    degree = min(X.shape[1], rng.integers(2, 5))
    x = np.round(X[:, target] / X[:, target].std() * 10) + rng.choice([40, 300, 2000])
    X[:, (target + np.arange(degree)) % X.shape[1]] = x[:, None] ** np.arange(1, degree + 1)


BASIS_CHANGES = [
    _shift_column,
    _rescale_column,
    _encode_as_difference,
    _add_other_columns,
    _copy_column,
    _replace_with_powers,
]
# Each shape is the counts of rows, columns and classes.
SHAPES = [(300, 4, 2), (2000, 8, 2), (1500, 6, 3), (20000, 6, 2), (2500, 24, 6), (2500, 160, 2)]
SHAPE_PROBABILITIES = [0.3, 0.3, 0.2, 0.1, 0.05, 0.05]
# With more cancellation than this, float64 data no longer determines the optimum.
MAX_CANCELLATION = 1e12


def _compute_cancellation(X, fit_intercept):
    """Return the largest factor by which a combination of the distinct columns cancels."""
    design = np.column_stack([np.unique(X, axis=1), np.ones((len(X), int(fit_intercept)))])[:, ::-1]
    return 1 / np.linalg.svd(design / np.linalg.norm(design, axis=0), compute_uv=False)[-1]


def generate_transformed_problem(seed):
    """Return X, y, the row weights and the estimator's options for `seed`."""
    rng = np.random.default_rng(seed)
    row_count, column_count, class_count = SHAPES[rng.choice(len(SHAPES), p=SHAPE_PROBABILITIES)]
    options = {
        "C": rng.choice([0.01, 1, 1, 1e4, np.inf, np.inf]),
        "fit_intercept": rng.random() < 0.8,
    }
    X = rng.normal(size=(row_count, column_count))
    scores = X @ rng.normal(size=(column_count, class_count)) + 0.3 * X[:, :1] ** 2 * rng.normal(
        size=class_count
    )
    y = (scores / scores.std(axis=0).mean() + rng.gumbel(size=scores.shape)).argmax(axis=1)
    if not options["fit_intercept"]:
        X[:, -1] = 1
    for _ in range(rng.integers(1, 6)):
        transformed = X.copy()
        variable_columns = transformed if options["fit_intercept"] else transformed[:, :-1]
        apply_change = rng.choice(BASIS_CHANGES)
        target, source = rng.choice(variable_columns.shape[1], 2, replace=False)
        apply_change(variable_columns, target, source, rng)
        if _compute_cancellation(transformed, options["fit_intercept"]) < MAX_CANCELLATION:
            X = transformed
    layout = [np.asarray, np.asfortranarray, sparse.csr_array][rng.integers(3)]
    weights = rng.uniform(0.2, 3, row_count) if rng.random() < 0.25 else None
    return layout(X), y, weights, options


def measure_l2_gap(seed):
    X, y, weights, options = generate_transformed_problem(seed)
    model = lk.LogisticRegression(**options).fit(X, y, weights)
    return measure_gap(model, X, y, weights)


def measure_l1_gap(seed, weight_scale=1):
    """Return the gap of an L1 fit whose weights and penalty are multiplied by `weight_scale`."""
    X, y, weights, options = generate_transformed_problem(seed)
    options |= {"C": min(options["C"], 100), "l1_ratio": [1, 1, 0.5][seed % 3]}
    scaled_weights = weights
    if weight_scale != 1:
        scaled_weights = weight_scale * (np.ones(len(y)) if weights is None else weights)
    model = lk.LogisticRegression(**options | {"C": options["C"] / weight_scale}).fit(
        X, y, scaled_weights
    )
    model.set_params(**options)
    return measure_gap(model, X, y, weights)


def measure_path_gap(seed):
    """Return the gap of one fit of a finely spaced path."""
    X, y, weights, options = generate_transformed_problem(seed)
    Cs = min(options.pop("C"), 100) * np.geomspace(0.1, 1, 30)
    index = seed * 7 % 30
    options["l1_ratio"] = [1, 1, 0.5, 0][seed % 4]
    path = lk.logistic_path(X, y, Cs, sample_weight=weights, **options)
    model = lk.LogisticRegression(C=Cs[index], **options)
    model.coef_ = path.coef[index]
    model.intercept_ = path.intercept[index]
    return measure_gap(model, X, y, weights)
