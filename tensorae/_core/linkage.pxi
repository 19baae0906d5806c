# Agglomerative clustering of weighted points. Float64 builds only.
#
# The clusters that are left take the first places of every array, so that loops stay dense.

cdef enum Linkage:
    DENSITY
    WARD
    AVERAGE
    SINGLE

LINKAGES = {"density": DENSITY, "ward": WARD, "average": AVERAGE, "single": SINGLE}

# Of the density linkage. They did best, together, on labelled tables of counts, images and
# measurements, and on shapes in two and three dimensions.
cdef double CONTACT = 0.1
cdef double SIZE_POWER = 0.08

cdef struct Forest:
    Linkage linkage
    Py_ssize_t n, stride
    real* between  # what Lance and Williams' update works on
    real* costs
    real* weights
    real* bounds   # never above a row's lowest cost; it is searched again when it seems the best
    Py_ssize_t* nearest
    Py_ssize_t* names
    Py_ssize_t* sizes


cdef void density_costs(const real* log_overlaps, real share, const real* shares, Py_ssize_t n,
                        real* out) noexcept nogil:
    """The cost of joining one cluster to each of n others, from their mean Gaussian overlap.

    It is near zero for two that touch, and rises with the logarithm of the gap between two that do
    not. Small clusters cost a little less, so stray rows join before large groups do.
    """
    cdef Py_ssize_t j
    cdef vec size, contact = splat(log(CONTACT))
    # In one loop, the series would follow each other with nothing to overlap them.
    for j from 0 <= j < n by LANES:
        store(out + j, log_of_sum(splat(0), contact - load(log_overlaps + j)))
    for j from 0 <= j < n by LANES:
        store(out + j, vector_log1p(load(out + j)))
    for j from 0 <= j < n by LANES:
        size = splat(share) * load(shares + j) / (splat(share) + load(shares + j))
        store(out + j, load(out + j) * vector_exp(splat(SIZE_POWER) * vector_log(size)))


cdef void set_costs(const Forest* f, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    """Between cluster i and the first n."""
    cdef real* costs = f.costs + i * f.stride
    if f.linkage == DENSITY:
        density_costs(f.between + i * f.stride, f.weights[i], f.weights, n, costs)
    else:
        memcpy(costs, f.between + i * f.stride, n * sizeof(real))
    costs[i] = INFINITY


cdef void set_first_costs(void* forest, Py_ssize_t i, real* _scratch) noexcept nogil:
    set_costs(<Forest*>forest, i, i)


cdef inline void mirror_row(real* matrix, Py_ssize_t stride, Py_ssize_t i,
                            Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        matrix[j * stride + i] = matrix[i * stride + j]


cdef Py_ssize_t place_of_lowest(const real* values, Py_ssize_t n) noexcept nogil:
    """The first, if there are several."""
    cdef Py_ssize_t j, whole = n // LANES * LANES
    cdef vec lanes = splat(INFINITY)
    for j from 0 <= j < whole by LANES:
        lanes = smaller(load(values + j), lanes)
    cdef real lowest = -lane_max(-lanes)
    for j in range(whole, n):
        lowest = min(lowest, values[j])
    j = 0
    while j < whole and not lane_flags(~less(splat(lowest), load(values + j))):
        j += LANES
    while j < n - 1 and values[j] > lowest:
        j += 1
    return min(j, n - 1)


cdef inline void find_nearest(Forest* f, Py_ssize_t i) noexcept nogil:
    f.nearest[i] = place_of_lowest(f.costs + i * f.stride, f.n)
    f.bounds[i] = f.costs[i * f.stride + f.nearest[i]]


cdef void join_rows(Forest* f, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    """Lance and Williams' update: row i becomes that of the union of clusters i and j."""
    cdef real* row = f.between + i * f.stride
    cdef const real* other = f.between + j * f.stride
    cdef real both = f.weights[i] + f.weights[j]
    cdef vec a = splat(f.weights[i]), b = splat(f.weights[j]), gap = splat(row[j]), x, y, w
    cdef vec log_a = splat(log(f.weights[i] / both)), log_b = splat(log(f.weights[j] / both))
    cdef Py_ssize_t k
    for k from 0 <= k < f.n by LANES:
        x, y, w = load(row + k), load(other + k), load(f.weights + k)
        if f.linkage == DENSITY:
            x = log_of_sum(x + log_a, y + log_b)
        elif f.linkage == WARD:
            x = ((a + w) * x + (b + w) * y - w * gap) / (a + b + w)
        else:
            x = smaller(x, y) if f.linkage == SINGLE else (a * x + b * y) / (a + b)
        store(row + k, x)
    f.weights[i], f.sizes[i] = both, f.sizes[i] + f.sizes[j]


cdef void fill_place(Forest* f, Py_ssize_t j) noexcept nogil:
    """Move the last cluster to place j."""
    f.n -= 1
    cdef Py_ssize_t last = f.n, k
    cdef real* matrix
    if j == last:
        return
    for k in range(2):
        matrix = f.costs if k else f.between
        memcpy(matrix + j * f.stride, matrix + last * f.stride, last * sizeof(real))
        mirror_row(matrix, f.stride, j, last)
    f.costs[j * f.stride + j] = INFINITY
    f.weights[j], f.bounds[j], f.nearest[j] = f.weights[last], f.bounds[last], f.nearest[last]
    f.names[j], f.sizes[j] = f.names[last], f.sizes[last]


cdef void merge_best(Forest* f, Py_ssize_t name, double* record) noexcept nogil:
    cdef Py_ssize_t i = place_of_lowest(f.bounds, f.n), j, k
    while f.nearest[i] >= f.n or f.costs[i * f.stride + f.nearest[i]] > f.bounds[i]:
        find_nearest(f, i)
        i = place_of_lowest(f.bounds, f.n)
    record[2] = f.bounds[i]
    j = f.nearest[i] if f.nearest[i] != i else (i + 1) % f.n  # i itself, if no cost is finite
    i, j = min(i, j), max(i, j)
    join_rows(f, i, j)
    record[0], record[1] = min(f.names[i], f.names[j]), max(f.names[i], f.names[j])
    record[3], f.names[i] = f.sizes[i], name
    mirror_row(f.between, f.stride, i, f.n)
    fill_place(f, j)
    set_costs(f, i, f.n)
    mirror_row(f.costs, f.stride, i, f.n)
    for k in range(f.n):
        if f.costs[i * f.stride + k] < f.bounds[k]:
            f.nearest[k], f.bounds[k] = i, f.costs[i * f.stride + k]
    find_nearest(f, i)


def agglomerate(real[:, ::1] between, real[::1] weights, str linkage, double[:, ::1] tree,
                int n_threads):
    """Fill in SciPy's linkage matrix, with each merge's cost. The padded arrays are used up."""
    cdef Py_ssize_t n = between.shape[0], stride = padded(n), first, i
    if (IS_FLOAT32 or not between.shape[1] == weights.shape[0] == stride or tree.shape[0] != n - 1
            or tree.shape[1] != 4):
        raise ValueError("the arrays do not match")
    cdef Arena arena = Arena()
    cdef Py_ssize_t* numbers = <Py_ssize_t*>arena.take(3 * n, sizeof(Py_ssize_t))
    cdef Forest f = Forest(LINKAGES[linkage], n, stride, &between[0, 0], arena.reals(n * stride),
                           &weights[0], arena.reals(stride), numbers, numbers + n, numbers + 2 * n)
    cdef Team team = new_team(arena, n_threads, 0)
    run_long_tasks(&team, set_first_costs, &f, n, 4.0 * n * n * ELEMENT_COST)
    for i in range(n):
        mirror_row(f.costs, stride, i, i)
        f.names[i], f.sizes[i] = i, 1
    for i in range(n):
        find_nearest(&f, i)
    for first in range(0, n - 1, 128):
        with nogil:
            for i in range(first, min(first + 128, n - 1)):
                merge_best(&f, n + i, &tree[i, 0])
        PyErr_CheckSignals()


def order_leaves(const double[:, :] tree):
    """An order of the points in which each cluster is one run; for a tree in SciPy's form.

    Returns each point's place; and for each split from the root down, the cluster that it divides
    and the three edges of its two runs. Split s makes clusters 2 s and 2 s + 1; the root is -1.
    """
    cdef Py_ssize_t n = tree.shape[0] + 1, split, node, side, child
    arrays = np.zeros(2 * n - 1, np.intp), np.full(n - 1, -1), np.empty((n - 1, 3), np.intp)
    cdef Py_ssize_t[::1] firsts = arrays[0], parents = arrays[1]
    cdef Py_ssize_t[:, ::1] edges = arrays[2]
    for split in range(n - 1):
        node = 2 * n - 2 - split
        edges[split, 0] = firsts[node]
        for side in range(2):
            if tree.shape[1] != 4 or not 0 <= tree[node - n, side] < node:
                raise ValueError("the hierarchy is no tree")
            child = <Py_ssize_t>tree[node - n, side]
            firsts[child] = edges[split, side]
            edges[split, side + 1] = firsts[child] + 1
            if child >= n:
                edges[split, side + 1] = firsts[child] + <Py_ssize_t>tree[child - n, 3]
                parents[2 * n - 2 - child] = 2 * split + side
    return arrays[0][:n], arrays[1], arrays[2]
