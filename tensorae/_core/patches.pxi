# One bank of filters over every patch of a sample, pooled. Patches are gathered a few at a time,
# and their codes go from the tile straight into the sums of their segment; each pooled cell is a
# weighted sum of segments. Each filter serves twice, as itself and as its negative.

cdef enum:
    GATHERED_ROWS = 48  # whole tiles and whole vectors

cdef struct PatchLayout:
    Py_ssize_t sample_size, size
    Py_ssize_t n_runs, run_length  # a patch is that many runs of neighbouring elements
    const Py_ssize_t* runs         # from the patch's corner
    Scaling scaling
    real contrast_floor            # added to a patch's variance; negative leaves the patch as it is

cdef struct BankData:
    PatchLayout layout
    LayerData layer
    const real* negative_bias
    Py_ssize_t n_filters           # with the negatives, which come last
    Py_ssize_t n_segments, n_cells
    const Py_ssize_t* corners      # segment by segment
    const Py_ssize_t* starts       # of each segment among the corners
    SparseRows cells
    bint takes_root

cdef struct BankJob:
    const BankData* bank
    const RowData* rows
    real* out
    Py_ssize_t out_stride
    bint* has_bad_value
    real* sample
    real* sums                     # for each segment: the filters' sums, then the negatives'
    Py_ssize_t row

cdef struct Gathered:
    const BankData* bank
    real* sums[GATHERED_ROWS]      # where each patch's codes belong

cdef struct DrawJob:
    const PatchLayout* layout
    const RowData* rows
    const Py_ssize_t* samples
    const Py_ssize_t* corners
    real* out
    bint has_bad_value


cdef bint read_sample(const PatchLayout* layout, const RowData* rows, Py_ssize_t row,
                      real* sample) noexcept nogil:
    read_row(rows, row, layout.scaling, sample)
    return are_usable(sample, 1, layout.sample_size, 0)


cdef inline void copy_patch(const PatchLayout* layout, const real* corner,
                            real* out) noexcept nogil:
    """It reads and writes a vector too far."""
    cdef Py_ssize_t run, j, length = layout.run_length, n_runs = layout.n_runs
    cdef const Py_ssize_t* runs = layout.runs
    cdef const real* x
    for run in range(n_runs):
        x = corner + runs[run]
        store(out, load(x))
        for j from LANES <= j < length by LANES:
            store(out + j, load(x + j))
        out += length


cdef void normalise_patches(const PatchLayout* layout, real* patches,
                            Py_ssize_t n_patches) noexcept nogil:
    """Take away each one's mean and divide by its contrast, for LANES of them at a time."""
    cdef Py_ssize_t first, j, r, n = layout.size, last = (layout.size - 1) // LANES * LANES
    cdef Py_ssize_t stride = patch_stride(layout)
    cdef ivec is_inside = less_int(lane_numbers(), splat_int(n - last))
    cdef real means[LANES]
    cdef real factors[LANES]
    cdef vec sums[LANES]
    cdef vec x, mean, factor, floor = splat(layout.contrast_floor)
    cdef real* group
    if layout.contrast_floor < 0:
        return
    for first from 0 <= first < n_patches by LANES:
        group = patches + first * stride
        for r in range(LANES):
            sums[r] = keep(is_inside, load(group + r * stride + last))
        for j from 0 <= j < last by LANES:
            for r in range(LANES):
                sums[r] += load(group + r * stride + j)
        store(means, lane_sums(sums) / splat(n))
        for r in range(LANES):
            x = keep(is_inside, load(group + r * stride + last) - splat(means[r]))
            sums[r] = x * x
        for j from 0 <= j < last by LANES:
            for r in range(LANES):
                x = load(group + r * stride + j) - splat(means[r])
                sums[r] += x * x
        store(factors, 1 / square_root(lane_sums(sums) / splat(n) + floor))
        for r in range(LANES):
            mean, factor = splat(means[r]), splat(factors[r])
            for j from 0 <= j < n by LANES:
                store(group + r * stride + j, (load(group + r * stride + j) - mean) * factor)


cdef inline Py_ssize_t patch_stride(const PatchLayout* layout) noexcept nogil:
    return padded(layout.size + LANES)


cdef inline void add_codes(Activation f, const BankData* bank, const real* z, Py_ssize_t n_patches,
                           real* sums, Py_ssize_t column, Py_ssize_t n) noexcept nogil:
    """Of patches of one segment."""
    cdef const real* biases = bank.layer.bias.data + column
    cdef const real* other_biases = bank.negative_bias + column
    cdef real* other_sums = sums + bank.layer.output_stride
    cdef Py_ssize_t j, r
    cdef vec x, total, other_total
    for j from 0 <= j < n by LANES:
        total, other_total = load(sums + j), load(other_sums + j)
        for r in range(n_patches):
            x = load(z + r * SUMS_STRIDE + j)
            total += activate(f, load(biases + j) + x)
            other_total += activate(f, load(other_biases + j) - x)
        store(sums + j, total)
        store(other_sums + j, other_total)


cdef void finish_patches(void* job, real* z, Py_ssize_t row, Py_ssize_t n_rows, Py_ssize_t column,
                         Py_ssize_t n) noexcept nogil:
    cdef const BankData* bank = (<Gathered*>job).bank
    cdef real** sums = (<Gathered*>job).sums + row
    cdef Py_ssize_t first = 0, r
    for r in range(1, n_rows + 1):
        if r < n_rows and sums[r] == sums[first]:
            continue
        # The usual case gets a loop of its own, without tests.
        if bank.layer.activation == RELU and r - first == TILE_ROWS:
            add_codes(RELU, bank, z, TILE_ROWS, sums[first] + column, column, n)
        elif bank.layer.activation == RELU:
            add_codes(RELU, bank, z, r - first, sums[first] + column, column, n)
        else:
            add_codes(bank.layer.activation, bank, z, r - first, sums[first] + column, column, n)
        z, first = z + (r - first) * SUMS_STRIDE, r


cdef void sum_segments(void* job_pointer, Py_ssize_t first, Py_ssize_t last,
                       real* scratch) noexcept nogil:
    cdef const BankJob* job = <BankJob*>job_pointer
    cdef const BankData* bank = job.bank
    cdef const LayerData* layer = &bank.layer
    cdef Py_ssize_t stride = patch_stride(&bank.layout), width = 2 * layer.output_stride
    cdef Py_ssize_t start, i, n, segment = first
    cdef real* patches = scratch + PRODUCT_SCRATCH
    cdef Team team = alone(scratch)
    cdef Gathered gathered
    cdef Product p
    gathered.bank = bank
    memset(job.sums + first * width, 0, (last - first) * width * sizeof(real))
    for start from bank.starts[first] <= start < bank.starts[last] by GATHERED_ROWS:
        n = min(<Py_ssize_t>GATHERED_ROWS, bank.starts[last] - start)
        for i in range(n):
            while start + i >= bank.starts[segment + 1]:
                segment += 1
            gathered.sums[i] = job.sums + segment * width
            copy_patch(&bank.layout, job.sample + bank.corners[start + i], patches + i * stride)
        normalise_patches(&bank.layout, patches, n)
        p = new_product(0, n, layer.n_outputs, layer.format, NULL, &gathered)
        p.finish_strip = finish_patches
        add_term(&p, by_rows(patches, stride), weights_by_output(layer), layer.n_inputs)
        p.terms[0].packed = layer.packed
        multiply(&team, &p, 1)


cdef void finish_cell(void* job_pointer, real* means, Py_ssize_t cell, Py_ssize_t column,
                      Py_ssize_t n) noexcept nogil:
    cdef const BankJob* job = <BankJob*>job_pointer
    cdef const BankData* bank = job.bank
    cdef real* out = job.out + job.row * job.out_stride + cell * bank.n_filters
    cdef Py_ssize_t j, first, last, half = bank.layer.n_outputs, gap = bank.layer.output_stride
    if bank.takes_root:
        for j from 0 <= j < n by LANES:
            store(means + j, square_root(load(means + j)))
    if column < half:
        memcpy(out + column, means, min(n, half - column) * sizeof(real))
    first, last = max(column, gap), min(column + n, gap + bank.n_filters - half)
    if first < last:
        memcpy(out + half + first - gap, means + first - column, (last - first) * sizeof(real))


cdef inline double sample_cost(const BankData* bank) noexcept nogil:
    return (<double>bank.starts[bank.n_segments] * (bank.layout.size + ELEMENT_COST)
            * (bank.layer.n_outputs + ELEMENT_COST))


cdef void pool_samples(const Team* team, BankJob job, Py_ssize_t first, Py_ssize_t last,
                       real* space) noexcept nogil:
    cdef const BankData* bank = job.bank
    cdef Py_ssize_t width = 2 * bank.layer.output_stride, row
    cdef Product p = new_product(0, bank.n_cells, width, FULL, finish_cell, &job)
    job.sums, job.sample = space, space + bank.n_segments * width
    p.sparse, p.sparse_right = bank.cells, by_columns(job.sums, width)
    for row in range(first, last):
        job.row = row
        if not read_sample(&bank.layout, job.rows, row, job.sample):
            job.has_bad_value[0] = True
        run_ranges(team, sum_segments, &job, 0, bank.n_segments, 1,
                   sample_cost(bank) / bank.n_segments)
        multiply(team, &p, 1)


cdef void pool_alone(void* job, Py_ssize_t row, real* scratch) noexcept nogil:
    cdef Team team = alone(scratch)
    pool_samples(&team, (<BankJob*>job)[0], row, row + 1, scratch + PRODUCT_SCRATCH
                 + GATHERED_ROWS * patch_stride(&(<BankJob*>job).bank.layout))


cdef void draw_patches(void* job_pointer, Py_ssize_t first, Py_ssize_t last,
                       real* sample) noexcept nogil:
    cdef DrawJob* job = <DrawJob*>job_pointer
    cdef real* patches = sample + padded(job.layout.sample_size + LANES)
    cdef Py_ssize_t i, r, n = 0, size = job.layout.size, stride = patch_stride(job.layout)
    for i in range(first, last):
        if ((i == first or job.samples[i] != job.samples[i - 1])
                and not read_sample(job.layout, job.rows, job.samples[i], sample)):
            job.has_bad_value = True
        copy_patch(job.layout, sample + job.corners[i], patches + n * stride)
        n += 1
        if n == LANES or i == last - 1:
            normalise_patches(job.layout, patches, n)
            for r in range(n):
                memcpy(job.out + (i + 1 - n + r) * size, patches + r * stride, size * sizeof(real))
            n = 0


cdef class Patches:
    """Where a patch's elements lie in a flat sample, and how they are scaled."""

    cdef PatchLayout layout
    cdef Py_ssize_t last_corner
    cdef object owners

    def __cinit__(self, const Py_ssize_t[::1] runs not None, Py_ssize_t run_length, scaling,
                  double contrast_floor):
        cdef Py_ssize_t sample_size = scaling.shape[1]
        self.last_corner = sample_size - run_length - np.max(runs)
        if run_length < 1 or np.min(runs) < 0 or self.last_corner < 0:
            raise ValueError("The model is damaged: its patches do not fit its samples.")
        self.owners = runs, scaling
        self.layout = PatchLayout(sample_size, runs.shape[0] * run_length, runs.shape[0],
                                  run_length, &runs[0], scaling_in(scaling, sample_size),
                                  <real>contrast_floor)

    cdef check(self, corners):
        if np.min(corners) < 0 or np.max(corners) > self.last_corner:
            raise ValueError("a patch lies outside its sample")

    def draw(self, Table table not None, const Py_ssize_t[::1] samples not None,
             const Py_ssize_t[::1] corners not None, real[:, ::1] out not None, int n_threads):
        """Write the patch at each corner of its sample. Returns whether all input was usable."""
        self.check(corners)
        if (table.rows.n_columns != self.layout.sample_size or out.shape[1] != self.layout.size
                or not samples.shape[0] == corners.shape[0] == out.shape[0]
                or np.min(samples) < 0 or np.max(samples) >= table.rows.n_rows):
            raise ValueError("the arrays do not match the patches")
        cdef DrawJob job = DrawJob(
            &self.layout, &table.rows, &samples[0], &corners[0], &out[0, 0], False)
        cdef Arena arena = Arena()
        cdef Team team = new_team(arena, n_threads, padded(self.layout.sample_size + LANES)
                                  + LANES * patch_stride(&self.layout))
        with nogil:
            run_ranges(&team, draw_patches, &job, 0, out.shape[0], 1, out.shape[1] * ELEMENT_COST)
        return not job.has_bad_value


cdef class FilterBank:
    """A layer, applied to the patches at the corners and pooled. Several threads may use it."""

    cdef BankData data
    cdef object owners

    def __cinit__(self, Patches patches not None, Layer layer not None,
                  const real[::1] negative_bias not None, Py_ssize_t n_filters,
                  const Py_ssize_t[::1] corners not None, const Py_ssize_t[::1] starts not None,
                  SparseMatrix cells not None, bint takes_root, int n_threads):
        cdef Py_ssize_t n_segments = cells.n_columns
        patches.check(corners)
        if (layer.data.n_inputs != patches.layout.size or layer.data.factors.n_modes
                or (n_filters + 1) // 2 != layer.data.n_outputs
                or negative_bias.shape[0] != layer.data.output_stride
                or starts.shape[0] != n_segments + 1 or starts[0] or np.diff(starts).min() < 1
                or starts[n_segments] != corners.shape[0]):
            raise ValueError("The model is damaged: its filters do not match its patches.")
        layer.pack(n_threads)
        self.owners = patches, layer, negative_bias, corners, starts, cells
        self.data = BankData(patches.layout, layer.data, &negative_bias[0], n_filters, n_segments,
                             cells.n_rows, &corners[0], &starts[0], cells.rows, takes_root)

    def apply(self, Table table not None, real[:, :] out not None, int n_threads):
        """Write each row's cells, filter by filter. Returns whether all input was usable."""
        cdef const BankData* bank = &self.data
        cdef Py_ssize_t n_rows = table.rows.n_rows
        if (table.rows.n_columns != bank.layout.sample_size or out.shape[0] != n_rows
                or out.shape[1] != bank.n_cells * bank.n_filters
                or (out.shape[1] > 1 and out.strides[1] != sizeof(real))):
            raise ValueError("the arrays do not match the filters")
        cdef bint has_bad_value = False, shares_rows = n_rows >= 2 * n_threads
        cdef BankJob job = BankJob(
            bank, &table.rows, &out[0, 0], out.strides[0] // <Py_ssize_t>sizeof(real),
            &has_bad_value, NULL, NULL, 0)
        cdef Py_ssize_t own = PRODUCT_SCRATCH + GATHERED_ROWS * patch_stride(&bank.layout)
        cdef Py_ssize_t of_sample = (2 * bank.n_segments * bank.layer.output_stride
                                     + padded(bank.layout.sample_size + LANES))
        cdef Arena arena = Arena()
        cdef Team team = new_team(arena, n_threads, own + shares_rows * of_sample)
        cdef real* space = arena.reals(0 if shares_rows else of_sample)
        with nogil:
            if shares_rows:
                run_tasks(&team, pool_alone, &job, n_rows, n_rows * sample_cost(bank))
            else:
                pool_samples(&team, job, 0, n_rows, space)
        return not has_bad_value
