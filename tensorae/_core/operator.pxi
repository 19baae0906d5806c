# A x, A' u, and A'(A x) in one pass: the inner steps of Lanczos and Golub-Kahan. With a basis as
# the rows of A, A'(A x) is also the projection that reorthogonalisation subtracts. Float64 only.

cdef enum:
    ROWS_AT_ONCE = 4

cdef struct OperatorData:
    const RowData* rows        # dense rows, converted as they are read; or
    const real* padded_rows    # rows that can be used where they lie; or
    SparseRows sparse          # sparse rows, part after part, each by length
    Py_ssize_t* order          # their numbers
    Py_ssize_t edges[MOST_PARTS + 1]
    Scaling scaling
    Py_ssize_t n_rows, n_columns, stride
    const real* x
    real* u
    bint adds_to_u
    Parts y                    # its total is NULL if A'u is not wanted


cdef class Operator:
    """A matrix to multiply vectors by. Its buffers serve one call at a time."""

    cdef OperatorData data
    cdef Team team
    cdef Arena arena
    cdef object owners
    cdef Py_ssize_t n_rows
    cdef double row_size
    cdef double* partial_sums
    cdef Task task

    def __cinit__(self, matrix, Py_ssize_t n_columns, int n_threads, scaling=None,
                  bint is_gram=False):
        """matrix: a Table with its scaling, a SparseMatrix without duplicates, or a padded array.

        is_gram: it is the lower triangle of A'A, unpadded, and gives only A'A x.
        """
        cdef OperatorData* d = &self.data
        cdef const real[:, ::1] array
        self.arena, self.owners, self.task = Arena(), (matrix, scaling), apply_dense_part
        d.n_columns, d.stride, self.row_size = n_columns, padded(n_columns), n_columns
        if isinstance(matrix, Table):
            d.rows, d.scaling = &(<Table>matrix).rows, scaling_in(scaling, n_columns)
            self.n_rows, fits = d.rows.n_rows, d.rows.n_columns == n_columns
        elif isinstance(matrix, SparseMatrix):
            fits, self.task = (<SparseMatrix>matrix).n_columns == n_columns, apply_sparse_part
            self.deal_rows(matrix)
            self.owners = None
        else:
            array = matrix
            d.padded_rows, self.n_rows = &array[0, 0], array.shape[0]
            fits = array.shape[1] == d.stride
            if is_gram:
                fits, self.task = self.n_rows == array.shape[1] == n_columns, apply_lower_part
                self.row_size /= 2
        if IS_FLOAT32 or not fits:
            raise ValueError("the matrix does not match its description")
        self.team = new_team(self.arena, n_threads, ROWS_AT_ONCE * d.stride)
        self.partial_sums = <double*>self.arena.reals(self.parts_for(self.n_rows) * d.stride)

    cdef deal_rows(self, SparseMatrix matrix):
        """Copy the rows so that the parts are equal in work, and their loops end predictably."""
        cdef OperatorData* d = &self.data
        cdef SparseRows rows = matrix.rows
        cdef Py_ssize_t n = matrix.n_rows, part, place, row = 0, length
        self.n_rows, self.row_size = n, 4.0 * rows.starts[n] / n
        cdef Py_ssize_t n_parts = self.parts_for(n)
        cdef uint16_t[::1] keys = np.empty(n, np.uint16)
        for part in range(n_parts):
            while rows.starts[row] + row < (rows.starts[n] + n) * (part + 1) // n_parts:
                keys[row] = 256 * part + min(255, rows.starts[row + 1] - rows.starts[row])
                row += 1
            d.edges[part + 1] = row
        cdef Py_ssize_t[::1] order = np.argsort(keys, kind="stable")
        d.sparse = new_sparse_rows(self.arena, n, rows.starts[n])
        d.order = <Py_ssize_t*>self.arena.take(n, sizeof(Py_ssize_t))
        d.sparse.starts[0] = 0
        for place in range(n):
            row = d.order[place] = order[place]
            length = rows.starts[row + 1] - rows.starts[row]
            memcpy(d.sparse.indices + d.sparse.starts[place], rows.indices + rows.starts[row],
                   length * sizeof(int32_t))
            memcpy(d.sparse.values + d.sparse.starts[place], rows.values + rows.starts[row],
                   length * sizeof(real))
            d.sparse.starts[place + 1] = d.sparse.starts[place] + length

    cdef Py_ssize_t parts_for(self, Py_ssize_t n_rows) noexcept:
        """A power of two, low enough that adding the parts' vectors up stays cheap."""
        cdef Py_ssize_t n_parts = 1
        cdef double least = 12 * self.data.stride + 4000
        while n_parts < MOST_PARTS and n_rows * self.row_size >= 2 * n_parts * least:
            n_parts *= 2
            least *= 1.5
        return n_parts

    def apply(self, const real[::1] x, real[::1] u, real[::1] y, bint adds_to_u=False):
        """u = A x (or u += A x) if there is an x; then y = A' u if there is a y.

        x and y are padded with zeros. Given both, u may be None.
        """
        cdef OperatorData* d = &self.data
        if ((u is None and (x is None or adds_to_u)) or (y is None and (x is None or u is None))
                or (x is not None and x.shape[0] != d.stride)
                or (y is not None and y.shape[0] != d.stride)
                or (u is not None and u.shape[0] < self.n_rows)
                or (self.task == apply_lower_part and u is not None)):
            raise ValueError("the vectors do not match the matrix")
        d.adds_to_u = adds_to_u
        self.run(self.n_rows, NULL if x is None else <real*>&x[0], NULL if u is None else &u[0],
                 NULL if y is None else &y[0])

    cdef void run(self, Py_ssize_t n_rows, const real* x, real* u, real* y) noexcept:
        """With the first n_rows of a padded array, or all of any other matrix."""
        cdef OperatorData* d = &self.data
        d.n_rows, d.x, d.u = n_rows, x, u
        d.y = Parts(self.partial_sums, self.parts_for(n_rows), d.stride, <double*>y)
        with nogil:
            if y:
                memset(y, 0, d.stride * sizeof(real))
            sum_in_parts(&self.team, self.task, d, &d.y, 8 * n_rows * self.row_size)


cdef inline void sweep_vector(const Usual* a, int n_new, const Usual* earlier, int n_earlier,
                              Py_ssize_t stride, Scaling s, Py_ssize_t j, ivec counts,
                              const real* x, vec* sums, const vec* u, real* y) noexcept nogil:
    cdef vec total = splat(0)
    cdef int r
    for r in range(n_new):
        sums[r] += scaled_vector(a + r * stride + j, s, j, False) * keep(counts, load(x + j))
    for r in range(n_earlier):
        total += u[r] * scaled_vector(earlier + r * stride + j, s, j, False)
    if n_earlier:
        store(y + j, load(y + j) + keep(counts, total))


cdef inline void sweep(const OperatorData* d, const Usual* a, int n_new, const Usual* earlier,
                       int n_earlier, Py_ssize_t stride, Scaling s, Py_ssize_t row, vec* u,
                       real* y) noexcept nogil:
    """Add earlier rows times u to y, and then leave in u that of the rows at a, from this row on.

    In one loop, the rows that come from memory overlap with those that are in cache.
    """
    cdef Py_ssize_t j, n = max(<Py_ssize_t>LANES, d.n_columns), whole = n // LANES * LANES
    cdef const real* x = d.x
    cdef vec sums[ROWS_AT_ONCE]
    cdef vec weights[ROWS_AT_ONCE]
    cdef int r
    for r in range(ROWS_AT_ONCE):
        sums[r], weights[r] = splat(0), u[r]
    for j from 0 <= j < whole by LANES:
        sweep_vector(a, n_new, earlier, n_earlier, stride, s, j, splat_int(-1), x, sums, weights, y)
    if whole < n:  # the last vector overlaps the one before
        sweep_vector(a, n_new, earlier, n_earlier, stride, s, n - LANES,
                     less_int(splat_int(whole - n + LANES - 1), lane_numbers()), x, sums, weights,
                     y)
    for r in range(n_new):
        u[r] = splat(lane_sum(sums[r]) + (d.u[row + r] if d.adds_to_u else 0))
        if d.u:
            d.u[row + r] = first_lane(u[r])


cdef inline void apply_dense_rows(const OperatorData* d, const Usual* rows, Py_ssize_t stride,
                                  Scaling s, Py_ssize_t first, Py_ssize_t last, int n,
                                  real* y) noexcept nogil:
    """n rows at a time. `rows` points at the first."""
    cdef const Usual* earlier = NULL
    cdef vec u[ROWS_AT_ONCE]
    cdef Py_ssize_t row, r
    memset(u, 0, sizeof(u))
    for row from first <= row < last by n:
        if not d.x:
            for r in range(n):
                u[r] = splat(d.u[row + r])
            sweep(d, rows, 0, rows, n, stride, s, row, u, y)
        elif earlier:
            sweep(d, rows, n, earlier, n, stride, s, row, u, y)
        else:
            sweep(d, rows, n, rows, 0, stride, s, row, u, y)
        earlier, rows = rows if d.x and y else NULL, rows + n * stride
    if earlier:
        sweep(d, earlier, 0, earlier, n, stride, s, last, u, y)


cdef inline void apply_dense_range(const OperatorData* d, const Usual* rows, Py_ssize_t stride,
                                   Scaling s, Py_ssize_t first, Py_ssize_t last,
                                   real* y) noexcept nogil:
    cdef Py_ssize_t rest = last - (last - first) % ROWS_AT_ONCE
    apply_dense_rows(d, rows, stride, s, first, rest, ROWS_AT_ONCE, y)
    apply_dense_rows(d, rows + (rest - first) * stride, stride, s, rest, last, 1, y)


cdef void apply_padded_rows(const OperatorData* d, const real* rows, Py_ssize_t first,
                            Py_ssize_t last, real* y) noexcept nogil:
    apply_dense_range(d, <const double*>rows, d.stride, uniform_scaling(1), first, last, y)


cdef void apply_in_place(const OperatorData* d, const Usual* table, Py_ssize_t first,
                         Py_ssize_t last, real* y) noexcept nogil:
    cdef Py_ssize_t stride = d.rows.row_stride // <Py_ssize_t>sizeof(Usual)
    if d.scaling.offset:  # it always has one; the test spares the loops theirs
        apply_dense_range(d, table + first * stride, stride, d.scaling, first, last, y)


cdef void apply_dense_part(void* job, Py_ssize_t part, real* scratch) noexcept nogil:
    cdef const OperatorData* d = <OperatorData*>job
    cdef const RowData* rows = d.rows
    cdef Py_ssize_t row, n, first = part_start(d.n_rows, ROWS_AT_ONCE, d.y.n, part)
    cdef Py_ssize_t last = part_start(d.n_rows, ROWS_AT_ONCE, d.y.n, part + 1)
    cdef real* y = <real*>clear_part(&d.y, part) if d.y.total else NULL
    if IS_FLOAT32:
        return
    cdef bint is_wide = d.n_columns >= LANES
    if d.padded_rows:
        apply_padded_rows(d, d.padded_rows + first * d.stride, first, last, y)
    elif is_wide and rows.type == UINT8 and rows.column_stride == 1:
        apply_in_place(d, <const uint8_t*>rows.data, first, last, y)
    elif is_wide and rows.type == FLOAT32 and rows.column_stride == 4:
        apply_in_place(d, <const float*>rows.data, first, last, y)
    elif is_wide and rows.type == FLOAT64 and rows.column_stride == 8:
        apply_in_place(d, <const double*>rows.data, first, last, y)
    else:
        for row from first <= row < last by ROWS_AT_ONCE:
            n = min(<Py_ssize_t>ROWS_AT_ONCE, last - row)
            read_padded(rows, row, n, d.scaling, scratch, d.stride)
            apply_padded_rows(d, scratch, row, row + n, y)


cdef inline void apply_lower_rows(const OperatorData* d, Py_ssize_t row, int n_rows,
                                  real* y) noexcept nogil:
    cdef const real* a = d.padded_rows + row * d.n_columns
    cdef const real* x = d.x
    cdef Py_ssize_t j, r, stride = d.n_columns, whole = row // LANES * LANES
    cdef vec sums[ROWS_AT_ONCE]
    cdef vec weights[ROWS_AT_ONCE]
    cdef vec total
    for r in range(n_rows):
        sums[r], weights[r] = splat(0), splat(x[row + r])
    for j from 0 <= j < whole by LANES:
        total = load(y + j)
        for r in range(n_rows):
            sums[r] += load(a + r * stride + j) * load(x + j)
            total += load(a + r * stride + j) * weights[r]
        store(y + j, total)
    for r in range(n_rows):
        y[row + r] += lane_sum(sums[r]) + a[r * stride + row + r] * x[row + r]
        for j in range(whole, row + r):
            y[row + r] += a[r * stride + j] * x[j]
            y[j] += a[r * stride + j] * x[row + r]


cdef void apply_lower_part(void* job, Py_ssize_t part, real* _scratch) noexcept nogil:
    """Each entry is read once, for both of its places. The parts are equal in area."""
    cdef const OperatorData* d = <OperatorData*>job
    cdef real* y = <real*>clear_part(&d.y, part)
    cdef Py_ssize_t row = <Py_ssize_t>(d.n_rows * sqrt(<double>part / d.y.n))
    cdef Py_ssize_t last = <Py_ssize_t>(d.n_rows * sqrt(<double>(part + 1) / d.y.n))
    while row + ROWS_AT_ONCE <= last:
        apply_lower_rows(d, row, ROWS_AT_ONCE, y)
        row += ROWS_AT_ONCE
    for row in range(row, last):
        apply_lower_rows(d, row, 1, y)


cdef void apply_sparse_part(void* job, Py_ssize_t part, real* _scratch) noexcept nogil:
    cdef OperatorData d = (<OperatorData*>job)[0]
    cdef const int32_t* indices = d.sparse.indices
    cdef const real* values = d.sparse.values
    cdef real* y = <real*>clear_part(&d.y, part) if d.y.total else NULL
    cdef Py_ssize_t place, first, last, entry
    cdef real t, other
    for entry in range(0, d.n_columns if d.x else 0, 8):  # from another core, and needed at random
        prefetch(d.x + entry)
    for place in range(d.edges[part], d.edges[part + 1]):
        first, last = d.sparse.starts[place], d.sparse.starts[place + 1]
        if d.x:
            t, other = d.u[d.order[place]] if d.adds_to_u else 0, 0
            for entry in range(first, last - 1, 2):
                t += values[entry] * d.x[indices[entry]]
                other += values[entry + 1] * d.x[indices[entry + 1]]
            if (last - first) & 1:
                t += values[last - 1] * d.x[indices[last - 1]]
            t += other
            if d.u:
                d.u[d.order[place]] = t
        else:
            t = d.u[d.order[place]]
        if y:
            for entry in range(first, last - 1, 2):  # a row's columns differ: load both first
                other = y[indices[entry + 1]] + t * values[entry + 1]
                y[indices[entry]] += t * values[entry]
                y[indices[entry + 1]] = other
            if (last - first) & 1:
                y[indices[last - 1]] += t * values[last - 1]
