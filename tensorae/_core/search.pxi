# Nearest points among dense ones, by the tile. Float32 builds only.
#
# A query searches its own cell first, which gives a radius. It then visits another cell only if
# that cell could be within `reach` times the radius. A reach of 1 is exact. With one cell, this is
# a plain exhaustive search.

cdef enum:
    MEASURED_ROWS = 16  # that are read at a time

cdef struct SearchTask:
    Py_ssize_t first, n_rows, home  # its rows are order[first:first + n_rows]

cdef struct SearchJob:
    const IndexData* index
    Results results
    const RowData* sketches
    double reach
    bint seeks_clear_winners
    Py_ssize_t task_rows
    Py_ssize_t* order
    SearchTask* tasks

cdef struct Workspace:
    double* scaling    # from the rows to the points' scale, less the home centre; twice
    double* exact      # one query, or MEASURED_ROWS
    real* centred      # the task's queries, so scaled
    real* shifted      # those that visit a cell, less its centre
    real* directions   # from the home centre to each other one
    real* aparts       # the distance to each
    real* walls        # how far along its direction each cell begins
    real* radii        # of their bounding balls
    real* lists
    Podium* podiums
    real slack
    uint64_t* visitors  # FLAG_WORDS per cell, a bit per query
    SparseRows sparse  # the queries, or their gaps
    real reaches[MOST_QUERIES]
    real lengths[MOST_QUERIES]
    Query queries[MOST_QUERIES]
    Query* listed[MOST_QUERIES]


cdef class DenseIndex(Cells):
    """Any number of threads may search it."""

    def search(self, Table queries not None, Py_ssize_t k, double factor, double unit,
               const Py_ssize_t[::1] homes, double reach, bint needs_distances, int n_threads,
               Table sketches=None):
        """The distances and ids that Results describes; None if a row was unusable.

        homes: each row's own cell, if there are several.
        """
        cdef const IndexData* d = &self.data
        cdef Py_ssize_t n_rows = queries.rows.n_rows
        cdef SearchJob job
        found = new_results(&job.results, queries, k, d.n_points, d.measured_columns)
        job.results.factor, job.results.unit = factor, unit
        job.index, job.reach, job.results.needs_distances = d, reach, needs_distances
        if not n_rows:
            return found
        if ((d.kind == SPARSE_ROWS and not queries.rows.starts)
                or (d.n_cells > 1 if homes is None else homes.shape[0] != n_rows)):
            raise ValueError("the queries do not match the index")
        if d.kind == SKETCHED:
            if (sketches is None or sketches.rows.n_columns != d.n_columns
                    or sketches.rows.n_rows != n_rows or k != 1):
                raise ValueError("the sketches do not match the queries")
            job.sketches = &sketches.rows

        job.seeks_clear_winners = (k == 1 and d.kind == COMPLETE and homes is None
                                   and d.n_columns <= SHORT_ROW and d.n_points < 2**24)

        # Few enough rows to stay in cache, and to give each thread the same number of tasks.
        cdef Py_ssize_t width = d.n_columns + query_size(k)
        cdef Py_ssize_t most = min(480, max(max(32768 // width, 1), min(96, 1048576 // width)))
        cdef Py_ssize_t n_tasks = round_up(ceil_div(n_rows, most), max(1, n_threads))
        job.task_rows = min(most, round_up(ceil_div(n_rows, n_tasks), TILE_ROWS))
        cdef Arena arena = Arena()
        n_tasks = plan_search(&job, arena, homes)
        cdef Workspace sizes
        cdef double cost = <double>n_rows * d.n_points * (d.n_columns + 8)
        cdef Team team = new_team(
            arena, n_threads if n_tasks > 1 else 1, lay_out(&job, NULL, &sizes), cost)
        run_long_tasks(&team, search_task, &job, n_tasks, cost)
        return None if job.results.has_failed else found


cdef Py_ssize_t plan_search(SearchJob* job, Arena arena, const Py_ssize_t[::1] homes) except -1:
    """Sort the rows by cell, and cut each cell's rows into even tasks; returns their number."""
    cdef Py_ssize_t n_rows = job.results.rows.n_rows, n_cells = job.index.n_cells
    cdef Py_ssize_t row, cell, i, n, n_parts, first = 0, n_tasks = 0
    cdef Py_ssize_t* places = <Py_ssize_t*>arena.take(n_cells + n_rows, sizeof(Py_ssize_t))
    job.order = NULL if homes is None else places + n_cells
    job.tasks = <SearchTask*>arena.take(n_cells + n_rows // job.task_rows, sizeof(SearchTask))
    memset(places, 0, n_cells * sizeof(Py_ssize_t))
    if homes is None:
        places[0] = n_rows
    else:
        for row in range(n_rows):
            if not 0 <= homes[row] < n_cells:
                raise ValueError("a cell number is out of range")
            places[homes[row]] += 1
    for cell in range(n_cells):
        n, places[cell] = places[cell], first
        n_parts = ceil_div(n, job.task_rows)
        for i in range(n_parts):
            job.tasks[n_tasks] = SearchTask(first, n * (i + 1) // n_parts - n * i // n_parts, cell)
            first += job.tasks[n_tasks].n_rows
            n_tasks += 1
    if homes is not None:
        for row in range(n_rows):
            job.order[places[homes[row]]] = row
            places[homes[row]] += 1
    return n_tasks


cdef Py_ssize_t lay_out(const SearchJob* job, real* scratch, Workspace* w) noexcept nogil:
    """Place the buffers in the scratch, after the product's own; returns the reals needed."""
    cdef const IndexData* d = job.index
    cdef Py_ssize_t used = round_up(PRODUCT_SCRATCH, PADDING), n = job.task_rows
    cdef Py_ssize_t row_bytes = padded(d.n_columns) * sizeof(real)
    cdef Py_ssize_t n_entries = n * (
        d.n_columns if d.kind == WITH_GAPS else job.results.rows.longest_row)
    w.lists = <real*>carve(scratch, &used, n * query_size(job.results.k) * sizeof(real))
    if d.transposed:
        w.sparse.starts = <Py_ssize_t*>carve(scratch, &used, (n + 1) * sizeof(Py_ssize_t))
        w.sparse.indices = <int32_t*>carve(scratch, &used, n_entries * sizeof(int32_t))
        w.sparse.values = <real*>carve(scratch, &used, n_entries * sizeof(real))
    if d.kind == SPARSE_ROWS:
        w.exact = NULL
        return used
    w.scaling = <double*>carve(scratch, &used, 4 * d.n_columns * sizeof(double))
    w.exact = <double*>carve(scratch, &used, d.measured_stride * sizeof(double) * (
        MEASURED_ROWS if job.seeks_clear_winners else 1))
    w.podiums = <Podium*>carve(scratch, &used, n * job.seeks_clear_winners * sizeof(Podium))
    w.centred = <real*>carve(scratch, &used, n * row_bytes)
    w.shifted = <real*>carve(scratch, &used, (n + 1) * row_bytes)
    w.directions = <real*>carve(scratch, &used, d.n_cells * row_bytes)
    w.aparts = <real*>carve(scratch, &used, padded(d.n_cells) * sizeof(real))
    w.walls = <real*>carve(scratch, &used, padded(d.n_cells) * sizeof(real))
    w.radii = <real*>carve(scratch, &used, padded(d.n_cells) * sizeof(real))
    w.visitors = <uint64_t*>carve(scratch, &used, d.n_cells * FLAG_WORDS * sizeof(uint64_t))
    return used


cdef double measure_complete(const Screen* s, Py_ssize_t _row, Py_ssize_t point) noexcept nogil:
    cdef const IndexData* d = <const IndexData*>s.points
    return squared_distance(s.x, d.measured + point * d.measured_stride, d.measured_columns, False)


cdef double measure_with_gaps(const Screen* s, Py_ssize_t _row, Py_ssize_t point) noexcept nogil:
    cdef const IndexData* d = <const IndexData*>s.points
    return squared_distance(s.x, d.points + point * d.exact_stride, d.n_columns, True)


cdef double measure_sparse_row(const Screen* s, Py_ssize_t row, Py_ssize_t point) noexcept nogil:
    cdef const IndexData* d = <const IndexData*>s.points
    return distance_to_sparse(d.points + point * d.exact_stride, d.squared_norms[point],
                              s.results.rows, row, s.results.factor)


cdef void read_sparse_queries(const SearchJob* job, Workspace* w, Py_ssize_t n_rows) noexcept nogil:
    cdef const RowData* rows = job.results.rows
    cdef Py_ssize_t i, j, row, place = 0
    w.sparse.starts[0] = 0
    for i in range(n_rows):
        row, w.lengths[i] = w.queries[i].row, 0
        for j in range(first_entry(rows, row), first_entry(rows, row + 1)):
            w.sparse.indices[place] = column_at(rows, j)
            w.sparse.values[place] = <real>(value_at(rows, j) * job.results.factor)
            w.lengths[i] += w.sparse.values[place] * w.sparse.values[place]
            place += 1
        w.sparse.starts[i + 1] = place


cdef void list_gaps(real* x, Py_ssize_t n, SparseRows gaps, Py_ssize_t row) noexcept nogil:
    """Each NaN becomes a zero, and a one in that row of the gaps."""
    cdef Py_ssize_t start, j, place = gaps.starts[row] if row else 0
    cdef uint64_t flags
    cdef ivec known
    gaps.starts[row] = place
    for start in range(0, n, 64):
        flags = 0
        for j from start <= j < min(start + 64, n) by LANES:
            known = less(splat(-1), absolute(load(x + j)))
            store(x + j, keep(known, load(x + j)))
            flags |= <uint64_t>lane_flags(~known) << (j - start)
        while flags:
            gaps.indices[place], gaps.values[place] = start + lowest_flag(flags), 1
            place, flags = place + 1, flags & (flags - 1)
    gaps.starts[row + 1] = place


cdef void read_dense_queries(const SearchJob* job, Workspace* w, Py_ssize_t n_rows,
                             const double* centre) noexcept nogil:
    cdef const IndexData* d = job.index
    cdef const RowData* rows = job.results.rows
    cdef Py_ssize_t i, j, n = d.n_columns, stride = padded(n)
    cdef Scaling scaling = column_scaling(w.scaling, w.scaling + n)
    cdef double factor = job.results.factor, inverse = 1 / factor  # a power of two
    for j in range(n):
        w.scaling[j], w.scaling[n + j] = centre[j] * inverse, factor
    if d.kind == SKETCHED:  # centred and scaled already
        rows, scaling = job.sketches, uniform_scaling(1)
    elif n_rows > 4:
        scaling = in_reals(scaling, n, 0, w.scaling + 2 * n)
    memset(w.exact + d.measured_stride - EXACT_LANES, 0, EXACT_LANES * sizeof(double))
    if job.order:
        for i in range(n_rows):
            prefetch_row(rows, w.queries[min(i + 4, n_rows - 1)].row)
            read_row(rows, w.queries[i].row, scaling, w.centred + i * stride)
    else:
        read_padded(rows, w.queries[0].row, n_rows, scaling, w.centred, stride)
    for i in range(n_rows if d.kind == WITH_GAPS else 0):
        list_gaps(w.centred + i * stride, n, w.sparse, i)
    cdef Block block = Block(by_rows(w.centred, stride), n_rows, n)
    for i from 0 <= i < n_rows by LANES:
        store(w.lengths + i, squared_lengths(&block, i))


cdef Py_ssize_t settle_clear_winners(SearchJob* job, Workspace* w, Py_ssize_t n_rows,
                                     real* scratch) noexcept nogil:
    """Of rows that follow each other. The others move to the front; returns their number."""
    cdef const IndexData* d = job.index
    cdef Results* results = &job.results
    cdef Py_ssize_t i, point, first = w.queries[0].row, n_left = 0, stride = padded(d.n_columns)
    cdef real margins[MOST_QUERIES]
    cdef real winners[MOST_QUERIES]
    cdef double* x
    find_clear_winners(d, w.centred, w.lengths, n_rows, w.podiums, margins, winners, scratch)
    memset(w.exact, 0, MEASURED_ROWS * d.exact_stride * sizeof(double))
    for i in range(n_rows):
        if results.needs_distances and i % MEASURED_ROWS == 0:
            read_scaled(results.rows, first + i, min(<Py_ssize_t>MEASURED_ROWS, n_rows - i),
                        uniform_scaling(results.factor), w.exact, d.exact_stride)
        x, point = w.exact + i % MEASURED_ROWS * d.exact_stride, <Py_ssize_t>winners[i]
        if point < 0:
            if not results.needs_distances:
                read_scaled(results.rows, first + i, 1, uniform_scaling(results.factor), x, 0)
            point = nearest_rival(d, w.podiums + i, margins[i], x)
        results.ids[first + i] = point
        if point < 0:
            memmove(w.centred + n_left * stride, w.centred + i * stride, stride * sizeof(real))
            w.queries[n_left].row, w.lengths[n_left] = first + i, w.lengths[i]
            n_left += 1
        elif results.needs_distances:
            results.distances[first + i] = results.unit * sqrt(
                squared_distance(x, d.points + point * d.exact_stride, d.n_columns, False))
        else:
            results.distances[first + i] = INFINITY
    return n_left


cdef void screen_cell(const IndexData* d, const Cell* cell, Screen* screen, const Workspace* w,
                      const real* left, Py_ssize_t n_rows, real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    cdef Product p = new_product(0, n_rows, cell.size, d.format, NULL, screen)
    cdef Py_ssize_t stride = padded(d.n_columns)
    p.finish_strip = screen_rows
    screen.first_point, screen.longest = cell.first, cell.longest
    screen.start_scores = p.start = cell.start_scores
    if d.transposed:  # for gaps, this gives back the part of |b|^2 / 2 that falls in them
        p.sparse, p.sparse_right = w.sparse, by_columns(d.transposed, padded(cell.size))
    if d.kind != SPARSE_ROWS:
        add_term(&p, by_rows(left, stride), by_rows(NULL, 0), d.n_columns)
        p.terms[0].packed = cell.packed
    multiply(&team, &p, 1)


cdef void flag_visitors(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                        Py_ssize_t n) noexcept nogil:
    """sums: how far the query already is along each cell's direction."""
    cdef Workspace* w = <Workspace*>job
    cdef vec reach = splat(w.reaches[row]), length = splat(w.lengths[row])
    cdef vec along, apart, rim, to_centre
    cdef Py_ssize_t j, cell
    cdef unsigned flags
    for j from 0 <= j < n by LANES:
        along, apart = load(sums + j), load(w.aparts + column + j)
        rim = reach + load(w.radii + column + j)
        to_centre = (length + apart * apart) * splat(1 - w.slack) - 2 * apart * along  # squared
        flags = lane_flags(
            ~(less(along + reach, load(w.walls + column + j)) | less(rim * rim, to_centre)))
        while flags:
            cell = column + j + lowest_flag(flags)
            flags &= flags - 1
            if cell < column + n:
                w.visitors[cell * FLAG_WORDS + row // 64] |= <uint64_t>1 << (row % 64)


cdef void choose_visitors(const SearchJob* job, Workspace* w, Py_ssize_t home, Py_ssize_t n_rows,
                          real* scratch) noexcept nogil:
    cdef const IndexData* d = job.index
    cdef Py_ssize_t i, n = d.n_columns, stride = padded(n)
    find_directions(d, home, w.directions, w.aparts)
    for i in range(d.n_cells):
        w.walls[i] = <real>(w.aparts[i] * 0.999999 - d.cells[i].extents[home])
        w.radii[i] = <real>(sqrt(d.cells[i].longest + UNDERFLOW) * 1.000001)
    w.slack = <real>(2 * d.slack)
    for i in range(n_rows):
        w.reaches[i] = <real>(job.reach * sqrt(w.queries[i].ceilings[job.results.k - 1]) * 1.000001
                              + d.slack * sqrt(w.lengths[i] + UNDERFLOW))
    memset(w.visitors, 0, d.n_cells * FLAG_WORDS * sizeof(uint64_t))
    cdef Team team = alone(scratch)
    cdef Product p = new_product(0, n_rows, d.n_cells, d.format, flag_visitors, w)
    add_term(&p, by_rows(w.centred, stride), by_rows(w.directions, stride), n)
    multiply(&team, &p, 1)


cdef Py_ssize_t gather_visitors(const SearchJob* job, Workspace* w, Py_ssize_t home,
                                Py_ssize_t cell) noexcept nogil:
    """List the queries that visit a cell, centred on it; returns their number."""
    cdef const IndexData* d = job.index
    cdef Py_ssize_t n = d.n_columns, stride = padded(n), count = 0, word, i, j
    cdef real* shift = w.shifted + job.task_rows * stride
    cdef uint64_t flags
    cdef vec x, length
    for word in range(FLAG_WORDS):
        flags = w.visitors[cell * FLAG_WORDS + word]
        if flags and not count:
            centre_row(d.centres + home * d.exact_stride, d.centres + cell * d.exact_stride, n,
                       shift)
        while flags:
            i, length = 64 * word + lowest_flag(flags), splat(0)
            flags &= flags - 1
            for j from 0 <= j < n by LANES:
                x = load(w.centred + i * stride + j) + load(shift + j)
                store(w.shifted + count * stride + j, x)
                length += x * x
            w.listed[count], w.lengths[count] = w.queries + i, lane_sum(length)
            count += 1
    return count


cdef void search_task(void* job_pointer, Py_ssize_t number, real* scratch) noexcept nogil:
    cdef SearchJob* job = <SearchJob*>job_pointer
    cdef const IndexData* d = job.index
    cdef SearchTask task = job.tasks[number]
    cdef Py_ssize_t i, n_visitors
    cdef Workspace w
    if job.results.has_failed:
        return
    lay_out(job, scratch, &w)
    cdef Screen screen = Screen(
        results=&job.results, slack=d.slack, is_one_sided=d.kind == SKETCHED,
        measure=measure_complete, points=d, x=w.exact, must_read_x=w.exact != NULL, squared_norm=0,
        first_point=0, start_scores=NULL, longest=0, queries=&w.listed[0], lengths=&w.lengths[0])
    for i in range(task.n_rows):
        w.queries[i].row = job.order[task.first + i] if job.order else task.first + i
    if d.kind == SPARSE_ROWS:
        screen.measure = measure_sparse_row
        read_sparse_queries(job, &w, task.n_rows)
    else:
        screen.measure = measure_with_gaps if d.kind == WITH_GAPS else measure_complete
        read_dense_queries(job, &w, task.n_rows, d.centres + task.home * d.exact_stride)
    if job.seeks_clear_winners:
        task.n_rows = settle_clear_winners(job, &w, task.n_rows, scratch)
        if not task.n_rows:
            return

    for i in range(task.n_rows):
        w.listed[i] = w.queries + i
        start_query(w.queries + i, &job.results, w.queries[i].row,
                    w.lists + i * query_size(job.results.k))
    screen_cell(d, d.cells + task.home, &screen, &w, w.centred, task.n_rows, scratch)
    if d.n_cells > 1:
        choose_visitors(job, &w, task.home, task.n_rows, scratch)
        for i in range(d.n_cells):
            n_visitors = gather_visitors(job, &w, task.home, i) if i != task.home else 0
            if n_visitors:
                screen_cell(d, d.cells + i, &screen, &w, w.shifted, n_visitors, scratch)
    for i in range(task.n_rows):
        end_query(&screen, w.queries + i)
