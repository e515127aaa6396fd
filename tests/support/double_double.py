"""Arrays of double-double numbers, for references that are more precise than float64 everywhere.

A value is the unevaluated sum `high + low` of two float64 numbers. Every operation has a relative
error below 1e-19, except near underflow; for sums and matrix products, that is relative to the
largest term.
"""

from decimal import Decimal, localcontext

import numpy as np


def _add_exactly(a, b):
    """Return the rounded sum and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _split_mantissa(a):
    """Return the leading 26 bits and the remainder. Unlike Dekker's split, this cannot overflow."""
    leading = (np.asarray(a).view(np.int64) & -(2**27)).view(np.float64)
    return leading, a - leading


def _multiply_exactly(a, b):
    """Return the rounded product and its rounding error (Dekker's TwoProduct)."""
    product = a * b
    a_high, a_low = _split_mantissa(a)
    b_high, b_low = _split_mantissa(b)
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return product, error


def _normalize_sum(high, low):
    total = high + low
    return DoubleDouble(total, low - (total - high))


def _compute_max_abs(matrix, axis):
    options = {"axis": axis, "keepdims": True, "initial": 0}
    return np.maximum(matrix.max(**options), -matrix.min(**options))


def _round_to_bits(matrix, axis, bit_count):
    """Round to multiples of 2**-bit_count times the largest magnitude along `axis`."""
    shift = np.ldexp(1.5, np.frexp(_compute_max_abs(matrix, axis))[1] + 52 - bit_count)
    rounded = matrix + shift
    rounded -= shift
    return rounded


def _multiply_matrices(left, right):
    """Use Ozaki's splitting: the leading parts have so few bits that BLAS multiplies exactly."""
    if left.shape[0] < right.shape[1]:
        return _multiply_matrices(right.T, left.T).T
    # Scaling by powers of two moves the magnitude of each term into `left`, so that the split
    # follows the terms even if the columns have very different scales.
    max_abs = _compute_max_abs(right.high, 1)
    divisors = np.ldexp(0.5, np.frexp(max_abs)[1])
    factors = np.where(max_abs > 0, divisors, 0).T
    a = left.high * factors
    b = right.high / divisors
    bit_count = (52 - len(b).bit_length()) // 2
    a_leading, b_leading = _round_to_bits(a, 1, bit_count), _round_to_bits(b, 0, bit_count)
    a -= a_leading
    remainder = a_leading @ (b - b_leading + right.low / divisors) + a @ b
    if any(left.low.strides):  # Zero strides mark the zeros of a converted float64 array.
        remainder += left.low @ right.high
    return DoubleDouble(*_add_exactly(a_leading @ b_leading, remainder))


class DoubleDouble:
    """`np.asarray` rounds it to float64. NumPy's ufuncs refuse it, so none rounds it silently."""

    __array_ufunc__ = None

    def __init__(self, high, low):
        self.high = np.asarray(high)
        self.low = np.asarray(low)

    def __array__(self, dtype=None, copy=None):
        return np.array(self.high, dtype, copy=copy)

    def __len__(self):
        return len(self.high)

    @property
    def shape(self):
        return self.high.shape

    @property
    def T(self):
        return DoubleDouble(self.high.T, self.low.T)

    def reshape(self, shape):
        return DoubleDouble(self.high.reshape(shape), self.low.reshape(shape))

    def __getitem__(self, index):
        return DoubleDouble(self.high[index], self.low[index])

    def __setitem__(self, index, value):
        value = as_double_double(value)
        self.high[index] = value.high
        self.low[index] = value.low

    def __neg__(self):
        return DoubleDouble(-self.high, -self.low)

    def __add__(self, other):
        other = as_double_double(other)
        total, error = _add_exactly(self.high, other.high)
        return _normalize_sum(total, error + (self.low + other.low))

    def __sub__(self, other):
        return self + -as_double_double(other)

    def __rsub__(self, other):
        return -self + other

    def __mul__(self, other):
        other = as_double_double(other)
        product, error = _multiply_exactly(self.high, other.high)
        return _normalize_sum(product, error + (self.high * other.low + self.low * other.high))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other):
        other = as_double_double(other)
        quotient = self.high / other.high
        return _normalize_sum(quotient, (self - other * quotient).high / other.high)

    def __rtruediv__(self, other):
        return as_double_double(other) / self

    def __matmul__(self, other):
        other = as_double_double(other)
        left = self if self.high.ndim == 2 else self[None]
        right = other if other.high.ndim == 2 else other[:, None]
        return _multiply_matrices(left, right).reshape(self.shape[:-1] + other.shape[1:])

    def __rmatmul__(self, other):
        return as_double_double(other) @ self

    def sum(self, axis=None):
        """Sum a vector or a matrix."""
        terms = self
        if axis is None:
            terms = self.reshape(-1)
        elif axis == 0:
            terms = self.T
        return terms @ np.ones(terms.shape[-1])


def as_double_double(values):
    """Convert a SciPy sparse matrix, or anything that NumPy can convert to float64."""
    if isinstance(values, DoubleDouble):
        return values
    high = np.asarray(values.toarray() if hasattr(values, "toarray") else values, np.float64)
    return DoubleDouble(high, np.ndarray(high.shape, buffer=bytes(8), strides=(0,) * high.ndim))


def select(condition, if_true, if_false):
    """Return `np.where(condition, if_true, if_false)` in double-double precision."""
    a, b = as_double_double(if_true), as_double_double(if_false)
    return DoubleDouble(np.where(condition, a.high, b.high), np.where(condition, a.low, b.low))


def concatenate(arrays, axis=0):
    arrays = [as_double_double(array) for array in arrays]
    high = np.concatenate([array.high for array in arrays], axis)
    return DoubleDouble(high, np.concatenate([array.low for array in arrays], axis))


def _convert_decimals(values):
    high = [float(value) for value in values]
    low = [float(value - Decimal(rounded)) for value, rounded in zip(values, high, strict=True)]
    return DoubleDouble(high, low)


TABLE_SIZE = 2048
with localcontext(prec=40):
    STEP = _convert_decimals([Decimal(2).ln() / TABLE_SIZE])[0]
    _ratio = (Decimal(2).ln() / TABLE_SIZE).exp()
    POWERS_OF_TWO = _convert_decimals([_ratio**index for index in range(TABLE_SIZE)])


def _decompose_exponential(x):
    """Return `(power, excess)` such that exp(x) = power * (1 + excess), for x below 709."""
    x = select(x.high < -800, -800, x)  # The result underflows to 0 from there on.
    step_count = np.rint(x.high / STEP.high)
    reduced = x - STEP * step_count
    # As |reduced| < 2e-4, float64 is precise enough for the Taylor series after its first term.
    r = reduced.high
    tail = r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r / 120)))
    exponent, index = np.divmod(step_count.astype(np.int32), TABLE_SIZE)
    power = POWERS_OF_TWO[index]
    power = DoubleDouble(np.ldexp(power.high, exponent), np.ldexp(power.low, exponent))
    return power, reduced + tail


def exp(x):
    power, excess = _decompose_exponential(x)
    return power + power * excess


def log1p(x):
    """Refine NumPy's result with one Newton step."""
    estimate = np.log1p(x.high)
    power, excess = _decompose_exponential(as_double_double(estimate))
    residual = x - (power - 1) - power * excess
    return _normalize_sum(estimate, residual.high / (1 + x.high))
