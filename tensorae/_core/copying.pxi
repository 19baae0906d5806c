# A table's rows, converted and scaled, in an array of their own.

cdef struct CopyJob:
    const RowData* rows
    Scaling scaling
    Scaling by_row  # not used if its offset is NULL
    real* out
    Py_ssize_t stride


cdef void copy_some_rows(void* job, Py_ssize_t first, Py_ssize_t last,
                         real* _scratch) noexcept nogil:
    cdef CopyJob c = (<CopyJob*>job)[0]
    cdef Py_ssize_t start, row, j, n = c.rows.n_columns, step = max(8, 32768 // c.stride)
    for start from first <= start < last by step:
        read_reals(c.rows, start, min(step, last - start), c.scaling, c.out + start * c.stride,
                   c.stride)
        for row in range(start, min(start + step, last)):
            if c.by_row.offset:
                for j in range(row * c.stride, row * c.stride + n):
                    c.out[j] = <real>scaled(c.out[j], c.by_row, row)
            for j in range(row * c.stride + n, (row + 1) * c.stride):
                c.out[j] = 0


def copy_rows(Table table not None, scaling, real[:, ::1] out, int n_threads, bint by_row=False):
    """Write the rows, scaled and padded with zeros.

    scaling: a factor, or the offsets and factors of the columns (or, by_row, of the rows).
    """
    cdef const RowData* rows = &table.rows
    if out.shape[0] != rows.n_rows or out.shape[1] < rows.n_columns:
        raise ValueError("the array does not match the table")
    cdef CopyJob job = CopyJob(
        rows, uniform_scaling(1), uniform_scaling(1), &out[0, 0], out.shape[1])
    if by_row:
        job.by_row = scaling_in(scaling, rows.n_rows)
    elif isinstance(scaling, float):
        job.scaling = uniform_scaling(scaling)
    else:
        job.scaling = scaling_in(scaling, rows.n_columns)
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        run_ranges(&team, copy_some_rows, &job, 0, rows.n_rows, 8, job.stride * ELEMENT_COST)
