# Nearest points among dense ones, by the tile. Float32 builds only.
#
# The points lie in cells, each point in the cell of its nearest centre. A query searches its own
# cell first, which gives a radius. It then visits another cell only if that cell could be within
# `reach` times the radius, judged by its bounding ball and by its extent towards the query's cell.
# A reach of 1 is exact. With one cell, this is a plain exhaustive search.
#
# Long points can be screened by sketches: shorter rows whose distances are never the larger.

cdef enum QueryKind:
    COMPLETE
    WITH_GAPS    # NaN elements are left out of the distance
    SPARSE_ROWS  # multiplied as they are stored
    SKETCHED     # complete, and each comes with its sketch

QUERY_KINDS = {
    "complete": COMPLETE, "with_gaps": WITH_GAPS, "sparse": SPARSE_ROWS, "sketched": SKETCHED,
}

cdef enum:
    FLAG_WORDS = 8
    MOST_QUERIES = 64 * FLAG_WORDS  # in a task

# How far a sketch's squared length, or a product of two, may be off, as a share of their lengths.
cdef double SKETCH_ERROR = 4e-4
SKETCH_ALLOWANCE = SKETCH_ERROR

cdef struct Cell:
    Py_ssize_t first, size
    Packed packed          # its points, less its centre
    real* half_lengths
    double longest
    real* extents          # how far its points go from its centre towards each other centre

cdef struct IndexData:
    QueryKind kind
    Format format
    Py_ssize_t n_points, n_columns, exact_stride, n_cells
    const double* points   # those that are screened
    const double* centres
    const double* measured  # the points themselves, if the above are sketches
    Py_ssize_t measured_columns, measured_stride
    Cell* cells
    double slack
    Packed half_squares    # WITH_GAPS
    real* transposed       # SPARSE_ROWS
    double* squared_norms  # SPARSE_ROWS

cdef struct SearchJob:
    const IndexData* index
    const RowData* rows
    const RowData* sketches
    const Py_ssize_t* order  # task i takes the rows order[edges[i]:edges[i + 1]], in cell homes[i]
    const Py_ssize_t* edges
    const Py_ssize_t* homes
    const Py_ssize_t* hints  # a likely winner for each row; may be NULL
    Py_ssize_t k, task_rows
    double factor, reach     # the rows are multiplied by the factor
    double* distances
    Py_ssize_t* ids

cdef struct Workspace:
    double* exact      # the task's queries
    real* centred      # the same, less the home centre
    real* shifted      # those that visit a cell, less its centre; or the gaps
    real* directions   # from the home centre to each other one
    real* aparts       # the distance to each
    real* walls        # how far along its direction each cell begins
    real* radii        # of their bounding balls
    real slack
    uint64_t* visitors  # FLAG_WORDS per cell, a bit per query
    SparseRows sparse
    real reaches[MOST_QUERIES]
    real lengths[MOST_QUERIES]
    Query queries[MOST_QUERIES]
    Query* listed[MOST_QUERIES]


cdef class DenseIndex:
    """Points, sorted by cell, ready for one kind of query. Any number of threads may search it."""

    cdef IndexData data
    cdef Arena arena
    cdef object owners

    def __cinit__(self, const double[:, ::1] points, Py_ssize_t n_columns,
                  const Py_ssize_t[::1] starts, const double[:, ::1] centres, str kind, str format,
                  int n_threads, const double[:, ::1] measured=None, Py_ssize_t measured_columns=0):
        """points and centres have a spread of about 1, and are padded with zeros."""
        cdef IndexData* d = &self.data
        cdef Py_ssize_t i
        self.arena, self.owners = Arena(), (points, centres, measured)
        d.kind, d.format = QUERY_KINDS[kind], FORMATS[format]
        d.n_points, d.n_columns, d.n_cells = points.shape[0], n_columns, centres.shape[0]
        d.exact_stride = round_up(n_columns, EXACT_LANES)
        if (not IS_FLOAT32 or min(n_columns, d.n_cells) < 1 or d.format == BFLOAT16
                or not d.exact_stride == points.shape[1] == centres.shape[1]
                or starts.shape[0] != d.n_cells + 1 or starts[0] or starts[d.n_cells] != d.n_points
                or (np.diff(starts) < 1).any()
                or (d.kind != COMPLETE and d.n_cells > 1)
                or (d.kind in (WITH_GAPS, SPARSE_ROWS) and d.format != FULL)):
            raise ValueError("The model is damaged: its points do not match their cells.")
        d.points, d.centres = &points[0, 0], &centres[0, 0]
        d.slack = product_slack(d.format, n_columns) * (3 if d.kind == WITH_GAPS else 1)
        d.measured, d.measured_columns = d.points, n_columns
        if d.kind == SKETCHED:
            if measured is None or (measured.shape[0], measured.shape[1]) != (
                    d.n_points, round_up(measured_columns, EXACT_LANES)):
                raise ValueError("the sketches do not match their points")
            d.measured, d.measured_columns = &measured[0, 0], measured_columns
            d.slack += 2 * SKETCH_ERROR
        d.measured_stride = round_up(d.measured_columns, EXACT_LANES)
        d.cells = <Cell*>self.arena.take(d.n_cells, sizeof(Cell))
        for i in range(d.n_cells):
            d.cells[i].first, d.cells[i].size = starts[i], starts[i + 1] - starts[i]
            self.prepare_cell(d.cells + i, d.centres + i * d.exact_stride)
        if d.n_cells > 1:
            self.measure_cells(n_threads)

    cdef measure_cells(self, int n_threads):
        cdef IndexData* d = &self.data
        cdef Py_ssize_t i, across = padded(d.n_cells)
        cdef real* extents = self.arena.zeros(d.n_cells * across)
        for i in range(d.n_cells):
            d.cells[i].extents = extents + i * across
        cdef Arena temporary = Arena()
        cdef Team team = new_team(
            temporary, n_threads,
            PRODUCT_SCRATCH + across + (d.n_cells + MOST_QUERIES) * padded(d.n_columns))
        with nogil:
            run_tasks(&team, find_extents, d, d.n_cells,
                      <double>d.n_points * d.n_cells * d.n_columns)

    cdef prepare_cell(self, Cell* cell, const double* centre):
        cdef IndexData* d = &self.data
        cdef Py_ssize_t i, j, n = d.n_columns, stride = padded(n), across = padded(cell.size)
        cdef const double* points = d.points + cell.first * d.exact_stride
        cdef Arena temporary = Arena()
        cdef real* centred = temporary.reals(cell.size * stride)
        cdef double length
        if d.kind == SPARSE_ROWS:
            d.squared_norms = <double*>self.arena.take(cell.size, sizeof(double))
            d.transposed = self.arena.zeros(n * across)
        cell.half_lengths, cell.longest = self.arena.reals(across), 0
        for i in range(across):
            cell.half_lengths[i] = INFINITY
        for i in range(cell.size):
            length = squared_distance(points + i * d.exact_stride, centre, n, False)
            cell.half_lengths[i] = <real>((1 - d.slack) * length / 2)
            cell.longest = max(cell.longest, length)
            centre_row(points + i * d.exact_stride, centre, n, centred + i * stride)
            if d.kind == SPARSE_ROWS:
                d.squared_norms[i] = length
        if d.kind == SPARSE_ROWS:
            for j in range(n):
                for i in range(cell.size):
                    d.transposed[j * across + i] = centred[i * stride + j]
            return
        cell.packed = pack_whole(self.arena, by_rows(centred, stride), cell.size, n, d.format, 1)
        if d.kind == WITH_GAPS:
            for i in range(cell.size):
                for j in range(n):
                    centred[i * stride + j] *= centred[i * stride + j] / 2
            d.half_squares = pack_whole(self.arena, by_rows(centred, stride), cell.size, n, FULL, 1)

    def search(self, Table queries not None, double factor, const Py_ssize_t[::1] order,
               const Py_ssize_t[::1] edges, const Py_ssize_t[::1] homes, double reach,
               const Py_ssize_t[::1] hints, double[:, ::1] distances, Py_ssize_t[:, ::1] ids,
               int n_threads, Table sketches=None):
        """Fill in the squared distances and ids of the rows that the tasks name."""
        cdef const IndexData* d = &self.data
        cdef Py_ssize_t i, j, n_tasks = homes.shape[0], task_rows = 1
        check_results(queries, d.measured_columns, d.n_points, distances, ids)
        if (edges.shape[0] != n_tasks + 1 or (d.kind == SPARSE_ROWS and not queries.rows.starts)
                or (hints is not None and (hints.shape[0], ids.shape[1]) != (ids.shape[0], 1))):
            raise ValueError("the tasks do not match the index")
        if d.kind == SKETCHED and (sketches is None or sketches.rows.n_columns != d.n_columns
                                   or sketches.rows.n_rows != queries.rows.n_rows):
            raise ValueError("the sketches do not match the queries")
        for i in range(n_tasks):
            if not (0 <= edges[i] < edges[i + 1] <= min(order.shape[0], edges[i] + MOST_QUERIES)
                    and 0 <= homes[i] < d.n_cells):
                raise ValueError("a task is out of range")
            task_rows = max(task_rows, edges[i + 1] - edges[i])
            for j in range(edges[i], edges[i + 1]):
                if not (0 <= order[j] < ids.shape[0]
                        and (hints is None or 0 <= hints[order[j]] < d.n_points)):
                    raise ValueError("a row or a hint is out of range")

        cdef SearchJob job = SearchJob(
            d, &queries.rows, NULL, &order[0], &edges[0], &homes[0], NULL, ids.shape[1], task_rows,
            factor, reach, &distances[0, 0], &ids[0, 0])
        if d.kind == SKETCHED:
            job.sketches = &sketches.rows
        if hints is not None:
            job.hints = &hints[0]
        cdef Arena arena = Arena()
        cdef Workspace sizes
        cdef Team team = new_team(arena, n_threads, lay_out(&job, NULL, &sizes))
        with nogil:
            run_tasks(&team, search_task, &job, n_tasks,
                      <double>n_tasks * task_rows * d.n_points * (d.n_columns + 8))


cdef inline void centre_row(const double* x, const double* centre, Py_ssize_t n,
                            real* out) noexcept nogil:
    """x - centre, with zeros to the end of its last vector."""
    cdef Py_ssize_t j
    store(out + (n - 1) // LANES * LANES, splat(0))
    for j in range(round_up(n, EXACT_LANES)):
        out[j] = <real>(x[j] - centre[j])


cdef void find_directions(const IndexData* d, Py_ssize_t home, real* directions,
                          real* aparts) noexcept nogil:
    """The unit vector and the distance from one centre to each."""
    cdef Py_ssize_t i, j, n = d.n_columns, stride = padded(n)
    cdef const double* centre = d.centres + home * d.exact_stride
    cdef const double* other
    cdef double apart, to_unit
    for i in range(d.n_cells):
        other = d.centres + i * d.exact_stride
        apart = sqrt(squared_distance(other, centre, n, False))
        aparts[i], to_unit = <real>apart, 1 / apart if apart > 0 else 0
        for j in range(n):
            directions[i * stride + j] = <real>((other[j] - centre[j]) * to_unit)


cdef void keep_largest(void* largest, real* sums, Py_ssize_t _row, Py_ssize_t column,
                       Py_ssize_t n) noexcept nogil:
    cdef real* out = <real*>largest + column
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        store(out + j, larger(load(sums + j), load(out + j)))


cdef void find_extents(void* index, Py_ssize_t home, real* scratch) noexcept nogil:
    cdef const IndexData* d = <IndexData*>index
    cdef const Cell* cell = d.cells + home
    cdef Py_ssize_t n = d.n_columns, stride = padded(n), start, n_rows, i
    cdef real* directions = scratch + PRODUCT_SCRATCH + padded(d.n_cells)
    cdef real* centred = directions + d.n_cells * stride
    cdef Team team = alone(scratch)
    cdef Product p
    find_directions(d, home, directions, scratch + PRODUCT_SCRATCH)
    for start from 0 <= start < cell.size by MOST_QUERIES:
        n_rows = min(<Py_ssize_t>MOST_QUERIES, cell.size - start)
        for i in range(n_rows):
            centre_row(d.points + (cell.first + start + i) * d.exact_stride,
                       d.centres + home * d.exact_stride, n, centred + i * stride)
        p = new_product(0, n_rows, d.n_cells, d.format, keep_largest, cell.extents)
        add_term(&p, by_rows(centred, stride), by_rows(directions, stride), n)
        multiply(&team, &p, 1)
    for i in range(d.n_cells):
        cell.extents[i] += <real>(d.slack * sqrt(cell.longest + UNDERFLOW))


cdef inline real squared_length(const real* x, Py_ssize_t n) noexcept nogil:
    cdef vec total = splat(0)
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        total += load(x + j) * load(x + j)
    return lane_sum(total)


cdef inline void* carve(real* scratch, Py_ssize_t* used, Py_ssize_t n_bytes) noexcept nogil:
    cdef void* place = scratch + used[0] if scratch else NULL
    used[0] += round_up(ceil_div(n_bytes, sizeof(real)), PADDING)
    return place


cdef Py_ssize_t lay_out(const SearchJob* job, real* scratch, Workspace* w) noexcept nogil:
    """Place the buffers in the scratch, after the product's own; returns the reals needed."""
    cdef const IndexData* d = job.index
    cdef Py_ssize_t used = round_up(PRODUCT_SCRATCH, PADDING), n = job.task_rows
    cdef Py_ssize_t row_bytes = padded(d.n_columns) * sizeof(real)
    if d.kind == SPARSE_ROWS:
        w.sparse.starts = <Py_ssize_t*>carve(scratch, &used, (n + 1) * sizeof(Py_ssize_t))
        w.sparse.indices = <int32_t*>carve(scratch, &used, n * job.rows.longest_row * 4)
        w.sparse.values = <real*>carve(scratch, &used, n * job.rows.longest_row * sizeof(real))
        return used
    w.exact = <double*>carve(scratch, &used, n * d.measured_stride * sizeof(double))
    w.centred = <real*>carve(scratch, &used, n * row_bytes)
    w.shifted = <real*>carve(scratch, &used, (n + 1) * row_bytes)
    w.directions = <real*>carve(scratch, &used, d.n_cells * row_bytes)
    w.aparts = <real*>carve(scratch, &used, padded(d.n_cells) * sizeof(real))
    w.walls = <real*>carve(scratch, &used, padded(d.n_cells) * sizeof(real))
    w.radii = <real*>carve(scratch, &used, padded(d.n_cells) * sizeof(real))
    w.visitors = <uint64_t*>carve(scratch, &used, d.n_cells * FLAG_WORDS * sizeof(uint64_t))
    return used


cdef double measure_complete(const void* index, const Query* q, Py_ssize_t point) noexcept nogil:
    cdef const IndexData* d = <const IndexData*>index
    return squared_distance(q.x, d.measured + point * d.measured_stride, d.measured_columns, False)


cdef double measure_with_gaps(const void* index, const Query* q, Py_ssize_t point) noexcept nogil:
    cdef const IndexData* d = <const IndexData*>index
    return squared_distance(q.x, d.points + point * d.exact_stride, d.n_columns, True)


cdef double measure_sparse_row(const void* index, const Query* q, Py_ssize_t point) noexcept nogil:
    cdef const IndexData* d = <const IndexData*>index
    return distance_to_sparse(d.points + point * d.exact_stride, d.squared_norms[point], q.rows,
                              q.row, q.factor)


cdef void read_query(const SearchJob* job, Workspace* w, Py_ssize_t i,
                     const double* centre) noexcept nogil:
    cdef const IndexData* d = job.index
    cdef const RowData* rows = job.rows
    cdef Py_ssize_t j, n = d.n_columns, row = w.queries[i].row, place
    if d.kind == SPARSE_ROWS:
        place, w.lengths[i] = w.sparse.starts[i], 0
        for j in range(first_entry(rows, row), first_entry(rows, row + 1)):
            w.sparse.indices[place] = column_at(rows, j)
            w.sparse.values[place] = <real>(value_at(rows, j) * job.factor)
            w.lengths[i] += w.sparse.values[place] * w.sparse.values[place]
            place += 1
        w.sparse.starts[i + 1] = place
        return
    cdef double* x = w.exact + i * d.measured_stride
    cdef real* centred = w.centred + i * padded(n)
    memset(x + d.measured_stride - EXACT_LANES, 0, EXACT_LANES * sizeof(double))
    read_scaled(rows, row, uniform_scaling(job.factor), x)
    if d.kind == SKETCHED:  # centred and scaled already
        read_row(job.sketches, row, uniform_scaling(1), centred)
    else:
        centre_row(x, centre, n, centred)
    if d.kind == WITH_GAPS:
        for j in range(n):
            w.shifted[i * padded(n) + j] = x[j] != x[j]
            centred[j] = centred[j] if x[j] == x[j] else 0
    w.queries[i].x, w.lengths[i] = x, squared_length(centred, n)


cdef void screen_cell(const IndexData* d, const Cell* cell, Screen* screen, const Workspace* w,
                      const real* left, Py_ssize_t n_rows, real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    cdef Product p = new_product(0, n_rows, cell.size, d.format, screen_run, screen)
    cdef Py_ssize_t stride = padded(d.n_columns)
    screen.first_point, screen.half_lengths = cell.first, cell.half_lengths
    screen.longest = cell.longest
    if d.kind == SPARSE_ROWS:
        p.sparse, p.sparse_right = w.sparse, by_columns(d.transposed, padded(cell.size))
    else:
        add_term(&p, by_rows(left, stride), by_rows(NULL, 0), d.n_columns)
        p.terms[0].packed = cell.packed
    if d.kind == WITH_GAPS:  # give back the part of |b|^2 / 2 that falls in the gaps
        add_term(&p, by_rows(w.shifted, stride), by_rows(NULL, 0), d.n_columns)
        p.terms[1].packed = d.half_squares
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
        w.reaches[i] = <real>(job.reach * sqrt(w.queries[i].distances[job.k - 1]) * 1.000001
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


cdef void search_task(void* job_pointer, Py_ssize_t task, real* scratch) noexcept nogil:
    cdef const SearchJob* job = <SearchJob*>job_pointer
    cdef const IndexData* d = job.index
    cdef Py_ssize_t n_rows = job.edges[task + 1] - job.edges[task], home = job.homes[task]
    cdef Py_ssize_t i, row, n_visitors
    cdef Workspace w
    lay_out(job, scratch, &w)
    cdef Screen screen = Screen(job.k, d.slack, d.kind == SKETCHED, measure_complete, d, 0, NULL, 0,
                                &w.listed[0], &w.lengths[0])
    if d.kind == WITH_GAPS:
        screen.measure = measure_with_gaps
    elif d.kind == SPARSE_ROWS:
        screen.measure, w.sparse.starts[0] = measure_sparse_row, 0

    for i in range(n_rows):
        row = job.order[job.edges[task] + i]
        if i + 4 < n_rows:
            prefetch_row(job.rows, job.order[job.edges[task] + i + 4])
        w.queries[i].rows, w.queries[i].row, w.queries[i].factor = job.rows, row, job.factor
        w.listed[i] = w.queries + i
        start_query(w.queries + i, job.distances + row * job.k, job.ids + row * job.k, job.k)
        read_query(job, &w, i, d.centres + home * d.exact_stride)
        if job.hints:
            offer(&screen, w.queries + i, job.hints[row])
    screen_cell(d, d.cells + home, &screen, &w, w.centred, n_rows, scratch)
    if d.n_cells == 1:
        return
    choose_visitors(job, &w, home, n_rows, scratch)
    for i in range(d.n_cells):
        n_visitors = gather_visitors(job, &w, home, i) if i != home else 0
        if n_visitors:
            screen_cell(d, d.cells + i, &screen, &w, w.shifted, n_visitors, scratch)
