"""Keeping a validated dataset safe to read between calls, while the user still owns its arrays.

The kernels trust the shapes and dtypes that were validated. A user can later assign to an array's
`shape`, `dtype` or `strides`, reallocate its memory, or replace a sparse matrix's arrays.
"""

import copy
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from ..backends.contract import Array
from .dataset import Dataset
from .design import Dense
from .sparse import Sparse, from_scipy


def _pin_memory(array: Array, pins: list[object]) -> None:
    """Append objects to `pins` that keep the memory of `array` from being moved or unmapped."""
    owner: Any = array
    while owner is not None:
        if isinstance(owner, np.ndarray):
            # NumPy refuses to reallocate a weakly referenced array, even with refcheck=False.
            pins.append(weakref.ref(owner))
        else:
            # An mmap or a bytearray refuses to close or resize while it exports a buffer.
            with suppress(TypeError, ValueError, BufferError):
                pins.append(memoryview(owner))
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)


def _borrow_array(array: Array | None, pins: list[object]) -> Any:
    """Return a view, which shares the values but has its own shape, dtype and strides."""
    if array is None:
        return None
    view = np.asarray(array).view()
    _pin_memory(view.base, pins)  # type: ignore[arg-type]
    return view


class BorrowedDataset:
    """A dataset that shares the user's values, and whose structure the user cannot invalidate."""

    def __init__(self, dataset: Dataset) -> None:
        self._pins: list[object] = []
        self._sparse_matrix: Any = None
        self._row_major_dataset: Dataset | None = None
        self._dataset = dataset
        if type(dataset) is not Dataset:
            return  # Dask blocks exist only during a pass.
        X = dataset.X
        if type(X) is Dense:
            X = Dense(_borrow_array(X.values, self._pins))
        self._dataset = Dataset(
            X,
            _borrow_array(dataset.y, self._pins),
            _borrow_array(dataset.weights, self._pins),
            _borrow_array(dataset.offset, self._pins),
            is_checked=dataset.is_checked,
        )
        if type(X) is Sparse:
            self._sparse_matrix = X.values
            self._borrow_sparse_matrix()

    def _borrow_sparse_matrix(self) -> None:
        """Validate the user's sparse matrix, and store a shallow copy that views its arrays."""
        matrix = copy.copy(self._sparse_matrix)
        if matrix.shape != self._dataset.X.shape:
            raise ValueError(
                f"X was resized from {self._dataset.X.shape} to {matrix.shape} after this "
                "Objective was built. Build a new Objective."
            )
        arrays = matrix.data, matrix.indices, matrix.indptr
        pins: list[object] = []
        matrix.data = _borrow_array(matrix.data, pins)
        matrix.indices = _borrow_array(matrix.indices, pins)
        matrix.indptr = _borrow_array(matrix.indptr, pins)
        self._dataset = self._dataset.replace(X=from_scipy(matrix))
        self._sparse_pins = pins
        self._row_major_dataset = None
        self._sparse_arrays = arrays

    @property
    def can_change(self) -> bool:
        """Whether `get_dataset` can return another dataset later."""
        return self._sparse_matrix is not None

    def get_dataset(self) -> Dataset:
        """Return the dataset, after validating any arrays that were replaced in a sparse X.

        SciPy's in-place methods replace some arrays and overwrite others, so the earlier arrays
        need not form a consistent matrix any more.
        """
        matrix = self._sparse_matrix
        if matrix is not None:
            data, indices, indptr = self._sparse_arrays
            if not (matrix.data is data and matrix.indices is indices and matrix.indptr is indptr):
                self._borrow_sparse_matrix()
        return self._dataset

    def get_row_major_dataset(self) -> Dataset:
        """Return the dataset with cheap row access, for stacks and minibatches.

        A CSC matrix is converted to CSR once, and the result is cached.
        """
        dataset = self.get_dataset()
        row_major_dataset = self._row_major_dataset
        if row_major_dataset is None:
            row_major_dataset = dataset.replace(X=dataset.X.to_row_major())
            self._row_major_dataset = row_major_dataset
        return row_major_dataset
