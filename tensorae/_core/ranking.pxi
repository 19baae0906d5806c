# Each row's best tags: the votes of its nearest training rows, times a prior from elsewhere.

cdef enum:
    MOST_GROUPS = 256  # vectors of them

cdef struct Best:
    # The `size` best so far, as a heap with the worst on top. Ties go to the lower id.
    Py_ssize_t size, capacity
    real* values
    Py_ssize_t* ids

cdef struct RankerData:
    SparseRows by_tag      # a query's tags times this give its similarity to each training row
    SparseRows tags        # each training row's tags; a value is the weight of the row's vote
    const real* log_bias   # of each tag
    Py_ssize_t n_rows, n_tags, n_neighbours
    real sharpness, floor, prior_power

cdef struct RankingJob:
    const RankerData* ranker
    const RowData* queries
    const real* priors     # NULL if there are none
    Py_ssize_t n
    real* scores
    Py_ssize_t* ids


cdef inline bint is_worse(real value, Py_ssize_t id, real rival, Py_ssize_t its_id) noexcept nogil:
    return (value < rival) | ((value == rival) & (id > its_id))


cdef void sink(Best* best, real value, Py_ssize_t id) noexcept nogil:
    """Put this in the place of the worst."""
    cdef Py_ssize_t place = 0, child = 1
    while child < best.size:
        if child + 1 < best.size:
            child += is_worse(best.values[child + 1], best.ids[child + 1], best.values[child],
                              best.ids[child])
        if not is_worse(best.values[child], best.ids[child], value, id):
            break
        best.values[place], best.ids[place] = best.values[child], best.ids[child]
        place, child = child, 2 * child + 1
    best.values[place], best.ids[place] = value, id


cdef real bar_for_best(const real* values, Py_ssize_t n, Py_ssize_t k, real floor) noexcept nogil:
    """A level that k values exceed, and not many more; or the floor. n is padded.

    It is found by bisection among the maxima of a few times k groups.
    """
    cdef vec maxima[MOST_GROUPS]
    cdef Py_ssize_t n_vectors = max(4, ceil_div(3 * k, LANES)), v, j
    if n_vectors > MOST_GROUPS or n < 2 * n_vectors * LANES:
        return floor
    cdef vec lowest = splat(INFINITY), highest = splat(floor), counts
    memcpy(maxima, values, n_vectors * sizeof(vec))
    for j from 0 <= j < n by n_vectors * LANES:
        for v in range(min(n_vectors, (n - j) // LANES)):
            maxima[v] = larger(load(values + j + v * LANES), maxima[v])
    for v in range(n_vectors):
        lowest, highest = smaller(maxima[v], lowest), larger(maxima[v], highest)
    cdef real low = max(floor, -lane_max(-lowest)), high = lane_max(highest), middle
    for _ in range(8):
        middle, counts = (low + high) / 2, splat(0)
        for v in range(n_vectors):
            counts += keep(less(splat(middle), maxima[v]), splat(1))
        if lane_sum(counts) >= k:
            floor = low = middle
        else:
            high = middle
    return floor


cdef void keep_best(Best* best, const real* values, Py_ssize_t n, real floor) noexcept nogil:
    """The best values above the floor, and then the floor with id -1; n is padded."""
    cdef Py_ssize_t j, id
    cdef uint64_t flags
    best.size, floor = best.capacity, bar_for_best(values, n, best.capacity, floor)
    for j in range(best.size):
        best.values[j], best.ids[j] = floor, -1
    for j from 0 <= j < n by LANES:
        flags = lane_flags(less(splat(best.values[0]), load(values + j)))
        while flags:
            id = j + lowest_flag(flags)
            flags &= flags - 1
            if values[id] > best.values[0]:
                sink(best, values[id], id)


cdef void put_best_first(Best* best) noexcept nogil:
    cdef Py_ssize_t id
    cdef real value
    while best.size > 1:
        best.size -= 1
        value, id = best.values[best.size], best.ids[best.size]
        best.values[best.size], best.ids[best.size] = best.values[0], best.ids[0]
        sink(best, value, id)


cdef void add_sparse_row(SparseRows rows, Py_ssize_t row, real factor, real* out) noexcept nogil:
    cdef Py_ssize_t entry
    for entry in range(rows.starts[row], rows.starts[row + 1]):
        out[rows.indices[entry]] += factor * rows.values[entry]


cdef real collect_votes(const RankerData* r, const RowData* queries, Py_ssize_t row, Best* nearest,
                        real* similarities, real* votes) noexcept nogil:
    """Add up the neighbours' tags; returns the factor that makes those votes shares."""
    cdef Py_ssize_t entry, i, neighbour
    cdef real weight, highest = 0, total = 0
    memset(similarities, 0, padded(r.n_rows) * sizeof(real))
    for entry in range(first_entry(queries, row), first_entry(queries, row + 1)):
        add_sparse_row(r.by_tag, column_at(queries, entry), 1, similarities)
    keep_best(nearest, similarities, padded(r.n_rows), 0)
    for i in range(nearest.capacity):
        highest = max(highest, nearest.values[i])
    for i in range(nearest.capacity):
        neighbour = nearest.ids[i]
        if neighbour < 0 or r.tags.starts[neighbour] == r.tags.starts[neighbour + 1]:
            continue
        weight = <real>pow(nearest.values[i] / highest, r.sharpness)
        total += weight * r.tags.values[r.tags.starts[neighbour]]
        add_sparse_row(r.tags, neighbour, weight, votes)
    return 1 / total if total else 0


cdef void rank_rows(void* job_pointer, Py_ssize_t first, Py_ssize_t last,
                    real* scratch) noexcept nogil:
    cdef const RankingJob* job = <RankingJob*>job_pointer
    cdef const RankerData* r = job.ranker
    cdef Py_ssize_t row, j, stride = padded(r.n_tags), room = padded(r.n_neighbours)
    cdef Best best, nearest = Best(0, r.n_neighbours, scratch + 2 * room, <Py_ssize_t*>scratch)
    cdef real* scores = nearest.values + room
    cdef real* prior = scores + stride
    cdef real share = 0
    cdef vec score, floor = splat(r.floor), power = splat(r.prior_power)
    memset(prior, 0, stride * sizeof(real))
    for row in range(first, last):
        memset(scores, 0, stride * sizeof(real))
        if r.n_neighbours:
            share = collect_votes(r, job.queries, row, &nearest, prior + stride, scores)
        if job.priors:
            memcpy(prior, job.priors + row * r.n_tags, r.n_tags * sizeof(real))
        for j from 0 <= j < stride by LANES:
            score = load(r.log_bias + j)
            if r.n_neighbours:
                score += vector_log(load(scores + j) * splat(share) + floor)
            if job.priors:
                score += power * vector_log(larger(splat(0), load(prior + j)) + floor)
            store(scores + j, score)
        for j in range(first_entry(job.queries, row), first_entry(job.queries, row + 1)):
            scores[column_at(job.queries, j)] = -INFINITY
        best = Best(0, job.n, job.scores + row * job.n, job.ids + row * job.n)
        keep_best(&best, scores, stride, -INFINITY)
        put_best_first(&best)


cdef class Ranker:
    """log score = log(votes + floor) + prior_power log(prior + floor) + log_bias.

    A neighbour votes with its similarity to the power `sharpness`. Any number of threads may rank.
    """

    cdef RankerData data
    cdef Arena arena
    cdef object owners

    def __cinit__(self, SparseMatrix by_tag not None, SparseMatrix tags not None,
                  const real[::1] log_bias not None, Py_ssize_t n_neighbours, double sharpness,
                  double floor, double prior_power):
        cdef Py_ssize_t j, n_tags = tags.n_columns
        if (by_tag.n_rows != n_tags or by_tag.n_columns != tags.n_rows
                or log_bias.shape[0] != n_tags or not 0 <= n_neighbours <= tags.n_rows):
            raise ValueError("The model is damaged: its tables do not match.")
        self.arena, self.owners = Arena(), (by_tag, tags)
        cdef real* bias = self.arena.reals(padded(n_tags))
        for j in range(padded(n_tags)):
            bias[j] = log_bias[j] if j < n_tags else -INFINITY
        self.data = RankerData(by_tag.rows, tags.rows, bias, tags.n_rows, n_tags, n_neighbours,
                               <real>sharpness, <real>floor, <real>prior_power)

    def rank(self, Table queries not None, const real[:, ::1] priors, real[:, ::1] scores not None,
             Py_ssize_t[:, ::1] ids not None, int n_threads):
        """Fill in each CSR row's best log scores and their tags, among the tags it lacks."""
        cdef const RankerData* r = &self.data
        cdef Py_ssize_t n_rows = queries.rows.n_rows, n = ids.shape[1]
        if (not queries.rows.starts or queries.rows.n_columns != r.n_tags or min(n, n_rows) < 1
                or not scores.shape[0] == ids.shape[0] == n_rows or scores.shape[1] != n
                or (priors is not None
                    and (priors.shape[0] != n_rows or priors.shape[1] != r.n_tags))):
            raise ValueError("the arrays do not match the ranker")
        cdef RankingJob job = RankingJob(r, &queries.rows, NULL, n, &scores[0, 0], &ids[0, 0])
        if priors is not None:
            job.priors = &priors[0, 0]
        cdef Arena arena = Arena()
        cdef Team team = new_team(
            arena, n_threads, 3 * padded(r.n_neighbours) + 2 * padded(r.n_tags) + padded(r.n_rows))
        with nogil:
            run_ranges(&team, rank_rows, &job, 0, n_rows, 1, 4.0 * r.n_rows + 50.0 * r.n_tags)
