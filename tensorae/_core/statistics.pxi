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
    const double* weights  # NULL for ones
    const double* origin
    real* statistics       # N_STATISTICS padded rows for each part
    Py_ssize_t stride, n_parts
    Py_ssize_t first_row, last_row


cdef inline bint count_in(const StatisticsJob* s, Py_ssize_t column, const real* block,
                          Py_ssize_t width, Area area, int n_vectors, bint is_plain) noexcept nogil:
    """Add some vectors of columns, from each row of a block.

    Plain rows have no weights and no NaN. If they prove to have NaN, this fails and adds nothing.
    """
    cdef real* statistics = s.statistics + column
    cdef vec sums[2][N_STATISTICS]
    cdef vec x, centred, weight = splat(1)
    cdef ivec known = splat_int(-1)
    cdef Py_ssize_t i, v
    for v in range(n_vectors):
        for i in range(N_STATISTICS):
            sums[v][i] = load(statistics + i * s.stride + v * LANES)
    for i in range(area.n_rows):
        if not is_plain and s.weights:
            if s.weights[area.row + i] == 0:
                continue
            weight = splat(s.weights[area.row + i])
        for v in range(n_vectors):
            x = load(block + i * width + v * LANES)
            if not is_plain:
                known = less(splat(-1), absolute(x))
                sums[v][MISSING] += keep(~known, weight)
            centred = keep(known, x - load(<const real*>s.origin + column + v * LANES))
            sums[v][LOWEST] = smaller(x, sums[v][LOWEST])
            sums[v][HIGHEST] = larger(x, sums[v][HIGHEST])
            sums[v][TOTAL] += weight * centred
            sums[v][SQUARES] += weight * centred * centred
            sums[v][OCCUPIED] += keep(less(splat(0), absolute(x)), weight)
    if is_plain and lane_flags(~less(splat(-1), sums[0][SQUARES] + sums[n_vectors - 1][SQUARES])):
        return False
    for v in range(n_vectors):
        for i in range(N_STATISTICS):
            store(statistics + i * s.stride + v * LANES, sums[v][i])
    return True


cdef void count_dense_columns(void* job, Py_ssize_t first, Py_ssize_t last,
                              real* block) noexcept nogil:
    cdef StatisticsJob* s = <StatisticsJob*>job
    cdef Py_ssize_t widest = 320 if 0 < s.rows.column_stride <= 8 else max(<int>BAND, 2 * LANES)
    cdef Py_ssize_t width = min(round_up(last - first, 2 * LANES), widest)
    cdef Py_ssize_t height = STATISTICS_BLOCK // width, start, row, j
    cdef Area area
    memset(block, 0, STATISTICS_BLOCK * sizeof(real))
    for start from first <= start < last by width:
        for row from s.first_row <= row < s.last_row by height:
            area = Area(row, min(height, s.last_row - row), start, min(width, last - start))
            read_area(s.rows, area, uniform_scaling(1), <double*>block, width)
            for j from 0 <= j < area.n_columns by 2 * LANES:
                if s.weights or not count_in(s, start + j, block + j, width, area, 2, True):
                    count_in(s, start + j, block + j, width, area, 1, False)
                    count_in(s, start + j + LANES, block + j + LANES, width, area, 1, False)


cdef void count_stored_entries(const StatisticsJob* s) noexcept nogil:
    cdef RowData copy = s.rows[0]  # which no store can change, so its fields stay in registers
    cdef const RowData* rows = &copy
    cdef Py_ssize_t row, entry, j, stride = s.stride
    cdef real* sums = s.statistics
    cdef const double* origin = s.origin
    cdef double x, weight
    for row in range(s.first_row, s.last_row):
        weight = s.weights[row] if s.weights else 1
        for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
            x, j = value_at(rows, entry), column_at(rows, entry)
            if x != x:
                sums[MISSING * stride + j] += weight
            elif x != 0 and weight != 0:
                sums[LOWEST * stride + j] = min(x, sums[LOWEST * stride + j])
                sums[HIGHEST * stride + j] = max(x, sums[HIGHEST * stride + j])
                x -= origin[j]
                sums[TOTAL * stride + j] += weight * x
                sums[SQUARES * stride + j] += weight * x * x
                sums[OCCUPIED * stride + j] += weight


cdef void start_statistics(real* statistics, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t j
    memset(statistics, 0, N_STATISTICS * stride * sizeof(real))
    for j in range(stride):
        statistics[LOWEST * stride + j], statistics[HIGHEST * stride + j] = INFINITY, -INFINITY


cdef void count_part(void* job, Py_ssize_t part, real* block) noexcept nogil:
    cdef StatisticsJob s = (<StatisticsJob*>job)[0]
    s.first_row = part_start(s.rows.n_rows, 1, s.n_parts, part)
    s.last_row = part_start(s.rows.n_rows, 1, s.n_parts, part + 1)
    s.statistics += part * N_STATISTICS * s.stride
    start_statistics(s.statistics, s.stride)
    if s.rows.starts:
        count_stored_entries(&s)
    else:
        count_dense_columns(&s, 0, s.rows.n_columns, block)


cdef void merge_into(real* some, const real* more, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(stride):
        some[j], some[stride + j] = min(some[j], more[j]), max(some[stride + j], more[stride + j])
    for j in range(TOTAL * stride, N_STATISTICS * stride):
        some[j] += more[j]


def column_sums(Table table not None, const double[::1] weights, const double[::1] origin,
                int n_threads):
    """Six rows of statistics, of the rows that have weight; in CSR, of the non-zeros.

    Their padding may hold anything.
    """
    cdef const RowData* rows = &table.rows
    cdef Py_ssize_t stride = padded(rows.n_columns), size = N_STATISTICS * stride, part
    if (IS_FLOAT32 or origin.shape[0] != stride
            or (weights is not None and weights.shape[0] != rows.n_rows)):
        raise ValueError("the arrays do not match the table")
    cdef bint shares_columns = rows.n_columns > 1024 and not rows.starts
    cdef Py_ssize_t n_values = rows.n_rows * stride
    if rows.starts:
        n_values = 8 * first_entry(rows, rows.n_rows)
    cdef Py_ssize_t n_parts = 1 if shares_columns else count_parts(n_values // (16 * size + 16384))
    cdef Arena arena = Arena()
    cdef StatisticsJob job = StatisticsJob(
        rows, NULL, &origin[0], arena.reals(n_parts * size), stride, n_parts, 0, rows.n_rows)
    if weights is not None:
        job.weights = &weights[0]
    cdef Team team = new_team(arena, n_threads, STATISTICS_BLOCK)
    with nogil:
        if shares_columns:
            start_statistics(job.statistics, stride)
            run_ranges(&team, count_dense_columns, &job, 0, rows.n_columns, PADDING,
                       rows.n_rows * ELEMENT_COST)
        else:
            run_tasks(&team, count_part, &job, n_parts, <double>n_values * ELEMENT_COST)
        for part in range(1, n_parts):
            merge_into(job.statistics, job.statistics + part * size, stride)
    statistics = np.empty((N_STATISTICS, stride))
    memcpy(<void*>address_of(statistics), job.statistics, size * sizeof(real))
    return statistics


def merged_column_sums(some, const real[:, ::1] more):
    cdef real[:, ::1] both = some.copy()
    if not both.shape[0] == more.shape[0] == N_STATISTICS or both.shape[1] != more.shape[1]:
        raise ValueError("the statistics do not match")
    merge_into(&both[0, 0], &more[0, 0], more.shape[1])
    return both.base


def summarise_columns(double[:, ::1] s, const double[::1] origin, double weight, bint adds_zeros):
    """Turn the sums over rows of that total weight into means, variances and shares, in place.

    Returns the largest size of a value, and whether any was NaN.
    """
    cdef Py_ssize_t j
    cdef double largest = 0, zeros, known, shift, low, high
    cdef bint has_nan = False
    if s.shape[0] != N_STATISTICS or s.shape[1] < origin.shape[0]:
        raise ValueError("the statistics do not match")
    for j in range(origin.shape[0]):
        known, zeros = weight - s[MISSING, j], weight - s[OCCUPIED, j] - s[MISSING, j]
        if adds_zeros and zeros > 1e-9 * weight:
            s[LOWEST, j], s[HIGHEST, j] = min(s[LOWEST, j], 0.0), max(s[HIGHEST, j], 0.0)
            s[TOTAL, j] -= zeros * origin[j]
            s[SQUARES, j] += zeros * origin[j] * origin[j]
        low, high, known = s[LOWEST, j], s[HIGHEST, j], max(known, 1e-300)
        shift, s[OCCUPIED, j] = s[TOTAL, j] / known, s[OCCUPIED, j] / weight
        s[TOTAL, j] = min(max(origin[j] + shift, low), high)
        s[SQUARES, j] = min(max(s[SQUARES, j] / known - shift * shift, 0.0), (high - low) ** 2)
        if low > high:
            s[TOTAL, j] = s[SQUARES, j] = NAN
        largest, has_nan = max(largest, -low, high), has_nan or s[MISSING, j] != 0
    return largest, has_nan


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
