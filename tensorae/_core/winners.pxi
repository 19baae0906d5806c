# A shortcut to the one nearest point, for short rows, on which screening.pxi's lists would cost
# more than the product. A row is settled if its best score is clear of the second by more than both
# could be off, or if its few rivals lie in other lanes. The rest are screened. Float32 builds only.

cdef enum:
    SHORT_ROW = 64  # columns, at most
    TAG = BLOCK_COLUMNS

cdef struct Podium:
    # Of one row's scores, lane by lane.
    real best[LANES]
    real second[LANES]   # any below the best by more than the margin may stand for none
    real columns[LANES]  # where the best one's vector begins

cdef struct Contest:
    Podium* podiums
    const real* margins


cdef void fill_podiums(void* job, real* scores, Py_ssize_t row, Py_ssize_t n_rows,
                       Py_ssize_t column, Py_ssize_t n) noexcept nogil:
    """In two passes, which need fewer comparisons than keeping the best two in one."""
    cdef Podium* podium
    cdef vec bests[TILE_ROWS]
    cdef vec bars[TILE_ROWS]
    cdef ivec tags[TILE_ROWS]
    cdef vec best, second, columns
    cdef ivec tag = splat_int(TAG)
    cdef Py_ssize_t r, j
    for r in range(TILE_ROWS):  # a short strip is filled up with its first row
        if r >= n_rows:
            memcpy(scores + r * SUMS_STRIDE, scores, round_up(n, LANES) * sizeof(real))
        bests[r] = load(scores + r * SUMS_STRIDE)
    for j from LANES <= j < n by LANES:
        for r in range(TILE_ROWS):
            bests[r] = larger(bests[r], load(scores + r * SUMS_STRIDE + j))
    # A score near the best adds its column and a TAG, so the sum tells how many there are.
    for r in range(TILE_ROWS):
        bars[r] = bests[r] - splat((<Contest*>job).margins[row + min(r, n_rows - 1)])
        tags[r] = splat_int(-TAG)
    for j from 0 <= j < n by LANES:
        for r in range(TILE_ROWS):
            tags[r] += tag & ~less(load(scores + r * SUMS_STRIDE + j), bars[r])
        tag += splat_int(LANES)
    for r in range(n_rows):
        podium, best = (<Contest*>job).podiums + row + r, bests[r]
        second = choose(less_int(tags[r], splat_int(TAG)), splat(-INFINITY), best)
        columns = to_reals(tags[r]) + splat(column)
        if column:
            columns = choose(less(load(podium.best), best), columns, load(podium.columns))
            second = larger(larger(second, load(podium.second)), smaller(best, load(podium.best)))
            best = larger(best, load(podium.best))
        store(podium.best, best)
        store(podium.second, second)
        store(podium.columns, columns)


cdef inline vec clear_winners(const Podium* podiums, Py_ssize_t n_rows, vec margins) noexcept nogil:
    """For each of up to LANES rows, the point that leads by more than its margin; else -1."""
    cdef vec bests[LANES]
    cdef vec seconds[LANES]
    cdef vec columns[LANES]
    cdef Py_ssize_t r
    for r in range(LANES):
        bests[r] = load(podiums[min(r, n_rows - 1)].best)
        seconds[r] = load(podiums[min(r, n_rows - 1)].second)
        columns[r] = load(podiums[min(r, n_rows - 1)].columns)
    transpose(bests)
    transpose(seconds)
    transpose(columns)
    cdef vec best = bests[0], second = seconds[0], winners = columns[0]
    for r in range(1, LANES):
        winners = choose(less(best, bests[r]), columns[r] + splat(r), winners)
        second = larger(larger(second, seconds[r]), smaller(best, bests[r]))
        best = larger(best, bests[r])
    return choose(less(second + margins, best), winners, splat(-1))


cdef inline Py_ssize_t nearest_rival(const IndexData* d, const Podium* podium, real margin,
                                     const double* x) noexcept nogil:
    """By measuring each point near the best; -1 if a lane has several."""
    cdef vec bar = splat(lane_max(load(podium.best)) - margin)
    cdef unsigned rivals = lane_flags(~less(load(podium.best), bar))
    cdef Py_ssize_t point, winner = -1
    cdef double distance, least = INFINITY
    if lane_flags(~less(load(podium.second), bar)):
        return -1
    while rivals:
        point = <Py_ssize_t>podium.columns[lowest_flag(rivals)] + lowest_flag(rivals)
        distance = squared_distance(x, d.points + point * d.exact_stride, d.n_columns, False)
        if distance < least or (distance == least and point < winner):
            least, winner = distance, point
        rivals &= rivals - 1
    return winner


cdef void find_clear_winners(const IndexData* d, const real* rows, const real* lengths,
                             Py_ssize_t n_rows, Podium* podiums, real* margins, real* winners,
                             real* scratch) noexcept nogil:
    """Of centred rows with those squared lengths, among the points of the only cell."""
    cdef Team team = alone(scratch)
    cdef Contest contest = Contest(podiums, margins)
    cdef Product p = new_product(0, n_rows, d.n_points, d.format, NULL, &contest)
    cdef Py_ssize_t i
    cdef vec sizes
    for i from 0 <= i < n_rows by LANES:
        sizes = load(lengths + i) + splat(d.cells.longest)
        sizes = choose(less(sizes, splat(OVERFLOW)), sizes, splat(INFINITY))
        store(margins + i, sizes * splat(1.001 * d.slack) + splat(2 * UNDERFLOW))
    add_term(&p, by_rows(rows, padded(d.n_columns)), by_rows(NULL, 0), d.n_columns)
    p.terms[0].packed, p.start, p.finish_strip = d.cells.packed, d.cells.start_scores, fill_podiums
    multiply(&team, &p, 1)
    for i from 0 <= i < n_rows by LANES:
        store(winners + i, clear_winners(podiums + i, n_rows - i, load(margins + i)))
