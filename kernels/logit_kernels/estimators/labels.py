"""Conversion of labels of any type to class indices, and of class weights to row weights."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import DataConversionWarning
from sklearn.utils.multiclass import check_classification_targets

from ..backends.contract import Array
from ..data import arrays, checks, conversion
from ..data.dataset import Dataset
from ..data.design import Design
from ..model.family import BINARY, Softmax
from ..solvers.training_set import TrainingSet, create_training_set
from ..tuning import SLAB_ROWS

# scikit-learn warns if over half of the labels are distinct, so it is shown each class this often.
CLASS_REPEAT_COUNT = 3


def as_label_vector(y: Any) -> Any:
    """Return `y` as a one-dimensional array, which is lazy if `y` is."""
    checks.require_labels(y)
    if arrays.is_lazy(y):
        from ..data.dask_blocks import as_lazy_array

        y = as_lazy_array(y, None)
    elif type(y) is not np.ndarray or y.dtype.kind in "OTV":
        if arrays.is_sparse(y):
            raise ValueError("y must be dense. Pass y.toarray().")
        y = arrays.as_label_array(y, "y")
    if y.ndim == 2 and y.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        y = y[:, 0]
    if y.ndim != 1:
        raise ValueError(f"y should be a 1d array of labels, not of shape {y.shape}.")
    return y


def _encode_labels(y: Array, classes: Array) -> Array:
    """Return each label's index in `classes`: a boolean for two, else the narrowest integer."""
    if len(classes) == 2:
        return y == classes[1]
    codes = np.empty(len(y), np.min_scalar_type(len(classes)))
    for start in range(0, len(y), SLAB_ROWS):
        codes[start : start + SLAB_ROWS] = np.searchsorted(classes, y[start : start + SLAB_ROWS])
    return codes


def sum_class_weights(codes: Array, class_count: int, weights: Array | None) -> Array:
    """Return the total weight of each class, or its row count if `weights` is None."""
    if weights is None and codes.dtype.kind == "b":
        positive_count = np.count_nonzero(codes)
        return np.array([len(codes) - positive_count, positive_count])
    totals = np.zeros(class_count, int if weights is None else float)
    for start in range(0, len(codes), SLAB_ROWS):
        rows = slice(start, start + SLAB_ROWS)
        slab_weights = None if weights is None else weights[rows].astype(float, copy=False)
        totals += np.bincount(codes[rows], slab_weights, class_count)
    return totals


def _find_classes(y: Array) -> tuple[Array, Array]:
    """Return the sorted classes, and each row's index among them."""
    if not len(y):
        return y, np.zeros(0, np.uint8)
    try:
        # Two classes are the common case, and two comparisons find them without sorting.
        differs_from_first = y != y[0]
        other_row = differs_from_first.argmax()
        if np.count_nonzero(y == y[other_row]) == np.count_nonzero(differs_from_first):
            if y[0] < y[other_row]:
                return y[[0, other_row]], differs_from_first
            return y[[other_row, 0]], ~differs_from_first
        classes = np.unique(y)
        _check_classes(classes)
    except TypeError:
        raise ValueError("y has missing labels, or mixes strings and numbers.") from None
    return classes, _encode_labels(y, classes)


def _check_classes(classes: Array) -> None:
    """Raise unless `classes` are discrete. Only unusual types need scikit-learn's slow check."""
    kind = classes.dtype.kind
    if kind == "f" and not np.isfinite(classes).all():
        raise ValueError("y contains NaN or infinity. Drop the rows that have no label.")
    if kind in "biuU" or (kind == "f" and not (classes % 1).any()):
        return
    if kind == "O" and all(type(label) is str for label in classes):
        return
    check_classification_targets(np.repeat(classes, CLASS_REPEAT_COUNT))


def _scan_labels(y: Array, weights: Array | None) -> tuple[Array, Array, Array, Array]:
    """Return the classes, their row counts, their total weights, and each row's class index."""
    classes, codes = _find_classes(y)
    counts = sum_class_weights(codes, len(classes), None)
    if weights is None:
        return classes, counts, counts, codes
    weights = arrays.as_real_array(weights, "sample_weight")
    checks.check_weights(weights)
    return classes, counts, sum_class_weights(codes, len(classes), weights), codes


def _count_block_classes(y: Array, weights: Array | None) -> tuple[Array, ...]:
    """Return the classes of one Dask block, their row counts and their total weights."""
    return _scan_labels(y, weights)[:3]


def _scan_lazy_labels(y: Any, weights: Any) -> tuple[Array, Array, Array, Any]:
    """Return the results of `_scan_labels` for Dask arrays. The class indices stay lazy."""
    from ..data.dask_blocks import compute_blocks, map_blocks

    block_results = compute_blocks(_count_block_classes, [y, weights])
    block_classes, block_counts, block_totals = map(
        np.concatenate, zip(*block_results, strict=True)
    )
    classes, class_indices = np.unique(block_classes, return_inverse=True)
    counts = np.bincount(class_indices, block_counts, len(classes)).astype(int)
    totals = np.bincount(class_indices, block_totals, len(classes))
    return classes, counts, totals, map_blocks(_encode_labels, [y], classes)


def _compute_class_factors(class_weight: Any, classes: Array, totals: Array) -> Array:
    """Return the factor by which `class_weight`, a dict or "balanced", multiplies each class."""
    if isinstance(class_weight, str):
        mean_total = totals.sum() / len(classes)
        return np.divide(mean_total, totals, np.ones(len(totals)), where=totals > 0)
    labels = classes.tolist()
    missing = [label for label in labels if label not in class_weight]
    if missing and len(labels) - len(missing) != len(class_weight):
        unknown_keys = [key for key in class_weight if key not in labels]
        raise ValueError(
            f"The classes, {missing}, are not in class_weight, which has the unknown keys "
            f"{unknown_keys}."
        )
    factors = arrays.as_real_array(
        [class_weight.get(label, 1.0) for label in labels], "class_weight"
    )
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative, not {class_weight}.")
    return factors.astype(float)


def _apply_class_factors(codes: Array, weights: Array | None, factors: Array) -> Array:
    """Return each row's weight times the factor of its class."""
    is_binary = codes.dtype.kind == "b"
    row_factors = np.where(codes, factors[1], factors[0]) if is_binary else factors[codes]
    return row_factors if weights is None else np.multiply(row_factors, weights, out=row_factors)


def _require_two_classes(classes: Array, totals: Array) -> None:
    present = classes[totals > 0]
    if len(present) >= 2:
        return
    qualifier = " with a weight above zero" if len(classes) > 1 else ""
    if len(present):
        description = f"only one class{qualifier}: {present.tolist()[0]!r}"
    else:
        description = f"no class{qualifier}"
    raise ValueError(f"A fit needs samples of at least 2 classes, but y has {description}.")


def build_training_set(
    X: Design,
    y: ArrayLike,
    weights: Any,
    class_weight: dict[Any, float] | str | None,
    offset: ArrayLike | None,
) -> tuple[TrainingSet, Array]:
    """Validate the labels and weights, and return the solver's data and the sorted classes."""
    if weights is not None and np.isscalar(weights):
        weights = np.broadcast_to(np.asarray(weights), X.shape[:1])
    data = conversion.as_labelled_dataset(X, as_label_vector(y), weights)
    data.X.check_structure()
    if type(data) is Dataset:
        classes, counts, totals, codes = _scan_labels(data.y, data.weights)
        pass_count = 0
    else:
        classes, counts, totals, codes = _scan_lazy_labels(data.y, data.weights)
        # One pass read the labels. If the row count was unknown, another measured the blocks.
        pass_count = 2 if np.isnan(X.shape[0]) else 1
    data = data.replace(X=data.X.to_row_major(), y=codes)
    _check_classes(classes)
    checks.check_total_weight(float(totals.sum()), weights is not None, False)
    if class_weight is not None:
        factors = _compute_class_factors(class_weight, classes, totals)
        if type(data) is Dataset:
            weights = _apply_class_factors(codes, data.weights, factors)
        else:
            from ..data.dask_blocks import map_blocks

            weights = map_blocks(_apply_class_factors, [codes, data.weights], factors)
        data = data.replace(weights=weights)
        totals = totals * factors
    _require_two_classes(classes, totals)
    family = BINARY if len(classes) == 2 else Softmax(len(classes))
    data = conversion.with_offset(data, offset, family.shape)
    training_set = create_training_set(data, family, counts, totals)
    training_set.passes.count = pass_count
    return training_set, classes
