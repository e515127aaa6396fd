"""Detection of the coefficients that the data leaves undetermined, by aliasing or separation."""

import math
from typing import NamedTuple

import numpy as np

from ..backends.contract import Array
from ..model.layout import ParameterLayout
from ..solvers.factor import Factor, factorise_hessian
from ..solvers.loss_hessian import LossHessian
from ..solvers.margin_program import find_separating_combination
from ..solvers.problem import Problem
from ..solvers.separation import Separation, compute_removed_margins, find_separation
from ..solvers.solver import solve
from ..solvers.state import SolverOptions

# A fit whose loss is below this fraction of the null model's has separated all its rows.
SEPARATED_LOSS = 1e-7
# The linear programs for the signs of separating coefficients get this many matrix entries in all.
MAX_PROGRAM_ENTRIES = 10**7
# A component below this fraction of its direction's largest one is rounding error.
MIN_RELATIVE_COMPONENT = 1e-6
# A warning about complete separation tries to name only this many columns, fewest first. Each try
# is a fit, with at most SUBSET_MAX_ITERATIONS iterations.
SUBSET_SIZES = (1, 2, 3, 5)
SUBSET_TOLERANCE = 1e-6
SUBSET_MAX_ITERATIONS = 60
# A column that adds more than this to a typical row's score saturates its probability.
SATURATING_SCORE = 5


class Identification(NamedTuple):
    """The parameters that the data does not determine. The arrays are over reported parameters."""

    problem: Problem  # The problem without the separated rows.
    factor: Factor  # The factor of that problem's Hessian.
    is_aliased: Array
    is_separating: Array
    aliased_rank: int  # The number of independent directions that change no score.
    undetermined_rank: int  # The number of those directions and the separating ones.
    signs: Array  # A separating coefficient's sign, or NaN if either sign can separate.


def to_reported_parameters(layout: ParameterLayout, vectors: Array) -> Array:
    """Convert each column of `vectors` from the solver's parameters to those of a summary.

    Reported parameters are for uncentred columns, and under softmax relative to the first class.
    """
    table = vectors.reshape(layout.output_count, layout.size // layout.output_count, -1).copy()
    if layout.centre is not None:
        table[:, -1] -= np.einsum("j,ajm->am", layout.centre, table[:, :-1])
    if layout.output_count > 1:
        table = table[1:] - table[0]
    return table.reshape(table.shape[0] * table.shape[1], -1)


def _find_null_support(problem: Problem, factor: Factor) -> tuple[Array, int]:
    """Return the support of the Hessian's null directions, and their rank.

    The support is a mask with a row for each reported parameter and a column for each direction.
    """
    layout = problem.layout
    directions = factor.get_null_directions()
    if not directions.size:
        parameter_count = len(to_reported_parameters(layout, np.zeros(layout.size)))
        return np.zeros((parameter_count, 0), bool), 0
    # Scale each component by its column's magnitude, so that the units of X do not matter.
    scales = 2 * problem.data.statistics.norm / math.sqrt(problem.total_weight)
    means = problem.data.statistics.mean + (0 if layout.centre is None else layout.centre)
    scales = np.where(scales > 0, scales, np.where(means != 0, np.abs(means), 1))
    parameter_scales = np.append(scales, 1) if layout.fit_intercept else scales
    components = np.abs(to_reported_parameters(layout, directions))
    components *= np.resize(parameter_scales, len(components))[:, None]
    if layout.fit_intercept:
        # An intercept's component includes each slope's rounding error times its column's mean.
        stride = layout.column_count + 1
        error_growth = 1 + MIN_RELATIVE_COMPONENT * np.abs(means / scales).max(initial=0)
        components[stride - 1 :: stride] /= error_growth
    largest = components.max(axis=0)
    if layout.output_count > 1:
        # A column without curvature has a direction for each class, of which one is redundant.
        normalised = directions / np.abs(directions).max(axis=0)
        rank = int(np.linalg.matrix_rank(to_reported_parameters(layout, normalised)))
    else:
        rank = int(np.count_nonzero(largest))
    return components > MIN_RELATIVE_COMPONENT * largest, rank


def identify_parameters(
    problem: Problem, point: Array, separation: Separation | None, factor: Factor
) -> Identification:
    """Find the aliased and the separating parameters. `factor` is of the Hessian at `point`."""
    if separation is None:
        support, rank = _find_null_support(problem, factor)
        is_aliased = support.any(axis=1)
        is_separating = np.zeros_like(is_aliased)
        signs = np.full(len(is_aliased), np.nan)
        return Identification(problem, factor, is_aliased, is_separating, rank, rank, signs)

    # With all scores at 0, every row has curvature, so only aliasing gives null directions.
    origin_factor = factorise_hessian(problem.with_offset(None), np.zeros(problem.size))
    support, aliased_rank = _find_null_support(problem, origin_factor)
    is_aliased = support.any(axis=1)
    # Without the separated rows, the separating directions are null too.
    factor = factorise_hessian(separation.remainder, point)
    support, rank = _find_null_support(problem, factor)
    is_separating = support.any(axis=1) & ~is_aliased
    signs = np.sign(to_reported_parameters(problem.layout, separation.witness)[:, 0])
    if rank > aliased_rank + 1:
        separating_signs = np.where(is_separating, signs, 0)
        signs[~_find_fixed_signs(separation, point, factor, support, separating_signs)] = np.nan
    return Identification(
        separation.remainder, factor, is_aliased, is_separating, aliased_rank, rank, signs
    )


def _find_fixed_signs(
    separation: Separation, point: Array, factor: Factor, support: Array, signs: Array
) -> Array:
    """Return a mask of the coefficients to which no separating direction gives the opposite sign.

    Each takes a linear program, so those with the largest effect are examined first.
    """
    remainder = separation.remainder
    layout = remainder.layout
    directions = factor.get_null_directions()
    is_fixed = np.zeros(len(signs), bool)
    pair_count = remainder.data.row_count * (remainder.family.n_classes - 1)
    if separation.is_complete and pair_count * directions.shape[1] > MAX_PROGRAM_ENTRIES:
        return is_fixed
    hessian = LossHessian(remainder, point)
    hessian.measure_column_norms()
    margins = compute_removed_margins(remainder, directions.T.copy(), hessian.column_norms)[0]
    components = np.where(support, to_reported_parameters(layout, directions), 0)
    norms = remainder.data.statistics.norm
    if layout.fit_intercept:
        norms = np.append(norms, math.sqrt(remainder.total_weight))
    witness = to_reported_parameters(layout, separation.witness)[:, 0]
    effects = np.abs(witness) * np.resize(norms, len(signs))
    order = [index for index in np.argsort(-effects) if signs[index]]
    for index in order[: MAX_PROGRAM_ENTRIES // (margins.size + 1)]:
        opposite = -signs[index] * components[index : index + 1]
        is_fixed[index] = find_separating_combination(opposite, margins) is None
    return is_fixed


def find_separating_columns(problem: Problem, point: Array, separation: Separation | None) -> Array:
    """Return the indices of the columns that separate a fit's data, the largest effect first."""
    layout = problem.layout
    magnitudes = np.abs(layout.get_coef(point)).max(axis=0)
    effects = magnitudes * problem.data.statistics.norm
    ranked = np.argsort(-effects, kind="stable")
    separation = separation or find_separation(problem, point)
    if separation is not None and not separation.is_complete:
        witness = layout.get_coef(separation.witness)
        components = np.ptp(witness, axis=0) if layout.output_count > 1 else np.abs(witness[0])
        components = components * problem.data.typical_magnitudes
        return ranked[components[ranked] > MIN_RELATIVE_COMPONENT * components.max()]

    # All the rows are separated, and a few columns may be enough to separate them.
    ranked = ranked[: np.count_nonzero(effects)]
    for size in SUBSET_SIZES:
        if size < len(ranked):
            subproblem = problem.select_columns(np.sort(ranked[:size]))
            state = solve(subproblem, None, SolverOptions(SUBSET_TOLERANCE, SUBSET_MAX_ITERATIONS))
            if state.value < SEPARATED_LOSS * problem.null_loss:
                return ranked[:size]
    is_saturating = (magnitudes * problem.data.typical_magnitudes > SATURATING_SCORE)[ranked]
    return ranked[is_saturating] if is_saturating.any() else ranked
