# The operand of the dense products.
#
# A *line* is a sequence of adjacent values: a row of a row-major block, or a column of a column-major
# one. While a product reads value j of line i, it prefetches the address
#
#     prefetch_address + i * prefetch_line_step + j * prefetch_value_step

cdef struct Block:
    const void *values
    Py_ssize_t line_count, line_length
    Py_ssize_t stride  # This is the number of values from the start of one line to the next.
    const char *prefetch_address  # It is NULL for no prefetching.
    Py_ssize_t prefetch_line_step, prefetch_value_step  # These are in bytes.
    bint is_quartered  # See `batched_matvec` in single_output.pxd.
    bint has_column_lines  # If so, a sum over the lines is a score, which needs no bound on its depth.
