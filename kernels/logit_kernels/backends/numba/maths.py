"""Branch-free exp and log1p on vectors, and the constants of each precision.

polynomials.py defines the approximations, and tests/backends/test_accuracy.py bounds their error.
"""

import math

from ..polynomials import CONSTANTS
from .internals import inline_subroutine
from .vectors import (
    Vector,
    bitwise_and,
    bitwise_xor,
    define_constant,
    shift_into_exponent,
    shift_out_of_exponent,
    where,
)

LN2 = math.log(2)
SQRT2 = math.sqrt(2)
# Adding this keeps the powers of s² clear of subnormal numbers, which stall some CPUs.
SUBNORMAL_GUARD = 1e-18

get_exp_coefficients = define_constant(lambda info: CONSTANTS[info.dtype.name]["EXP"])
get_log_coefficients = define_constant(lambda info: CONSTANTS[info.dtype.name]["LOG"])
get_ln2_parts = define_constant(lambda info: CONSTANTS[info.dtype.name]["LN2"])
# The last bit of this number is worth 1, so adding it rounds a smaller number to an integer.
get_rounding_constant = define_constant(lambda info: 2.0**info.nmant)
get_exponent_bias = define_constant(lambda info: info.maxexp - 1.0)
get_max_finite = define_constant(lambda info: float(info.max))
get_itemsize = define_constant(lambda info: info.bits // 8)


@inline_subroutine
def evaluate_polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Apply Horner's rule to the odd and even powers separately, which halves the latency."""
    term_count = len(coefficients)
    square = x * x
    first = square * coefficients[0] + coefficients[2]
    if term_count == 3:
        return x * coefficients[1] + first
    # Numba also types this line for 3 coefficients, where a constant index of 3 would be an error.
    second = square * coefficients[1] + coefficients[3 % term_count]
    for i in range(2, term_count // 2):
        first = first * square + coefficients[2 * i]
        second = second * square + coefficients[2 * i + 1]
    if term_count % 2:
        return first * square + (second * x + coefficients[term_count - 1])
    return first * x + second


@inline_subroutine
def exp_nonpositive(x: Vector, scale_exponent: float) -> Vector:
    """Return exp(x) 2**scale_exponent for x <= 0. A subnormal result becomes 0."""
    # Write x = n ln 2 + r. Adding `rounder` leaves the biased exponent in the lowest bits.
    rounder = 1.5 * get_rounding_constant(x) + get_exponent_bias(x) + scale_exponent
    biased = x * (1 / LN2) + rounder
    n = biased - rounder
    ln2_high, ln2_low = get_ln2_parts(x)
    r = x - n * ln2_high - n * ln2_low
    exp_r = r * r * evaluate_polynomial(get_exp_coefficients(x), r) + r + 1.0
    result = exp_r * shift_into_exponent(biased)
    return where(x < (1 - get_exponent_bias(x) - scale_exponent) * LN2, 0.0, result)


@inline_subroutine
def log1p_nonnegative(x: Vector) -> Vector:
    """Return log(1 + x) for finite x >= 0."""
    # Write 1 + x = power + f, where power = 2**exponent is within a factor of √2 of 1 + x.
    # The bits of infinity are the mask of the exponent field.
    power = bitwise_and((x + 1.0) * SQRT2, math.inf)
    rounder = get_rounding_constant(x)
    exponent = bitwise_xor(shift_out_of_exponent(power), rounder) - (rounder + get_exponent_bias(x))
    f = x - (power - 1.0)
    # Then log(1 + f / power) = log((1 + s) / (1 - s)), with s = f / (2 power + f).
    twice_s = (f + f) / (power + power + f)
    s_squared = twice_s * 0.25 * twice_s + SUBNORMAL_GUARD
    series = s_squared * 0.5 * evaluate_polynomial(get_log_coefficients(x), s_squared)
    return exponent * LN2 + (twice_s + twice_s * series)
