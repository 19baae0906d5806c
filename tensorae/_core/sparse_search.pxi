# Nearest points among sparse ones. The products come from the points' columns, so a query pays
# only for the points that share a column with it, plus one screening pass. Float32 builds only.

cdef struct SparseIndexData:
    const RowData* points
    SparseRows by_column  # their transpose, times the factor
    real* start_scores
    double longest, slack, factor

cdef struct SparseSearchJob:
    const SparseIndexData* index
    Results results
    Py_ssize_t n_tasks
    const Team* team
    double* dense_rows  # one for each thread; all zeros between queries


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
        d.start_scores = self.arena.reals(padded(rows.n_rows))
        for i in range(padded(rows.n_rows)):
            d.start_scores[i] = -INFINITY
        for i in range(rows.n_rows):
            length = 0
            for entry in range(first_entry(rows, i), first_entry(rows, i + 1)):
                length += (value_at(rows, entry) * factor) ** 2
            d.start_scores[i] = <real>((d.slack - 1) * length / 2)
            d.longest = max(d.longest, length)

    def search(self, Table queries not None, Py_ssize_t k, int n_threads):
        """The distances and ids for CSR rows; None if one was unusable."""
        cdef const RowData* points = self.data.points
        cdef Py_ssize_t n_rows = queries.rows.n_rows
        if not queries.rows.starts:
            raise ValueError("the queries do not match the index")
        cdef SparseSearchJob job
        found = new_results(&job.results, queries, k, points.n_rows, points.n_columns)
        job.results.factor, job.results.unit = self.data.factor, 1 / self.data.factor
        job.index, job.results.needs_distances = &self.data, True
        job.n_tasks = min(n_rows, max(<Py_ssize_t>n_threads, n_rows // 32))
        cdef Arena arena = Arena()
        cdef double cost = 8.0 * n_rows * points.n_rows
        cdef Py_ssize_t room = round_up(points.n_rows, SCAN) + query_size(k)
        cdef Team team = new_team(arena, n_threads, room, cost)
        dense_rows = np.zeros((team.size, points.n_columns))  # only the pages in use cost anything
        job.team, job.dense_rows = &team, <double*>address_of(dense_rows)
        run_long_tasks(&team, search_sparse_rows, &job, job.n_tasks, cost)
        return None if job.results.has_failed else found


cdef double measure_sparse_point(const Screen* s, Py_ssize_t row, Py_ssize_t point) noexcept nogil:
    cdef const SparseIndexData* d = <const SparseIndexData*>s.points
    return distance_to_sparse(s.x, s.squared_norm, d.points, point, d.factor, s.results.rows, row)


cdef void search_sparse_rows(void* job_pointer, Py_ssize_t task, real* scores) noexcept nogil:
    cdef SparseSearchJob* job = <SparseSearchJob*>job_pointer
    cdef const SparseIndexData* d = job.index
    cdef const RowData* rows = job.results.rows
    cdef SparseRows by_column = d.by_column
    cdef Py_ssize_t n_points = d.points.n_rows, row, entry, j, other
    cdef double* x = job.dense_rows + thread_with(job.team, scores) * rows.n_columns
    cdef real value, length = 0
    cdef Query query
    cdef Query* listed = &query
    cdef Screen screen = Screen(
        results=&job.results, slack=d.slack, is_one_sided=False, measure=measure_sparse_point,
        points=d, x=x, must_read_x=False, squared_norm=0, first_point=0,
        start_scores=d.start_scores, longest=d.longest, queries=&listed, lengths=&length)
    for row in range(part_start(rows.n_rows, 1, job.n_tasks, task),
                     part_start(rows.n_rows, 1, job.n_tasks, task + 1)):
        if job.results.has_failed:
            return
        memcpy(scores, d.start_scores, round_up(n_points, LANES) * sizeof(real))
        start_query(&query, &job.results, row, scores + round_up(n_points, SCAN))
        screen.squared_norm = 0
        for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
            j = column_at(rows, entry)
            x[j] = value_at(rows, entry) * d.factor
            screen.squared_norm += x[j] * x[j]
            value = <real>x[j]
            for other in range(by_column.starts[j], by_column.starts[j + 1]):
                scores[by_column.indices[other]] += value * by_column.values[other]
        length = <real>screen.squared_norm
        screen_rows(&screen, scores, 0, 1, 0, n_points)
        end_query(&screen, &query)
        for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
            x[column_at(rows, entry)] = 0
