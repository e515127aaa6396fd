"""The linear program that decides separation.

It finds c with Mc ≥ 0 and as many positive entries of Mc as possible. M has a row for each pair
(see pairs.py) and a column for each direction, and holds the margins.
"""

import numpy as np
from scipy.special import expit, log_expit

from ..backends.contract import Array

# On normalised rows, a smaller margin counts as 0.
POSITIVE_MARGIN = 1e-6
# The solver has the same tolerance, so that no constraint that it has satisfied looks violated.
FEASIBILITY_TOLERANCE = 1e-9
# Constraint generation starts with this many rows, and adds at most as many in a round.
CONSTRAINT_BATCH = 2000
# Whitening fills in a sparse matrix, so it is done only for a condition number above this value.
MAX_CONDITION = 1e3
# A singular value below this fraction of the largest belongs to a combination that moves no margin.
RANK_TOLERANCE = 1e-13
# The simplex method takes seconds on a dense matrix with many more entries than this.
PRESOLVE_ENTRIES = 50_000
# After this many Newton steps, nearly every margin that can grow exceeds TIED_MARGIN.
PRESOLVE_ITERATIONS = 40
TIED_MARGIN = 15.0
# Each Newton step takes the best of these lengths. A length of 0 ends the iteration.
STEP_LENGTHS = (0, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1, 2, 4)


def find_separating_combination(margins: Array, signs: Array) -> Array | None:
    """Return c with `margins @ c ≥ 0` and `signs @ c ≥ 0` that has the most positive margins.

    Return None if every such c leaves all the margins at 0.
    """
    matrix = np.vstack([margins, signs])
    is_margin = np.arange(len(matrix)) < len(margins)
    is_nonzero = matrix.any(axis=1)
    matrix = matrix[is_nonzero]
    is_margin = is_margin[is_nonzero]
    if not is_margin.any():
        return None
    matrix, basis = _normalise_rows(matrix)
    combination = np.zeros(matrix.shape[1])
    if matrix.size > PRESOLVE_ENTRIES:
        combination = _find_feasible_start(matrix)
    # A large enough multiple of that direction satisfies its positive rows whatever is added to it.
    is_positive = matrix @ combination > POSITIVE_MARGIN
    addition = _solve_program(matrix[~is_positive], is_margin[~is_positive])
    ratios = -(matrix[is_positive] @ addition) / (matrix[is_positive] @ combination)
    combination = (1 + 2 * ratios.max(initial=0)) * combination + addition
    if not (matrix[is_margin] @ combination > POSITIVE_MARGIN).any():
        return None
    return basis @ combination


def _find_feasible_start(matrix: Array) -> Array:
    """Return a feasible c, or 0, from Newton's method on Σ log(1 + exp(−matrix @ c)).

    The margins that can be positive grow without limit. Projecting c onto the null space of the
    other rows makes it feasible, and leaves the linear program only those rows.
    """
    combination = np.zeros(matrix.shape[1])
    margins = np.zeros(len(matrix))
    for _ in range(PRESOLVE_ITERATIONS):
        residuals = expit(-margins)
        scaled = matrix * np.sqrt(residuals * (1 - residuals))[:, None]
        hessian = scaled.T @ scaled + RANK_TOLERANCE * len(matrix) * np.eye(len(combination))
        step = np.linalg.solve(hessian, residuals @ matrix)
        moves = matrix @ step
        likelihoods = [log_expit(margins + length * moves).sum() for length in STEP_LENGTHS]
        length = STEP_LENGTHS[np.argmax(likelihoods)]
        combination = combination + length * step
        margins = margins + length * moves
        if margins.min() > 0 or length == 0:
            break
    is_tied = margins < (TIED_MARGIN if margins.min() <= 0 else 0)
    if is_tied.any():
        combination -= np.linalg.lstsq(matrix[is_tied], margins[is_tied], RANK_TOLERANCE)[0]
    combination /= max(np.abs(combination).max(), 1)
    is_feasible = (matrix @ combination).min() >= -FEASIBILITY_TOLERANCE
    return combination if is_feasible else np.zeros(len(combination))


def _solve_program(matrix: Array, is_margin: Array) -> Array:
    """Return c with `matrix @ c ≥ 0` and the most positive entries among `is_margin`."""
    combination = np.zeros(matrix.shape[1])
    is_constrained = np.arange(len(matrix)) % (len(matrix) // CONSTRAINT_BATCH + 1) == 0
    # The sum of two solutions is a solution, so each round need only add to the positive set.
    is_pending = is_margin.copy()
    while is_pending.any():
        solution = _maximise_objective(matrix, matrix[is_pending].sum(axis=0), is_constrained)
        is_positive = is_pending & (matrix @ solution > POSITIVE_MARGIN)
        if not is_positive.any():
            break
        combination += solution
        is_pending &= ~is_positive
    return combination


def _normalise_rows(matrix: Array) -> tuple[Array, Array]:
    """Return the matrix with unit rows in a well-conditioned basis, and that basis."""
    # The geometric mean of a column's nonzero entries is insensitive to outliers.
    is_nonzero = matrix != 0
    logarithms = np.log(np.abs(matrix), out=np.zeros_like(matrix), where=is_nonzero)
    scales = np.exp(-logarithms.sum(axis=0) / np.maximum(is_nonzero.sum(axis=0), 1))
    basis = np.diag(scales)[:, is_nonzero.any(axis=0)]
    matrix = (matrix * scales)[:, is_nonzero.any(axis=0)]
    matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
    _, singular_values, rotation = np.linalg.svd(np.linalg.qr(matrix, mode="r"), False)
    is_kept = singular_values > RANK_TOLERANCE * singular_values[0]
    if singular_values[0] > MAX_CONDITION * singular_values[is_kept][-1]:
        whitening = rotation[is_kept].T / singular_values[is_kept]
        matrix = matrix @ whitening
        basis = basis @ whitening
        matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
    return matrix, basis


def _maximise_objective(matrix: Array, objective: Array, is_constrained: Array) -> Array:
    """Maximise `objective @ c` for `matrix @ c ≥ 0` and |c| ≤ 1, by constraint generation.

    `is_constrained` marks the rows that the solver sees, and grows in place.
    """
    from scipy.optimize import linprog

    options = {"primal_feasibility_tolerance": FEASIBILITY_TOLERANCE}
    while True:
        rows = matrix[is_constrained]
        result = linprog(-objective, -rows, np.zeros(len(rows)), bounds=(-1, 1), options=options)
        if result.x is None:
            return np.zeros(len(objective))
        margins = np.where(is_constrained, 0, matrix @ result.x)
        violated = np.flatnonzero(margins < -FEASIBILITY_TOLERANCE)
        if not len(violated):
            return result.x
        is_constrained[violated[np.argsort(margins[violated])[:CONSTRAINT_BATCH]]] = True
