# Products of whole matrices whose rows are padded.

cdef struct Combination:
    # out = scale * product + shift * addend + carry * out
    real* out
    const real* addend
    Py_ssize_t out_stride, addend_stride
    real scale, shift, carry


cdef class SparseMatrix:
    """A CSR matrix in this build's precision, checked once for many products."""

    cdef SparseRows rows
    cdef Py_ssize_t n_rows, n_columns
    cdef object owners

    def __cinit__(self, const Py_ssize_t[::1] starts, const int32_t[::1] indices,
                  const real[::1] values, Py_ssize_t n_columns):
        cdef Py_ssize_t i, n_rows = starts.shape[0] - 1, n_falls = 0
        cdef uint32_t highest = 0  # a negative index turns huge
        if n_rows < 1 or starts[0] or not starts[n_rows] == indices.shape[0] == values.shape[0]:
            raise ValueError("the arrays are not a CSR matrix")
        for i in range(n_rows):
            n_falls += starts[i] > starts[i + 1]
        for i in range(indices.shape[0]):
            highest = max(highest, <uint32_t>indices[i])
        if n_falls or highest >= min(n_columns, 2**31):
            raise ValueError("an index of the CSR matrix is out of range")
        self.owners, self.n_rows, self.n_columns = (starts, indices, values), n_rows, n_columns
        self.rows = SparseRows(<Py_ssize_t*>&starts[0], <int32_t*>&indices[0], <real*>&values[0])


cdef void combine(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                  Py_ssize_t n) noexcept nogil:
    cdef Combination c = (<Combination*>job)[0]
    cdef real* out = c.out + row * c.out_stride + column
    cdef Py_ssize_t j
    cdef vec x
    for j from 0 <= j < n by LANES:
        x = splat(c.scale) * load(sums + j)
        if c.shift:
            x += splat(c.shift) * load(c.addend + row * c.addend_stride + column + j)
        if c.carry:
            x += splat(c.carry) * load(out + j)
        store(out + j, first_lanes(x, n - j))


def multiply_into(left, const real[:, ::1] right, real[:, ::1] out, Py_ssize_t n_columns,
                  int n_threads, double scale=1, double shift=0, double carry=0,
                  bint turns_right=False):
    """out = scale * left @ right + shift * right + carry * out, in their first n_columns.

    left is a SparseMatrix or an array. out shares no memory with either. turns_right takes the
    transpose of right, for a dense left.
    """
    cdef const real[:, ::1] dense
    cdef SparseMatrix sparse
    cdef Py_ssize_t depth = right.shape[0], n_rows = out.shape[0]
    cdef Operand operand = Operand(&right[0, 0], right.shape[1], not turns_right, False)
    cdef Combination job = Combination(&out[0, 0], &right[0, 0], out.shape[1], right.shape[1],
                                       <real>scale, <real>shift, <real>carry)
    cdef Product p = new_product(0, n_rows, n_columns, FULL, combine, &job)
    if isinstance(left, SparseMatrix):
        sparse = left
        p.sparse, p.sparse_right = sparse.rows, operand
        fits = sparse.n_rows == n_rows and sparse.n_columns == depth and not turns_right
    else:
        dense = left
        depth = dense.shape[1] if turns_right else depth
        add_term(&p, by_rows(&dense[0, 0], dense.shape[1]), operand, depth)
        fits = dense.shape[0] == n_rows and dense.shape[1] >= depth
    fits &= right.shape[1] >= round_up(depth if turns_right else n_columns, LANES)
    if (not fits or min(depth, n_rows, n_columns) < 1 or out.shape[1] < round_up(n_columns, LANES)
            or (shift and depth != n_rows) or (turns_right and (shift or len(right) < n_columns))):
        raise ValueError("the matrices do not match")
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, PRODUCT_SCRATCH, product_cost(&p))
    with nogil:
        multiply(&team, &p, 1)


cdef struct GapsJob:
    const real* some
    const real* others
    const real* factors
    Py_ssize_t n_rows
    Parts parts


cdef void add_squared_gaps(void* job, Py_ssize_t part, real* _scratch) noexcept nogil:
    cdef GapsJob g = (<GapsJob*>job)[0]
    cdef double* totals = clear_part(&g.parts, part)
    cdef Py_ssize_t row, j, n = g.parts.size
    cdef double gap
    for row in range(part_start(g.n_rows, 1, g.parts.n, part),
                     part_start(g.n_rows, 1, g.parts.n, part + 1)):
        for j in range(n):
            gap = g.some[row * n + j] - g.factors[j] * g.others[row * n + j]
            totals[j] += gap * gap


def column_gaps(const real[:, ::1] some, const real[:, ::1] others, const real[::1] factors,
                int n_threads):
    """The length of each column of some - others * factors."""
    cdef Py_ssize_t n_rows = some.shape[0], n = some.shape[1]
    if others.shape[0] != n_rows or not n == others.shape[1] == factors.shape[0]:
        raise ValueError("the matrices do not match")
    cdef Arena arena = Arena()
    squares = np.zeros(n)
    cdef GapsJob job = GapsJob(&some[0, 0], &others[0, 0], &factors[0], n_rows,
                               new_parts(arena, n_rows // 128, <double*>address_of(squares), n))
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        sum_in_parts(&team, add_squared_gaps, &job, &job.parts, <double>n_rows * n * ELEMENT_COST)
    return np.sqrt(squares)
