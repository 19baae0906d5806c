# A table's rows, converted and changed, in an array of their own.

cdef struct CopyJob:
    const RowData* rows
    const Py_ssize_t* chosen  # NULL for all
    Scaling scaling
    Scaling by_row            # not used if its offset is NULL
    real* out
    Py_ssize_t stride

cdef struct BallJob:
    const RowData* rows
    Scaling scaling           # to offsets from the centre, in radii
    const double* means
    double factor
    float* out
    Py_ssize_t stride

cdef struct FillingJob:
    const RowData* rows
    const double* stand_ins
    const Py_ssize_t* chosen
    double* out


cdef check_row_numbers(const Py_ssize_t[::1] numbers, Py_ssize_t n_rows):
    cdef Py_ssize_t i, n_outside = 0
    for i in range(numbers.shape[0]):
        n_outside += <size_t>numbers[i] >= <size_t>n_rows
    if n_outside:
        raise ValueError("the number of a row or a group is out of range")


cdef void copy_some_rows(void* job, Py_ssize_t first, Py_ssize_t last,
                         real* _scratch) noexcept nogil:
    cdef CopyJob c = (<CopyJob*>job)[0]
    cdef Py_ssize_t start, row, j, n = c.rows.n_columns
    cdef Py_ssize_t step = 1 if c.chosen else max(16, 32768 // (c.stride + 1))
    for start from first <= start < last by step:
        if c.chosen:
            prefetch_row(c.rows, c.chosen[min(start + 8, last - 1)])
        read_reals(c.rows, c.chosen[start] if c.chosen else start, min(step, last - start),
                   c.scaling, c.out + start * c.stride, c.stride)
        for row in range(start, min(start + step, last)):
            if c.by_row.offset:
                for j in range(row * c.stride, row * c.stride + n):
                    c.out[j] = <real>scaled(c.out[j], c.by_row, row)
            for j in range(row * c.stride + n, (row + 1) * c.stride):
                c.out[j] = 0


def copy_rows(Table table not None, scaling, real[:, ::1] out, int n_threads, bint by_row=False,
              const Py_ssize_t[::1] chosen=None):
    """Write the chosen rows, or all, scaled and padded with zeros.

    scaling: a factor, or the offsets and factors of the columns (or, by_row, of out's rows).
    """
    cdef const RowData* rows = &table.rows
    cdef Py_ssize_t n_rows = rows.n_rows if chosen is None else chosen.shape[0]
    if out.shape[0] != n_rows or out.shape[1] < rows.n_columns:
        raise ValueError("the array does not match the table")
    cdef Arena arena = Arena()
    cdef CopyJob job = CopyJob(
        rows, NULL, uniform_scaling(1), uniform_scaling(1), &out[0, 0], out.shape[1])
    if chosen is not None:
        check_row_numbers(chosen, rows.n_rows)
        job.chosen = &chosen[0]
    if by_row:
        job.by_row = scaling_in(scaling, n_rows)
    elif isinstance(scaling, float):
        job.scaling = uniform_scaling(scaling)
    else:
        job.scaling = fastest_scaling(arena, scaling, rows.n_columns)
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        run_ranges(&team, copy_some_rows, &job, 0, n_rows, 16, job.stride * ELEMENT_COST)


cdef void limit_some_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* x) noexcept nogil:
    cdef BallJob b = (<BallJob*>job)[0]
    cdef Py_ssize_t row, j, n = b.rows.n_columns
    cdef double radii, share
    for row in range(first, last):
        read_row(b.rows, row, b.scaling, x)
        radii = length_of(x, n)
        share = (1 + log(radii) / 4) / radii if radii > 1 else 1
        for j in range(n):
            b.out[row * b.stride + j] = <float>((x[j] * share - b.means[j]) * b.factor)


def limit_rows(Table table not None, scaling, const double[::1] means, double factor,
               float[:, :] out, int n_threads):
    """Write (x - means) * factor, where x is a scaled row: of length 1 + ln(r) / 4 if r > 1."""
    cdef Py_ssize_t n = table.rows.n_columns
    if (IS_FLOAT32 or out.shape[0] != table.rows.n_rows or not n == out.shape[1] == means.shape[0]
            or (n > 1 and out.strides[1] != sizeof(float))):
        raise ValueError("the arrays do not match the table")
    cdef BallJob job = BallJob(&table.rows, scaling_in(scaling, n), &means[0], factor, &out[0, 0],
                               out.strides[0] // <Py_ssize_t>sizeof(float))
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, padded(n))
    with nogil:
        run_ranges(&team, limit_some_rows, &job, 0, out.shape[0], 1, 2 * (n + 16) * ELEMENT_COST)


cdef void fill_some_rows(void* job, Py_ssize_t first, Py_ssize_t last,
                         real* _scratch) noexcept nogil:
    cdef FillingJob f = (<FillingJob*>job)[0]
    cdef Py_ssize_t start, row, j, n = f.rows.n_columns
    cdef const double* stand_in
    cdef double* x
    cdef double other
    for start in range(first, last, 16):
        read_scaled(f.rows, start, min(16, last - start), uniform_scaling(1), f.out + start * n, n)
        for row in range(start, min(start + 16, last)):
            x, stand_in = f.out + row * n, f.stand_ins + f.chosen[row] * n
            for j in range(n):
                other = stand_in[j]
                x[j] = x[j] if x[j] == x[j] else other


def fill_gaps(Table table not None, const double[:, ::1] stand_ins, const Py_ssize_t[::1] chosen,
              double[:, ::1] out, int n_threads):
    """Write the rows, with each NaN replaced from the stand-in that was chosen for its row."""
    cdef Py_ssize_t n = table.rows.n_columns
    if (not table.rows.n_rows == out.shape[0] == chosen.shape[0]
            or not n == out.shape[1] == stand_ins.shape[1]):
        raise ValueError("the arrays do not match the table")
    check_row_numbers(chosen, stand_ins.shape[0])
    cdef FillingJob job = FillingJob(&table.rows, &stand_ins[0, 0], &chosen[0], &out[0, 0])
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        run_ranges(&team, fill_some_rows, &job, 0, out.shape[0], 16, n * ELEMENT_COST)
