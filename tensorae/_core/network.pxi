# A chain of layers with the buffers for one batch: reads rows in, runs them forward, writes out.

# A scaled value beyond this is refused, which leaves room for its square in float32.
cdef double LARGEST_INPUT = 1e12
INPUT_LIMIT = LARGEST_INPUT

cdef struct Batch:
    const RowData* rows
    Scaling scaling
    const Py_ssize_t* chosen  # which rows; if NULL, those from first_row on
    Py_ssize_t first_row, n_rows
    bint wants_dense          # fill clean_input even where the first layer reads sparse_input
    bint has_bad_value

cdef struct NetworkData:
    LayerData* layers
    int n_layers
    Py_ssize_t capacity       # rows in a batch, at most
    double row_cost
    Batch batch
    Team team

cdef struct Output:
    NetworkData* network
    char* data
    bint is_double
    bint as_error             # one mean squared error per row, instead of the outputs
    Scaling scaling           # if set, outputs are multiplied by its factors, plus its offsets


cdef class Network:
    """Layers in a chain. Its buffers serve one call at a time."""

    cdef NetworkData data
    cdef Arena arena
    cdef list layers
    cdef object scaling
    cdef bint multiplies_sparse
    cdef Py_ssize_t sparse_capacity

    def __init__(self, list layers, scaling, bint multiplies_sparse, Py_ssize_t capacity,
                 int n_threads, Py_ssize_t scratch_size=0):
        """multiplies_sparse: leave CSR rows sparse, which needs offsets of 0.

        scaling: offsets and factors, if any.
        """
        cdef NetworkData* net = &self.data
        cdef LayerData* layer
        cdef int i
        if not layers or capacity < 1:
            raise ValueError("a network needs a layer and room for a row")
        self.arena, self.layers, self.scaling = Arena(), layers, scaling
        net.layers = <LayerData*>self.arena.take(len(layers), sizeof(LayerData))
        net.n_layers, net.capacity = len(layers), capacity
        net.team = new_team(self.arena, n_threads, max(<Py_ssize_t>PRODUCT_SCRATCH, scratch_size))
        for i in range(net.n_layers):
            layer = net.layers + i
            layer[0] = (<Layer?>layers[i]).data
            if i and layer.n_inputs != (layer - 1).n_outputs:
                raise ValueError("The model is damaged: its layers do not join.")
            layer.clean_input = (
                (layer - 1).output if i else self.arena.reals(capacity * layer.input_stride))
            layer.input = layer.clean_input
            layer.output = self.arena.reals(capacity * layer.output_stride)
            layer.stages = self.arena.reals(capacity * layer.factors.stages_size)
            net.row_cost += layer.cost
        net.batch.scaling = uniform_scaling(1)
        if scaling is not None or multiplies_sparse:
            net.batch.scaling = fastest_scaling(
                self.arena, scaling, net.layers[0].n_inputs, OFFSET_ROUNDING)
        self.multiplies_sparse = multiplies_sparse and not (
            net.layers[0].transposed or net.layers[0].factors.n_modes)

    cdef attach(self, Table table, int n_fixed_layers):
        """Get ready to read this table, through layers of which the first few will not change."""
        cdef NetworkData* net = &self.data
        cdef SparseRows* sparse = &net.layers[0].sparse_input
        cdef Py_ssize_t n_entries = net.capacity * table.rows.longest_row + 1
        cdef Layer layer
        cdef int i
        if table.rows.n_columns != net.layers[0].n_inputs:
            raise ValueError("the table does not match the first layer")
        net.batch.rows, net.batch.has_bad_value = &table.rows, False
        if not (table.rows.starts and self.multiplies_sparse):
            sparse.starts, self.sparse_capacity = NULL, 0
        elif n_entries > self.sparse_capacity:
            sparse[0] = new_sparse_rows(self.arena, net.capacity, 2 * n_entries)
            self.sparse_capacity = 2 * n_entries
        for i in range(1 if sparse.starts else 0, n_fixed_layers):
            layer = self.layers[i]
            layer.pack(net.team.size)
            net.layers[i].packed = layer.data.packed

    def apply(self, Table table not None, out, output_scaling=None):
        """Write each row's output, or, if out is 1-D, its mean squared difference from the input.

        output_scaling, offsets and multipliers, gives both in other units. Returns whether all
        input was usable.
        """
        cdef NetworkData* net = &self.data
        cdef Py_ssize_t width = net.layers[net.n_layers - 1].n_outputs, n_rows = table.rows.n_rows
        cdef Output output = Output(net, NULL, out.dtype == np.float64, out.ndim == 1,
                                    uniform_scaling(1))
        if output.as_error:
            fits = output.is_double and width == table.rows.n_columns
        else:
            fits = out.shape[1:] == (width,) and (output.is_double or out.dtype == np.float32)
        if not fits or len(out) != n_rows or not out.flags.carray:
            raise ValueError("the output array does not match the network")
        if output_scaling is not None:
            output.scaling = scaling_in(output_scaling, width)
        self.attach(table, net.n_layers)
        net.batch.chosen, net.batch.wants_dense = NULL, output.as_error
        output.data = <char*>address_of(out)

        cdef Py_ssize_t i, n_batches = ceil_div(n_rows, net.capacity)
        cdef double row_cost = net.row_cost + table.rows.n_columns * ELEMENT_COST
        with nogil:
            for i in range(n_batches):
                net.batch.first_row = part_start(n_rows, 1, n_batches, i)
                start_batch(net, part_start(n_rows, 1, n_batches, i + 1) - net.batch.first_row)
                if net.batch.n_rows >= 2 * TILE_ROWS * net.team.size:
                    run_ranges(&net.team, apply_alone, &output, 0, net.batch.n_rows, 1, row_cost)
                else:
                    apply_layers(&net.team, &output, 0, net.batch.n_rows)
        return not net.batch.has_bad_value


cdef inline Py_ssize_t source_row(const Batch* batch, Py_ssize_t row) noexcept nogil:
    return batch.chosen[row] if batch.chosen else batch.first_row + row


cdef void start_batch(NetworkData* net, Py_ssize_t n_rows) noexcept nogil:
    cdef const RowData* rows = net.batch.rows
    cdef Py_ssize_t* starts = net.layers[0].sparse_input.starts
    cdef Py_ssize_t row, source
    net.batch.n_rows = n_rows
    if starts:
        starts[0] = 0
        for row in range(n_rows):
            source = source_row(&net.batch, row)
            starts[row + 1] = (starts[row] + first_entry(rows, source + 1)
                               - first_entry(rows, source))


cdef bint read_entries(const Batch* batch, Py_ssize_t first, Py_ssize_t last,
                       SparseRows out) noexcept nogil:
    """Of rows that follow each other in the table. Returns whether all are usable."""
    cdef RowData rows = batch.rows[0]
    cdef const double* factor = batch.scaling.factor
    cdef Py_ssize_t entry = first_entry(&rows, source_row(batch, first)), place, column
    cdef bint usable = True
    cdef double x
    for place in range(out.starts[first], out.starts[last]):
        column = column_at(&rows, entry)
        x = value_at(&rows, entry) * factor[column]
        out.indices[place], out.values[place] = column, <real>x
        usable &= fabs(x) <= LARGEST_INPUT
        entry += 1
    return usable


cdef inline bint are_usable(const real* x, Py_ssize_t n_rows, Py_ssize_t n,
                            Py_ssize_t stride) noexcept nogil:
    """Of rows as read_padded leaves them."""
    cdef ivec usable = splat_int(-1)
    cdef Py_ssize_t i, j
    for i in range(n_rows):
        for j from i * stride <= j < i * stride + n by LANES:
            usable &= less(absolute(load(x + j)), splat(LARGEST_INPUT))
    return not lane_flags(~usable)


cdef void read_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef NetworkData* net = <NetworkData*>job
    cdef Batch* batch = &net.batch
    cdef LayerData* layer = net.layers
    cdef SparseRows sparse = layer.sparse_input
    cdef Py_ssize_t row, j, n, stride = layer.input_stride
    cdef Py_ssize_t step = 1 if batch.chosen else max(32, 4096 // stride)
    cdef bint usable = True
    cdef real* x
    for row from first <= row < last by step:
        x, n = layer.clean_input + row * stride, min(step, last - row)
        if sparse.starts:
            usable &= read_entries(batch, row, row + n, sparse)
            continue
        if batch.chosen and row + 2 < last:
            prefetch_row(batch.rows, batch.chosen[row + 2])
        read_padded(batch.rows, source_row(batch, row), n, batch.scaling, x, stride)
        usable &= are_usable(x, n, layer.n_inputs, stride)
    if not usable:
        batch.has_bad_value = True
    if not (sparse.starts and batch.wants_dense):
        return
    for row in range(first, last):
        x = <real*>memset(layer.clean_input + row * stride, 0, stride * sizeof(real))
        for j in range(sparse.starts[row], sparse.starts[row + 1]):
            x[sparse.indices[j]] = sparse.values[j]


cdef void read_batch(const Team* team, NetworkData* net, Py_ssize_t first,
                     Py_ssize_t last) noexcept nogil:
    run_ranges(team, read_rows, net, first, last, 1, net.layers[0].n_inputs * ELEMENT_COST)


cdef inline void write_numbers(const real* y, Py_ssize_t n, Scaling scaling,
                               cython.floating* out) noexcept nogil:
    cdef Py_ssize_t j
    if scaling.offset:
        for j in range(n):
            out[j] = <double>y[j] * scaling.factor[j] + scaling.offset[j]
    else:
        for j in range(n):
            out[j] = y[j]


cdef double mean_squared_error(const real* y, const real* x, Py_ssize_t n,
                               const double* factor) noexcept nogil:
    cdef double totals[8]
    cdef double error
    cdef Py_ssize_t j, k, whole = n // 8 * 8
    memset(totals, 0, sizeof(totals))
    for j in range(0, whole, 8):
        for k in range(8):
            error = <double>(y[j + k] - x[j + k]) * (factor[j + k] if factor else 1)
            totals[k] += error * error
    for j in range(whole, n):
        error = <double>(y[j] - x[j]) * (factor[j] if factor else 1)
        totals[0] += error * error
    for k in range(1, 8):
        totals[0] += totals[k]
    return totals[0] / n


cdef void write_rows(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef Output* out = <Output*>job
    cdef const LayerData* bottom = out.network.layers
    cdef const LayerData* top = bottom + out.network.n_layers - 1
    cdef Py_ssize_t row, place, j, n = top.n_outputs
    cdef const real* y
    # Whole vectors run on into the next rows, which are written later.
    cdef bint is_plain = not out.scaling.offset and out.is_double != IS_FLOAT32
    cdef Py_ssize_t last_by_vectors = last - ceil_div(LANES, n) if is_plain else 0
    for row in range(first, last):
        y, place = top.output + row * top.output_stride, out.network.batch.first_row + row
        if out.as_error:
            (<double*>out.data)[place] = mean_squared_error(
                y, bottom.clean_input + row * bottom.input_stride, n, out.scaling.factor)
        elif row < last_by_vectors:
            for j from 0 <= j < n by LANES:
                store(<real*>out.data + place * n + j, load(y + j))
        elif out.is_double:
            write_numbers(y, n, out.scaling, <double*>out.data + place * n)
        else:
            write_numbers(y, n, out.scaling, <float*>out.data + place * n)


cdef void apply_layers(const Team* team, Output* out, Py_ssize_t first,
                       Py_ssize_t last) noexcept nogil:
    cdef NetworkData* net = out.network
    cdef int i
    read_batch(team, net, first, last)
    for i in range(net.n_layers):
        forward(team, net.layers + i, first, last)
    run_ranges(team, write_rows, out, first, last, 1,
               net.layers[net.n_layers - 1].n_outputs * ELEMENT_COST)


cdef void apply_alone(void* job, Py_ssize_t first, Py_ssize_t last, real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    apply_layers(&team, <Output*>job, first, last)


cdef struct UsableJob:
    const RowData* rows
    Scaling scaling
    bint are_usable


cdef void check_usable(void* job, Py_ssize_t first, Py_ssize_t last, real* x) noexcept nogil:
    cdef UsableJob* u = <UsableJob*>job
    cdef Py_ssize_t row
    for row in range(first, last):
        read_row(u.rows, row, u.scaling, x)
        if not are_usable(x, 1, u.rows.n_columns, 0):
            u.are_usable = False


def are_usable_rows(Table table not None, scaling, int n_threads):
    """Whether a network with that scaling would take every row."""
    cdef Py_ssize_t n_columns = table.rows.n_columns
    cdef Arena arena = Arena()
    cdef UsableJob job = UsableJob(
        &table.rows, fastest_scaling(arena, scaling, n_columns, OFFSET_ROUNDING), True)
    cdef Team team = new_team(arena, n_threads, padded(n_columns))
    with nogil:
        run_ranges(&team, check_usable, &job, 0, table.rows.n_rows, 1, 4 * n_columns)
    return job.are_usable
