# cython: cdivision=True
# The two products of packed panels, whose format backends/packing.pxd defines.
#
# A vector holds adjacent rows of one column, and is widened from the stored type in registers.
# `matvec` keeps a strip of a panel's scores in registers while it adds each column times its
# coefficient. `rmatvec` takes the dot products of GROUP_LINES columns at a time with the rows' factors.
#
# A widened `tiny` value is too small by the factor TINY_SCALE. The products multiply the factors by
# it beforehand, which costs nothing for each value and keeps the terms from being subnormal.

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int16_t, int32_t, int8_t, uint16_t, uint64_t, uint8_t
from libc.string cimport memcpy

from logit_kernels.backends.cython.products.dense cimport GROUP_LINES
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, add_lane_pairs, get_lane, keep_bits, keep_in_register, load, prefetch,
    prevent_inlining, real, splat, store, sum_each_vector, sum_lanes, vec,
)
from logit_kernels.backends.cython.tuning cimport BLOCK_ROWS, CACHE_LINE
from logit_kernels.backends.packing cimport (
    FLOAT32, INT16, INT32, INT8, PANEL_ROWS, TINY, TINY_SCALE, UINT16, UINT8, stored_value, tiny,
)

cdef extern from * nogil:
    vec load_widened(const void *values)  # Read LANES values of any `stored_value` type.
    # Do that for vector `index` from `values` on. So many adjacent vectors may `share` one load.
    vec load_shared(const void *values, int index, int share)
    enum:
        PANEL_VECTORS "(32 / LANES)"  # A panel's column has this many vectors.
        STRIP_VECTORS "(LANES == 2 ? 8 : 32 / LANES)"  # This many accumulators fit in registers.

cdef enum:  # These are the operations of `multiply_panels`.
    MATVEC, RMATVEC, WIDEN

cdef struct PanelBlock:
    const char *values
    Py_ssize_t panel_count, column_count
    Py_ssize_t stride  # This is the number of values from the start of one panel to the next.
    const char *prefetch_address
    Py_ssize_t prefetch_step  # The address advances by this many bytes for each column of a panel.
    real result_scale  # The results are multiplied by it.


cdef inline const char *prefetch_column(const char *address, Py_ssize_t step, int itemsize) noexcept nogil:
    """Prefetch `step` bytes from `address`, and return the address that follows them."""
    cdef int t, cache_line_count = max(1, PANEL_ROWS * itemsize // <int>CACHE_LINE)
    for t in range(cache_line_count):
        prefetch(address + t * (step // cache_line_count))
    return address + step


cdef inline void panel_matvec(
    const stored_value *values, PanelBlock *block, const real *coef, real *out
) noexcept nogil:
    cdef vec sums[8]
    cdef vec factor
    cdef const stored_value *column
    cdef const char *prefetch_address = block.prefetch_address
    cdef Py_ssize_t panel, j, prefetch_step = block.prefetch_step
    cdef int strip, t
    for panel in range(block.panel_count):
        for strip in range(PANEL_VECTORS // STRIP_VECTORS):
            column = values + panel * block.stride + strip * STRIP_VECTORS * LANES
            for t in range(STRIP_VECTORS):
                sums[t] = splat(0)
            for j in range(block.column_count):
                factor = splat(coef[j])
                for t in range(STRIP_VECTORS):
                    sums[t] = sums[t] + load_shared(column, t, 4) * factor
                column += PANEL_ROWS
                if strip == 0:
                    prefetch_address = prefetch_column(prefetch_address, prefetch_step, sizeof(stored_value))
            for t in range(STRIP_VECTORS):
                store(out + t * LANES, load(out + t * LANES) + sums[t] * splat(block.result_scale))
            out += STRIP_VECTORS * LANES
    block.prefetch_address = prefetch_address


cdef inline vec compute_column_dots(
    const stored_value *values, PanelBlock *block, int column_count, const real *factors
) noexcept nogil:
    """Multiply `column_count` columns, which is 1 or GROUP_LINES, by the rows' `factors`.

    In the result, each column has LANES / column_count adjacent lanes that sum to its dot product.
    """
    cdef vec sums[8]
    cdef vec row_factors[2]
    cdef vec first_pair
    cdef const char *prefetch_address = block.prefetch_address
    cdef Py_ssize_t panel, prefetch_step = block.prefetch_step
    cdef int c, i, t
    for t in range(8):
        sums[t] = splat(0)
    for panel in range(block.panel_count):
        for i in range(PANEL_VECTORS // 2):
            for t in range(2):
                row_factors[t] = load(factors + (2 * i + t) * LANES)
                keep_in_register(row_factors[t])
            for c in range(column_count):
                for t in range(2):
                    sums[2 * c + t] = (
                        sums[2 * c + t] + load_shared(values + c * PANEL_ROWS, 2 * i + t, 2) * row_factors[t]
                    )
        factors += PANEL_ROWS
        for c in range(column_count):
            prefetch_address = prefetch_column(prefetch_address, prefetch_step, sizeof(stored_value))
        values += block.stride
    block.prefetch_address = prefetch_address
    if column_count == 1:
        return sums[0] + sums[1]
    if LANES == 4 and column_count == 4:
        for c in range(4):
            sums[c] = sums[2 * c] + sums[2 * c + 1]
        return sum_each_vector(sums)
    first_pair = add_lane_pairs(sums[0] + sums[1], sums[2] + sums[3])
    if GROUP_LINES == 2:
        return first_pair
    return add_lane_pairs(first_pair, add_lane_pairs(sums[4] + sums[5], sums[6] + sums[7]))


cdef inline void panel_rmatvec(
    const stored_value *values, PanelBlock *block, const real *factors, real *out
) noexcept nogil:
    cdef Py_ssize_t j = 0
    cdef int t
    cdef vec sums
    while j + GROUP_LINES <= block.column_count:
        sums = compute_column_dots(values + j * PANEL_ROWS, block, GROUP_LINES, factors)
        if LANES > GROUP_LINES:  # Reduce each column's lanes to one.
            sums = add_lane_pairs(sums, sums)
        if LANES > 2 * GROUP_LINES:
            sums = add_lane_pairs(sums, sums)
        if LANES == GROUP_LINES:
            store(out + j, load(out + j) + sums * splat(block.result_scale))
        else:
            for t in range(GROUP_LINES):
                out[j + t] += get_lane(sums, t) * block.result_scale
        j += GROUP_LINES
    while j < block.column_count:
        out[j] += sum_lanes(compute_column_dots(values + j * PANEL_ROWS, block, 1, factors)) * block.result_scale
        j += 1


cdef inline void widen_panels(const stored_value *values, PanelBlock *block, real *out) noexcept nogil:
    """Convert the block to a column-major matrix of `real` in `out`."""
    cdef Py_ssize_t panel, j
    cdef int t
    for j in range(block.column_count):
        for panel in range(block.panel_count):
            for t in range(PANEL_VECTORS):
                store(
                    out + t * LANES,
                    load_widened(values + panel * block.stride + j * PANEL_ROWS + t * LANES)
                    * splat(block.result_scale),
                )
            out += PANEL_ROWS
            block.prefetch_address = prefetch_column(
                block.prefetch_address, block.prefetch_step, sizeof(stored_value)
            )


cdef inline void dispatch_operation(
    int operation, const stored_value *values, PanelBlock *source, const real *factors, real *out
) noexcept nogil:
    cdef PanelBlock block = source[0]  # Stores cannot alias a local copy, so it stays in registers.
    if operation == MATVEC:
        panel_matvec(values, &block, factors, out)
    elif operation == RMATVEC:
        panel_rmatvec(values, &block, factors, out)
    else:
        widen_panels(values, &block, out)
    source.prefetch_address = block.prefetch_address


cdef inline real scale_tiny_factors(const real *factors, Py_ssize_t count, real *scaled) noexcept nogil:
    """Set `scaled` to factors * TINY_SCALE / result_scale, and return `result_scale`.

    It is a power of two, which exceeds 1 only as far as is needed to keep a factor from overflowing.
    """
    cdef uint64_t factor_bits, combined_bits = 0
    cdef double max_abs = 2
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(&factor_bits, factors + i, sizeof(real))
        combined_bits |= factor_bits
    if combined_bits >> 62 & 1:  # The highest exponent bit is set in any magnitude of at least 2.
        for i in range(count):
            if max_abs < fabs(factors[i]) < INFINITY:
                max_abs = fabs(factors[i])
    cdef double result_scale = get_lane(keep_bits(splat(max_abs), splat(INFINITY)), 0) / 2
    cdef double factor_scale = TINY_SCALE / result_scale
    for i in range(count):
        scaled[i] = factors[i] * factor_scale
    return result_scale


cdef inline void multiply_panels_body(
    int operation, int value_type, PanelBlock *block, const real *factors, real *out
) noexcept nogil:
    cdef real scaled[BLOCK_ROWS]
    cdef PanelBlock part
    cdef Py_ssize_t start = 0
    block.result_scale = TINY_SCALE if value_type == TINY else 1
    if value_type == TINY and not IS_FLOAT32:  # Packed float32 data has no tiny values.
        part = block[0]
        while start < block.column_count:  # Only MATVEC can have more factors than `scaled` holds.
            if operation == MATVEC:
                part.column_count = min(<Py_ssize_t>BLOCK_ROWS, block.column_count - start)
                part.result_scale = scale_tiny_factors(factors + start, part.column_count, scaled)
            elif operation == RMATVEC:
                part.result_scale = scale_tiny_factors(factors, part.panel_count * PANEL_ROWS, scaled)
            dispatch_operation(operation, <const tiny *>block.values + start * PANEL_ROWS, &part, scaled, out)
            start += part.column_count
        block.prefetch_address = part.prefetch_address
    elif value_type == UINT8:
        dispatch_operation(operation, <const uint8_t *>block.values, block, factors, out)
    elif value_type == INT8:
        dispatch_operation(operation, <const int8_t *>block.values, block, factors, out)
    elif value_type == UINT16:
        dispatch_operation(operation, <const uint16_t *>block.values, block, factors, out)
    elif value_type == INT16:
        dispatch_operation(operation, <const int16_t *>block.values, block, factors, out)
    elif value_type == FLOAT32 or IS_FLOAT32:  # Packed float32 data has no later type.
        dispatch_operation(operation, <const float *>block.values, block, factors, out)
    elif value_type == INT32:
        dispatch_operation(operation, <const int32_t *>block.values, block, factors, out)
    else:
        dispatch_operation(operation, <const double *>block.values, block, factors, out)


cdef inline void multiply_panels(
    int operation, int value_type, PanelBlock *block, const real *factors, real *out
) noexcept nogil:
    """Add block @ factors (MATVEC) or blockᵀ @ factors (RMATVEC) to `out`, or WIDEN the block into it."""
    function = multiply_panels_body
    prevent_inlining(function)
    function(operation, value_type, block, factors, out)
