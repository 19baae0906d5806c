# The lower triangle of A'B for tall tables. Products of BLOCK_DEPTH rows run in the build's
# precision; their sum is kept in double precision.

cdef struct GramJob:
    const RowData* left
    const RowData* right  # NULL for A'A
    Scaling scaling
    bint holds_bytes
    Format format
    Parts parts           # square matrices

cdef struct GramRows:
    const RowData* rows
    Scaling scaling
    bint rounds
    Py_ssize_t first
    real* out

cdef struct GramTotal:
    double* data
    Py_ssize_t size


cdef void read_gram_rows(void* job, Py_ssize_t first, Py_ssize_t last,
                         real* _scratch) noexcept nogil:
    cdef GramRows* g = <GramRows*>job
    cdef Py_ssize_t row, j, stride = padded(g.rows.n_columns)
    read_padded(g.rows, g.first + first, last - first, g.scaling, g.out + first * stride, stride)
    if not g.rounds:
        return
    for row in range(first, last):
        for j from row * stride <= j < row * stride + g.rows.n_columns by LANES:
            store(g.out + j, round_to_whole(load(g.out + j)))


cdef void add_to_total(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                       Py_ssize_t n) noexcept nogil:
    cdef GramTotal* total = <GramTotal*>job
    cdef double* out = total.data + row * total.size + column
    cdef Py_ssize_t j
    for j in range(min(n, row + 1 - column)):
        out[j] += sums[j]


cdef void add_gram_part(const Team* team, const GramJob* g, Py_ssize_t part,
                        real* buffer) noexcept nogil:
    cdef Py_ssize_t size = g.left.n_columns, stride = padded(size), n_rows = g.left.n_rows, start
    cdef Py_ssize_t first = part_start(n_rows, BLOCK_DEPTH, g.parts.n, part), depth
    cdef Py_ssize_t last = part_start(n_rows, BLOCK_DEPTH, g.parts.n, part + 1)
    cdef real* other = buffer + BLOCK_DEPTH * stride if g.right else buffer
    cdef GramTotal total = GramTotal(clear_part(&g.parts, part), size)
    cdef bint rounds = g.holds_bytes and g.format == FULL  # INT16 rounds as it packs
    cdef GramRows reading
    cdef Product p
    for start from first <= start < last by BLOCK_DEPTH:
        depth = min(<Py_ssize_t>BLOCK_DEPTH, last - start)
        reading = GramRows(g.left, g.scaling, rounds, start, buffer)
        run_ranges(team, read_gram_rows, &reading, 0, depth, 1, size * ELEMENT_COST)
        if g.right:
            reading = GramRows(g.right, g.scaling, rounds, start, other)
            run_ranges(team, read_gram_rows, &reading, 0, depth, 1, size * ELEMENT_COST)
        p = new_product(0, size, size, g.format, add_to_total, &total)
        p.lower_only = True
        add_term(&p, Operand(buffer, stride, True, g.holds_bytes),
                 Operand(other, stride, True, g.holds_bytes), depth)
        multiply(team, &p, 1)


cdef void add_gram_part_alone(void* job, Py_ssize_t part, real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    add_gram_part(&team, <GramJob*>job, part, scratch + PRODUCT_SCRATCH)


def add_gram(Table left not None, Table right, scaling, double[:, ::1] total, int n_threads,
             bint holds_bytes=False, str format="full"):
    """Add the lower triangle of left' right (or left' left) to the total.

    holds_bytes: the scaled values are whole numbers from -255 to 255, so the result is exact.
    """
    cdef Py_ssize_t size = left.rows.n_columns, part
    cdef Py_ssize_t buffer_size = (1 if right is None else 2) * BLOCK_DEPTH * padded(size)
    if (not size == total.shape[0] == total.shape[1] or (right is not None and (
            right.rows.n_rows != left.rows.n_rows or right.rows.n_columns != size))):
        raise ValueError("the arrays do not match the table")
    cdef Arena arena = Arena()
    cdef GramJob job = GramJob(
        &left.rows, NULL, uniform_scaling(1), holds_bytes, FORMATS[format] if IS_FLOAT32 else FULL,
        new_parts(arena, min(2**21 // (size * size), left.rows.n_rows // (512 + 2 * size)),
                  &total[0, 0], size * size))
    if right is not None:
        job.right = &right.rows
    if scaling is not None:
        job.scaling = fastest_scaling(arena, scaling, size, OFFSET_ROUNDING)  # its square counts
    cdef bint one_part_each = job.parts.n >= n_threads
    cdef Team team = new_team(arena, n_threads, PRODUCT_SCRATCH + one_part_each * buffer_size,
                              <double>left.rows.n_rows * size * (size + ELEMENT_COST))
    cdef real* buffer = NULL if one_part_each else arena.reals(buffer_size)
    with nogil:
        if one_part_each:
            run_tasks(&team, add_gram_part_alone, &job, job.parts.n,
                      <double>left.rows.n_rows * size * size)
        else:
            for part in range(job.parts.n):
                add_gram_part(&team, &job, part, buffer)
        add_parts(&team, &job.parts)


cdef enum:
    LISTED_ENTRIES = 1024

cdef struct SparseGramJob:
    const RowData* rows
    double* total
    Py_ssize_t stride, n_parts


cdef void add_sparse_gram_rows(void* job, Py_ssize_t part, real* scratch) noexcept nogil:
    """A part owns every n_parts-th row of the result. It lists its entries without a branch."""
    cdef SparseGramJob g = (<SparseGramJob*>job)[0]
    cdef RowData rows = g.rows[0]
    cdef Py_ssize_t* owned = <Py_ssize_t*>scratch  # each entry, after the first of its row
    cdef Py_ssize_t row, entry, other, i, n = 0
    cdef double* out
    cdef double x
    for row in range(rows.n_rows):
        for entry in range(first_entry(&rows, row), first_entry(&rows, row + 1)):
            owned[n], owned[n + 1] = first_entry(&rows, row), entry
            n += 2 * (column_at(&rows, entry) & (g.n_parts - 1) == part)
        if n < LISTED_ENTRIES and row + 1 < rows.n_rows:
            continue
        for i in range(0, n, 2):
            entry = owned[i + 1]
            x, out = value_at(&rows, entry), g.total + column_at(&rows, entry) * g.stride
            for other in range(owned[i], entry + 1):
                out[column_at(&rows, other)] += x * value_at(&rows, other)
        n = 0


def add_sparse_gram(Table table not None, double[:, ::1] total, int n_threads):
    """Add the lower triangle of table' table, for CSR rows whose indices are sorted."""
    if not table.rows.starts or not table.rows.n_columns == total.shape[0] <= total.shape[1]:
        raise ValueError("the array does not match the table")
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, 2 * LISTED_ENTRIES + 4 * table.rows.longest_row + 4)
    cdef double cost = first_entry(&table.rows, table.rows.n_rows) * 4.0 * ELEMENT_COST
    cdef SparseGramJob job = SparseGramJob(&table.rows, &total[0, 0], total.shape[1], 1)
    while job.n_parts < threads_for(&team, cost):
        job.n_parts *= 2
    with nogil:
        run_tasks(&team, add_sparse_gram_rows, &job, job.n_parts, cost)
