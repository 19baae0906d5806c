# What becomes of a gradient (eqs. 14, 19 and 20). It arrives a run of one row at a time, straight
# from the product, and with Adam it is never stored.

cdef double FIRST_MOMENT_DECAY = 0.9
cdef double SECOND_MOMENT_DECAY = 0.999
cdef double EPSILON = 1e-8

cdef struct Update:
    Parameters parameters
    real weight_decay
    const real* column_decay  # more decay for each column; may be NULL
    real step_size, floor     # Adam, with its bias corrections folded in


cdef inline vec gradient_at(const Update* u, const real* sums, const real* values,
                            Py_ssize_t column, Py_ssize_t j) noexcept nogil:
    cdef vec decay = splat(u.weight_decay)
    if u.column_decay:
        decay += load(u.column_decay + column + j)
    return load(sums + j) + decay * load(values + j)


cdef void add_gradient(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                       Py_ssize_t n) noexcept nogil:
    cdef Update u = (<Update*>job)[0]
    cdef real* values = u.parameters.data + row * u.parameters.row_stride + column
    cdef real* gradient = values + u.parameters.plane_stride
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        store(gradient + j,
              load(gradient + j) + first_lanes(gradient_at(&u, sums, values, column, j), n - j))


cdef void set_adam_step(Update* u, double rate, double step) noexcept nogil:
    """step counts from 1."""
    cdef double second_correction = 1 - pow(SECOND_MOMENT_DECAY, step)
    u.step_size = <real>(rate * sqrt(second_correction) / (1 - pow(FIRST_MOMENT_DECAY, step)))
    u.floor = <real>(EPSILON * EPSILON * second_correction)


cdef void adam_step(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                    Py_ssize_t n) noexcept nogil:
    """value -= rate * m / sqrt(v + epsilon^2): epsilon under the root spares a division."""
    cdef Update u = (<Update*>job)[0]
    cdef real* values = u.parameters.data + row * u.parameters.row_stride + column
    cdef real* first = values + u.parameters.plane_stride
    cdef real* second = first + u.parameters.plane_stride
    cdef vec first_gain = splat(1 - FIRST_MOMENT_DECAY), second_gain = splat(1 - SECOND_MOMENT_DECAY)
    cdef vec g, m, v
    cdef Py_ssize_t j
    store(sums + (n - 1) // LANES * LANES,
          first_lanes(load(sums + (n - 1) // LANES * LANES), (n - 1) % LANES + 1))
    for j from 0 <= j < n by LANES:
        g, m, v = gradient_at(&u, sums, values, column, j), load(first + j), load(second + j)
        m += first_gain * (g - m)
        v += second_gain * (g * g - v)
        store(first + j, m)
        store(second + j, v)
        store(values + j,
              load(values + j) - splat(u.step_size) * m * rough_inverse_root(v + splat(u.floor)))
