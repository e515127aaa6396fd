"""The duality gap: the only test that can declare a convex fit converged.

The objective is P(θ) = Σᵢ sᵢ ℓ(zᵢ, yᵢ) + R(θ), with z = Xθ + offset. R is the penalty, and is
infinite outside the bounds. Let p(θ) be the fitted probabilities.

**The bound.** For any probabilities q, Fenchel's identity for log-sum-exp gives

    ℓ(z, y) = (q − y)ᵀz + entropy(q) + KL(q ‖ p).

Let u = Xᵀ(s (q − y)). Summing over the rows, at any parameters t,

    P(t) = constant(q) + Σᵢ sᵢ KL(qᵢ ‖ pᵢ(t)) + uᵀt + R(t).

A divergence is not negative, so the optimum P* is at least constant(q) + min_t [uᵀt + R(t)], and

    P(θ) − P* ≤ Σᵢ sᵢ KL(qᵢ ‖ pᵢ(θ))  +  Σⱼ (uⱼθⱼ + Rⱼ(θⱼ) − min_t [uⱼt + Rⱼ(t)]).

These are the *divergence* and the *penalty gap*. Both are 0 at the optimum, with q = p.

**The dual point.** From a point with the loss gradient g, and a direction Δ, take
q = p + h XΔ, where h is the rows' curvature at any anchor point, or 0 outside a sample. Then
u = g + HΔ, with H = Xᵀ diag(s h) X. If Δ is a Newton step, u meets the optimality conditions, and
the bound is close to the true gap. The validity of the bound does not depend on Δ, because u is
computed from the data and never assumed: a direction that a solver missed leaves a residual in it.

**Feasibility.** The penalty gap is finite only if |uⱼ| ≤ l1 on coordinates with only an L1 term,
and uⱼ = 0 on those with no penalty and no bound. The first is met by scaling q − y. The second is
met by a correction to Δ, from a factor of that block of H. Entries of q are clipped at the
rounding error of p, and the effect of that on u is measured.

**Rounding.** uⱼ is a sum of terms xᵢⱼ sᵢ (qᵢ − yᵢ), so Cauchy-Schwarz bounds its rounding error by
a few machine epsilons times the column's norm times the residuals' norm. That part of uⱼ counts as
zero. Corrections are added to u one at a time, which is iterative refinement.
"""

import math
from typing import NamedTuple

import numpy as np

from ..backends.contract import Array
from .certificate_loops import compute_penalty_gap
from .factor import RESOLUTION
from .loops import compute_kkt_slacks, dot
from .loss_hessian import LossHessian
from .problem import Problem

# A gradient's rounding error, relative to its Cauchy-Schwarz bound. A larger value would hide a gap
# above 1e-6 along columns that agree in 12 digits.
GRADIENT_ROUNDING = 1e-15
# Each refinement gains at least three digits, and the residual starts at most 15 too large.
MAX_REFINEMENTS = 5
# A second round corrects the first one's clipping, and a third the clipping of that correction.
MAX_CLIPPING_ROUNDS = 3
# If no probability changes by a larger fraction, q is well inside the simplex.
INTERIOR_CHANGE = 0.5
# Exponents are capped at this value, which cannot overflow and already makes a bound useless.
MAX_EXPONENT = 100


class Certificate(NamedTuple):
    """At `point`, `gap` bounds the objective less its optimum, and `value` bounds it from below.

    `is_interior` says that q is close to p in every entry, and `proves_overlap` that the dual point
    also shows that the data is not separated.
    """

    point: Array
    gap: float
    value: float
    is_interior: bool = False
    proves_overlap: bool = False

    def is_within(self, tol: float) -> bool:
        return self.gap <= tol * self.value


class DualPoint:
    """The probabilities q = p + h XΔ, represented by Δ (`direction`) and u (`slopes`).

    `value` and `gradient` are those of `Problem.evaluate_objective` at `point`. The gap is that of
    `end`, which is never evaluated. Δ starts as `end - point`. If `hessian` comes from a sample of
    the rows, `end` must be `point`.
    """

    def __init__(
        self,
        problem: Problem,
        hessian: LossHessian,
        point: Array,
        value: float,
        gradient: Array,
        end: Array,
    ) -> None:
        penalty = problem.penalty
        self.problem = problem
        self.hessian = hessian
        self.point = point
        self.value = value
        self.gradient = gradient
        self.end = end
        self.residual_norm = problem.compute_residual_bound(value)
        self.step = self.direction = end - point
        self.loss_gradient = gradient - penalty.curvatures * point if penalty.l2 else gradient
        self.product = self.step
        self.step_energy = 0.0
        self.end_value = value
        if end is not point:
            self.product = hessian.multiply(self.step, self.residual_norm)
            self.step_energy = dot(self.step, self.product)
            # The objective is convex, so it lies above its linearisation.
            self.end_value += dot(gradient, self.step) + penalty.compute_l1_change(point, end)
        self.slopes = self.loss_gradient + self.product
        self.column_norms = hessian.column_norms
        self.block = hessian.factored_block

    def add_correction(self, direction: Array, product: Array | None = None) -> None:
        """Add `direction` to Δ. `product` is the Hessian times it, if that has been measured."""
        if product is None:
            product = self.hessian.multiply(direction, self.residual_norm)
        self.direction = self.direction + direction
        self.product = self.product + product
        self.slopes += product

    def replace_direction(self, direction: Array, product: Array) -> None:
        """Set Δ to `direction`, whose product with the Hessian has been measured."""
        self.direction = direction
        self.product = product
        self.slopes = self.loss_gradient + product

    def compute_certificate(
        self, max_gap: float, drift: float | None = None, is_precise: bool = False
    ) -> Certificate:
        """Bound the gap of `end`, with no more work than it takes to compare it with `max_gap`.

        If `drift` is given, it bounds the change of every score from the Hessian's anchor to
        `point`, and the rows are not read for the divergence. With `is_precise`, they always are.
        """
        scale, penalty_gap = self._refine_slopes(max_gap)
        if not penalty_gap <= max_gap or not self._is_feasible_on_other_columns():
            return Certificate(self.end, math.inf, self.end_value)
        divergence, largest_change = self._compute_divergence_bound(scale, drift)
        if is_precise or (drift is None and not divergence + penalty_gap <= max_gap):
            divergence, largest_change, penalty_gap = self._measure_gap(scale, penalty_gap, max_gap)
        # By Stiemke's lemma, an interior q with u = 0 on the unpenalised block excludes separation.
        is_interior = largest_change <= INTERIOR_CHANGE
        is_exact = self.block is not None and self.block.factor.is_well_conditioned
        proves_overlap = is_interior and is_exact and self._is_block_unconstrained()
        gap = divergence + penalty_gap
        return Certificate(self.end, gap, self.end_value, is_interior, proves_overlap)

    def _measure_gap(
        self, scale: float, penalty_gap: float, max_gap: float
    ) -> tuple[float, float, float]:
        """Return the divergence, the largest relative change and the penalty gap, from the rows.

        Clipping changes u, and the correction of that changes what is clipped, but by far less.
        """
        for round_index in range(MAX_CLIPPING_ROUNDS):
            if round_index > 0:
                scale = self._refine_slopes(max_gap)[0]
            divergence, largest_change, clipped = self.hessian.measure_divergence(
                self.point, self.direction, self.step, scale
            )
            if clipped is None and round_index == 0:
                break
            self.slopes = self.loss_gradient + self.product + (0 if clipped is None else clipped)
            further_scale, penalty_gap = self._compute_penalty_gap(scale)
            divergence += (1 - further_scale) * self.value
            if divergence + penalty_gap <= max_gap or not divergence <= max_gap:
                break
        return divergence, largest_change, penalty_gap

    def _is_block_unconstrained(self) -> bool:
        """Return whether no bound or negligible penalty allows u ≠ 0 on unpenalised columns."""
        problem = self.problem
        penalty = problem.penalty
        if penalty.is_bounded:
            return False
        if penalty.is_zero or not problem.has_unpenalised_columns:
            return True
        return not penalty.factors[problem.is_unpenalised].any()

    def _compute_penalty_gap(self, scale: float = 1.0) -> tuple[float, float]:
        """Return the factor that makes `scale` times u feasible, and the penalty gap there."""
        slopes = self.slopes if scale == 1 else scale * self.slopes
        if self.hessian.indices is not None:
            slopes = self.hessian.expand_vector(slopes[self.hessian.indices])
        rounding = GRADIENT_ROUNDING * self.residual_norm
        return compute_penalty_gap(
            self.end, slopes, self.column_norms, rounding, self.problem.penalty
        )

    def _refine_slopes(self, max_gap: float) -> tuple[float, float]:
        """Remove the residual of u on a factored block, and return `_compute_penalty_gap`."""
        problem = self.problem
        block = self.block
        # The proof of overlap needs an exact solve on unpenalised columns, whatever the residual.
        needs_solve = (
            block is None and problem.has_unpenalised_columns and self._is_block_unconstrained()
        )
        for _ in range(MAX_REFINEMENTS):
            if not needs_solve:
                scale, penalty_gap = self._compute_penalty_gap()
                is_final = penalty_gap < math.inf and not (block and block.is_complete)
                if is_final or penalty_gap <= max_gap / 4:
                    return scale, penalty_gap
            if block is None:
                block = self.block = self.hessian.factorise_block(self._find_equality_constraints())
                self.column_norms = np.maximum(self.column_norms, block.column_norms)
            self.add_correction(*block.solve(-self._compute_residual()))
            needs_solve = False
        if block is not None and not block.factor.has_full_rank:
            # What is left lies along directions that change no score beyond its rounding error.
            norms = block.column_norms * (RESOLUTION / GRADIENT_ROUNDING)
            self.column_norms = np.maximum(self.column_norms, norms)
        return self._compute_penalty_gap()

    def _find_equality_constraints(self) -> Array:
        """Return a mask of the unpenalised parameters that no bound holds in place."""
        problem = self.problem
        if not problem.penalty.is_bounded:
            return problem.is_unpenalised
        return problem.is_unpenalised & ~problem.penalty.is_blocked(self.end, self.slopes)

    def _compute_residual(self) -> Array:
        """Return the gradient of the quadratic model at `point + direction`."""
        penalty = self.problem.penalty
        self.slopes = self.problem.null_space.remove_slope_error(self.slopes, self.column_norms)
        residual = self.slopes
        if penalty.l2:
            residual = residual + penalty.curvatures * (self.point + self.direction)
        if penalty.l1:
            residual = residual + penalty.thresholds * np.sign(self.end)
        return residual

    def _is_feasible_on_other_columns(self) -> bool:
        """Return whether the columns outside the working set add nothing to the penalty gap."""
        if self.hessian.indices is None:
            return True
        slacks = compute_slacks(self.problem, self.point, self.gradient, 1).reshape(-1)
        slacks[self.hessian.indices] = np.inf
        return slacks.min() >= compute_slope_radius(dot(self.direction, self.product) / 2)

    def _compute_divergence_bound(self, scale: float, drift: float | None) -> tuple[float, float]:
        """Bound the divergence, and the relative change from p to q, without reading the rows.

        If no score moves by more than t, curvature changes by at most a factor exp(decay t). With
        E = ΔᵀHΔ and a relative change of at most m ≤ 1, KL(q ‖ p) ≤ exp(decay drift) E / (2 − m).
        Moving from `point` to `end` adds the loss's Bregman divergence, and subtracts stepᵀHΔ.
        """
        hessian = self.hessian
        decay = self.problem.family.curvature_decay
        if drift is None:
            drift = (
                0.0
                if self.point is hessian.anchor
                else hessian.compute_move_bound(self.point - hessian.anchor)
            )
        inflation = hessian.max_row_weight * math.exp(min(decay * drift, MAX_EXPONENT))
        move = decay * hessian.compute_move_bound(self.direction)
        largest_change = inflation * move
        if not largest_change <= INTERIOR_CHANGE:
            return math.inf, math.inf
        divergence = inflation * dot(self.direction, self.product) / (2 - largest_change)
        if self.end is not self.point:
            if self.direction is not self.step:
                move = decay * hessian.compute_move_bound(self.step)
            bregman = inflation * math.exp(min(move, MAX_EXPONENT)) * self.step_energy / 2
            divergence += bregman - dot(self.step, self.product)
        # The divergence is convex in q, and equals the loss at q = y.
        return abs(divergence) + (1 - scale) * self.value, largest_change


def compute_slacks(problem: Problem, points: Array, gradients: Array, *strengths: float) -> Array:
    """Return `compute_kkt_slacks`, with the L1 term times each point's entry of `strengths`."""
    thresholds = [strength * problem.penalty.l1 for strength in strengths]
    return compute_kkt_slacks(
        points, gradients, thresholds, problem.penalty, problem.data.statistics
    )


def compute_slope_radius(divergence: float) -> float:
    """Bound |uⱼ − gⱼ| over column j's norm in `TrainingSet.statistics`, given Σ s KL(q ‖ p).

    Pinsker's inequality gives (q − p)² ≤ KL / 2 for each class, and so does the energy ΔᵀHΔ / 2 in
    place of the divergence. Cauchy-Schwarz does the rest. A zero coefficient with at least this
    slack has no penalty gap, so a certificate on some columns extends to all.
    """
    return math.sqrt(2 * max(divergence, 0))
