# What training adds to a layer: noise on its input, penalties on its output, and its error terms.

cdef struct Regularisers:
    real masking, gaussian  # noise on the input: the share zeroed; the standard deviation added
    real sparsity           # weight of sum |a|, or of the Kullback-Leibler term given a target
    real sparsity_target    # 0 for none
    real contraction        # weight of eq. 26

cdef struct Learner:
    LayerData* layer
    Regularisers settings
    real rate_factor
    const real* row_weights
    Py_ssize_t n_rows
    bint noisy          # whether this step has noise
    uint64_t noise_key
    real* noisy_input
    real* delta         # d loss / d z, laid out like the layer's output
    real* decay         # per output, the penalties' gradient is decay times the weight
    real* unit_numbers  # 3 padded rows of work space; the first is left holding each unit's penalty
    bint passes_back    # the layer below learns too

    # Of a factored layer. Each row has its own gradient, so that their sum has one order.
    real* stage_deltas
    real* row_gradients
    bint shares_gradients  # a tied decoder has already written its part there
    SparseRows gradient_sum


cdef void corrupt_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    """The corruption of eq. 25."""
    cdef const Learner* learner = <Learner*>job
    cdef const LayerData* layer = learner.layer
    cdef const SparseRows* sparse = &layer.sparse_input
    cdef real masking = learner.settings.masking, gaussian = learner.settings.gaussian
    cdef Py_ssize_t row, j, n = layer.n_inputs
    cdef const real* clean
    cdef real* out
    cdef uint64_t key
    cdef vec x
    for row in range(first, last):
        key = subkey(learner.noise_key, row)
        if sparse.starts:
            for j in range(sparse.starts[row], sparse.starts[row + 1]):
                sparse.values[j] *= first_lane(mask(key, sparse.indices[j], masking))
            continue
        clean = layer.clean_input + row * layer.input_stride
        out = layer.input + row * layer.input_stride
        for j from 0 <= j < n by LANES:
            x = load(clean + j)
            if masking:
                x *= mask(key, j, masking)
            if gaussian:
                x += splat(gaussian) * normal(subkey(key, 1), j)
            store(out + j, x)


cdef void finish_backward(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                          Py_ssize_t n) noexcept nogil:
    cdef const Learner* learner = <Learner*>job
    cdef const LayerData* below = (learner - 1).layer
    cdef const real* a = below.output + row * below.output_stride + column
    cdef real* delta = (learner - 1).delta + row * below.output_stride + column
    cdef real masking = learner.settings.masking if learner.noisy else 0
    cdef uint64_t key = subkey(learner.noise_key, row)
    cdef Activation f = below.activation
    cdef Py_ssize_t j
    cdef vec d
    for j from 0 <= j < n by LANES:
        d = load(sums + j) * slope(f, load(a + j))
        store(delta + j, d * mask(key, column + j, masking) if masking else d)


cdef void dense_backward(const Team* team, Learner* learner, Py_ssize_t first,
                         Py_ssize_t last) noexcept nogil:
    """Eq. 16: the error terms of the layer below, from this one's."""
    cdef const LayerData* layer = learner.layer
    cdef Product p = new_product(
        first, last, layer.n_inputs, layer.format, finish_backward, learner)
    add_term(&p, by_rows(learner.delta, layer.output_stride), weights_by_input(layer),
             layer.n_outputs)
    multiply(team, &p, 1)


cdef inline bint is_penalised(const Learner* learner) noexcept nogil:
    return learner.settings.sparsity != 0 or learner.settings.contraction != 0


cdef void penalise_units(void* job, Py_ssize_t first, Py_ssize_t last,
                         real* _scratch) noexcept nogil:
    """Add the sparse and contractive penalties of these units to delta, and set their decay."""
    cdef const Learner* learner = <Learner*>job
    cdef const LayerData* layer = learner.layer
    cdef Regularisers s = learner.settings
    cdef Activation f = layer.activation
    cdef Py_ssize_t stride = layer.output_stride, row, j
    cdef real* penalties = learner.unit_numbers
    cdef real* lengths = penalties + stride  # of each unit's weights, squared
    cdef real* pulls = lengths + stride      # d penalty / d a, per unit of row weight
    cdef vec a, w, d, mean, pull, target = splat(s.sparsity_target), one = splat(1)
    cdef real batch_weight = 0

    for j from first <= j < last by LANES:
        store(penalties + j, splat(0))
        store(lengths + j, splat(0))
        store(learner.decay + j, splat(0))
    if s.contraction:
        for row in range(layer.n_inputs):
            for j from first <= j < last by LANES:
                w = load(layer.weights.data + row * layer.weights.row_stride + j)
                store(lengths + j, load(lengths + j) + w * w)
    for row in range(learner.n_rows):
        w = splat(learner.row_weights[row])
        batch_weight += learner.row_weights[row]
        for j from first <= j < last by LANES:
            a = load(layer.output + row * stride + j)
            store(penalties + j, load(penalties + j) + w * absolute(a))
            d = slope(f, a)
            store(learner.decay + j, load(learner.decay + j) + w * d * d * splat(2 * s.contraction))

    for j from first <= j < last by LANES:
        a, pull = load(penalties + j), one
        if s.sparsity_target:
            mean = smaller(splat(1 - 1e-6), larger(splat(1e-6), a / splat(batch_weight + 1e-30)))
            a = splat(batch_weight) * (target * vector_log(target / mean)
                                       + (1 - target) * vector_log((1 - target) / (1 - mean)))
            pull = (1 - target) / (1 - mean) - target / mean
        store(pulls + j, pull * splat(s.sparsity))
        store(penalties + j,
              a * splat(s.sparsity) + load(learner.decay + j) * load(lengths + j) / 2)

    for row in range(learner.n_rows):
        w = splat(learner.row_weights[row])
        for j from first <= j < last by LANES:
            a = load(layer.output + row * stride + j)
            d = slope(f, a)
            pull = load(pulls + j) * (keep(less(splat(0), a), one) - keep(less(a, splat(0)), one))
            pull += splat(2 * s.contraction) * load(lengths + j) * d * slope_change(f, a)
            store(learner.delta + row * stride + j,
                  load(learner.delta + row * stride + j) + w * d * pull)
