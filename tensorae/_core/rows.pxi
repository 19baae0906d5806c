# The user's rows, read in place: any supported type, dense or CSR, converted a row at a time.

ctypedef fused Number:
    uint8_t
    int16_t
    int32_t
    int64_t
    float
    double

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

cdef struct Scaling:
    # scaled = (x - offset) * factor, in double precision: the offset may dwarf the spread.
    const double* offset
    const double* factor
    double uniform  # where offset is NULL: scaled = x * uniform


cdef inline Py_ssize_t index_at(const RowData* rows, const char* array,
                                Py_ssize_t i) noexcept nogil:
    return (<const int64_t*>array)[i] if rows.wide_indices else (<const int32_t*>array)[i]


cdef inline double value_at(const RowData* rows, Py_ssize_t entry) noexcept nogil:
    """Of a CSR table."""
    if rows.type == FLOAT32:
        return (<const float*>rows.data)[entry]
    return (<const double*>rows.data)[entry]


cdef class Table:
    """A 2-D array of one of NUMBER_TYPES, or a CSR matrix of floats without repeated entries."""

    cdef RowData rows
    cdef Py_buffer view
    cdef object owners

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
            self.attach_indices(table.indptr, table.indices, len(values))

    cdef attach_indices(self, starts, indices, Py_ssize_t n_values):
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

        cdef Py_ssize_t i, entry, first, last
        for i in range(rows.n_rows):
            first, last = first_entry(rows, i), first_entry(rows, i + 1)
            if not 0 <= first <= last <= n_values:
                raise ValueError(f"The sparse matrix is corrupt: row {i} has a bad indptr.")
            for entry in range(first, last):
                if not 0 <= column_at(rows, entry) < rows.n_columns:
                    raise ValueError(
                        f"The sparse matrix is corrupt: row {i} has a column index out of range.")
            rows.longest_row = max(rows.longest_row, last - first)

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


cdef Scaling scaling_in(const double[:, ::1] array, Py_ssize_t n_columns) except *:
    if array.shape[0] != 2 or array.shape[1] != n_columns:
        raise ValueError("The model is damaged: its scaling does not match its size.")
    return Scaling(&array[0, 0], &array[1, 0], 0)


cdef inline Scaling uniform_scaling(double factor) noexcept nogil:
    return Scaling(NULL, NULL, factor)


cdef inline double scaled(double x, Scaling scaling, Py_ssize_t j) noexcept nogil:
    return (x - scaling.offset[j]) * scaling.factor[j] if scaling.offset else x * scaling.uniform


cdef inline void scale_numbers(const Number* x, Py_ssize_t stride, Py_ssize_t n, Scaling scaling,
                               cython.floating* out) noexcept nogil:
    cdef Py_ssize_t j
    if stride != sizeof(Number):
        for j in range(n):
            out[j] = scaled((<const Number*>(<const char*>x + j * stride))[0], scaling, j)
    else:
        for j in range(n):
            out[j] = scaled(x[j], scaling, j)


cdef void read_columns(const RowData* rows, Py_ssize_t row, Py_ssize_t first, Py_ssize_t n,
                       Scaling scaling, cython.floating* out) noexcept nogil:
    """n columns of a dense row, scaled; the scaling starts at the first of them."""
    cdef Py_ssize_t stride = rows.column_stride
    cdef const char* x = rows.data + row * rows.row_stride + first * stride
    if rows.type == UINT8:
        scale_numbers(<const uint8_t*>x, stride, n, scaling, out)
    elif rows.type == SHORT:
        scale_numbers(<const int16_t*>x, stride, n, scaling, out)
    elif rows.type == INT32:
        scale_numbers(<const int32_t*>x, stride, n, scaling, out)
    elif rows.type == INT64:
        scale_numbers(<const int64_t*>x, stride, n, scaling, out)
    elif rows.type == FLOAT32:
        scale_numbers(<const float*>x, stride, n, scaling, out)
    else:
        scale_numbers(<const double*>x, stride, n, scaling, out)


cdef inline Py_ssize_t first_entry(const RowData* rows, Py_ssize_t row) noexcept nogil:
    return index_at(rows, rows.starts, row)


cdef inline Py_ssize_t column_at(const RowData* rows, Py_ssize_t entry) noexcept nogil:
    return index_at(rows, rows.indices, entry)


cdef void read_scaled(const RowData* rows, Py_ssize_t row, Scaling scaling,
                      cython.floating* out) noexcept nogil:
    cdef Py_ssize_t j, entry
    if not rows.starts:
        read_columns(rows, row, 0, rows.n_columns, scaling, out)
        return
    for j in range(rows.n_columns):
        out[j] = scaled(0, scaling, j)
    for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
        j = column_at(rows, entry)
        out[j] = scaled(value_at(rows, entry), scaling, j)


cdef inline void read_row(const RowData* rows, Py_ssize_t row, Scaling scaling,
                          real* out) noexcept nogil:
    """A whole row, scaled, with zeros up to the end of its last vector."""
    store(out + (rows.n_columns - 1) // LANES * LANES, splat(0))
    if IS_FLOAT32:
        read_scaled(rows, row, scaling, <float*>out)
    else:
        read_scaled(rows, row, scaling, <double*>out)


cdef inline void prefetch_row(const RowData* rows, Py_ssize_t row) noexcept nogil:
    """The start of a row that will be read soon; the hardware follows on from there."""
    cdef Py_ssize_t byte
    if not rows.starts and 0 < rows.column_stride <= 8:
        for byte in range(0, min(rows.n_columns * rows.column_stride, 1024), 64):
            prefetch(rows.data + row * rows.row_stride + byte)
