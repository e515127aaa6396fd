"""Copies of the columns of X, in the forms that coordinate descent reads."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ... import tuning
from ...backends.contract import Array
from ...data.dataset import Dataset
from ...model.hessian import compute_curvatures
from ...model.layout import ParameterLayout
from ...model.linear import LinearModel
from ..pairs import compute_probabilities
from ..problem import Problem
from ..training_set import TrainingSet
from . import descent
from .ordering import SparseMatrix, create_sweep_order

# So many evenly spaced rows estimate the density, and a column's quartiles.
PROBE_ROW_COUNT = 16


class ColumnQuadratic(NamedTuple):
    quadratic: descent.Columns
    indices: Array  # These are the working set's parameters, in the order of the sweeps.
    # A binary quadratic eliminates the intercept, which then has this curvature. Otherwise, None.
    intercept_curvature: float | None


def _get_probe_rows(row_count: int) -> Array:
    return np.arange(1, 2 * PROBE_ROW_COUNT, 2) * row_count // (2 * PROBE_ROW_COUNT)


def _concatenate_blocks(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _to_csr(data: Dataset, columns: Array | None) -> Any:
    X = data.X if columns is None else data.X.take_columns(columns)
    X = X if X.has_row_access else X.take_rows(slice(None))
    return sparse.csr_array(X.values, dtype=np.float64)


def _compute_probabilities_and_weights(data: Dataset, model: LinearModel) -> Array:
    """Return a row of probabilities for each class, and then a row of weights."""
    result = np.empty((model.family.n_classes + 1, data.X.shape[0]))
    result[:-1] = compute_probabilities(data, model).T
    result[-1] = 1 if data.weights is None else data.weights
    return result


class ColumnStore(ABC):
    """The columns that working sets have needed so far. `slots` maps a column to its copy, or −1.

    A column of the layout equals its copy plus its entry of `means`. The last entry of both arrays
    is the intercept's. `density` is the fraction of X's stored values that are nonzero.
    """

    def __init__(self, data: TrainingSet, layout: ParameterLayout, density: float) -> None:
        self.data = data
        self.density = density
        self.has_intercept = layout.fit_intercept
        self.slots = np.full(data.column_count + 1, -1)
        self.centre = np.zeros(data.column_count + 1)
        if layout.centre is not None:
            self.centre[:-1] = layout.centre
        self.means = -self.centre

    @abstractmethod
    def create_quadratic(
        self, problem: Problem, point: Array, is_working: Array
    ) -> ColumnQuadratic:
        """Return the model at `point`. The mask `is_working` has a row for each output."""

    @abstractmethod
    def estimate_sweep_ns(self, output_counts: Array) -> float:
        """Return the cost of one sweep, if each column has so many outputs in the working set."""

    @cached_property
    def entry_counts(self) -> Array:
        """An estimate of each column's nonzero entries."""
        data = self.data
        return data.column_counts * (self.density * data.row_count / data.local_design.shape[0])

    def estimate_entry_count(self, output_counts: Array) -> float:
        return float((output_counts * self.entry_counts).sum())

    def _choose_origins(self, columns: Array, probe_values: Array) -> Array:
        """Return the values to subtract from the copies of `columns`, and record them in `means`.

        Each is the column's mean, clipped to the quartiles of its `probe_values`. A mean that an
        outlier dominates would leave float32 no digits for the other values.
        """
        centre = self.centre[columns]
        if not self.has_intercept:
            return centre
        probe_values = np.sort(probe_values, axis=0)
        quarter = len(probe_values) // 4
        means = self.data.statistics.mean[columns] + centre
        origins = np.minimum(np.maximum(means, probe_values[quarter]), probe_values[-1 - quarter])
        self.means[columns] = origins - centre
        return origins

    def _finish_binary_quadratic(
        self, problem: Problem, quadratic: descent.Columns, columns: Array, curvatures: Array
    ) -> ColumnQuadratic:
        """Attach the penalty to a `quadratic` on `columns`, which eliminates any intercept."""
        quadratic.set_parameters(columns, problem.penalty, self.means.take(columns))
        if not self.has_intercept:
            return ColumnQuadratic(quadratic, columns, None)
        indices = np.append(columns, self.data.column_count)
        return ColumnQuadratic(quadratic, indices, float(curvatures.sum()))

    def _compute_curvatures(self, problem: Problem, point: Array) -> Array:
        model = problem.layout.to_model(point)
        return _concatenate_blocks(self.data.map_blocks(compute_curvatures, model))


class DenseColumnStore(ColumnStore):
    """For a binary model on dense X: float32 copies, each scaled by its largest magnitude."""

    def __init__(self, data: TrainingSet, layout: ParameterLayout, density: float) -> None:
        super().__init__(data, layout, density)
        self.order = create_sweep_order(data.column_count)
        self.copies = np.empty((0, data.row_count), np.float32)
        self.copy_count = 0
        self.scales = np.zeros(data.column_count)

    def estimate_sweep_ns(self, output_counts: Array) -> float:
        column_ns = self.data.row_count * tuning.DENSE_SWEEP_NS + tuning.DENSE_COLUMN_NS
        return (int(output_counts.sum()) + 1) * column_ns

    def create_quadratic(
        self, problem: Problem, point: Array, is_working: Array
    ) -> ColumnQuadratic:
        columns = self.order.compress(is_working[0].take(self.order))
        self._copy_columns(columns[self.slots[columns] < 0])
        curvatures = self._compute_curvatures(problem, point)
        quadratic = descent.DenseColumns(
            self.copies, self.slots[columns], self.scales[columns], curvatures, self.has_intercept
        )
        return self._finish_binary_quadratic(problem, quadratic, columns, curvatures)

    def _copy_columns(self, columns: Array) -> None:
        if not len(columns):
            return
        start, stop = self.copy_count, self.copy_count + len(columns)
        if stop > len(self.copies):
            capacity = min(self.data.column_count, 2 * stop)
            copies = np.empty((capacity, self.data.row_count), np.float32)
            copies[:start] = self.copies[:start]
            self.copies = copies
        values = self.data.local_design.take_columns(columns).values.astype(np.float64, copy=False)
        origins = self._choose_origins(columns, values[_get_probe_rows(len(values))])
        self.scales[columns] = descent.scale_columns(values, origins, self.copies[start:])
        self.slots[columns] = np.arange(start, stop)
        self.copy_count = stop


class SparseColumnStore(ColumnStore):
    """A CSC copy. A sparse X in memory is copied whole, and any other as its columns are needed."""

    matrix: SparseMatrix | None = None
    has_intercept_column = False

    @property
    def groups(self) -> list[slice]:
        """The groups of indicator columns that a sweep takes together."""
        return []

    @cached_property
    def order(self) -> Array:
        """The order of the sweeps: short columns by length, then long ones, then each group."""
        rank_type = np.min_scalar_type(tuning.MAX_SORTED_ENTRIES + len(self.groups))
        ranks = np.minimum(self.entry_counts, tuning.MAX_SORTED_ENTRIES).astype(rank_type)
        for rank, group in enumerate(self.groups, tuning.MAX_SORTED_ENTRIES + 1):
            ranks[group] = rank
        order = create_sweep_order(self.data.column_count)
        return order.take(np.argsort(ranks.take(order), kind="stable"))

    def estimate_sweep_ns(self, output_counts: Array) -> float:
        overhead = tuning.COLUMN_OVERHEAD_ENTRIES * (int(output_counts.sum()) + 1)
        return (self.estimate_entry_count(output_counts) + overhead) * tuning.SPARSE_SWEEP_NS

    def _get_matrix(self, columns: Array) -> SparseMatrix:
        """Return a copy that has `columns`, and create a new one if the last lacks any."""
        if self.matrix is not None and self.slots.take(columns).min(initial=0) >= 0:
            return self.matrix
        data = self.data
        order = matrix_order = self.order
        selected = None
        is_mostly_nonzero = data.local_design.is_dense and self.density > tuning.MAX_SPARSE_DENSITY
        if is_mostly_nonzero or not data.has_column_access:
            self.slots[columns] = 0
            order = order[self.slots[order] >= 0]
            selected = np.sort(order)
            matrix_order = selected.searchsorted(order)
        parts = data.dataset.map_blocks(_to_csr, selected)
        X = parts[0] if len(parts) == 1 else sparse.vstack(parts, "csr")
        self.matrix = SparseMatrix(X, matrix_order, self.has_intercept_column)
        self.slots[order] = np.arange(len(order))
        self.slots[-1] = len(order)
        self._centre_full_columns(self.matrix, order)
        return self.matrix

    def _centre_full_columns(self, matrix: SparseMatrix, order: Array) -> None:
        """Centre the columns that store every row, except indicators, whose zeros must remain."""
        slots = matrix.find_full_columns()
        columns = order[slots]
        is_centred = ~self.data.statistics.is_indicator[columns] | (self.centre[columns] != 0)
        slots, columns = slots[is_centred], columns[is_centred]
        if len(slots):
            probe_rows = _get_probe_rows(self.data.row_count)
            probe_values = matrix.values[matrix.starts[slots] + probe_rows[:, None]]
            matrix.subtract_origins(slots, self._choose_origins(columns, probe_values))


class BinaryColumnStore(SparseColumnStore):
    @cached_property
    def groups(self) -> list[slice]:
        if not self.has_intercept:
            return []
        is_indicator = self.data.statistics.is_indicator
        return [group for group in self.data.column_groups if is_indicator[group].all()]

    def create_quadratic(
        self, problem: Problem, point: Array, is_working: Array
    ) -> ColumnQuadratic:
        is_working = is_working[0].copy()
        # If a group's working levels cover most rows, their shift is nearly a null direction.
        # Descent can move along it directly only if the working set has the whole group.
        groups = [
            group
            for group in self.groups
            if self.data.statistics.mean[group].sum(where=is_working[group])
            > tuning.MIN_GROUP_COVERAGE
        ]
        for group in groups:
            is_working[group] = True
        columns = self.order.compress(is_working.take(self.order))
        curvatures = self._compute_curvatures(problem, point)
        matrix = self._get_matrix(columns)
        slots = self.slots.take(columns)
        quadratic: descent.Columns
        if groups:
            starts = slots.searchsorted([self.slots[group].min() for group in groups])
            stops = starts + [group.stop - group.start for group in groups]
            quadratic = descent.GroupedColumns(
                matrix, slots, curvatures, np.column_stack([starts, stops])
            )
        else:
            quadratic = descent.BinaryColumns(matrix, slots, curvatures, self.has_intercept)
        return self._finish_binary_quadratic(problem, quadratic, columns, curvatures)


class SoftmaxColumnStore(SparseColumnStore):
    """The intercepts have a column of ones. Each value includes the root of its row's weight."""

    has_intercept_column = True

    def create_quadratic(
        self, problem: Problem, point: Array, is_working: Array
    ) -> ColumnQuadratic:
        layout = problem.layout
        order = np.append(self.order, self.data.column_count)[: layout.output_size]
        class_columns = [order.compress(mask.take(order)) for mask in is_working]
        columns = np.concatenate(class_columns)
        classes = np.arange(layout.output_count).repeat(list(map(len, class_columns)))
        parts = self.data.map_blocks(_compute_probabilities_and_weights, layout.to_model(point))
        terms = _concatenate_blocks(parts)
        probabilities, weight_roots = terms[:-1], np.sqrt(terms[-1])
        previous_matrix = self.matrix
        matrix = self._get_matrix(columns)
        if matrix is not previous_matrix:
            matrix.values *= weight_roots.take(matrix.rows)
        slots = self.slots.take(columns)
        quadratic = descent.SoftmaxColumns(matrix, slots, classes, probabilities, weight_roots)
        indices = columns + classes * layout.output_size
        quadratic.set_parameters(indices, problem.penalty, self.means.take(columns))
        return ColumnQuadratic(quadratic, indices, None)


def create_column_store(data: TrainingSet, layout: ParameterLayout) -> ColumnStore:
    X, density = data.local_design, 1.0
    if X.is_dense:
        density = float(np.mean(X.sample_full_columns(X.shape[0] // PROBE_ROW_COUNT + 1)[1] != 0))
    if layout.output_count > 1:
        return SoftmaxColumnStore(data, layout, density)
    if data.dense_values is not None and density > tuning.MAX_SPARSE_DENSITY:
        return DenseColumnStore(data, layout, density)
    return BinaryColumnStore(data, layout, density)
