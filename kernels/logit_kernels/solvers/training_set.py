"""The solver's only view of its data, which may be in memory or on Dask."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from .. import tuning
from .._fastpath import PreparedDataset
from ..backends.contract import Array
from ..data.dataset import Dataset
from ..data.design import Design
from ..data.packed import pack_if_beneficial
from ..model import hessian
from ..model.family import Family
from ..model.layout import ParameterLayout
from ..model.linear import sum_rows
from . import blocks
from .loops import find_far_values, find_unit_sum_ranges

# A column is centred if it lies this many times its own range from zero.
FAR_OFFSET = 100
# The sums of a column's values and squares have about this relative rounding error.
MOMENT_ROUNDING = 1e-14


@dataclass
class PassCount:
    count: int = 0


class ColumnStatistics(NamedTuple):
    """Each field has one entry for each column."""

    mean: Array  # This is the weighted mean less the centre, or 0 without an intercept.
    norm: Array  # This is the root of the most curvature that the column less its mean can have.
    is_indicator: Array  # This is true if the column holds only 0 and 1.


class Costs(NamedTuple):
    """Rough times from the shape alone, so that the same data always takes the same method."""

    pass_ns: float
    hessian_ns: float  # This includes the factorisation.


class Sample(NamedTuple):
    """Some of the rows, weighted to stand for all. None stands for over `max_row_weight` rows."""

    data: TrainingSet
    max_row_weight: float


class TrainingSet:
    """Labelled rows in memory, with the statistics that the solver reuses for every penalty."""

    has_column_access = True  # This says that copying some columns costs less than a pass.
    pass_overhead_ns = 0.0

    def __init__(
        self,
        dataset: Dataset,
        family: Family,
        class_counts: Array,
        class_weights: Array,
    ) -> None:
        self.dataset = dataset
        self.family = family
        self.class_counts = class_counts
        self.class_weights = class_weights
        self.row_count, self.column_count = dataset.X.shape
        weights = class_weights.tolist()
        self.total_weight = sum(weights)
        # The loss of the best model without features is the scale of a negligible loss.
        self.null_loss = sum(w * math.log(self.total_weight / w) for w in weights if w)
        self.has_intercept = True
        self.passes = PassCount()
        self.fastest_dataset = dataset  # `pack_for_passes` may replace it with a packed copy.
        self.has_tried_packing = False
        self.column_max_abs: Array | None = None
        self._prepared: PreparedDataset | None = None

    # Passes over the rows.

    def sum_blocks[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        self.passes.count += 1
        return self.fastest_dataset.sum_blocks(function, *arguments)

    def sum_unpacked_blocks[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> Result:
        """Sum over the original X, for a `function` that would have to unpack a packed copy."""
        self.passes.count += 1
        return self.dataset.sum_blocks(function, *arguments)

    def map_blocks[Result](
        self, function: Callable[..., Result], *arguments: object
    ) -> list[Result]:
        self.passes.count += 1
        return self.fastest_dataset.map_blocks(function, *arguments)

    def _get_prepared_dataset(self, layout: ParameterLayout) -> PreparedDataset | None:
        """Return the fast path for the parameters of `layout`, or None if there is none."""
        if layout.centre is not None:
            return None
        prepared, dataset = self._prepared, self.fastest_dataset
        if prepared is None or prepared.dataset is not dataset or prepared.size != layout.size:
            self._prepared = PreparedDataset(dataset, layout)
        return self._prepared

    def compute_loss_and_gradient(
        self, layout: ParameterLayout, point: Array
    ) -> tuple[float, Array]:
        prepared = self._get_prepared_dataset(layout)
        if prepared is not None and (result := prepared.try_loss_and_gradient(point)) is not None:
            self.passes.count += 1
            return result
        sums = self.sum_blocks(sum_rows, layout.to_model(point), "loss_and_gradient", "auto")
        return sums.loss, layout.flatten_gradient(sums.gradient)

    def compute_hessian(self, layout: ParameterLayout, point: Array) -> Array:
        prepared = self._get_prepared_dataset(layout)
        if prepared is not None and (matrix := prepared.try_hessian(point)) is not None:
            self.passes.count += 1
            return matrix
        model = layout.to_model(point)
        return self.sum_unpacked_blocks(hessian.compute_hessian, model, layout.centre, "auto")

    def pack_for_passes(self, pass_count: float) -> None:
        """Pack the rows, if `pass_count` more passes would repay that."""
        X = self.dataset.X
        if self.has_tried_packing or pass_count < tuning.MIN_PACKING_PASSES:
            return
        if X.entry_count >= tuning.MIN_PACKING_VALUES:
            self.has_tried_packing = True
            self.fastest_dataset = self.dataset.replace(X=pack_if_beneficial(X))

    def raise_non_finite(self) -> NoReturn:
        """Raise the error that explains why a pass gave NaN or infinity."""
        self.map_blocks(blocks.require_finite)
        raise ValueError("X has values so large that their squares overflow. Rescale its columns.")

    # Derived training sets.

    def with_dataset(self, dataset: Dataset) -> TrainingSet:
        """Return the training set of another form of these rows, or of a sample of them."""
        data = create_training_set(dataset, self.family, self.class_counts, self.class_weights)
        data.has_intercept = self.has_intercept
        return data

    def select_columns(self, columns: Array) -> TrainingSet:
        """Return the training set of the sorted `columns`, with the statistics known so far."""
        data = self.with_dataset(self.dataset.replace(X=self.dataset.X.take_columns(columns)))
        if self.column_max_abs is not None:
            data.column_max_abs = self.column_max_abs[columns]
        if "statistics" in vars(self):
            data.statistics = ColumnStatistics(*(values[columns] for values in self.statistics))
            data.centre = None if self.centre is None else self.centre[columns]
        return data

    @cached_property
    def sample(self) -> Sample:
        """About `sample_size` rows, in memory. Rare classes are oversampled."""
        fraction = min(1.0, self.sample_size / self.row_count)
        # The rare classes together get at least a quarter of an equal share of the sample.
        min_class_size = self.sample_size / (4 * len(self.class_counts))
        class_fractions = min_class_size / np.maximum(self.class_counts, 1)
        self.passes.count += 1
        parts = self.dataset.map_blocks(blocks.sample_rows, fraction, class_fractions)
        dataset = parts[0][0].concatenate_rows([part[0] for part in parts[1:]])
        row_weights = np.concatenate([part[1] for part in parts])
        weights = row_weights if dataset.weights is None else row_weights * dataset.weights
        data = self.with_dataset(dataset.replace(weights=weights))
        data.class_counts = np.maximum(self.class_counts * data.row_count // self.row_count, 1)
        return Sample(data, float(row_weights.max()))

    @property
    def has_sample(self) -> bool:
        """Whether a sample has been drawn, so that using it costs no pass."""
        return "sample" in vars(self) and self.sample.data.row_count < self.row_count

    @property
    def values_per_row(self) -> int:
        return max(1, self.dataset.X.entry_count // self.row_count)

    @property
    def parameter_count(self) -> int:
        return self.family.output_count * (self.column_count + 1)

    @cached_property
    def sample_size(self) -> int:
        """The rows that a good Hessian needs, within limits on their cost and memory."""
        parameter_count = self.parameter_count
        size = min(100 * parameter_count, 25 * parameter_count + 2500)
        size = max(size, tuning.MIN_SAMPLE_ROWS, self.row_count // 50)
        if self.values_per_row <= tuning.NARROW_ROW_VALUES and self.family.output_count == 1:
            size *= 2
        size = min(size, max(tuning.MIN_SAMPLE_ROWS, self.row_count // 8))
        return min(size, self.max_sample_size)

    @property
    def max_sample_size(self) -> int:
        return max(tuning.PROBE_ROWS, tuning.MAX_SAMPLE_VALUES // self.values_per_row)

    # Properties of the columns.

    @property
    def local_dataset(self) -> Dataset:
        """Rows that can be inspected without a pass."""
        return self.dataset

    @cached_property
    def local_design(self) -> Design:
        return self.local_dataset.X

    @property
    def dense_values(self) -> Array | None:
        """X as one dense array, or None if it is not stored as one."""
        return self.dataset.X.values if self.dataset.X.is_dense else None

    def measure_column_max_abs(self, centre: Array | None) -> Array:
        """Return each column's largest |x − centre|, which bounds a step's moves without a pass."""
        if self.column_max_abs is None:
            parts = self.dataset.map_blocks(blocks.compute_column_max_abs, centre)
            self.column_max_abs = parts[0] if len(parts) == 1 else np.max(parts, axis=0)
        return self.column_max_abs

    @cached_property
    def statistics(self) -> ColumnStatistics:
        centre = self.centre if self.has_intercept else None
        sums, squares = self.sum_blocks(blocks.sum_column_moments, centre)
        if not np.isfinite(squares).all():
            self.raise_non_finite()
        weight, sums, squares = sums[-1], sums[:-1], squares[:-1]
        means = sums / weight if self.has_intercept else np.zeros(self.column_count)
        centred_squares = np.maximum(squares - means * sums, MOMENT_ROUNDING * squares)
        is_indicator = np.abs(sums - squares) <= 10 * MOMENT_ROUNDING * squares
        # A row's curvature is at most a quarter of its weight.
        return ColumnStatistics(means, np.sqrt(centred_squares) / 2, is_indicator)

    @cached_property
    def column_groups(self) -> list[slice]:
        """The ranges of columns that sum to 1 in every row, as a category's indicators do.

        A plain matrix does not say which those are. Their sums under random row weights add up to
        the sum of those weights, which is very unlikely for any other columns.
        """
        candidates = self.dataset.X.column_groups
        if candidates is None:
            sums = self.sum_blocks(blocks.sum_with_random_weights)
            candidates = find_unit_sum_ranges(sums[:-1] / sums[-1])
        groups: list[slice] = []
        for group in candidates:
            means = self.statistics.mean[group] + (0 if self.centre is None else self.centre[group])
            is_disjoint = not groups or group.start >= groups[-1].stop
            # A category is incomplete if some of its levels have been excluded.
            if is_disjoint and len(means) > 1 and abs(means.sum() - 1) < 100 * MOMENT_ROUNDING:
                groups.append(group)
        return groups

    @cached_property
    def mean_offset(self) -> Array | float:
        """Computing it also checks that the offset is finite."""
        if self.dataset.offset is None:
            return 0.0
        return self.sum_blocks(blocks.sum_offsets) / self.row_count

    @cached_property
    def column_counts(self) -> Array:
        """The number of entries that each column of `local_design` stores."""
        return self.local_design.count_column_entries()

    @cached_property
    def centre(self) -> Array | None:
        """A typical value of each column that lies far from zero for its range, and otherwise 0.

        Sums of squares about zero would lose such a column's variation to rounding. A value from
        the data, unlike a mean, turns a constant column into exact zeros. It is None if all are 0.
        """
        X = self.local_design
        columns, rows = X.sample_full_columns(max(1, X.shape[0] // tuning.PROBE_ROWS))
        far_values = find_far_values(np.ascontiguousarray(rows), FAR_OFFSET)
        if far_values is None:
            return None
        centre = np.zeros(self.column_count)
        centre[columns] = far_values
        if not X.is_dense:  # Only stored entries can be shifted, so every row must store one.
            centre *= self.sum_blocks(blocks.count_storing_rows) == self.row_count
        return centre

    @cached_property
    def typical_magnitudes(self) -> Array:
        """The geometric mean of each column's nonzero magnitudes, which outliers hardly change."""
        sums, counts = self.sum_blocks(blocks.sum_log_magnitudes, self.centre)
        return np.exp(sums / np.maximum(counts, 1))

    # The cost model.

    def estimate_cost_fraction(self, is_selected: Array) -> float:
        """Return the fraction of a pass's cost that the columns in the mask `is_selected` have."""
        if self.local_design.is_dense:
            return float(is_selected.mean())
        selected_cost = self.column_counts[is_selected].sum() + is_selected.sum()
        return float(selected_cost) / (self.local_design.entry_count + self.column_count)

    @cached_property
    def costs(self) -> Costs:
        width, output_count = self.column_count + 1, self.family.output_count
        row_read_ns, row_sandwich_ns = self.local_design.estimate_row_costs()
        read_ns = self.row_count * row_read_ns
        sandwich_ns = tuning.CALL_NS + self.row_count * row_sandwich_ns
        if not self.local_design.is_dense:
            sandwich_ns += 2 * width**2  # The dense result is cleared and mirrored.
        # One read of X serves about three outputs. Each output also has a link and coefficients.
        output_ns = 0.6 * self.row_count + 3 * width
        pass_ns = tuning.CALL_NS + read_ns * max(1, output_count / 3) + output_count * output_ns
        size = output_count * width
        factor_ns = size**2 * (tuning.FACTOR_NS[0] + size * tuning.FACTOR_NS[1])
        hessian_ns = read_ns + self.family.sandwich_count * sandwich_ns + factor_ns
        return Costs(self.pass_overhead_ns + pass_ns, self.pass_overhead_ns + hessian_ns)


class DistributedTrainingSet(TrainingSet):
    """Rows on Dask. Each pass builds a task graph, so derived sets share one pass count."""

    has_column_access = False
    pass_overhead_ns = tuning.DASK_PASS_NS

    def _get_prepared_dataset(self, layout: ParameterLayout) -> None:
        return None

    def pack_for_passes(self, pass_count: float) -> None:
        pass

    def with_dataset(self, dataset: Dataset) -> TrainingSet:
        data = super().with_dataset(dataset)
        if isinstance(data, DistributedTrainingSet):
            data.passes = self.passes
            data.local_design = self.local_design
        return data

    def select_columns(self, columns: Array) -> TrainingSet:
        data = super().select_columns(columns)
        data.local_design = self.local_design.take_columns(columns)
        return data

    @property
    def values_per_row(self) -> int:
        return max(1, self.column_count)

    @property
    def max_sample_size(self) -> int:
        transferable_size = tuning.MAX_DISTRIBUTED_SAMPLE_VALUES // self.values_per_row
        return min(super().max_sample_size, max(10 * self.parameter_count, transferable_size))

    @property
    def local_dataset(self) -> Dataset:
        return self.sample.data.dataset

    def measure_column_max_abs(self, centre: Array | None) -> Array:
        if self.column_max_abs is None:
            self.passes.count += 1
        return super().measure_column_max_abs(centre)


def create_training_set(
    dataset: Dataset,
    family: Family,
    class_counts: Array,
    class_weights: Array,
) -> TrainingSet:
    training_set_type = TrainingSet if type(dataset) is Dataset else DistributedTrainingSet
    return training_set_type(dataset, family, class_counts, class_weights)
