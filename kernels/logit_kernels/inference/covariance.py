"""Variances of the estimates: classical, and the Huber-White sandwich with or without clusters.

The sandwich is H⁻¹ M H⁻¹, where H is the Hessian. The "meat" M is the sum of the outer products of
the rows' gradients, or of the clusters' gradients. With H⁻¹ = RRᵀ, it is evaluated in the basis R.
Nearly dependent columns cancel along R's weak directions, so each row's gradient is projected on
those before the outer product, and the projections are appended to it as extra columns.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..backends.contract import RESIDUAL, Array
from ..backends.routes import get_backend
from ..data.dataset import Dataset
from ..model.layout import ParameterLayout
from ..model.linear import map_rows
from ..tuning import SLAB_ROWS, SLAB_VALUES
from .identification import Identification, to_reported_parameters

# A slab of gradients has at least this many rows, so that its products are efficient.
MIN_SLAB_ROWS = 64
# A sandwich variance below this fraction of the classical one is rounding error.
MIN_VARIANCE_RATIO = 1e-10


class Clusters(NamedTuple):
    """The cluster of each row, and the sorted labels of the clusters that have any weight."""

    row_labels: Array
    distinct_labels: Array


class WeightedSample(NamedTuple):
    """The rows that have a positive sampling weight: their count, and Σ weight² / Σ weight."""

    row_count: float
    typical_weight: float


def compute_variances(
    identification: Identification,
    point: Array,
    robust: bool,
    clusters: Clusters | None,
    sample: WeightedSample | None,
) -> Array:
    """Return the variance of each reported parameter. `sample` is None for frequency weights.

    A sandwich variance is NaN where the gradients cancel, as they do for the indicator of a single
    cluster.
    """
    problem = identification.problem
    data = problem.data.dataset
    layout = problem.layout
    inverse_root = identification.factor.compute_inverse_root()
    reported_root = to_reported_parameters(layout, inverse_root)
    classical = np.einsum("ij,ij->i", reported_root, reported_root)
    if not (robust or clusters) or not inverse_root.size:
        return classical

    # The basis takes the strong directions from the gradient's own columns, and the weak ones from
    # the appended projections.
    weak_directions = identification.factor.get_weak_directions()
    weak_count = weak_directions.shape[1]
    strong_count = inverse_root.shape[1] - weak_count
    basis = np.zeros((layout.size + weak_count, inverse_root.shape[1]))
    basis[: layout.size, :strong_count] = inverse_root[:, :strong_count]
    basis[layout.size :, strong_count:] = np.eye(weak_count)

    if clusters is None:
        is_sampled = sample is not None
        meat = data.sum_blocks(_sum_outer_products, layout, point, weak_directions, is_sampled)
        correction = 1.0
    else:
        sums = data.sum_blocks_with(
            _sum_cluster_gradients, *clusters, layout, point, weak_directions
        )
        cluster_count = len(sums)
        row_count = problem.total_weight if sample is None else sample.row_count
        degrees_of_freedom = row_count - len(reported_root) + identification.undetermined_rank
        if degrees_of_freedom <= 0:
            raise ValueError(
                f"The weights stand for {row_count:g} rows, too few for {len(reported_root)} "
                "coefficients. Unless weight_type='sampling', they count as repeated rows."
            )
        meat = sums.T @ sums
        # This small-sample correction is that of statsmodels.
        correction = cluster_count / (cluster_count - 1) * (row_count - 1) / degrees_of_freedom
    whitened_meat = basis.T @ meat @ basis
    sandwich = correction * np.einsum("ij,ij->i", reported_root @ whitened_meat, reported_root)
    if sample is not None:
        classical *= sample.typical_weight
    return np.where(sandwich > MIN_VARIANCE_RATIO * classical, sandwich, np.nan)


def describe_sample(data: Dataset) -> WeightedSample:
    row_count, weight_sum, squared_weight_sum = data.sum_blocks(_sum_weight_powers).tolist()
    return WeightedSample(row_count, squared_weight_sum / weight_sum)


def _sum_weight_powers(data: Dataset) -> Array:
    weights = np.ones(data.X.shape[0]) if data.weights is None else data.weights.astype(float)
    return np.array([np.count_nonzero(weights), weights.sum(), np.square(weights).sum()])


def find_cluster_labels(data: Dataset, groups: Array) -> Array:
    """Return the sorted labels of the clusters that have any weight."""
    try:
        labels = np.unique(np.concatenate(data.map_blocks_with(_find_block_labels, groups)))
    except TypeError:
        raise ValueError("groups has missing labels, or mixes strings and numbers.") from None
    if len(labels) < 2:
        raise ValueError("groups must have at least 2 clusters.")
    return labels


def _find_block_labels(data: Dataset, groups: Array) -> Array:
    labels = groups[:0]
    for start in range(0, len(groups), SLAB_ROWS):
        rows = slice(start, start + SLAB_ROWS)
        slab_labels = groups[rows]
        if slab_labels.dtype.kind in "fOmM" and (slab_labels != slab_labels).any():
            raise TypeError("NaN and NaT cannot be sorted among the labels.")
        if data.weights is not None:
            slab_labels = slab_labels[data.weights[rows] > 0]
        labels = np.union1d(labels, slab_labels)
    return labels


def _iterate_row_gradients(
    data: Dataset, layout: ParameterLayout, point: Array, weak_directions: Array
) -> Iterator[tuple[Any, Array]]:
    """Yield each slab's unweighted row gradients, dense or sparse like X, and its weights.

    The gradients' projections on `weak_directions` are appended as extra columns.
    """
    model = layout.to_model(point)
    entries_per_row = data.X.entry_count // max(1, data.X.shape[0]) + 1
    gradient_width = layout.output_count * entries_per_row + weak_directions.shape[1]
    for slab in data.iterate_slabs(max(MIN_SLAB_ROWS, SLAB_VALUES // gradient_width)):
        row_count = slab.X.shape[0]
        scores = map_rows(slab, model, "compute_linear_predictor", "auto")
        link = get_backend("auto").apply_link(RESIDUAL, model.is_softmax, scores, y=slab.y)
        residuals = link.values.reshape(row_count, layout.output_count, 1).transpose(1, 0, 2)
        X = slab.X.with_centre(layout.centre).read_block(0, row_count, np.dtype(float))
        if not slab.X.is_dense:
            X = sparse.csr_array(X[:3], X.shape)
        column_blocks = []
        for output_residuals in residuals:
            column_blocks.append(X * output_residuals)
            if layout.fit_intercept:
                column_blocks.append(output_residuals)
        stack_columns = np.hstack if slab.X.is_dense else sparse.hstack
        gradients = stack_columns(column_blocks)
        del column_blocks  # The generator would otherwise hold this second copy while suspended.
        if weak_directions.size:
            gradients = stack_columns([gradients, gradients @ weak_directions])
        yield gradients, np.ones(row_count) if slab.weights is None else slab.weights.astype(float)


def _to_dense(matrix: Any) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _sum_outer_products(
    data: Dataset, layout: ParameterLayout, point: Array, weak_directions: Array, is_sampled: bool
) -> Array:
    """Return the meat. A row counts with its frequency weight, or its squared sampling weight."""
    size = layout.size + weak_directions.shape[1]
    meat = np.zeros((size, size))
    for gradients, weights in _iterate_row_gradients(data, layout, point, weak_directions):
        if data.weights is not None:
            gradients = gradients * (weights if is_sampled else np.sqrt(weights))[:, None]
        meat += _to_dense(gradients.T @ gradients)
    return meat


def _sum_cluster_gradients(
    data: Dataset,
    groups: Array,
    labels: Array,
    layout: ParameterLayout,
    point: Array,
    weak_directions: Array,
) -> Array:
    """Return the weighted sum of the row gradients for each cluster in `labels`."""
    sums = np.zeros((len(labels), layout.size + weak_directions.shape[1]))
    start = 0
    for gradients, weights in _iterate_row_gradients(data, layout, point, weak_directions):
        stop = start + len(weights)
        # A cluster that `labels` lacks has no weight, so its rows may take any valid index.
        cluster_indices = np.minimum(labels.searchsorted(groups[start:stop]), len(labels) - 1)
        slab_clusters, codes = np.unique(cluster_indices, return_inverse=True)
        membership = sparse.csc_array(
            (weights, codes, np.arange(len(codes) + 1)), (len(slab_clusters), len(codes))
        )
        sums[slab_clusters] += _to_dense(membership @ gradients)
        start = stop
    return sums
