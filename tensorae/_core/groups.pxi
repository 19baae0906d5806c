# Rows in groups: their sums, and fingerprints that find equal rows. Float64 builds only.

cdef enum:
    GROUP_COLUMNS = 256  # in a task, so that its sums stay in cache
    GROUP_BLOCK = 2048   # reals that are read at a time

cdef struct GroupJob:
    const RowData* rows
    const Py_ssize_t* groups
    const double* weights  # NULL for ones
    Parts parts            # each has the groups' sums, and then their masses
    Py_ssize_t stride, n_groups, n_bands
    bint has_gaps

cdef struct FingerprintJob:
    const RowData* rows
    uint64_t* out


cdef inline void add_to_group(const real* x, Py_ssize_t n, vec weight, real* sums,
                              real* masses) noexcept nogil:
    cdef Py_ssize_t j
    cdef vec value
    cdef ivec known
    for j from 0 <= j < n by LANES:
        value = load(x + j)
        if masses:
            known = less(absolute(value), splat(INFINITY))
            value = keep(known, value)
            store(masses + j, load(masses + j) + keep(known, weight))
        store(sums + j, load(sums + j) + weight * value)


cdef void sum_groups(void* job, Py_ssize_t task, real* x) noexcept nogil:
    """One part of the rows, in one band of the columns."""
    cdef GroupJob g = (<GroupJob*>job)[0]
    cdef RowData rows = g.rows[0]
    cdef Py_ssize_t part = task // g.n_bands, band = task % g.n_bands, start, row, entry, i
    cdef Py_ssize_t column = part_start(rows.n_columns, PADDING, g.n_bands, band)
    cdef Py_ssize_t n = part_start(rows.n_columns, PADDING, g.n_bands, band + 1) - column
    cdef Py_ssize_t width = round_up(n, LANES), step = max(1, GROUP_BLOCK // width)
    cdef Py_ssize_t last = part_start(rows.n_rows, 1, g.parts.n, part + 1)
    cdef real* sums = <real*>g.parts.data + part * g.parts.size + column
    cdef real* masses = sums + g.n_groups * g.stride
    cdef double weight
    memset(x, 0, step * width * sizeof(real))
    for start from part_start(rows.n_rows, 1, g.parts.n, part) <= start < last by step:
        if not rows.starts:
            read_area(&rows, Area(start, min(step, last - start), column, n), uniform_scaling(1),
                      <double*>x, width)
        elif g.has_gaps:
            read_reals(&rows, start, min(step, last - start), uniform_scaling(1), x, width)
        for row in range(start, min(start + step, last)):
            i, weight = g.groups[row], g.weights[row] if g.weights else 1
            if g.has_gaps:
                add_to_group(x + (row - start) * width, n, splat(weight), sums + i * g.stride,
                             masses + i * g.stride)
                continue
            if band == 0:
                masses[i] += weight
            if not rows.starts:
                add_to_group(x + (row - start) * width, n, splat(weight), sums + i * g.stride, NULL)
                continue
            for entry in range(first_entry(&rows, row), first_entry(&rows, row + 1)):
                sums[i * g.stride + column_at(&rows, entry)] += weight * value_at(&rows, entry)


cdef void clear_some_part(void* parts, Py_ssize_t part, real* _scratch) noexcept nogil:
    clear_part(<Parts*>parts, part)


def add_group_sums(Table table not None, const Py_ssize_t[::1] groups, const double[::1] weights,
                   Py_ssize_t n_groups, bint has_gaps, double[::1] totals, int n_threads):
    """Add each weighted row to its group's padded row of totals, and its weight to those after.

    With gaps, NaN adds nothing, and each group has a padded row of weights; else it has one.
    """
    cdef const RowData* rows = &table.rows
    cdef Py_ssize_t stride = padded(rows.n_columns), size = totals.shape[0]
    if (IS_FLOAT32 or groups.shape[0] != rows.n_rows
            or (weights is not None and weights.shape[0] != rows.n_rows)
            or not 0 < size == n_groups * (stride + (stride if has_gaps else 1))):
        raise ValueError("the arrays do not match the table")
    check_row_numbers(groups, n_groups)
    cdef Py_ssize_t n_values = rows.n_rows * stride
    if rows.starts and not has_gaps:
        n_values = 8 * first_entry(rows, rows.n_rows)
    cdef Arena arena = Arena()
    cdef GroupJob job = GroupJob(
        rows=rows, groups=&groups[0], weights=NULL, stride=stride, n_groups=n_groups,
        parts=new_parts(arena, min(n_values // 6, 2**22) // size, &totals[0], size),
        n_bands=1, has_gaps=has_gaps)
    if not rows.starts:  # bands change no sum, so they may make up for too few parts
        job.n_bands = max(ceil_div(rows.n_columns, GROUP_COLUMNS),
                          min(rows.n_columns // (2 * PADDING), n_threads // job.parts.n))
    if weights is not None:
        job.weights = &weights[0]
    cdef double cost = <double>n_values * ELEMENT_COST
    cdef Team team = new_team(arena, n_threads, GROUP_BLOCK + stride, cost)
    with nogil:
        run_tasks(&team, clear_some_part, &job.parts, job.parts.n, cost)
        run_tasks(&team, sum_groups, &job, job.parts.n * job.n_bands, cost)
        add_parts(&team, &job.parts)


cdef inline uint64_t entry_hash(double x, Py_ssize_t column) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, sizeof(double))
    return subkey(bits, column) if x != 0 else 0


cdef void hash_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* x) noexcept nogil:
    cdef FingerprintJob* f = <FingerprintJob*>job
    cdef Py_ssize_t row, j
    cdef uint64_t total
    for row in range(first, last):
        total = 0
        if f.rows.starts:
            for j in range(first_entry(f.rows, row), first_entry(f.rows, row + 1)):
                total += entry_hash(value_at(f.rows, j), column_at(f.rows, j))
        else:
            read_row(f.rows, row, uniform_scaling(1), x)
            for j in range(f.rows.n_columns):
                total += entry_hash(x[j], j)
        f.out[row] = total


def fingerprint_rows(Table table not None, uint64_t[::1] out, int n_threads):
    """A 64-bit hash of each row's values, whatever their type and storage."""
    if IS_FLOAT32 or out.shape[0] != table.rows.n_rows:
        raise ValueError("the array does not match the table")
    cdef FingerprintJob job = FingerprintJob(&table.rows, &out[0])
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, padded(table.rows.n_columns))
    with nogil:
        run_ranges(&team, hash_rows, &job, 0, out.shape[0], 1,
                   table.rows.n_columns * 2 * ELEMENT_COST)


def number_distinct(const uint64_t[::1] hashes):
    """Where each different hash first stands, in order, and each one's number among those."""
    cdef Py_ssize_t n = hashes.shape[0], mask = 1, n_distinct = 0, i, slot
    while mask < 2 * n:
        mask = 2 * mask + 1
    arrays = np.empty(n, np.intp), np.empty(n, np.intp)
    cdef Py_ssize_t[::1] firsts = arrays[0], numbers = arrays[1]
    cdef Py_ssize_t[::1] slots = np.zeros(mask + 1, np.intp)  # a row that came first, plus one
    with nogil:
        for i in range(n):
            prefetch(&slots[hashes[min(i + 16, n - 1)] & mask])
            slot = hashes[i] & mask
            while slots[slot] and hashes[slots[slot] - 1] != hashes[i]:
                slot = (slot + 1) & mask
            if slots[slot]:
                numbers[i] = numbers[slots[slot] - 1]
            else:
                slots[slot], firsts[n_distinct], numbers[i] = i + 1, i, n_distinct
                n_distinct += 1
    return arrays[0][:n_distinct], arrays[1]
