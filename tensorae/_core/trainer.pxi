# High-order back-propagation (Algorithm 1) over a series of batches.

cdef enum Action:
    EVALUATE
    ADD_GRADIENT  # into plane 1
    ADAM          # with moments in planes 1 and 2

ACTIONS = {"evaluate": EVALUATE, "gradient": ADD_GRADIENT, "adam": ADAM}

cdef enum:
    # Up to this many weights, each thread takes its rows through the whole network by itself.
    SMALL_NETWORK = 160000
    # Past this many reals, a layer's planes do not stay in the second-level caches.
    CACHED_PARAMETERS = 100000

cdef struct TrainerData:
    NetworkData* network
    Learner* learners       # one per layer; those of the frozen layers are idle
    int n_frozen
    bint shares_rows
    bint goes_row_by_row    # factored layers: a row's tensors stay in cache from start to end
    Action action
    Loss loss
    MetricData metric
    real euclidean_weight, smoothing, weight_decay
    const real* row_weights
    const Py_ssize_t* labels
    double* row_losses
    SparseRows all_rows     # one row of ones: times delta, it gives a bias's gradient
    SparseRows by_column    # the transpose of a sparse batch
    Update* updates
    Product* products


cdef class Trainer(Network):
    """Trains the layers after the first n_frozen, to reproduce their input or to predict labels."""

    cdef TrainerData training
    cdef Metric metric
    cdef Py_ssize_t transposed_capacity

    def __init__(self, list layers, scaling, bint multiplies_sparse, Py_ssize_t capacity,
                 int n_threads, *, int n_frozen, list regularisers, list rate_factors, str loss,
                 Metric metric not None, double euclidean_weight, double smoothing,
                 double weight_decay):
        Network.__init__(self, layers, scaling, multiplies_sparse, capacity, n_threads,
                         metric_scratch(&metric.data))
        cdef TrainerData* t = &self.training
        cdef NetworkData* net = &self.data
        cdef LayerData* top = net.layers + net.n_layers - 1
        cdef Py_ssize_t i
        self.metric = metric
        t.network, t.n_frozen, t.loss, t.metric = net, n_frozen, LOSSES[loss], metric.data
        t.euclidean_weight, t.smoothing = <real>euclidean_weight, <real>smoothing
        t.weight_decay = <real>weight_decay
        if (not 0 <= n_frozen < net.n_layers or metric.data.size != top.n_outputs
                or (t.loss != SOFTMAX and top.n_outputs != net.layers[n_frozen].n_inputs)):
            raise ValueError("the loss does not match the layers")
        if t.loss != SQUARED:
            top.activation = LINEAR  # those losses work from the logits

        t.learners = <Learner*>self.arena.take(net.n_layers, sizeof(Learner))
        memset(t.learners, 0, net.n_layers * sizeof(Learner))
        t.goes_row_by_row = top.factors.n_modes and capacity >= n_threads
        t.shares_rows = t.goes_row_by_row or net.row_cost <= SMALL_NETWORK
        for i in range(n_frozen, net.n_layers):
            self.add_learner(i, regularisers[i - n_frozen], rate_factors[i - n_frozen])
        t.row_losses = <double*>self.arena.take(capacity, sizeof(double))
        t.updates = <Update*>self.arena.take(2 * net.n_layers, sizeof(Update))
        t.products = <Product*>self.arena.take(2 * net.n_layers, sizeof(Product))
        t.all_rows = new_sparse_rows(self.arena, 1, capacity)
        sum_over_rows(t.all_rows, 1, capacity)

    cdef add_learner(self, int i, Regularisers settings, double rate_factor):
        cdef Learner* learner = self.training.learners + i
        cdef LayerData* layer = self.data.layers + i
        learner.layer, learner.settings, learner.rate_factor = layer, settings, <real>rate_factor
        layer.packed.words, learner.passes_back = NULL, i > self.training.n_frozen
        if layer.factors.n_modes:
            self.add_factor_buffers(i)
        learner.delta = self.arena.reals(self.data.capacity * layer.output_stride)
        if settings.masking or settings.gaussian:
            learner.noisy_input = self.arena.reals(self.data.capacity * layer.input_stride)
        if i == 0 and settings.gaussian:
            self.multiplies_sparse = False
        if is_penalised(learner):
            if layer.transposed or i == self.data.n_layers - 1:
                raise ValueError("only an encoder's layers take penalties")
            learner.decay = self.arena.reals(layer.output_stride)
            learner.unit_numbers = self.arena.reals(3 * layer.output_stride)
            self.training.shares_rows = False

    cdef add_factor_buffers(self, int i):
        cdef Learner* learner = self.training.learners + i
        cdef Learner* mirror = (self.training.learners + self.training.n_frozen
                                + self.data.n_layers - 1 - i)
        cdef const Parameters* weights = &learner.layer.weights
        cdef Py_ssize_t n_rows = self.data.capacity * weights.n_rows
        if learner.settings.contraction or n_rows >= 2**31:
            raise ValueError("a factored layer takes no contraction, and no batch this large")
        learner.stage_deltas = self.arena.reals(
            self.data.capacity * learner.layer.factors.stages_size)
        if not learner.layer.transposed:
            learner.row_gradients = self.arena.zeros(n_rows * weights.plane_stride)
            learner.gradient_sum = new_sparse_rows(self.arena, weights.n_rows, n_rows)
        elif (mirror < learner and mirror.row_gradients
              and mirror.layer.weights.data == weights.data):
            learner.row_gradients, mirror.shares_gradients = mirror.row_gradients, True
        else:
            raise ValueError("a tied decoder needs its encoder")

    def run(self, Table table not None, const Py_ssize_t[::1] chosen, const real[::1] weights,
            const Py_ssize_t[::1] labels, const Py_ssize_t[::1] edges, str action, uint64_t key,
            bint noisy, const double[::1] rates=None, Py_ssize_t steps_done=0):
        """Take the rows chosen[edges[i]:edges[i + 1]] as batch i; return their summed loss.

        The edges count from edges[0]. weights and labels go with chosen. A batch with an unusable
        value or loss changes nothing, and ends the run with NaN.
        """
        cdef TrainerData* t = &self.training
        cdef NetworkData* net = &self.data
        cdef Py_ssize_t i, first, n_batches = edges.shape[0] - 1
        t.action = ACTIONS[action]
        self.check_batches(table, chosen, weights, labels, edges)
        if t.action == ADAM and (rates is None or rates.shape[0] != n_batches):
            raise ValueError("Adam needs one rate per batch")
        self.check_planes()
        self.attach(table, t.n_frozen)
        net.batch.wants_dense = t.n_frozen == 0 and t.loss != SOFTMAX
        if t.n_frozen == 0 and self.sparse_capacity > self.transposed_capacity:
            t.by_column = new_sparse_rows(self.arena, table.rows.n_columns, self.sparse_capacity)
            self.transposed_capacity = self.sparse_capacity

        cdef double loss, total = 0
        with nogil:
            for i in range(n_batches):
                first = edges[i] - edges[0]
                net.batch.chosen, t.row_weights = &chosen[first], &weights[first]
                if t.loss == SOFTMAX:
                    t.labels = &labels[first]
                start_step(t, edges[i + 1] - edges[i], subkey(key, steps_done + i), noisy)
                loss = find_error_terms(t)
                if net.batch.has_bad_value or not fabs(loss) < LARGEST_INPUT * LARGEST_INPUT * 1e6:
                    total = NAN
                    break
                total += loss
                if t.action != EVALUATE:
                    update_layers(t, rates[i] if t.action == ADAM else 0, steps_done + i + 1)
        return total

    cdef check_batches(self, Table table, const Py_ssize_t[::1] chosen, const real[::1] weights,
                       const Py_ssize_t[::1] labels, const Py_ssize_t[::1] edges):
        cdef Py_ssize_t i, n = chosen.shape[0]
        cdef Py_ssize_t n_classes = self.data.layers[self.data.n_layers - 1].n_outputs
        cdef bint labelled = self.training.loss == SOFTMAX
        if weights.shape[0] != n or (labelled and (labels is None or labels.shape[0] != n)):
            raise ValueError("each row needs its weight and its label")
        for i in range(n):
            if (not 0 <= chosen[i] < table.rows.n_rows
                    or (labelled and not 0 <= labels[i] < n_classes)):
                raise ValueError("a row number or a label is out of range")
        for i in range(edges.shape[0] - 1):
            if not 0 <= edges[i] < edges[i + 1] <= min(edges[0] + n, edges[i] + self.data.capacity):
                raise ValueError("a batch is empty or too large")

    cdef check_planes(self):
        cdef Layer layer
        if self.training.action == EVALUATE:
            return
        for layer in self.layers[self.training.n_frozen:]:
            if (min(layer.data.weights.n_planes, layer.data.bias.n_planes) <= self.training.action
                    or not (layer.weights.flags.writeable and layer.bias.flags.writeable)):
                raise ValueError("the layers have no room for this solver's state")


cdef void start_step(TrainerData* t, Py_ssize_t n_rows, uint64_t key, bint noisy) noexcept nogil:
    cdef Learner* learner
    cdef int i
    start_batch(t.network, n_rows)
    t.all_rows.starts[1] = n_rows
    for i in range(t.n_frozen, t.network.n_layers):
        learner = t.learners + i
        learner.noisy = noisy and learner.noisy_input != NULL
        learner.layer.input = learner.noisy_input if learner.noisy else learner.layer.clean_input
        learner.noise_key = subkey(key, i)
        learner.row_weights, learner.n_rows = t.row_weights, n_rows


cdef void score_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* scratch) noexcept nogil:
    cdef TrainerData* t = <TrainerData*>job
    cdef const Learner* top = t.learners + t.network.n_layers - 1
    cdef const real* targets = t.network.layers[t.n_frozen].clean_input
    cdef const real* y = top.layer.output
    cdef Py_ssize_t row, at, n = top.layer.n_outputs
    for row in range(first, last):
        at = row * top.layer.output_stride
        if t.loss == SQUARED:
            t.row_losses[row] = squared_loss(
                &t.metric, t.euclidean_weight, top.layer.activation, y + at, targets + at, n,
                t.row_weights[row], top.delta + at, scratch)
        elif t.loss == CROSS_ENTROPY:
            t.row_losses[row] = cross_entropy_loss(
                y + at, targets + at, n, t.row_weights[row], top.delta + at)
        else:
            t.row_losses[row] = softmax_loss(
                y + at, t.labels[row], n, t.smoothing, t.row_weights[row], top.delta + at)


cdef void forward_and_back(const Team* team, TrainerData* t, Py_ssize_t first,
                           Py_ssize_t last) noexcept nogil:
    """Steps 1 to 3 of section 3.3, for these rows of the batch."""
    cdef NetworkData* net = t.network
    cdef Learner* learner
    cdef int i
    read_batch(team, net, first, last)
    for i in range(net.n_layers):
        if t.learners[i].noisy:
            run_ranges(team, corrupt_rows, t.learners + i, first, last, 1,
                       net.layers[i].n_inputs * ELEMENT_COST)
        forward(team, net.layers + i, first, last)
    run_ranges(team, score_rows, t, first, last, 1, metric_cost(&t.metric))
    for i in range(net.n_layers - 1, t.n_frozen - 1, -1):
        learner = t.learners + i
        if is_penalised(learner):
            run_ranges(team, penalise_units, learner, 0, learner.layer.n_outputs, PADDING,
                       (last - first) * 4 * ELEMENT_COST)
        if t.action != EVALUATE:
            backward(team, learner, first, last)


cdef void forward_and_back_alone(void* job, Py_ssize_t first, Py_ssize_t last,
                                 real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    cdef Py_ssize_t row, step = 1 if (<TrainerData*>job).goes_row_by_row else last - first
    for row from first <= row < last by step:
        forward_and_back(&team, <TrainerData*>job, row, row + step)


cdef double find_error_terms(TrainerData* t) noexcept nogil:
    """Fill in every learner's delta, and return the batch's loss without the weight decay."""
    cdef NetworkData* net = t.network
    cdef Py_ssize_t i, j, n_rows = net.batch.n_rows
    if t.shares_rows:
        run_ranges(&net.team, forward_and_back_alone, t, 0, n_rows, 2 - t.goes_row_by_row,
                   3 * net.row_cost)
    else:
        forward_and_back(&net.team, t, 0, n_rows)
    cdef double loss = 0
    for i in range(n_rows):
        loss += t.row_losses[i]
    for i in range(t.n_frozen, net.n_layers):
        if is_penalised(t.learners + i):
            for j in range(net.layers[i].n_outputs):
                loss += t.learners[i].unit_numbers[j]
    return loss


cdef void transpose_sparse(SparseRows rows, Py_ssize_t n_rows, Py_ssize_t n_columns,
                           SparseRows out) noexcept nogil:
    """A counting sort. While it places entries, out.starts[j + 1] is column j's next free place."""
    cdef Py_ssize_t i, entry, place
    memset(out.starts, 0, (n_columns + 2) * sizeof(Py_ssize_t))
    for entry in range(rows.starts[n_rows]):
        out.starts[rows.indices[entry] + 2] += 1
    for i in range(n_columns):
        out.starts[i + 2] += out.starts[i + 1]
    for i in range(n_rows):
        for entry in range(rows.starts[i], rows.starts[i + 1]):
            place = out.starts[rows.indices[entry] + 1]
            out.starts[rows.indices[entry] + 1] += 1
            out.indices[place], out.values[place] = i, rows.values[entry]


cdef SparseRows sum_over_rows(SparseRows out, Py_ssize_t height, Py_ssize_t n) noexcept nogil:
    """The matrix that adds up n stacked matrices of that height."""
    cdef Py_ssize_t i, j
    for i in range(height + 1):
        out.starts[i] = i * n
    for i in range(height):
        for j in range(n):
            out.indices[i * n + j], out.values[i * n + j] = j * height + i, 1
    return out


cdef void add_weight_gradient(TrainerData* t, Product* p, const Learner* learner) noexcept nogil:
    """Eq. 19: input' delta, turned to lie as the weights do."""
    cdef const LayerData* layer = learner.layer
    cdef Operand inputs = by_columns(layer.input, layer.input_stride)
    cdef Operand deltas = by_columns(learner.delta, layer.output_stride)
    if layer.factors.n_modes:
        p.sparse = sum_over_rows(learner.gradient_sum, layer.weights.n_rows, learner.n_rows)
        p.sparse_right = by_columns(learner.row_gradients, layer.weights.plane_stride)
    elif layer.sparse_input.starts:
        transpose_sparse(layer.sparse_input, learner.n_rows, layer.n_inputs, t.by_column)
        p.sparse, p.sparse_right = t.by_column, deltas
    elif layer.transposed:
        add_term(p, deltas, inputs, learner.n_rows)
    else:
        add_term(p, inputs, deltas, learner.n_rows)


cdef Product* plan_update(TrainerData* t, Py_ssize_t number, const Learner* learner,
                          Parameters parameters, double step_size) noexcept nogil:
    cdef Product* p = t.products + number
    t.updates[number] = Update(parameters, 0, NULL, <real>(step_size * learner.rate_factor))
    p[0] = new_product(0, parameters.n_rows, parameters.n_columns, learner.layer.format,
                       adam_step if t.action == ADAM else add_gradient, t.updates + number)
    if parameters.n_rows * parameters.row_stride > CACHED_PARAMETERS:
        p.touched = Rectangle(parameters.data, parameters.plane_stride, parameters.n_planes, 0)
    return p


cdef void update_layers(TrainerData* t, double rate, double step) noexcept nogil:
    """Steps 4 and 5, and the solver's use of them, for all layers in one parallel region."""
    cdef Py_ssize_t i, n = 0, last = t.network.n_layers - 1
    cdef const Learner* learner
    cdef const Learner* mirror
    cdef Product* p
    cdef double batch_weight = 0, step_size = adam_step_size(rate, step)
    for i in range(t.network.batch.n_rows):
        batch_weight += t.row_weights[i]
    for i in range(t.n_frozen, last + 1):
        learner, mirror = t.learners + i, t.learners + last + t.n_frozen - i
        if learner.layer.transposed:
            continue
        p = plan_update(t, n, learner, learner.layer.weights, step_size)
        t.updates[n].weight_decay = <real>(t.weight_decay * batch_weight)
        t.updates[n].column_decay = learner.decay if learner.settings.contraction else NULL
        add_weight_gradient(t, p, learner)
        if (mirror.layer.transposed and mirror.layer.weights.data == learner.layer.weights.data
                and not learner.shares_gradients):
            add_weight_gradient(t, p, mirror)
        n += 1
    for i in range(t.n_frozen, last + 1):
        learner = t.learners + i
        p = plan_update(t, n, learner, learner.layer.bias, step_size)
        p.sparse = t.all_rows
        p.sparse_right = by_columns(learner.delta, learner.layer.output_stride)
        n += 1
    multiply(&t.network.team, t.products, n)
