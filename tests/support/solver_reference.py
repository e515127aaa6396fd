"""A reference solver that shares no code with the library: NumPy and SciPy only.

`compute_optimum` runs a proximal Newton method. Each step minimises a least-squares model of the
loss, plus the exact penalty, on an active set. It uses Cholesky's factorisation where the free
columns are well conditioned, and Householder QR where they are not. The objective is always
evaluated from compensated scores at a feasible point, so the result is an upper bound on the
optimum even where a step is inaccurate.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, optimize, sparse

EPSILON = np.finfo(float).eps
RANK_TOLERANCE = 3e-14  # Columns that agree to this relative distance count as exact copies.
COMPENSATION_THRESHOLD = 1e3  # Larger terms of a score are summed without rounding error.
MIN_CHOLESKY_PIVOT = 1e-4  # For columns of unit norm. Below it, QR replaces Cholesky.
MAX_ACTIVE_SET_ITERATIONS = 60
MAX_STEP_LENGTH = 16.0
# Each is a method, a feasibility tolerance, and whether to presolve.
LINEAR_PROGRAM_SETTINGS = [
    ("highs-ds", 1e-9, False),
    ("highs-ipm", 1e-9, True),
    ("highs-ds", 1e-7, True),
]


@dataclass(frozen=True, eq=False)
class FitProblem:
    """sum(weight * loss) + sum(factor * ((1 - l1_ratio) / 2 * w² + l1_ratio * |w|)) / C.

    `X` is a float64 array or a CSR array, and `y` holds the class codes 0 to k - 1. Two classes
    have one row of coefficients, and softmax has k. `bounds` is `(lower, upper)`, each None, a
    number or a value for each column. The properties describe the parameter matrix, of shape
    `(output_count, column_count + fit_intercept)`, whose last column is the intercept.
    """

    X: np.ndarray | sparse.csr_array
    y: np.ndarray
    sample_weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    C: float = 1.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    penalty_factor: np.ndarray | None = None
    bounds: tuple | None = None

    @property
    def estimator_options(self):
        names = ("C", "l1_ratio", "fit_intercept", "penalty_factor", "bounds")
        return {name: getattr(self, name) for name in names}

    @cached_property
    def class_count(self):
        return int(self.y.max()) + 1

    @cached_property
    def output_count(self):
        return 1 if self.class_count == 2 else self.class_count

    @cached_property
    def row_weights(self):
        return np.ones(len(self.y)) if self.sample_weight is None else self.sample_weight

    @cached_property
    def design(self):
        """X, with a column of ones if `fit_intercept`."""
        ones = np.ones((len(self.y), int(self.fit_intercept)))
        if sparse.issparse(self.X):
            return sparse.hstack([self.X, sparse.csr_array(ones)], format="csc")
        return np.hstack([self.X, ones])

    @cached_property
    def column_max_abs(self):
        return _to_dense(abs(self.design).max(axis=0)).ravel()

    @cached_property
    def penalty_strength(self):
        factor = 1.0 if self.penalty_factor is None else self.penalty_factor
        return self._broadcast_to_parameters(np.divide(factor, self.C), 0.0)

    @cached_property
    def l1_strength(self):
        return self.l1_ratio * self.penalty_strength

    @cached_property
    def l2_strength(self):
        return (1 - self.l1_ratio) * self.penalty_strength

    @cached_property
    def lower(self):
        bound = None if self.bounds is None else self.bounds[0]
        return self._broadcast_to_parameters(-np.inf if bound is None else bound, -np.inf)

    @cached_property
    def upper(self):
        bound = None if self.bounds is None else self.bounds[1]
        return self._broadcast_to_parameters(np.inf if bound is None else bound, np.inf)

    def _broadcast_to_parameters(self, column_values, intercept_value):
        column_count = self.X.shape[1]
        values = np.full((self.output_count, column_count + self.fit_intercept), intercept_value)
        values[:, :column_count] = column_values
        return values

    def select_rows(self, row_indices):
        """Return the same problem on the rows `row_indices`."""
        return replace(
            self,
            X=self.X[row_indices],
            y=self.y[row_indices],
            sample_weight=None if self.sample_weight is None else self.sample_weight[row_indices],
            offset=None if self.offset is None else self.offset[row_indices],
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """A feasible point and its objective."""

    objective: float
    coef: np.ndarray
    intercept: np.ndarray


def _to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _sum_column_squares(matrix):
    return (matrix * matrix).sum(axis=0)


def _join_parameters(problem, coef, intercept):
    coef = np.asarray(coef, float).reshape(problem.output_count, -1)
    return np.column_stack([coef, intercept]) if problem.fit_intercept else coef


# The objective


def _split_mantissa(values):
    """Return Veltkamp's split of `values` into two parts of 26 bits, whose products are exact."""
    scaled = 134217729.0 * values
    high = scaled - (scaled - values)
    return high, values - high


def _multiply_compensated(rows, vector):
    """Return `vector @ rows` in twice the precision: Dekker's products, pairwise two-sums."""
    vector = vector[:, None]
    terms = rows * vector
    rows_high, rows_low = _split_mantissa(rows)
    vector_high, vector_low = _split_mantissa(vector)
    errors = rows_high * vector_high - terms + rows_high * vector_low + rows_low * vector_high
    correction = (errors + rows_low * vector_low).sum(axis=0)
    while len(terms) > 1:
        pair_count = len(terms) // 2
        left = terms[:pair_count]
        right = terms[pair_count : 2 * pair_count]
        total = left + right
        rounded_right = total - left
        correction += ((left - (total - rounded_right)) + (right - rounded_right)).sum(axis=0)
        terms = np.vstack([total, terms[2 * pair_count :]])
    return terms[0] + correction


def _multiply_design(problem, parameters):
    """Return the scores without the offset, of shape `(class_count, row_count)`."""
    is_large = abs(parameters).max(axis=0) * problem.column_max_abs > COMPENSATION_THRESHOLD
    scores = np.zeros((problem.class_count, len(problem.y)))
    outputs = scores[-problem.output_count :]
    outputs += (problem.design @ np.where(is_large, 0, parameters).T).T
    if is_large.any():
        large_columns = np.ascontiguousarray(_to_dense(problem.design[:, is_large]).T)
        for output, vector in zip(outputs, parameters[:, is_large], strict=True):
            output += _multiply_compensated(large_columns, vector)
    return scores


def _compute_scores(problem, parameters):
    scores = _multiply_design(problem, parameters)
    if problem.offset is not None:
        scores[-problem.output_count :] += problem.offset.T
    return scores


def _evaluate_loss(problem, scores):
    """Return each row's loss, the probabilities and the residuals, all to relative accuracy."""
    label_index = (problem.y, np.arange(len(problem.y)))
    shifted = scores - scores.max(axis=0)
    exponentials = np.exp(shifted)
    label_exponentials = exponentials[label_index]
    exponentials[label_index] = 0
    other_total = exponentials.sum(axis=0)
    total = other_total + label_exponentials
    losses = np.log1p(other_total + (label_exponentials - 1)) - shifted[label_index]
    residuals = exponentials / total
    probabilities = residuals.copy()
    probabilities[label_index] = label_exponentials / total
    residuals[label_index] = -other_total / total
    return losses, probabilities, residuals


def _compute_penalty(problem, parameters):
    return (problem.l2_strength / 2 * parameters**2 + problem.l1_strength * abs(parameters)).sum()


def _sum_objective(problem, parameters, scores):
    losses = _evaluate_loss(problem, scores)[0]
    return float(problem.row_weights @ losses + _compute_penalty(problem, parameters))


def compute_objective(problem, coef, intercept):
    """Return the objective, accurate even where the terms of a score cancel in 12 digits."""
    parameters = _join_parameters(problem, coef, intercept)
    return _sum_objective(problem, parameters, _compute_scores(problem, parameters))


def compute_rounding_error(problem, coef, intercept):
    """Estimate the absolute error of the objective when it is evaluated in plain float64.

    Each score is off by about EPSILON times the sum of its terms' magnitudes. The first-order
    effects have independent signs, so they add in quadrature; four times that norm is allowed.
    The second-order effects add up. 1e-12 of the objective covers the sum over the rows, and the
    terms below COMPENSATION_THRESHOLD.
    """
    parameters = _join_parameters(problem, coef, intercept)
    scores = _compute_scores(problem, parameters)
    term_sizes = (abs(problem.design) @ abs(parameters).T).T
    if problem.offset is not None:
        term_sizes = term_sizes + abs(problem.offset.T)
    score_errors = EPSILON * term_sizes
    residuals = _evaluate_loss(problem, scores)[2][-problem.output_count :]
    first_order = problem.row_weights * abs(residuals) * score_errors
    second_order = (first_order * score_errors).sum()
    objective = _sum_objective(problem, parameters, scores)
    return float(4 * linalg.norm(first_order.ravel()) + second_order + 1e-12 * objective)


# The optimum


def _build_least_squares_model(problem, scores):
    """Return `(matrix, residual)`: the loss changes as |matrix @ step + residual|² / 2 does.

    The gradient is exact. The probability of a row's label is raised to at least 1e-8 in the
    Hessian, which keeps `residual` bounded on rows that are misclassified by a large margin.
    """
    _, probabilities, residuals = _evaluate_loss(problem, scores)
    label_index = (problem.y, np.arange(len(problem.y)))
    probabilities[label_index] = np.maximum(probabilities[label_index], 1e-8)
    probabilities = np.maximum(probabilities / probabilities.sum(axis=0), 1e-200)
    root_weights = np.sqrt(problem.row_weights)
    if problem.output_count == 1:
        roots = np.sqrt(probabilities.prod(axis=0))[None]
        factors = (root_weights * roots)[None]
    else:
        roots = np.sqrt(probabilities)
        factors = -roots[:, None] * probabilities
        for index in range(problem.class_count):
            complement = np.delete(probabilities, index, axis=0).sum(axis=0)
            factors[index, index] = roots[index] * complement
        factors *= root_weights
    residual = (root_weights * residuals[-problem.output_count :] / roots).ravel()
    if sparse.issparse(problem.design):
        blocks = [[problem.design * factor[:, None] for factor in row] for row in factors]
        return sparse.block_array(blocks, format="csc"), residual
    matrix = factors.transpose(0, 2, 1)[..., None] * problem.design[:, None]
    return matrix.reshape(len(residual), -1), residual


def _solve_by_qr(matrix, residual, ridge, slope, l1_slope):
    """Solve the problem of `_solve_narrow` for nearly or exactly dependent unit columns."""
    column_count = matrix.shape[1]
    has_ridge = ridge > 0
    ridge_roots = np.sqrt(ridge)
    ridge_residual = (slope - l1_slope)[has_ridge] / ridge_roots[has_ridge]
    stacked = np.block(
        [[matrix, residual[:, None]], [np.diag(ridge_roots)[has_ridge], ridge_residual[:, None]]]
    )
    reduced = np.linalg.qr(stacked, mode="r")
    rotated, triangle, order = linalg.qr_multiply(reduced[:, :-1], reduced[:, -1], pivoting=True)
    rank = int((abs(triangle.diagonal()) > RANK_TOLERANCE).sum())
    leading = triangle[:rank, :rank]
    step = np.zeros(column_count)
    if rank < column_count and l1_slope.any():
        null_basis = np.zeros((column_count, column_count - rank))
        null_basis[order[:rank]] = -linalg.solve_triangular(leading, triangle[:rank, rank:])
        null_basis[order[rank:]] = np.eye(column_count - rank)
        null_basis[abs(null_basis) < 1e-11] = 0
        null_slopes = l1_slope @ null_basis
        null_slopes[abs(null_slopes) <= 1e-6 * (abs(l1_slope) @ abs(null_basis))] = 0
        if null_slopes.any():
            return -null_basis @ null_slopes, True
    rotated_slope = linalg.solve_triangular(leading, l1_slope[order[:rank]], trans="T")
    step[order[:rank]] = -linalg.solve_triangular(leading, rotated[:rank] + rotated_slope)
    return step, False


def _solve_narrow(matrix, residual, ridge, slope, l1_slope):
    """Minimise |matrix @ step + residual|² / 2 + ridge @ step² / 2 + slope @ step.

    `l1_slope` is the part of `slope` that comes from the L1 term. Return `(step, is_ray)`. If
    `is_ray`, the model has no minimum, and it decreases linearly along `step`.
    """
    if matrix.shape[1] == 0:
        return np.zeros(0), False
    hessian = _to_dense(matrix.T @ matrix)
    hessian[np.diag_indices_from(hessian)] += ridge
    norms = np.maximum(np.sqrt(hessian.diagonal()), 1e-60)
    hessian /= norms
    hessian /= norms[:, None]
    factor, status = linalg.lapack.dpotrf(hessian.T, overwrite_a=True)
    if status == 0 and factor.diagonal().min() > MIN_CHOLESKY_PIVOT:
        gradient = (matrix.T @ residual + slope) / norms
        return -linalg.cho_solve((factor, False), gradient, check_finite=False) / norms, False
    step, is_ray = _solve_by_qr(
        _to_dense(matrix) / norms, residual, ridge / norms**2, slope / norms, l1_slope / norms
    )
    return step / norms, is_ray


def _solve_free_coordinates(matrix, residual, ridge, slope, l1_slope):
    """Solve the problem of `_solve_narrow` for a `matrix` of any shape.

    Woodbury's identity eliminates the L2-penalised columns of a wide one.
    """
    row_count, column_count = matrix.shape
    if column_count <= max(row_count, 100):
        return _solve_narrow(matrix, residual, ridge, slope, l1_slope)
    is_eliminated = _sum_column_squares(matrix) < 1e9 * ridge
    is_retained = ~is_eliminated
    ridge_roots = np.sqrt(ridge[is_eliminated])
    eliminated = matrix[:, is_eliminated] * (1 / ridge_roots)
    scaled_slope = slope[is_eliminated] / ridge_roots
    kernel = _to_dense(eliminated @ eliminated.T)
    kernel[np.diag_indices_from(kernel)] += 1
    factor = linalg.cholesky(kernel, lower=True, check_finite=False)
    retained = linalg.solve_triangular(factor, _to_dense(matrix[:, is_retained]), lower=True)
    residual = linalg.solve_triangular(factor, residual - eliminated @ scaled_slope, lower=True)
    step = np.zeros(column_count)
    step[is_retained], is_ray = _solve_narrow(
        retained, residual, ridge[is_retained], slope[is_retained], l1_slope[is_retained]
    )
    if not is_ray:
        residual = residual + retained @ step[is_retained]
        multipliers = linalg.solve_triangular(factor, residual, lower=True, trans="T")
        step[is_eliminated] = -(eliminated.T @ multipliers + scaled_slope) / ridge_roots
    return step, is_ray


def _compute_step_limits(point, step, lower, upper):
    """Return, for each coordinate, the multiple of `step` at which it reaches a bound."""
    distances = np.where(step > 0, upper, lower) - point
    with np.errstate(over="ignore"):
        return np.divide(distances, step, out=np.full(step.shape, np.inf), where=step != 0)


def _minimize_model(problem, parameters, matrix, residual):
    """Minimise the least-squares model plus the penalty, within the bounds, on an active set.

    Return the step, and the decrease that the model predicts for it.
    """
    origin = parameters.ravel()
    l1_strength = problem.l1_strength.ravel()
    l2_strength = problem.l2_strength.ravel()
    # Bounds on the step, which is accumulated apart from `origin` to keep its low digits.
    lower = problem.lower.ravel() - origin
    upper = problem.upper.ravel() - origin
    if problem.output_count > 1:
        # A free column can shift in all classes at once, so fix it in the first class.
        is_invariant = (problem.penalty_strength == 0) & (problem.lower == -np.inf)
        invariant_indices = np.flatnonzero((is_invariant & (problem.upper == np.inf))[0])
        lower[invariant_indices] = 0
        upper[invariant_indices] = 0
    has_l1 = l1_strength > 0
    norms = np.maximum(np.sqrt(_sum_column_squares(matrix) + l2_strength), 1e-60)

    def compute_model_change(step):
        product = matrix @ step
        l2_change = (l2_strength * step) @ (origin + step / 2)
        l1_change = l1_strength @ (abs(origin + step) - abs(origin))
        return product @ (residual + product / 2) + l2_change + l1_change

    step = np.zeros(len(origin))
    signs = np.sign(origin)
    is_free = (lower < 0) & (upper > 0) & ~(has_l1 & (origin == 0))
    previous_change = np.inf
    for _ in range(MAX_ACTIVE_SET_ITERATIONS):
        l1_slope = l1_strength * signs
        slope = l1_slope + l2_strength * (origin + step)
        direction = np.zeros(len(origin))
        direction[is_free], is_ray = _solve_free_coordinates(
            matrix if is_free.all() else matrix[:, is_free],
            residual + matrix @ step,
            l2_strength[is_free],
            slope[is_free],
            l1_slope[is_free],
        )
        orthant_lower = np.where(has_l1 & (signs > 0), np.maximum(lower, -origin), lower)
        orthant_upper = np.where(has_l1 & (signs < 0), np.minimum(upper, -origin), upper)
        limits = _compute_step_limits(step, direction, orthant_lower, orthant_upper)
        length = limits.min()
        if is_ray and length == np.inf:
            break
        if is_ray or length < 1:
            is_blocked = limits <= length
            boundary = np.where(direction > 0, orthant_upper, orthant_lower)
            truncated = np.clip(step + length * direction, orthant_lower, orthant_upper)
            truncated[is_blocked] = boundary[is_blocked]
            if length > 0 and not is_ray:
                # A projected step fixes many coordinates at once.
                truncated_change = compute_model_change(truncated)
                for trial_length in (1, 0.5, 0.25, 0.1):
                    trial = np.clip(step + trial_length * direction, orthant_lower, orthant_upper)
                    if trial_length > length and compute_model_change(trial) < truncated_change:
                        truncated = trial
                        is_blocked = limits <= trial_length
                        break
            step = truncated
            is_free &= ~is_blocked
            continue
        step = np.clip(step + direction, orthant_lower, orthant_upper)
        change = compute_model_change(step)
        if change >= previous_change:
            break
        previous_change = change
        point = origin + step
        gradient = matrix.T @ (residual + matrix @ step) + l2_strength * point
        right_slope = gradient + np.where(point >= 0, l1_strength, -l1_strength)
        left_slope = gradient + np.where(point > 0, l1_strength, -l1_strength)
        violations = np.maximum(
            np.where(step < upper, -right_slope, 0), np.where(step > lower, left_slope, 0)
        )
        violating = np.flatnonzero(~is_free & (violations > 1e-11 * l1_strength))
        if len(violating) == 0:
            break
        ranking = np.argsort(-violations[violating] / norms[violating])
        entering = violating[ranking[: max(10, is_free.sum() // 2)]]
        signs[entering] = np.sign(np.where(point == 0, -gradient, point))[entering]
        is_free[entering] = True
    return step.reshape(parameters.shape), -compute_model_change(step)


def _search_line(problem, parameters, scores, step):
    """Return the feasible step length that minimises the objective along `step`.

    An outlier's curvature is near zero until its margin nears 0. Only an exact search stops where
    the next Hessian includes that curvature.
    """
    score_step = _multiply_design(problem, step)
    weighted_step = score_step * problem.row_weights

    def compute_slope(length):
        point = parameters + length * step
        residuals = _evaluate_loss(problem, scores + length * score_step)[2]
        signs = np.sign(np.where(point == 0, step, point))
        penalty_gradient = problem.l2_strength * point + problem.l1_strength * signs
        return np.vdot(residuals, weighted_step) + np.vdot(penalty_gradient, step)

    initial_slope = compute_slope(0)
    if not initial_slope < 0:
        return 0.0
    slope = compute_slope(1)
    if abs(slope) <= -0.1 * initial_slope:
        return 1.0
    if slope < 0:
        limits = _compute_step_limits(parameters, step, problem.lower, problem.upper)
        high = np.clip(limits.min(), 1, MAX_STEP_LENGTH)
        if compute_slope(high) <= 0:
            return high
        return optimize.brentq(compute_slope, 1, high, rtol=1e-12, disp=False)
    high = 1.0
    while compute_slope(high / 100) > 0:
        high /= 100
    return optimize.brentq(compute_slope, high / 100, high, xtol=1e-300, rtol=1e-13, disp=False)


def _run_newton(problem, parameters, max_iterations):
    """Return the lowest objective, its parameters, and whether the last model predicted no more."""
    parameters = np.clip(parameters, problem.lower, problem.upper)
    scores = _compute_scores(problem, parameters)
    best_objective = _sum_objective(problem, parameters, scores)
    best_parameters = parameters
    stalled_count = 0
    for _ in range(max_iterations):
        matrix, residual = _build_least_squares_model(problem, scores)
        step, predicted_decrease = _minimize_model(problem, parameters, matrix, residual)
        if abs(predicted_decrease) <= 1e-13 * best_objective or best_objective < 1e-100:
            return best_objective, best_parameters, True
        length = _search_line(problem, parameters, scores, step)
        parameters = np.clip(parameters + length * step, problem.lower, problem.upper)
        scores = _compute_scores(problem, parameters)
        objective = _sum_objective(problem, parameters, scores)
        stalled_count = 0 if objective < best_objective * (1 - 1e-14) else stalled_count + 1
        if objective < best_objective:
            best_objective = objective
            best_parameters = parameters
        if stalled_count == 4 or length == 0:
            break
    return best_objective, best_parameters, abs(predicted_decrease) <= 1e-8 * best_objective


def compute_solution(problem, start=None, max_iterations=100):
    """Return the best feasible `Solution` found.

    `start` is None or `(coef, intercept)`. If Newton's method does not converge from it, a second
    run starts from zero.
    """
    starts = [np.zeros(problem.lower.shape)]
    if start is not None:
        starts.insert(0, _join_parameters(problem, *start))
    solutions = []
    for initial_parameters in starts:
        objective, parameters, has_converged = _run_newton(
            problem, initial_parameters, max_iterations
        )
        intercept = parameters[:, -1] if problem.fit_intercept else np.zeros(problem.output_count)
        solutions.append(Solution(objective, parameters[:, : problem.X.shape[1]], intercept))
        if has_converged:
            break
    return min(solutions, key=lambda solution: solution.objective)


def compute_optimum(problem, start=None):
    """Return the objective of `compute_solution`, which is an upper bound on the optimum."""
    return compute_solution(problem, start).objective


# Separation


def _standardize_columns(columns):
    """Return `(basis, transform)`, where `basis` is `columns @ transform` with rescaled rows.

    Only nearly dependent columns are replaced by their residuals. The others keep their exact
    zeros and ties, on which quasi-separation depends. A copy of other columns becomes zero.
    """
    scales = np.array([np.median(abs(c[c != 0])) if c.any() else 1.0 for c in columns.T])
    columns = columns / scales
    row_scales = np.maximum(abs(columns).max(axis=1, keepdims=True), 1)
    normalized = columns / row_scales
    norms = np.linalg.norm(normalized, axis=0)
    # Constant and discrete columns come first, so that they are not the ones replaced.
    order = np.argsort([len(np.unique(column)) for column in columns.T], kind="stable")
    orthonormal = np.zeros(columns.shape, order="F")
    orthonormal_transform = np.zeros((len(scales), len(scales)))
    transform = np.eye(len(scales))
    rank = 0
    for index in order:
        residual = normalized[:, index].copy()
        combination = transform[:, index].copy()
        for _ in range(2):
            projection = residual @ orthonormal[:, :rank]
            residual -= orthonormal[:, :rank] @ projection
            combination -= orthonormal_transform[:, :rank] @ projection
        residual_norm = np.linalg.norm(residual)
        if residual_norm <= RANK_TOLERANCE * norms[index]:
            normalized[:, index] = 0
            transform[:, index] = np.where(abs(combination) < 1e-9, 0, combination)
            continue
        orthonormal[:, rank] = residual / residual_norm
        orthonormal_transform[:, rank] = combination / residual_norm
        if residual_norm < 1e-3 * norms[index]:
            normalized[:, index] = orthonormal[:, rank] * np.sqrt(len(columns))
            transform[:, index] = orthonormal_transform[:, rank] * np.sqrt(len(columns))
        rank += 1
    # An outlier's row is scaled down only in part, to keep its other entries above tolerance.
    return normalized * np.minimum(row_scales, 1e3), transform / scales[:, None]


def _has_separating_column(columns, y, can_increase, can_decrease):
    """Return whether one coefficient of one class is a separating direction on its own."""
    indicators = (y[:, None] == np.arange(y.max() + 1)).astype(float)
    for signed_columns, is_allowed in ((columns, can_increase), (-columns, can_decrease)):
        has_positive = (signed_columns > 0).T @ indicators > 0
        has_negative = (signed_columns < 0).T @ indicators > 0
        for label in range(1 if y.max() == 1 else 0, y.max() + 1):
            has_loss = has_negative[:, label] | np.delete(has_positive, label, axis=1).any(axis=1)
            is_nonzero = (has_positive | has_negative).any(axis=1)
            if (is_allowed & is_nonzero & ~has_loss).any():
                return True
    return False


def _maximize_over_cone(gradient, constraints):
    """Maximise `gradient @ x` subject to `constraints @ x >= 0` and |x| <= 1.

    The program is degenerate at 0, so other HiGHS settings are tried after a numerical failure.
    """
    for method, tolerance, use_presolve in LINEAR_PROGRAM_SETTINGS:
        result = optimize.linprog(
            -gradient / max(abs(gradient).max(), 1),
            A_ub=-constraints,
            b_ub=np.zeros(len(constraints)),
            bounds=(-1, 1),
            method=method,
            options={
                "primal_feasibility_tolerance": tolerance,
                "dual_feasibility_tolerance": tolerance,
                "presolve": use_presolve,
                "time_limit": 10,
            },
        )
        if result.success:
            return result.x
    raise RuntimeError(f"The linear program for separation failed: {result.message}")


def _compute_rank(columns):
    norms = np.linalg.norm(columns, axis=0)
    return np.linalg.matrix_rank(columns / np.where(norms > 0, norms, 1), tol=RANK_TOLERANCE)


def is_separated(problem):
    """Return whether a feasible, unpenalised direction raises a margin and lowers none.

    A linear program maximises the sum of the margins over a box. It starts with the constraints
    of a sample of the rows, and adds those that its solution violates. The offset has no effect.
    Raises RuntimeError if HiGHS fails.
    """
    can_increase = problem.upper[0] == np.inf
    can_decrease = problem.lower[0] == -np.inf
    is_candidate = (problem.penalty_strength[0] == 0) & (can_increase | can_decrease)
    if not is_candidate.any():
        return False
    can_increase = can_increase[is_candidate]
    can_decrease = can_decrease[is_candidate]
    has_weight = problem.row_weights > 0
    y = problem.y[has_weight]
    columns = _to_dense(problem.design[:, is_candidate])[has_weight]
    if _has_separating_column(columns, y, can_increase, can_decrease):
        return True
    if problem.fit_intercept and is_candidate.sum() == 1:
        return len(np.unique(y)) < problem.class_count
    basis, transform = _standardize_columns(columns)

    row_indices, other_classes = np.nonzero(y[:, None] != np.arange(problem.class_count))
    identity = np.eye(problem.class_count)[:, -problem.output_count :]
    contrasts = identity[y[row_indices]] - identity[other_classes]
    margins = (contrasts[:, :, None] * basis[row_indices, None]).reshape(len(row_indices), -1)
    cone = np.vstack([transform[~can_decrease], -transform[~can_increase]])
    cone = np.kron(np.eye(problem.output_count), cone / abs(cone).max(axis=1, keepdims=True))
    margin_sums = margins.sum(axis=0)
    batch_size = 50 + 3 * margins.shape[1]
    is_included = np.zeros(len(margins), bool)
    is_included[:: max(1, len(margins) // batch_size)] = True
    while True:
        direction = _maximize_over_cone(margin_sums, np.vstack([margins[is_included], cone]))
        values = margins @ direction
        if values.sum() < 1e-4:
            return False
        violated = np.flatnonzero(~is_included & (values < -1e-9))
        if len(violated) == 0:
            # The program's tolerance hides tiny negative margins, such as beside an outlier. A
            # direction cannot leave rows of full rank unchanged and still move another row.
            is_unchanged = np.ones(len(y), bool)
            is_unchanged[row_indices[values > 1e-6]] = False
            if problem.output_count > 1 or not is_unchanged.any():
                return True
            return bool(_compute_rank(columns[is_unchanged]) < columns.shape[1])
        is_included[violated[np.argsort(values[violated])[:batch_size]]] = True
