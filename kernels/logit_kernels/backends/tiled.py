"""Xᵀ diag(factors) X for a wide X, by BLAS.

The last bits of a threaded BLAS product depend on its thread count. BLAS therefore runs serially,
on fixed tiles that the pool's threads share.
"""

import math

import numpy as np

from .. import tuning
from .contract import Array, Matrix
from .threads import pool
from .threads.blas import with_serial_blas

MIN_SLAB_ROWS = 256  # BLAS needs about this many rows to reach its speed.


def _add_gram_matrix(total: Array, scaled: Array) -> None:
    """Add scaledᵀ scaled to `total`. Each tile of the lower triangle is mirrored into the upper."""
    size = len(total)
    tile_size = math.ceil(size / (size // tuning.BLAS_TILE + 1))
    slices = [slice(start, start + tile_size) for start in range(0, size, tile_size)]
    tiles = [(rows, columns) for i, rows in enumerate(slices) for columns in slices[: i + 1]]

    @np.errstate(all="ignore")
    def add_tile(index: int) -> None:
        rows, columns = tiles[index]
        total[rows, columns] += scaled[:, rows].T @ scaled[:, columns]
        total[columns, rows] = total[rows, columns].T

    with_serial_blas(pool.run_chunks, add_tile, len(tiles))


@np.errstate(all="ignore")
def sandwich(X: Matrix, factors: Array, with_intercept: bool) -> Array:
    row_count, column_count = X.shape
    size = column_count + 1 if with_intercept else column_count
    total = np.zeros((size, size))
    slab_rows = max(MIN_SLAB_ROWS, tuning.BLAS_SLAB_VALUES // column_count)
    for start in range(0, row_count, slab_rows):
        roots = np.sqrt(factors[start : start + slab_rows, None])
        scaled = np.empty((len(roots), size), factors.dtype)
        scaled[:, column_count:] = roots
        slab = np.asarray(X.read_block(start, start + len(roots), factors.dtype))
        np.multiply(slab, roots, scaled[:, :column_count])
        _add_gram_matrix(total, scaled)
    return total
