# A factored layer: one small matrix for each mode, applied to one sample at a time.
#
# Two products do all of it, and neither needs a transposed copy. Contracting takes the first mode
# from its long length to its short one and moves it to the back; expanding takes the last mode from
# short to long and moves it to the front. Each is the other's adjoint, so an encoder contracts on
# the way up and expands its error terms on the way down, and a decoder does the reverse. Stage k is
# the sample with its first k modes short: an encoder's input, or a decoder's output, is stage 0.

cdef struct Destination:
    real* data
    Py_ssize_t stride
    bint adds


cdef void write_run(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                    Py_ssize_t n) noexcept nogil:
    """Exactly n reals, since the rows of a stage have no padding between them."""
    cdef const Destination* d = <Destination*>job
    cdef real* out = d.data + row * d.stride + column
    cdef Py_ssize_t j
    if d.adds:
        for j in range(n):
            sums[j] += out[j]
    if n < LANES:
        for j in range(n):
            out[j] = sums[j]
        return
    for j from 0 <= j < n - LANES by LANES:
        store(out + j, load(sums + j))
    store(out + n - LANES, load(sums + n - LANES))


cdef void multiply_to(const Team* team, Format format, Operand left, Py_ssize_t n_rows,
                      Operand right, Py_ssize_t n_columns, Py_ssize_t depth,
                      Destination out) noexcept nogil:
    cdef Product p = new_product(0, n_rows, n_columns, format, write_run, &out)
    add_term(&p, left, right, depth)
    multiply(team, &p, 1)


cdef void move_mode(const Team* team, const LayerData* layer, int k, bint expands, const real* x,
                    real* out) noexcept nogil:
    """From stage k to stage k + 1, or back."""
    cdef Factor f = layer.factors.modes[k]
    cdef Py_ssize_t stride = layer.weights.row_stride
    cdef const real* matrix = layer.weights.data + f.first_row * stride
    if expands:
        multiply_to(team, layer.format, by_rows(matrix, stride), f.n_long, by_rows(x, f.n_short),
                    f.n_others, f.n_short, Destination(out, f.n_others, False))
    else:
        multiply_to(team, layer.format, by_columns(x, f.n_others), f.n_others,
                    by_columns(matrix, stride), f.n_short, f.n_long,
                    Destination(out, f.n_short, False))


cdef inline real* stage_of(const LayerData* layer, int k, real* longest, real* shortest,
                           real* between) noexcept nogil:
    if 0 < k < layer.factors.n_modes:
        return between + layer.factors.modes[k].stage
    return shortest if k else longest


cdef void factored_forward(const Team* team, LayerData* layer, Py_ssize_t row) noexcept nogil:
    cdef real* x = layer.input + row * layer.input_stride
    cdef real* y = layer.output + row * layer.output_stride
    cdef real* between = layer.stages + row * layer.factors.stages_size
    cdef int step, k, n = layer.factors.n_modes
    cdef bint expands = layer.factors.expands
    cdef real* out
    store(y + (layer.n_outputs - 1) // LANES * LANES, splat(0))
    for step in range(n):
        k = n - 1 - step if expands else step
        out = stage_of(layer, k if expands else k + 1, y, y, between)
        move_mode(team, layer, k, expands, x, out)
        x = out
    finish_forward(layer, y, row, 1, 0, layer.n_outputs)


cdef void factored_backward(const Team* team, Learner* learner, Py_ssize_t row) noexcept nogil:
    """The row's own gradient of each factor, and the error terms of a learning layer below."""
    cdef const LayerData* layer = learner.layer
    cdef real* x = layer.input + row * layer.input_stride
    cdef real* between = layer.stages + row * layer.factors.stages_size
    cdef real* delta = learner.delta + row * layer.output_stride
    cdef real* deltas = learner.stage_deltas + row * layer.factors.stages_size
    cdef real* below = NULL
    if learner.passes_back:
        below = (learner - 1).delta + row * layer.input_stride
    cdef Py_ssize_t stride = layer.weights.plane_stride
    cdef real* gradients = learner.row_gradients + row * layer.weights.n_rows * stride
    cdef int step, k, n = layer.factors.n_modes
    cdef bint expands = layer.factors.expands
    cdef real* signal
    cdef real* out
    cdef Factor f
    for step in range(n):
        k = step if expands else n - 1 - step
        f = layer.factors.modes[k]
        signal = stage_of(layer, k + 1 if expands else k, x, x, between)
        multiply_to(team, layer.format, by_rows(delta if expands else signal, f.n_others), f.n_long,
                    by_columns(signal if expands else delta, f.n_short), f.n_short, f.n_others,
                    Destination(gradients + f.first_row * stride, stride, learner.shares_gradients))
        out = stage_of(layer, k + 1 if expands else k, below, below, deltas)
        if out:
            move_mode(team, layer, k, not expands, delta, out)
        delta = out
    if below:
        finish_backward(learner, below, row, 0, layer.n_inputs)


cdef void forward_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    cdef Py_ssize_t row
    for row in range(first, last):
        factored_forward(&team, <LayerData*>job, row)


cdef void backward_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    cdef Py_ssize_t row
    for row in range(first, last):
        factored_backward(&team, <Learner*>job, row)


cdef void forward(const Team* team, LayerData* layer, Py_ssize_t first,
                  Py_ssize_t last) noexcept nogil:
    """Of either kind of layer. Threads share the rows; of a few large ones, each product."""
    cdef Py_ssize_t row
    if not layer.factors.n_modes:
        dense_forward(team, layer, first, last)
    elif last - first >= team.size:
        run_ranges(team, forward_rows, layer, first, last, 1, layer.cost)
    else:
        for row in range(first, last):
            factored_forward(team, layer, row)


cdef void backward(const Team* team, Learner* learner, Py_ssize_t first,
                   Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t row
    if not learner.layer.factors.n_modes:
        if learner.passes_back:
            dense_backward(team, learner, first, last)
    elif last - first >= team.size:
        run_ranges(team, backward_rows, learner, first, last, 1, 2 * learner.layer.cost)
    else:
        for row in range(first, last):
            factored_backward(team, learner, row)
