# One pass over a table for what scaling needs to know of each column. Float64 builds only.

cdef enum:
    LOWEST
    HIGHEST
    TOTAL      # weighted sum of x - origin
    SQUARES    # weighted sum of (x - origin)^2
    OCCUPIED   # weight of the rows where x is not 0
    MISSING    # weight of the rows where x is NaN, which count for nothing else
    N_STATISTICS
    STATISTICS_COLUMNS = 512

cdef struct StatisticsJob:
    const RowData* rows
    const double* weights
    const double* origin
    real* statistics
    Py_ssize_t stride


cdef inline void count_in(real* column, Py_ssize_t stride, vec x, vec origin,
                          vec weight) noexcept nogil:
    store(column + LOWEST * stride, smaller(x, load(column + LOWEST * stride)))
    store(column + HIGHEST * stride, larger(x, load(column + HIGHEST * stride)))
    cdef ivec known = less(splat(-1), absolute(x))
    cdef vec centred = keep(known, x - origin)
    store(column + MISSING * stride, load(column + MISSING * stride) + keep(~known, weight))
    store(column + TOTAL * stride, load(column + TOTAL * stride) + weight * centred)
    store(column + SQUARES * stride, load(column + SQUARES * stride) + weight * centred * centred)
    store(column + OCCUPIED * stride,
          load(column + OCCUPIED * stride) + keep(less(splat(0), absolute(x)), weight))


cdef void count_dense_columns(void* job, Py_ssize_t first, Py_ssize_t last,
                              real* scratch) noexcept nogil:
    cdef StatisticsJob* s = <StatisticsJob*>job
    cdef Py_ssize_t start, n, row, j
    memset(scratch, 0, STATISTICS_COLUMNS * sizeof(real))
    for start from first <= start < last by STATISTICS_COLUMNS:
        n = min(<Py_ssize_t>STATISTICS_COLUMNS, last - start)
        for row in range(s.rows.n_rows):
            if s.weights[row] == 0:
                continue
            read_columns(s.rows, row, start, n, uniform_scaling(1), <double*>scratch)
            for j from 0 <= j < n by LANES:
                count_in(s.statistics + start + j, s.stride, load(scratch + j),
                         load(<const real*>s.origin + start + j), splat(s.weights[row]))


cdef void count_stored_entries(const StatisticsJob* s) noexcept nogil:
    cdef const RowData* rows = s.rows
    cdef Py_ssize_t row, entry, stride = s.stride
    cdef real* column
    cdef double x
    for row in range(rows.n_rows):
        for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
            x = value_at(rows, entry)
            column = s.statistics + column_at(rows, entry)
            if x != x:
                column[MISSING * stride] += s.weights[row]
            elif x != 0 and s.weights[row] != 0:
                column[LOWEST * stride] = min(x, column[LOWEST * stride])
                column[HIGHEST * stride] = max(x, column[HIGHEST * stride])
                column[TOTAL * stride] += s.weights[row] * x
                column[SQUARES * stride] += s.weights[row] * x * x
                column[OCCUPIED * stride] += s.weights[row]


def add_column_statistics(Table table not None, const double[::1] weights,
                          const double[::1] origin, real[:, ::1] statistics, int n_threads):
    """Add the rows of non-zero weight to the six padded rows of statistics.

    A CSR table adds its non-zero entries alone, about an origin of zero.
    """
    cdef Py_ssize_t stride = padded(table.rows.n_columns)
    if (IS_FLOAT32 or weights.shape[0] != table.rows.n_rows or origin.shape[0] != stride
            or statistics.shape[0] != N_STATISTICS or statistics.shape[1] != stride):
        raise ValueError("the arrays do not match the table")
    cdef StatisticsJob job = StatisticsJob(
        &table.rows, &weights[0], &origin[0], &statistics[0, 0], stride)
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, STATISTICS_COLUMNS)
    with nogil:
        if table.rows.starts:
            count_stored_entries(&job)
        else:
            run_ranges(&team, count_dense_columns, &job, 0, table.rows.n_columns, PADDING,
                       table.rows.n_rows * ELEMENT_COST)
