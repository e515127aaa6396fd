# cython: boundscheck=False, wraparound=False, cdivision=True, initializedcheck=False
"""Coordinate descent on a quadratic model with an L1 term and bounds.

With d = x − start, the problem is

    minimize  gradientᵀd + dᵀ(H + diag(damping))d / 2 + Σⱼ thresholds[j] |x[j]|
    subject to  lower ≤ x ≤ upper.

A coordinate is *active* if it is neither at a bound nor at the kink of its L1 term. Each iteration
of `Quadratic.run_descent` has these steps:

1. A *sweep* minimizes over one coordinate at a time, which identifies the active set.
2. A conjugate step minimizes over the plane of that sweep and the previous iteration's step.
3. Exact line searches follow the directions of low curvature along which sweeps converge slowly:
   pairs of collinear columns, and the common shift of a category's levels.

The *image* of a vector d is a linear function of d from which an entry of Hd is cheap to compute.
It is Hd itself if H is a matrix, and about Xd if H is XᵀDX. By linearity, a change of one
coordinate updates an image from one column, and a combination of vectors has the same combination
of their images. Each subclass of `Quadratic` represents H, and defines its images:

    gram.pxi      `Gram`: a matrix, with an active-set method that finishes what descent cannot
    columns.pxi   `Columns`, the base of the rest, and `DenseColumns`
    sparse.pxi    `SparseColumns`, the base of those on a CSC matrix, and `SoftmaxColumns`
    binary.pxi    `BinaryColumns`, and `GroupedColumns` for categories

collinear_pairs.pxi finds the pairs of step 3, and minimizes along them.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, fabs, hypot, log, sqrt
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memset

from logit_kernels.backends.level1 cimport Level1Table
from logit_kernels.backends.threads.pool cimport MAX_CHUNKS, count_threads, run_parallel
from logit_kernels.solvers.arrays cimport get_values, select_index

import numpy as np

from logit_kernels.backends import LEVEL1_TABLES

cnp.import_array()

# setup.py defines these as macros, from tuning.py. It looks for their names only in this file.
cdef extern from *:
    enum:
        COLUMN_OVERHEAD_ENTRIES
        FINAL_STEP_FACTOR
        FULL_SWEEP_INTERVAL
        MIN_THREAD_ENTRIES
        SWEEP_PREFETCH_ENTRIES
    const double PAIR_SEARCH_FACTOR

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void *address) nogil

cdef enum:
    # Descent has stagnated if the penalty gap has not halved in this many sweeps, plus as many as
    # it took to reach its best value.
    STAGNATION_SWEEPS = 12

# The gap estimate assumes that every direction has this fraction of a coordinate's curvature.
cdef double ASSUMED_CURVATURE_FRACTION = 1e-4
# A line search along a nearly null direction uses at least this fraction of a coordinate's
# curvature, because the slope there may be only rounding error.
cdef double MIN_CURVATURE_FRACTION = 1e-10
# No coordinate's Newton step may predict a decrease of more than about this many objectives.
cdef double MAX_RELATIVE_DECREASE = 1e6
# A sweep with this fraction of the decrease that the image holds changes only its last four
# float32 digits, so the image is then reset.
cdef double IMAGE_RESET_FRACTION = 1e-5
# A conjugate step with larger coefficients would magnify the rounding errors of the images.
cdef double MAX_STEP_COEFFICIENT = 1e3
# The sweep and the momentum span a plane only if the squared sine of their angle exceeds this.
cdef double MIN_SQUARED_SINE = 1e-6
# A conjugate step that fails is divided by the first value while it is longer than the second.
cdef double BACKTRACKING_FACTOR = 4
cdef double MIN_STEP_LENGTH = 0.05
# Nash's estimate of the remaining decrease may exceed the tolerance by this factor.
cdef double TRUNCATION_FACTOR = 5

cdef Level1Table *float64_kernels = <Level1Table *><size_t>LEVEL1_TABLES[0]
cdef Level1Table *float32_kernels = <Level1Table *><size_t>LEVEL1_TABLES[1]


cdef struct Direction:
    double *x
    double *image


cdef struct CollinearPair:
    Py_ssize_t j
    Py_ssize_t k
    double hessian_entry


cdef inline double compute_min_curvature(double slope, double objective) noexcept nogil:
    """Return a curvature that keeps a step finite where misclassified rows have none."""
    return slope * slope / (MAX_RELATIVE_DECREASE * objective + 1e-300) + 1e-290


cdef inline double get_sign(double x) noexcept nogil:
    return (x > 0) - (x < 0)


cdef inline double clip_value(double x, double lower, double upper) noexcept nogil:
    return max(lower, min(upper, x))


cdef inline void combine_vectors(
    cython.floating *target, double target_scale,
    const cython.floating *source, double source_scale, Py_ssize_t count,
) noexcept nogil:
    """Set `target` to `target_scale * target + source_scale * source`, in their precision."""
    cdef Py_ssize_t i
    cdef cython.floating a = target_scale, b = source_scale
    for i in range(count):
        target[i] = a * target[i] + b * source[i]


cdef inline double *reserve_values(double **cursor, Py_ssize_t count) noexcept nogil:
    """Return the next `count` values of a buffer, and advance `cursor` past them."""
    cdef double *values = cursor[0]
    cursor[0] += count
    return values


cdef class Quadratic:
    """The model in `size` of a problem's parameters, on centred columns."""

    cdef Py_ssize_t size
    cdef Py_ssize_t image_size  # It counts float64 values, whatever type an image holds.
    cdef object memory  # This array owns the vectors and images that are pointers below.

    # These relate each coordinate to the problem's parameters.
    cdef Py_ssize_t parameter_count
    cdef const Py_ssize_t[::1] parameter_indices
    cdef Py_ssize_t[::1] intercept_indices  # Each is that of the coordinate's output.
    cdef double[::1] means  # Each is that of the coordinate's column, weighted by curvature.

    # These define the penalty.
    cdef double *penalty_factors
    cdef double *thresholds
    cdef double *lower
    cdef double *upper
    cdef double l2

    # These define the smooth part.
    cdef double objective  # This is the fit's objective where the model was created or last used.
    cdef double *start
    cdef double *gradient
    cdef double[::1] undamped_diagonal
    cdef double *damping
    cdef double *diagonal
    cdef double *inverse_diagonal

    # These are the state of the descent.
    cdef double *x
    cdef double *image  # This is the image of x − start, or of the change since `reset_image`.
    cdef Direction sweep_step
    cdef Direction momentum  # This is the previous iteration's sweep plus its conjugate step.
    cdef Direction checkpoint  # This holds `x` and `image` during a step that may be undone.
    cdef Py_ssize_t[::1] sweep_order
    cdef Py_ssize_t[::1] active_coordinates
    cdef readonly double predicted_decrease
    cdef readonly Py_ssize_t sweep_count

    # These belong to collinear_pairs.pxi.
    cdef bint has_searched_pairs
    cdef object pair_memory
    cdef CollinearPair *pairs
    cdef Py_ssize_t pair_count

    cdef allocate_arrays(self, Py_ssize_t size, Py_ssize_t image_size):
        cdef Py_ssize_t value_count = 4 * image_size + 13 * size
        self.size = size
        self.image_size = image_size
        self.sweep_order = np.arange(size)
        self.undamped_diagonal, self.means = np.zeros((2, size))
        self.active_coordinates, self.intercept_indices = np.empty((2, size), np.intp)
        self.memory = np.empty(value_count)
        cdef double *cursor = get_values(self.memory, value_count)
        self.image = reserve_values(&cursor, image_size)
        self.momentum.image = reserve_values(&cursor, image_size)
        self.momentum.x = reserve_values(&cursor, size)
        self.sweep_step.image = reserve_values(&cursor, image_size)
        self.sweep_step.x = reserve_values(&cursor, size)
        self.checkpoint.image = reserve_values(&cursor, image_size)
        self.checkpoint.x = reserve_values(&cursor, size)
        self.x = reserve_values(&cursor, size)
        self.start = reserve_values(&cursor, size)
        self.gradient = reserve_values(&cursor, size)
        self.damping = reserve_values(&cursor, size)
        self.diagonal = reserve_values(&cursor, size)
        self.penalty_factors = reserve_values(&cursor, size)
        self.lower = reserve_values(&cursor, size)
        self.upper = reserve_values(&cursor, size)
        self.thresholds = reserve_values(&cursor, size)
        self.inverse_diagonal = reserve_values(&cursor, size)

    def set_parameters(self, const Py_ssize_t[::1] indices, penalty, const double[::1] means):
        """Make the coordinates stand for the parameters `indices`, and read their `penalty`.

        `means` holds what the caller has subtracted from each column, and 0 for an intercept.
        """
        cdef const double[:] lower = penalty.column_bounds[0], upper = penalty.column_bounds[1]
        cdef const double[::1] factors = penalty.factors
        cdef Py_ssize_t j, column, output_size = lower.shape[0]
        self.parameter_indices = indices
        self.parameter_count = factors.shape[0]
        for j in range(self.size):
            column = indices[j] if indices[j] < output_size else indices[j] % output_size
            self.penalty_factors[j] = factors[indices[j]]
            self.lower[j] = lower[column]
            self.upper[j] = upper[column]
            self.intercept_indices[j] = indices[j] - column + output_size - 1
            self.means[j] += means[j]

    cdef int start_solve(self, point, gradient, double l1, double l2) except -1:
        """Start at the problem's `point`, and convert its `gradient` to centred columns."""
        cdef const double *parameters = get_values(point, self.parameter_count)
        cdef const double *slopes = get_values(gradient, self.parameter_count)
        cdef Py_ssize_t j, index
        self.l2 = l2
        self.predicted_decrease = 0
        self.sweep_count = 0
        for j in range(self.size):
            index = self.parameter_indices[j]
            self.x[j] = self.start[j] = parameters[index]
            self.gradient[j] = slopes[index] - self.means[j] * slopes[self.intercept_indices[j]]
            self.thresholds[j] = l1 * self.penalty_factors[j]
        memset(self.image, 0, self.image_size * sizeof(double))
        memset(self.momentum.image, 0, self.image_size * sizeof(double))
        memset(self.momentum.x, 0, self.size * sizeof(double))
        return 0

    cdef int write_solution(self, point) except -1:
        """Write `x` into the `point` of `start_solve`, and correct the intercepts for centring."""
        cdef double *parameters = get_values(point, self.parameter_count)
        cdef Py_ssize_t j
        for j in range(self.size):
            parameters[self.parameter_indices[j]] = self.x[j]
        for j in range(self.size):
            parameters[self.intercept_indices[j]] -= self.means[j] * (self.x[j] - self.start[j])
        return 0

    cdef inline void set_damping(self, Py_ssize_t j, double damping) noexcept nogil:
        self.damping[j] = damping
        self.diagonal[j] = self.undamped_diagonal[j] + damping
        self.inverse_diagonal[j] = 1 / self.diagonal[j]

    # Every subclass defines the next three methods, and may override the three after them.

    cdef double compute_image_slope(self, Py_ssize_t j) noexcept nogil:
        """Return entry `j` of Hd, for the vector d whose image is `self.image`."""
        return 0

    cdef void update_image(self, double *image, Py_ssize_t j, double change) noexcept nogil:
        """Update `image` for a `change` of coordinate `j` of its vector."""

    cdef double compute_inner_product(
        self, Direction *direction, const double *image
    ) noexcept nogil:
        """Return directionᵀHd without the damping, for the vector d that has this `image`."""
        return 0

    cdef void combine_images(
        self, double *target, double target_scale, const double *source, double source_scale
    ) noexcept nogil:
        combine_vectors(target, target_scale, source, source_scale, self.image_size)

    cdef int find_collinear_pairs(self) except -1:
        """Fill `pairs`, if this representation of H allows a cheap search."""
        return 0

    cdef double shift_groups(self) noexcept nogil:
        """Minimize along the common shift of each category's levels, and return the decrease."""
        return 0

    # These methods work on one coordinate.

    cdef inline double compute_separable_slope(self, Py_ssize_t j) noexcept nogil:
        """Return the slope of the linear term and the damping, which needs no image."""
        return self.gradient[j] + self.damping[j] * (self.x[j] - self.start[j])

    cdef inline double compute_slope(self, Py_ssize_t j) noexcept nogil:
        """Return the slope of the model without its L1 term."""
        return self.compute_separable_slope(j) + self.compute_image_slope(j)

    cdef inline double compute_l1_slope(self, Py_ssize_t j) noexcept nogil:
        return self.thresholds[j] * get_sign(self.x[j])

    cdef inline double clip_to_bounds(self, Py_ssize_t j, double value) noexcept nogil:
        return clip_value(value, self.lower[j], self.upper[j])

    cdef inline double find_coordinate_minimum(self, Py_ssize_t j, double slope) noexcept nogil:
        """Return the best value of coordinate `j`, by soft thresholding and clipping."""
        cdef double scaled = self.diagonal[j] * self.x[j] - slope
        scaled -= clip_value(scaled, -self.thresholds[j], self.thresholds[j])
        return self.clip_to_bounds(j, scaled * self.inverse_diagonal[j])

    cdef inline double move_coordinate(
        self, Py_ssize_t j, double slope, double target
    ) noexcept nogil:
        """Set coordinate `j`, which has this `slope`, to `target`, and return the decrease."""
        cdef double previous = self.x[j]
        cdef double change = target - previous
        if change == 0:
            return 0
        self.x[j] = target
        self.update_image(self.image, j, change)
        return (
            -change * (slope + self.diagonal[j] * change / 2)
            - self.thresholds[j] * (fabs(target) - fabs(previous))
        )

    cdef inline bint is_active(self, Py_ssize_t j) noexcept nogil:
        # Bitwise operators avoid branches, which would be unpredictable here.
        cdef bint is_smooth = (self.x[j] != 0) | (self.thresholds[j] == 0)
        return is_smooth & (self.lower[j] < self.x[j]) & (self.x[j] < self.upper[j])

    cdef inline double find_breakpoint(self, Py_ssize_t j, double step) noexcept nogil:
        """Return the first kink or bound that coordinate `j` meets in the direction of `step`."""
        cdef double bound = self.upper[j] if step > 0 else self.lower[j]
        if self.thresholds[j] > 0 and self.x[j] * step < 0 and self.x[j] * bound <= 0:
            return 0
        return bound

    cdef inline void zero_coordinate(self, Direction *direction, Py_ssize_t j) noexcept nogil:
        if direction.x[j] != 0:
            self.update_image(direction.image, j, -direction.x[j])
            direction.x[j] = 0

    # These methods are the steps of an iteration. An `active_count` is the number of valid entries
    # of `active_coordinates`.

    cdef double sweep_coordinates(
        self, const Py_ssize_t *coordinates, Py_ssize_t count
    ) noexcept nogil:
        """Minimize over each of `coordinates` in turn, and return the decrease."""
        cdef Py_ssize_t i, j
        cdef double slope, target, decrease = 0
        for i in range(count):
            j = coordinates[i]
            slope = self.compute_slope(j)
            target = self.find_coordinate_minimum(j, slope)
            self.sweep_step.x[j] = target - self.x[j]
            decrease += self.move_coordinate(j, slope, target)
        return decrease

    cdef Py_ssize_t list_active_coordinates(self) noexcept nogil:
        """List the coordinates that are active or have just moved, and return their count."""
        cdef Py_ssize_t i, j, count = 0
        for i in range(self.size):
            j = self.sweep_order[i]
            # The next coordinate overwrites one that is not counted, which avoids a branch.
            self.active_coordinates[count] = j
            count += self.is_active(j) | (self.sweep_step.x[j] != 0) | (self.momentum.x[j] != 0)
        return count

    cdef double estimate_penalty_gap(self, Py_ssize_t active_count) noexcept nogil:
        """Estimate the certificate's penalty gap from the residuals that the last sweep removed.

        Under L1 alone, the largest relative residual scales the dual point, which costs that
        fraction of the penalty, and about its square times the objective.
        """
        cdef Py_ssize_t i, j
        cdef double residual, curvature, smooth_gap = 0, max_ratio = 0, l1_value = 0
        for i in range(active_count):
            j = self.active_coordinates[i]
            residual = self.diagonal[j] * fabs(self.sweep_step.x[j])
            if self.l2 == 0 and self.thresholds[j] > 0:
                max_ratio = max(max_ratio, residual / self.thresholds[j])
                l1_value += self.thresholds[j] * fabs(self.x[j])
            else:
                curvature = 2 * self.l2 * self.penalty_factors[j]
                if not curvature > 0:
                    curvature = ASSUMED_CURVATURE_FRACTION * self.diagonal[j]
                smooth_gap += residual * residual / curvature
        return smooth_gap + max_ratio * (l1_value + max_ratio * self.objective)

    cdef double try_projected_step(
        self, Py_ssize_t active_count, double length, double decrease
    ) noexcept nogil:
        """Move by `length` times the momentum, but stop each coordinate at its breakpoint.

        `decrease` is that of the step without breakpoints. Return the actual decrease if it is
        positive. Otherwise undo the step, and return 0.
        """
        cdef Py_ssize_t i, j
        cdef double projected
        memcpy(self.checkpoint.image, self.image, self.image_size * sizeof(double))
        self.combine_images(self.image, 1, self.momentum.image, length)
        for i in range(active_count):
            j = self.active_coordinates[i]
            self.checkpoint.x[j] = self.x[j]
            self.x[j] += length * self.momentum.x[j]
            projected = self.clip_to_bounds(j, self.x[j])
            if self.thresholds[j] > 0 and self.x[j] * self.checkpoint.x[j] < 0:
                # The coordinate has crossed its kink, beyond which the L1 term rises again.
                decrease -= 2 * self.thresholds[j] * fabs(self.x[j])
                if not projected * self.checkpoint.x[j] > 0:
                    projected = 0
            if projected != self.x[j]:
                decrease += self.move_coordinate(j, self.compute_slope(j), projected)
        if decrease > 0:
            return decrease
        memcpy(self.image, self.checkpoint.image, self.image_size * sizeof(double))
        for i in range(active_count):
            j = self.active_coordinates[i]
            self.x[j] = self.checkpoint.x[j]
        return 0

    cdef double take_conjugate_step(self, Py_ssize_t active_count) noexcept nogil:
        """Minimize over the steps a s + b m on the active set, and return the decrease.

        s is the last sweep and m is the momentum. The model's Hessian in their plane is
        [[ss, sm], [sm, mm]], and its gradient there is [s_slope, m_slope].
        """
        cdef Direction *s = &self.sweep_step
        cdef Direction *m = &self.momentum
        cdef Py_ssize_t i, j
        cdef double slope, s_slope = 0, m_slope = 0, ss = 0, sm = 0, mm = 0
        for i in range(active_count):
            j = self.active_coordinates[i]
            if not self.is_active(j):
                self.zero_coordinate(s, j)
                self.zero_coordinate(m, j)
            slope = self.compute_separable_slope(j) + self.compute_l1_slope(j)
            s_slope += slope * s.x[j]
            m_slope += slope * m.x[j]
            ss += self.damping[j] * s.x[j] * s.x[j]
            sm += self.damping[j] * s.x[j] * m.x[j]
            mm += self.damping[j] * m.x[j] * m.x[j]
        s_slope += self.compute_inner_product(s, self.image)
        m_slope += self.compute_inner_product(m, self.image)
        ss += self.compute_inner_product(s, s.image)
        sm += self.compute_inner_product(s, m.image)
        mm += self.compute_inner_product(m, m.image)

        cdef double a = 0, b = 0
        if ss > 0 and mm > 0 and (sm / ss) * (sm / mm) < 1 - MIN_SQUARED_SINE:
            b = (s_slope * sm / ss - m_slope) / (mm - sm / ss * sm)
        if ss > 0:
            a = clip_value(-(s_slope + b * sm) / ss, -MAX_STEP_COEFFICIENT, MAX_STEP_COEFFICIENT)
        b = clip_value(b, -MAX_STEP_COEFFICIENT, MAX_STEP_COEFFICIENT)
        combine_vectors(m.x, b, s.x, a, self.size)
        self.combine_images(m.image, b, s.image, a)

        cdef double curvature = a * a * ss + 2 * a * b * sm + b * b * mm
        cdef double length = 1, decrease = 0
        slope = a * s_slope + b * m_slope
        while slope < 0 and length > MIN_STEP_LENGTH:
            decrease = self.try_projected_step(
                active_count, length, -length * (slope + length * curvature / 2)
            )
            if decrease > 0:
                break
            length /= BACKTRACKING_FACTOR
        if decrease == 0:
            length = 0

        # The next momentum is the sweep plus the step that was taken.
        combine_vectors(m.x, length, s.x, 1, self.size)
        self.combine_images(m.image, length, s.image, 1)
        return decrease

    cdef void reset_image(self) noexcept nogil:
        """Fold the image into the gradient. A float32 image then has digits for smaller sweeps."""
        cdef Py_ssize_t j
        for j in range(self.size):
            self.gradient[j] += self.compute_image_slope(j)
        memset(self.image, 0, self.image_size * sizeof(double))

    cdef bint run_descent(
        self, double relative_tolerance, double absolute_tolerance, Py_ssize_t max_sweeps
    ) except -1 nogil:
        """Iterate, and return whether `x` reached the minimum within `max_sweeps`.

        Nash's rule truncates a step whose decrease exceeds `absolute_tolerance`: the sweep count
        times the last decrease estimates what remains. A smaller step may be the fit's last, so it
        continues until it can also serve as a dual point.
        """
        cdef Py_ssize_t active_count = 0, best_sweep = 0
        cdef double decrease, penalty_gap, best_gap = INFINITY, decrease_since_reset = 0
        cdef bint is_full_sweep, is_final_step, is_converged = False
        while self.sweep_count < max_sweeps:
            is_full_sweep = is_converged or self.sweep_count % FULL_SWEEP_INTERVAL == 0
            memcpy(self.sweep_step.image, self.image, self.image_size * sizeof(double))
            if is_full_sweep:
                decrease = self.sweep_coordinates(&self.sweep_order[0], self.size)
                active_count = self.list_active_coordinates()
            else:
                decrease = self.sweep_coordinates(&self.active_coordinates[0], active_count)
            penalty_gap = INFINITY
            if self.predicted_decrease + decrease <= absolute_tolerance:
                penalty_gap = self.estimate_penalty_gap(active_count)
            # The sweep's image is the change of `image` during the sweep.
            self.combine_images(self.sweep_step.image, -1, self.image, 1)
            decrease += self.take_conjugate_step(active_count)

            if should_search_pairs(self, self.predicted_decrease + decrease, absolute_tolerance):
                self.has_searched_pairs = True
                with gil:
                    self.find_collinear_pairs()
            if is_full_sweep:
                decrease += minimize_along_pairs(self)
            decrease += self.shift_groups()
            self.predicted_decrease += decrease
            self.sweep_count += 1

            is_final_step = self.predicted_decrease <= absolute_tolerance
            if is_final_step:
                if penalty_gap < best_gap / 2:
                    best_gap = penalty_gap
                    best_sweep = self.sweep_count
                is_converged = (
                    penalty_gap <= absolute_tolerance
                    or self.sweep_count > 2 * best_sweep + STAGNATION_SWEEPS
                )
            else:
                is_converged = (
                    self.sweep_count * decrease
                    <= TRUNCATION_FACTOR * relative_tolerance * self.predicted_decrease
                )
            # A dual point must also be optimal in the inactive coordinates.
            if is_converged and (is_full_sweep or not is_final_step):
                return True

            decrease_since_reset += decrease
            if decrease < IMAGE_RESET_FRACTION * decrease_since_reset:
                self.reset_image()
                decrease_since_reset = 0
        return False


include "gram.pxi"
include "columns.pxi"
include "sparse.pxi"
include "binary.pxi"
include "collinear_pairs.pxi"
