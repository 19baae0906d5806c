# A Gaussian of the distance from each row to each of many centres. Float32 builds only.

cdef struct GaussiansData:
    Format format
    Packed packed
    Py_ssize_t n_centres, n_columns
    real* halves  # of their squared lengths

cdef struct CentresJob:
    const GaussiansData* data
    const RowData* centres
    Scaling scaling
    bint holds_bytes

cdef struct GaussiansJob:
    const GaussiansData* data
    const real* halves  # of the rows
    real sharpness
    real* out
    Py_ssize_t out_stride


cdef void pack_centres(void* job, Py_ssize_t panel, real* x) noexcept nogil:
    cdef const CentresJob* c = <CentresJob*>job
    cdef const GaussiansData* d = c.data
    cdef Py_ssize_t first = panel * TILE_COLUMNS, stride = padded(d.n_columns), i
    cdef Py_ssize_t n = min(<Py_ssize_t>TILE_COLUMNS, d.n_centres - first)
    read_padded(c.centres, first, n, c.scaling, x, stride)
    for i in range(n):
        d.halves[first + i] = dot(x + i * stride, x + i * stride, d.n_columns) / 2
    pack_into(&d.packed, first, Operand(x, stride, False, c.holds_bytes), n, d.n_columns, d.format)


cdef void finish_gaussians(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                           Py_ssize_t n) noexcept nogil:
    cdef GaussiansJob g = (<GaussiansJob*>job)[0]
    cdef Py_ssize_t j
    cdef vec exponents
    for j from 0 <= j < n by LANES:
        exponents = load(sums + j) - load(g.data.halves + column + j) - splat(g.halves[row])
        store(g.out + row * g.out_stride + column + j,
              first_lanes(vector_exp(exponents * splat(g.sharpness)), n - j))


cdef class Gaussians:
    """The scaled centres, packed. Any number of threads may apply it.

    holds_bytes: their scaled values are whole numbers from -255 to 255.
    """

    cdef GaussiansData data
    cdef Arena arena

    def __cinit__(self, Table centres not None, scaling, bint holds_bytes, str format,
                  int n_threads):
        cdef GaussiansData* d = &self.data
        cdef Arena temporary = Arena()
        self.arena, d.format = Arena(), FORMATS[format]
        d.n_centres, d.n_columns = centres.rows.n_rows, centres.rows.n_columns
        if not IS_FLOAT32 or d.format == BFLOAT16:
            raise ValueError("Gaussians take float32 or int16 products")
        cdef CentresJob job = CentresJob(
            d, &centres.rows, fastest_scaling(temporary, scaling, d.n_columns), holds_bytes)
        d.packed = new_packed(self.arena, d.n_centres, d.n_columns, d.format)
        d.halves = self.arena.zeros(padded(d.n_centres))
        cdef double cost = <double>d.n_centres * d.n_columns * ELEMENT_COST
        cdef Team team = new_team(temporary, n_threads, TILE_COLUMNS * padded(d.n_columns), cost)
        run_long_tasks(&team, pack_centres, &job, d.packed.n_panels, cost)

    def apply(self, const real[:, ::1] rows, bint holds_bytes, double sharpness, real[:, ::1] out,
              Py_ssize_t n_centres, int n_threads):
        """Write exp(-sharpness |row - centre|^2 / 2) for the first centres. Arrays are padded."""
        cdef const GaussiansData* d = &self.data
        cdef Py_ssize_t i, n_rows = rows.shape[0], stride = padded(d.n_columns)
        if (rows.shape[1] != stride or not 0 < n_rows == out.shape[0]
                or not 0 < n_centres <= d.n_centres or out.shape[1] != padded(d.n_centres)):
            raise ValueError("the arrays do not match the centres")
        cdef Arena arena = Arena()
        cdef real* halves = arena.reals(n_rows)
        cdef GaussiansJob job = GaussiansJob(d, halves, <real>sharpness, &out[0, 0], out.shape[1])
        cdef Product p = new_product(0, n_rows, n_centres, d.format, finish_gaussians, &job)
        add_term(&p, Operand(&rows[0, 0], stride, False, holds_bytes), by_rows(NULL, 0),
                 d.n_columns)
        p.terms[0].packed = d.packed
        cdef double cost = product_cost(&p)
        cdef Team team = new_team(arena, n_threads, PRODUCT_SCRATCH, cost)
        for i in range(n_rows):
            halves[i] = dot(&rows[i, 0], &rows[i, 0], d.n_columns) / 2
        run_long_tasks(&team, multiply_block, &p, plan_blocks(&p, team.size), cost)
