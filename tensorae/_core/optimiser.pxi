# What becomes of a gradient (eqs. 14, 19 and 20). It arrives a run of one row at a time, straight
# from the product, and with Adam it is never stored.

cdef double FIRST_MOMENT_DECAY = 0.9
cdef double SECOND_MOMENT_DECAY = 0.999
cdef double EPSILON = 1e-8

cdef struct Update:
    Parameters parameters
    real weight_decay
    const real* column_decay  # more decay for each column; may be NULL
    real step_size            # Adam's, with its bias corrections folded in


cdef inline real* complete_gradient(const Update* u, real* sums, Py_ssize_t row, Py_ssize_t column,
                                    Py_ssize_t n) noexcept nogil:
    """Add the decay to the sums and zero their padding. Returns the values they belong to."""
    cdef real* values = u.parameters.data + row * u.parameters.row_stride + column
    cdef Py_ssize_t j, last = (n - 1) // LANES * LANES
    cdef vec decay
    if u.weight_decay or u.column_decay:
        for j from 0 <= j < n by LANES:
            decay = splat(u.weight_decay)
            if u.column_decay:
                decay += load(u.column_decay + column + j)
            store(sums + j, load(sums + j) + decay * load(values + j))
    if n % LANES:
        store(sums + last, first_lanes(load(sums + last), n - last))
    return values


cdef void add_gradient(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                       Py_ssize_t n) noexcept nogil:
    cdef const Update* u = <Update*>job
    cdef real* gradient = complete_gradient(u, sums, row, column, n) + u.parameters.plane_stride
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        store(gradient + j, load(gradient + j) + load(sums + j))


cdef double adam_step_size(double rate, double step) noexcept nogil:
    """For adam_step's unnormalised moments; step counts from 1."""
    cdef double first_mass = (1 - pow(FIRST_MOMENT_DECAY, step)) / (1 - FIRST_MOMENT_DECAY)
    cdef double second_mass = (1 - pow(SECOND_MOMENT_DECAY, step)) / (1 - SECOND_MOMENT_DECAY)
    return rate * sqrt(second_mass) / first_mass


cdef void adam_step(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                    Py_ssize_t n) noexcept nogil:
    """value -= rate * mean(g) / sqrt(mean(g^2) + epsilon^2).

    The moments are kept as decaying sums, epsilon included: six operations a weight, no division.
    """
    cdef const Update* u = <Update*>job
    cdef real* values = complete_gradient(u, sums, row, column, n)
    cdef real* first = values + u.parameters.plane_stride
    cdef real* second = first + u.parameters.plane_stride
    cdef vec first_decay = splat(FIRST_MOMENT_DECAY), second_decay = splat(SECOND_MOMENT_DECAY)
    cdef vec g, m, v, step_size = splat(u.step_size), floor = splat(EPSILON * EPSILON)
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        g = load(sums + j)
        m = first_decay * load(first + j) + g
        v = second_decay * load(second + j) + (g * g + floor)
        store(values + j, load(values + j) - step_size * m * rough_inverse_root(v))
        store(first + j, m)
        store(second + j, v)
