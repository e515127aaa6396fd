"""The public interface to packed matrices: `pack` and its result, `Packed`."""

from typing import Any

import numpy as np

from .backends.contract import Array, Matrix, SparseRows
from .backends.packed import STORED_DTYPES
from .data import arrays, categories, checks, conversion, frames
from .data.categories import Encoding
from .data.design import Dense, Design, DesignWrapper
from .data.packed import PackedDesign, pack_matrix
from .data.sparse import from_rows
from .data.table import Table

# A trial conversion of this many leading rows or values rules out most dtypes cheaply.
TRIAL_LENGTH = 32


class Packed(DesignWrapper):
    """A read-only copy of a matrix, in the layout that a pass reads fastest.

    Create one with `pack`. It can be the `X` of any function or estimator of this library, except
    inside ``@njit``. ``packed[rows]`` packs a subset of its rows. Its pickle holds the data and not
    the layout, so it opens on any CPU.

    Parameters
    ----------
    design : Design
        The internal storage, which `pack` supplies.
    encoding : Encoding, default=None
        The names and levels of a frame's columns, which `pack` supplies.

    Attributes
    ----------
    shape : tuple of (int, int)
        The numbers of rows and columns, with a column for each level of a category.
    nbytes : int
        The size of the storage in bytes.
    column_names : list of str or None
        A unique name for each column, or None unless the data was a frame.

    Examples
    --------
    >>> from logit_kernels import pack
    >>> packed = pack([[0, 1], [1, 0], [1, 1]])
    >>> packed.shape
    (3, 2)
    >>> packed[[0, 2]].shape
    (2, 2)
    """

    __module__ = "logit_kernels"  # Pickles then refer only to the public name.

    def __init__(self, design: Design, encoding: Encoding | None = None) -> None:
        self._design = design
        self._encoding = encoding
        if encoding is not None:
            design.column_groups = categories.get_category_spans(encoding) or None

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of rows and columns, with a column for each level of a category."""
        return self._design.shape

    @property
    def nbytes(self) -> int:
        """The size of the storage in bytes."""
        return self._design.values.nbytes

    @property
    def column_names(self) -> list[str] | None:
        """A unique name for each column, or None unless the data was a frame."""
        return None if self._encoding is None else categories.expand_names(self._encoding)

    def __repr__(self) -> str:
        return f"<Packed {self.shape[0]:,} × {self.shape[1]:,}, {self.nbytes:,} bytes>"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Packed:
        """Return a new Packed of `rows`. scikit-learn's cross-validation passes `(rows, ...)`."""
        if isinstance(rows, tuple) and len(rows) == 2 and rows[1] in (Ellipsis, slice(None)):
            rows = rows[0]
        subset = self._design.take_rows(checks.as_row_index(rows, len(self)))
        design = pack_matrix(subset, self._design.values.dtype, self._has_stored_zeros)
        return Packed(design, self._encoding)

    def __array__(self, *_: object, **__: object) -> Array:
        raise TypeError("A Packed can only be the X of logit_kernels. Pass the data that it holds.")

    @property
    def _has_stored_zeros(self) -> bool:
        return self._design.is_dense or self._design.values.has_stored_zeros

    def __getstate__(self) -> dict[str, Any]:
        """Store the values as a dense array or in CSR format. Unpickling chooses a new layout."""
        X = self._design
        values = X.values
        if isinstance(X, PackedDesign) and X.is_unpacked_as_dense and self._has_stored_zeros:
            slabs = X.iterate_unpacked_slabs()
            values = np.concatenate([_to_narrowest_dtype(slab.values) for slab in slabs])
        elif isinstance(X, PackedDesign):
            rows = X.values.unpack_sparse_rows(np.arange(len(self)))
            columns = rows.columns.astype(np.min_scalar_type(X.shape[1]))
            values = _to_narrowest_dtype(rows.values), columns, rows.starts, rows.shape
        return {
            "values": values,
            "columns": self._encoding,
            "dtype": X.values.dtype.name,
            "has_stored_zeros": self._has_stored_zeros,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = state["values"]
        X = from_rows(SparseRows(*values)) if isinstance(values, tuple) else Dense(values)
        design = pack_matrix(X, np.dtype(state["dtype"]), state["has_stored_zeros"])
        Packed.__init__(self, design, state["columns"])


def as_input(X: Design) -> Any:
    """Return the public form of a design: an array, a sparse matrix or a Packed."""
    return Packed(X) if isinstance(X, PackedDesign) else X.values


def _is_exact_in(dtype: np.dtype, values: Array) -> bool:
    """Return True if a round trip through `dtype` preserves every bit of `values`."""
    return values.astype(dtype).astype(values.dtype).tobytes() == values.tobytes()


@np.errstate(all="ignore")
def _to_narrowest_dtype(values: Array) -> Array:
    """Return `values` in the narrowest dtype that holds them exactly."""
    exact_dtypes = (
        dtype
        for dtype in STORED_DTYPES[1:]
        if _is_exact_in(dtype, values[:TRIAL_LENGTH]) and _is_exact_in(dtype, values)
    )
    return values.astype(next(exact_dtypes))


def _read_source(X: Any, like: Encoding | None) -> tuple[Matrix, np.dtype, Encoding | None]:
    """Return a reader of X, the dtype of its arithmetic, and its encoding if it is a frame."""
    X = frames.unwrap_narwhals(X)
    if arrays.is_lazy(X):
        raise TypeError("pack needs its data in memory or in a memory map. Call .compute() on it.")
    if frames.is_frame(X) and (like is not None or not frames.is_one_matrix(X)):
        table = Table(X, like, use_known_levels=True)
        return table, table.dtype, table.encoding
    design = conversion.as_design(X)
    checks.require_2d_shape(design.shape)
    if frames.is_frame(X):
        like = [(name, None) for name in frames.get_column_names(X)]
    return design, np.dtype("f4" if design.values.dtype.char == "f" else "f8"), like


def pack(X: arrays.MatrixLike, like: Packed | None = None) -> Packed:
    """Copy a matrix into the layout that a pass reads fastest, without losing any bit.

    Each column gets the narrowest type that holds it exactly. Packing suits data that is read many
    times, and only the Cython backend gains from it.

    Parameters
    ----------
    X : {array-like, sparse matrix, frame, Packed} of shape (n, d)
        The data, in memory or in a memory map. A categorical or string column becomes one column
        for each level. A Packed is returned as it is.
    like : Packed, default=None
        An earlier result, whose columns and levels the new rows get. A level that it lacks has no
        column.

    Returns
    -------
    Packed
        The read-only copy.

    Raises
    ------
    TypeError
        If `X` is a Dask collection, `like` is not a Packed, or `like` has categories and `X` is not
        a frame.
    ValueError
        If `X` is not two-dimensional, or its columns differ from those of `like`.

    Examples
    --------
    >>> import pandas as pd
    >>> from logit_kernels import pack
    >>> packed = pack(pd.DataFrame({"age": [30, 41], "town": ["Oslo", "Bern"]}))
    >>> packed.column_names
    ['age', 'town_Bern', 'town_Oslo']
    >>> pack(pd.DataFrame({"age": [25], "town": ["Oslo"]}), like=packed).shape
    (1, 3)
    """
    if like is not None and not isinstance(like, Packed):
        raise TypeError(f"like must be the result of an earlier pack, not {type(like).__name__}.")
    encoding = None if like is None else like._encoding
    if not isinstance(X, Packed):
        if not frames.is_frame(X) and any(levels is not None for _, levels in encoding or ()):
            raise TypeError(
                "like has categorical columns, so X must be a frame with the same ones."
            )
        source, dtype, encoding = _read_source(X, encoding)
        X = Packed(pack_matrix(source, dtype, source.is_dense), encoding)
    if like is not None and X.shape[1] != like.shape[1]:
        raise ValueError(f"X has {X.shape[1]} columns, but like has {like.shape[1]}.")
    if encoding is not None and X._encoding != encoding:
        raise ValueError("X was packed with other columns than like. Pass the frame itself.")
    return X
