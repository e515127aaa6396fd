# cython: cdivision=True
# SIMD vectors of LANES values of `real`, the build's working precision. vectors.h defines them.
#
# The typedefs below only tell Cython to treat a `vec` as a number, so that it passes + - * / through
# to the C compiler, which applies them to each lane.

cdef extern from "simd/vectors.h" nogil:
    ctypedef double real
    ctypedef double vec
    ctypedef long bits  # This is a vector of integers that are as wide as `real`.
    const vec LANE_INDICES  # Lane i holds i.
    enum:
        IS_FLOAT32, LANES, VECTOR_BYTES, EXP_TERMS, LOG_TERMS, HAS_HALF_LOADS
    # These three are the constants of backends/polynomials.py.
    const real *EXP_COEFFICIENTS
    const real *LOG_COEFFICIENTS
    const real *LN2_PARTS

    vec splat(double x)  # Return `x` in every lane.
    real get_lane(vec v, int i)

    # No address needs to be aligned.
    vec load(const real *source)
    # Read only `count` values, from 1 to LANES, and set the other lanes to zero.
    vec load_first(const real *source, Py_ssize_t count)
    vec load_halves(const char *source)  # Widen LANES float16 values. It needs HAS_HALF_LOADS.
    void store(real *target, vec v)
    void add_widened(double *totals, vec v)  # Add lane i to totals[i].
    void prefetch(const void *address)  # An invalid address is harmless.

    # A `quad` has four float64 lanes in every build.
    ctypedef double quad
    const quad ZERO_QUAD
    quad load_quad(const void *source)
    quad gather_quad(const real *table, const void *indices)  # The four indices are uint32.
    quad keep_first_lanes(quad v, Py_ssize_t count)  # Set the lanes from `count`, 0 to 4, to zero.
    double sum_quad(quad v)

    # These operate on each lane's bit pattern.
    vec shift_bits_left(vec v, int count)
    vec shift_bits_right(vec v, int count)
    vec keep_bits(vec v, vec mask)
    vec clear_bits(vec v, vec mask)
    vec set_bits(vec v, vec mask)
    vec flip_bits(vec v, vec mask)

    # Return the even lanes (`first` is 0) or the odd lanes (`first` is 1) of `a`, then those of `b`.
    vec select_alternate_lanes(vec a, vec b, int first)
    # These add adjacent lanes of `a` and `b` within each half of an AVX2 vector, and then add the
    # halves, which takes fewer instructions than crossing them every time. Other builds define both
    # as `add_lane_pairs`.
    vec add_pairs_within_halves(vec a, vec b)
    vec add_halves(vec a, vec b)
    bits to_bits(vec integers)  # Convert each lane's value to an integer.
    vec permute_lanes(vec v, bits sources)  # Lane i of the result is lane sources[i] of `v`.
    # These compare `a` with `b` in each lane. A NaN selects `if_false`.
    vec select_if_less(vec a, vec b, vec if_true, vec if_false)
    vec select_if_equal(vec a, vec b, vec if_true, vec if_false)

    # These emit no instruction. They restrain the optimiser, for the reasons in vectors.h.
    void keep_in_register(vec v)
    void keep_address_in_register(const void *address)
    void keep_in_order(vec v)
    void prevent_inlining(const void *function)

cdef extern from *:
    # From this value to twice it, the ULP is 1, so adding it rounds a smaller number to an integer.
    const double INTEGER_THRESHOLD "(IS_FLOAT32 ? 0x1p23 : 0x1p52)"
    enum:
        # A sum keeps its documented accuracy if no term passes through more additions than this
        # before it reaches a compensated float64 total.
        MAX_SUM_DEPTH "(IS_FLOAT32 ? 16 : 64)"
        # The dense products add this many terms in one accumulator, and then start another.
        PARTIAL_SUM_TERMS "(IS_FLOAT32 ? 8 : 64)"


cdef inline vec add_lane_pairs(vec a, vec b) noexcept nogil:
    """Return the sums of the adjacent pairs of lanes of `a`, followed by those of `b`."""
    return select_alternate_lanes(a, b, 0) + select_alternate_lanes(a, b, 1)


cdef inline vec reduce_vectors(vec *vectors, int count) noexcept nogil:
    """Reduce `count` vectors to one by `add_lane_pairs`, overwriting them. `count` is a power of two.

    If `count` is LANES, lane t of the result is the sum of the lanes of vectors[t].
    """
    cdef int t
    while count > 1:
        count //= 2
        for t in range(count):
            vectors[t] = add_lane_pairs(vectors[2 * t], vectors[2 * t + 1])
    return vectors[0]


cdef inline vec sum_each_vector(const vec *vectors) noexcept nogil:
    """Return `reduce_vectors(vectors, LANES)`, whose lane t is the sum of the lanes of vectors[t]."""
    cdef vec sums[16]
    cdef int t, count = LANES
    for t in range(LANES):
        sums[t] = vectors[t]
    while count > 2:
        count //= 2
        for t in range(count):
            sums[t] = add_pairs_within_halves(sums[2 * t], sums[2 * t + 1])
    return add_halves(sums[0], sums[1])


cdef inline double sum_lanes(vec v) noexcept nogil:
    """Return the pairwise sum of the lanes of `v`, computed in float64."""
    cdef double sums[16]
    cdef int t, width = LANES // 2
    for t in range(LANES):
        sums[t] = get_lane(v, t)
    while width:
        for t in range(width):
            sums[t] += sums[t + width]
        width //= 2
    return sums[0]


cdef inline vec compute_lane_groups(int group_size) noexcept nogil:
    """Return the vector whose lane i holds i // group_size."""
    # The offsets of 0.5 make rounding to the nearest integer give the floor, without ties.
    cdef vec quotient = (LANE_INDICES + splat(0.5)) * splat(1.0 / group_size) - splat(0.5)
    return (quotient + splat(1.5 * INTEGER_THRESHOLD)) - splat(1.5 * INTEGER_THRESHOLD)


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t unit) noexcept nogil:
    return (count + unit - 1) // unit * unit
