# Sums that threads share: each task fills a part, and the parts are added in order. Their number
# follows from the data's shape alone, so the thread count changes no bit.

cdef enum:
    MOST_PARTS = 64

cdef struct Parts:
    double* data  # n arrays of that size, one after another
    Py_ssize_t n, size
    double* total


cdef Py_ssize_t count_parts(Py_ssize_t at_most) noexcept nogil:
    """A power of two, up to MOST_PARTS."""
    cdef Py_ssize_t n = 1
    while 2 * n <= min(<Py_ssize_t>MOST_PARTS, at_most):
        n *= 2
    return n


cdef Parts new_parts(Arena arena, Py_ssize_t at_most, double* total, Py_ssize_t size) except *:
    """A single part is the total itself."""
    cdef Parts parts = Parts(total, count_parts(at_most), size, total)
    if parts.n > 1:
        parts.data = <double*>arena.take(parts.n * size, sizeof(double))
    return parts


cdef inline double* clear_part(const Parts* parts, Py_ssize_t part) noexcept nogil:
    if parts.data == parts.total:
        return parts.total
    return <double*>memset(parts.data + part * parts.size, 0, parts.size * sizeof(double))


cdef void add_parts_between(void* job, Py_ssize_t first, Py_ssize_t last,
                            real* _scratch) noexcept nogil:
    cdef Parts parts = (<Parts*>job)[0]
    cdef Py_ssize_t start, part, j
    for start in range(first, last, 512):
        for part in range(parts.n):
            for j in range(start, min(start + 512, last)):
                parts.total[j] += parts.data[part * parts.size + j]


cdef void add_parts(const Team* team, Parts* parts) noexcept nogil:
    if parts.data != parts.total:
        run_ranges(team, add_parts_between, parts, 0, parts.size, PADDING, 4 * parts.n)
