# The C headers, as Cython sees them. It takes each vector type for a scalar, so arithmetic on
# vectors reads as usual and reaches C unchanged. `real` is float or double, as the build chooses.
# Cython casts both sides of `real / double` to real, so write `<double>x / y` there.

cdef extern from "tile.h" nogil:
    ctypedef double real
    ctypedef double vec
    ctypedef long lane_int
    ctypedef long ivec
    ctypedef unsigned int hashvec
    ctypedef double doubles

    enum:
        LANES
        DOUBLE_LANES
        IS_FLOAT32
        TILE_ROWS
        TILE_VECTORS
        TILE_COLUMNS
        BLOCK_DEPTH
        LEFT_STRIDE

    vec load(const real* p)
    void store(real* p, vec v)
    vec splat(real x)
    ivec splat_int(lane_int x)
    ivec lane_numbers()
    real first_lane(vec v)
    real lane_sum(vec v)
    real lane_max(vec v)
    void transpose(vec* rows)
    void prefetch(const void* p)

    ivec less(vec a, vec b)
    ivec less_int(ivec a, ivec b)
    vec keep(ivec mask, vec v)
    vec choose(ivec mask, vec a, vec b)
    unsigned lane_flags(ivec mask)
    int lowest_flag(uint64_t flags)

    vec absolute(vec v)
    vec larger(vec a, vec b)
    vec smaller(vec a, vec b)
    vec square_root(vec v)
    vec rough_inverse_root(vec v)
    vec round_to_whole(vec v)
    vec power_of_two(vec whole)
    vec binary_exponent(vec v)

    hashvec count_from(uint32_t first)
    hashvec splat_hash(uint32_t x)
    vec top_24_bits(hashvec h)

    doubles load_doubles(const double* p)
    doubles splat_double(double x)
    doubles zero_for_nan(doubles v)
    double sum_of_doubles(doubles v)

    vec to_reals(ivec v)
    vec load_floats(const float* p)
    vec load_bytes(const uint8_t* p)
    vec doubles_to_reals(doubles low, doubles high)

    vec pair_int16(vec low, vec high)
    vec pair_bfloat16(vec low, vec high)

    unsigned flush_subnormals()
    void restore_subnormals(unsigned before)

    ctypedef enum Format:
        FULL
        INT16
        BFLOAT16

    ctypedef struct Tile:
        Py_ssize_t n_words
        const real* left
        const real* right
        Py_ssize_t left_stride, left_step, right_stride
        const real* left_units
        const real* right_units
        real* sums
        Py_ssize_t sums_stride
        const real* start
        Py_ssize_t start_stride, n_panels, panel_stride
        const real* ahead
        Py_ssize_t ahead_stride, n_ahead
        bint writes_ahead

    void multiply_tile(Format format, int n_rows, int n_vectors, const Tile* tile)

cdef enum:
    # Every row that a kernel reads or writes by vectors is padded to a multiple of this many
    # reals. It is the same in all variants, so they share one layout of the weights.
    PADDING = 16

FORMATS = {"full": FULL, "int16": INT16, "bfloat16": BFLOAT16}


cdef inline Py_ssize_t ceil_div(Py_ssize_t n, Py_ssize_t unit) noexcept nogil:
    return (n + unit - 1) // unit


cdef inline Py_ssize_t round_up(Py_ssize_t n, Py_ssize_t unit) noexcept nogil:
    return ceil_div(n, unit) * unit


cdef inline vec first_lanes(vec v, Py_ssize_t n) noexcept nogil:
    """v, with all but its first n lanes zeroed."""
    if n >= LANES:
        return v
    return keep(less_int(lane_numbers(), splat_int(n)), v)


cdef inline vec sum_of(vec* vectors) noexcept nogil:
    """Of LANES vectors."""
    cdef int r
    for r in range(1, LANES):
        vectors[0] += vectors[r]
    return vectors[0]


cdef inline vec lane_sums(vec* vectors) noexcept nogil:
    """Lane r holds the sum of the lanes of vector r."""
    transpose(vectors)
    return sum_of(vectors)


cdef inline real dot(const real* x, const real* y, Py_ssize_t n) noexcept nogil:
    """Of rows with zeros to the end of their last vector."""
    cdef vec totals[4]
    cdef Py_ssize_t j, v, whole = n // (4 * LANES) * (4 * LANES)
    for v in range(4):
        totals[v] = splat(0)
    for j from 0 <= j < whole by 4 * LANES:
        for v in range(4):
            totals[v] += load(x + j + v * LANES) * load(y + j + v * LANES)
    for j from whole <= j < n by LANES:
        totals[0] += load(x + j) * load(y + j)
    return lane_sum((totals[0] + totals[1]) + (totals[2] + totals[3]))


cdef double length_of(const real* x, Py_ssize_t n) noexcept nogil:
    cdef double squares = dot(x, x, n), unit
    cdef Py_ssize_t j
    if 1e-270 < squares < 1e270:
        return sqrt(squares)
    unit, squares = ldexp(1, 600 if squares < 1 else -600), 0
    for j in range(n):
        squares += (x[j] * unit) * (x[j] * unit)
    return sqrt(squares) / unit


cpdef Py_ssize_t padded(Py_ssize_t width) noexcept nogil:
    """The stride of rows of this width; never a multiple of 256, where rows share cache sets."""
    cdef Py_ssize_t stride = round_up(width, PADDING)
    return stride + PADDING if stride % 256 == 0 else stride


cpdef uintptr_t address_of(array) except? 0:
    """Of a writable, contiguous array, which the caller keeps alive."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)
    cdef uintptr_t address = <uintptr_t>view.buf
    PyBuffer_Release(&view)
    return address


cdef inline void* carve(real* scratch, Py_ssize_t* used, Py_ssize_t n_bytes) noexcept nogil:
    """The next buffer in a task's scratch. Without a scratch, this only counts the reals."""
    cdef void* place = scratch + used[0] if scratch else NULL
    used[0] += round_up(ceil_div(n_bytes, sizeof(real)), PADDING)
    return place


cdef class Arena:
    """Owns the buffers of one kernel object, each aligned to a cache line."""

    cdef list arrays
    cdef void* newest  # of the smaller buffers; each begins with the address of the one before

    def __cinit__(self):
        self.arrays = []

    def __dealloc__(self):
        cdef void* buffer
        while self.newest:
            buffer, self.newest = self.newest, (<void**>self.newest)[0]
            PyMem_Free(buffer)

    cdef void* take(self, Py_ssize_t n_items, Py_ssize_t item_size) except NULL:
        # One line for the alignment, and one for a vector that is read across the end.
        cdef Py_ssize_t size = n_items * item_size + 128 + sizeof(void*)
        cdef void** buffer
        if size < 2**22:
            buffer = <void**>PyMem_Malloc(size)
            if not buffer:
                raise MemoryError()
            buffer[0], self.newest = self.newest, buffer
        else:  # NumPy asks for huge pages
            self.arrays.append(np.empty(size, np.uint8))
            buffer = <void**>address_of(self.arrays[len(self.arrays) - 1])
        return <void*>((<uintptr_t>(buffer + 1) + 63) // 64 * 64)

    cdef real* reals(self, Py_ssize_t n) except NULL:
        return <real*>self.take(n, sizeof(real))

    cdef real* zeros(self, Py_ssize_t n) except NULL:
        return <real*>memset(self.reals(n), 0, n * sizeof(real))
