# One pass over a table for what scaling needs to know of each column. Float64 builds only.

cdef enum:
    LOWEST
    HIGHEST
    TOTAL      # weighted sum of x - origin
    SQUARES    # weighted sum of (x - origin)^2
    OCCUPIED   # weight of the rows where x is not 0
    MISSING    # weight of the rows where x is NaN, which count for nothing else
    N_STATISTICS
    STATISTICS_BLOCK = 2560  # reals that are read at a time; they stay in the first-level cache

cdef struct StatisticsJob:
    const RowData* rows
    const double* weights
    const double* origin
    real* statistics
    Py_ssize_t stride, n_parts
    Py_ssize_t first_row, last_row


cdef inline void count_in(real* column, Py_ssize_t stride, const real* block,
                          Py_ssize_t block_stride, vec origin, const double* weights,
                          Py_ssize_t n_rows) noexcept nogil:
    """Add one vector of columns, from each row of a block."""
    cdef vec sums[N_STATISTICS]
    cdef vec x, weight, centred
    cdef ivec known
    cdef Py_ssize_t i
    for i in range(N_STATISTICS):
        sums[i] = load(column + i * stride)
    for i in range(n_rows):
        if weights[i] == 0:
            continue
        x, weight = load(block + i * block_stride), splat(weights[i])
        known = less(splat(-1), absolute(x))
        centred = keep(known, x - origin)
        sums[LOWEST] = smaller(x, sums[LOWEST])
        sums[HIGHEST] = larger(x, sums[HIGHEST])
        sums[TOTAL] += weight * centred
        sums[SQUARES] += weight * centred * centred
        sums[OCCUPIED] += keep(less(splat(0), absolute(x)), weight)
        sums[MISSING] += keep(~known, weight)
    for i in range(N_STATISTICS):
        store(column + i * stride, sums[i])


cdef void count_dense_columns(void* job, Py_ssize_t first, Py_ssize_t last,
                              real* block) noexcept nogil:
    cdef StatisticsJob* s = <StatisticsJob*>job
    cdef bint lies_by_rows = 0 < s.rows.column_stride <= 8
    cdef Py_ssize_t width = min(round_up(last - first, LANES), 320 if lies_by_rows else 8)
    cdef Py_ssize_t height = STATISTICS_BLOCK // width, start, row, j
    cdef Area area
    memset(block, 0, STATISTICS_BLOCK * sizeof(real))
    for start from first <= start < last by width:
        for row from s.first_row <= row < s.last_row by height:
            area = Area(row, min(height, s.last_row - row), start, min(width, last - start))
            read_area(s.rows, area, uniform_scaling(1), <double*>block, width)
            for j from 0 <= j < area.n_columns by LANES:
                count_in(s.statistics + start + j, s.stride, block + j, width,
                         load(<const real*>s.origin + start + j), s.weights + row, area.n_rows)


cdef void count_stored_entries(const StatisticsJob* s) noexcept nogil:
    cdef RowData copy = s.rows[0]  # which no store can change, so its fields stay in registers
    cdef const RowData* rows = &copy
    cdef Py_ssize_t row, entry, stride = s.stride
    cdef real* column
    cdef double x
    for row in range(s.first_row, s.last_row):
        for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
            x = value_at(rows, entry)
            column = s.statistics + column_at(rows, entry)
            if x != x:
                column[MISSING * stride] += s.weights[row]
            elif x != 0 and s.weights[row] != 0:
                column[LOWEST * stride] = min(x, column[LOWEST * stride])
                column[HIGHEST * stride] = max(x, column[HIGHEST * stride])
                x -= s.origin[column - s.statistics]
                column[TOTAL * stride] += s.weights[row] * x
                column[SQUARES * stride] += s.weights[row] * x * x
                column[OCCUPIED * stride] += s.weights[row]


cdef void count_part(void* job, Py_ssize_t part, real* block) noexcept nogil:
    cdef StatisticsJob s = (<StatisticsJob*>job)[0]
    s.first_row = part_start(s.rows.n_rows, 1, s.n_parts, part)
    s.last_row = part_start(s.rows.n_rows, 1, s.n_parts, part + 1)
    s.statistics += part * N_STATISTICS * s.stride
    if s.rows.starts:
        count_stored_entries(&s)
    else:
        count_dense_columns(&s, 0, s.rows.n_columns, block)


def add_column_statistics(Table table not None, const double[::1] weights,
                          const double[::1] origin, real[:, :, ::1] statistics, int n_threads):
    """Add the rows of non-zero weight, in even parts, each to its six padded rows of statistics.

    Threads share the parts, or the columns of a single one. A CSR table adds its non-zeros alone.
    """
    cdef const RowData* rows = &table.rows
    cdef Py_ssize_t stride = padded(rows.n_columns), n_parts = statistics.shape[0]
    if (IS_FLOAT32 or weights.shape[0] != rows.n_rows or origin.shape[0] != stride or n_parts < 1
            or statistics.shape[1] != N_STATISTICS or statistics.shape[2] != stride):
        raise ValueError("the arrays do not match the table")
    cdef StatisticsJob job = StatisticsJob(
        rows, &weights[0], &origin[0], &statistics[0, 0, 0], stride, n_parts, 0, rows.n_rows)
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, STATISTICS_BLOCK)
    with nogil:
        if rows.starts or n_parts > 1:
            run_tasks(&team, count_part, &job, n_parts, <double>rows.n_rows * stride * ELEMENT_COST)
        else:
            run_ranges(&team, count_dense_columns, &job, 0, rows.n_columns, PADDING,
                       rows.n_rows * ELEMENT_COST)


cdef struct WholeJob:
    const RowData* rows
    Scaling scaling
    real tolerance
    bint are_whole


cdef void check_whole(void* job, Py_ssize_t first, Py_ssize_t last, real* x) noexcept nogil:
    cdef WholeJob* w = <WholeJob*>job
    cdef Py_ssize_t row, j
    cdef vec worst = splat(0)
    for row in range(first, last):
        read_row(w.rows, row, w.scaling, x)
        for j from 0 <= j < w.rows.n_columns by LANES:
            worst = larger(absolute(load(x + j) - round_to_whole(load(x + j))), worst)
    if lane_max(worst) > w.tolerance:
        w.are_whole = False


def are_whole_numbers(Table table not None, scaling, double tolerance, int n_threads):
    """Whether every scaled value is within the tolerance of a whole number."""
    cdef Py_ssize_t n_columns = table.rows.n_columns
    cdef WholeJob job = WholeJob(&table.rows, scaling_in(scaling, n_columns), tolerance, True)
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, padded(n_columns))
    with nogil:
        run_ranges(&team, check_whole, &job, 0, table.rows.n_rows, 1, n_columns * ELEMENT_COST)
    return job.are_whole
