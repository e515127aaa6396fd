# The Hessian as a float64 matrix. The image of d is Hd.
#
# Coordinate descent runs for about as long as a factorisation would take. If that is not enough,
# an active-set method finishes. Each of its rounds takes Newton steps on the active coordinates,
# drops those that reach a breakpoint, and then releases those that violate the KKT conditions.
# The active set's Cholesky factor is updated one row at a time, and is kept for the next solve.

cdef enum:
    # This limit ends a solve that cycles because of rounding errors.
    MAX_ACTIVE_SET_ROUNDS = 200
    # A new factor is cheaper than updates once the number of changes exceeds the first value, plus
    # the size of the active set over the second.
    MIN_REFACTORISATION_CHANGES = 20
    FACTOR_ROWS_PER_CHANGE = 12
    # LAPACK computes a factor with more rows than this. A smaller one is built by insertion.
    MAX_INSERTED_FACTOR_SIZE = 200
    # A factor costs about the first number of sweeps, plus one for each so many coordinates. If
    # the solve must be exact, descent only finds a start, so it gets fewer.
    MIN_DESCENT_SWEEPS = 3
    COORDINATES_PER_SWEEP = 8
    COORDINATES_PER_SWEEP_IF_EXACT = 32

# If a zero coefficient's column depends on active ones, its slope can equal its threshold except
# for rounding. It stays at zero while the excess is below this fraction of the threshold.
cdef double THRESHOLD_TOLERANCE = 1e-10
# A line search goes at most this many Newton steps, in case its curvature is rounding error.
cdef double MAX_NEWTON_LENGTH = 2
# The rounds end when one decreases the model by less than this fraction of the tolerance.
cdef double STALLED_ROUND_FRACTION = 1e-4


cdef class Gram(Quadratic):
    cdef double[:, ::1] matrix
    cdef double[::1] ridge
    cdef object try_cholesky

    cdef double[:, ::1] factor  # Its first `factor_size` rows hold a lower triangle.
    cdef readonly Py_ssize_t factor_size
    cdef Py_ssize_t[::1] factor_coordinates  # Each row of the factor has one.
    cdef char[::1] is_in_factor

    cdef double[::1] direction  # It has an entry for each row of the factor.
    cdef double[::1] direction_image

    def __init__(
        self, double[:, ::1] matrix, double[::1] ridge, const double[::1] gradient,
        double objective, sweep_order, try_cholesky,
    ):
        """Add `ridge` to the diagonal of `matrix` in place, as a lower bound on squared pivots.

        `try_cholesky` returns the lower factor of a matrix, or None if it has none.
        """
        cdef Py_ssize_t j
        self.allocate_arrays(len(matrix), len(matrix))
        self.matrix = matrix
        self.ridge = ridge
        self.sweep_order = sweep_order
        self.try_cholesky = try_cholesky
        self.objective = objective
        self.factor = np.empty_like(matrix)
        self.factor_coordinates = np.empty(self.size, np.intp)
        self.is_in_factor = np.zeros(self.size, np.int8)
        self.direction, self.direction_image = np.empty((2, self.size))
        for j in range(self.size):
            matrix[j, j] = max(
                max(matrix[j, j], 0) + ridge[j], compute_min_curvature(gradient[j], objective)
            )
            self.undamped_diagonal[j] = matrix[j, j]
            self.set_damping(j, 0)

    cdef double compute_image_slope(self, Py_ssize_t j) noexcept nogil:
        return self.image[j]

    cdef void update_image(self, double *image, Py_ssize_t j, double change) noexcept nogil:
        float64_kernels.add(image, change, &self.matrix[j, 0], NULL, self.size)

    cdef double compute_inner_product(
        self, Direction *direction, const double *image
    ) noexcept nogil:
        return float64_kernels.dot(direction.x, image, self.size)

    cdef void solve_lower(self, double *vector) noexcept nogil:
        """Overwrite `vector` with L⁻¹ times it, where L is the factor."""
        cdef Py_ssize_t i
        for i in range(self.factor_size):
            vector[i] -= float64_kernels.dot(&self.factor[i, 0], vector, i)
            vector[i] /= self.factor[i, i]

    cdef void solve_upper(self, double *vector) noexcept nogil:
        """Overwrite `vector` with L⁻ᵀ times it."""
        cdef Py_ssize_t i
        for i in range(self.factor_size - 1, -1, -1):
            vector[i] /= self.factor[i, i]
            float64_kernels.add(vector, -vector[i], &self.factor[i, 0], NULL, i)

    cdef void insert_factor_row(self, Py_ssize_t j) noexcept nogil:
        """Extend the factor with a last row for coordinate `j`."""
        cdef Py_ssize_t i, last = self.factor_size
        cdef double *row = &self.factor[last, 0]
        for i in range(last):
            row[i] = self.matrix[j, self.factor_coordinates[i]]
        self.solve_lower(row)
        row[last] = sqrt(max(self.ridge[j], self.diagonal[j] - float64_kernels.dot(row, row, last)))
        self.factor_coordinates[last] = j
        self.is_in_factor[j] = True
        self.factor_size += 1

    cdef void delete_factor_row(self, Py_ssize_t index) noexcept nogil:
        """Delete row `index`, and make the later rows triangular again by Givens rotations.

        The rotations overwrite `direction` and `direction_image`.
        """
        cdef Py_ssize_t i, k
        cdef double *row
        cdef double *cosines = &self.direction[0]
        cdef double *sines = &self.direction_image[0]
        cdef double carry, pivot
        self.is_in_factor[self.factor_coordinates[index]] = False
        self.factor_size -= 1
        for i in range(index, self.factor_size):
            self.factor_coordinates[i] = self.factor_coordinates[i + 1]
            row = &self.factor[i, 0]
            memcpy(row, &self.factor[i + 1, 0], (i + 2) * sizeof(double))
            carry = row[index]
            for k in range(index, i):
                row[k] = cosines[k] * carry + sines[k] * row[k + 1]
                carry = cosines[k] * row[k + 1] - sines[k] * carry
            pivot = hypot(carry, row[i + 1])
            cosines[i] = carry / pivot
            sines[i] = row[i + 1] / pivot
            row[i] = pivot

    cdef int update_factor(self) except -1:
        """Make the factor that of the active set."""
        cdef Py_ssize_t i, j, change_count = 0, active_count = 0
        for j in range(self.size):
            change_count += self.is_active(j) != self.is_in_factor[j]
            active_count += self.is_active(j)
        if change_count > MIN_REFACTORISATION_CHANGES + active_count // FACTOR_ROWS_PER_CHANGE:
            self.factor_size = 0
            self.is_in_factor[:] = False
            if active_count > MAX_INSERTED_FACTOR_SIZE:
                self.factorise_active_set()
        with nogil:
            for i in range(self.factor_size - 1, -1, -1):
                if not self.is_active(self.factor_coordinates[i]):
                    self.delete_factor_row(i)
            for j in range(self.size):
                if self.is_active(j) and not self.is_in_factor[j]:
                    self.insert_factor_row(j)
        return 0

    cdef factorise_active_set(self):
        """Fill the empty factor with one call of LAPACK. It stays empty if that fails."""
        cdef Py_ssize_t j
        coordinates = np.array([j for j in range(self.size) if self.is_active(j)])
        factor = self.try_cholesky(
            np.asarray(self.matrix).take(coordinates, 0).take(coordinates, 1)
        )
        if factor is not None:
            self.factor_size = len(coordinates)
            np.asarray(self.factor)[: self.factor_size, : self.factor_size] = factor
            np.asarray(self.factor_coordinates)[: self.factor_size] = coordinates
            np.asarray(self.is_in_factor)[coordinates] = True

    cdef void compute_newton_direction(self) noexcept nogil:
        """Set `direction` and its image to Newton's step on the active set, with fixed signs."""
        cdef Py_ssize_t i, j
        cdef double *direction = &self.direction[0]
        for i in range(self.factor_size):
            j = self.factor_coordinates[i]
            direction[i] = -self.compute_slope(j) - self.compute_l1_slope(j)
        self.solve_lower(direction)
        self.solve_upper(direction)
        self.direction_image[:] = 0
        for i in range(self.factor_size):
            self.update_image(&self.direction_image[0], self.factor_coordinates[i], direction[i])

    cdef bint search_projected_path(self) noexcept nogil:
        """Minimize along `direction`, and fix each coordinate that reaches a breakpoint.

        Return whether any did, so that the active set has shrunk.
        """
        cdef Py_ssize_t i, j, blocking_row
        cdef double slope, curvature, length, step, limit, blocking_value = 0
        cdef bint has_shrunk = False
        while True:
            slope = curvature = 0
            for i in range(self.factor_size):
                j = self.factor_coordinates[i]
                slope += self.direction[i] * (self.compute_slope(j) + self.compute_l1_slope(j))
                curvature += self.direction[i] * self.direction_image[j]
            if not slope < 0:
                return has_shrunk

            length = min(MAX_NEWTON_LENGTH, -slope / curvature) if curvature > 0 else 1
            blocking_row = -1
            for i in range(self.factor_size):
                j = self.factor_coordinates[i]
                step = self.direction[i]
                limit = self.find_breakpoint(j, step)
                if step != 0 and (limit - self.x[j]) / step < length:
                    length = max(0.0, (limit - self.x[j]) / step)
                    blocking_row = i
                    blocking_value = limit

            for i in range(self.factor_size):
                j = self.factor_coordinates[i]
                self.x[j] = self.clip_to_bounds(j, self.x[j] + length * self.direction[i])
            float64_kernels.add(self.image, length, &self.direction_image[0], NULL, self.size)
            self.predicted_decrease -= length * (slope + length * max(0.0, curvature) / 2)
            if blocking_row < 0:
                return has_shrunk

            has_shrunk = True
            j = self.factor_coordinates[blocking_row]
            self.x[j] = blocking_value
            self.update_image(&self.direction_image[0], j, -self.direction[blocking_row])
            self.direction[blocking_row] = 0

    cdef double release_violators(self) noexcept nogil:
        """Move the inactive coordinates that violate the KKT conditions. Return the decrease."""
        cdef Py_ssize_t j
        cdef double slope, decrease = 0
        for j in range(self.size):
            if self.is_in_factor[j]:
                continue
            slope = self.compute_slope(j)
            if self.x[j] == 0 and fabs(slope) < (1 + THRESHOLD_TOLERANCE) * self.thresholds[j]:
                continue
            decrease += self.move_coordinate(j, slope, self.find_coordinate_minimum(j, slope))
        self.predicted_decrease += decrease
        return decrease

    cdef bint run_active_set_method(
        self, double relative_tolerance, double absolute_tolerance
    ) except -1:
        """Iterate, and return whether `x` reached the minimum."""
        cdef Py_ssize_t round_index
        cdef double previous_decrease, round_decrease, tolerance
        cdef bint has_shrunk
        for round_index in range(MAX_ACTIVE_SET_ROUNDS):
            previous_decrease = self.predicted_decrease
            has_shrunk = True
            while has_shrunk:
                self.update_factor()
                with nogil:
                    self.compute_newton_direction()
                    has_shrunk = self.search_projected_path()
            if self.predicted_decrease > FINAL_STEP_FACTOR * absolute_tolerance:
                tolerance = relative_tolerance * self.predicted_decrease
            else:
                tolerance = absolute_tolerance / 10
            if self.release_violators() <= 0:
                return True
            round_decrease = self.predicted_decrease - previous_decrease
            if round_index > 0 and round_decrease <= STALLED_ROUND_FRACTION * tolerance:
                return True
        return False

    def minimize(
        self, point, gradient, double l1, double l2,
        double relative_tolerance, double absolute_tolerance, bint is_exact,
    ):
        """Move `point`, where the model has this `gradient`, and return whether it is the minimum.

        A decrease far above `absolute_tolerance` may fall short by the fraction
        `relative_tolerance`. With `is_exact`, the active-set method runs even if descent converges.
        """
        cdef bint is_solved = False
        cdef Py_ssize_t max_sweeps = MIN_DESCENT_SWEEPS + self.size // (
            COORDINATES_PER_SWEEP_IF_EXACT if is_exact else COORDINATES_PER_SWEEP
        )
        self.start_solve(point, gradient, l1, l2)
        if self.factor_size == 0:
            with nogil:
                is_solved = self.run_descent(relative_tolerance, absolute_tolerance, max_sweeps)
        if is_exact or not is_solved:
            is_solved = self.run_active_set_method(relative_tolerance, absolute_tolerance)
        self.write_solution(point)
        return is_solved
