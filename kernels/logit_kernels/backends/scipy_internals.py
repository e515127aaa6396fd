"""Every use of a private SciPy API: its sparse products, called on plain arrays.

The public `@` needs a matrix object, which takes longer to build than a small product does, and it
cannot add to an existing result. These functions check no index, so the caller must have done so.
tests/backends/test_scipy_internals.py fails if SciPy changes them.
"""

from scipy.sparse import _sparsetools

from .contract import Array, SparseRows


def add_row_products(X: SparseRows, table: Array, out: Array) -> None:
    """Add `X @ table` to `out`. Both are C-contiguous float64, and vectors or matrices alike."""
    if table.ndim == 1:
        _sparsetools.csr_matvec(*X.shape, X.starts, X.columns, X.values, table, out)
    else:
        _sparsetools.csr_matvecs(
            *X.shape, table.shape[1], X.starts, X.columns, X.values, table, out
        )


def add_column_products(X: SparseRows, start: int, stop: int, factors: Array, out: Array) -> None:
    """Add `X[start:stop].T @ factors[start:stop]` to `out`, with arrays as above."""
    arrays = X.starts[start : stop + 1], X.columns, X.values, factors[start:stop], out
    if factors.ndim == 1:
        _sparsetools.csc_matvec(X.shape[1], stop - start, *arrays)
    else:
        _sparsetools.csc_matvecs(X.shape[1], stop - start, factors.shape[1], *arrays)
