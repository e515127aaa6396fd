# The Hessian as XᵀDX, which is never formed. D holds the rows' curvatures.
#
# An image has a value for each row, so a coordinate's slope and its update each read one column.
# A binary model eliminates its intercept: it uses the Schur complement XᵀDX − ccᵀ, where
# c = XᵀD1 / √(1ᵀD1) is `intercept_components`. The image of d then also holds cᵀd.

cdef enum:
    # `scale_columns` transposes this many rows at a time, so that they stay in cache.
    TRANSPOSE_BLOCK_ROWS = 32

# Eliminating the intercept leaves a column at least this fraction of its diagonal entry, because
# float32 cannot resolve a smaller difference.
cdef double MIN_CENTRED_FRACTION = 1e-5
# A row with less than this fraction of the largest curvature counts as having none.
cdef double MIN_RELATIVE_CURVATURE = 1e-15
# The damping treats a larger change of the scores as this one, which keeps its logarithm small.
cdef double MAX_SCORE_CHANGE = 1e9


cdef class Columns(Quadratic):
    # Each is the mean |x| of a column, weighted by the terms of its diagonal entry. It is 0 for a
    # dense column, which needs no damping because its curvature is spread over all the rows.
    cdef double[::1] typical_values
    cdef double[::1] intercept_components

    cdef allocate_arrays(self, Py_ssize_t size, Py_ssize_t image_size):
        Quadratic.allocate_arrays(self, size, image_size)
        self.typical_values, self.intercept_components = np.zeros((2, size))

    @property
    def is_finite(self):
        return np.isfinite(self.undamped_diagonal).all()

    cdef void compute_damping(self) noexcept nogil:
        """Set each coordinate's damping, which is at least its L2 term.

        All the rows of a rare column can have extreme scores, where the curvature grows
        exponentially along a step. If Newton's step would change those scores by t > 1, the
        damping limits the change to 1 + log t.
        """
        cdef Py_ssize_t j
        cdef double slope, curvature, damping, score_change
        for j in range(self.size):
            slope = fabs(self.gradient[j] + self.thresholds[j] * get_sign(self.start[j]))
            if self.start[j] == 0:
                slope -= self.thresholds[j]
            slope *= self.typical_values[j]
            curvature = self.undamped_diagonal[j]
            damping = max(
                self.l2 * self.penalty_factors[j],
                compute_min_curvature(self.gradient[j], self.objective) - curvature,
            )
            if slope > curvature:
                score_change = min(slope / (curvature + 1e-300), MAX_SCORE_CHANGE)
                damping = max(damping, slope / (1 + log(score_change)) - curvature)
            self.set_damping(j, damping)

    def minimize(
        self, point, gradient, double l1, double l2,
        double relative_tolerance, double absolute_tolerance,
        double objective, Py_ssize_t max_sweeps,
    ):
        """Move `point`, where the model has this `gradient`, and return whether it is the minimum.

        `objective` is the fit's current value. `run_descent` explains the other arguments.
        """
        cdef bint is_solved
        self.start_solve(point, gradient, l1, l2)
        self.objective = objective
        with nogil:
            self.compute_damping()
            is_solved = self.run_descent(relative_tolerance, absolute_tolerance, max_sweeps)
        self.write_solution(point)
        return is_solved


cdef class DenseColumns(Columns):
    """A binary model on dense float32 columns, which are accurate enough and twice as fast.

    The image of d is DXd followed by cᵀd, in float32. To stay in range, D is divided by its largest
    entry, and `scales` includes the root of that entry.
    """

    cdef const float[:, ::1] columns
    cdef const Py_ssize_t[::1] slots
    cdef double[::1] scales
    cdef float[::1] curvatures, inverse_curvatures, scratch
    cdef Py_ssize_t row_count

    def __init__(self, columns, slots, scales, curvatures, bint has_intercept):
        """The column of coordinate j is `columns[slots[j]] * scales[j]`."""
        cdef Py_ssize_t i, j, row_count = len(curvatures)
        cdef double max_curvature = curvatures.max() or 1
        cdef double total_curvature = curvatures.sum() / max_curvature
        self.allocate_arrays(len(slots), row_count // 2 + 1)
        self.columns = columns
        self.slots = slots
        self.scales = scales * sqrt(max_curvature)
        self.row_count = row_count
        self.curvatures, self.inverse_curvatures, self.scratch = np.empty(
            (3, row_count), np.float32
        )
        cdef double[::1] unscaled = curvatures
        cdef double cutoff = MIN_RELATIVE_CURVATURE * max_curvature
        cdef float min_curvature = MIN_RELATIVE_CURVATURE
        cdef double column_sum, square_sum, scale
        cdef const float *column
        with nogil:
            for i in range(row_count):
                self.curvatures[i] = unscaled[i] / max_curvature if unscaled[i] > cutoff else 0
                self.inverse_curvatures[i] = 1 / max(min_curvature, self.curvatures[i])
            for j in range(self.size):
                column = self.get_column(j)
                scale = self.scales[j]
                square_sum = self.compute_weighted_dot(column, column, &self.curvatures[0])
                if has_intercept and total_curvature > 0:
                    column_sum = float32_kernels.dot(&self.curvatures[0], column, row_count)
                    self.means[j] = column_sum / total_curvature * scale / sqrt(max_curvature)
                    self.intercept_components[j] = column_sum / sqrt(total_curvature) * scale
                self.undamped_diagonal[j] = max(
                    square_sum * scale**2 - self.intercept_components[j] ** 2,
                    MIN_CENTRED_FRACTION * square_sum * scale**2,
                )

    cdef inline const float *get_column(self, Py_ssize_t j) noexcept nogil:
        return &self.columns[self.slots[j], 0]

    cdef double compute_weighted_dot(
        self, const float *a, const float *b, const float *weights
    ) noexcept nogil:
        memset(&self.scratch[0], 0, self.row_count * sizeof(float))
        float32_kernels.add(&self.scratch[0], 1, a, weights, self.row_count)
        return float32_kernels.dot(&self.scratch[0], b, self.row_count)

    cdef double compute_image_slope(self, Py_ssize_t j) noexcept nogil:
        cdef const float *values = <const float *>self.image
        cdef double product = float32_kernels.dot(self.get_column(j), values, self.row_count)
        return product * self.scales[j] - self.intercept_components[j] * values[self.row_count]

    cdef void update_image(self, double *image, Py_ssize_t j, double change) noexcept nogil:
        cdef float *values = <float *>image
        values[self.row_count] += change * self.intercept_components[j]
        float32_kernels.add(
            values, change * self.scales[j], self.get_column(j), &self.curvatures[0], self.row_count
        )

    cdef double compute_inner_product(
        self, Direction *direction, const double *image
    ) noexcept nogil:
        cdef const float *a = <const float *>direction.image
        cdef const float *b = <const float *>image
        cdef double product = self.compute_weighted_dot(a, b, &self.inverse_curvatures[0])
        return product - <double>a[self.row_count] * b[self.row_count]

    cdef void combine_images(
        self, double *target, double target_scale, const double *source, double source_scale
    ) noexcept nogil:
        combine_vectors(
            <float *>target, target_scale, <const float *>source, source_scale, self.row_count + 1
        )


def scale_columns(const double[:, :] values, const double[::1] origins, float[:, ::1] out):
    """Write the transpose of `(values - origins) / scales` to `out`, and return `scales`.

    Each scale is the largest magnitude of its shifted column.
    """
    cdef Py_ssize_t i, j, start, row_count = values.shape[0], column_count = values.shape[1]
    scales = np.full(column_count, 1e-290)
    cdef double[::1] max_abs = scales
    cdef double inverse_scale
    with nogil:
        for i in range(row_count):
            for j in range(column_count):
                max_abs[j] = max(max_abs[j], fabs(values[i, j] - origins[j]))
        start = 0
        while start < row_count:
            for j in range(column_count):
                inverse_scale = 1 / max_abs[j]
                for i in range(start, min(row_count, start + TRANSPOSE_BLOCK_ROWS)):
                    out[j, i] = (values[i, j] - origins[j]) * inverse_scale
            start += TRANSPOSE_BLOCK_ROWS
    return scales
