# Dense points, laid out for search.pxi. Float32 builds only.
#
# The points lie in cells, each point in the cell of its nearest centre. A cell is bounded by a
# ball, and by its extent towards each other cell.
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
    real* start_scores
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
    double* squared_norms  # about their centres
    real* transposed       # SPARSE_ROWS: the points; WITH_GAPS: their elements' halved squares


def normalise_points(double[:, ::1] points, double[::1] mean):
    """Scale them by the power of two that brings their spread to about 1, and return it."""
    cdef Py_ssize_t i, j, n = points.shape[1]
    cdef double size = 0, spread = 0, factor
    cdef int exponent
    if mean.shape[0] != n or points.shape[0] < 1:
        raise ValueError("the arrays do not match")
    cdef double[::1] spreads = np.zeros(n)
    cdef double* x = &points[0, 0]
    mean[:] = 0
    for i in range(points.shape[0]):
        for j in range(n):
            spreads[j] = max(spreads[j], fabs(x[i * n + j] - x[j]))
            mean[j] += x[i * n + j]
    for j in range(n):
        size, spread = max(size, fabs(x[j])), max(spread, spreads[j])
    frexp(max(spread, 1e-30 * size), &exponent)
    factor = ldexp(1, -max(exponent, -900))  # beyond, subnormal differences would show
    for i in range(points.shape[0] * n):
        x[i] *= factor
    for j in range(n):
        mean[j] *= factor / points.shape[0]
        if fabs(mean[j]) < 16:  # then queries are centred faster
            mean[j] = <float>mean[j]
    return factor


cdef class Cells:
    """Points, sorted by cell, ready for one kind of query."""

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
                or (d.kind != COMPLETE and d.n_cells > 1)
                or (d.kind == SPARSE_ROWS and d.format != FULL)):
            raise ValueError("The model is damaged: its points do not match their cells.")
        for i in range(d.n_cells):
            if starts[i] >= starts[i + 1]:
                raise ValueError("The model is damaged: one of its cells is empty.")
        d.points, d.centres = &points[0, 0], &centres[0, 0]
        d.slack = product_slack(d.format, n_columns)
        if d.kind == WITH_GAPS:
            d.slack += 2 * product_slack(FULL, n_columns)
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
        self.prepare_cells(n_threads)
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

    cdef prepare_cells(self, int n_threads):
        cdef IndexData* d = &self.data
        cdef Py_ssize_t i, j
        cdef Cell* cell
        for i in range(d.n_cells):
            cell = d.cells + i
            cell.start_scores = self.arena.reals(padded(cell.size))
            for j in range(cell.size, padded(cell.size)):
                cell.start_scores[j] = -INFINITY
            if d.kind != SPARSE_ROWS:
                cell.packed = new_packed(self.arena, cell.size, d.n_columns, d.format)
        if d.kind in (SPARSE_ROWS, WITH_GAPS):
            d.transposed = self.arena.zeros(d.n_columns * padded(d.n_points))
        d.squared_norms = <double*>self.arena.take(d.n_points, sizeof(double))
        cdef Arena temporary = Arena()
        cdef double cost = <double>d.n_points * d.n_columns * ELEMENT_COST
        cdef Team team = new_team(temporary, n_threads, TILE_COLUMNS * padded(d.n_columns), cost)
        with nogil:
            if d.n_cells > 1:
                run_tasks(&team, prepare_cell, d, d.n_cells, cost)
            else:
                run_tasks(&team, prepare_only_cell, d, ceil_div(d.n_points, TILE_COLUMNS), cost)
            for i in range(d.n_cells):
                d.cells[i].longest = 0
                for j in range(d.cells[i].first, d.cells[i].first + d.cells[i].size):
                    d.cells[i].longest = max(d.cells[i].longest, d.squared_norms[j])


cdef void prepare_panel(const IndexData* d, Py_ssize_t home, Py_ssize_t first,
                        real* centred) noexcept nogil:
    cdef const Cell* cell = d.cells + home
    cdef Py_ssize_t i, j, n = d.n_columns, stride = padded(n), across = padded(cell.size)
    cdef Py_ssize_t n_lines = min(<Py_ssize_t>TILE_COLUMNS, cell.size - first)
    cdef const double* centre = d.centres + home * d.exact_stride
    cdef const double* point
    cdef double length
    cdef real x
    for i in range(n_lines):
        point = d.points + (cell.first + first + i) * d.exact_stride
        length = d.squared_norms[cell.first + first + i] = squared_distance(point, centre, n, False)
        cell.start_scores[first + i] = <real>((d.slack - 1) * length / 2)
        centre_row(point, centre, n, centred + i * stride)
    if d.kind != SPARSE_ROWS:
        pack_into(&cell.packed, first, by_rows(centred, stride), n_lines, n, d.format)
    for j in range(n if d.transposed else 0):
        for i in range(n_lines):
            x = centred[i * stride + j]
            d.transposed[j * across + first + i] = x * x / 2 if d.kind == WITH_GAPS else x


cdef void prepare_cell(void* index, Py_ssize_t home, real* scratch) noexcept nogil:
    cdef Py_ssize_t first
    for first from 0 <= first < (<IndexData*>index).cells[home].size by TILE_COLUMNS:
        prepare_panel(<IndexData*>index, home, first, scratch)


cdef void prepare_only_cell(void* index, Py_ssize_t panel, real* scratch) noexcept nogil:
    prepare_panel(<IndexData*>index, 0, panel * TILE_COLUMNS, scratch)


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
