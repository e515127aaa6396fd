"""Directions in the parameters that change no probability.

There are two kinds. Softmax is invariant to a *class shift*, which adds one constant to a column's
coefficient in every class. A *group shift* adds a constant to the coefficients of columns that sum
to 1, such as a category's indicators, and subtracts it from the intercept. Only the penalty has a
slope or curvature along these directions, so iterative methods are slow on them, and a Hessian
without a penalty is singular.
"""

from collections.abc import Sequence

import numpy as np

from ..backends.contract import Array
from ..model.penalty import Penalty
from .loops import remove_class_shift, remove_class_shift_slope


def _clip_shifts(shifts: Array, coef: Array, lower: Array, upper: Array) -> Array:
    """Return the nearest shifts for which each column of `coef - shifts` is within its bounds."""
    return np.clip(shifts, (coef - upper).max(axis=0), (coef - lower).min(axis=0))


class NullSpace:
    """The null space of a model with one output, which has only group shifts.

    The methods that concern class shifts do nothing here. `SoftmaxNullSpace` documents them.
    """

    def __init__(self, penalty: Penalty) -> None:
        self.penalty = penalty
        self.layout = penalty.layout

    def minimize_penalty_along(self, point: Array, groups: Sequence[slice] = ()) -> None:
        """Move `point` in place to the least penalty along class shifts and `groups` shifts."""
        penalty = self.penalty
        if penalty.is_zero:
            return
        table = self.layout.as_table(point)
        factors = penalty.column_terms.factors
        centre = self.layout.centre
        for group in groups:
            if factors is not None and factors[group].min() != factors[group].max():
                continue  # The closed form needs equal factors.
            coef = table[:, group].T
            bounds = [bound[group, None] for bound in penalty.column_bounds]
            shifts = self._find_optimal_shifts(coef, *bounds)
            coef[:] = np.clip(coef - shifts, *bounds)
            table[:, -1] += shifts * (1 if centre is None else 1 - centre[group].sum())

    def _find_optimal_shifts(self, coef: Array, lower: Array, upper: Array) -> Array:
        """Return, for each column of `coef`, the constant whose subtraction minimizes the penalty.

        The penalty is piecewise quadratic in that constant. Its minimum is the median of the kinks
        together with the stationary points of all the pieces.
        """
        penalty = self.penalty
        if penalty.is_zero:  # All shifts tie, so the one that leaves the least norm is taken.
            return _clip_shifts(coef.mean(axis=0), coef, lower, upper)
        count = len(coef)
        sign_sums = np.arange(-count, count + 1, 2.0)[:, None]
        if penalty.l2:
            stationary_points = coef.mean(axis=0) + sign_sums * (penalty.l1 / (count * penalty.l2))
        else:  # A linear piece has none. A flat one gets 0, so that a tie takes the shortest shift.
            stationary_points = np.sign(sign_sums) * np.abs(coef).max(axis=0)
        shifts = np.sort(np.vstack([coef, stationary_points]), axis=0)[count]
        return _clip_shifts(shifts, coef, lower, upper)

    def to_canonical_point(self, point: Array) -> Array:
        return point

    def add_curvature(self, hessian: Array) -> None:
        pass

    def exclude_reference_classes(
        self, is_variable: Array, diagonal: Array, is_penalised: bool
    ) -> Array:
        return is_variable

    def remove_slope_error(self, slopes: Array, column_norms: Array) -> Array:
        return slopes

    def project_slopes(self, slopes: Array, means: Array | None) -> Array:
        return slopes

    def project_step(self, step: Array, means: Array | None) -> None:
        pass


class SoftmaxNullSpace(NullSpace):
    """The null space of a model with an output for each class."""

    def __init__(self, penalty: Penalty) -> None:
        super().__init__(penalty)
        lower, upper = penalty.column_bounds
        # Where a column has no L1 term and no bound, its coefficients sum to 0 at an optimum.
        has_no_kink = penalty.thresholds[: self.layout.output_size] == 0
        self.zero_sum_columns = np.flatnonzero(has_no_kink & np.isinf(lower) & np.isinf(upper))

    def minimize_penalty_along(self, point: Array, groups: Sequence[slice] = ()) -> None:
        table = self.layout.get_coef(point)
        # Under L1, a shift can lower the penalty only if most of a column's classes are nonzero.
        columns = np.flatnonzero(2 * np.count_nonzero(table, axis=0) > self.layout.output_count)
        if len(columns):
            coef = table[:, columns]
            bounds = [bound[columns] for bound in self.penalty.column_bounds]
            table[:, columns] = np.clip(coef - self._find_optimal_shifts(coef, *bounds), *bounds)
        super().minimize_penalty_along(point, groups)

    def to_canonical_point(self, point: Array) -> Array:
        """Of the class shifts that tie in their penalty, apply a fixed one in place."""
        if self.penalty.l1 and not self.penalty.l2 and self.layout.output_count % 2 == 0:
            self._zero_lower_medians(point)
        table = self.layout.as_table(point)
        table[:, self.zero_sum_columns] -= table[:, self.zero_sum_columns].mean(axis=0)
        return point

    def _zero_lower_medians(self, point: Array) -> None:
        """Under L1 alone, all shifts between a column's two middle coefficients tie.

        Setting the lower of the two to 0 gives a sparse result that is continuous along a path.
        """
        table = self.layout.get_coef(point)
        columns = np.flatnonzero(table.any(axis=0))
        if len(columns):
            coef = table[:, columns]
            bounds = [bound[columns] for bound in self.penalty.column_bounds]
            lower_medians = np.sort(coef, axis=0)[self.layout.output_count // 2 - 1]
            table[:, columns] = np.clip(coef - _clip_shifts(lower_medians, coef, *bounds), *bounds)

    def add_curvature(self, hessian: Array) -> None:
        """Make `hessian` regular in place, with curvature along the zero-sum columns' class shifts.

        The gradient has no component along those shifts, so no Newton step changes.
        """
        layout, columns = self.layout, self.zero_sum_columns
        mean_diagonal = layout.as_table(hessian.diagonal()).mean(axis=0)
        blocks = hessian.reshape(layout.output_count, layout.output_size, layout.output_count, -1)
        blocks[:, columns, :, columns] += mean_diagonal[columns, None, None] / layout.output_count

    def exclude_reference_classes(
        self, is_variable: Array, diagonal: Array, is_penalised: bool
    ) -> Array:
        """Return the mask `is_variable` less one class of each column whose shift is undetermined.

        That is the class with the largest entry in the Hessian's `diagonal`. If the system to be
        solved `is_penalised`, a penalty or a bound determines a column's shift.
        """
        table = self.layout.as_table(is_variable.copy())
        columns = np.flatnonzero(table.all(axis=0))
        if is_penalised:
            columns = np.intersect1d(columns, self.zero_sum_columns, assume_unique=True)
            columns = columns[self.penalty.curvatures[columns] == 0]
        table[self.layout.as_table(diagonal)[:, columns].argmax(axis=0), columns] = False
        return table.ravel()

    def remove_slope_error(self, slopes: Array, column_norms: Array) -> Array:
        """Return the loss's `slopes` less the rounding error that shows in their sum over classes.

        The exact sum is 0. Each class gets a part of the error in proportion to its squared norm.
        """
        squares = self.layout.as_table(column_norms) ** 2 + 1e-300
        errors = squares / squares.sum(axis=0) * self.layout.as_table(slopes).sum(axis=0)
        return slopes - errors.ravel()

    def project_slopes(self, slopes: Array, means: Array | None) -> Array:
        """Return `slopes` times the transpose of the projection in `project_step`."""
        return remove_class_shift_slope(slopes, means, self.layout.output_count)

    def project_step(self, step: Array, means: Array | None) -> None:
        """Remove the class shifts from `step` in place. Its columns are centred on `means`."""
        remove_class_shift(step, means, self.layout.output_count)


def create_null_space(penalty: Penalty) -> NullSpace:
    return SoftmaxNullSpace(penalty) if penalty.layout.output_count > 1 else NullSpace(penalty)
