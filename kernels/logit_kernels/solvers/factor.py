"""Factors of a Hessian whose columns may differ widely in scale, or be nearly dependent.

Forming XᵀDX squares the condition number, so a direction v with |Xv| below about 1e-8 of its
terms is lost in the matrix, though X still holds it. As in CholeskyQR2, a first factor finds such
directions, and their curvature is then measured again from the data, as Xᵀ(D(Xv)).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dpotrf, dpotrs, dpstrf, dtrtri

from ..backends.contract import Array
from ..backends.threads.blas import with_serial_blas
from ..model.layout import ParameterLayout
from ..tuning import SERIAL_LAPACK_SIZES
from .loops import find_smallest_pivot
from .problem import Problem

# A plain Cholesky factor is used only if every pivot exceeds this, at a unit diagonal.
MIN_PIVOT = 1e-5
# In an ill-conditioned matrix, a coordinate is strong if its squared pivot exceeds this fraction of
# its diagonal entry.
STRONG_PIVOT_FRACTION = 1e-8
# A score below this fraction of the magnitudes of its terms is rounding error.
RESOLUTION = 3e-14
# This is the relative rounding error of a well-conditioned sum: a few machine epsilons.
SUM_ROUNDING = 1e-15
# A smaller diagonal entry has underflowed, so its coordinate has no curvature.
MIN_DIAGONAL = 1e-290
# Each round of whitening resolves about half of the digits that remain.
MAX_WHITENING_ROUNDS = 6
# A direction can be declared null only if its curvature before orthogonalisation is within this
# factor of its squared score error. Otherwise the subtraction itself is too inexact.
MAX_NULL_CURVATURE_RATIO = 1e4


class LinearSystem(NamedTuple):
    """`matrix` is the loss's Hessian plus diag(curvatures).

    `multiply_loss` measures the first term's product with each column of its argument from the
    data. `column_norms` is from `compute_column_norms`.
    """

    matrix: Array
    multiply_loss: Callable[[Array], Array]
    curvatures: Array
    column_norms: Array


def call_lapack(
    size: int, function: Callable[..., Any], *arguments: object, **options: object
) -> Any:
    """Call `function` on one BLAS thread, so that its bits do not depend on the thread count.

    `size` is the matrix's order. LAPACK uses one thread for a small matrix in any case.
    """
    if size < SERIAL_LAPACK_SIZES.start:
        return function(*arguments, **options)
    return with_serial_blas(function, *arguments, **options)


def _compute_pivoted_cholesky(matrix: Array, errors: Array) -> tuple[Array, Array, Array]:
    """Factorise `matrix` on the indices whose squared pivots exceed their `errors`.

    Return the lower factor, those indices in its order, and the remaining indices.
    """
    roots = np.sqrt(errors)
    scaled = matrix / roots / roots[:, None]
    factor, order, rank, _ = dpstrf(scaled.T, tol=1, lower=True)
    if not scaled.diagonal().max() > 1:
        rank = 0  # LAPACK accepts the first pivot whatever its size.
    resolved = order[:rank] - 1
    remaining = order[rank:] - 1
    factor = np.asfortranarray(np.tril(factor[:rank, :rank]) * roots[resolved, None])
    return factor, resolved, remaining


def _multiply_serially(matrix: Array, vectors: Array) -> Array:
    """Return `matrix @ vectors` without starting BLAS's threads."""
    return np.einsum("ij,j...->i...", matrix, vectors)


def _solve_cholesky(factor: Array, vectors: Array) -> Array:
    if vectors.ndim > 1 or len(vectors) < SERIAL_LAPACK_SIZES.start:
        return dpotrs(factor, vectors, lower=True)[0]
    # For one vector, LAPACK would spend most of its time rearranging the factor.
    return dtrsv(factor, dtrsv(factor, vectors, lower=1), lower=1, trans=1, overwrite_x=1)


class Factor:
    """The Cholesky factor of a well-conditioned Hessian, which has no weak or null directions."""

    is_well_conditioned = True
    has_full_rank = True

    def __init__(self, cholesky: Array) -> None:
        self.cholesky = cholesky

    def solve(self, vectors: Array) -> Array:
        """Return the inverse Hessian times one vector, or times each column of a matrix."""
        return _solve_cholesky(self.cholesky, vectors)

    def solve_resolved(self, vectors: Array) -> Array:
        """Solve only on the directions that have curvature."""
        return self.solve(vectors)

    def solve_null(self, vector: Array) -> Array:
        """Solve on the directions that change no score, for a vector without rounding error."""
        return np.zeros(len(vector))

    def estimate_rounding_error(self, point: Array) -> float:
        """Estimate the error that cancellation in the scores adds to the objective at `point`."""
        return 0.0

    def compute_inverse_root(self) -> Array:
        """Return R such that RRᵀ is the inverse on the directions that have curvature.

        The weak directions are its last columns.
        """
        size = len(self.cholesky)
        return call_lapack(size, dtrtri, self.cholesky, lower=1)[0].T if size else np.eye(0)

    def get_weak_directions(self) -> Array:
        """Return, as columns, the directions whose curvature was measured from the data."""
        return np.empty((len(self.cholesky), 0))

    def get_null_directions(self) -> Array:
        """Return, as columns, the directions along which the loss has no curvature."""
        return np.empty((len(self.cholesky), 0))


class WhitenedFactor(Factor):
    """The factor of an ill-conditioned Hessian. It splits the parameter space into four parts:

    - `strong_indices` are the coordinates that the matrix resolves. `cholesky` is their factor.
    - `weak_directions` each have unit curvature, and are conjugate to all the others.
    - `null_directions` change no score by more than its rounding error.
    - `flat_indices` are the coordinates whose diagonal entry is 0.
    """

    is_well_conditioned = False

    def __init__(self, system: LinearSystem, total_weight: float) -> None:
        hessian = system.matrix
        self.column_norms = system.column_norms
        self.total_weight = total_weight
        diagonal = hessian.diagonal()
        is_flat = diagonal < MIN_DIAGONAL
        self.flat_indices = np.flatnonzero(is_flat)
        flat_norms = self.column_norms[self.flat_indices]
        self.flat_errors = RESOLUTION * np.where(flat_norms > 0, flat_norms, 1)

        errors = np.where(is_flat, 1, STRONG_PIVOT_FRACTION * diagonal)
        self.cholesky, self.strong_indices, remaining = _compute_pivoted_cholesky(hessian, errors)

        # Each remaining coordinate gives a direction that is conjugate to the strong ones.
        remaining = remaining[~is_flat[remaining]]
        self.weak_directions = np.zeros((len(hessian), 0))
        directions = -self.solve_resolved(hessian[:, remaining])
        directions[remaining, np.arange(len(remaining))] = 1
        null_directions = self._extract_weak_directions(system, directions)
        self.has_full_rank = not (null_directions.size or is_flat.any())
        self._factorise_null_space(system, null_directions)

    def _factorise_null_space(self, system: LinearSystem, directions: Array) -> None:
        """Normalise the null `directions`, and prepare to project onto them and solve on them."""
        # Of the steps that differ along null directions, `solve` takes the shortest in the norm of
        # the Hessian's diagonal. That gives duplicate columns equal coefficients.
        weighted = directions * system.matrix.diagonal()[:, None]
        lengths = np.sqrt(np.einsum("ij,ij->j", weighted, directions))
        directions = directions / lengths
        weighted = weighted / lengths
        relative_ridge = SUM_ROUNDING * len(lengths)
        gram = directions.T @ weighted + relative_ridge * np.eye(len(lengths))
        self.null_directions = directions
        self.null_dual_basis = np.linalg.solve(gram, weighted.T)
        self.null_errors = self._estimate_score_errors(directions)

        # Only the penalty has curvature here. The ridge keeps its matrix positive definite.
        penalties = directions.T @ (system.curvatures[:, None] * directions)
        ridge = self.null_errors**2 + relative_ridge * penalties.diagonal()
        self.null_cholesky = np.linalg.cholesky(penalties + np.diag(ridge + 1e-300))

    def _estimate_score_errors(self, directions: Array) -> Array:
        """Return the norm of the scores' rounding errors along each column of `directions`."""
        return RESOLUTION * np.linalg.norm(directions * self.column_norms[:, None], axis=0)

    def _extract_weak_directions(self, system: LinearSystem, directions: Array) -> Array:
        """Add the part of `directions` that the data resolves to `weak_directions`.

        Return the remaining directions, which are null.
        """
        null_parts = []
        for _ in range(MAX_WHITENING_ROUNDS):
            if not directions.size:
                break
            penalty_products = system.curvatures[:, None] * directions
            products = system.multiply_loss(directions) + penalty_products
            curvatures = np.abs(np.einsum("ij,ij->j", directions, products))
            penalty_curvatures = np.einsum("ij,ij->j", directions, penalty_products)
            # A Gram-Schmidt step against the resolved directions leaves a Schur complement.
            directions = directions - self.solve_resolved(products)
            gram = directions.T @ products
            score_errors = self._estimate_score_errors(directions)
            gram_errors = score_errors * (score_errors + np.sqrt(curvatures))
            is_null = (gram.diagonal() - penalty_curvatures <= score_errors**2) & (
                curvatures - penalty_curvatures <= MAX_NULL_CURVATURE_RATIO * score_errors**2
            )
            null_parts.append(directions[:, is_null])
            directions = directions[:, ~is_null]
            if directions.size:
                gram = gram[np.ix_(~is_null, ~is_null)]
                directions = self._whiten_directions(directions, gram, gram_errors[~is_null])
        return np.hstack([*null_parts, directions])

    def _whiten_directions(self, directions: Array, gram: Array, errors: Array) -> Array:
        """Whiten the `directions` that their `gram` matrix resolves, and add them to the weak ones.

        Return the other directions, made conjugate to those.
        """
        gram = (gram + gram.T) / 2
        cholesky, resolved, remaining = _compute_pivoted_cholesky(gram, errors)
        solve_lower = partial(solve_triangular, cholesky, lower=True, check_finite=False)
        whitened = solve_lower(directions[:, resolved].T).T
        self.weak_directions = np.hstack([self.weak_directions, whitened])
        return directions[:, remaining] - whitened @ solve_lower(gram[np.ix_(resolved, remaining)])

    def _solve_strong(self, vectors: Array) -> Array:
        solutions = np.zeros(vectors.shape)
        indices = self.strong_indices
        if len(indices) and vectors.size:
            solutions[indices] = _solve_cholesky(self.cholesky, vectors[indices])
        return solutions

    def solve_resolved(self, vectors: Array) -> Array:
        weak = self.weak_directions
        return self._solve_strong(vectors) + weak @ (weak.T @ vectors)

    def solve(self, vectors: Array) -> Array:
        null_slopes = _multiply_serially(self.null_directions.T, vectors)
        resolved = vectors - _multiply_serially(self.null_dual_basis.T, null_slopes)
        weak_slopes = _multiply_serially(self.weak_directions.T, resolved)
        step = self._solve_strong(resolved) + _multiply_serially(self.weak_directions, weak_slopes)
        # A null direction is ignored only if rounding can explain its slope. Otherwise it counts in
        # the step, and so in the Newton decrement.
        if len(null_slopes):
            null_slopes = self._zero_rounding_errors(null_slopes, self.null_errors)
            null_step = _solve_cholesky(self.null_cholesky, null_slopes)
            null_change = null_step - _multiply_serially(self.null_dual_basis, step)
            step += _multiply_serially(self.null_directions, null_change)
        flat_slopes = self._zero_rounding_errors(vectors[self.flat_indices], self.flat_errors)
        step[self.flat_indices] = (flat_slopes.T / self.flat_errors**2).T
        return step

    def solve_null(self, vector: Array) -> Array:
        if not self.null_directions.size:
            return np.zeros(len(vector))
        slopes = _multiply_serially(self.null_directions.T, vector)
        # The error of a null direction's component is its score error over that column's norm.
        norms = np.where(self.column_norms > 0, self.column_norms, np.inf)
        slope_errors = self.null_errors * (np.abs(vector) / norms).sum()
        slopes[np.abs(slopes) <= slope_errors] = 0
        return _multiply_serially(self.null_directions, _solve_cholesky(self.null_cholesky, slopes))

    def _zero_rounding_errors(self, slopes: Array, score_errors: Array) -> Array:
        """Set to 0 the `slopes` within the Cauchy-Schwarz bound that `score_errors` implies."""
        max_errors = score_errors * math.sqrt(self.total_weight)
        return np.where(np.abs(slopes.T) <= max_errors, 0, slopes.T).T

    def estimate_rounding_error(self, point: Array) -> float:
        return estimate_rounding_error(point, self.column_norms)

    def compute_inverse_root(self) -> Array:
        strong_root = np.zeros((len(self.column_norms), len(self.strong_indices)))
        strong_root[self.strong_indices] = super().compute_inverse_root()
        return np.hstack([strong_root, self.weak_directions])

    def get_weak_directions(self) -> Array:
        return self.weak_directions

    def get_null_directions(self) -> Array:
        flat_directions = np.arange(len(self.column_norms))[:, None] == self.flat_indices
        return np.hstack([self.null_directions, flat_directions])


def try_cholesky(problem: Problem, hessian: Array) -> Array | None:
    """Return the lower factor of `hessian`, or None if it is too ill-conditioned for one."""
    size = len(hessian)
    if size > SERIAL_LAPACK_SIZES.stop and not problem.is_reproducible:
        factor, status = dpotrf(hessian.T, lower=True, clean=True)
    else:
        factor, status = call_lapack(size, dpotrf, hessian.T, lower=True, clean=True)
    if status != 0 or find_smallest_pivot(factor.T, hessian) <= MIN_PIVOT:
        return None
    return factor


def compute_column_norms(layout: ParameterLayout, diagonal: Array) -> Array:
    """Return the norms that scale rounding errors, from the diagonal of a centred Hessian."""
    if layout.centre is None:
        return np.sqrt(diagonal)
    # A pass rounds the terms of a score or a gradient before they are centred.
    squares = layout.as_table(diagonal)
    return np.sqrt(squares + np.append(layout.centre**2, 0) * squares[:, -1:]).reshape(-1)


def estimate_rounding_error(point: Array, column_norms: Array) -> float:
    """Estimate the error that cancellation in the scores adds to the objective at `point`."""
    return SUM_ROUNDING * math.sqrt(np.square(point * column_norms).sum())


def _create_whitened_factor(problem: Problem, system: LinearSystem) -> Factor:
    return call_lapack(len(system.matrix), WhitenedFactor, system, problem.total_weight)


def factorise_system(problem: Problem, system: LinearSystem) -> Factor:
    """Return a plain factor of `system` if it is well conditioned, and otherwise a whitened one."""
    if not len(system.matrix):
        return Factor(system.matrix)
    if (factor := try_cholesky(problem, system.matrix)) is not None:
        return Factor(factor)
    return _create_whitened_factor(problem, system)


def factorise_hessian(problem: Problem, point: Array, hessian: Array | None = None) -> Factor:
    """Factorise `problem.compute_hessian(point)`, which may be given as `hessian`.

    Unlike `factorise_system`, this computes the column norms only if the plain factor fails.
    """
    hessian = problem.compute_hessian(point) if hessian is None else hessian
    if (factor := try_cholesky(problem, hessian)) is not None:
        return Factor(factor)
    norms = compute_column_norms(problem.layout, hessian.diagonal())
    multiply_loss = partial(problem.multiply_loss_hessian, point)
    system = LinearSystem(hessian, multiply_loss, problem.penalty.curvatures, norms)
    return _create_whitened_factor(problem, system)
