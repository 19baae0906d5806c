# G x, one mode at a time. G is a constant times the Kronecker product of one symmetric banded
# Toeplitz matrix per mode.
#
# In a flattened sample, a step along a mode is a step of `inner` elements, valid while it stays in
# the same slab of length * inner elements. Masks on the place in the slab make one vector loop
# serve every mode of every shape.

cdef enum:
    MAX_MODES = 64
    VECTORS_AT_ONCE = 4

cdef struct Mode:
    Py_ssize_t inner, slab, radius
    const real* taps  # taps[t] couples elements t steps apart; taps[0] is 1

cdef struct MetricData:
    Py_ssize_t size
    Py_ssize_t margin  # how far a masked load may reach outside a sample
    real constant
    int n_modes
    Mode modes[MAX_MODES]

cdef struct MetricJob:
    const MetricData* metric
    const RowData* rows
    real* out
    bint not_finite


cdef Py_ssize_t checked_size(shape) except -1:
    if not 0 < math.prod(shape) < 2**30 or len(shape) > MAX_MODES:
        raise ValueError("The metric takes samples of fewer than 2**30 elements.")
    return math.prod(shape)


cdef class Metric:
    """The metric of samples of one shape, given each mode's taps (one tap: not coupled)."""

    cdef MetricData data
    cdef Arena arena

    def __cinit__(self, shape, taps, double constant):
        cdef MetricData* m = &self.data
        cdef Py_ssize_t t, length
        cdef real* copy
        self.arena = Arena()
        m.size, m.constant = checked_size(shape), <real>constant
        cdef Py_ssize_t inner = m.size
        for length, mode_taps in zip(shape, taps, strict=True):
            inner //= length
            if min(len(mode_taps), length) < 2:
                continue
            copy = self.arena.reals(len(mode_taps))
            for t in range(len(mode_taps)):
                copy[t] = mode_taps[t]
            m.modes[m.n_modes] = Mode(inner, length * inner, min(len(mode_taps), length) - 1, copy)
            m.margin = max(m.margin, round_up(m.modes[m.n_modes].radius * inner, PADDING))
            m.n_modes += 1

    def apply(self, Table table not None, real[:, ::1] out, int n_threads):
        """Write G x for each row. Returns whether all results are finite."""
        cdef Py_ssize_t size = self.data.size
        if (table.rows.n_columns != size or out.shape[1] != size
                or out.shape[0] != table.rows.n_rows):
            raise ValueError("the arrays do not match the metric")
        cdef Arena arena = Arena()
        cdef Team team = new_team(arena, n_threads, metric_scratch(&self.data))
        cdef MetricJob job = MetricJob(&self.data, &table.rows, &out[0, 0], False)
        with nogil:
            run_ranges(&team, apply_to_rows, &job, 0, out.shape[0], 1, metric_cost(&self.data))
        return not job.not_finite


cdef inline Py_ssize_t buffer_size(const MetricData* m) noexcept nogil:
    return padded(round_up(m.size, VECTORS_AT_ONCE * LANES))


cdef inline Py_ssize_t metric_scratch(const MetricData* m) noexcept nogil:
    return 2 * m.margin + 3 * buffer_size(m)


cdef inline double metric_cost(const MetricData* m) noexcept nogil:
    return <double>m.size * (m.n_modes + 1) * ELEMENT_COST


cdef inline real* metric_input(const MetricData* m, real* scratch) noexcept nogil:
    """Where in the scratch to put a sample for couple_modes."""
    return scratch + m.margin


cdef inline void couple_vectors(Mode mode, const real* x, const ivec* places, bint is_masked,
                                real* out) noexcept nogil:
    """places: where each lane lies in its slab."""
    cdef vec totals[VECTORS_AT_ONCE]
    cdef vec before, after, tap
    cdef ivec lowest, highest
    cdef Py_ssize_t t, v, reach
    for v in range(VECTORS_AT_ONCE):
        totals[v] = splat(0)
    for t in range(mode.radius, 0, -1):
        tap, reach = splat(mode.taps[t]), t * mode.inner
        lowest, highest = splat_int(reach - 1), splat_int(mode.slab - reach)
        for v in range(VECTORS_AT_ONCE):
            before, after = load(x + v * LANES - reach), load(x + v * LANES + reach)
            if is_masked:
                before = keep(less_int(lowest, places[v]), before)
                after = keep(less_int(places[v], highest), after)
            totals[v] += tap * (before + after)
    for v in range(VECTORS_AT_ONCE):
        store(out + v * LANES, totals[v] + load(x + v * LANES))


cdef void couple_mode(Mode mode, Py_ssize_t size, const real* x, real* out) noexcept nogil:
    cdef Py_ssize_t p, v, slab = mode.slab, clear = mode.radius * mode.inner
    cdef Py_ssize_t start = 0, advance = VECTORS_AT_ONCE * LANES % slab
    cdef ivec offsets[VECTORS_AT_ONCE]
    cdef ivec places[VECTORS_AT_ONCE]
    cdef ivec slabs = splat_int(slab)
    for v in range(VECTORS_AT_ONCE):
        offsets[v] = lane_numbers() + splat_int(v * LANES)
        while lane_flags(~less_int(offsets[v], slabs)):
            offsets[v] -= slabs & ~less_int(offsets[v], slabs)
    for p from 0 <= p < size by VECTORS_AT_ONCE * LANES:
        if clear <= start <= slab - clear - VECTORS_AT_ONCE * LANES:
            couple_vectors(mode, x + p, offsets, False, out + p)
        else:
            for v in range(VECTORS_AT_ONCE):
                places[v] = offsets[v] + splat_int(start)
                places[v] -= slabs & ~less_int(places[v], slabs)
            couple_vectors(mode, x + p, places, True, out + p)
        start += advance
        if start >= slab:
            start -= slab


cdef real* couple_modes(const MetricData* m, real* scratch) noexcept nogil:
    """G x without the constant, for the x at metric_input, which is kept."""
    cdef real* first = metric_input(m, scratch)
    cdef real* x = first
    cdef real* out
    cdef int i
    for i in range(m.n_modes):
        out = first + (1 + i % 2) * buffer_size(m)
        couple_mode(m.modes[i], m.size, x, out)
        x = out
    return x


cdef void apply_to_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* scratch) noexcept nogil:
    cdef MetricJob* a = <MetricJob*>job
    cdef Py_ssize_t row, j, size = a.metric.size
    cdef vec x, check = splat(0), constant = splat(a.metric.constant)
    cdef real* coupled
    for row in range(first, last):
        read_row(a.rows, row, uniform_scaling(1), metric_input(a.metric, scratch))
        coupled = couple_modes(a.metric, scratch)
        for j from 0 <= j < size by LANES:
            x = first_lanes(load(coupled + j), size - j) * constant
            check += x - x
            store(coupled + j, x)
        memcpy(a.out + row * size, coupled, size * sizeof(real))
    if lane_sum(check) != 0:
        a.not_finite = True
