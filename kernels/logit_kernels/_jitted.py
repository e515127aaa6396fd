"""The five functions as Numba compiles them, on the Numba backend's serial passes.

Each `build_` function takes the Numba types of a call's arguments, and returns the function to
compile. Numba types both branches of an `if` on a closure variable, so a step whose type depends on
the arguments is chosen beforehand, as a small inlined function.

Compiled code only detects invalid input. The error message comes from the Python function, once the
exception has reached Python.
"""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import TypingError, types
from numba.extending import overload, register_jitable

from . import _functions
from .backends.contract import (
    LOSS,
    LOSS_AND_RESIDUAL,
    PROBABILITY,
    QUANTITIES,
    RESIDUAL,
    ROW_LOSS,
    Array,
    Intercept,
)
from .backends.numba.compiling import compile_pass
from .backends.numba.internals import Function, get_constant_value
from .backends.numba.vectors import get_pointer, keep_alive
from .backends.numba.workspace import INVALID_WEIGHT
from .tuning import SLAB_ROWS, SLAB_VALUES

REAL_TYPES = (types.Boolean, types.Integer, types.Float)
EMPTY_FLOAT64 = np.empty(0)
MAX_SLAB_COUNT = 256  # The slabs' sums are added without compensation, so there must be few.
MAX_SCALE_EXPONENT = 1000  # This keeps the scale of subnormal weights finite.

inline = register_jitable(forceinline=True, error_model="numpy")


class InputError(ValueError):
    """The error that the Python function raises for the same arguments.

    `call` holds the function's name and the keywords of the last `arguments`, separated by spaces.
    """

    def __init__(self, call: str, *arguments: object) -> None:
        super().__init__(call)
        if not arguments:  # Unpickling passes only the finished message.
            return
        name, *keywords = call.split()
        positional_count = len(arguments) - len(keywords)
        options = dict(zip(keywords, arguments[positional_count:], strict=True))
        try:
            getattr(_functions, name)(*arguments[:positional_count], **options)
        except (TypeError, ValueError) as error:
            self.args = error.args


def _is_absent(argument_type: types.Type) -> bool:
    return argument_type is None or isinstance(argument_type, (types.NoneType, types.Omitted))


def _check_backend(backend: types.Type) -> None:
    if get_constant_value(backend) not in ("auto", "numba"):
        raise TypingError("Inside @njit, backend must be 'auto' or 'numba'.")


def _check_real(name: str, argument_type: types.Type, may_be_scalar: bool = False) -> None:
    if isinstance(argument_type, types.Array) and isinstance(argument_type.dtype, REAL_TYPES):
        return
    if may_be_scalar and isinstance(argument_type, REAL_TYPES):
        return
    raise TypingError(
        f"Inside @njit, {name} must be a NumPy array of real numbers, not {argument_type}."
    )


def _check_model_types(
    X: types.Type, w: types.Type, intercept: types.Type, offset: types.Type
) -> None:
    _check_real("X", X)
    _check_real("w", w)
    if not _is_absent(intercept):
        _check_real("intercept", intercept, may_be_scalar=True)
    if not _is_absent(offset):
        _check_real("offset", offset, may_be_scalar=True)


def _check_dimensions(X: types.Type, w: types.Type, may_be_one_row: bool) -> None:
    is_matrix = X.ndim == 2 or (may_be_one_row and X.ndim == 1)
    if not is_matrix or w.ndim not in (1, 2):
        raise TypingError(f"X must be 2-D and w 1-D or 2-D, not {X.ndim}-D and {w.ndim}-D.")


def _choose_precision(*argument_types: types.Type) -> np.dtype:
    dtypes = [getattr(argument_type, "dtype", argument_type) for argument_type in argument_types]
    return np.dtype(np.float32 if all(dtype == types.float32 for dtype in dtypes) else np.float64)


def _as_contiguous(values: Array, like: Array) -> Array:
    """Return `values` as a C-contiguous array with the dtype of `like`."""
    raise NotImplementedError("Only compiled code can call _as_contiguous.")


@overload(_as_contiguous, strict=False, jit_options={"forceinline": True})
def _build_as_contiguous(values: types.Type, like: types.Type) -> Function:
    if values.dtype != like.dtype:
        return lambda values, like: np.ascontiguousarray(values.astype(like.dtype))
    return lambda values, like: np.ascontiguousarray(values)


def _as_pass_matrix(X: Array, like: Array) -> Array:
    """Return `X` with the dtype of `like`, and with adjacent values along either axis."""
    raise NotImplementedError("Only compiled code can call _as_pass_matrix.")


@overload(_as_pass_matrix, strict=False, jit_options={"forceinline": True})
def _build_as_pass_matrix(X: types.Type, like: types.Type) -> Function:
    if X.dtype != like.dtype:
        return lambda X, like: X.astype(like.dtype)
    if X.layout == "C":
        return lambda X, like: X
    itemsize = like.dtype.bitwidth // 8

    def copy_if_strided(X: Array, like: Array) -> Array:
        return X if itemsize in X.strides and sum(X.strides) % itemsize == 0 else X.copy()

    return copy_if_strided


def _flatten_row_values(values: Array | None, row_count: int) -> tuple[Array | None, bool]:
    """Return `values` as a vector, and whether it is absent or has one value for each row."""
    raise NotImplementedError("Only compiled code can call _flatten_row_values.")


@overload(_flatten_row_values, strict=False, jit_options={"forceinline": True})
def _build_flatten_row_values(values: types.Type, row_count: types.Type) -> Function:
    if _is_absent(values):
        return lambda values, row_count: (None, True)
    if values.ndim == 1:
        return lambda values, row_count: (values, len(values) == row_count)
    is_2d = values.ndim == 2

    def flatten_column(values: Array, row_count: int) -> tuple[Array, bool]:
        return values.ravel(), is_2d and len(values) == values.size == row_count

    return flatten_column


@inline
def _as_table(values: Array, row_count: int, column_count: int) -> Array:
    """Return a 2-D view that counts no references. The caller must keep `values` alive."""
    return numba.carray(get_pointer(values), (row_count, column_count))


@inline
def _is_offset_shape(shape: tuple[int, ...], row_count: int, output_count: int) -> bool:
    """Return whether `shape` is `(row_count, output_count)`, less any trailing ones."""
    padded = shape + (1, 1)  # noqa: RUF005
    return padded[0] == row_count and padded[1] == output_count and len(shape) <= 2


def _build_vector_converter(like: Array) -> Function:
    """Return a function that converts labels or weights to the precision of `like`.

    Rounding to float32 could make an invalid value valid. That conversion therefore checks the
    values in float64 first, and makes them all NaN if one is invalid, which the pass rejects.
    """
    if like.dtype == np.float64:
        return inline(
            lambda values, max_value, must_be_integer, scale: _as_contiguous(values, like)
        )
    are_all_in_range = compile_pass("are_all_in_range", np.dtype(np.float64))

    @inline
    def convert_to_float32(
        values: Array, max_value: float, must_be_integer: bool, scale: float
    ) -> Array:
        widened = _as_contiguous(values, EMPTY_FLOAT64)
        is_valid = are_all_in_range(widened, max_value, must_be_integer)
        return _as_contiguous(widened * (scale if is_valid else np.nan), like)

    return convert_to_float32


@cache
def _build_pass_runner(dtype: np.dtype, is_softmax: bool) -> Function:
    """Return a function that runs `dense_pass` on checked shapes, converting a slab at a time."""
    dense_pass = compile_pass("dense_pass", dtype, is_softmax)
    like = np.zeros(1, dtype)
    is_float32 = dtype == np.float32
    convert_vector = _build_vector_converter(like)
    as_class_count = inline((lambda count: count) if is_softmax else lambda count: None)

    @inline
    def run_pass(
        quantity: int,
        X: Array,
        y: Array | None,
        coef: Array,
        intercept: Array,
        weights: Array | None,
        offset: Array,
        out: Array,
        sums: Array,
    ) -> tuple[float, float]:
        row_count, column_count = X.shape
        output_count = len(coef)
        scale = 1.0
        if weights is not None and is_float32 and row_count:
            # A power of two brings the weights into float32's range without rounding.
            _, exponent = math.frexp(np.float64(weights.max()))
            scale = math.ldexp(1.0, min(MAX_SCALE_EXPONENT, -exponent))
        slab_rows = row_count
        if row_count > SLAB_ROWS or row_count * column_count > SLAB_VALUES:
            slab_rows = min(SLAB_ROWS, SLAB_VALUES // (column_count + 1) + 1)
            slab_rows = max(slab_rows, row_count // MAX_SLAB_COUNT)
        no_direction = _as_table(like, 0, 0)
        loss = weight = 0.0
        start = 0
        while start < row_count:
            slab = slice(start, start + slab_rows)
            start += slab_rows
            max_label = max(1, output_count - 1)
            slab_y = like[:0] if y is None else convert_vector(y[slab], max_label, is_softmax, 1.0)
            slab_weights = (
                like[:0] if weights is None else convert_vector(weights[slab], np.inf, False, scale)
            )
            slab_loss, slab_weight = dense_pass(
                quantity,
                as_class_count(output_count),
                _as_pass_matrix(X[slab], like),
                coef,
                intercept,
                no_direction,
                intercept,
                slab_y,
                slab_weights,
                offset[slab],
                out[slab],
                sums,
            )
            if slab_weight < 0:
                return 0.0, INVALID_WEIGHT
            loss += slab_loss
            weight += slab_weight
        if weights is not None and is_float32:
            sums /= scale
            for i in range(len(out)):
                out[i, 0] = out[i, 0] / scale
        return loss / scale, weight / scale

    return run_pass


def _build_evaluator(dtype: np.dtype, w: types.Type, intercept: types.Type) -> Function:
    """Return a function that checks the shapes, runs a pass, and returns its loss and weight.

    That weight is INVALID_WEIGHT for an invalid shape or value.
    """
    like = np.zeros(1, dtype)
    is_binary = w.ndim == 1
    run_binary = _build_pass_runner(dtype, False)
    run_softmax = run_binary if is_binary else _build_pass_runner(dtype, True)
    intercept_ndim = getattr(intercept, "ndim", 0)

    @inline
    def evaluate_model(
        quantity: int,
        X: Array,
        y: Any,
        w: Array,
        intercept: Intercept,
        weights: Any,
        offset: Any,
        out: Array,
        sums: Array,
    ) -> tuple[float, float]:
        row_count, column_count = X.shape
        output_count = 1 if is_binary else len(w)
        coef_values = _as_contiguous(w, like)
        coef = _as_table(coef_values, output_count, w.shape[-1])
        labels, is_y_valid = _flatten_row_values(y, row_count)
        row_weights, are_weights_valid = _flatten_row_values(weights, row_count)
        if intercept is None:
            intercepts = like if is_binary else np.zeros(output_count, dtype)
        else:
            intercepts = _as_contiguous(np.asarray(intercept).ravel(), like)
        if offset is None:
            offset_values = like
            is_offset_valid = True
        else:
            offset_values = _as_contiguous(np.asarray(offset).ravel(), like)
            is_offset_valid = len(offset_values) == row_count * output_count and _is_offset_shape(
                np.asarray(offset).shape, row_count, output_count
            )
            if np.asarray(offset).ndim == 0:
                offset_values = np.full(row_count * output_count, offset_values[0], like.dtype)
                is_offset_valid = True
        offsets = _as_table(offset_values, 0 if offset is None else row_count, output_count)
        is_intercept_valid = intercept_ndim <= 1 and len(intercepts) == output_count
        is_w_valid = coef.shape[1] == column_count and output_count > 0
        are_rows_valid = is_y_valid and are_weights_valid and is_offset_valid
        if not (are_rows_valid and is_w_valid and is_intercept_valid):
            return 0.0, INVALID_WEIGHT
        if is_binary or output_count == 1:
            loss, weight = run_binary(
                quantity, X, labels, coef, intercepts, row_weights, offsets, out, sums
            )
        else:
            loss, weight = run_softmax(
                quantity, X, labels, coef, intercepts, row_weights, offsets, out, sums
            )
        keep_alive(coef_values)
        keep_alive(offset_values)
        return loss, weight

    return evaluate_model


def build_sigmoid(z: types.Type, where: types.Type, backend: types.Type) -> Function:
    if where is not True and get_constant_value(where) is not True:
        raise TypingError("Inside @njit, sigmoid takes no where. Select the elements in a loop.")
    _check_backend(backend)
    _check_real("z", z, may_be_scalar=True)
    like = np.zeros(1, _choose_precision(z))
    scalar_type = like.dtype.type

    def compute_scalar_sigmoid(
        z: float, out: None = None, where: bool = True, backend: str = "auto"
    ) -> float:
        odds = math.exp(-abs(np.float64(z)))
        return scalar_type((odds if z < 0 else 1.0) / (1.0 + odds))

    if not isinstance(z, types.Array):
        return compute_scalar_sigmoid
    link_pass = compile_pass("link_pass", like.dtype, False)

    def compute_array_sigmoid(
        z: Array, out: Array | None = None, where: bool = True, backend: str = "auto"
    ) -> Array:
        result = np.empty(z.shape, scalar_type)
        values = _as_contiguous(z, like)
        scores = _as_table(values, z.size, 1)
        probabilities = _as_table(result, z.size, 1)
        no_change = _as_table(like, 0, 0)
        absent = like[:0]
        link_pass(PROBABILITY, None, scores, no_change, like, absent, absent, probabilities)
        keep_alive(values)
        if out is None:
            return result
        else:  # Numba prunes this branch, which it cannot type if `out` is None.
            if out.shape != z.shape:
                raise InputError("sigmoid out", z, out)
            out[...] = result
            return out

    return compute_array_sigmoid


def build_score(
    X: types.Type, w: types.Type, intercept: types.Type, offset: types.Type, backend: types.Type
) -> Function:
    _check_backend(backend)
    _check_model_types(X, w, intercept, offset)
    _check_dimensions(X, w, may_be_one_row=True)
    dtype = _choose_precision(X, w)
    evaluate_model = _build_evaluator(dtype, w, intercept)
    is_binary = w.ndim == 1
    as_rows = as_row_offsets = as_result = inline(lambda values: values)
    if X.ndim == 1:
        as_rows = inline(lambda X: np.atleast_2d(X))
        as_result = inline(lambda out: out[0])
        if getattr(offset, "ndim", 0):
            as_row_offsets = inline(lambda offset: np.asarray(offset).ravel().reshape(1, -1))

    def score(
        X: Array,
        w: Array,
        intercept: Any = None,
        offset: Any = None,
        out: Any = None,
        backend: str = "auto",
    ) -> Array:
        rows = as_rows(X)
        offsets = as_row_offsets(offset)
        result = np.empty((len(rows),) + w.shape[:-1], dtype)  # noqa: RUF005
        table = _as_table(result, len(rows), 1 if is_binary else len(w))
        sums = _as_table(EMPTY_FLOAT64, 0, 0)
        _, weight = evaluate_model(
            PROBABILITY, rows, None, w, intercept, None, offsets, table, sums
        )
        if weight < 0:
            raise InputError("score intercept offset", X, w, intercept, offset)
        if not is_binary and len(w) == 1:
            raise ValueError("Inside @njit, a 2-D w must give a 2-D result. Pass w[0].")
        if out is None:
            return as_result(result)
        else:  # Numba prunes this branch, which it cannot type if `out` is None.
            if out.shape != np.shape(as_result(result)):
                raise InputError("score intercept offset out", X, w, intercept, offset, out)
            out[...] = as_result(result)
            return out

    return score


def build_loss_function(
    name: str,
    X: types.Type,
    y: types.Type,
    w: types.Type,
    intercept: types.Type,
    sample_weight: types.Type,
    offset: types.Type,
    reduction: types.Type,
    backend: types.Type,
) -> Function:
    """Return the implementation of `log_loss`, `gradient` or `loss_and_gradient`."""
    _check_backend(backend)
    _check_model_types(X, w, intercept, offset)
    _check_real("y", y)
    if not _is_absent(sample_weight):
        _check_real("sample_weight", sample_weight)
    _check_dimensions(X, w, may_be_one_row=False)
    reduction_name = get_constant_value(reduction)
    if reduction_name is None:
        raise TypingError("Inside @njit, reduction must be a constant string.")

    dtype = _choose_precision(X, w)
    like = np.zeros(1, dtype)
    evaluate_model = _build_evaluator(dtype, w, intercept)
    call = f"{name} intercept sample_weight offset reduction"
    is_binary = w.ndim == 1
    intercept_count = 0 if _is_absent(intercept) else 1
    is_mean = reduction_name == "mean"
    has_row_losses = name == "log_loss" and reduction_name == "none"
    is_reduction_valid = has_row_losses or reduction_name in ("mean", "sum")
    quantity = ROW_LOSS if has_row_losses else QUANTITIES[name]
    has_gradient = quantity >= RESIDUAL
    select_result = inline(
        {
            ROW_LOSS: lambda loss, gradient, row_losses: row_losses,
            LOSS: lambda loss, gradient, row_losses: loss,
            RESIDUAL: lambda loss, gradient, row_losses: gradient,
            LOSS_AND_RESIDUAL: lambda loss, gradient, row_losses: (loss, gradient),
        }[quantity]
    )
    if has_row_losses:
        allocate_row_losses = inline(lambda row_count: np.empty(row_count, like.dtype))
    else:
        allocate_row_losses = inline(lambda row_count: like)
    if has_gradient:
        allocate_gradient = inline(lambda w, width: np.zeros(w.shape[:-1] + (width,)))  # noqa: RUF005
    else:
        allocate_gradient = inline(lambda w, width: EMPTY_FLOAT64)

    def compute_loss_function(
        X: Array,
        y: Array,
        w: Array,
        intercept: Intercept = None,
        sample_weight: Array | None = None,
        offset: Array | None = None,
        reduction: str = "mean",
        backend: str = "auto",
    ) -> Any:
        output_count = 1 if is_binary else len(w)
        width = X.shape[1] + intercept_count
        row_losses = allocate_row_losses(len(X))
        gradient = allocate_gradient(w, width)
        out = _as_table(row_losses, len(X) if has_row_losses else 0, 1)
        sums = _as_table(gradient, output_count if has_gradient else 0, width)
        loss, weight = evaluate_model(
            quantity, X, y, w, intercept, sample_weight, offset, out, sums
        )
        is_empty_sum = weight == 0 and len(X) == 0 and not is_mean
        if not (is_reduction_valid and (0 < weight < np.inf or is_empty_sum)):
            raise InputError(call, X, y, w, intercept, sample_weight, offset, reduction_name)
        if is_mean:
            loss /= weight
            factor = 1 / weight
            gradient_values = get_pointer(sums)
            for j in range(sums.size):
                gradient_values[j] *= factor
        return select_result(loss, gradient, row_losses)

    return compute_loss_function
