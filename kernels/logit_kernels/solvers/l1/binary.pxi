# A binary model on sparse columns, with the intercept eliminated as in columns.pxi.
#
# The model stores A = √D X in float32, so that H = AᵀA − ccᵀ. The image of d is cᵀd in float64,
# followed by Ad / `max_root` in float32.

# A column gets a scale of its own if its relative sum of squares is further from 1 than this
# factor, because float32 products would then overflow or underflow.
cdef double MAX_FLOAT32_SQUARE_RATIO = 1e20


cdef inline float *get_row_values(const double *image) noexcept nogil:
    """Return the float32 part of an image, which has a value for each row."""
    return <float *>(image + 1)


cdef inline float compute_sparse_dot(
    const float *entries, const int32_t *rows, int64_t start, int64_t stop, const float *vector
) noexcept nogil:
    # Four independent sums hide the latency of the additions.
    cdef float a = 0, b = 0, c = 0, d = 0
    cdef int64_t e = start
    while e + 4 <= stop:
        prefetch(entries + e + SWEEP_PREFETCH_ENTRIES)
        prefetch(rows + e + SWEEP_PREFETCH_ENTRIES)
        a += entries[e] * vector[rows[e]]
        b += entries[e + 1] * vector[rows[e + 1]]
        c += entries[e + 2] * vector[rows[e + 2]]
        d += entries[e + 3] * vector[rows[e + 3]]
        e += 4
    for e in range(e, stop):
        a += entries[e] * vector[rows[e]]
    return (a + b) + (c + d)


cdef inline void add_sparse_column(
    const float *entries, const int32_t *rows, int64_t start, int64_t stop,
    float scale, float *vector,
) noexcept nogil:
    cdef int64_t e
    for e in range(start, stop):
        vector[rows[e]] += scale * entries[e]


cdef void run_scaling_chunk(void *model, int chunk, int worker) noexcept nogil:
    (<BinaryColumns>model).scale_chunk(chunk)


cdef class BinaryColumns(SparseColumns):
    cdef float[::1] entries  # Column j of A is its entries times `scales[j]`.
    cdef double[::1] scales
    cdef const double[::1] curvature_roots
    cdef double max_root, inverse_max_root
    cdef double[::1] column_sums, square_sums  # Both are weighted by the curvatures.
    cdef Py_ssize_t chunk_starts[MAX_CHUNKS + 1]

    def __init__(self, matrix, slots, curvatures, bint has_intercept):
        """Overwrite `matrix.scaled_values`, which invalidates any earlier model on `matrix`."""
        self.select_columns(matrix, slots, 1 + (matrix.row_count + 1) // 2)
        self.entries = matrix.scaled_values
        self.curvature_roots = np.sqrt(curvatures)
        self.max_root = sqrt(curvatures.max() or 1)
        self.inverse_max_root = 1 / self.max_root
        self.scales, self.square_sums, self.column_sums = np.empty((3, self.size))
        cdef int chunk_count = self.plan_chunks()
        cdef double total_curvature = curvatures.sum()
        cdef Py_ssize_t j
        with nogil:
            run_parallel(
                run_scaling_chunk, <void *>self, chunk_count, min(chunk_count, count_threads())
            )
            for j in range(self.size):
                if has_intercept and total_curvature > 0:
                    self.means[j] = self.column_sums[j] / total_curvature
                    self.intercept_components[j] = self.column_sums[j] / sqrt(total_curvature)
                self.undamped_diagonal[j] = max(
                    self.square_sums[j] - self.intercept_components[j] ** 2,
                    MIN_CENTRED_FRACTION * self.square_sums[j],
                )

    cdef int plan_chunks(self) noexcept:
        """Split the coordinates into chunks of about equal cost, and return the chunk count."""
        cdef Py_ssize_t total_cost = self.entries.shape[0] + COLUMN_OVERHEAD_ENTRIES * self.size
        cdef Py_ssize_t min_cost = max(MIN_THREAD_ENTRIES, total_cost // MAX_CHUNKS + 1)
        cdef Py_ssize_t j, cost = 0
        cdef int chunk_count = 1
        for j in range(self.size):
            if cost >= min_cost:
                self.chunk_starts[chunk_count] = j
                chunk_count += 1
                cost = 0
            cost += self.stops[j] - self.starts[j] + COLUMN_OVERHEAD_ENTRIES
        self.chunk_starts[chunk_count] = self.size
        return chunk_count

    cdef void scale_chunk(self, int chunk) noexcept nogil:
        cdef Py_ssize_t j
        cdef double ratio, min_ratio = 1 / MAX_FLOAT32_SQUARE_RATIO
        for j in range(self.chunk_starts[chunk], self.chunk_starts[chunk + 1]):
            self.scale_column(j, self.max_root)
            ratio = self.square_sums[j] / self.max_root**2
            if self.square_sums[j] != 0 and not min_ratio < ratio < MAX_FLOAT32_SQUARE_RATIO:
                self.scale_column(j, sqrt(self.square_sums[j]))

    cdef inline void scale_column(self, Py_ssize_t j, double scale) noexcept nogil:
        """Write column `j` of A over `scale` to `entries`, and record its sums."""
        cdef double column_sum = 0, square_sum = 0, magnitude_sum = 0
        cdef double root, entry, inverse_scale = 1 / scale
        cdef int64_t e
        for e in range(self.starts[j], self.stops[j]):
            root = self.curvature_roots[self.rows[e]]
            entry = self.values[e] * root
            self.entries[e] = entry * inverse_scale
            column_sum += entry * root
            square_sum += entry * entry
            magnitude_sum += entry * entry * fabs(self.values[e])
        self.column_sums[j] = column_sum
        self.square_sums[j] = square_sum
        self.typical_values[j] = magnitude_sum / (square_sum + 1e-300)
        self.scales[j] = scale

    cdef double multiply_entries(
        self, Py_ssize_t j, int64_t e, Py_ssize_t k, int64_t f
    ) noexcept nogil:
        return (self.entries[e] * self.scales[j]) * (self.entries[f] * self.scales[k])

    cdef inline double convert_to_slope(self, Py_ssize_t j, double product) noexcept nogil:
        """Return `compute_image_slope`, given the `product` of the entries with the row values."""
        return (
            product * self.scales[j] * self.max_root - self.intercept_components[j] * self.image[0]
        )

    cdef double compute_image_slope(self, Py_ssize_t j) noexcept nogil:
        cdef double product = compute_sparse_dot(
            &self.entries[0], &self.rows[0], self.starts[j], self.stops[j],
            get_row_values(self.image),
        )
        return self.convert_to_slope(j, product)

    cdef void update_image(self, double *image, Py_ssize_t j, double change) noexcept nogil:
        image[0] += change * self.intercept_components[j]
        add_sparse_column(
            &self.entries[0], &self.rows[0], self.starts[j], self.stops[j],
            change * self.scales[j] * self.inverse_max_root, get_row_values(image),
        )

    cdef double compute_inner_product(
        self, Direction *direction, const double *image
    ) noexcept nogil:
        cdef double product = float32_kernels.dot(
            get_row_values(direction.image), get_row_values(image), self.row_count
        )
        return product * self.max_root**2 - direction.image[0] * image[0]

    cdef void combine_images(
        self, double *target, double target_scale, const double *source, double source_scale
    ) noexcept nogil:
        target[0] = target_scale * target[0] + source_scale * source[0]
        combine_vectors(
            get_row_values(target), target_scale, get_row_values(source), source_scale,
            self.row_count,
        )


cdef void run_product_half(void *model, int half, int worker) noexcept nogil:
    (<GroupedColumns>model).compute_batch_products(half)


cdef void run_update_half(void *model, int half, int worker) noexcept nogil:
    (<GroupedColumns>model).apply_batch_updates(half)


@cython.final
cdef class GroupedColumns(BinaryColumns):
    """A binary model in which some coordinates form *groups*: all the levels of a category.

    No two levels share a row, so moving one does not change another's product with the row values.
    A sweep therefore treats a group as a *batch*: it computes all the products, moves each level,
    and then applies all the updates. Each half of the rows can have its own thread.
    """

    cdef const Py_ssize_t[:, ::1] groups  # Each row is a start and a stop coordinate, in order.
    cdef const int64_t[::1] second_half_starts
    cdef const Py_ssize_t *batch  # It is NULL except during the sweep of a group.
    cdef Py_ssize_t batch_size
    cdef double[:, ::1] batch_products  # It has a row for each half.
    cdef double[::1] pending_updates

    def __init__(self, matrix, slots, curvatures, groups):
        super().__init__(matrix, slots, curvatures, True)
        self.groups = groups
        self.second_half_starts = matrix.second_half_starts.take(slots)
        self.batch_products = np.empty((2, self.size))
        self.pending_updates = np.zeros(self.size)

    cdef inline int64_t get_half_start(self, Py_ssize_t j, int half) noexcept nogil:
        return self.starts[j] if half == 0 else self.second_half_starts[j]

    cdef inline int64_t get_half_stop(self, Py_ssize_t j, int half) noexcept nogil:
        return self.second_half_starts[j] if half == 0 else self.stops[j]

    cdef void compute_batch_products(self, int half) noexcept nogil:
        cdef Py_ssize_t i, j
        for i in range(self.batch_size):
            j = self.batch[i]
            self.batch_products[half, j] = compute_sparse_dot(
                &self.entries[0], &self.rows[0],
                self.get_half_start(j, half), self.get_half_stop(j, half),
                get_row_values(self.image),
            )

    cdef void apply_batch_updates(self, int half) noexcept nogil:
        cdef Py_ssize_t i, j
        for i in range(self.batch_size):
            j = self.batch[i]
            if self.pending_updates[j] != 0:
                add_sparse_column(
                    &self.entries[0], &self.rows[0],
                    self.get_half_start(j, half), self.get_half_stop(j, half),
                    self.pending_updates[j], get_row_values(self.image),
                )

    cdef double compute_image_slope(self, Py_ssize_t j) noexcept nogil:
        if self.batch == NULL:
            return BinaryColumns.compute_image_slope(self, j)
        self.pending_updates[j] = 0  # The sweep calls `update_image` only if the level moves.
        return self.convert_to_slope(j, self.batch_products[0, j] + self.batch_products[1, j])

    cdef void update_image(self, double *image, Py_ssize_t j, double change) noexcept nogil:
        if self.batch == NULL:
            BinaryColumns.update_image(self, image, j, change)
        else:
            image[0] += change * self.intercept_components[j]
            self.pending_updates[j] = change * self.scales[j] * self.inverse_max_root

    cdef double sweep_coordinates(
        self, const Py_ssize_t *coordinates, Py_ssize_t count
    ) noexcept nogil:
        """Sweep the sorted `coordinates`, with those of each group as one batch."""
        cdef Py_ssize_t group, start, stop = 0
        cdef int max_threads = 2 if self.row_count >= 2 * MIN_THREAD_ENTRIES else 1
        cdef int thread_count = min(max_threads, count_threads())
        cdef double decrease = 0
        for group in range(self.groups.shape[0]):
            start = stop
            while stop < count and coordinates[stop] < self.groups[group, 0]:
                stop += 1
            decrease += Quadratic.sweep_coordinates(self, coordinates + start, stop - start)

            start = stop
            while stop < count and coordinates[stop] < self.groups[group, 1]:
                stop += 1
            self.batch = coordinates + start
            self.batch_size = stop - start
            run_parallel(run_product_half, <void *>self, 2, thread_count)
            decrease += Quadratic.sweep_coordinates(self, self.batch, self.batch_size)
            run_parallel(run_update_half, <void *>self, 2, thread_count)
            self.batch = NULL
        return decrease + Quadratic.sweep_coordinates(self, coordinates + stop, count - stop)

    cdef double shift_groups(self) noexcept nogil:
        cdef Py_ssize_t group
        cdef double decrease = 0
        for group in range(self.groups.shape[0]):
            decrease += self.shift_levels(self.groups[group, 0], self.groups[group, 1])
        return decrease

    cdef double shift_levels(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Shift a group's active levels as far as the first breakpoint, and return the decrease.

        The intercept absorbs a shift of all the levels. This step therefore has the same image as
        the opposite shift of the inactive levels, and only their columns are read.
        """
        cdef Py_ssize_t j, blocking_level = -1
        cdef double slope = 0, curvature = 0, step, limit, blocking_value = 0
        for j in range(start, stop):
            if self.is_active(j):
                slope += self.compute_separable_slope(j)
                slope += self.compute_l1_slope(j)
                curvature += self.damping[j]
                curvature += MIN_CURVATURE_FRACTION * self.undamped_diagonal[j]
            else:
                slope -= self.compute_image_slope(j)
                curvature += self.diagonal[j]
        step = -slope / (curvature + 1e-300)
        for j in range(start, stop):
            if self.is_active(j):
                limit = self.find_breakpoint(j, step)
                if fabs(limit - self.x[j]) < fabs(step):
                    step = limit - self.x[j]
                    blocking_level = j
                    blocking_value = limit
        for j in range(start, stop):
            if not self.is_active(j):
                self.update_image(self.image, j, -step)
            elif j == blocking_level:
                self.x[j] = blocking_value
            else:
                self.x[j] = self.clip_to_bounds(j, self.x[j] + step)
        return -step * (slope + step * curvature / 2)
