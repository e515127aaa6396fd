"""The loss's Hessian at one point, as the certificate and the step limit use it."""

import math
from collections.abc import Iterator

import numpy as np

from .. import tuning
from ..backends.contract import CURVATURE, Array
from ..backends.routes import get_backend
from ..data.dataset import Dataset
from ..data.design import Dense
from ..model import hessian
from ..model.linear import LinearModel, map_rows, sum_rows
from . import blocks
from .certificate_loops import sum_divergences
from .factor import Factor, LinearSystem, compute_column_norms, factorise_system
from .loops import compute_max_weighted_sum, multiply_matrix
from .pairs import compute_probabilities
from .problem import Problem

# A dual probability is never clipped at a larger fraction of its probability, so that q = p is
# always a valid dual point.
MAX_CLIPPING_FRACTION = 0.5


class LossHessian:
    """H = Xᵀ diag(s h) X, where h is the curvature at `anchor`.

    `source` is the fit's problem, or a part of it: a sample of rows, each of which stands for at
    most `max_row_weight` rows, or the columns whose parameters have the given `indices`. `matrix`
    is H on that part, if it has been formed. Vectors always have the fit's size.
    """

    def __init__(
        self,
        source: Problem,
        anchor: Array,
        matrix: Array | None = None,
        indices: Array | None = None,
        max_row_weight: float = 1.0,
    ) -> None:
        self.source = source
        self.anchor = anchor
        self.indices = indices
        self.max_row_weight = max_row_weight
        self.factored_block: HessianBlock | None = None
        self.scores: Array | None = None
        self.matrix = None
        if matrix is None:
            self.column_norms = np.zeros(len(anchor))
        else:
            self.source_norms = compute_column_norms(source.layout, matrix.diagonal())
            self.column_norms = self.expand_vector(self.source_norms)
            if len(matrix) <= tuning.MAX_RETAINED_MATRIX_SIZE:
                self.matrix = matrix.copy()

    def restrict_vector(self, vector: Array) -> Array:
        """Return the entries that belong to the parameters of `source`."""
        return vector if self.indices is None else vector[self.indices]

    def expand_vector(self, vector: Array) -> Array:
        """Invert `restrict_vector`, with zeros for the other parameters."""
        if self.indices is None:
            return vector
        expanded = np.zeros(len(self.anchor))
        expanded[self.indices] = vector
        return expanded

    def _get_anchor_model(self) -> LinearModel:
        return self.source.layout.to_model(self.restrict_vector(self.anchor))

    def multiply(self, direction: Array, residual_norm: float = 0.0) -> Array:
        """Return H times `direction`, with no more rounding error than a gradient has.

        The matrix serves if the terms of the scores' change sum to at most `residual_norm`, in
        norm. Otherwise they may cancel, and the product is measured from the rows.
        """
        source = self.source
        direction = self.restrict_vector(direction)
        matrix = self.matrix
        if (
            matrix is not None
            and compute_max_weighted_sum(direction, self.source_norms, 1) <= residual_norm
        ):
            return self.expand_vector(multiply_matrix(matrix, direction))
        model = self._get_anchor_model()
        arguments = source.layout.to_model(direction), self.scores
        sums = source.data.sum_blocks(sum_rows, model, "hessp", "auto", arguments)
        return self.expand_vector(source.layout.flatten_gradient(sums.gradient))

    def cache_scores(self) -> None:
        """Store the anchor's scores where that speeds up many products."""
        model = self._get_anchor_model()
        self.scores = hessian.compute_reusable_scores(self.source.data.dataset, model)

    def cache_matrix(self) -> None:
        """Form and store H, so that later products and submatrices need no pass."""
        self.matrix = self.source.compute_loss_hessian(self.restrict_vector(self.anchor))
        self.source_norms = compute_column_norms(self.source.layout, self.matrix.diagonal())

    def measure_column_norms(self) -> tuple[Array, Array]:
        """Set `column_norms` from the rows, weighted by |p − y| in place of the curvature.

        That also counts misclassified rows, which have a residual but little curvature. Return the
        diagonal of H, and the same with those weights.
        """
        layout = self.source.layout
        model = self._get_anchor_model()
        squares = self.source.data.sum_blocks(_sum_column_squares, model, layout.centre)
        diagonal, residual_squares = squares[..., : layout.output_size].reshape(2, -1)
        if not np.isfinite(squares).all():
            self.source.data.raise_non_finite()
        self.column_norms = self.expand_vector(compute_column_norms(layout, residual_squares))
        return self.expand_vector(diagonal), self.expand_vector(residual_squares)

    def compute_move_bound(self, direction: Array) -> float:
        """Bound the largest change of a score along `direction`, without reading the rows."""
        return self.source.compute_move_bound(self.restrict_vector(direction))

    def measure_divergence(
        self, point: Array, direction: Array, step: Array, scale: float
    ) -> tuple[float, float, Array | None]:
        """Sum KL(q ‖ p(point + step)) over the rows, for q = y + scale (p(point) + h XΔ − y).

        Also return the largest relative change from p to q, and the change of u from clipping q,
        or None if q needed none. A sample's h is scaled as if each row stood for `max_row_weight`
        rows. By convexity that can only raise the sum.

        The pass that measured u has rounded p differently from this one. So q is clipped at the
        rounding error of p, not at 0: a smaller q could be positive here and negative in u.
        """
        layout = self.source.layout
        # One pass computes the scores of all the distinct vectors.
        vectors = [point, direction]
        step_index = None
        if step is direction:
            step_index = 1
        elif step.any():
            step_index = len(vectors)
            vectors.append(step)
        anchor_index = None
        if point is not self.anchor:
            anchor_index = len(vectors)
            vectors.append(self.anchor)
        stack = layout.to_stacked_model(
            np.array([self.restrict_vector(vector) for vector in vectors])
        )
        score_error = self.source.estimate_score_error(self.restrict_vector(point))
        min_fraction = min(score_error, MAX_CLIPPING_FRACTION)
        arguments = (
            stack,
            step_index,
            anchor_index,
            self.max_row_weight,
            scale,
            min_fraction,
            layout.centre,
        )
        parts = [
            part
            for block in self.source.data.map_blocks(_sum_divergence, *arguments)
            for part in block
        ]
        divergence = sum(part[0] for part in parts) / self.max_row_weight
        largest_change = max(part[1] for part in parts)
        clipped = [part[2] for part in parts if part[2] is not None]
        if not clipped:
            return divergence, largest_change, None
        if self.max_row_weight > 1 or self.indices is not None:
            return math.inf, math.inf, None
        return divergence, largest_change, np.sum(clipped, axis=0).reshape(-1)

    def compute_submatrix(self, indices: Array) -> Array:
        """Return H on the parameters of `source` that have these sorted indices."""
        if self.matrix is not None:
            return self.matrix[indices[:, None], indices]
        layout = self.source.layout
        data = self.source.data
        model = self._get_anchor_model()
        columns = np.unique(indices % layout.output_size)
        columns = columns[columns < layout.column_count]
        if len(columns) == layout.column_count:
            matrix = data.sum_unpacked_blocks(hessian.compute_hessian, model, layout.centre, "auto")
        elif len(columns):
            centre = None if layout.centre is None else layout.centre[columns]
            matrix = data.sum_unpacked_blocks(_sum_column_hessian, model, centre, columns)
        else:
            matrix = data.sum_blocks(_sum_intercept_hessian, model)
        local_indices = layout.get_indices(columns).searchsorted(indices)
        return (
            matrix
            if len(local_indices) == len(matrix)
            else matrix[local_indices[:, None], local_indices]
        )

    def factorise_block(self, is_member: Array) -> HessianBlock:
        """Factorise the loss's Hessian on the parameters in the mask `is_member`."""
        layout = self.source.layout
        is_member = self.restrict_vector(is_member)
        indices = np.flatnonzero(is_member)
        is_binary_intercept = layout.output_count == 1 and indices.tolist() == [layout.column_count]
        if is_binary_intercept and self.matrix is None:
            return InterceptBlock(self)
        matrix = self.compute_submatrix(indices) if len(indices) else np.empty((0, 0))
        diagonal = np.zeros(layout.size)
        diagonal[indices] = matrix.diagonal()
        is_member = self.source.null_space.exclude_reference_classes(
            is_member, diagonal, is_penalised=False
        )
        if np.count_nonzero(is_member) < len(indices):
            kept_indices = np.flatnonzero(is_member[indices])
            indices, matrix = indices[kept_indices], matrix[kept_indices[:, None], kept_indices]
        if self.indices is not None:
            indices = self.indices[indices]
        norms = self.expand_vector(compute_column_norms(layout, diagonal))
        return self.factorise_submatrix(indices, matrix, np.zeros(len(indices)), norms)

    def factorise_submatrix(
        self, indices: Array, matrix: Array, curvatures: Array, column_norms: Array
    ) -> HessianBlock:
        """Factorise `matrix + diag(curvatures)`, where `matrix` is H on the given parameters."""
        source_indices = indices if self.indices is None else self.indices.searchsorted(indices)

        def multiply_block(directions: Array) -> Array:
            products = np.empty_like(directions)
            batch_size = tuning.BLAS_SLAB_VALUES // self.source.size + 1
            for start in range(0, directions.shape[1], batch_size):
                batch = directions[:, start : start + batch_size]
                expanded = np.zeros((self.source.size, batch.shape[1]))
                expanded[source_indices] = batch
                expanded = self.source.multiply_loss_hessian(
                    self.restrict_vector(self.anchor), expanded
                )
                products[:, start : start + batch_size] = expanded[source_indices]
            return products

        matrix = matrix.copy()
        matrix.flat[:: len(matrix) + 1] += curvatures
        system = LinearSystem(matrix, multiply_block, curvatures, column_norms[indices])
        return HessianBlock(factorise_system(self.source, system), indices, column_norms)


class HessianBlock:
    """A factor of the Hessian on the parameters with the given `indices`, or on all if None."""

    def __init__(self, factor: Factor, indices: Array | None, column_norms: Array) -> None:
        self.factor = factor
        self.indices = indices
        self.column_norms = column_norms
        self.is_complete = indices is None

    def solve(self, vector: Array) -> tuple[Array, Array | None]:
        """Return the solution, which is 0 outside the block, and H times it if that is known."""
        if self.indices is None:
            return self.factor.solve(vector), None
        solution = np.zeros(len(vector))
        if len(self.indices):
            solution[self.indices] = self.factor.solve(vector[self.indices])
        return solution, None


class InterceptBlock(HessianBlock):
    """For two classes, one product gives both the block and its effect on the other slopes."""

    def __init__(self, hessian: LossHessian) -> None:
        index = len(hessian.anchor) - 1
        self.unit_vector = np.zeros(len(hessian.anchor))
        self.unit_vector[index] = 1
        self.index = index
        self.column = hessian.multiply(self.unit_vector)
        self.curvature = max(self.column[index], 1e-290)
        norm = math.sqrt(self.curvature)
        super().__init__(Factor(np.array([[norm]])), np.array([index]), norm * self.unit_vector)

    def solve(self, vector: Array) -> tuple[Array, Array | None]:
        length = vector[self.index] / self.curvature
        return length * self.unit_vector, length * self.column


def iterate_slabs(data: Dataset, values_per_row: int) -> Iterator[Dataset]:
    """Yield slabs that bound the memory of the per-row arrays. Slicing sparse rows copies them."""
    slab_values = tuning.SLAB_VALUES if data.X.is_dense else tuning.SPARSE_SLAB_VALUES
    row_count = slab_values // values_per_row + 1
    return iter([data]) if data.X.shape[0] <= row_count else data.iterate_slabs(row_count)


def get_weights(data: Dataset) -> Array | None:
    return None if data.weights is None else np.ascontiguousarray(data.weights, np.float64)


def _sum_divergence(
    data: Dataset,
    stack: LinearModel,
    step_index: int | None,
    anchor_index: int | None,
    max_row_weight: float,
    scale: float,
    min_fraction: float,
    centre: Array | None,
) -> list[tuple[float, float, Array | None]]:
    """Return `measure_divergence` for each slab. `stack` starts with the point and Δ.

    `step_index` and `anchor_index` locate those vectors in `stack`. The first is None if the step
    is 0, and the second if the anchor is the point.
    """
    backend = get_backend("auto")
    family = stack.family
    parts = []
    for slab in iterate_slabs(data, len(stack.coef)):
        scores = blocks.compute_stacked_scores(slab, stack).reshape(
            -1, stack.stack_size, *family.shape
        )
        offset = 0.0 if slab.offset is None else slab.offset
        point_scores = np.add(scores[:, 0], offset, order="C")
        anchor_scores = point_scores if anchor_index is None else scores[:, anchor_index] + offset
        changes = family.apply_link(
            backend, CURVATURE, anchor_scores, change=max_row_weight * scores[:, 1]
        )
        probabilities = end_probabilities = family.compute_probabilities(
            backend, point_scores.copy()
        )
        end_scores = point_scores
        if step_index is not None:
            end_scores = np.add(point_scores, scores[:, step_index], order="C")
            end_probabilities = family.compute_probabilities(backend, end_scores.copy())
        labels = np.ascontiguousarray(slab.y, np.intp) if scale < 1 else None
        divergence, largest_change, is_clipped = sum_divergences(
            probabilities,
            changes,
            end_probabilities,
            end_scores,
            labels,
            get_weights(slab),
            scale,
            min_fraction,
        )
        clipped = None
        if is_clipped:
            clipped = backend.rmatvec(
                slab.X.with_centre(centre), changes, stack.intercept is not None
            )
        parts.append((divergence, largest_change, clipped))
    return parts


def _sum_column_squares(data: Dataset, model: LinearModel, centre: Array | None) -> Array:
    """Sum (x − centre)² under the curvatures, and under the absolute residuals."""
    backend = get_backend("auto")
    family = model.family
    total = np.zeros((2, family.output_count, data.X.shape[1] + 1))
    for slab in iterate_slabs(data, family.output_count):
        scores = map_rows(slab, model, "compute_linear_predictor", "auto")
        residuals = blocks.compute_residuals(slab, scores, family)
        curvatures = family.compute_curvatures(backend, scores, slab.weights)
        X = slab.X.with_centre(centre)
        total[0] += backend.compute_sandwich_diagonal(X, curvatures, True)
        total[1] += backend.compute_sandwich_diagonal(X, abs(residuals), True)
    return total


def _sum_column_hessian(
    data: Dataset, model: LinearModel, centre: Array | None, columns: Array
) -> Array:
    """Return the Hessian on `columns` and the intercept, at the scores of all the columns."""
    intercept = None if model.intercept is None else 0 * model.intercept
    zero_model = LinearModel(model.family, np.zeros((*model.family.shape, len(columns))), intercept)
    total = np.zeros(1)
    slab_size = tuning.BLAS_SLAB_VALUES // (len(columns) + len(zero_model.coef))
    for slab in data.iterate_slabs(max(hessian.MIN_SLAB_ROWS, slab_size)):
        scores = map_rows(slab, model, "compute_linear_predictor", "auto")
        part = slab.replace(X=slab.X.take_columns(columns), offset=scores)
        total = total + hessian.compute_hessian(part, zero_model, centre, "auto")
    return total


def _sum_intercept_hessian(data: Dataset, model: LinearModel) -> Array:
    """Return Σ s (diag(p) − ppᵀ), with the diagonal from the row sums to avoid cancellation."""
    backend = get_backend("auto")
    family = model.family
    products = np.zeros((family.n_classes, family.n_classes))
    for slab in iterate_slabs(data, family.n_classes):
        probabilities = compute_probabilities(slab, model)
        weights = np.ones(slab.X.shape[0]) if slab.weights is None else slab.weights.astype(float)
        products += backend.sandwich(Dense(probabilities), weights, False)
    np.fill_diagonal(products, 0)
    matrix = np.diag(products.sum(axis=1)) - products
    return matrix[-family.output_count :, -family.output_count :]
