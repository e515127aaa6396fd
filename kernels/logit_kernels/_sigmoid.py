"""The general path of `sigmoid`, for every kind of container."""

from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from ._ufuncs import SIGMOID_UFUNCS
from .backends import AUTO, NAMES, routes
from .backends.contract import Array, Backend
from .data import arrays, checks, frames


def apply_sigmoid(z: Any, out: Any, where: Any, backend: str) -> Any:
    kernels = routes.get_backend(backend)
    if out is None and where is True and isinstance(z, float):
        return kernels.compute_scalar_sigmoid(z)
    if type(out) is tuple and len(out) == 1:  # A ufunc takes its outputs in this form too.
        out = out[0]
    if type(z) is not ndarray and arrays.is_lazy(z):
        if out is not None or where is not True:
            raise TypeError("out and where cannot be used with a Dask z, whose result is lazy.")
        if not (frames.is_dask_frame(z) or hasattr(z, "dims")):
            from .data.dask_blocks import map_sigmoid

            return map_sigmoid(partial(apply_sigmoid, out=None, where=True, backend=backend), z)
    if out is None and _is_ufunc_container(z):
        return _dispatch_ufunc(z, where, SIGMOID_UFUNCS[backend if backend in NAMES else AUTO])

    values = arrays.as_real_array(z, "z")
    if out is not None:
        checks.check_output(out, values.shape)
    if where is True:
        result = _compute_array(kernels, values, out)
    else:
        mask = checks.as_mask(where, values.shape)
        result = _compute_array(kernels, values, None)
        if out is None:
            np.copyto(result, np.nan, where=~mask)
        else:
            np.copyto(out, result, where=mask)
            result = out
    return result if values.ndim or out is not None or isinstance(z, ndarray) else result[()]


def _is_ufunc_container(z: object) -> bool:
    """Return whether a ufunc would give a result of the type of `z`, and not a plain array."""
    if isinstance(z, ndarray):
        return type(z) is not ndarray and not isinstance(z, np.memmap)
    return getattr(type(z), "__array_ufunc__", None) is not None


def _dispatch_ufunc(z: Any, where: Any, ufunc: np.ufunc) -> Any:
    """Return the result of `ufunc` that the container `z` computes, with NaN outside `where`."""
    is_polars = hasattr(type(z), "cast")
    try:
        result = ufunc(z)
    except TypeError:
        # The ufunc has no loop for objects or long doubles, so they are validated and converted.
        arrays.as_real_array(z, "z")
        result = ufunc(z.cast(float) if is_polars else z.astype(np.float64))
    if is_polars and str(getattr(z, "dtype", "")) == "Float32":
        result = result.cast(z.dtype)  # Polars takes the ufunc's first loop, which is float64's.
    if where is True:
        return result
    mask = checks.as_mask(where, result.shape)
    return np.add(result, np.where(mask, np.float32(0), np.float32(np.nan)))


def _compute_array(kernels: Backend, values: Array, out: Array | None) -> Array:
    """Return the sigmoid of `values`, in `out` unless that is None."""
    # The kernels take 1-D arrays. Flattening in the memory order avoids a copy.
    order: Any = "F" if values.flags.fnc else "C"
    flat_values = values.reshape(-1, order=order)
    if out is not None:
        dtype = np.float32 if values.dtype.char == "f" else np.float64
        is_direct_target = out.dtype == dtype and out.flags[order] and out.flags.aligned
        # The kernel can overwrite z itself, but any other overlap would corrupt unread values.
        if is_direct_target and (out is values or not np.may_share_memory(out, flat_values)):
            kernels.sigmoid(flat_values, np.asarray(out).reshape(-1, order=order))
            return out
    result = kernels.sigmoid(flat_values).reshape(values.shape, order=order)
    if out is None:
        return result
    out[...] = result
    return out
