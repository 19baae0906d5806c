# A table's numbers, converted and scaled as they are needed.

cdef enum:
    BAND = 8  # columns of a DataFrame at a time: as many streams as the hardware can follow

# How far the rounding of an offset may move values that are scaled to a size of about 1.
cdef double OFFSET_ROUNDING = 2.5e-7

ctypedef fused Usual:
    uint8_t
    float
    double

ctypedef fused Number:
    uint8_t
    int16_t
    int32_t
    int64_t
    float
    double

cdef struct Scaling:
    # scaled = (x - offset) * factor, in double precision: the offset may dwarf the spread.
    const double* offset
    const double* factor
    # Where reals can hold those, the difference is rounded first, and the rest is done in reals.
    const real* real_offset
    const real* real_factor
    double uniform  # where offset is NULL: scaled = x * uniform

cdef struct Area:
    # A rectangle of a table.
    Py_ssize_t row, n_rows, column, n_columns


cdef inline Scaling uniform_scaling(double factor) noexcept nogil:
    return Scaling(NULL, NULL, NULL, NULL, factor)


cdef inline Scaling column_scaling(const double* offset, const double* factor) noexcept nogil:
    if IS_FLOAT32:
        return Scaling(offset, factor, NULL, NULL, 0)
    return Scaling(offset, factor, <const real*>offset, <const real*>factor, 0)


cdef Scaling scaling_in(const double[:, ::1] array, Py_ssize_t n_columns) except *:
    if array.shape[0] != 2 or array.shape[1] != n_columns:
        raise ValueError("The model is damaged: its scaling does not match its size.")
    return column_scaling(&array[0, 0], &array[1, 0])


cdef Scaling in_reals(Scaling scaling, Py_ssize_t n, double tolerance, double* room) noexcept nogil:
    """The faster form, if it moves no scaled value by more than that. It takes 2 n doubles."""
    if scaling.real_offset or not scaling.offset:
        return scaling
    cdef real* offset = <real*>(room + n)
    cdef real* factor = offset + n
    cdef Py_ssize_t j, n_misfits = 0
    cdef double size
    for j in range(n):
        offset[j], factor[j] = <real>scaling.offset[j], <real>scaling.factor[j]
        room[j], size = offset[j], fabs(scaling.factor[j])
        n_misfits += not ((fabs(room[j] - scaling.offset[j]) * size <= tolerance)
                          & (size < 1e12) & ((size > 1e-12) | (size == 0)))
    return scaling if n_misfits else Scaling(room, scaling.factor, offset, factor, 0)


cdef Scaling fastest_scaling(Arena arena, const double[:, ::1] array, Py_ssize_t n,
                             double tolerance=0) except *:
    return in_reals(scaling_in(array, n), n, tolerance, <double*>arena.take(2 * n, sizeof(double)))


cdef inline double scaled(double x, Scaling s, Py_ssize_t j) noexcept nogil:
    if s.real_offset:
        return <real>(x - s.offset[j]) * s.real_factor[j]
    return (x - s.offset[j]) * s.factor[j] if s.offset else x * s.uniform


cdef inline vec scaled_vector(const Usual* x, Scaling s, Py_ssize_t j,
                              bint is_one_column) noexcept nogil:
    """`scaled` of LANES numbers, from column j on or all from that one."""
    cdef doubles halves[2]
    cdef vec y
    cdef int half
    if Usual is double:
        for half in range(2):
            halves[half] = load_doubles(x + half * (LANES - DOUBLE_LANES))
            if not s.offset:
                halves[half] *= splat_double(s.uniform)
            elif is_one_column:
                halves[half] -= splat_double(s.offset[j])
            else:
                halves[half] -= load_doubles(s.offset + j + half * (LANES - DOUBLE_LANES))
        y = doubles_to_reals(halves[0], halves[1])
        if not s.offset:
            return y
    else:
        y = load_bytes(<const uint8_t*>x) if Usual is uint8_t else load_floats(<const float*>x)
        if not s.offset:
            return y * splat(s.uniform)
        y -= splat(s.real_offset[j]) if is_one_column else load(s.real_offset + j)
    return y * (splat(s.real_factor[j]) if is_one_column else load(s.real_factor + j))


cdef inline void scale_by_rows(const Usual* x, Py_ssize_t down, Area area, Scaling s, real* out,
                               Py_ssize_t stride) noexcept nogil:
    """A row's last vector overlaps the one before."""
    cdef Py_ssize_t i, j, last = area.n_columns - LANES
    for i in range(area.n_rows):
        for j from 0 <= j < last by LANES:
            store(out + j, scaled_vector(x + j, s, j, False))
        store(out + last, scaled_vector(x + last, s, last, False))
        x, out = <const Usual*>(<const char*>x + down), out + stride


cdef inline void scale_by_columns(const Usual* x, Py_ssize_t along, Area area, Scaling s, real* out,
                                  Py_ssize_t stride) noexcept nogil:
    """Square by square. The last ones overlap those before."""
    cdef Py_ssize_t band, row, column, i, j, r
    cdef const Usual* numbers
    cdef vec square[LANES]
    for band from 0 <= band < area.n_columns by max(<int>BAND, <int>LANES):
        for row from 0 <= row < area.n_rows by LANES:
            i = min(row, area.n_rows - LANES)
            for column from band <= column < min(band + BAND, area.n_columns) by LANES:
                j = min(column, area.n_columns - LANES)
                for r in range(LANES):
                    numbers = <const Usual*>(<const char*>x + (j + r) * along) + i
                    prefetch(<const char*>numbers + 2 * BAND * along)
                    square[r] = scaled_vector(numbers, s, j + r, True)
                transpose(square)
                for r in range(LANES):
                    store(out + (i + r) * stride + j, square[r])


cdef inline bint scale_vectors(const Usual* x, const RowData* rows, Area area, Scaling s, real* out,
                               Py_ssize_t stride) noexcept nogil:
    """Returns whether the area and its scaling allowed it."""
    if area.n_columns < LANES or not (s.real_offset != NULL if s.offset
                                      else <real>s.uniform == s.uniform):
        return False
    if rows.column_stride == sizeof(Usual):
        scale_by_rows(x, rows.row_stride, area, s, out, stride)
    elif rows.row_stride == sizeof(Usual) and area.n_rows >= LANES:
        scale_by_columns(x, rows.column_stride, area, s, out, stride)
    else:
        return False
    return True


cdef inline void scale_numbers(const Number* x, const RowData* rows, Area area, Scaling scaling,
                               cython.floating* out, Py_ssize_t stride) noexcept nogil:
    cdef Py_ssize_t i, j, start, down = rows.row_stride, along = rows.column_stride
    cdef const Number* row
    if Number in Usual:
        if sizeof(out[0]) == sizeof(real) and scale_vectors(x, rows, area, scaling, <real*>out,
                                                            stride):
            return
    if along == sizeof(Number):
        for i in range(area.n_rows):
            row = <const Number*>(<const char*>x + i * down)
            for j in range(area.n_columns):
                out[i * stride + j] = scaled(row[j], scaling, j)
        return
    for start from 0 <= start < area.n_columns by BAND:
        for i in range(area.n_rows):
            for j in range(start, min(start + BAND, area.n_columns)):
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
