# cython: cdivision=True
# Conversion to `real` from any real NumPy type, with any stride, alignment and byte order.
#
# `convert_values` selects a loop for the array's type. Byte-swapped values are first reversed into a
# buffer, a batch at a time. The loops read with memcpy, which allows an unaligned address.

from libc.stdint cimport int16_t, int32_t, int64_t, int8_t, uint16_t, uint32_t, uint64_t, uint8_t
from libc.string cimport memcpy

from logit_kernels.backends.cython.simd.vectors cimport (
    HAS_HALF_LOADS, LANES, load_halves, prevent_inlining, real, store,
)
from logit_kernels.backends.cython.task cimport Array

cdef extern from * nogil:
    uint64_t swap_bytes "__builtin_bswap64"(uint64_t word)

cdef enum:
    SWAP_BATCH_SIZE = 64  # So many byte-swapped values at a time go through a buffer on the stack.
    MAX_ITEMSIZE = 16

ctypedef long double extended

ctypedef fused source_type:
    int8_t
    int16_t
    int32_t
    int64_t
    uint8_t
    uint16_t
    uint32_t
    uint64_t
    float
    double
    extended


cdef inline void cast_values(
    const source_type *source, Py_ssize_t step, Py_ssize_t count, real *target
) noexcept nogil:
    cdef source_type value
    cdef Py_ssize_t i
    if step == sizeof(source_type):  # A constant step lets the compiler vectorise the loop.
        for i in range(count):
            memcpy(&value, <const char *>source + i * sizeof(source_type), sizeof(source_type))
            target[i] = <real>value
    else:
        for i in range(count):
            memcpy(&value, <const char *>source + i * step, sizeof(source_type))
            target[i] = <real>value


cdef inline float widen_half(const char *source) noexcept nogil:
    """Convert a float16 by moving its fields into those of a float32."""
    cdef uint16_t half
    cdef float value
    memcpy(&half, source, 2)
    cdef uint32_t exponent = half & 0x7c00
    # The exponent biases differ by 112. Infinity and NaN need the largest exponent, 31 + 224.
    cdef uint32_t value_bits = ((half & 0x7fff) << 13) + ((224 if exponent == 0x7c00 else 112) << 23)
    memcpy(&value, &value_bits, 4)
    if exponent == 0:  # The value is zero or subnormal.
        value = <float>(half & 0x3ff) / <float>(1 << 24)
    return -value if half & 0x8000 else value


cdef inline void widen_halves(const char *source, Py_ssize_t step, Py_ssize_t count, real *target) noexcept nogil:
    cdef Py_ssize_t i = 0
    while HAS_HALF_LOADS and step == 2 and i + LANES <= count:
        store(target + i, load_halves(source + 2 * i))
        i += LANES
    while i < count:
        target[i] = widen_half(source + i * step)
        i += 1


cdef inline void widen_bfloat16(const char *source, Py_ssize_t step, Py_ssize_t count, real *target) noexcept nogil:
    """Convert bfloat16 values, each of which is the upper half of a float32."""
    cdef uint16_t half
    cdef uint32_t value_bits
    cdef float value
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(&half, source + i * step, 2)
        value_bits = <uint32_t>half << 16
        memcpy(&value, &value_bits, 4)
        target[i] = value


cdef inline void reverse_bytes(
    const char *source, Py_ssize_t step, Py_ssize_t count, int itemsize, char *target
) noexcept nogil:
    cdef Py_ssize_t i
    cdef int byte
    cdef uint64_t word = 0
    for i in range(count):
        if itemsize == 8:
            memcpy(&word, source + i * step, 8)
            word = swap_bytes(word)
            memcpy(target + i * 8, &word, 8)
            continue
        for byte in range(itemsize):
            target[i * itemsize + byte] = source[i * step + itemsize - 1 - byte]


cdef inline void convert_values_body(
    const Array *array, const char *source, Py_ssize_t step, Py_ssize_t count, real *target
) noexcept nogil:
    cdef int itemsize = array.itemsize
    cdef Py_ssize_t i, batch_size, start = 0
    cdef Array native
    cdef char buffer[SWAP_BATCH_SIZE * MAX_ITEMSIZE]
    if array.is_swapped:
        native = array[0]
        native.is_swapped = False
        while start < count:
            batch_size = min(<Py_ssize_t>SWAP_BATCH_SIZE, count - start)
            if itemsize == 8:  # A constant itemsize lets the compiler unroll the loop.
                reverse_bytes(source + start * step, step, batch_size, 8, buffer)
            elif itemsize == 4:
                reverse_bytes(source + start * step, step, batch_size, 4, buffer)
            else:
                reverse_bytes(source + start * step, step, batch_size, itemsize, buffer)
            convert_values(&native, buffer, itemsize, batch_size, target + start)
            start += SWAP_BATCH_SIZE
    elif array.kind == c'f':
        if itemsize == 8:
            cast_values(<const double *>source, step, count, target)
        elif itemsize == 4:
            cast_values(<const float *>source, step, count, target)
        elif itemsize == 2:
            widen_halves(source, step, count, target)
        else:
            cast_values(<const extended *>source, step, count, target)
    elif array.kind == c'V':
        if step == 2:  # A constant step lets the compiler vectorise the loop.
            widen_bfloat16(source, 2, count, target)
        else:
            widen_bfloat16(source, step, count, target)
    elif array.kind == c'i':
        if itemsize == 8:
            cast_values(<const int64_t *>source, step, count, target)
        elif itemsize == 4:
            cast_values(<const int32_t *>source, step, count, target)
        elif itemsize == 2:
            cast_values(<const int16_t *>source, step, count, target)
        else:
            cast_values(<const int8_t *>source, step, count, target)
    elif array.kind == c'b':
        for i in range(count):
            target[i] = <real>min(<int32_t><uint8_t>source[i * step], 1)
    elif itemsize == 8:
        cast_values(<const uint64_t *>source, step, count, target)
    elif itemsize == 4:
        cast_values(<const uint32_t *>source, step, count, target)
    elif itemsize == 2:
        cast_values(<const uint16_t *>source, step, count, target)
    else:
        cast_values(<const uint8_t *>source, step, count, target)


cdef inline void convert_values(
    const Array *array, const char *source, Py_ssize_t step, Py_ssize_t count, real *target
) noexcept nogil:
    """Convert `count` values of the type of `array`, `step` bytes apart from `source` on."""
    function = convert_values_body
    prevent_inlining(function)
    function(array, source, step, count, target)


cdef inline void gather_values_body(
    const Array *array, const char *source, Py_ssize_t step, const int64_t *index, Py_ssize_t count,
    real *target, Py_ssize_t target_step,
) noexcept nogil:
    cdef Py_ssize_t i
    if is_native(array, sizeof(real)):
        for i in range(count):
            target[i * target_step] = (<const real *>(source + index[i] * step))[0]
    else:
        for i in range(count):
            convert_values(array, source + index[i] * step, 0, 1, target + i * target_step)


cdef inline void gather_values(
    const Array *array, const char *source, Py_ssize_t step, const int64_t *index, Py_ssize_t count,
    real *target, Py_ssize_t target_step,
) noexcept nogil:
    """Convert the value at `source + index[i] * step` to target[i * target_step], for i < `count`."""
    function = gather_values_body
    prevent_inlining(function)
    function(array, source, step, index, count, target, target_step)


cdef inline bint is_native(const Array *array, Py_ssize_t step) noexcept nogil:
    """Return whether values of `array` that are `step` bytes apart form an aligned array of `real`."""
    return (
        array.kind == c'f' and array.itemsize == sizeof(real) and step == sizeof(real)
        and not array.is_swapped
        and (<size_t>array.data | array.row_step | array.column_step) % sizeof(real) == 0
    )


cdef inline int64_t get_index(const Array *array, Py_ssize_t i) noexcept nogil:
    """Return array[i], for a contiguous array of int32 or int64."""
    if array.itemsize == 4:
        return (<const int32_t *>array.data)[i]
    return (<const int64_t *>array.data)[i]
