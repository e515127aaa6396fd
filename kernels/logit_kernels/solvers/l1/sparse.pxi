# The Hessian as XᵀDX, for columns that are read in place from an `ordering.SparseMatrix`.
#
# The indices j and k are coordinates, and e and f are indices of their stored entries.

# From this probability on, 1 − p would cancel, so it is summed from the other classes.
cdef double SATURATED_PROBABILITY = 0.999


cdef class SparseColumns(Columns):
    cdef const int64_t[::1] starts, stops  # These delimit each coordinate's entries.
    cdef const int32_t[::1] rows
    cdef const double[::1] values
    cdef Py_ssize_t row_count

    cdef select_columns(self, matrix, slots, Py_ssize_t image_size):
        """Give coordinate j the column `slots[j]` of `matrix`, and allocate the arrays."""
        self.starts = matrix.starts.take(slots)
        self.stops = matrix.starts[1:].take(slots)
        self.rows = matrix.rows
        self.values = matrix.values
        self.row_count = matrix.row_count
        self.allocate_arrays(len(slots), image_size)

    cdef double multiply_entries(
        self, Py_ssize_t j, int64_t e, Py_ssize_t k, int64_t f
    ) noexcept nogil:
        """Return the term of H[j, k] from the entries `e` and `f`, which are in the same row."""
        return 0

    cdef double compute_hessian_entry(self, Py_ssize_t j, Py_ssize_t k) noexcept nogil:
        """Return H[j, k], by merging the sorted rows of the two columns."""
        cdef int64_t e, f = self.starts[k]
        cdef double total = -self.intercept_components[j] * self.intercept_components[k]
        for e in range(self.starts[j], self.stops[j]):
            while f + 1 < self.stops[k] and self.rows[f] < self.rows[e]:
                f += 1
            if self.rows[f] == self.rows[e]:
                total += self.multiply_entries(j, e, k, f)
        return total

    cdef int find_collinear_pairs(self) except -1:
        return find_sparse_pairs(self)


@cython.final
cdef class SoftmaxColumns(SparseColumns):
    """A softmax model, in which each coordinate is one column for one class.

    A row's Hessian times a change u of its scores is p (u − pᵀu). An image therefore holds pᵀu for
    all the rows, and then u for each class in turn. It is float64, because that difference cancels.
    """

    cdef const Py_ssize_t[::1] classes
    cdef const double[:, ::1] probabilities
    # Entry e of coordinate j, times its class's probability, is at `e + weighted_offsets[j]`.
    cdef double[::1] weighted_values
    cdef int64_t[::1] weighted_offsets
    cdef double[::1] scratch

    def __init__(
        self, matrix, slots, const Py_ssize_t[::1] classes,
        const double[:, ::1] probabilities, const double[::1] weight_roots,
    ):
        """`probabilities` has a row for each class. `matrix` already includes `weight_roots`."""
        self.select_columns(matrix, slots, (len(probabilities) + 1) * matrix.row_count)
        entry_counts = np.subtract(self.stops, self.starts)
        self.weighted_offsets = entry_counts.cumsum() - self.stops
        self.weighted_values = np.empty(entry_counts.sum() + 1)
        self.classes = classes
        self.probabilities = probabilities
        self.scratch = np.empty(self.row_count)
        cdef const double[::1] unsaturated_sums = np.sum(
            probabilities, axis=0, where=np.less(probabilities, SATURATED_PROBABILITY)
        )
        cdef Py_ssize_t j, e, row
        cdef double value, p, complement, term, square_sum, magnitude_sum
        with nogil:
            for j in range(self.size):
                square_sum = magnitude_sum = 0
                for e in range(self.starts[j], self.stops[j]):
                    row = self.rows[e]
                    value = self.values[e]
                    p = probabilities[classes[j], row]
                    self.weighted_values[e + self.weighted_offsets[j]] = value * p
                    complement = 1 - p if p < SATURATED_PROBABILITY else unsaturated_sums[row]
                    term = value * value * p * complement
                    square_sum += term
                    magnitude_sum += term * fabs(value) / (weight_roots[row] + 1e-300)
                self.undamped_diagonal[j] = square_sum
                self.typical_values[j] = magnitude_sum / (square_sum + 1e-300)

    cdef inline Py_ssize_t get_class_offset(self, Py_ssize_t class_index) noexcept nogil:
        """Return the index in an image at which the score changes of a class start."""
        return (class_index + 1) * self.row_count

    cdef double multiply_entries(
        self, Py_ssize_t j, int64_t e, Py_ssize_t k, int64_t f
    ) noexcept nogil:
        cdef double identity = 1 if self.classes[j] == self.classes[k] else 0
        cdef double p = self.probabilities[self.classes[k], self.rows[f]]
        return self.weighted_values[e + self.weighted_offsets[j]] * self.values[f] * (identity - p)

    cdef double compute_image_slope(self, Py_ssize_t j) noexcept nogil:
        cdef const double *changes = self.image + self.get_class_offset(self.classes[j])
        cdef double total = 0
        cdef int64_t e, row, offset = self.weighted_offsets[j]
        for e in range(self.starts[j], self.stops[j]):
            row = self.rows[e]
            total += self.weighted_values[e + offset] * (changes[row] - self.image[row])
        return total

    cdef void update_image(self, double *image, Py_ssize_t j, double change) noexcept nogil:
        cdef double *changes = image + self.get_class_offset(self.classes[j])
        cdef int64_t e, offset = self.weighted_offsets[j]
        for e in range(self.starts[j], self.stops[j]):
            changes[self.rows[e]] += change * self.values[e]
            image[self.rows[e]] += change * self.weighted_values[e + offset]

    cdef double compute_inner_product(
        self, Direction *direction, const double *image
    ) noexcept nogil:
        cdef Py_ssize_t class_index, i, offset
        cdef double total = 0
        for class_index in range(self.probabilities.shape[0]):
            offset = self.get_class_offset(class_index)
            for i in range(self.row_count):
                self.scratch[i] = self.probabilities[class_index, i] * (
                    direction.image[offset + i] - direction.image[i]
                )
            total += float64_kernels.dot(&self.scratch[0], image + offset, self.row_count)
        return total


def find_first_entries(const int64_t[::1] starts, const int32_t[::1] rows, Py_ssize_t min_row):
    """Return the index of each CSC column's first entry from row `min_row` on, by bisection."""
    first_entries = np.empty(starts.shape[0] - 1, np.int64)
    cdef int64_t[::1] out = first_entries
    cdef int64_t j, low, high, middle
    for j in range(out.shape[0]):
        low = starts[j]
        high = starts[j + 1]
        while low < high:
            middle = (low + high) // 2
            if rows[middle] < min_row:
                low = middle + 1
            else:
                high = middle
        out[j] = low
    return first_entries
