# Keeps each query's k nearest points, given rough inner products. Float32 builds only.
#
# Let a be a query and b a point, both less a common centre, and let the product's error be at most
# slack * |a| |b|. With score = a.b - (1 - slack) |b|^2 / 2, the squared distance lies between
#     a floor of (1 - slack) |a|^2 - 2 score     and a ceiling of that plus 2 slack (|a|^2 + |b|^2).
# A point waits as long as its floor is not above the k-th lowest ceiling. Those that are left at
# the end are measured in double precision. Ties go to the lower id, so the result does not depend
# on the order of visits.

cdef enum:
    SCAN = 4 * LANES  # scores that are looked at together

cdef double UNDERFLOW = 1e-30  # covers squares that float32 loses
cdef double OVERFLOW = 1e30    # longer rows are not screened

cdef struct Candidate:
    real floor
    int32_t point

cdef struct Query:
    Py_ssize_t row, n_waiting
    real* ceilings      # the k lowest, rising, after one of minus infinity
    Candidate* waiting

cdef struct Results:
    # For each row, the k nearest of the points that were measured.
    const RowData* rows
    double factor       # brings the rows to the points' scale
    double unit         # of the distances, in the end
    Py_ssize_t k
    bint needs_distances
    double* distances   # squared until the query ends, and infinite while unfilled
    Py_ssize_t* ids
    bint has_failed     # a row found nothing at a finite distance

cdef struct Screen

ctypedef double (*Measure)(const Screen* screen, Py_ssize_t row, Py_ssize_t point) noexcept nogil

cdef struct Screen:
    Results* results
    double slack
    bint is_one_sided          # the products give floors only
    Measure measure
    const void* points
    double* x                  # the row that is being measured, dense and padded with zeros
    bint must_read_x
    double squared_norm        # of x, for sparse points
    # The points being screened, and the rows of the product:
    Py_ssize_t first_point
    const real* start_scores   # -(1 - slack) |b|^2 / 2, padded with minus infinity
    double longest             # the largest |b|^2
    Query** queries
    const real* lengths        # |a|^2


cdef tuple new_results(Results* results, Table queries, Py_ssize_t k, Py_ssize_t n_points,
                       Py_ssize_t n_columns):
    """Point the results at those rows, and at the arrays that this returns."""
    if queries.rows.n_columns != n_columns or not 1 <= k <= n_points < 2**31:
        raise ValueError("the queries do not match the index")
    shape = queries.rows.n_rows, k
    distances, ids = np.empty(shape), np.empty(shape, np.intp)
    results.rows, results.k, results.has_failed = &queries.rows, k, False
    results.distances, results.ids = <double*>address_of(distances), <Py_ssize_t*>address_of(ids)
    return distances, ids


cdef double product_slack(Format format, Py_ssize_t depth) noexcept nogil:
    """A bound on a product's error, as a share of |a| |b|, with room for forming the scores."""
    cdef double rounding = (depth + 32) * 1.2e-7
    if format == INT16:  # each element is off by at most half a unit, on both sides
        return rounding + 1.01 * sqrt(min(depth, <Py_ssize_t>BLOCK_DEPTH)) / 32766
    return rounding


cdef inline Py_ssize_t most_waiting(Py_ssize_t k) noexcept nogil:
    return 2 * k + 8


cdef inline Py_ssize_t query_size(Py_ssize_t k) noexcept nogil:
    """The reals that one query's lists take."""
    return 2 + round_up(k, LANES) + 2 * most_waiting(k)


cdef inline void start_query(Query* query, const Results* results, Py_ssize_t row,
                             real* room) noexcept nogil:
    cdef Py_ssize_t i, k = results.k
    query[0] = Query(row, 0, room + 2, <Candidate*>(room + 2 + round_up(k, LANES)))
    room[1] = -INFINITY
    for i from 0 <= i < k by LANES:
        store(query.ceilings + i, splat(INFINITY))
    for i in range(row * k, row * k + k):
        results.distances[i], results.ids[i] = INFINITY, PY_SSIZE_T_MAX


cdef inline real radius_of(const Screen* s, const Query* query) noexcept nogil:
    """Squared: k points are known to lie within it."""
    return query.ceilings[s.results.k - 1]


cdef inline void drop_far_points(const Screen* s, Query* query) noexcept nogil:
    cdef Py_ssize_t i, n = 0
    cdef real radius = radius_of(s, query)
    for i in range(query.n_waiting):
        query.waiting[n] = query.waiting[i]
        n += not query.waiting[i].floor > radius
    query.n_waiting = n


cdef void measure_waiting(const Screen* s, Query* query) noexcept nogil:
    cdef const Results* results = s.results
    cdef Py_ssize_t i, place, point, k = results.k
    cdef double* distances = results.distances + query.row * k
    cdef Py_ssize_t* ids = results.ids + query.row * k
    cdef double distance
    if s.must_read_x and query.n_waiting:
        read_scaled(results.rows, query.row, 1, uniform_scaling(results.factor), s.x, 0)
    for i in range(query.n_waiting):
        if query.waiting[i].floor > distances[k - 1]:
            continue
        point, place = query.waiting[i].point, k
        distance = s.measure(s, query.row, point)
        while place and (distance < distances[place - 1]
                         or (distance == distances[place - 1] and point < ids[place - 1])):
            if place < k:
                distances[place], ids[place] = distances[place - 1], ids[place - 1]
            place -= 1
        if place < k:
            distances[place], ids[place] = distance, point
    query.n_waiting = 0
    for i in range(k):
        query.ceilings[i] = min(query.ceilings[i], <real>(distances[i] * 1.000001 + UNDERFLOW))


cdef inline void let_wait(const Screen* s, Query* query, Py_ssize_t point, real floor,
                          real ceiling) noexcept nogil:
    cdef Py_ssize_t k = s.results.k, i
    cdef real* ceilings = query.ceilings
    for i in range(ceil_div(k, LANES) - 1, -1, -1):  # an insertion without branches
        store(ceilings + i * LANES, smaller(
            load(ceilings + i * LANES), larger(load(ceilings + i * LANES - 1), splat(ceiling))))
    query.waiting[query.n_waiting] = Candidate(floor, <int32_t>point)
    query.n_waiting += 1
    if query.n_waiting == most_waiting(k):
        drop_far_points(s, query)
        if 4 * query.n_waiting > 3 * most_waiting(k):
            measure_waiting(s, query)


cdef void end_query(const Screen* s, Query* query) noexcept nogil:
    cdef Results* results = s.results
    cdef Py_ssize_t i, k = results.k
    cdef double* distances = results.distances + query.row * k
    drop_far_points(s, query)
    if (not results.needs_distances and query.n_waiting == k and distances[0] == INFINITY
            and radius_of(s, query) < INFINITY):
        for i in range(k):
            results.ids[query.row * k + i] = query.waiting[i].point
        return
    measure_waiting(s, query)
    if not distances[k - 1] < INFINITY:
        results.has_failed = True
    for i in range(k):
        distances[i] = sqrt(distances[i]) * results.unit


cdef inline real score_to_beat(const Screen* s, const Query* query, double length) noexcept nogil:
    return <real>(((1 - s.slack) * length - radius_of(s, query)) / 2 - UNDERFLOW)


cdef inline vec largest_of_scan(const vec* scores) noexcept nogil:
    return larger(larger(scores[0], scores[1]), larger(scores[2], scores[3]))


cdef real kth_largest(const vec* scores, Py_ssize_t k) noexcept nogil:
    """Of SCAN scores: the least of those that fewer than k exceed."""
    if k == 1:
        return lane_max(largest_of_scan(scores))
    cdef ivec n_above[4]
    cdef vec negated = splat(-INFINITY)
    cdef int i, v
    for v in range(4):
        n_above[v] = splat_int(0)
    for i in range(SCAN):
        for v in range(4):
            n_above[v] -= less(scores[v], splat((<const real*>scores)[i]))
    for v in range(4):
        negated = larger(negated, choose(less_int(n_above[v], splat_int(k)), -scores[v], negated))
    return -lane_max(negated)


cdef inline uint64_t scans_from(real bar, const real* scores, Py_ssize_t n) noexcept nogil:
    """A flag for each of the first 64 scans that has a score not below the bar."""
    cdef vec some[4]
    cdef uint64_t flags = 0
    cdef int scan, v
    for scan in range(min(64, ceil_div(n, SCAN))):
        for v in range(4):
            some[v] = load(scores + scan * SCAN + v * LANES)
        flags |= <uint64_t>(lane_flags(~less(largest_of_scan(some), splat(bar))) != 0) << scan
    return flags


cdef inline uint64_t scores_from(real bar, const real* scores) noexcept nogil:
    """A flag for each of SCAN scores that is not below the bar."""
    cdef uint64_t flags = 0
    cdef int v
    for v in range(4):
        flags |= <uint64_t>lane_flags(~less(load(scores + v * LANES), splat(bar))) << (v * LANES)
    return flags


cdef inline real first_bar(const Screen* s, real* scores, Py_ssize_t row, Py_ssize_t column,
                           Py_ssize_t n) noexcept nogil:
    """What a point must score to be worth a look; infinity if there is no more to do."""
    cdef Query* query = s.queries[row]
    cdef Py_ssize_t j, v, lane, k = s.results.k
    cdef double length = s.lengths[row]
    if not length + s.longest < OVERFLOW:
        for j in range(n):
            let_wait(s, query, s.first_point + column + j, -INFINITY, INFINITY)
        return INFINITY
    for j from round_up(n, LANES) <= j < round_up(n, SCAN) by LANES:
        store(scores + j, splat(-INFINITY))

    cdef real bar = score_to_beat(s, query, length), high
    cdef vec best[4]
    if k <= 2 or (k <= SCAN and bar == -INFINITY):  # the lanes' best points raise the bar at once
        for v in range(4):
            best[v] = load(scores + v * LANES)
        for j from SCAN <= j < n by SCAN:
            for v in range(4):
                best[v] = larger(best[v], load(scores + j + v * LANES))
        if not lane_flags(~less(largest_of_scan(best), splat(bar))):
            return INFINITY
        high = kth_largest(best, k)
        if s.is_one_sided:
            lane = 0
            while not scores_from(high, scores + lane):
                lane += SCAN
            lane += lowest_flag(scores_from(high, scores + lane))
            let_wait(s, query, s.first_point + column + lane, -INFINITY, INFINITY)
            measure_waiting(s, query)
            scores[lane], bar = -INFINITY, score_to_beat(s, query, length)
        else:
            bar = max(bar, <real>(high - s.slack * (length + s.longest) - UNDERFLOW))
    return max(bar, <real>(-OVERFLOW * 1e3))  # above the padding


cdef inline void let_scans_wait(const Screen* s, const real* scores, uint64_t scans, real bar,
                                Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    cdef Query* query = s.queries[row]
    cdef double length = s.lengths[row], per_start_score = -4 * s.slack / (1 - s.slack)
    cdef double floor, width
    cdef Py_ssize_t j, lane
    cdef uint64_t flags
    while scans:
        j = lowest_flag(scans) * SCAN
        scans, flags = scans & (scans - 1), scores_from(bar, scores + j)
        while flags:
            lane, flags = j + lowest_flag(flags), flags & (flags - 1)
            floor = (1 - s.slack) * length - 2 * scores[lane] - UNDERFLOW
            width = 2 * s.slack * length + per_start_score * s.start_scores[column + lane]
            let_wait(s, query, s.first_point + column + lane, <real>floor,
                     INFINITY if s.is_one_sided else <real>(floor + width + 2 * UNDERFLOW))
        if scans:
            bar = max(bar, score_to_beat(s, query, length))


cdef void screen_rows(void* job, real* scores, Py_ssize_t row, Py_ssize_t n_rows, Py_ssize_t column,
                      Py_ssize_t n) noexcept nogil:
    """The scores have room for a whole number of scans. The rows overlap each other's waits."""
    cdef const Screen* s = <Screen*>job
    cdef real bars[TILE_ROWS]
    cdef uint64_t scans[TILE_ROWS]
    cdef Py_ssize_t start, r
    for r in range(n_rows):
        bars[r] = first_bar(s, scores + r * SUMS_STRIDE, row + r, column, n)
    for start from 0 <= start < n by 64 * SCAN:
        for r in range(n_rows):
            if start:
                bars[r] = max(bars[r], score_to_beat(s, s.queries[row + r], s.lengths[row + r]))
            scans[r] = 0
            if bars[r] < INFINITY:
                scans[r] = scans_from(bars[r], scores + r * SUMS_STRIDE + start, n - start)
        for r in range(n_rows):
            if scans[r]:
                let_scans_wait(s, scores + r * SUMS_STRIDE + start, scans[r], bars[r], row + r,
                               column + start)
