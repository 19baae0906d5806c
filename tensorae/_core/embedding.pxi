# U x, one mode at a time, where G = U'U. U is a constant times the Kronecker product of one banded
# upper triangle per mode, whose taps, unlike those of G, differ from place to place.

cdef enum:
    RUN = VECTORS_AT_ONCE * LANES

cdef struct RootMode:
    Py_ssize_t length, inner, n_taps
    # taps[t * stride + i] is U[i, i + t]. by_lane, for a mode with short steps, repeats each tap
    # for its `inner` elements, and the whole runs on into the next slab.
    bint by_lane
    const real* taps
    Py_ssize_t stride

cdef struct RootData:
    Py_ssize_t size, buffer_size
    real constant
    double cost
    int n_modes
    RootMode modes[MAX_MODES]

cdef struct EmbeddingJob:
    const RootData* root
    const RowData* rows
    const RowData* origins
    real* out
    Py_ssize_t out_stride  # 0 for lengths
    bint not_finite


cdef class MetricRoot:
    """Of samples of one shape, given each mode's band: ``band[t, i]`` is U[i, i + t], or 0."""

    cdef RootData data
    cdef list tables

    def __cinit__(self, shape, bands, double constant):
        cdef RootData* r = &self.data
        cdef const real[:, ::1] table
        cdef Py_ssize_t length, inner = checked_size(shape), reach = 0
        r.size, r.constant, r.cost, self.tables = inner, <real>constant, inner * ELEMENT_COST, []
        for length, band in zip(shape, bands, strict=True):
            inner //= length
            if band.shape[1] != length or len(band) > length:
                raise ValueError("a band does not match its mode")
            if len(band) < 2:
                continue
            band = band.astype(np.float32 if IS_FLOAT32 else np.float64)
            by_lane = inner < (2 * LANES if band.size * inner <= 2**22 else 4)
            if by_lane:
                band = band[:, np.arange(length * inner + RUN) // inner % length]
                reach = max(reach, len(band) * inner)
            table = np.ascontiguousarray(band)
            self.tables.append(table)
            r.modes[r.n_modes] = RootMode(
                length, inner, len(band), by_lane, &table[0, 0], table.shape[1])
            r.cost += <double>r.size * (ELEMENT_COST + 2 * len(band))
            r.n_modes += 1
        r.buffer_size = padded(r.size + reach + RUN)

    def apply(self, Table table not None, Table origins, out, int n_threads):
        """Write U (x - origin) for each row, or its length if out is 1-D. One origin serves all.

        Returns whether all results are finite.
        """
        cdef const RootData* r = &self.data
        cdef Py_ssize_t n_rows = table.rows.n_rows
        if (table.rows.n_columns != r.size or len(out) != n_rows
                or out.ndim > 2 or (out.ndim == 2 and out.shape[1] < r.size)
                or out.itemsize != sizeof(real) or (origins is not None and (
                    origins.rows.n_columns != r.size or origins.rows.n_rows not in (1, n_rows)))):
            raise ValueError("the arrays do not match the metric")
        cdef EmbeddingJob job = EmbeddingJob(
            r, &table.rows, NULL, <real*>address_of(out),
            0 if out.ndim == 1 else out.shape[1], False)
        if origins is not None:
            job.origins = &origins.rows
        cdef Arena arena = Arena()
        cdef Team team = new_team(arena, n_threads, 2 * r.buffer_size, (n_rows - 1) * r.cost)
        cdef Py_ssize_t n_tasks = min(n_rows, team.size * (1 + int(n_rows * r.cost / 1e9)))
        cdef Ranges ranges = Ranges(embed_rows, &job, 0, n_rows, 1, n_tasks)
        run_long_tasks(&team, run_range, &ranges, n_tasks, n_rows * r.cost)
        return not job.not_finite


cdef inline void weigh_run(const RootMode* mode, const real* taps, bint by_lane, Py_ssize_t n_taps,
                           const real* x, real* out) noexcept nogil:
    cdef vec totals[VECTORS_AT_ONCE]
    cdef Py_ssize_t t, v
    for v in range(VECTORS_AT_ONCE):
        totals[v] = splat(0)
    for t in range(n_taps):
        for v in range(VECTORS_AT_ONCE):
            totals[v] += load(x + t * mode.inner + v * LANES) * (
                load(taps + t * mode.stride + v * LANES) if by_lane
                else splat(taps[t * mode.stride]))
    for v in range(VECTORS_AT_ONCE):
        store(out + v * LANES, totals[v])


cdef void embed_mode(RootMode mode, Py_ssize_t size, const real* x, real* out) noexcept nogil:
    """Runs spill over into what is written next. Beyond the sample, x and out hold zeros."""
    cdef Py_ssize_t start, p, place = 0, slab = mode.length * mode.inner, advance = RUN % slab
    if mode.by_lane:
        for p from 0 <= p < size by RUN:
            weigh_run(&mode, mode.taps + place, True, mode.n_taps, x + p, out + p)
            place += advance - (slab if place + advance >= slab else 0)
    else:
        for start from 0 <= start < size by mode.inner:
            for p from start <= p < start + mode.inner by RUN:
                weigh_run(&mode, mode.taps + place, False, min(mode.n_taps, mode.length - place),
                          x + p, out + p)
            place = place + 1 if place + 1 < mode.length else 0
    memset(out + size, 0, RUN * sizeof(real))


cdef void embed_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* scratch) noexcept nogil:
    cdef EmbeddingJob* e = <EmbeddingJob*>job
    cdef const RootData* r = e.root
    cdef Py_ssize_t row, j, size = r.size
    cdef real* x = scratch
    cdef real* spare = scratch + r.buffer_size
    cdef vec y, check = splat(0)
    memset(x + size, 0, (r.buffer_size - size) * sizeof(real))
    memset(spare + size, 0, (r.buffer_size - size) * sizeof(real))
    for row in range(first, last):
        read_row(e.rows, row, uniform_scaling(1), x)
        if e.origins:
            read_row(e.origins, row % e.origins.n_rows, uniform_scaling(1), spare)
            for j from 0 <= j < size by LANES:
                store(x + j, load(x + j) - load(spare + j))
        for j in range(r.n_modes):
            embed_mode(r.modes[j], size, x, spare)
            x, spare = spare, x
        if not e.out_stride:
            e.out[row] = r.constant * sqrt(dot(x, x, size))
            check += splat(e.out[row] - e.out[row])
            continue
        for j from 0 <= j < size by LANES:
            y = load(x + j) * splat(r.constant)
            check = choose(less(absolute(y), splat(INFINITY)), check, splat(1))
            store(x + j, y)
        memcpy(e.out + row * e.out_stride, x, size * sizeof(real))
    if lane_sum(check) != 0:
        e.not_finite = True
