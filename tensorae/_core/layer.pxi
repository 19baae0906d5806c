# One layer: output = f(W . input + b), eqs. 7-10, for a batch of flattened samples. W is dense
# here; factors.pxi has the products of a factored one.

cdef struct Parameters:
    # data[row, plane, column]. Plane 0 is the values. Training adds the gradient, or Adam's two
    # moments, as further planes, so that one stream of memory serves an update.
    real* data
    Py_ssize_t n_rows, n_columns, n_planes
    Py_ssize_t plane_stride, row_stride

cdef struct Factor:
    Py_ssize_t n_long, n_short  # its shape
    Py_ssize_t first_row        # among the layer's weights
    Py_ssize_t n_others         # the product of the other modes' lengths when its turn comes
    Py_ssize_t stage            # where the stage that it contracts lies among a row's stages

cdef struct Factors:
    int n_modes                 # 0 for a dense layer
    const Factor* modes
    bint expands
    Py_ssize_t stages_size      # of one row

cdef struct LayerData:
    Parameters weights  # (n_inputs, n_outputs), the reverse if transposed, or the stacked factors
    Factors factors
    double cost         # of a row, in multiply-adds
    Parameters bias     # (1, n_outputs)
    bint transposed     # a decoder that is tied to its encoder's weights
    Py_ssize_t n_inputs, n_outputs
    Activation activation
    Format format
    Packed packed

    # One batch, row by row; a Network provides these.
    real* clean_input
    real* input         # clean_input, after any noise
    real* output
    real* stages        # of a factored layer
    Py_ssize_t input_stride, output_stride
    SparseRows sparse_input  # stands in for input where it is set


cdef Parameters parameters_in(const real[:, :, ::1] array, Py_ssize_t n_rows,
                              Py_ssize_t n_columns) except *:
    if (n_rows < 1 or n_columns < 1 or array.shape[0] != n_rows or not 1 <= array.shape[1] <= 3
            or array.shape[2] != padded(n_columns)):
        raise ValueError("The model is damaged: its weights do not match its layer sizes.")
    return Parameters(<real*>&array[0, 0, 0], n_rows, n_columns, array.shape[1], array.shape[2],
                      array.shape[1] * array.shape[2])


cdef class Layer:
    """A view of one layer's arrays. It may keep a packed copy: make a new one if they change."""

    cdef LayerData data
    cdef Arena arena
    cdef object weights, bias

    def __cinit__(self, weights, bias, Py_ssize_t n_inputs, Py_ssize_t n_outputs, str activation,
                  bint transposed, str format, factor_shapes=(), bint expands=False):
        cdef LayerData* layer = &self.data
        self.weights, self.bias, self.arena = weights, bias, Arena()
        layer.cost = <double>(n_inputs + ELEMENT_COST) * n_outputs
        if factor_shapes:
            self.set_factors(factor_shapes, expands, n_inputs, n_outputs)
        elif transposed:
            layer.weights = parameters_in(weights, n_outputs, n_inputs)
        else:
            layer.weights = parameters_in(weights, n_inputs, n_outputs)
        layer.bias = parameters_in(bias, 1, n_outputs)
        layer.transposed, layer.n_inputs, layer.n_outputs = transposed, n_inputs, n_outputs
        layer.input_stride, layer.output_stride = padded(n_inputs), padded(n_outputs)
        layer.activation, layer.format = ACTIVATIONS[activation], FORMATS[format]
        if layer.format != FULL and not IS_FLOAT32:
            raise ValueError("16-bit products need float32 weights")

    cdef set_factors(self, shapes, bint expands, Py_ssize_t n_inputs, Py_ssize_t n_outputs):
        longs, shorts = zip(*shapes, strict=True)
        ends = (n_outputs, n_inputs) if expands else (n_inputs, n_outputs)
        if min(longs + shorts) < 1 or (math.prod(longs), math.prod(shorts)) != ends:
            raise ValueError("The model is damaged: its factors do not match its layer sizes.")
        cdef Factor* modes = <Factor*>self.arena.take(len(longs), sizeof(Factor))
        cdef Py_ssize_t k, size = ends[0], stages_size = 0
        self.data.weights = parameters_in(self.weights, sum(longs), max(shorts))
        self.data.cost = 0
        for k in range(len(longs)):
            modes[k] = Factor(longs[k], shorts[k], sum(longs[:k]), size // longs[k], stages_size)
            stages_size += padded(size + LANES) if k else 0
            self.data.cost += <double>size * (modes[k].n_short + ELEMENT_COST)
            size = modes[k].n_others * modes[k].n_short
        self.data.factors = Factors(len(longs), modes, expands, stages_size)

    cdef pack(self, int n_threads):
        cdef Packed packed
        if not (self.data.packed.words or self.data.factors.n_modes):
            packed = pack_whole(self.arena, weights_by_output(&self.data), self.data.n_outputs,
                                self.data.n_inputs, self.data.format, n_threads)
            self.data.packed = packed


cdef inline Operand weights_by_output(const LayerData* layer) noexcept nogil:
    return Operand(layer.weights.data, layer.weights.row_stride, not layer.transposed, False)


cdef inline Operand weights_by_input(const LayerData* layer) noexcept nogil:
    return Operand(layer.weights.data, layer.weights.row_stride, layer.transposed, False)


cdef inline void activate_run(Activation f, const real* sums, const real* bias, real* out,
                              Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        store(out + j, activate(f, load(sums + j) + load(bias + j)))


cdef inline void activate_strip(Activation f, const LayerData* layer, const real* sums,
                                Py_ssize_t row, Py_ssize_t n_rows, Py_ssize_t column,
                                Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t r, stride = layer.output_stride
    cdef const real* bias = layer.bias.data + column
    cdef real* out = layer.output + row * stride + column
    for r in range(n_rows):
        activate_run(f, sums + r * SUMS_STRIDE, bias, out + r * stride, n)


cdef void finish_forward(void* job, real* sums, Py_ssize_t row, Py_ssize_t n_rows,
                         Py_ssize_t column, Py_ssize_t n) noexcept nogil:
    cdef const LayerData* layer = <LayerData*>job
    # The cheap ones get loops of their own, without a test for each vector.
    if layer.activation == LINEAR:
        activate_strip(LINEAR, layer, sums, row, n_rows, column, n)
    elif layer.activation == RELU:
        activate_strip(RELU, layer, sums, row, n_rows, column, n)
    else:
        activate_strip(layer.activation, layer, sums, row, n_rows, column, n)


cdef void dense_forward(const Team* team, LayerData* layer, Py_ssize_t first,
                        Py_ssize_t last) noexcept nogil:
    cdef Product p = new_product(first, last, layer.n_outputs, layer.format, NULL, layer)
    p.finish_strip = finish_forward
    if layer.sparse_input.starts:
        p.sparse, p.sparse_right = layer.sparse_input, weights_by_output(layer)
    else:
        add_term(&p, by_rows(layer.input, layer.input_stride), weights_by_output(layer),
                 layer.n_inputs)
        p.terms[0].packed = layer.packed
    multiply(team, &p, 1)


# ---- Initial weights ----

cdef struct FillJob:
    Parameters parameters
    uint64_t key
    real limit
    bint mirrored


cdef void fill_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef FillJob* f = <FillJob*>job
    cdef Parameters* p = &f.parameters
    cdef vec square[LANES]
    cdef Py_ssize_t i, j, r
    for i from first <= i < last by LANES:
        for j from 0 <= j < p.n_columns by LANES:
            for r in range(LANES):
                if f.mirrored:
                    square[r] = uniform(subkey(f.key, j + r), i)
                else:
                    square[r] = uniform(subkey(f.key, i + r), j)
            if f.mirrored:
                transpose(square)
            for r in range(min(<Py_ssize_t>LANES, last - i)):
                store(p.data + (i + r) * p.row_stride + j,
                      first_lanes((2 * square[r] - 1) * splat(f.limit), p.n_columns - j))


def fill_uniform(real[:, :, ::1] weights, Py_ssize_t n_columns, double limit, uint64_t key,
                 bint mirrored, int n_threads):
    """Draw plane 0 from (-limit, limit). Mirrored gives the transpose of the same key's draws."""
    cdef FillJob job = FillJob(
        parameters_in(weights, weights.shape[0], n_columns), key, <real>limit, mirrored)
    cdef Arena arena = Arena()
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        run_ranges(&team, fill_rows, &job, 0, weights.shape[0], PADDING, n_columns * ELEMENT_COST)
