# Keeps each query's k nearest points, given rough inner products. Float32 builds only.
#
# Let a be a query and b a point, both less a common centre, and let the product's error be at most
# slack * |a| |b|. With score = a.b - (1 - slack) |b|^2 / 2, the squared distance lies between
#     (1 - slack) |a|^2 - 2 score     and that plus 2 slack (|a|^2 + |b|^2).
# A point that this cannot rule out has its distance computed in double precision from the
# differences. Ties go to the lower id, so the result does not depend on the order of visits.

cdef enum:
    EXACT_LANES = 8  # rows of doubles are padded with zeros to a multiple of this

cdef double UNDERFLOW = 1e-30  # covers squares that float32 loses
cdef double OVERFLOW = 1e30    # a longer query is not screened

cdef struct Query:
    const double* x     # where it is dense
    double squared_norm
    const RowData* rows  # where it is sparse
    Py_ssize_t row
    double factor
    double* distances   # squared and rising; infinite while unfilled
    Py_ssize_t* ids

ctypedef double (*Measure)(const void* points, const Query* query, Py_ssize_t point) noexcept nogil

cdef struct Screen:
    Py_ssize_t k
    double slack
    bint is_one_sided          # the products bound distances from below only
    Measure measure
    const void* points
    # The points being screened, and the rows of the product:
    Py_ssize_t first_point
    const real* half_lengths   # (1 - slack) |b|^2 / 2, padded with infinity
    double longest             # the largest |b|^2
    Query** queries
    const real* lengths        # |a|^2


cdef inline double squared_distance(const double* x, const double* y, Py_ssize_t n,
                                    bint skips_nan) noexcept nogil:
    cdef double totals[EXACT_LANES]
    cdef double gap
    cdef Py_ssize_t j, r
    for r in range(EXACT_LANES):
        totals[r] = 0
    for j from 0 <= j < n by EXACT_LANES:
        for r in range(EXACT_LANES):
            gap = x[j + r] - y[j + r]
            totals[r] += 0 if skips_nan and x[j + r] != x[j + r] else gap * gap
    return ((totals[0] + totals[4]) + (totals[2] + totals[6])
            + ((totals[1] + totals[5]) + (totals[3] + totals[7])))


cdef double distance_to_sparse(const double* x, double squared_norm, const RowData* rows,
                               Py_ssize_t row, double factor) noexcept nogil:
    """Squared, between a dense x and factor times a CSR row whose indices are sorted."""
    cdef Py_ssize_t entry, j, first = first_entry(rows, row), last = first_entry(rows, row + 1)
    cdef double shared = 0, rest = squared_norm, gap
    for entry in range(first, last):
        j = column_at(rows, entry)
        gap = x[j] - factor * value_at(rows, entry)
        shared += gap * gap
        rest -= x[j] * x[j]
    if shared + rest >= 1e-4 * squared_norm:
        return shared + max(rest, 0.0)
    # The subtraction lost too many digits: add up the other elements instead.
    entry = first
    for j in range(rows.n_columns):
        if entry < last and column_at(rows, entry) == j:
            entry += 1
        else:
            shared += x[j] * x[j]
    return shared


cdef inline void start_query(Query* query, double* distances, Py_ssize_t* ids,
                             Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t i
    query.distances, query.ids = distances, ids
    for i in range(k):
        distances[i], ids[i] = INFINITY, PY_SSIZE_T_MAX


cdef void offer(const Screen* s, Query* query, Py_ssize_t point) noexcept nogil:
    if point == query.ids[0]:
        return
    cdef double distance = s.measure(s.points, query, point)
    cdef Py_ssize_t place = s.k
    cdef double* distances = query.distances
    cdef Py_ssize_t* ids = query.ids
    while place and (distance < distances[place - 1]
                     or (distance == distances[place - 1] and point < ids[place - 1])):
        if place < s.k:
            distances[place], ids[place] = distances[place - 1], ids[place - 1]
        place -= 1
    if place < s.k:
        distances[place], ids[place] = distance, point


cdef inline real score_to_beat(const Screen* s, const Query* query, double length) noexcept nogil:
    # The last factor allows for rounding this bar itself to float32.
    return <real>(((1 - s.slack) * length - query.distances[s.k - 1] * 1.000001) / 2 - UNDERFLOW)


cdef void screen_run(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                     Py_ssize_t n) noexcept nogil:
    cdef const Screen* s = <Screen*>job
    cdef Query* query = s.queries[row]
    cdef const real* halves = s.half_lengths + column
    cdef Py_ssize_t j, lane, first = s.first_point + column
    cdef double length = s.lengths[row]
    if not length < OVERFLOW:
        for j in range(n):
            offer(s, query, first + j)
        return

    cdef real bar = score_to_beat(s, query, length), lowest_bar
    cdef unsigned flags
    cdef vec best = splat(-INFINITY), other = best
    for j from 0 <= j < n - LANES by 2 * LANES:
        best = larger(best, load(sums + j) - load(halves + j))
        other = larger(other, load(sums + j + LANES) - load(halves + j + LANES))
    j = (n - 1) // LANES * LANES
    best = larger(larger(best, other), load(sums + j) - load(halves + j))
    if not lane_flags(~less(best, splat(bar))):
        return

    if s.is_one_sided:  # the best score's distance at least makes the bar a high one
        lowest_bar = lane_max(best)
        for j from 0 <= j < n by LANES:
            flags = lane_flags(~less(load(sums + j) - load(halves + j), splat(lowest_bar)))
            if flags and j + lowest_flag(flags) < n:
                lane = j + lowest_flag(flags)
                offer(s, query, first + lane)
                sums[lane], bar = -INFINITY, score_to_beat(s, query, length)
                break
    elif s.k <= LANES:  # k of the lanes' best points set a bar before any distance is known
        for j in range(s.k - 1):
            best = choose(less(best, splat(lane_max(best))), best, splat(-INFINITY))
        lowest_bar = <real>(lane_max(best) - s.slack * (length + s.longest) - UNDERFLOW)
        bar = max(bar, lowest_bar)
    for j from 0 <= j < n by LANES:
        flags = lane_flags(~less(load(sums + j) - load(halves + j), splat(bar)))
        while flags:
            lane = j + lowest_flag(flags)
            flags &= flags - 1
            if lane < n and not sums[lane] - halves[lane] < bar:
                offer(s, query, first + lane)
                bar = max(bar, score_to_beat(s, query, length))


cdef double product_slack(Format format, Py_ssize_t depth) noexcept nogil:
    """A bound on a product's error, as a share of |a| |b|, with room for forming the scores."""
    cdef double rounding = (depth + 32) * 1.2e-7
    if format == INT16:  # each element is off by at most half a unit, on both sides
        return rounding + 1.01 * sqrt(min(depth, <Py_ssize_t>BLOCK_DEPTH)) / 32766
    return rounding


cdef check_results(Table queries, Py_ssize_t n_columns, Py_ssize_t n_points,
                   const double[:, ::1] distances, const Py_ssize_t[:, ::1] ids):
    if (queries.rows.n_columns != n_columns or not 1 <= ids.shape[1] <= n_points
            or not queries.rows.n_rows == ids.shape[0] == distances.shape[0]
            or ids.shape[1] != distances.shape[1]):
        raise ValueError("the queries and results do not match the index")
