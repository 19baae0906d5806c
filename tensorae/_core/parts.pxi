# Sums that threads share: each task fills a part, and the parts are added in pairs. Their number
# follows from the data's shape alone, so the thread count changes no bit.

cdef enum:
    MOST_PARTS = 64
    FOLDED_AT_ONCE = 512

cdef struct Parts:
    double* data  # n arrays of that size, one after another
    Py_ssize_t n, size
    double* total

cdef struct Summing:
    Task task     # fills one part
    void* job
    const Parts* parts
    Py_ssize_t group_size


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


cdef void fold_parts(const Parts* parts, Py_ssize_t first, Py_ssize_t last, Py_ssize_t gap,
                     Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Add every gap-th of some parts into the first of them, pair by pair, in those places."""
    cdef Py_ssize_t part, j
    cdef double* some
    while gap < last - first:
        for part from first <= part < last by 2 * gap:
            some = parts.data + part * parts.size
            for j in range(start, stop):
                some[j] += some[gap * parts.size + j]
        gap *= 2


cdef void fill_group(void* job, Py_ssize_t group, real* scratch) noexcept nogil:
    cdef const Summing* s = <Summing*>job
    cdef Py_ssize_t part, start, first = group * s.group_size, last = first + s.group_size
    for part in range(first, last):
        s.task(s.job, part, scratch)
    for start from 0 <= start < (s.parts.size if s.parts.total else 0) by FOLDED_AT_ONCE:
        fold_parts(s.parts, first, last, 1, start, min(start + FOLDED_AT_ONCE, s.parts.size))


cdef void add_groups(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef const Parts* parts = (<Summing*>job).parts
    cdef Py_ssize_t start, stop, j
    for start from first <= start < last by FOLDED_AT_ONCE:
        stop = min(start + FOLDED_AT_ONCE, last)
        fold_parts(parts, 0, parts.n, (<Summing*>job).group_size, start, stop)
        for j in range(start, stop):
            parts.total[j] += parts.data[j]


cdef void add_parts(const Team* team, const Parts* parts, Py_ssize_t group_size=1) noexcept nogil:
    """To the total. Each group of that many is in its first part already."""
    cdef Summing summing = Summing(NULL, NULL, parts, group_size)
    if parts.total and parts.data != parts.total:
        run_ranges(team, add_groups, &summing, 0, parts.size, PADDING, 4 * parts.n // group_size)


cdef void sum_in_parts(const Team* team, Task task, void* job, const Parts* parts,
                       double cost) noexcept nogil:
    """Fill and add all parts. A thread adds up its own, which so never leave its core."""
    cdef Py_ssize_t n_threads = threads_for(team, cost)
    cdef Py_ssize_t n_groups = count_parts(n_threads)
    if n_groups < n_threads:  # smaller groups share out more evenly
        n_groups *= 8
    cdef Summing summing = Summing(task, job, parts, max(1, parts.n // n_groups))
    run_tasks(team, fill_group, &summing, parts.n // summing.group_size, cost)
    add_parts(team, parts, summing.group_size)
