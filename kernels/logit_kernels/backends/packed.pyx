# cython: boundscheck=False, wraparound=False, cdivision=True
"""`PackedRows`, which owns the arrays of a `Packing` and unpacks its rows. See packing.pxd."""

cimport numpy as cnp
from libc.math cimport signbit
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memchr, memcpy

from logit_kernels.backends.packing cimport (
    FLOAT32, INT8, INT16, INT32, PANEL_ROWS, SLICE_ROWS, TINY, TINY_SCALE, UINT8, UINT16,
    WINDOW_ROWS, Packing, Panels, Slices, stored_value, tiny,
)

from collections import namedtuple

import numpy as np

from logit_kernels.backends.contract import SparseRows

cnp.import_array()

# These give Python code the constants of packing.pxd. The dtype S1 stands for `tiny`.
STORED_DTYPES = tuple(map(np.dtype, ("S1", "u1", "i1", "u2", "i2", "f4", "i4", "f8")))
ROWS_PER_PANEL = PANEL_ROWS
ROWS_PER_SLICE = SLICE_ROWS
MAX_ROWS_PER_WINDOW = WINDOW_ROWS

# These are the arrays of one `Slices` struct.
SliceArrays = namedtuple("SliceArrays", "slots values window_starts slice_starts segment_rows")


cdef inline void widen_typed_values(
    const stored_value *values, Py_ssize_t stride, Py_ssize_t count, double *out
) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint64_t value_bits
    for i in range(count):
        if stored_value is tiny:
            value_bits = <uint64_t><uint8_t>values[i * stride] << 48
            memcpy(out + i, &value_bits, 8)
            out[i] *= TINY_SCALE
        else:
            out[i] = values[i * stride]


cdef void widen_values(
    int value_type, const char *values, Py_ssize_t stride, Py_ssize_t count, double *out
) noexcept nogil:
    """Convert `count` stored values, `stride` values apart, to float64."""
    if value_type == TINY:
        widen_typed_values(<const tiny *>values, stride, count, out)
    elif value_type == UINT8:
        widen_typed_values(<const uint8_t *>values, stride, count, out)
    elif value_type == INT8:
        widen_typed_values(<const int8_t *>values, stride, count, out)
    elif value_type == UINT16:
        widen_typed_values(<const uint16_t *>values, stride, count, out)
    elif value_type == INT16:
        widen_typed_values(<const int16_t *>values, stride, count, out)
    elif value_type == FLOAT32:
        widen_typed_values(<const float *>values, stride, count, out)
    elif value_type == INT32:
        widen_typed_values(<const int32_t *>values, stride, count, out)
    else:
        widen_typed_values(<const double *>values, stride, count, out)


cdef Py_ssize_t read_segment(
    const Packing *packing, const Slices *group, int64_t segment, double *values, int64_t *slots
) noexcept nogil:
    """Write the segment's stored values and their slots, and return their number."""
    cdef int64_t first_entry = group.slice_starts[segment // SLICE_ROWS] + segment % SLICE_ROWS
    cdef int64_t slot, entry = first_entry
    cdef Py_ssize_t count = 0
    while entry < group.slice_starts[segment // SLICE_ROWS + 1]:
        if packing.has_wide_slots:
            slot = (<const uint32_t *>group.slots)[entry]
        else:
            slot = (<const uint16_t *>group.slots)[entry]
        if slot >= packing.sparse_slot_count:  # The rest of the segment is padding.
            break
        slots[count] = packing.dense_slot_count + slot
        values[count] = 1
        count += 1
        entry += SLICE_ROWS
    if group.values != NULL:
        widen_values(group.value_type, group.values + first_entry * group.itemsize, SLICE_ROWS, count, values)
    return count


cdef Py_ssize_t read_row(const Packing *packing, Py_ssize_t row, double *values, int64_t *slots) noexcept nogil:
    """Write the row's values and their slots, and return their number.

    The dense slots come first. They are the same for all rows, so the caller writes them in `slots`.
    """
    cdef Py_ssize_t group_index, i, offset, count = 0, window = row // packing.window_rows
    cdef const Panels *panels
    cdef const Slices *group
    cdef const uint8_t *match
    cdef const uint8_t *end
    for group_index in range(packing.panel_group_count):
        panels = &packing.panels[group_index]
        offset = row // PANEL_ROWS * panels.column_count * PANEL_ROWS + row % PANEL_ROWS
        widen_values(
            panels.value_type, panels.values + offset * panels.itemsize, PANEL_ROWS,
            panels.column_count, values + count,
        )
        count += panels.column_count
    for group_index in range(packing.slice_group_count):
        group = &packing.slices[group_index]
        match = group.segment_rows + group.window_starts[window] * SLICE_ROWS
        end = group.segment_rows + group.window_starts[window + 1] * SLICE_ROWS
        while True:  # Search the window's segments for those of this row.
            match = <const uint8_t *>memchr(match, row - window * packing.window_rows, end - match)
            if match == NULL:
                break
            count += read_segment(packing, group, match - group.segment_rows, values + count, slots + count)
            match += 1
    if packing.divisors != NULL:
        for i in range(count):
            values[i] /= packing.divisors[slots[i]]
    return count


cdef class PackedRows:
    """A packed matrix. Its methods do not check that row indices are in range.

    `dtype` is the precision of the original matrix. `panels` and `slices` have the arrays of each
    group. `columns`, `nonzero_counts` and `divisors` have one value for each slot.
    """

    def __init__(
        self, shape, dtype, panels, slices, window_rows, columns, nonzero_counts, divisors,
        compensated_slot_count, has_stored_zeros,
    ):
        cdef Packing *packing = &self.packing
        cdef Slices *group
        self.shape = shape
        self.dtype = dtype
        self.columns = columns
        self.nonzero_counts = nonzero_counts
        self.arrays = []

        packing.panel_group_count = len(panels)
        for group_index, values in enumerate(panels):
            packing.panels[group_index] = Panels(
                <const char *>self.retain_array(values), STORED_DTYPES.index(values.dtype), values.itemsize,
                values.shape[1],
            )
            packing.dense_slot_count += values.shape[1]

        packing.slice_group_count = len(slices)
        for group_index, arrays in enumerate(slices):
            group = &packing.slices[group_index]
            group.slots = <const char *>self.retain_array(arrays.slots)
            group.segment_rows = <const uint8_t *>self.retain_array(arrays.segment_rows)
            group.window_starts = <const int64_t *>self.retain_array(arrays.window_starts)
            group.slice_starts = <const int64_t *>self.retain_array(arrays.slice_starts)
            if arrays.values is not None:
                group.values = <const char *>self.retain_array(arrays.values)
                group.value_type = STORED_DTYPES.index(arrays.values.dtype)
                group.itemsize = arrays.values.itemsize
            packing.has_wide_slots = arrays.slots.itemsize == 4
            packing.entry_count += len(arrays.slots)

        packing.window_rows = window_rows
        packing.compensated_slot_count = compensated_slot_count
        packing.has_stored_zeros = has_stored_zeros
        packing.sparse_slot_count = len(columns) - packing.dense_slot_count
        packing.columns = <const int64_t *>self.retain_array(columns)
        if (divisors != 1).any():
            packing.divisors = <const double *>self.retain_array(divisors)

    cdef const void *retain_array(self, array) except? NULL:
        """Keep a reference to `array`, and return the address of its data."""
        self.arrays.append(array)
        return cnp.PyArray_DATA(array)

    @property
    def nbytes(self):
        return sum([array.nbytes for array in self.arrays]) + self.nonzero_counts.nbytes

    @property
    def dense_slot_count(self):
        return self.packing.dense_slot_count

    @property
    def sparse_entry_count(self):
        return self.packing.entry_count

    @property
    def has_stored_zeros(self):
        return self.packing.has_stored_zeros

    def _allocate_row_buffers(self):
        """Return the `values` and `slots` for `read_row`. Neither is empty, so each has an address."""
        size = self.packing.dense_slot_count + self.packing.sparse_slot_count + 1
        slots = np.empty(size, np.int64)
        slots[: self.packing.dense_slot_count] = np.arange(self.packing.dense_slot_count)
        return np.empty(size), slots

    def unpack_dense_rows(self, const Py_ssize_t[:] index):
        """Return the rows in `index` as a float64 array."""
        cdef double[::1] values
        cdef int64_t[::1] slots
        cdef Py_ssize_t i, entry
        values, slots = self._allocate_row_buffers()
        rows = np.zeros((len(index), self.shape[1]))
        cdef double[:, ::1] out = rows
        with nogil:
            for i in range(index.shape[0]):
                for entry in range(read_row(&self.packing, index[i], &values[0], &slots[0])):
                    out[i, self.packing.columns[slots[entry]]] = values[entry]
        return rows

    def unpack_sparse_rows(self, const Py_ssize_t[:] index):
        """Return the rows in `index` as float64 `SparseRows`, whose columns are not sorted."""
        cdef double[::1] values
        cdef int64_t[::1] slots
        cdef Py_ssize_t i, entry, row_length, entry_count = 0
        values, slots = self._allocate_row_buffers()
        # The arrays start with room for twice the mean number of sparse entries, and grow if needed.
        row_capacity = self.packing.dense_slot_count + 2 * self.packing.entry_count // max(1, self.shape[0]) + 1
        value_array = np.empty(len(index) * row_capacity)
        column_array = np.empty(len(index) * row_capacity, np.int64)
        starts = np.zeros(len(index) + 1, np.int64)
        cdef double[::1] out_values = value_array
        cdef int64_t[::1] out_columns = column_array
        cdef int64_t[::1] stops = starts[1:]
        for i in range(index.shape[0]):
            row_length = read_row(&self.packing, index[i], &values[0], &slots[0])
            if entry_count + row_length > out_values.shape[0]:
                out_values = value_array = np.resize(value_array, 2 * (entry_count + row_length))
                out_columns = column_array = np.resize(column_array, 2 * (entry_count + row_length))
            for entry in range(row_length):
                out_values[entry_count] = values[entry]
                out_columns[entry_count] = self.packing.columns[slots[entry]]
                # The next entry overwrites a +0.0, which avoids an unpredictable branch.
                entry_count += (values[entry] != 0) | (signbit(values[entry]) != 0)
            stops[i] = entry_count
        shape = (len(index), self.shape[1])
        return SparseRows(value_array[:entry_count], column_array[:entry_count], starts, shape)
