# The user's rows, read in place: any supported type, dense or CSR, converted as they are needed.

ctypedef fused Number:
    uint8_t
    int16_t
    int32_t
    int64_t
    float
    double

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

cdef struct Scaling:
    # scaled = (x - offset) * factor, in double precision: the offset may dwarf the spread.
    const double* offset
    const double* factor
    double uniform  # where offset is NULL: scaled = x * uniform

cdef struct Area:
    # A rectangle of a table.
    Py_ssize_t row, n_rows, column, n_columns


cdef inline Py_ssize_t index_at(const RowData* rows, const char* array,
                                Py_ssize_t i) noexcept nogil:
    return (<const int64_t*>array)[i] if rows.wide_indices else (<const int32_t*>array)[i]


cdef inline double value_at(const RowData* rows, Py_ssize_t entry) noexcept nogil:
    """Of a CSR table."""
    if rows.type == FLOAT32:
        return (<const float*>rows.data)[entry]
    return (<const double*>rows.data)[entry]


cdef class Table:
    """A 2-D array of one of NUMBER_TYPES, or a CSR matrix of floats.

    Kernels take a CSR table only if it `has_rising_indices` along each row.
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

        if rows.wide_indices:
            self.has_rising_indices = check_csr(
                rows, <const int64_t*>rows.starts, <const int64_t*>rows.indices, n_values)
        else:
            self.has_rising_indices = check_csr(
                rows, <const int32_t*>rows.starts, <const int32_t*>rows.indices, n_values)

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


cdef Scaling scaling_in(const double[:, ::1] array, Py_ssize_t n_columns) except *:
    if array.shape[0] != 2 or array.shape[1] != n_columns:
        raise ValueError("The model is damaged: its scaling does not match its size.")
    return Scaling(&array[0, 0], &array[1, 0], 0)


cdef inline Scaling uniform_scaling(double factor) noexcept nogil:
    return Scaling(NULL, NULL, factor)


cdef inline double scaled(double x, Scaling scaling, Py_ssize_t j) noexcept nogil:
    return (x - scaling.offset[j]) * scaling.factor[j] if scaling.offset else x * scaling.uniform


cdef inline void scale_numbers(const Number* x, const RowData* rows, Area area, Scaling scaling,
                               cython.floating* out, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t i, j, start, down = rows.row_stride, along = rows.column_stride
    cdef const Number* row
    if along == sizeof(Number):
        for i in range(area.n_rows):
            row = <const Number*>(<const char*>x + i * down)
            if Number is uint8_t and not scaling.offset and scaling.uniform == 1:
                for j in range(area.n_columns):  # without the way through double precision
                    out[i * stride + j] = row[j]
                continue
            for j in range(area.n_columns):
                out[i * stride + j] = scaled(row[j], scaling, j)
        return
    # As in a DataFrame. A few columns at a time are as many streams as the hardware can follow.
    for start in range(0, area.n_columns, 8):
        for i in range(area.n_rows):
            for j in range(start, start + 8):
                if j < area.n_columns:
                    out[i * stride + j] = scaled(
                        (<const Number*>(<const char*>x + i * down + j * along))[0], scaling, j)


cdef void read_area(const RowData* rows, Area area, Scaling scaling, cython.floating* out,
                    Py_ssize_t stride) noexcept nogil:
    """Of a dense table, scaled; the scaling starts at the area's first column."""
    cdef const char* x = rows.data + area.row * rows.row_stride + area.column * rows.column_stride
    if rows.type == UINT8:
        scale_numbers(<const uint8_t*>x, rows, area, scaling, out, stride)
    elif rows.type == SHORT:
        scale_numbers(<const int16_t*>x, rows, area, scaling, out, stride)
    elif rows.type == INT32:
        scale_numbers(<const int32_t*>x, rows, area, scaling, out, stride)
    elif rows.type == INT64:
        scale_numbers(<const int64_t*>x, rows, area, scaling, out, stride)
    elif rows.type == FLOAT32:
        scale_numbers(<const float*>x, rows, area, scaling, out, stride)
    else:
        scale_numbers(<const double*>x, rows, area, scaling, out, stride)


cdef inline Py_ssize_t first_entry(const RowData* rows, Py_ssize_t row) noexcept nogil:
    return index_at(rows, rows.starts, row)


cdef inline Py_ssize_t column_at(const RowData* rows, Py_ssize_t entry) noexcept nogil:
    return index_at(rows, rows.indices, entry)


cdef void read_scaled(const RowData* rows, Py_ssize_t first, Py_ssize_t n_rows, Scaling scaling,
                      cython.floating* out, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t row, j, entry
    if not rows.starts:
        read_area(rows, Area(first, n_rows, 0, rows.n_columns), scaling, out, stride)
        return
    for row in range(first, first + n_rows):
        for j in range(rows.n_columns):
            out[j] = scaled(0, scaling, j)
        for entry in range(first_entry(rows, row), first_entry(rows, row + 1)):
            j = column_at(rows, entry)
            out[j] = scaled(value_at(rows, entry), scaling, j)
        out += stride


cdef inline void read_reals(const RowData* rows, Py_ssize_t first, Py_ssize_t n_rows,
                            Scaling scaling, real* out, Py_ssize_t stride) noexcept nogil:
    if IS_FLOAT32:
        read_scaled(rows, first, n_rows, scaling, <float*>out, stride)
    else:
        read_scaled(rows, first, n_rows, scaling, <double*>out, stride)


cdef inline void read_padded(const RowData* rows, Py_ssize_t first, Py_ssize_t n_rows,
                             Scaling scaling, real* out, Py_ssize_t stride) noexcept nogil:
    """Whole rows, scaled, each with zeros up to the end of its last vector."""
    cdef Py_ssize_t i
    for i in range(n_rows):
        store(out + i * stride + (rows.n_columns - 1) // LANES * LANES, splat(0))
    read_reals(rows, first, n_rows, scaling, out, stride)


cdef inline void read_row(const RowData* rows, Py_ssize_t row, Scaling scaling,
                          real* out) noexcept nogil:
    read_padded(rows, row, 1, scaling, out, 0)


cdef inline void prefetch_row(const RowData* rows, Py_ssize_t row) noexcept nogil:
    """The start of a row that will be read soon; the hardware follows on from there."""
    cdef Py_ssize_t byte
    if not rows.starts and 0 < rows.column_stride <= 8:
        for byte in range(0, min(rows.n_columns * rows.column_stride, 1024), 64):
            prefetch(rows.data + row * rows.row_stride + byte)
