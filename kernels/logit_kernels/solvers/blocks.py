"""Functions of one block of rows, which the solver applies with `sum_blocks` or `map_blocks`."""

import numpy as np

from ..backends.contract import RESIDUAL, Array, Model, Rows
from ..backends.routes import get_backend
from ..data import checks
from ..data.dataset import Dataset
from ..model.family import Family
from ..model.linear import LinearModel, map_rows
from ..tuning import SLAB_VALUES
from .loops import find_max_abs

# This is Knuth's multiplicative hash constant, a prime near 2³² over the golden ratio. The low
# bits of its multiples are periodic, so they are dropped.
HASH_MULTIPLIER = 2654435761
HASH_DROPPED_BITS = 12
# A class is sampled separately if it needs over this multiple of the common sampling fraction.
RARE_CLASS_RATIO = 2


def find_largest_move(
    data: Dataset, step: LinearModel, model: LinearModel, safe_move: float, negligible_change: float
) -> float:
    """Return the largest change of a score when `step` is added to `model`.

    If that exceeds `safe_move`, it excludes each row whose curvature along the step, times its
    squared change, is at most `negligible_change`.
    """
    largest_move = 0.0
    slab_size = SLAB_VALUES // model.family.output_count + 1
    slabs = data.iterate_slabs(slab_size) if data.X.is_dense else [data]
    for slab in slabs:
        moves = map_rows(Dataset(slab.X), step, "compute_linear_predictor", "auto")
        if not moves.size:
            continue
        # On small arrays, `argmax` has less overhead than `max`.
        move = float(max(moves.flat[moves.argmax()], -moves.flat[moves.argmin()]))
        if move > safe_move:
            move = min(move, _find_largest_relevant_move(slab, moves, model, negligible_change))
        largest_move = max(largest_move, move)
    return largest_move


@np.errstate(all="ignore")
def _find_largest_relevant_move(
    data: Dataset, moves: Array, model: LinearModel, negligible_change: float
) -> float:
    scores = map_rows(data, model, "compute_linear_predictor", "auto")
    scores, moves = model.family.subtract_largest_score(scores, moves)
    end_scores = scores + moves
    # A row's curvature is about exp(−|score|), so it peaks where the step comes nearest to 0.
    min_distances = np.where(
        scores * end_scores > 0, np.minimum(np.abs(scores), np.abs(end_scores)), 0
    )
    loss_changes = np.exp(-min_distances) * moves * moves
    if data.weights is not None:
        loss_changes = (loss_changes.T * data.weights).T
    return float(np.abs(moves).max(initial=0, where=loss_changes > negligible_change))


def compute_residuals(data: Dataset, scores: Array, family: Family) -> Array:
    """Return each row's weight times p − y."""
    backend = get_backend("auto")
    return family.apply_link(backend, RESIDUAL, scores, y=data.y, weights=data.weights)


def compute_column_max_abs(data: Dataset, centre: Array | None) -> Array:
    """Return each column's largest |x − centre|."""
    values = data.X.values
    if not data.X.shape[0]:
        return np.zeros(data.X.shape[1])
    if data.X.is_dense and centre is None and values.dtype == float and values.flags.c_contiguous:
        return find_max_abs(values)
    return data.X.with_centre(centre).compute_column_max_abs()


def compute_stacked_scores(data: Dataset, stack: LinearModel) -> Array:
    """Return the scores without the offset, with a column for each model and output."""
    model = Model(stack.coef, stack.intercept, False)
    return get_backend("auto").compute_linear_predictor(Rows(data.X), model)


def compute_max_score(data: Dataset, stack: LinearModel) -> float:
    """Return the largest absolute score of any model in `stack`, without the offset."""
    slab_size = SLAB_VALUES // len(stack.coef) + 1
    slab_scores = (compute_stacked_scores(slab, stack) for slab in data.iterate_slabs(slab_size))
    return max(float(max(scores.max(), -scores.min())) for scores in slab_scores)


def sum_log_magnitudes(data: Dataset, centre: Array | None) -> Array:
    """Return each column's sum of log |x − centre| over its nonzero terms, and their count."""
    column_count = data.X.shape[1]
    sums = np.zeros((2, column_count))
    for columns, values in data.X.with_centre(centre).iterate_nonzeros():
        is_nonzero = values != 0
        logarithms = np.log(np.where(is_nonzero, np.abs(values), 1))
        sums[0] += np.bincount(columns, logarithms, column_count)
        sums[1] += np.bincount(columns, is_nonzero, column_count)
    return sums


def sum_column_moments(data: Dataset, centre: Array | None) -> Array:
    """Return the weighted column sums of x − centre, and those of its square.

    Each of the two rows ends with the total weight.
    """
    X = data.X.with_centre(centre)
    backend = get_backend("auto")
    weights = (
        np.ones(X.shape[0]) if data.weights is None else data.weights.astype(float, copy=False)
    )
    return np.array(
        [backend.rmatvec(X, weights, True), backend.compute_sandwich_diagonal(X, weights, True)]
    )


def sum_with_random_weights(data: Dataset) -> Array:
    """Return each column's sum under fixed pseudorandom row weights, and then the total weight."""
    weights = np.random.default_rng(0).random(data.X.shape[0])
    return get_backend("auto").rmatvec(data.X, weights, True)


def sum_offsets(data: Dataset) -> Array:
    checks.require_finite_offset(data.offset)
    return np.asarray(data.offset).sum(axis=0, dtype=np.float64)


def count_storing_rows(data: Dataset) -> Array:
    return data.X.count_storing_rows()


def require_finite(data: Dataset) -> None:
    checks.require_finite_offset(data.offset)
    checks.require_finite(data.X)


def _sample_indices(count: int, sample_size: int) -> Array:
    """Return one index from each of `sample_size` equal intervals of `range(count)`.

    A hash chooses the index in each interval, so that periodic data does not bias the sample.
    """
    edges = np.arange(sample_size + 1) * count // max(sample_size, 1)
    hashes = np.arange(sample_size) ** 2 * HASH_MULTIPLIER >> HASH_DROPPED_BITS
    return edges[:-1] + hashes % np.diff(edges)


def sample_rows(data: Dataset, fraction: float, class_fractions: Array) -> tuple[Dataset, Array]:
    """Return about `fraction` of the rows, and the number of rows that each one represents.

    A rare class is sampled at its own entry of `class_fractions` instead.
    """
    row_count = data.X.shape[0]
    y = np.asarray(data.y)
    rows = _sample_indices(row_count, min(row_count, int(row_count * fraction) + 1))
    row_weights = np.full(len(rows), row_count / max(len(rows), 1))
    for label in np.flatnonzero(class_fractions > RARE_CLASS_RATIO * fraction):
        class_rows = np.flatnonzero(y == label)
        class_size = len(class_rows)
        sample_size = min(class_size, int(class_size * class_fractions[label]) + 1)
        class_sample = class_rows[_sample_indices(class_size, sample_size)]
        class_weights = np.full(sample_size, class_size / max(sample_size, 1))
        is_other_class = y[rows] != label
        rows = np.concatenate([rows[is_other_class], class_sample])
        row_weights = np.concatenate([row_weights[is_other_class], class_weights])
    return data.take_rows(rows), row_weights
