"""The annotations of the passes' parameters, and the Numba type that each one stands for."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from ..contract import Array

# These four have the pass's precision. Inputs may be read-only, and only a matrix has strides.
type InputVector = Array
type InputTable = Array
type InputMatrix = Array
type OutputTable = Array

type SumTable = Array  # This is float64 in either precision.
type ColumnIndices = Array
type RowStarts = Array
type ClassCount = int | None  # A binary model has None, which leaves out the softmax code.


def create_signature(
    function: Callable[..., Any], dtype: np.dtype, is_softmax: bool, index_dtype: np.dtype | None
) -> tuple[types.Type, ...]:
    """Return the Numba types of the parameters of `function`, from their annotations."""
    real = numba.from_dtype(dtype)
    numba_types: dict[object, types.Type] = {
        bool: types.boolean,
        int: types.intp,
        float: types.float64,
        ClassCount: types.intp if is_softmax else types.none,
        InputVector: types.Array(real, 1, "C", readonly=True),
        InputTable: types.Array(real, 2, "C", readonly=True),
        InputMatrix: types.Array(real, 2, "A", readonly=True),
        OutputTable: types.Array(real, 2, "C"),
        SumTable: types.Array(types.float64, 2, "C"),
        RowStarts: types.Array(types.int64, 1, "C", readonly=True),
    }
    if index_dtype is not None:
        index_type = numba.from_dtype(index_dtype)
        numba_types[ColumnIndices] = types.Array(index_type, 1, "C", readonly=True)
    annotations = function.__annotations__
    return tuple(numba_types[annotations[name]] for name in annotations if name != "return")
