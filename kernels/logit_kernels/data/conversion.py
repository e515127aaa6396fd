"""Conversion of a user's arguments to a design or a dataset.

This is the only module that knows every kind of matrix. It imports the Dask modules inside
functions, so that other input never loads Dask.
"""

from typing import Any

from numpy import ndarray
from numpy.typing import ArrayLike

from .. import tuning
from ..backends.contract import Array
from . import checks, frames
from .arrays import MatrixLike, as_real_array, is_lazy, is_sparse
from .dataset import Dataset
from .design import Dense, Design, DesignWrapper
from .sparse import from_scipy


def is_any_lazy(X: object, y: object, weights: object, offset: object) -> bool:
    return (
        is_lazy(X)
        or (y is not None and is_lazy(y))
        or (weights is not None and is_lazy(weights))
        or (offset is not None and is_lazy(offset))
    )


def as_design(X: Any) -> Design:
    """Return the `Design` for X's kind of storage. The caller must check that it is 2-D."""
    if type(X) is ndarray:
        return Dense(as_real_array(X, "X"))
    if isinstance(X, DesignWrapper):
        return X._design
    if is_sparse(X):
        return from_scipy(X)
    if is_lazy(X):
        from .dask import LazyDesign
        from .dask_blocks import as_lazy_array

        return LazyDesign(as_lazy_array(X, "X"))
    X = frames.unwrap_narwhals(X)
    # A large frame of sparse columns must not become dense.
    if (
        hasattr(type(X), "sparse")
        and X.size > tuning.SMALL_FRAME_VALUES
        and frames.is_sparse_frame(X)
    ):
        # SciPy can omit only zeros, whereas pandas can omit any fill value.
        if {dtype.fill_value for dtype in X.dtypes} == {0}:
            return from_scipy(X.sparse.to_coo())
        return as_design(X.sparse.to_dense())
    return Dense(as_real_array(X, "X"))


def as_dataset(
    X: MatrixLike,
    y: ArrayLike | None,
    weights: ArrayLike | None,
    offset: ArrayLike | None,
    score_shape: tuple[int, ...],
) -> Dataset:
    """Return the arguments as a dataset, with their shapes checked but not their values.

    `score_shape` is the shape of one row's offset: () if binary, and (k,) if softmax.
    """
    if is_any_lazy(X, y, weights, offset):
        from .dask import as_lazy_dataset
        from .pairing import pair_rows

        X, y, weights, offset = pair_rows(X, y, weights, offset)
        return as_lazy_dataset(as_design(X), y, weights, offset, score_shape)
    design = as_design(X)
    checks.require_2d_shape(design.shape)
    row_count = design.shape[0]
    return Dataset(
        design,
        None if y is None else checks.as_row_values(y, "y", row_count),
        None if weights is None else checks.as_row_values(weights, "sample_weight", row_count),
        None if offset is None else checks.as_offsets(offset, row_count, score_shape),
    )


def as_labelled_dataset(X: Design, y: Array, weights: ArrayLike | None) -> Dataset:
    """Return a dataset of X and the class labels y: a 1-D NumPy or Dask array of any dtype."""
    if is_any_lazy(X.values, y, weights, None):
        from .dask import as_lazy_dataset

        return as_lazy_dataset(X, y, weights, None, (), has_class_labels=True)
    if len(y) != X.shape[0]:
        raise ValueError(f"X and y have inconsistent numbers of samples: {X.shape[0]}, {len(y)}.")
    return Dataset(
        X, y, None if weights is None else checks.as_row_values(weights, "sample_weight", len(y))
    )


def with_offset(data: Dataset, offset: ArrayLike | None, score_shape: tuple[int, ...]) -> Dataset:
    """Return `data` with `offset`, which is a scalar or of shape (row_count, *score_shape)."""
    if offset is None:
        return data
    if type(data) is Dataset:
        values = offset.compute() if is_lazy(offset) else offset  # type: ignore[union-attr]
        return data.replace(offset=checks.as_offsets(values, data.X.shape[0], score_shape))
    from .dask import as_lazy_dataset

    return as_lazy_dataset(data.X, data.y, data.weights, offset, score_shape, has_class_labels=True)


def as_unlabelled_dataset(X: Design) -> Dataset:
    """Return a dataset that has only X, for predictions."""
    checks.require_2d_shape(X.shape)
    if type(X) is not Dense and is_lazy(X.values):
        from .dask import as_lazy_dataset

        return as_lazy_dataset(X, None, None, None, ())
    return Dataset(X)


def pair_rows(
    X: object, y: object, weights: object, offset: object, *other_arguments: object
) -> tuple[Any, ...]:
    """Return equivalent arguments whose rows have the same order, or raise ValueError.

    Call it before converting any argument, because Dask collections that are converted separately
    can order their rows differently.
    """
    if is_any_lazy(X, y, weights, offset) or any(map(is_lazy, other_arguments)):
        from . import pairing

        return tuple(pairing.pair_rows(X, y, weights, offset, *other_arguments))
    return X, y, weights, offset, *other_arguments
