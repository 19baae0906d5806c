# Nearest points among sparse ones. The products come from the points' columns, so a query pays
# only for the points that share a column with it, plus one screening pass. Float32 builds only.

cdef struct SparseIndexData:
    const RowData* points
    SparseRows by_column  # their transpose, times the factor
    real* half_lengths
    double longest, slack, factor

cdef struct SparseSearchJob:
    const SparseIndexData* index
    const RowData* rows
    Py_ssize_t k
    double* distances
    Py_ssize_t* ids


cdef class SparseIndex:
    """CSR points with sorted indices. Any number of threads may search it."""

    cdef SparseIndexData data
    cdef Arena arena
    cdef object owners

    def __cinit__(self, Table points not None, SparseMatrix by_column not None, double factor):
        cdef SparseIndexData* d = &self.data
        cdef const RowData* rows = &points.rows
        cdef Py_ssize_t i, entry
        cdef double length
        if (not IS_FLOAT32 or not rows.starts or by_column.n_rows != rows.n_columns
                or by_column.n_columns != rows.n_rows):
            raise ValueError("the transpose does not match the points")
        self.arena, self.owners = Arena(), (points, by_column)
        d.points, d.by_column, d.factor = rows, by_column.rows, factor
        d.slack = product_slack(FULL, rows.longest_row)
        d.half_lengths = self.arena.reals(padded(rows.n_rows))
        for i in range(padded(rows.n_rows)):
            d.half_lengths[i] = INFINITY
        for i in range(rows.n_rows):
            length = 0
            for entry in range(first_entry(rows, i), first_entry(rows, i + 1)):
                length += (value_at(rows, entry) * factor) ** 2
            d.half_lengths[i] = <real>((1 - d.slack) * length / 2)
            d.longest = max(d.longest, length)

    def search(self, Table queries not None, Py_ssize_t first, Py_ssize_t last,
               double[:, ::1] distances, Py_ssize_t[:, ::1] ids, int n_threads):
        """Fill in the squared distances and ids of the CSR rows first..last."""
        cdef const RowData* points = self.data.points
        check_results(queries, points.n_columns, points.n_rows, distances, ids)
        if not queries.rows.starts or not 0 <= first <= last <= queries.rows.n_rows:
            raise ValueError("the queries do not match the index")
        cdef SparseSearchJob job = SparseSearchJob(
            &self.data, &queries.rows, ids.shape[1], &distances[0, 0], &ids[0, 0])
        cdef Arena arena = Arena()
        cdef Team team = new_team(arena, n_threads, padded(points.n_rows) + 2 * points.n_columns)
        with nogil:
            run_ranges(&team, search_sparse_rows, &job, first, last, 1, 8.0 * points.n_rows)


cdef double measure_sparse_point(const void* index, const Query* q,
                                 Py_ssize_t point) noexcept nogil:
    cdef const SparseIndexData* d = <const SparseIndexData*>index
    return distance_to_sparse(q.x, q.squared_norm, d.points, point, d.factor)


cdef void search_sparse_rows(void* job_pointer, Py_ssize_t first, Py_ssize_t last,
                             real* sums) noexcept nogil:
    cdef const SparseSearchJob* job = <SparseSearchJob*>job_pointer
    cdef const SparseIndexData* d = job.index
    cdef SparseRows by_column = d.by_column
    cdef Py_ssize_t n_points = d.points.n_rows, row, entry, j, other
    cdef double* x = <double*>(sums + padded(n_points))
    cdef real value, length = 0
    cdef Query query
    cdef Query* listed = &query
    cdef Screen screen = Screen(job.k, d.slack, False, measure_sparse_point, d, 0, d.half_lengths,
                                d.longest, &listed, &length)
    memset(x, 0, d.points.n_columns * sizeof(double))
    for row in range(first, last):
        memset(sums, 0, padded(n_points) * sizeof(real))
        start_query(&query, job.distances + row * job.k, job.ids + row * job.k, job.k)
        query.x, query.squared_norm = x, 0
        for entry in range(first_entry(job.rows, row), first_entry(job.rows, row + 1)):
            j = column_at(job.rows, entry)
            x[j] = value_at(job.rows, entry) * d.factor
            query.squared_norm += x[j] * x[j]
            value = <real>x[j]
            for other in range(by_column.starts[j], by_column.starts[j + 1]):
                sums[by_column.indices[other]] += value * by_column.values[other]
        length = <real>query.squared_norm
        screen_run(&screen, sums, 0, 0, n_points)
        for entry in range(first_entry(job.rows, row), first_entry(job.rows, row + 1)):
            x[column_at(job.rows, entry)] = 0
