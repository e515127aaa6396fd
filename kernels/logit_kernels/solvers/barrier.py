"""The L1 kinks and the bounds as inequality constraints, for a primal-dual interior-point method.

|x| is the least t with the slacks t − x ≥ 0 and t + x ≥ 0, whose multipliers sum to the L1
strength. A bound b has the slack ±(x − b). Each slack times its multiplier is driven to 0.
"""

import numpy as np

from ..backends.contract import Array
from ..model.penalty import Penalty

# A step stops this fraction of the way to the first slack or multiplier that would reach 0.
FRACTION_TO_BOUNDARY = 0.995


class Barrier:
    """The constraints on the parameters in the mask `is_variable`.

    The arrays `slacks` and `multipliers` hold the constraints t ≥ x, then t ≥ −x, then the bounds.
    They start with products of about `total_complementarity` in all. `curvatures` is the model's
    diagonal, which gives each bound's slack its scale.
    """

    def __init__(
        self,
        penalty: Penalty,
        point: Array,
        is_variable: Array,
        curvatures: Array,
        total_complementarity: float,
    ) -> None:
        self.size = len(point)
        lower, upper = (
            np.tile(bound, penalty.layout.output_count) for bound in penalty.column_bounds
        )
        self.l1_indices = np.flatnonzero(is_variable & (penalty.thresholds > 0))
        lower_indices = np.flatnonzero(is_variable & np.isfinite(lower))
        upper_indices = np.flatnonzero(is_variable & np.isfinite(upper))
        self.bounded_indices = np.concatenate([lower_indices, upper_indices])
        self.bounds = np.concatenate([lower[lower_indices], upper[upper_indices]])
        self.signs = np.repeat([1.0, -1.0], [len(lower_indices), len(upper_indices)])
        self.count = 2 * len(self.l1_indices) + len(self.bounded_indices)
        self.split_indices = [len(self.l1_indices), 2 * len(self.l1_indices)]

        product = total_complementarity / max(self.count, 1)
        x = point[self.l1_indices]
        thresholds = penalty.thresholds[self.l1_indices]
        # `excess` is t − |x| on the central path, where every constraint has this `product`.
        scaled = thresholds * np.abs(x)
        excess = product / thresholds * (1 + product / (np.hypot(product, scaled) + scaled))
        curvatures = curvatures[self.bounded_indices]
        min_slacks = np.sqrt(product / np.where(curvatures > 1e-290, curvatures, product))
        distances = self.signs * (point[self.bounded_indices] - self.bounds)
        self.slacks = np.concatenate(
            [
                excess + (np.abs(x) - x),
                excess + (np.abs(x) + x),
                np.maximum(distances, min_slacks),
            ]
        )
        self.multipliers = product / self.slacks

    @property
    def complementarity(self) -> float:
        return float((self.slacks * self.multipliers).sum())

    def compute_slopes(self, multipliers: Array) -> Array:
        """Return the term that these multipliers add to the model's gradient."""
        above, below, bounds = np.split(multipliers, self.split_indices)
        slopes = -np.bincount(self.bounded_indices, self.signs * bounds, self.size).astype(float)
        slopes[self.l1_indices] += above - below
        return slopes

    def compute_curvatures(self) -> Array:
        """Return the diagonal that eliminating the constraints adds to the model's Hessian."""
        above, below, bounds = np.split(self.slacks / self.multipliers, self.split_indices)
        curvatures = np.bincount(self.bounded_indices, 1 / bounds, self.size).astype(float)
        curvatures[self.l1_indices] += 4 / (above + below)
        return curvatures

    def compute_changes(
        self, point: Array, step: Array, product_changes: Array
    ) -> tuple[Array, Array]:
        """Return the linearised changes of the slacks and the multipliers that go with `step`."""
        slacks = np.split(self.slacks, self.split_indices)
        ratios = np.split(self.slacks / self.multipliers, self.split_indices)
        targets = np.split(product_changes / self.multipliers, self.split_indices)
        l1_moves = step[self.l1_indices] + (point[self.l1_indices] - (slacks[1] - slacks[0]) / 2)
        l1_multiplier_changes = (2 * l1_moves + targets[0] - targets[1]) / (ratios[0] + ratios[1])
        infeasibility = self.signs * (point[self.bounded_indices] - self.bounds) - slacks[2]
        bound_moves = self.signs * step[self.bounded_indices] + infeasibility
        slack_changes = [
            targets[0] - ratios[0] * l1_multiplier_changes,
            targets[1] + ratios[1] * l1_multiplier_changes,
            bound_moves,
        ]
        multiplier_changes = [
            l1_multiplier_changes,
            -l1_multiplier_changes,
            (targets[2] - bound_moves) / ratios[2],
        ]
        return np.concatenate(slack_changes), np.concatenate(multiplier_changes)

    def find_step_length(self, slack_changes: Array, multiplier_changes: Array) -> float:
        """Return the longest step, up to 1, that keeps every slack and multiplier positive."""
        min_rate = min(
            (slack_changes / self.slacks).min(initial=0),
            (multiplier_changes / self.multipliers).min(initial=0),
        )
        return FRACTION_TO_BOUNDARY / max(-min_rate, FRACTION_TO_BOUNDARY)
