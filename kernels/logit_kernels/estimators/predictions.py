"""Predictions for one block of rows. `Dataset.concatenate_blocks` applies them to all blocks."""

import math

import numpy as np

from ..backends.contract import Array
from ..backends.routes import get_backend
from ..data import checks
from ..data.arrays import as_label_array, as_real_array
from ..data.dataset import Dataset
from ..model.family import BINARY
from ..model.linear import LinearModel, map_rows
from ..tuning import FUSED_CLASSES

BACKEND = get_backend("auto")


def compute_scores(data: Dataset, model: LinearModel) -> Array:
    """Return the linear scores, or raise if X or the offset is not finite."""
    scores = map_rows(data, model, "compute_linear_predictor", "auto")
    # NaN or infinity anywhere in a row shows in its score, so X needs no pass of its own.
    if not (math.isfinite(scores.item()) if scores.size == 1 else np.isfinite(scores).all()):
        checks.require_finite_offset(data.offset)
        checks.require_finite(data.X)
    return scores


def predict_labels(data: Dataset, model: LinearModel, classes: Array) -> Array:
    return classes.take(model.family.predict_classes(compute_scores(data, model)))


def compute_probabilities(data: Dataset, model: LinearModel) -> Array:
    if model.family.output_count < FUSED_CLASSES or data.X.shape[0] < FUSED_CLASSES:
        return model.family.compute_probabilities(BACKEND, compute_scores(data, model))
    # The fused pass returns no scores, and a probability can be finite where X is infinite. One
    # class's scores detect that, at a small fraction of the cost.
    checks.require_finite_offset(data.offset)
    compute_scores(data.replace(offset=None), LinearModel(BINARY, model.coef[0], None))
    return map_rows(data, model, "score", "auto")


def compute_log_probabilities(data: Dataset, model: LinearModel) -> Array:
    return model.family.compute_log_probabilities(BACKEND, compute_scores(data, model))


def sum_correct_weights(data: Dataset, model: LinearModel, classes: Array) -> Array:
    """Return the total weight of the correctly predicted rows, and that of all the rows."""
    y = as_label_array(data.y, "y")
    checks.require_no_nan_labels(y)
    is_correct = predict_labels(data, model, classes) == y
    if data.weights is None:
        return np.array([is_correct.sum(), len(is_correct)])
    weights = as_real_array(data.weights, "sample_weight")
    checks.check_weights(weights)
    return np.array([weights.sum(dtype=float, where=is_correct), weights.sum(dtype=float)])
