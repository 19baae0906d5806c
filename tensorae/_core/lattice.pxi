# The batch map's update: each prototype becomes a mean of the nodes' sums, weighted by a Gaussian
# of the lattice distance. Float64 builds only.
#
# The Gaussian splits into one factor across the rows and one along them. On a hexagonal lattice the
# second depends on whether the two rows are shifted against each other, so rows are of two kinds.

cdef enum:
    PIECE = 128  # elements of one row of prototypes, in a task

cdef struct UpdateJob:
    Py_ssize_t n_rows, n_columns, n_kinds, n_elements
    const double* down   # [source row - target row], from its middle
    const double* along  # the same for columns, for each target kind - source kind
    const real* sums
    const real* masses
    Py_ssize_t stride, mass_stride
    const double* lowest
    const double* highest
    const double* old
    double* moved


cdef inline void add_weighted(vec* totals, const double* weights, const real* values,
                              Py_ssize_t stride, Py_ssize_t first, Py_ssize_t n,
                              Py_ssize_t step) noexcept nogil:
    """PADDING elements of every step-th row. Weights of zero are far off, and skipped."""
    cdef Py_ssize_t i, v
    for i from first <= i < n by step:
        if weights[i]:
            for v in range(PADDING // LANES):
                totals[v] += splat(weights[i]) * load(values + i * stride + v * LANES)


cdef void smooth_row(const UpdateJob* u, Py_ssize_t row, const real* values, Py_ssize_t stride,
                     real* spread, real* out) noexcept nogil:
    """PADDING elements for each node of that row."""
    cdef Py_ssize_t kind, column, v, n = u.n_columns
    cdef vec totals[PADDING]
    cdef const double* along
    for kind in range(u.n_kinds):
        for column in range(n):
            for v in range(PADDING // LANES):
                totals[v] = splat(0)
            add_weighted(totals, u.down - row, values + column * stride, n * stride,
                         kind, u.n_rows, u.n_kinds)
            for v in range(PADDING // LANES):
                store(spread + (kind * n + column) * PADDING + v * LANES, totals[v])
    for column in range(n):
        for v in range(PADDING // LANES):
            totals[v] = splat(0)
        for kind in range(u.n_kinds):
            along = u.along + (row % u.n_kinds - kind + u.n_kinds - 1) * (2 * n - 1)
            add_weighted(totals, along - column, spread + kind * n * PADDING, PADDING, 0, n, 1)
        for v in range(PADDING // LANES):
            store(out + column * PADDING + v * LANES, totals[v])


cdef void move_piece(void* job, Py_ssize_t task, real* scratch) noexcept nogil:
    cdef const UpdateJob* u = <UpdateJob*>job
    cdef Py_ssize_t row = task % u.n_rows, first = task // u.n_rows * PIECE, n = u.n_columns
    cdef Py_ssize_t start, column, j, at
    cdef real* sums = scratch + 2 * n * PADDING
    cdef real* masses = sums + n * PADDING
    cdef double mass, mean
    for start from first <= start < min(first + PIECE, u.n_elements) by PADDING:
        smooth_row(u, row, u.sums + start, u.stride, scratch, sums)
        if start == first or u.mass_stride > PADDING:
            smooth_row(u, row, u.masses + start % u.mass_stride, u.mass_stride, scratch, masses)
        for column in range(n):
            at = (row * n + column) * u.n_elements + start
            # A node that no sample reaches stays where it is. Clipping only undoes rounding.
            for j in range(min(<Py_ssize_t>PADDING, u.n_elements - start)):
                mass = masses[column * PADDING + j]
                mean = min(max(sums[column * PADDING + j] / mass, u.lowest[start + j]),
                           u.highest[start + j])
                u.moved[at + j] = mean if mass > 1e-290 else u.old[at + j]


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
        sums=&sums[0, 0], masses=&masses[0, 0], stride=sums.shape[1], mass_stride=masses.shape[1],
        lowest=&lowest[0], highest=&highest[0], old=&old[0, 0], moved=&moved[0, 0])
    cdef double cost = 4.0 * n_rows * n_columns * (n_rows + n_columns) * (n + PADDING)
    cdef Team team = new_team(arena, n_threads, 4 * n_columns * PADDING, cost)
    run_long_tasks(&team, move_piece, &job, n_rows * ceil_div(n, PIECE), cost)
