# Rows in groups: their sums, and fingerprints that find equal rows. Float64 builds only.

cdef struct GroupJob:
    const RowData* rows
    const Py_ssize_t* groups
    const double* weights
    real* sums
    real* masses  # NULL if no value is missing
    Py_ssize_t stride, n_parts

cdef struct FingerprintJob:
    const RowData* rows
    uint64_t* out


cdef void sum_groups(void* job, Py_ssize_t part, real* x) noexcept nogil:
    """A part owns every n_parts-th group, so each sum runs in row order."""
    cdef GroupJob g = (<GroupJob*>job)[0]
    cdef const RowData* rows = g.rows
    cdef Py_ssize_t row, at, j, entry
    cdef vec weight, value
    cdef ivec known
    for row in range(rows.n_rows):
        if g.groups[row] & (g.n_parts - 1) != part:
            continue
        at, weight = g.groups[row] * g.stride, splat(g.weights[row])
        if rows.starts and not g.masses:
            for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
                g.sums[at + column_at(rows, entry)] += g.weights[row] * value_at(rows, entry)
            continue
        read_row(rows, row, uniform_scaling(1), x)
        for j from 0 <= j < rows.n_columns by LANES:
            value = load(x + j)
            if g.masses:
                known = less(absolute(value), splat(INFINITY))
                value = keep(known, value)
                store(g.masses + at + j, load(g.masses + at + j) + keep(known, weight))
            store(g.sums + at + j, load(g.sums + at + j) + weight * value)


def add_group_sums(Table table not None, const Py_ssize_t[::1] groups, const double[::1] weights,
                   real[:, ::1] sums, real[:, ::1] masses, int n_threads):
    """Add each weighted row to its group's padded row of sums.

    Given masses, NaN adds nothing, and each other value adds its weight there.
    """
    cdef Py_ssize_t i, n_rows = table.rows.n_rows, stride = padded(table.rows.n_columns)
    if (IS_FLOAT32 or not n_rows == groups.shape[0] == weights.shape[0] or sums.shape[1] != stride
            or (masses is not None and (masses.shape[0], masses.shape[1])
                != (sums.shape[0], stride))):
        raise ValueError("the arrays do not match the table")
    for i in range(n_rows):
        if not 0 <= groups[i] < sums.shape[0]:
            raise ValueError("a group number is out of range")
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, stride)
    cdef double cost = <double>n_rows * table.rows.n_columns * ELEMENT_COST
    cdef GroupJob job = GroupJob(&table.rows, &groups[0], &weights[0], &sums[0, 0],
                                 NULL, stride, 1)
    if masses is not None:
        job.masses = &masses[0, 0]
    while job.n_parts < threads_for(&team, cost):
        job.n_parts *= 2
    with nogil:
        run_tasks(&team, sum_groups, &job, job.n_parts, cost)


cdef inline uint64_t entry_hash(double x, Py_ssize_t column) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &x, sizeof(double))
    return subkey(subkey(bits, 0), column) if x != 0 else 0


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
