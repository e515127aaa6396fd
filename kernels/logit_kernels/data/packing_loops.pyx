# cython: boundscheck=False, wraparound=False, cdivision=True
"""The loops of packing.py, on slabs of float64. backends/packing.pxd defines what they write.

Only +0.0 counts as zero, so that -0.0 is stored and keeps its sign.

A column's *excluded types* are a bit mask, in which bit t is set if the stored type t cannot hold
every value exactly. An integer type holds a value times its column's divisor.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from logit_kernels.backends.packing cimport (
    FLOAT32, FLOAT64, INT8, INT16, INT32, PANEL_ROWS, SEGMENT_ENTRIES, SLICE_ROWS, TINY, TINY_SCALE,
    UINT8, UINT16, stored_value, tiny,
)

from collections import namedtuple

import numpy as np

from logit_kernels.backends.packed import STORED_DTYPES

cnp.import_array()

# float64 is never excluded, so its bit marks a column that stores a value other than 0 and 1.
NOT_BINARY_BIT = 1 << FLOAT64

# This is one slab's part of a `SliceArrays`, with counts where that has their cumulative sums.
SlabSlices = namedtuple("SlabSlices", "slots values window_slice_counts slice_entry_counts segment_rows")

# Adding this rounds a value to an integer, and leaves its two's complement in the lowest bits.
cdef double ROUNDER = 1.5 * 2.0**52

cdef enum:
    SCAN_ROWS = 64  # So many values of a column are copied together, so that their scan vectorises.

cdef enum:  # These are the fields of a segment.
    SEGMENT_ROW, SEGMENT_START, SEGMENT_LENGTH, SEGMENT_FIELD_COUNT

ctypedef fused column_index:
    int32_t
    int64_t


cdef inline uint64_t get_bits(double value) noexcept nogil:
    cdef uint64_t value_bits
    memcpy(&value_bits, &value, 8)
    return value_bits


cdef inline double round_to_integer(double value) noexcept nogil:
    return (value + ROUNDER) - ROUNDER


cdef inline uint8_t scan_values(
    const double *values, Py_ssize_t count, double divisor, int64_t *total_nonzero_count
) noexcept nogil:
    """Return the excluded types of `values`, and add their non-zeros to `total_nonzero_count`.

    The loop ORs bit patterns together and has no branch, so that it vectorises.
    """
    cdef uint64_t integer_errors = 0, float32_errors = 0, unsigned_bits = 0, signed_bits = 0
    cdef uint64_t nonzero_count = 0, value_bits, integer
    cdef double shifted
    cdef Py_ssize_t i
    for i in range(count):
        value_bits = get_bits(values[i])
        shifted = values[i] * divisor + ROUNDER
        integer = get_bits(shifted) - get_bits(ROUNDER)
        integer_errors |= value_bits ^ get_bits(
            shifted - ROUNDER if divisor == 1 else (shifted - ROUNDER) / divisor
        )
        float32_errors |= value_bits ^ get_bits(<float>values[i])
        unsigned_bits |= integer
        signed_bits |= integer ^ (integer << 1)  # Its highest set bit is the sign bit that is needed.
        nonzero_count += (value_bits | -value_bits) >> 63
    total_nonzero_count[0] += nonzero_count
    if integer_errors:
        unsigned_bits = signed_bits = <uint64_t>-1
    return (
        (unsigned_bits >> 5 != 0) << TINY
        | (unsigned_bits >> 8 != 0) << UINT8
        | (signed_bits >> 8 != 0) << INT8
        | (unsigned_bits >> 16 != 0) << UINT16
        | (signed_bits >> 16 != 0) << INT16
        | (float32_errors != 0) << FLOAT32
        | (signed_bits >> 32 != 0) << INT32
        | (unsigned_bits >> 1 != 0) << FLOAT64  # This is NOT_BINARY_BIT.
    )


def scan_dense_slab(
    const double[:, :] slab, const double[::1] divisors, int64_t[::1] nonzero_counts,
    uint8_t[::1] excluded_types,
):
    """Update each column's `nonzero_counts` and `excluded_types` with the values of `slab`."""
    cdef double values[SCAN_ROWS]
    cdef Py_ssize_t start = 0, row_count, i, j
    with nogil:
        while start < slab.shape[0]:
            row_count = min(<Py_ssize_t>SCAN_ROWS, slab.shape[0] - start)
            for j in range(slab.shape[1]):
                for i in range(row_count):
                    values[i] = slab[start + i, j]
                if divisors[j] == 1:  # A constant divisor compiles the division out.
                    excluded_types[j] |= scan_values(values, row_count, 1, &nonzero_counts[j])
                else:
                    excluded_types[j] |= scan_values(values, row_count, divisors[j], &nonzero_counts[j])
            start += row_count


def scan_sparse_slab(
    const double[::1] values, const column_index[::1] columns, const double[::1] divisors,
    int64_t[::1] nonzero_counts, uint8_t[::1] excluded_types,
):
    """Update `nonzero_counts` and `excluded_types` with sparse entries. `divisors` is None if all are 1."""
    cdef Py_ssize_t entry, j
    cdef bint is_scaled = divisors is not None
    with nogil:
        for entry in range(values.shape[0]):
            j = columns[entry]
            if is_scaled and divisors[j] != 1:
                excluded_types[j] |= scan_values(&values[entry], 1, divisors[j], &nonzero_counts[j])
            elif values[entry] == 1:
                nonzero_counts[j] += 1
            else:
                excluded_types[j] |= scan_values(&values[entry], 1, 1, &nonzero_counts[j])


def count_duplicate_entries(
    const column_index[::1] columns, const int64_t[::1] starts, int64_t[::1] last_entries,
    int64_t entry_offset,
):
    """Return the number of entries that repeat a column within their row.

    `entry_offset` counts the entries of earlier slabs. `last_entries` starts as zeros, and this
    function sets it to one more than the index of each column's latest entry.
    """
    cdef Py_ssize_t i, entry, duplicate_count = 0
    with nogil:
        for i in range(starts.shape[0] - 1):
            for entry in range(starts[i], starts[i + 1]):
                duplicate_count += last_entries[columns[entry]] > entry_offset + starts[i]
                last_entries[columns[entry]] = entry_offset + entry + 1
    return duplicate_count


cdef inline void write_column(
    const char *source, Py_ssize_t step, Py_ssize_t row_count, double divisor, stored_value *target
) noexcept nogil:
    """Write one column of a panel from float64 values `step` bytes apart, and pad it with zeros."""
    cdef Py_ssize_t i
    cdef double value
    for i in range(row_count):
        value = (<const double *>(source + i * step))[0]
        if stored_value is tiny:
            target[i] = <stored_value>(get_bits(round_to_integer(value * divisor) * (1 / TINY_SCALE)) >> 48)
        elif stored_value is float or stored_value is double:
            target[i] = <stored_value>value
        else:
            target[i] = <stored_value>get_bits(value * divisor + ROUNDER)
    for i in range(row_count, PANEL_ROWS):
        target[i] = 0


def write_panels(
    const double[:, :] slab, const int64_t[::1] columns, const double[::1] divisors, cnp.ndarray out
):
    """Store slab[:, columns] in the contiguous panels `out`, whose dtype selects the stored type."""
    cdef Py_ssize_t panel, j, row_count, step = slab.strides[0]
    cdef Py_ssize_t column_bytes = out.itemsize * PANEL_ROWS
    cdef int value_type = STORED_DTYPES.index(out.dtype)
    cdef const char *source
    cdef char *target = <char *>cnp.PyArray_DATA(out)
    with nogil:
        for panel in range(out.shape[0]):
            row_count = min(<Py_ssize_t>PANEL_ROWS, slab.shape[0] - panel * PANEL_ROWS)
            for j in range(out.shape[1]):
                source = <const char *>&slab[panel * PANEL_ROWS, columns[j]]
                if value_type == TINY:
                    write_column(source, step, row_count, divisors[j], <tiny *>target)
                elif value_type == UINT8 or value_type == INT8:  # Both have the same low bits.
                    write_column(source, step, row_count, divisors[j], <uint8_t *>target)
                elif value_type == UINT16 or value_type == INT16:
                    write_column(source, step, row_count, divisors[j], <uint16_t *>target)
                elif value_type == INT32:
                    write_column(source, step, row_count, divisors[j], <int32_t *>target)
                elif value_type == FLOAT32:
                    write_column(source, step, row_count, 1, <float *>target)
                else:
                    write_column(source, step, row_count, 1, <double *>target)
                target += column_bytes


def extract_nonzeros(const double[:, :] slab, const int64_t[::1] columns):
    """Return the non-zeros in `columns` of `slab` as the CSR arrays (values, columns, starts).

    The first two arrays may be longer than `starts[-1]`.
    """
    cdef Py_ssize_t i, j, entry_count = 0, capacity = slab.shape[0] * columns.shape[0] + 1
    csr_arrays = np.empty(capacity), np.empty(capacity, np.int64), np.zeros(slab.shape[0] + 1, np.int64)
    cdef double[::1] values = csr_arrays[0]
    cdef int64_t[::1] entry_columns = csr_arrays[1]
    cdef int64_t[::1] starts = csr_arrays[2]
    with nogil:
        for i in range(slab.shape[0]):
            for j in range(columns.shape[0]):
                values[entry_count] = slab[i, columns[j]]
                entry_columns[entry_count] = columns[j]
                # The next entry overwrites a zero, which avoids an unpredictable branch.
                entry_count += get_bits(slab[i, columns[j]]) != 0
            starts[i + 1] = entry_count
    return csr_arrays


cdef class EntryGroup:
    """A slab's entries for one group of slices, in CSR form."""

    cdef uint32_t[::1] slots
    cdef double[::1] values  # It is None if all values are 1.
    cdef int64_t[::1] starts

    def __init__(self, row_count, capacity, has_values):
        self.slots = np.empty(capacity + 1, np.uint32)
        self.values = np.empty(capacity + 1) if has_values else None
        self.starts = np.zeros(row_count + 1, np.int64)

    cdef Py_ssize_t sort_segments(self, Py_ssize_t start, Py_ssize_t stop, int64_t[:, ::1] segments) noexcept nogil:
        """Write the segments of the rows start:stop, longest first, by a counting sort.

        Return their number, after padding it to whole slices with empty segments.
        """
        # For each length, this holds first the number of segments, and then the next one's index.
        cdef Py_ssize_t offsets[SEGMENT_ENTRIES + 1]
        cdef Py_ssize_t i, entry, length, length_count, segment_count = 0
        memset(offsets, 0, sizeof(offsets))
        for i in range(start, stop):
            offsets[SEGMENT_ENTRIES] += (self.starts[i + 1] - self.starts[i]) // SEGMENT_ENTRIES
            offsets[(self.starts[i + 1] - self.starts[i]) % SEGMENT_ENTRIES] += 1
        for length in range(SEGMENT_ENTRIES, 0, -1):
            length_count = offsets[length]
            offsets[length] = segment_count
            segment_count += length_count
        for i in range(start, stop):
            entry = self.starts[i]
            while entry < self.starts[i + 1]:
                length = min(<Py_ssize_t>SEGMENT_ENTRIES, self.starts[i + 1] - entry)
                segments[offsets[length], <int>SEGMENT_ROW] = i - start
                segments[offsets[length], <int>SEGMENT_START] = entry
                segments[offsets[length], <int>SEGMENT_LENGTH] = length
                offsets[length] += 1
                entry += length
        while segment_count % SLICE_ROWS:
            memset(&segments[segment_count, 0], 0, SEGMENT_FIELD_COUNT * sizeof(int64_t))
            segment_count += 1
        return segment_count

    def build_slices(self, Py_ssize_t window_rows, uint32_t first_padding_slot):
        """Return the entries as `SlabSlices`, with uint32 slots and float64 values."""
        cdef Py_ssize_t row_count = self.starts.shape[0] - 1
        cdef Py_ssize_t window_count = (row_count + window_rows - 1) // window_rows
        cdef Py_ssize_t full_segment_count = self.starts[row_count] // SEGMENT_ENTRIES  # This is a bound.
        cdef Py_ssize_t max_segment_count = row_count + full_segment_count + SLICE_ROWS * window_count
        cdef Py_ssize_t capacity = self.starts[row_count] + window_count * SLICE_ROWS * SEGMENT_ENTRIES
        cdef bint has_values = self.values is not None
        cdef int64_t[:, ::1] segments = np.empty(
            (window_rows + full_segment_count + SLICE_ROWS, SEGMENT_FIELD_COUNT), np.int64
        )
        arrays = SlabSlices(
            slots=np.empty(capacity, np.uint32),
            values=np.zeros(capacity) if has_values else None,
            window_slice_counts=np.empty(window_count, np.int64),
            slice_entry_counts=np.empty(max_segment_count // SLICE_ROWS + 1, np.int64),
            segment_rows=np.empty(max_segment_count, np.uint8),
        )
        cdef uint32_t[::1] slots = arrays.slots
        cdef double[::1] values = arrays.values
        cdef int64_t[::1] window_slice_counts = arrays.window_slice_counts
        cdef int64_t[::1] slice_entry_counts = arrays.slice_entry_counts
        cdef uint8_t[::1] segment_rows = arrays.segment_rows
        cdef Py_ssize_t window, stop, window_slice, t, position, source, target, first_entry, length
        cdef Py_ssize_t padded_length, entry_count = 0, slice_count = 0
        cdef int64_t *segment
        with nogil:
            for window in range(window_count):
                stop = min(row_count, (window + 1) * window_rows)
                window_slice_counts[window] = self.sort_segments(window * window_rows, stop, segments) // SLICE_ROWS
                for window_slice in range(window_slice_counts[window]):
                    padded_length = segments[window_slice * SLICE_ROWS, <int>SEGMENT_LENGTH]
                    slice_entry_counts[slice_count] = padded_length * SLICE_ROWS
                    for t in range(SLICE_ROWS):
                        segment = &segments[window_slice * SLICE_ROWS + t, 0]
                        segment_rows[slice_count * SLICE_ROWS + t] = segment[<int>SEGMENT_ROW]
                        first_entry = segment[<int>SEGMENT_START]
                        length = segment[<int>SEGMENT_LENGTH]
                        # Each segment is rotated by a different amount. Otherwise adjacent entries
                        # would often share a slot, and rmatvec would wait on its own stores.
                        source = t * length // SLICE_ROWS
                        for position in range(length):
                            target = entry_count + position * SLICE_ROWS + t
                            slots[target] = self.slots[first_entry + source]
                            if has_values:
                                values[target] = self.values[first_entry + source]
                            source = source + 1 if source + 1 < length else 0
                        for position in range(length, padded_length):
                            slots[entry_count + position * SLICE_ROWS + t] = first_padding_slot + t
                    entry_count += padded_length * SLICE_ROWS
                    slice_count += 1
        return SlabSlices(
            arrays.slots[:entry_count],
            arrays.values[:entry_count] if has_values else None,
            arrays.window_slice_counts,
            arrays.slice_entry_counts[:slice_count],
            arrays.segment_rows[: slice_count * SLICE_ROWS],
        )


def split_entries(
    const double[::1] values, const column_index[::1] columns, const int64_t[::1] starts,
    const int64_t[::1] column_slots, const double[::1] divisors, double[:, ::1] dense,
):
    """Write the CSR entries of the dense slots into dense[row, slot], and return the rest.

    The result has two `EntryGroup`s: the entries that store 1, and all others.
    """
    cdef Py_ssize_t row_count = starts.shape[0] - 1, i, entry, slot, one_count = 0, other_count = 0
    cdef EntryGroup ones = EntryGroup(row_count, starts[row_count], has_values=False)
    cdef EntryGroup others = EntryGroup(row_count, starts[row_count], has_values=True)
    cdef double value
    with nogil:
        for i in range(row_count):
            for entry in range(starts[i], starts[i + 1]):
                value = values[entry]
                slot = column_slots[columns[entry]]
                if get_bits(value) == 0:
                    continue
                if slot < dense.shape[1]:
                    dense[i, slot] = value
                    continue
                if divisors[slot] != 1:
                    value = round_to_integer(value * divisors[slot])
                # Both groups receive the entry and one advances, which avoids an unpredictable branch.
                ones.slots[one_count] = others.slots[other_count] = slot - dense.shape[1]
                others.values[other_count] = value
                one_count += value == 1
                other_count += value != 1
            ones.starts[i + 1] = one_count
            others.starts[i + 1] = other_count
    return ones, others
