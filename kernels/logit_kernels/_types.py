"""The types in the signatures of the public functions."""

from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

type BackendName = Literal["auto", "python", "numpy", "numba", "cython"]
type SumReduction = Literal["mean", "sum"]
type FloatArray = NDArray[np.floating]
type Float64Array = NDArray[np.float64]


class DaskCollection(Protocol):
    """A Dask array or frame. A per-row result for it is a Dask array."""

    def __dask_graph__(self) -> Any: ...


class UfuncContainer(Protocol):
    """An object that applies a ufunc itself, such as a Series or an xarray."""

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any: ...
