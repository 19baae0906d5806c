# Orthogonalising a Krylov method's new vector against its basis. Float64 builds only.

cdef inline void add_multiple(real* y, real factor, const real* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        store(y + j, load(y + j) + splat(factor) * load(x + j))


cdef class Basis(Operator):
    """The rows of a padded, writable array. The last one is work space."""

    def __cinit__(self, real[:, ::1] _rows, *_arguments):
        """Its type checks that the array is one that may be written to."""

    def admit(self, Py_ssize_t row, Py_ssize_t n_near, double noise):
        """Make a row orthonormal to those before it, which are so already.

        Most of it may lie along the last n_near of them. Returns its part along the very last; the
        length it had left, or 0 if that was no more than the noise; and whether that was nearly all
        of its length beyond the near rows.
        """
        cdef Py_ssize_t n = self.data.n_columns, stride = self.data.stride, i
        if not 0 <= row < self.n_rows - 1:
            raise ValueError("the row is out of range")
        cdef real* rows = <real*>self.data.padded_rows
        cdef real* vector = rows + row * stride
        cdef real* projection = rows + (self.n_rows - 1) * stride
        cdef double along = 0, before, length, start
        for i in range(max(0, row - n_near), row):
            along = dot(rows + i * stride, vector, n)
            add_multiple(vector, -along, rows + i * stride, n)
        start = length = length_of(vector, n)
        while length > noise:
            if row:
                self.run(row, vector, NULL, projection)
                add_multiple(vector, -1, projection, n)
            before, length = length, length_of(vector, n)
            if length > max(0.7 * before, noise):  # else cancellation calls for another pass
                for i from 0 <= i < n by LANES:
                    store(vector + i, load(vector + i) * splat(1 / length))
                return along, length, length > 0.7 * start
        return along, 0.0, False
