# The batch map's update: each prototype becomes a mean of the nodes' sums, weighted by a Gaussian
# of the lattice distance. Float64 builds only.
#
# The Gaussian splits into one factor across the rows and one along them. On a hexagonal lattice the
# second depends on whether the two rows are shifted against each other, so rows are of two kinds.

cdef enum:
    STRIP = PADDING // LANES  # vectors: the elements that are smoothed at a time
    ROWS_IN_A_TASK = 4        # even, since they go in pairs

cdef struct UpdateJob:
    Py_ssize_t n_rows, n_columns, n_kinds, n_elements
    const double* down   # [source row - target row], from its middle
    const double* along  # the same for columns, for each target kind - source kind
    const real* values   # first the masses, then the sums
    Py_ssize_t stride
    real* masses         # smoothed
    Py_ssize_t mass_stride
    const double* lowest
    const double* highest
    const double* old
    double* moved        # NULL while the masses are smoothed


cdef inline void add_weighted(vec* totals, const double* weights, bint has_next, const real* values,
                              Py_ssize_t stride, Py_ssize_t first, Py_ssize_t n,
                              Py_ssize_t step) noexcept nogil:
    """A strip of every step-th source, to a target and the next. Far sources are skipped."""
    cdef Py_ssize_t i, v
    for i from first <= i < n by step:
        if weights[i] + weights[i - has_next] > 0:
            for v in range(STRIP):
                totals[v] += splat(weights[i]) * load(values + i * stride + v * LANES)
                totals[STRIP + v] += splat(weights[i - has_next]) * load(
                    values + i * stride + v * LANES)


cdef inline void empty_into(real* out, Py_ssize_t to_next, vec* totals) noexcept nogil:
    cdef Py_ssize_t v
    for v in range(STRIP):
        store(out + v * LANES, totals[v])
        store(out + to_next + v * LANES, totals[STRIP + v])
        totals[v] = totals[STRIP + v] = splat(0)


cdef void smooth_down(const UpdateJob* u, Py_ssize_t row, const real* values,
                      real* out) noexcept nogil:
    """For that row, and then for the next: a strip for each kind of source row and each column."""
    cdef Py_ssize_t kind, column, v, n = u.n_columns
    cdef vec totals[2 * STRIP]
    for v in range(2 * STRIP):
        totals[v] = splat(0)
    for kind in range(u.n_kinds):
        for column in range(n):
            add_weighted(totals, u.down - row, row + 1 < u.n_rows, values + column * u.stride,
                         n * u.stride, kind, u.n_rows, u.n_kinds)
            empty_into(out + (kind * n + column) * PADDING, 2 * n * PADDING, totals)


cdef void smooth_along(const UpdateJob* u, Py_ssize_t row, const real* spread,
                       real* out) noexcept nogil:
    cdef Py_ssize_t kind, column, v, n = u.n_columns
    cdef vec totals[2 * STRIP]
    cdef const double* along
    for v in range(2 * STRIP):
        totals[v] = splat(0)
    for column in range(0, n, 2):
        for kind in range(u.n_kinds):
            along = u.along + (row % u.n_kinds - kind + u.n_kinds - 1) * (2 * n - 1) - column
            add_weighted(totals, along, column + 1 < n, spread + kind * n * PADDING, PADDING, 0, n,
                         1)
        empty_into(out + column * PADDING, PADDING, totals)


cdef inline void move_node(const UpdateJob* u, Py_ssize_t node, Py_ssize_t start, const real* sums,
                           const real* masses) noexcept nogil:
    """One that no sample reaches stays where it is. Clipping only undoes rounding."""
    cdef Py_ssize_t j, at = node * u.n_elements + start, n = u.n_elements - start
    cdef vec mean
    for j from 0 <= j < min(<Py_ssize_t>PADDING, n // LANES * LANES) by LANES:
        mean = smaller(larger(load(sums + j) / load(masses + j), load(<real*>u.lowest + start + j)),
                       load(<real*>u.highest + start + j))
        if lane_flags(~less(splat(1e-290), load(masses + j))):
            mean = choose(less(splat(1e-290), load(masses + j)), mean, load(<real*>u.old + at + j))
        store(<real*>u.moved + at + j, mean)
    for j in range(n // LANES * LANES, min(<Py_ssize_t>PADDING, n)):
        u.moved[at + j] = u.old[at + j]
        if masses[j] > 1e-290:
            u.moved[at + j] = min(max(sums[j] / masses[j], u.lowest[start + j]),
                                  u.highest[start + j])


cdef void smooth_strip(void* job, Py_ssize_t task, real* scratch) noexcept nogil:
    cdef const UpdateJob* u = <UpdateJob*>job
    cdef Py_ssize_t n_bands = ceil_div(u.n_rows, ROWS_IN_A_TASK), n = u.n_columns, row, column
    cdef Py_ssize_t start = task // n_bands * PADDING, first = task % n_bands * ROWS_IN_A_TASK
    cdef real* out = scratch + 4 * n * PADDING
    cdef real* masses
    for row in range(first, min(first + ROWS_IN_A_TASK, u.n_rows)):
        if row % 2 == 0:
            smooth_down(u, row, u.values + start, scratch)
        smooth_along(u, row, scratch + row % 2 * 2 * n * PADDING, out)
        for column in range(n):
            masses = u.masses + (row * n + column) * u.mass_stride + start % u.mass_stride
            if u.moved:
                move_node(u, row * n + column, start, out + column * PADDING, masses)
            else:
                memcpy(masses, out + column * PADDING, PADDING * sizeof(real))


cdef int smooth_strips(const Team* team, UpdateJob* u, Py_ssize_t width) except -1:
    return run_long_tasks(
        team, smooth_strip, u, ceil_div(u.n_rows, ROWS_IN_A_TASK) * ceil_div(width, PADDING),
        2.0 * u.n_rows * u.n_columns * (u.n_rows + u.n_columns) * width)


cdef const double* gaussians_of(Arena arena, const double* squares, Py_ssize_t n,
                                double radius) except NULL:
    """Cut off before they turn subnormal."""
    cdef double* out = <double*>arena.take(n, sizeof(double))
    cdef double exponent
    cdef Py_ssize_t i
    for i in range(n):
        exponent = -0.5 * squares[i] / radius / radius
        out[i] = exp(exponent) if exponent > -200 else 0
    return out


def move_prototypes(const double[::1] down, const double[:, ::1] along, double radius,
                    const real[:, ::1] sums, const real[:, ::1] masses, const double[::1] lowest,
                    const double[::1] highest, const double[:, ::1] old, double[:, ::1] moved,
                    int n_threads):
    """down and along are the lattice's squared gaps. sums has a padded row for each node.

    masses has the same, or PADDING copies of the one mass that all of a node's elements share.
    """
    cdef Py_ssize_t n_rows = (len(down) + 1) // 2, n_columns = (along.shape[1] + 1) // 2
    cdef Py_ssize_t n = old.shape[1], n_along = along.shape[0] * along.shape[1]
    if (IS_FLOAT32 or not len(down) % 2 == along.shape[1] % 2 == 1
            or along.shape[0] not in (1, 3) or not n == lowest.shape[0] == highest.shape[0]
            or not 0 < n_rows * n_columns == len(sums) == len(masses) == len(old) == len(moved)
            or moved.shape[1] != n or sums.shape[1] != padded(n)
            or masses.shape[1] not in (padded(1), padded(n))):
        raise ValueError("the arrays do not match the lattice")
    cdef Arena arena = Arena()
    cdef UpdateJob job = UpdateJob(
        n_rows=n_rows, n_columns=n_columns, n_kinds=(along.shape[0] + 1) // 2, n_elements=n,
        down=gaussians_of(arena, &down[0], len(down), radius) + n_rows - 1,
        along=gaussians_of(arena, &along[0, 0], n_along, radius) + n_columns - 1,
        values=&masses[0, 0], stride=masses.shape[1],
        masses=arena.reals(len(masses) * masses.shape[1]), mass_stride=masses.shape[1],
        lowest=&lowest[0], highest=&highest[0], old=&old[0, 0], moved=NULL)
    cdef Team team = new_team(arena, n_threads, (5 * n_columns + 1) * PADDING)
    smooth_strips(&team, &job, min(n, masses.shape[1]))
    job.values, job.stride, job.moved = &sums[0, 0], sums.shape[1], &moved[0, 0]
    smooth_strips(&team, &job, n)
