# The format of packed rows. data/packing.py writes it, and cython/layouts/packed.pxd multiplies by it.
#
# Each column that has a non-zero value gets a *slot*. The dense slots come first, grouped by their
# stored type. The sparse slots follow, in decreasing order of their entry counts.
#
# Dense slots are stored in *panels* of PANEL_ROWS rows, as values[panel, column, row].
#
# Sparse slots are stored as SELL-C-σ. The rows are divided into *windows*, and each row's entries into
# *segments*. A window's segments are sorted by length, and every SLICE_ROWS of them are interleaved
# into a *slice*. Segment t of a slice is padded to the longest with the slot `sparse_slot_count + t`.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t

cdef enum:  # These are the stored types, in order of preference. `packed.STORED_DTYPES` has their dtypes.
    TINY, UINT8, INT8, UINT16, INT16, FLOAT32, INT32, FLOAT64

# A `tiny` stores an integer 0 <= x < 32 as bits 48 to 55 of the float64 x / TINY_SCALE. The other bits
# are zero, so one shuffle widens it, where an integer takes three instructions. Only panels use it.
ctypedef char tiny

cdef extern from *:
    const double TINY_SCALE "0x1p1022"

ctypedef fused stored_value:
    tiny
    uint8_t
    int8_t
    uint16_t
    int16_t
    float
    int32_t
    double

ctypedef fused slot_index:
    uint16_t
    uint32_t

cdef enum:
    PANEL_ROWS = 32
    SLICE_ROWS = 8
    SEGMENT_ENTRIES = 64  # A longer row has several segments, which bounds a window's padding.
    WINDOW_ROWS = 256  # This is the maximum, so that a row's index in its window fits in a byte.

cdef struct Panels:  # This is the group of all dense slots of one type.
    const char *values
    int value_type, itemsize
    Py_ssize_t column_count

cdef struct Slices:  # This is the group of the sparse entries that store 1, or of all the others.
    const char *slots  # Each entry has a `slot_index`, which counts from the first sparse slot.
    const char *values  # It is NULL if all values are 1.
    int value_type, itemsize
    const int64_t *window_starts  # This has each window's first slice, and then the end.
    const int64_t *slice_starts  # This has each slice's first entry, and then the end.
    const uint8_t *segment_rows  # This has each segment's row index in its window.

cdef struct Packing:
    Panels panels[8]
    Slices slices[2]
    int panel_group_count, slice_group_count
    bint has_wide_slots  # If so, `slot_index` is uint32_t.
    Py_ssize_t window_rows
    Py_ssize_t entry_count  # This counts the slices' entries, including their padding.
    Py_ssize_t dense_slot_count, sparse_slot_count
    Py_ssize_t compensated_slot_count  # So many leading sparse slots need compensated sums.
    const int64_t *columns  # This has each slot's column.
    const double *divisors  # A slot stores its values times its divisor. It is NULL if all are 1.
    bint has_stored_zeros  # If the original matrix did, a NaN coefficient makes every score NaN.
