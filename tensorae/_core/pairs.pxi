# Distances between all pairs of rows, by the tile. Float64 builds only.

cdef struct PairsJob:
    Operand some, others
    Py_ssize_t n_columns
    const real* lengths  # squared
    const real* other_lengths
    real* out
    Py_ssize_t out_stride
    bint is_symmetric, takes_root
    bint not_finite


cdef void finish_pairs(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                       Py_ssize_t n) noexcept nogil:
    """|a|^2 + |b|^2 - 2 a.b, or from the differences where that would lose half its digits."""
    cdef PairsJob* p = <PairsJob*>job
    cdef Py_ssize_t j, lane
    cdef vec lengths, squares
    cdef unsigned flags
    n = min(n, row + 1 - column) if p.is_symmetric else n
    for j from 0 <= j < n by LANES:
        lengths = splat(p.lengths[row]) + load(p.other_lengths + column + j)
        squares = lengths - 2 * load(sums + j)
        store(sums + j, squares)
        flags = lane_flags(~(less(splat(1e-7) * lengths, squares) & less(squares, splat(INFINITY))))
        while flags and j + lowest_flag(flags) < n:
            lane, flags = j + lowest_flag(flags), flags & (flags - 1)
            sums[lane] = squared_distance(
                <const double*>p.some.data + row * p.some.stride,
                <const double*>p.others.data + (column + lane) * p.others.stride, p.n_columns,
                False)
            if not sums[lane] < INFINITY:
                p.not_finite = True
    if p.takes_root:
        for j from 0 <= j < n by LANES:
            store(sums + j, square_root(load(sums + j)))
    memcpy(p.out + row * p.out_stride + column, sums, max(0, n) * sizeof(real))
    if p.is_symmetric:
        for j in range(n):
            p.out[(column + j) * p.out_stride + row] = sums[j]


cdef real* squared_lengths_of(Arena arena, const real[:, ::1] rows) except NULL:
    cdef real* lengths = arena.zeros(padded(rows.shape[0]))
    cdef Py_ssize_t i
    for i in range(rows.shape[0]):
        lengths[i] = dot(&rows[i, 0], &rows[i, 0], rows.shape[1])
    return lengths


def all_distances(const real[:, ::1] some, const real[:, ::1] others, Py_ssize_t n_columns,
                  real[:, ::1] out, bint takes_root, int n_threads):
    """Between padded rows that lie about the origin. Without others, between those of some.

    Returns whether all are finite.
    """
    cdef bint is_symmetric = others is None
    if is_symmetric:
        others = some
    cdef Py_ssize_t stride = padded(n_columns), n_others = others.shape[0]
    if (IS_FLOAT32 or not some.shape[1] == others.shape[1] == stride or n_others < 1
            or out.shape[0] != some.shape[0] or out.shape[1] < n_others):
        raise ValueError("the arrays do not match")
    cdef Arena arena = Arena()
    cdef real* lengths = squared_lengths_of(arena, some)
    cdef real* other_lengths = lengths
    if not is_symmetric:
        other_lengths = squared_lengths_of(arena, others)
    cdef PairsJob job = PairsJob(
        by_rows(&some[0, 0], stride), by_rows(&others[0, 0], stride), n_columns, lengths,
        other_lengths, &out[0, 0], out.shape[1], is_symmetric, takes_root, False)
    cdef Product p = new_product(0, some.shape[0], n_others, FULL, finish_pairs, &job)
    p.lower_only = is_symmetric
    add_term(&p, job.some, job.others, n_columns)
    cdef double cost = product_cost(&p)
    cdef Team team = new_team(arena, n_threads, PRODUCT_SCRATCH, cost)
    run_long_tasks(&team, multiply_block, &p, plan_blocks(&p, team.size), cost)
    return not job.not_finite
