# The user's rows, read in place: any supported type, dense or CSR.

ctypedef fused Index:
    int32_t
    int64_t

cdef enum NumberType:
    UINT8
    SHORT
    INT32
    INT64
    FLOAT32
    FLOAT64

NUMBER_TYPES = {
    np.dtype(np.uint8): UINT8, np.dtype(np.int16): SHORT, np.dtype(np.int32): INT32,
    np.dtype(np.int64): INT64, np.dtype(np.float32): FLOAT32, np.dtype(np.float64): FLOAT64,
}

cdef struct RowData:
    Py_ssize_t n_rows, n_columns
    NumberType type
    const char* data                      # dense: the table; CSR: its values
    Py_ssize_t row_stride, column_stride  # in bytes
    const char* starts                    # NULL if dense
    const char* indices
    bint wide_indices
    Py_ssize_t longest_row


cdef inline Py_ssize_t index_at(const RowData* rows, const char* array,
                                Py_ssize_t i) noexcept nogil:
    return (<const int64_t*>array)[i] if rows.wide_indices else (<const int32_t*>array)[i]


cdef inline Py_ssize_t first_entry(const RowData* rows, Py_ssize_t row) noexcept nogil:
    return index_at(rows, rows.starts, row)


cdef inline Py_ssize_t column_at(const RowData* rows, Py_ssize_t entry) noexcept nogil:
    return index_at(rows, rows.indices, entry)


cdef inline double value_at(const RowData* rows, Py_ssize_t entry) noexcept nogil:
    """Of a CSR table."""
    if rows.type == FLOAT32:
        return (<const float*>rows.data)[entry]
    return (<const double*>rows.data)[entry]


cdef class Table:
    """A 2-D array of one of NUMBER_TYPES, or a CSR matrix of floats.

    Kernels take a CSR table only if it `has_rising_indices` along each row. One that
    has a `checked_longest_row` shares its indices with one that was, and is not checked again.
    """

    cdef RowData rows
    cdef Py_buffer view
    cdef object owners
    cdef readonly bint has_rising_indices

    def __cinit__(self, table):
        cdef bint dense = isinstance(table, np.ndarray)
        values = table if dense else table.data
        self.rows.n_rows, self.rows.n_columns = table.shape
        if self.rows.n_columns >= 2**31:
            raise ValueError("A sample must have fewer than 2**31 elements.")
        self.rows.type = NUMBER_TYPES[values.dtype]
        if not values.flags.aligned:
            raise ValueError("a table must be aligned")
        PyObject_GetBuffer(values, &self.view, PyBUF_STRIDES if dense else PyBUF_SIMPLE)
        self.rows.data = <const char*>self.view.buf
        if dense:
            self.rows.row_stride, self.rows.column_stride = values.strides
        else:
            self.attach_indices(table.indptr, table.indices, len(values),
                                getattr(table, "checked_longest_row", -1))

    cdef attach_indices(self, starts, indices, Py_ssize_t n_values, Py_ssize_t longest_row):
        cdef RowData* rows = &self.rows
        if (rows.type not in (FLOAT32, FLOAT64) or starts.dtype != indices.dtype
                or starts.dtype not in (np.int32, np.int64) or len(starts) != rows.n_rows + 1):
            raise ValueError("a CSR table needs float values and indices of one integer type")
        cdef const uint8_t[::1] start_bytes = starts.view(np.uint8)
        cdef const uint8_t[::1] index_bytes = indices.view(np.uint8)
        self.owners = starts, indices
        rows.starts, rows.indices = <const char*>&start_bytes[0], <const char*>&index_bytes[0]
        rows.wide_indices = starts.dtype == np.int64
        n_values = min(n_values, len(indices))

        if longest_row >= 0:
            rows.longest_row, self.has_rising_indices = longest_row, True
        elif rows.wide_indices:
            self.has_rising_indices = check_csr(
                rows, <const int64_t*>rows.starts, <const int64_t*>rows.indices, n_values)
        else:
            self.has_rising_indices = check_csr(
                rows, <const int32_t*>rows.starts, <const int32_t*>rows.indices, n_values)

    @property
    def longest_row(self):
        return self.rows.longest_row

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef bint check_csr(RowData* rows, const Index* starts, const Index* indices,
                    Py_ssize_t n_values) except -1:
    """Set the longest row; return whether indices rise. The loops have no branch to mispredict."""
    cdef Index i, n_rows = rows.n_rows, first = starts[0], last = starts[n_rows]
    cdef Index lowest = min(first, 0), highest = 0, n_falls = 0
    for i in range(n_rows):
        lowest, highest = min(lowest, starts[i + 1]), max(highest, starts[i + 1])
    if lowest == 0 and max(first, highest) <= n_values:
        highest = 0
        for i in range(n_rows):
            lowest = min(lowest, starts[i + 1] - starts[i])
            highest = max(highest, starts[i + 1] - starts[i])
    if lowest < 0 or max(first, highest) > n_values:
        raise ValueError("The sparse matrix is corrupt: it has a bad indptr. Build it again.")
    rows.longest_row = highest
    if first == last:
        return True
    lowest = highest = indices[first]
    for i in range(first + 1, last):
        lowest, highest = min(lowest, indices[i]), max(highest, indices[i])
        n_falls += indices[i] <= indices[i - 1]
    if lowest < 0 or highest >= rows.n_columns:
        raise ValueError(
            "The sparse matrix is corrupt: a column index is out of range. Build it again.")
    for i in range(n_rows):  # they may fall where a row begins
        if first < starts[i] < starts[i + 1]:
            n_falls -= indices[starts[i]] <= indices[starts[i] - 1]
    return n_falls == 0
