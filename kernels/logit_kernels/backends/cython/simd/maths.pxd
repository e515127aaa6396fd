# cython: cdivision=True
# Branch-free exp and log1p on vectors, by range reduction and the polynomials of polynomials.py.
#
# exp:    x = n ln 2 + r with |r| <= ln(2) / 2, so exp(x) = 2**n exp(r). A polynomial gives exp(r),
#         and 2**n is built in the exponent bits.
# log1p:  1 + x = 2**n (1 + u) with 1 + u in [√½, √2]. With s = u / (2 + u), log(1 + u) is
#         2 atanh(s), which is 2 s times a polynomial in s². The rounded 1 + x serves only to choose n.
#
# tests/backends/test_accuracy.py enforces the ULP limits of the results that use these functions.

from libc.math cimport INFINITY, M_LN2, M_LOG2E, M_SQRT2

from logit_kernels.backends.cython.simd.vectors cimport (
    EXP_COEFFICIENTS, EXP_TERMS, INTEGER_THRESHOLD, LN2_PARTS, LOG_COEFFICIENTS, LOG_TERMS,
    clear_bits, flip_bits, keep_bits, keep_in_order, load, prevent_inlining, real, select_if_less,
    shift_bits_left, shift_bits_right, splat, store, vec,
)

cdef extern from *:
    enum:
        MANTISSA_BITS "(IS_FLOAT32 ? 23 : 52)"
        EXPONENT_BIAS "(IS_FLOAT32 ? 127 : 1023)"


cdef inline vec evaluate_polynomial(const real *coefficients, int term_count, vec x) noexcept nogil:
    """Apply Horner's rule, with the highest power's coefficient first.

    The odd and the even powers form separate dependency chains, which halves the latency.
    """
    cdef vec square = x * x, first = splat(coefficients[0]), second = splat(coefficients[1])
    cdef int i
    for i in range(1, term_count // 2):
        first = first * square + splat(coefficients[2 * i])
        second = second * square + splat(coefficients[2 * i + 1])
    if term_count % 2:
        return first * square + (second * x + splat(coefficients[term_count - 1]))
    return first * x + second


cdef inline void compute_interleaved_exps(
    int vector_count, const real *values, real *out, Py_ssize_t stride, int scale_exponent
) noexcept nogil:
    """Do `compute_negative_exps` for up to four vectors, with their instructions interleaved."""
    # Adding `rounder` to x / ln 2 leaves the biased exponent of the result in the lowest bits.
    cdef vec rounder = splat(1.5 * INTEGER_THRESHOLD + EXPONENT_BIAS + scale_exponent), x
    cdef vec power[4]
    cdef vec r[4]
    cdef vec series[4]
    cdef int i, t
    for t in range(vector_count):
        x = -clear_bits(load(values + t * stride), splat(-0.0))
        power[t] = x * splat(M_LOG2E) + rounder
        r[t] = (
            x
            - (power[t] - rounder) * splat(LN2_PARTS[0])
            - (power[t] - rounder) * splat(LN2_PARTS[1])
        )
        power[t] = shift_bits_left(power[t], MANTISSA_BITS)
        series[t] = splat(EXP_COEFFICIENTS[0])
    for i in range(1, EXP_TERMS):
        for t in range(vector_count):
            series[t] = series[t] * r[t] + splat(EXP_COEFFICIENTS[i])
            keep_in_order(series[t])
    for t in range(vector_count):
        x = clear_bits(load(values + t * stride), splat(-0.0))
        series[t] = ((series[t] * r[t] + splat(1)) * r[t] + splat(1)) * power[t]
        series[t] = select_if_less(  # Beyond this limit, the result underflows.
            splat((<double>EXPONENT_BIAS + scale_exponent - 1) * M_LN2), x, splat(0), series[t]
        )
    for t in range(vector_count):
        store(out + t * stride, series[t])


cdef inline void compute_negative_exps_body(
    const real *values, real *out, Py_ssize_t vector_count, Py_ssize_t stride, int scale_exponent
) noexcept nogil:
    # One vector's dependency chain is too long for out-of-order execution to overlap with the next.
    cdef Py_ssize_t i = 0
    while i + 4 <= vector_count:
        compute_interleaved_exps(4, values + i * stride, out + i * stride, stride, scale_exponent)
        i += 4
    while i < vector_count:
        compute_interleaved_exps(1, values + i * stride, out + i * stride, stride, scale_exponent)
        i += 1


cdef inline void compute_negative_exps(
    const real *values, real *out, Py_ssize_t vector_count, Py_ssize_t stride, int scale_exponent
) noexcept nogil:
    """Store exp(-|x|) * 2**scale_exponent for `vector_count` vectors, `stride` values apart.

    A subnormal result becomes 0, and NaN stays NaN. `out` may equal `values`.
    """
    function = compute_negative_exps_body
    prevent_inlining(function)
    function(values, out, vector_count, stride, scale_exponent)


cdef inline vec compute_reduced_log1p(vec f, vec scale) noexcept nogil:
    """Return log(1 + f / scale), which must lie within ±ln(2) / 2."""
    cdef vec twice_s = (f + f) / (scale + scale + f)
    # Adding 1e-18 keeps the powers of s from being subnormal, which stalls some CPUs.
    cdef vec s_squared = splat(0.25) * twice_s * twice_s + splat(1e-18)
    return twice_s + twice_s * (
        splat(0.5) * s_squared * evaluate_polynomial(LOG_COEFFICIENTS, LOG_TERMS, s_squared)
    )


cdef inline vec compute_log1p_below_one(vec x) noexcept nogil:
    """Return log(1 + x) for 0 <= x <= 1, where the exponent n is 0 or 1."""
    cdef vec threshold = splat(M_SQRT2 - 1)
    cdef vec exponent = select_if_less(threshold, x, splat(1), splat(0))
    return exponent * splat(M_LN2) + compute_reduced_log1p(x - exponent, splat(1) + exponent)


cdef inline vec compute_log1p(vec x) noexcept nogil:
    """Return log(1 + x) for finite x >= 0."""
    # The bits of infinity mask the exponent, which rounds down to a power of two.
    cdef vec power = keep_bits((x + splat(1)) * splat(M_SQRT2), splat(INFINITY))
    cdef vec exponent = extract_exponent(power)
    return exponent * splat(M_LN2) + compute_reduced_log1p(x - (power - splat(1)), power)


cdef inline vec extract_exponent(vec power) noexcept nogil:
    """Return n for `power` = 2**n, by moving its exponent into INTEGER_THRESHOLD's mantissa."""
    cdef vec biased = flip_bits(shift_bits_right(power, MANTISSA_BITS), splat(INTEGER_THRESHOLD))
    return biased - splat(INTEGER_THRESHOLD + EXPONENT_BIAS)
