# A diffusion map's links, and its step from a new row. Float64 builds only.

# A link never weighs less than exp(-this), so that an outlier keeps its neighbours.
cdef double LONGEST_LINK = 30

cdef struct Neighbours:
    # Each row's nearest nodes, and the widths of the Gaussians about rows and nodes.
    const double* distances
    const Py_ssize_t* ids
    Py_ssize_t k
    const double* widths
    const double* node_widths

cdef struct LinkJob:
    Neighbours near
    double* weights
    uint8_t* is_mutual

cdef struct BalanceJob:
    SparseRows links
    const double* copies
    double alpha
    double* pulls
    double* outflows
    double* ends
    double* values

cdef struct StepJob:
    Neighbours near
    const double* pulls
    const Py_ssize_t* samples
    const double* embedding
    const double* gains
    Py_ssize_t n_components
    double* out


cdef Neighbours neighbours_in(const double[:, ::1] distances, const Py_ssize_t[:, ::1] ids,
                              const double[::1] widths, const double[::1] node_widths) except *:
    cdef Py_ssize_t i, k = ids.shape[1]
    if (IS_FLOAT32 or not 0 < len(ids) == len(distances) == len(widths)
            or not 0 < k == distances.shape[1]):
        raise ValueError("the arrays do not match")
    cdef Neighbours near = Neighbours(&distances[0, 0], &ids[0, 0], k, &widths[0], &node_widths[0])
    for i in range(ids.shape[0] * k):
        if not 0 <= near.ids[i] < node_widths.shape[0]:
            raise ValueError("a node number is out of range")
    return near


cdef inline double link_weight(double distance, double width, double other_width) noexcept nogil:
    return exp(-min(LONGEST_LINK, (distance / width) * (distance / other_width)))


cdef void weigh_links(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef LinkJob* links = <LinkJob*>job
    cdef Neighbours near = links.near
    cdef Py_ssize_t i, at, j, back, place, k = near.k
    cdef double distance
    for i in range(first, last):
        for at in range(i * k, i * k + k):
            j, distance, place = near.ids[at], near.distances[at], 0
            for back in range(j * k, j * k + k):
                place += (near.ids[back] == i) * (back + 1)
            links.is_mutual[at] = 0 < place <= j * k + k
            if links.is_mutual[at]:  # the two ends may have rounded differently
                distance = min(distance, near.distances[place - 1])
            links.weights[at] = link_weight(distance, near.widths[i], near.widths[j])


def link_neighbours(const double[:, ::1] distances, const Py_ssize_t[:, ::1] ids,
                    const double[::1] widths, int n_threads):
    """The values, indices and starts of the symmetric CSR table that links each node to those."""
    cdef Py_ssize_t n = ids.shape[0], k = ids.shape[1], i, j, at
    cdef Arena arena = Arena()
    cdef LinkJob job = LinkJob(neighbours_in(distances, ids, widths, widths),
                               <double*>arena.take(n * k, sizeof(double)),
                               <uint8_t*>arena.take(n * k, 1))
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        run_ranges(&team, weigh_links, &job, 0, n, 1, 10 * k * ELEMENT_COST)

    # A row has its own links, and then those that only others have to it.
    cdef const Py_ssize_t* others = job.near.ids
    cdef Py_ssize_t[::1] ends = np.full(n, k)
    for at in range(n * k):
        ends[others[at]] += not job.is_mutual[at]
    starts = np.append(0, np.cumsum(ends))
    table = np.empty(starts[n]), np.empty(starts[n], np.int32), starts
    cdef double[::1] values = table[0]
    cdef int32_t[::1] indices = table[1]
    ends = starts[:n] + k
    for i in range(n):
        for j in range(k):
            values[ends[i] - k + j], indices[ends[i] - k + j] = job.weights[i * k + j], ids[i, j]
    for i in range(n):
        for at in range(i * k, i * k + k):
            if not job.is_mutual[at]:
                j = others[at]
                values[ends[j]], indices[ends[j]] = job.weights[at], i
                ends[j] += 1
    return table


cdef void find_pulls(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef BalanceJob b = (<BalanceJob*>job)[0]
    cdef Py_ssize_t i
    for i in range(first, last):
        b.pulls[i] = b.copies[i] / pow(linked_sum(b.links, i, b.copies), b.alpha)


cdef void find_outflows(void* job, Py_ssize_t first, Py_ssize_t last,
                        real* _scratch) noexcept nogil:
    cdef BalanceJob b = (<BalanceJob*>job)[0]
    cdef Py_ssize_t i
    for i in range(first, last):
        b.outflows[i] = linked_sum(b.links, i, b.pulls)
        b.ends[i] = sqrt(b.pulls[i] / b.outflows[i])


cdef void scale_links(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef BalanceJob b = (<BalanceJob*>job)[0]
    cdef Py_ssize_t i, entry
    for i in range(first, last):
        for entry in range(b.links.starts[i], b.links.starts[i + 1]):
            b.values[entry] = b.ends[i] * b.ends[b.links.indices[entry]] * b.links.values[entry]


cdef inline double linked_sum(SparseRows links, Py_ssize_t i, const double* x) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t entry
    for entry in range(links.starts[i], links.starts[i + 1]):
        total += links.values[entry] * x[links.indices[entry]]
    return total


def balance_links(SparseMatrix links not None, const double[::1] copies, double alpha,
                  int n_threads):
    """The walk goes from i to j with the chance links[i, j] * pulls[j] / outflows[i].

    Returns pulls, outflows, and the values of the symmetric matrix that has the walk's spectrum.
    """
    cdef Py_ssize_t n = links.n_rows, n_links = links.rows.starts[n]
    if not n == links.n_columns == copies.shape[0]:
        raise ValueError("the arrays do not match")
    pulls, outflows, ends, values = np.empty(n), np.empty(n), np.empty(n), np.empty(n_links)
    cdef BalanceJob job = BalanceJob(
        links.rows, &copies[0], alpha, <double*>address_of(pulls), <double*>address_of(outflows),
        <double*>address_of(ends), <double*>address_of(values))
    cdef Team team = Team(n_threads, NULL, 0)
    cdef double cost = <double>n_links / n * ELEMENT_COST
    with nogil:
        run_ranges(&team, find_pulls, &job, 0, n, 1, cost)
        run_ranges(&team, find_outflows, &job, 0, n, 1, cost)
        run_ranges(&team, scale_links, &job, 0, n, 1, cost)
    return pulls, outflows, values


cdef void step_from_rows(void* job, Py_ssize_t first, Py_ssize_t last,
                         real* _scratch) noexcept nogil:
    cdef StepJob s = (<StepJob*>job)[0]
    cdef Py_ssize_t i, at, c, node, k = s.near.k, n = s.n_components
    cdef const double* place
    cdef double* out
    cdef double weight, total, nearness
    for i in range(first, last):
        out, total = <double*>memset(s.out + i * n, 0, n * sizeof(double)), 0
        for at in range(i * k, i * k + k):
            node = s.near.ids[at]
            weight = s.pulls[node] * link_weight(
                s.near.distances[at], s.near.widths[i], s.near.node_widths[node])
            place, total = s.embedding + s.samples[node] * n, total + weight
            for c in range(n):
                out[c] += weight * place[c]
        nearness = 1 - s.near.distances[i * k] / max(s.near.distances[i * k + 1], 1e-300)
        nearness *= nearness
        place, weight = s.embedding + s.samples[s.near.ids[i * k]] * n, (1 - nearness) / total
        for c in range(n):
            out[c] = nearness * place[c] + weight * out[c] * s.gains[c]


cdef class Walk:
    """A fitted walk. Node i pulls by pulls[i], and lies at embedding[samples[i]]."""

    cdef const double[::1] widths, pulls, gains
    cdef const Py_ssize_t[::1] samples
    cdef const double[:, ::1] embedding

    def __cinit__(self, widths, pulls, samples, embedding, gains):
        self.widths, self.pulls, self.samples = widths, pulls, samples.copy()
        self.embedding, self.gains = embedding, gains
        if (not len(widths) == len(pulls) == len(samples) or len(gains) != embedding.shape[1]
                or not 0 <= samples.min() <= samples.max() < len(embedding)):
            raise ValueError("The model is damaged: its nodes do not match its embedding.")

    def step(self, const double[:, ::1] distances, const Py_ssize_t[:, ::1] ids,
             const double[::1] widths, double[:, ::1] out, int n_threads):
        """The gains times the mean place after one step, blended with a node that is very near."""
        cdef Py_ssize_t n = self.gains.shape[0]
        if ids.shape[1] < 2 or out.shape[0] != ids.shape[0] or out.shape[1] != n:
            raise ValueError("the arrays do not match")
        cdef StepJob job = StepJob(
            neighbours_in(distances, ids, widths, self.widths), &self.pulls[0], &self.samples[0],
            &self.embedding[0, 0], &self.gains[0], n, &out[0, 0])
        cdef double cost = ids.shape[1] * (n + 10) * ELEMENT_COST
        cdef Team team = Team(n_threads, NULL, 0)
        with nogil:
            run_ranges(&team, step_from_rows, &job, 0, out.shape[0], 1, cost)
