# How good the top cuts of a tree are. Float64 builds only.
#
# Split s divides a cluster into clusters 2 s and 2 s + 1. parents[s] is that cluster: a lower
# number, or -1 for the root.

cdef struct ScatterJob:
    const RowData* rows
    double factor
    const double* centres
    const double* squared_norms
    Py_ssize_t stride
    const Py_ssize_t* parents
    const Py_ssize_t* finest
    const double* weights
    Parts parts


cdef check_parents(const Py_ssize_t[::1] parents, Py_ssize_t n_clusters):
    cdef Py_ssize_t s
    if IS_FLOAT32 or not 0 < n_clusters == 2 * parents.shape[0]:
        raise ValueError("the clusters do not match their splits")
    for s in range(parents.shape[0]):
        if not (0 if s else -1) <= parents[s] < 2 * s:
            raise ValueError("a split has no parent")


cdef void add_part_of_scatter(void* job, Py_ssize_t part, real* scratch) noexcept nogil:
    cdef ScatterJob s = (<ScatterJob*>job)[0]
    cdef double* x = <double*>memset(scratch, 0, s.stride * sizeof(double))
    cdef double* totals = clear_part(&s.parts, part)
    cdef const double* centre
    cdef Py_ssize_t row, cluster
    cdef double square
    for row in range(part_start(s.rows.n_rows, 1, s.parts.n, part),
                     part_start(s.rows.n_rows, 1, s.parts.n, part + 1)):
        if not s.rows.starts:
            read_scaled(s.rows, row, 1, uniform_scaling(s.factor), x, 0)
        cluster = s.finest[row]
        while cluster >= 0:
            centre = s.centres + cluster * s.stride
            if s.rows.starts:
                square = distance_to_sparse(centre, s.squared_norms[cluster], s.rows, row, s.factor)
            else:
                square = squared_distance(x, centre, s.rows.n_columns, False)
            totals[cluster] += s.weights[row] * sqrt(square)
            cluster = s.parents[cluster >> 1]


def add_scatter(Table table not None, double factor, const double[:, ::1] centres,
                const Py_ssize_t[::1] parents, const Py_ssize_t[::1] finest,
                const double[::1] weights, double[::1] totals, int n_threads):
    """Add each row's weighted distance to the centres of its finest cluster and of those above.

    The rows are scaled by the factor first.
    """
    cdef Py_ssize_t n_rows = table.rows.n_rows, n_clusters = centres.shape[0]
    check_parents(parents, n_clusters)
    if (centres.shape[1] != round_up(table.rows.n_columns, EXACT_LANES)
            or not n_rows == finest.shape[0] == weights.shape[0] or totals.shape[0] != n_clusters):
        raise ValueError("the arrays do not match the table")
    check_row_numbers(finest, n_clusters)
    cdef const double[::1] squared_norms = np.einsum("ij,ij->i", centres, centres)
    cdef Arena arena = Arena()
    cdef ScatterJob job = ScatterJob(
        &table.rows, factor, &centres[0, 0], &squared_norms[0], centres.shape[1], &parents[0],
        &finest[0], &weights[0], new_parts(arena, n_rows // 128, &totals[0], n_clusters))
    cdef Team team = new_team(arena, n_threads, job.stride)
    run_long_tasks(&team, add_part_of_scatter, &job, job.parts.n,
                   4.0 * n_rows * job.stride * ELEMENT_COST)
    add_parts(&team, &job.parts)


def davies_bouldin_curve(const double[::1] scatter, const double[:, ::1] gaps,
                         const Py_ssize_t[::1] parents):
    """The index after each split. Centroids that coincide give infinity, not the best value."""
    cdef Py_ssize_t n = scatter.shape[0], s, i, j, a, b
    check_parents(parents, n)
    if gaps.shape[0] != n or gaps.shape[1] != n:
        raise ValueError("the gaps do not match the clusters")
    cdef Py_ssize_t[::1] members = np.zeros(n, np.intp)
    cdef double total, worst
    curve = []
    for s in range(n // 2):
        for i in range(s + 1):
            if members[i] == parents[s]:
                members[i] = 2 * s
        members[s + 1], total = 2 * s + 1, 0
        for i in range(s + 2):
            a, worst = members[i], 0
            for j in range(s + 2):
                b = members[j]
                if b != a:
                    worst = max(worst, (scatter[a] + scatter[b]) / gaps[a, b] if gaps[a, b]
                                else INFINITY)
            total += worst
        curve.append(total / (s + 2))
        PyErr_CheckSignals()
    return curve


cdef real gaussian_sum(const real* squares, real sharpness, real shift, const real* weights,
                       Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """Of weights * exp(shift - sharpness * squares), in those places."""
    cdef vec total = splat(0), exponents
    cdef Py_ssize_t j
    for j from first <= j < last by LANES:
        exponents = larger(splat(-200), splat(shift) - splat(sharpness) * load(squares + j))
        total += first_lanes(load(weights + j) * vector_exp(exponents), last - j)
    return lane_sum(total)


def judge_splits(const real[:, ::1] squares, const real[::1] shares,
                 const Py_ssize_t[:, ::1] edges, double sharpness):
    """What undoing each split would cost the density linkage, and what it adds to the modularity.

    A split parts the leaves edges[0]:edges[1] from edges[1]:edges[2]. A leaf links to the others by
    Gaussians of that sharpness, with its share in all. The arrays have a vector's room to spare.
    """
    cdef Py_ssize_t n = squares.shape[0], s, i, j, first, middle, last
    if IS_FLOAT32 or min(squares.shape[1], shares.shape[0]) < n + LANES or edges.shape[1] != 3:
        raise ValueError("the arrays do not match")
    cdef Arena arena = Arena()
    cdef real* pulls = arena.zeros(n + LANES)
    cdef real* degrees = arena.reals(n)
    cdef const real* w = &shares[0]
    cdef const real* row
    with nogil:
        for i in range(n):
            pulls[i] = w[i] / gaussian_sum(&squares[i, 0], sharpness, 0, w, 0, n)
        for i in range(n):
            degrees[i] = w[i] * (1 + gaussian_sum(&squares[i, 0], sharpness, 0, pulls, 0, n)) / 2

    cdef real nearest, overlap, links, a, b, degree_a, degree_b
    cdef real lanes[3][LANES]
    costs, gains = [], []
    for s in range(edges.shape[0]):
        first, middle, last = edges[s, 0], edges[s, 1], edges[s, 2]
        if not 0 <= first < middle < last <= n:
            raise ValueError("a split is out of range")
        nearest, overlap, links, a, b, degree_a, degree_b = INFINITY, 0, 0, 0, 0, 0, 0
        for i in range(first, middle):
            row = &squares[i, middle]
            nearest = min(nearest, row[place_of_lowest(row, last - middle)])
        for i in range(first, middle):
            row, a, degree_a = &squares[i, 0], a + w[i], degree_a + degrees[i]
            overlap += w[i] * gaussian_sum(row, 1, nearest, w, middle, last)
            links += pulls[i] * gaussian_sum(row, sharpness, 0, w, middle, last)
            links += w[i] * gaussian_sum(row, sharpness, 0, pulls, middle, last)
        for j in range(middle, last):
            b, degree_b = b + w[j], degree_b + degrees[j]
        store(lanes[0], splat(log(overlap / a / b) - nearest))
        store(lanes[1], splat(b))
        density_costs(lanes[0], a, lanes[1], 1, lanes[2])
        costs.append(lanes[2][0])
        gains.append(2 * degree_a * degree_b - links)
        PyErr_CheckSignals()
    return costs, gains
