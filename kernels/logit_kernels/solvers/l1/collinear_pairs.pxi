# Pairs of nearly parallel sparse columns, such as two rare words that occur in the same rows. They
# stand in for the factor of gram.pxi, where a working set is too large for a matrix.
#
# The model has little curvature in the direction that raises one coefficient of such a pair and
# lowers the other, so coordinate descent converges slowly along it. A model searches for its pairs
# at most once. After each full sweep, it then takes an exact line search along each pair.

cdef enum:
    # A coordinate is paired with at most this many earlier ones, which bounds the cost of a sweep.
    MAX_PAIRS_PER_COORDINATE = 6
    # A sparse column whose curvature is spread over more rows is unlikely to be in a pair.
    MAX_PAIR_ROWS = 16

# Two columns are a pair if the cosine of their angle under H exceeds this in magnitude.
cdef double MIN_PAIR_COSINE = 0.95


cdef inline bint should_search_pairs(
    Quadratic model, double total_decrease, double absolute_tolerance
) noexcept nogil:
    """Return whether descent is slow enough, or near enough to the optimum, to repay a search."""
    return not model.has_searched_pairs and (
        model.sweep_count >= FULL_SWEEP_INTERVAL
        or total_decrease < PAIR_SEARCH_FACTOR * absolute_tolerance
    )


cdef int allocate_pairs(Quadratic model) except -1:
    cdef Py_ssize_t values_per_pair = sizeof(CollinearPair) // sizeof(double)
    cdef Py_ssize_t value_count = values_per_pair * MAX_PAIRS_PER_COORDINATE * model.size + 1
    model.pair_memory = np.empty(value_count)
    model.pairs = <CollinearPair *>get_values(model.pair_memory, value_count)
    return 0


cdef inline bint try_add_pair(
    Quadratic model, Py_ssize_t j, Py_ssize_t k, double hessian_entry
) noexcept nogil:
    """Record coordinates `j` and `k` if they are collinear, and return whether they are."""
    cdef double squared_cosine = (
        (hessian_entry / model.undamped_diagonal[j]) * (hessian_entry / model.undamped_diagonal[k])
    )
    if not squared_cosine > MIN_PAIR_COSINE**2:
        return False
    model.pairs[model.pair_count] = CollinearPair(j, k, hessian_entry)
    model.pair_count += 1
    return True


cdef struct RowSignature:
    # The row with the largest term of the column's curvature, or −1 if none has enough of it.
    Py_ssize_t dominant_row
    # These bit sets hold row indices modulo 64. A heavy row has so much of the column's curvature
    # that a column without it cannot be collinear.
    uint64_t rows
    uint64_t heavy_rows


cdef inline RowSignature compute_row_signature(SparseColumns model, Py_ssize_t j) noexcept nogil:
    cdef RowSignature signature = RowSignature(-1, 0, 0)
    cdef double term, max_term = model.undamped_diagonal[j] / MAX_PAIR_ROWS
    cdef double heavy_term = (1 - MIN_PAIR_COSINE**2) * model.undamped_diagonal[j]
    cdef uint64_t bit
    cdef int64_t e
    if model.stops[j] - model.starts[j] >= 2 * MAX_PAIR_ROWS:
        return signature
    for e in range(model.starts[j], model.stops[j]):
        term = model.multiply_entries(j, e, j, e)
        signature.dominant_row = select_index(
            term > max_term, model.rows[e], signature.dominant_row
        )
        max_term = max(max_term, term)
        bit = <uint64_t>1 << (model.rows[e] & 63)
        signature.rows |= bit
        signature.heavy_rows |= bit if term > heavy_term else 0
    return signature


cdef int find_sparse_pairs(SparseColumns model) except -1:
    """Test the short columns that share their dominant row, and have each other's heavy rows."""
    # The coordinates with the same dominant row form a linked list, from the latest to the first.
    cdef Py_ssize_t[::1] list_heads = np.full(model.row_count, -1)
    cdef Py_ssize_t[::1] list_links = np.empty(model.size, np.intp)
    cdef uint64_t[::1] rows, heavy_rows
    rows, heavy_rows = np.empty((2, model.size), np.uint64)
    cdef RowSignature signature
    cdef Py_ssize_t j, k, _attempt
    allocate_pairs(model)
    with nogil:
        for j in range(model.size):
            signature = compute_row_signature(model, j)
            if signature.dominant_row < 0:
                continue
            rows[j] = signature.rows
            heavy_rows[j] = signature.heavy_rows
            k = list_heads[signature.dominant_row]
            list_links[j] = k
            list_heads[signature.dominant_row] = j
            for _attempt in range(MAX_PAIRS_PER_COORDINATE):
                if k < 0:
                    break
                if not (heavy_rows[j] & ~rows[k] or heavy_rows[k] & ~rows[j]):
                    try_add_pair(model, j, k, model.compute_hessian_entry(j, k))
                k = list_links[k]
    return 0


cdef double minimize_along_pairs(Quadratic model) noexcept nogil:
    """Search along each active pair as far as the first breakpoint, and return the decrease.

    Coordinate k moves by `ratio` times the step of coordinate j, which keeps its own slope fixed.
    """
    cdef Py_ssize_t i, j, k
    cdef double entry, ratio, curvature, step, decrease = 0
    cdef double slope_j, slope_k, breakpoint_j, breakpoint_k, limit_j, limit_k, target_j, target_k
    for i in range(model.pair_count):
        j = model.pairs[i].j
        k = model.pairs[i].k
        if not (model.is_active(j) and model.is_active(k)):
            continue
        entry = model.pairs[i].hessian_entry
        ratio = -entry / model.diagonal[k]
        slope_j = model.compute_slope(j)
        slope_k = model.compute_slope(k)
        curvature = max(
            model.diagonal[j] + ratio * entry, MIN_CURVATURE_FRACTION * model.diagonal[j]
        )
        step = -(
            slope_j + model.compute_l1_slope(j) + ratio * (slope_k + model.compute_l1_slope(k))
        ) / curvature
        if step == 0:
            continue
        breakpoint_j = model.find_breakpoint(j, step)
        breakpoint_k = model.find_breakpoint(k, ratio * step)
        limit_j = (breakpoint_j - model.x[j]) / step
        limit_k = (breakpoint_k - model.x[k]) / (ratio * step)
        step *= min(1.0, limit_j, limit_k)
        # The coordinate that limits the step must equal its breakpoint without rounding error.
        target_j = breakpoint_j if limit_j <= min(1.0, limit_k) else model.x[j] + step
        target_k = breakpoint_k if limit_k <= min(1.0, limit_j) else model.x[k] + ratio * step
        decrease += model.move_coordinate(j, slope_j, target_j)
        decrease += model.move_coordinate(k, slope_k + entry * step, target_k)
    return decrease
