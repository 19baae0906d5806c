# A diffusion map's links, and its step from a new row. Float64 builds only.

# A link never weighs less than exp(-this), so that an outlier keeps its neighbours.
cdef double LONGEST_LINK = 30

cdef enum:
    LINKED_ROWS = 64  # in a task

cdef struct Neighbours:
    # Each row's nodes, nearest first, and the widths of the Gaussians about rows and nodes.
    const double* distances
    const Py_ssize_t* ids
    Py_ssize_t k
    const double* widths
    const double* node_widths

cdef struct LinkJob:
    Neighbours near
    Py_ssize_t n_rows
    double* weights
    uint8_t* is_mutual
    # The table, and the next free place in each of its rows.
    double* values
    int32_t* indices
    Py_ssize_t* ends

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


cdef Py_ssize_t find_link(Neighbours near, Py_ssize_t row, Py_ssize_t node,
                          double distance) noexcept nogil:
    """The node's place in that row's list, where it would be at about that distance; or -1."""
    cdef Py_ssize_t at = row * near.k, last = at + near.k, n = near.k
    while n > 1:
        at += n // 2 * (near.distances[at + n // 2] < distance * (1 - 1e-6))
        n -= n // 2
    while at < last and near.distances[at] <= distance * (1 + 1e-6):
        if near.ids[at] == node:
            return at
        at += 1
    return -1


cdef void weigh_links(void* job, Py_ssize_t task, real* _scratch) noexcept nogil:
    cdef LinkJob* links = <LinkJob*>job
    cdef Neighbours near = links.near
    cdef Py_ssize_t i, at, back
    cdef double distance
    for i in range(task * LINKED_ROWS, min(links.n_rows, (task + 1) * LINKED_ROWS)):
        for at in range(i * near.k, (i + 1) * near.k):
            distance = near.distances[at]
            back = find_link(near, near.ids[at], i, distance)
            links.is_mutual[at] = back >= 0
            if back >= 0:  # the two ends may have rounded differently
                distance = min(distance, near.distances[back])
            links.weights[at] = link_weight(distance, near.widths[i], near.widths[near.ids[at]])


cdef void fill_links(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    """It looks through all links for those that end in its rows, so few should share the work."""
    cdef LinkJob t = (<LinkJob*>job)[0]
    cdef Py_ssize_t i, j, at, start, n, k = t.near.k, n_links = t.n_rows * k
    cdef Py_ssize_t arriving[512]
    for i in range(first, last):
        for j in range(k):
            at = t.ends[i] - k + j
            t.values[at], t.indices[at] = t.weights[i * k + j], t.near.ids[i * k + j]
    for start in range(0, n_links, 512):
        n = 0
        for at in range(start, min(start + 512, n_links)):
            arriving[n] = at
            n += (<size_t>(t.near.ids[at] - first) < <size_t>(last - first)) > t.is_mutual[at]
        for i in range(n):
            at = arriving[i]
            j = t.near.ids[at]
            t.values[t.ends[j]], t.indices[t.ends[j]] = t.weights[at], at // k
            t.ends[j] += 1


def link_neighbours(const double[:, ::1] distances, const Py_ssize_t[:, ::1] ids,
                    const double[::1] widths, int n_threads):
    """The values, indices and starts of the symmetric CSR table that links each node to those."""
    cdef Py_ssize_t n = ids.shape[0], k = ids.shape[1], at
    cdef Arena arena = Arena()
    cdef LinkJob job = LinkJob(neighbours_in(distances, ids, widths, widths), n,
                               <double*>arena.take(n * k, sizeof(double)),
                               <uint8_t*>arena.take(n * k, 1), NULL, NULL, NULL)
    cdef Team team = new_team(arena, n_threads, 0)
    run_long_tasks(&team, weigh_links, &job, ceil_div(n, LINKED_ROWS), 10.0 * n * k * ELEMENT_COST)

    # A row has its own links, and then those that only others have to it.
    cdef const Py_ssize_t* others = job.near.ids
    cdef Py_ssize_t[::1] ends = np.full(n, k)
    for at in range(n * k):
        ends[others[at]] += not job.is_mutual[at]
    starts = np.append(0, np.cumsum(ends))
    table = np.empty(starts[n]), np.empty(starts[n], np.int32), starts
    job.values, job.indices = <double*>address_of(table[0]), <int32_t*>address_of(table[1])
    ends = starts[:n] + k
    job.ends = &ends[0]
    with nogil:
        run_ranges(&team, fill_links, &job, 0, n, ceil_div(n, 8), 4 * k * ELEMENT_COST)
    return table


cdef inline Py_ssize_t root_of(Py_ssize_t* parents, Py_ssize_t node) noexcept nogil:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


def find_pieces(SparseMatrix links not None, Py_ssize_t n_own):
    """Their number, and each node's. Every link is among the first n_own of one of its ends."""
    cdef SparseRows rows = links.rows
    cdef Py_ssize_t i, entry, root, other, n_pieces = 0
    if links.n_rows != links.n_columns:
        raise ValueError("the links are not square")
    pieces = np.arange(links.n_rows, dtype=np.intp)
    cdef Py_ssize_t* parents = <Py_ssize_t*>address_of(pieces)  # never above the node itself
    with nogil:
        for i in range(links.n_rows):
            root = root_of(parents, i)
            for entry in range(rows.starts[i], min(rows.starts[i] + n_own, rows.starts[i + 1])):
                if parents[parents[rows.indices[entry]]] != root:
                    other = root_of(parents, rows.indices[entry])
                    parents[max(root, other)] = min(root, other)
                    root = min(root, other)
        for i in range(links.n_rows):
            if parents[i] == i:
                parents[i], n_pieces = n_pieces, n_pieces + 1
            else:
                parents[i] = parents[parents[i]]
    return n_pieces, pieces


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
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, 0)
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


def step_from(const double[:, ::1] distances, const Py_ssize_t[:, ::1] ids,
              const double[::1] widths, const double[::1] node_widths, const double[::1] pulls,
              const Py_ssize_t[::1] samples, const double[:, ::1] embedding,
              const double[::1] eigenvalues, int n_threads):
    """Each row's mean place after a step, over the eigenvalues, blended with a very near node's.

    Node i pulls by pulls[i], and lies at embedding[samples[i]].
    """
    cdef Neighbours near = neighbours_in(distances, ids, widths, node_widths)
    cdef Py_ssize_t i, n_rows = ids.shape[0], n = eigenvalues.shape[0]
    cdef bint fits = (near.k > 1 and n == embedding.shape[1]
                      and node_widths.shape[0] == pulls.shape[0] == samples.shape[0])
    for i in range(n_rows * near.k):
        fits = fits and 0 <= samples[near.ids[i]] < embedding.shape[0]
    if not fits:
        raise ValueError("The model is damaged: its nodes do not match its embedding.")
    cdef Arena arena = Arena()
    cdef double* gains = <double*>arena.take(n, sizeof(double))
    for i in range(n):  # dividing by a small eigenvalue would give noise far outside the embedding
        gains[i] = 1 / copysign(max(fabs(eigenvalues[i]), 0.1), eigenvalues[i])
    out = np.empty((n_rows, n))
    cdef StepJob job = StepJob(near, &pulls[0], &samples[0], &embedding[0, 0], gains, n,
                               <double*>address_of(out))
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        run_ranges(&team, step_from_rows, &job, 0, n_rows, 1, near.k * (n + 10) * ELEMENT_COST)
    return out
