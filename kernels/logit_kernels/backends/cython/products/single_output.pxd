# cython: cdivision=True
# The products of dense.pxd for one output, which is all that a binary model needs.
#
# With one output each value is loaded for a single multiplication, so the loops around the loads
# decide the speed. These functions keep them short: they take only whole batches of lines, and
# prefetch through one cursor, which needs the lines to prefetch to be adjacent in memory.

from logit_kernels.backends.cython.products.block cimport Block
from logit_kernels.backends.cython.simd.vectors cimport (
    IS_FLOAT32, LANES, PARTIAL_SUM_TERMS, VECTOR_BYTES, keep_address_in_register, keep_in_register,
    load, load_first, prefetch, prevent_inlining, real, splat, store, sum_each_vector, vec,
)
from logit_kernels.backends.cython.tuning cimport CACHE_LINE

cdef extern from *:
    enum:
        BATCH_LINES "(4 * LANES)"  # `batched_matvec` fills four vectors of results at a time.

cdef enum:
    MAX_TILE_VECTORS = 6  # Two accumulators for each of so many vectors fit in 16 registers.
    LONG_LINE_VECTORS = 16  # Longer lines are each a stream to the hardware prefetcher.
    MAX_STREAMS = 8  # A tile of `paired_rmatvec` reads at most so many such lines.


cdef inline const char *prefetch_span(const char *address, Py_ssize_t span, int vector_count) noexcept nogil:
    """Prefetch `span` bytes, which are at most `vector_count` vectors, and return their end."""
    cdef int t, count = (vector_count * VECTOR_BYTES + <int>CACHE_LINE - 1) // <int>CACHE_LINE
    for t in range(count):
        prefetch(address + t * (span // count))
    return address + span


cdef inline void multiply_four_lines(
    const real *tail, Py_ssize_t line_step, Py_ssize_t tail_start, Py_ssize_t tail_length,
    const real *factor_tail, vec tail_factors, bint is_prefetching, const char *cursor,
    Py_ssize_t cursor_step, vec *out, Py_ssize_t out_step,
) noexcept nogil:
    """Set out[t * out_step] to a vector whose lanes sum to the dot product of line t and the factors.

    `tail` and `factor_tail` point to the last vectors, so that one index counts up to 0 for all.
    """
    cdef const real *tails[4]
    cdef vec sums[4]
    cdef vec partial_sums[4]
    cdef vec factor
    cdef Py_ssize_t j = -tail_start, stop
    cdef int t
    for t in range(4):
        tails[t] = tails[t - 1] + line_step if t else tail
        keep_address_in_register(tails[t])
        sums[t] = load_first(tails[t], tail_length) * tail_factors
    if is_prefetching:
        cursor = prefetch_span(cursor, cursor_step, 4)
    while j != 0:
        stop = min(0, j + PARTIAL_SUM_TERMS * LANES) if IS_FLOAT32 else 0
        for t in range(4):
            partial_sums[t] = splat(-0.0) if IS_FLOAT32 else sums[t]  # Adding to -0.0 needs no instruction.
        while j != stop:
            factor = load(factor_tail + j)
            keep_in_register(factor)
            for t in range(4):
                partial_sums[t] = partial_sums[t] + load(tails[t] + j) * factor
            if is_prefetching:
                cursor = prefetch_span(cursor, cursor_step, 4)
            j += LANES
        for t in range(4):
            sums[t] = sums[t] + partial_sums[t] if IS_FLOAT32 else partial_sums[t]
    for t in range(4):
        out[t * out_step] = sums[t]


cdef inline void multiply_batches(
    const Block *block, Py_ssize_t tail_start, bint is_prefetching, const real *factors, real *out
) noexcept nogil:
    cdef bint is_quartered = block.is_quartered and not is_prefetching
    cdef Py_ssize_t quarter = block.line_count // BATCH_LINES * LANES
    cdef Py_ssize_t tail_length = block.line_length - tail_start
    cdef Py_ssize_t line_step = block.stride * (quarter if is_quartered else 1)
    cdef Py_ssize_t group_step = block.stride * (1 if is_quartered else 4)
    cdef Py_ssize_t cursor_step = 4 * LANES * block.prefetch_value_step
    cdef Py_ssize_t group_bytes = 4 * block.prefetch_line_step
    cdef Py_ssize_t out_step = quarter if is_quartered else LANES
    cdef const real *tail = <const real *>block.values + tail_start
    cdef const char *cursor = block.prefetch_address
    cdef vec tail_factors = load_first(factors + tail_start, tail_length)
    cdef vec sums[4 * 16]  # Each run of LANES vectors belongs to adjacent lines.
    cdef vec *group_sums
    cdef Py_ssize_t _batch
    cdef int _group, t
    for _batch in range(quarter // LANES):
        group_sums = sums
        for _group in range(LANES):
            multiply_four_lines(
                tail, line_step, tail_start, tail_length, factors + tail_start, tail_factors,
                is_prefetching, cursor, cursor_step, group_sums, LANES if is_quartered else 1,
            )
            tail += group_step
            if is_prefetching:
                cursor += group_bytes
            group_sums += 1 if is_quartered else 4
        for t in range(4):
            store(out + t * out_step, load(out + t * out_step) + sum_each_vector(sums + t * LANES))
        out += LANES if is_quartered else BATCH_LINES


cdef inline void dispatch_batches(const Block *block, bint is_prefetching, const real *factors, real *out) noexcept nogil:
    """Give each short length its own copy of the loops, in which the innermost is unrolled."""
    cdef Py_ssize_t tail_start = (block.line_length - 1) // LANES * LANES
    if tail_start == 0:
        multiply_batches(block, 0, is_prefetching, factors, out)
    elif tail_start == LANES:
        multiply_batches(block, LANES, is_prefetching, factors, out)
    elif tail_start == 2 * LANES:
        multiply_batches(block, 2 * LANES, is_prefetching, factors, out)
    elif tail_start == 3 * LANES:
        multiply_batches(block, 3 * LANES, is_prefetching, factors, out)
    elif tail_start == 4 * LANES:
        multiply_batches(block, 4 * LANES, is_prefetching, factors, out)
    else:
        multiply_batches(block, tail_start, is_prefetching, factors, out)


cdef inline void batched_matvec_body(const Block *block, const real *factors, real *out) noexcept nogil:
    if block.prefetch_address != NULL:
        dispatch_batches(block, True, factors, out)
    else:
        dispatch_batches(block, False, factors, out)


cdef inline Py_ssize_t batched_matvec(const Block *block, const real *factors, real *out) noexcept nogil:
    """Add (line i) · factors to out[i] for the whole batches of lines, and return their line count.

    Four lines are read together. If `block.is_quartered`, they come from its four quarters, so that
    the hardware prefetcher follows four long streams. The results are the same either way.
    """
    function = batched_matvec_body
    prevent_inlining(function)
    function(block, factors, out)
    return block.line_count // BATCH_LINES * BATCH_LINES


cdef inline const char *add_paired_tile(
    const real *line, Py_ssize_t stride, Py_ssize_t line_count, int vector_count, Py_ssize_t last_length,
    const real *factors, real *out, const char *cursor, Py_ssize_t value_bytes,
) noexcept nogil:
    """Add `vector_count` vectors of each line, times its factor, to `out`, and advance `cursor`.

    The last vector has `last_length` values. Even and odd lines have separate accumulators, which
    halves the latency. A `cursor` of NULL prefetches nothing.
    """
    cdef vec sums[2 * MAX_TILE_VECTORS]
    cdef vec x, factor
    cdef const real *end = factors + line_count
    cdef Py_ssize_t cursor_step = 2 * ((vector_count - 1) * LANES + last_length) * value_bytes
    cdef int parity, t
    for t in range(2 * vector_count):
        sums[t] = splat(0)
    while factors != end:
        for parity in range(2):
            factor = splat(factors[parity])
            for t in range(vector_count):
                x = load_first(line + t * LANES, last_length) if t == vector_count - 1 else load(line + t * LANES)
                sums[2 * t + parity] = sums[2 * t + parity] + x * factor
            line += stride
        factors += 2
        if cursor != NULL:
            cursor = prefetch_span(cursor, cursor_step, 2 * vector_count)
    for t in range(vector_count):
        store(out + t * LANES, load(out + t * LANES) + (sums[2 * t] + sums[2 * t + 1]))
    return cursor


cdef inline Py_ssize_t paired_rmatvec(const Block *block, const real *factors, real *out) noexcept nogil:
    """Add Σᵢ factors[i] * (line i) to `out` for the whole pairs of lines, and return their line count."""
    cdef Py_ssize_t line_count = block.line_count // 2 * 2, stride = block.stride, length = block.line_length
    cdef Py_ssize_t last_length = (length - 1) % LANES + 1, value_bytes = block.prefetch_value_step
    cdef Py_ssize_t tile_lines = 2 * PARTIAL_SUM_TERMS
    cdef Py_ssize_t start = 0, count, j, vector_count
    cdef const real *line
    cdef const char *cursor = block.prefetch_address
    # In float32, shorter tiles would add too many terms to each partial sum of a gradient.
    if length > <Py_ssize_t>LONG_LINE_VECTORS * LANES and (block.has_column_lines or not IS_FLOAT32):
        tile_lines = MAX_STREAMS
    while start < line_count:
        count = min(tile_lines, line_count - start)
        line = <const real *>block.values + start * stride
        j = 0
        while length - j > <Py_ssize_t>MAX_TILE_VECTORS * LANES:
            cursor = add_paired_tile(line + j, stride, count, 4, LANES, factors + start, out + j, cursor, value_bytes)
            j += 4 * LANES
        # Each count of vectors gets its own copy of the tile, with its accumulators in registers.
        vector_count = (length - j + LANES - 1) // LANES
        line += j
        if vector_count == 1:
            cursor = add_paired_tile(line, stride, count, 1, last_length, factors + start, out + j, cursor, value_bytes)
        elif vector_count == 2:
            cursor = add_paired_tile(line, stride, count, 2, last_length, factors + start, out + j, cursor, value_bytes)
        elif vector_count == 3:
            cursor = add_paired_tile(line, stride, count, 3, last_length, factors + start, out + j, cursor, value_bytes)
        elif vector_count == 4:
            cursor = add_paired_tile(line, stride, count, 4, last_length, factors + start, out + j, cursor, value_bytes)
        elif vector_count == 5:
            cursor = add_paired_tile(line, stride, count, 5, last_length, factors + start, out + j, cursor, value_bytes)
        else:
            cursor = add_paired_tile(line, stride, count, 6, last_length, factors + start, out + j, cursor, value_bytes)
        start += count
    return line_count
