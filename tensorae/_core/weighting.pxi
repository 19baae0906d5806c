# (1 + ln count) idf, in rows of unit length. A value below 1 stands for itself.

cdef struct WeightingJob:
    const RowData* rows
    const double* idf
    float* out


cdef void weigh_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* scratch) noexcept nogil:
    cdef WeightingJob* w = <WeightingJob*>job
    cdef RowData rows = w.rows[0]
    cdef Py_ssize_t row, i, start, n
    cdef double* values = <double*>scratch
    cdef double count, squares
    cdef double small_counts[16]
    for i in range(16):
        small_counts[i] = 1 + log(i) if i else 0
    for row in range(first, last):
        start, squares = first_entry(&rows, row), 1e-300
        n = first_entry(&rows, row + 1) - start
        for i in range(n):
            count = value_at(&rows, start + i)
            if 0 <= count < 16 and count == <int>count:
                count = small_counts[<int>count]
            elif count > 1:
                count = 1 + log(count)
            values[i] = count * w.idf[column_at(&rows, start + i)]
            squares += values[i] * values[i]
        squares = 1 / sqrt(squares)
        for i in range(n):
            w.out[start + i] = <float>(values[i] * squares)


def weigh_counts(Table table not None, const double[::1] idf, float[::1] out, int n_threads):
    """Write a value for each entry of a CSR table."""
    cdef const RowData* rows = &table.rows
    if (not rows.starts or idf.shape[0] != rows.n_columns
            or out.shape[0] != first_entry(rows, rows.n_rows)):
        raise ValueError("the arrays do not match the table")
    cdef WeightingJob job = WeightingJob(rows, &idf[0], &out[0])
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, 2 * rows.longest_row)
    with nogil:
        run_ranges(&team, weigh_rows, &job, 0, rows.n_rows, 1,
                   4.0 * ELEMENT_COST * out.shape[0] / max(1, rows.n_rows))
