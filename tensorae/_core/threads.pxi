# The only door to OpenMP. Each output has one owning task, and no sum depends on how the work was
# divided, so results are the same bit for bit at any thread count.

ctypedef void (*Task)(void* job, Py_ssize_t index, real* scratch) noexcept nogil
ctypedef void (*RangeTask)(void* job, Py_ssize_t first, Py_ssize_t last,
                           real* scratch) noexcept nogil

cdef enum:
    # Waking a team of up to eight costs about as much as this many multiply-adds.
    WORTH_A_TEAM = 150000
    # What one element of an element-wise pass costs, in multiply-adds.
    ELEMENT_COST = 24

cdef struct Team:
    int size
    real* scratch  # scratch_size reals for each thread
    Py_ssize_t scratch_size

cdef struct Ranges:
    RangeTask task
    void* job
    Py_ssize_t first, last, unit, n_parts


cdef struct WatchedTasks:
    Task task
    void* job
    double next_look
    unsigned callers_arithmetic
    bint is_stopped

cdef extern from *:
    """#define leave_signal_pending PyErr_CheckSignals"""
    int leave_signal_pending() noexcept  # a handler's exception stays set, for the caller to raise


cdef inline bint is_worth_a_team(int n_threads, double cost) noexcept nogil:
    return cost >= WORTH_A_TEAM * max(1, n_threads // 8)


cdef Team new_team(Arena arena, int n_threads, Py_ssize_t scratch_size,
                   double cost=INFINITY) except *:
    """Given the cost of all its work, a small job gets the scratch of one thread only."""
    if n_threads < 1:
        raise ValueError("a team needs at least one thread")
    n_threads = n_threads if is_worth_a_team(n_threads, cost) else 1
    scratch_size = round_up(scratch_size, PADDING)
    return Team(n_threads, arena.reals(n_threads * scratch_size), scratch_size)


cdef inline Team alone(real* scratch) noexcept nogil:
    """The team of the one thread that runs a task."""
    return Team(1, scratch, 0)


cdef inline Py_ssize_t thread_with(const Team* team, const real* scratch) noexcept nogil:
    return (scratch - team.scratch) // team.scratch_size


cdef inline int threads_for(const Team* team, double cost) noexcept nogil:
    # All or one: libgomp ends the threads that a smaller team leaves out, and must restart them.
    return team.size if is_worth_a_team(team.size, cost) else 1


cdef inline Py_ssize_t part_start(Py_ssize_t n, Py_ssize_t unit, Py_ssize_t n_parts,
                                  Py_ssize_t part) noexcept nogil:
    """Where a part begins when n items are shared evenly, in whole units."""
    return min(n, ceil_div(n, unit) * part // n_parts * unit)


cdef void run_task(Task task, void* job, Py_ssize_t index, real* scratch) noexcept nogil:
    cdef unsigned before = flush_subnormals()
    task(job, index, scratch)
    restore_subnormals(before)


cdef void run_tasks(const Team* team, Task task, void* job, Py_ssize_t n_tasks,
                    double cost) noexcept nogil:
    cdef Py_ssize_t i
    cdef int n_threads = threads_for(team, cost)
    if n_threads == 1 or n_tasks == 1:
        for i in range(n_tasks):
            run_task(task, job, i, team.scratch)
    elif n_tasks < 8 * n_threads:
        # A fixed owner finds its part of the data in its own cache at the next step.
        for i in prange(n_tasks, num_threads=n_threads, schedule="static", chunksize=1):
            run_task(task, job, i, team.scratch + threadid() * team.scratch_size)
    else:
        for i in prange(n_tasks, num_threads=n_threads, schedule="dynamic"):
            run_task(task, job, i, team.scratch + threadid() * team.scratch_size)


cdef double seconds_now() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef bint has_signal_raised() noexcept with gil:
    return leave_signal_pending() != 0


cdef void run_watched_task(void* job, Py_ssize_t index, real* scratch) noexcept nogil:
    cdef WatchedTasks* w = <WatchedTasks*>job
    if w.is_stopped:
        return
    w.task(w.job, index, scratch)
    if threadid() == 0 and seconds_now() > w.next_look:
        restore_subnormals(w.callers_arithmetic)  # for the handler
        w.is_stopped, w.next_look = has_signal_raised(), seconds_now() + 0.05


cdef int run_long_tasks(const Team* team, Task task, void* job, Py_ssize_t n_tasks,
                        double cost) except -1:
    """For work of any length. The calling thread looks for Ctrl-C between its own tasks."""
    cdef WatchedTasks watched = WatchedTasks(task, job, seconds_now() + 0.05, flush_subnormals(),
                                             False)
    restore_subnormals(watched.callers_arithmetic)
    with nogil:
        run_tasks(team, run_watched_task, &watched, n_tasks, cost)
    return -1 if watched.is_stopped else 0


cdef void run_range(void* job, Py_ssize_t index, real* scratch) noexcept nogil:
    cdef Ranges* r = <Ranges*>job
    r.task(r.job, r.first + part_start(r.last - r.first, r.unit, r.n_parts, index),
           r.first + part_start(r.last - r.first, r.unit, r.n_parts, index + 1), scratch)


cdef void run_ranges(const Team* team, RangeTask task, void* job, Py_ssize_t first,
                     Py_ssize_t last, Py_ssize_t unit, double item_cost) noexcept nogil:
    """Share items first..last among the team, one range of whole units each."""
    cdef double cost = (last - first) * item_cost
    cdef Py_ssize_t n_parts = min(threads_for(team, cost), ceil_div(last - first, unit))
    cdef Ranges ranges = Ranges(task, job, first, last, unit, n_parts)
    run_tasks(team, run_range, &ranges, n_parts, cost)
