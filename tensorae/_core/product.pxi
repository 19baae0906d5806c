# The one matrix product. Its sums are never stored as a matrix: each finished run of a row goes,
# while it is in the first-level cache, to a function that does the job's own work on it.
#
# A task owns one block of the result and packs what it needs itself, so tasks never wait for each
# other. An element's sum does not depend on the block it falls in.

ctypedef void (*Finish)(void* job, real* sums, Py_ssize_t row, Py_ssize_t column,
                        Py_ssize_t n_columns) noexcept nogil
# The same for up to TILE_ROWS rows, SUMS_STRIDE apart, where that saves work.
ctypedef void (*FinishStrip)(void* job, real* sums, Py_ssize_t row, Py_ssize_t n_rows,
                             Py_ssize_t column, Py_ssize_t n_columns) noexcept nogil

cdef enum:
    GROUP_ROWS = 48       # rows of the left operand packed at a time: whole tiles and whole vectors
    CARRIED_ROWS = 192    # most rows in a block whose sums are carried from one depth to the next
    BLOCK_COLUMNS = 512
    SPARSE_VECTORS = 10   # sums that a sparse row keeps in registers
    SPARSE_AHEAD = 40     # entries; their rows of the right operand lie anywhere in memory
    COMPACT = 20000       # reals in an operand that stays in cache as it lies
    SUMS_STRIDE = BLOCK_COLUMNS + PADDING
    # A task's scratch holds, in this order:
    RIGHT_SIZE = (BLOCK_DEPTH + 1) * BLOCK_COLUMNS
    LEFT_SIZE = GROUP_ROWS * (LEFT_STRIDE + 1)
    SUMS_SIZE = CARRIED_ROWS * SUMS_STRIDE
    PRODUCT_SCRATCH = RIGHT_SIZE + LEFT_SIZE + SUMS_SIZE

cdef struct Term:
    Operand left, right
    Py_ssize_t depth
    Packed packed  # the right operand, where it was packed beforehand

cdef struct SparseRows:
    Py_ssize_t* starts  # NULL if there are none
    int32_t* indices
    real* values

cdef struct Rectangle:
    # Memory to prefetch, in runs of TILE_COLUMNS reals.
    const real* data
    Py_ssize_t stride, n_rows, n_columns

cdef struct Product:
    # The sum of up to two dense terms and one term whose left operand is sparse.
    Py_ssize_t first_row, last_row, n_columns
    Format format
    int n_terms
    Term terms[2]
    SparseRows sparse
    Operand sparse_right  # lies across
    const real* start     # a padded row that every row of sums starts from; or NULL
    bint lower_only       # sums right of the diagonal's tile are not wanted
    Finish finish
    FinishStrip finish_strip  # where finish is NULL
    void* job
    Rectangle touched     # what finish changes for row 0, if it is too large to stay in cache
    Py_ssize_t n_row_blocks, n_column_blocks

cdef struct Prefetcher:
    # Deals a rectangle out to a series of tiles, band of rows by band of rows.
    Rectangle area
    Py_ssize_t band, row, column


cdef SparseRows new_sparse_rows(Arena arena, Py_ssize_t n_rows, Py_ssize_t n_entries) except *:
    return SparseRows(<Py_ssize_t*>arena.take(n_rows + 2, sizeof(Py_ssize_t)),
                      <int32_t*>arena.take(n_entries, sizeof(int32_t)),
                      arena.reals(n_entries))


cdef inline Product new_product(Py_ssize_t first_row, Py_ssize_t last_row, Py_ssize_t n_columns,
                                Format format, Finish finish, void* job) noexcept nogil:
    cdef Product p
    p.n_terms, p.lower_only, p.start, p.sparse.starts, p.touched.data = 0, False, NULL, NULL, NULL
    p.first_row, p.last_row, p.n_columns = first_row, last_row, n_columns
    p.format, p.finish, p.job = format, finish, job
    return p


cdef inline void add_term(Product* p, Operand left, Operand right, Py_ssize_t depth) noexcept nogil:
    p.terms[p.n_terms] = Term(left, right, depth, Packed(NULL, NULL, 0))
    p.n_terms += 1


cdef inline Prefetcher prefetcher(Rectangle area, Py_ssize_t n_tiles) noexcept nogil:
    cdef Py_ssize_t n_bands = max(1, n_tiles // max(1, ceil_div(area.n_columns, TILE_COLUMNS)))
    return Prefetcher(area, ceil_div(area.n_rows, n_bands), 0, 0)


cdef inline void deal(Prefetcher* p, Tile* tile) noexcept nogil:
    tile.n_ahead = min(p.band, p.area.n_rows - p.row)
    if tile.n_ahead <= 0:
        return
    tile.ahead = p.area.data + p.row * p.area.stride + p.column
    tile.ahead_stride = p.area.stride
    p.column += TILE_COLUMNS
    if p.column >= p.area.n_columns:
        p.row, p.column = p.row + p.band, 0


cdef inline Rectangle next_right_block(const Term* term, Format format, Py_ssize_t column,
                                       Py_ssize_t n_columns, Py_ssize_t k) noexcept nogil:
    cdef Py_ssize_t depth = min(<Py_ssize_t>BLOCK_DEPTH, term.depth - k)
    if depth <= 0:
        return Rectangle(NULL, 0, 0, 0)
    if term.packed.words:
        return Rectangle(
            packed_words(&term.packed, format, column, k, depth), TILE_COLUMNS,
            ceil_div(n_columns, TILE_COLUMNS) * panel_size(format, depth) // TILE_COLUMNS, 1)
    cdef Operand source = block_of(&term.right, column, n_columns, k, depth).source
    if source.across:
        return Rectangle(source.data, source.stride, depth, n_columns)
    return Rectangle(source.data, source.stride, n_columns, depth)


cdef inline int add_sparse_vectors(const Product* p, real* sums, Py_ssize_t row, Py_ssize_t column,
                                   Py_ssize_t* done, int n_vectors) noexcept nogil:
    """Add the sparse term to the next n_vectors of a run, of which `done` columns have it."""
    sums, column = sums + done[0], column + done[0]
    cdef vec total[SPARSE_VECTORS]
    cdef const real* right
    cdef Py_ssize_t entry, last_entry = p.sparse.starts[p.last_row] - 1
    cdef int v
    for v in range(n_vectors):
        if p.n_terms:
            total[v] = load(sums + v * LANES)
        else:
            total[v] = load(p.start + column + v * LANES) if p.start else splat(0)
    for entry in range(p.sparse.starts[row], p.sparse.starts[row + 1]):
        right = (p.sparse_right.data + column
                 + p.sparse.indices[min(entry + SPARSE_AHEAD, last_entry)] * p.sparse_right.stride)
        for v from 0 <= v < n_vectors * LANES by 64 // sizeof(real):
            prefetch(right + v)
        right = p.sparse_right.data + p.sparse.indices[entry] * p.sparse_right.stride + column
        for v in range(n_vectors):
            total[v] += splat(p.sparse.values[entry]) * load(right + v * LANES)
    for v in range(n_vectors):
        store(sums + v * LANES, total[v])
    done[0] += n_vectors * LANES
    return n_vectors


cdef void add_sparse_term(const Product* p, real* sums, Py_ssize_t row, Py_ssize_t column,
                          Py_ssize_t n_columns) noexcept nogil:
    cdef Py_ssize_t j = 0, left = ceil_div(n_columns, LANES)
    while left:  # each pass over the row's entries serves as many vectors as it can
        if left >= SPARSE_VECTORS:
            left -= add_sparse_vectors(p, sums, row, column, &j, SPARSE_VECTORS)
        elif left >= 8:
            left -= add_sparse_vectors(p, sums, row, column, &j, 8)
        elif left >= 6:
            left -= add_sparse_vectors(p, sums, row, column, &j, 6)
        elif left >= 4:
            left -= add_sparse_vectors(p, sums, row, column, &j, 4)
        elif left == 3:
            left -= add_sparse_vectors(p, sums, row, column, &j, 3)
        elif left == 2:
            left -= add_sparse_vectors(p, sums, row, column, &j, 2)
        else:
            left -= add_sparse_vectors(p, sums, row, column, &j, 1)


cdef inline void finish_rows(const Product* p, real* sums, Py_ssize_t row, Py_ssize_t n_rows,
                             Py_ssize_t column, Py_ssize_t n_columns) noexcept nogil:
    cdef Py_ssize_t r
    for r in range(n_rows if p.sparse.starts else 0):
        add_sparse_term(p, sums + r * SUMS_STRIDE, row + r, column, n_columns)
    if not p.finish:
        p.finish_strip(p.job, sums, row, n_rows, column, n_columns)
        return
    for r in range(n_rows):
        p.finish(p.job, sums + r * SUMS_STRIDE, row + r, column, n_columns)


cdef void multiply_depth_block(const Product* p, const Term* term, Py_ssize_t k, bint is_first,
                               bint is_last, Py_ssize_t first_row, Py_ssize_t n_rows,
                               Py_ssize_t column, Py_ssize_t n_columns,
                               real* scratch) noexcept nogil:
    """Add depths k..k + BLOCK_DEPTH of one term to a block's sums, and finish them if last."""
    if p.format == BFLOAT16 and library_gemm and not (p.lower_only or p.start):
        multiply_by_library(p, term, k, is_first, is_last, first_row, n_rows, column, n_columns,
                            scratch)
        return
    cdef Py_ssize_t depth = min(<Py_ssize_t>BLOCK_DEPTH, term.depth - k)
    cdef Py_ssize_t n_panels = ceil_div(n_columns, TILE_COLUMNS), width = n_columns
    cdef Py_ssize_t i, j, strip_rows, planes
    cdef real* left_words = scratch + RIGHT_SIZE
    cdef real* left_units = left_words + GROUP_ROWS * LEFT_STRIDE
    cdef real* sums = left_words + LEFT_SIZE
    cdef const real* right_words = scratch
    cdef const real* right_units = scratch + BLOCK_DEPTH * BLOCK_COLUMNS
    cdef Block block = block_of(&term.right, column, n_columns, k, depth)
    cdef Tile tile
    tile.n_words, tile.panel_stride = count_words(p.format, depth), panel_size(p.format, depth)
    tile.start, tile.start_stride = NULL, 0 if is_first else SUMS_STRIDE
    tile.right_stride, tile.sums_stride, tile.ahead, tile.ahead_stride = (
        TILE_COLUMNS, SUMS_STRIDE, NULL, 0)
    tile.writes_ahead = is_last and p.touched.data != NULL

    if term.packed.words:
        right_words = packed_words(&term.packed, p.format, column, k, depth)
        right_units = packed_units(&term.packed, column, k)
    elif p.format == FULL and term.right.across and (
            n_rows <= 2 * TILE_ROWS or depth * term.right.stride <= COMPACT):
        # Packing would not repay its cost.
        right_words, tile.right_stride = block.source.data, block.source.stride
        tile.panel_stride = TILE_COLUMNS
    else:
        pack_right(&block, p.format, scratch, scratch + BLOCK_DEPTH * BLOCK_COLUMNS)

    cdef bint reads_left_in_place = p.format == FULL and (
        not term.left.across or depth * term.left.stride <= COMPACT)
    tile.left_stride, tile.left_step = term.left.stride if reads_left_in_place else LEFT_STRIDE, 1
    if reads_left_in_place and term.left.across:
        tile.left_stride, tile.left_step = 1, term.left.stride

    cdef Prefetcher ahead = prefetcher(
        next_right_block(term, p.format, column, n_columns, k + BLOCK_DEPTH),
        ceil_div(n_rows, TILE_ROWS) * n_panels)
    if n_rows <= TILE_ROWS:
        ahead.band = 0  # bound by memory already
    for i from 0 <= i < n_rows by TILE_ROWS:
        strip_rows = min(<Py_ssize_t>TILE_ROWS, n_rows - i)
        if reads_left_in_place:
            tile.left = block_of(&term.left, first_row + i, strip_rows, k, depth).source.data
        else:
            if i % GROUP_ROWS == 0:
                block = block_of(&term.left, first_row + i,
                                 min(<Py_ssize_t>GROUP_ROWS, n_rows - i), k, depth)
                pack_left(&block, p.format, left_words, LEFT_STRIDE, left_units)
            tile.left = left_words + i % GROUP_ROWS * LEFT_STRIDE
        tile.left_units = left_units + i % GROUP_ROWS
        if is_last and p.touched.data:
            planes = p.touched.n_rows
            ahead.area = Rectangle(
                p.touched.data + (first_row + i + strip_rows) * planes * p.touched.stride + column,
                p.touched.stride, min(strip_rows, n_rows - i - strip_rows) * planes, n_columns)
            ahead.band, ahead.row, ahead.column = ahead.area.n_rows, 0, 0

        if p.lower_only:
            width = max(0, min(n_columns, first_row + i + strip_rows - column))
        j = 0
        while j < width:
            tile.right = right_words + j // TILE_COLUMNS * tile.panel_stride
            tile.right_units, tile.sums = right_units + j, sums + j
            if not is_first:
                tile.start = tile.sums
            elif p.start:
                tile.start = p.start + column + j
            deal(&ahead, &tile)
            tile.n_panels = 1 if tile.n_ahead > 0 else max(1, (width - j) // TILE_COLUMNS)
            multiply_tile(p.format, strip_rows,
                          min(<Py_ssize_t>TILE_VECTORS, ceil_div(width - j, LANES)), &tile)
            j += tile.n_panels * TILE_COLUMNS

        if is_last:
            finish_rows(p, sums, first_row + i, strip_rows, column, width)
        if not (is_first and is_last):
            sums += TILE_ROWS * SUMS_STRIDE


cdef void multiply_block(void* job, Py_ssize_t index, real* scratch) noexcept nogil:
    cdef const Product* p = <Product*>job
    cdef Py_ssize_t i = index // p.n_column_blocks, j = index % p.n_column_blocks, k
    cdef Py_ssize_t n_rows = p.last_row - p.first_row, unit = row_unit(p)
    cdef Py_ssize_t first = p.first_row + part_start(n_rows, unit, p.n_row_blocks, i)
    cdef Py_ssize_t last = p.first_row + part_start(n_rows, unit, p.n_row_blocks, i + 1)
    cdef Py_ssize_t column = part_start(p.n_columns, TILE_COLUMNS, p.n_column_blocks, j)
    cdef Py_ssize_t n_columns = (
        part_start(p.n_columns, TILE_COLUMNS, p.n_column_blocks, j + 1) - column)
    cdef int t
    if p.lower_only:
        first = max(first, column // PADDING * PADDING)
        if first >= last:
            return
    if p.n_terms == 0:
        for i from first <= i < last by TILE_ROWS:
            finish_rows(p, scratch, i, min(<Py_ssize_t>TILE_ROWS, last - i), column, n_columns)
    for t in range(p.n_terms):
        for k from 0 <= k < p.terms[t].depth by BLOCK_DEPTH:
            multiply_depth_block(p, &p.terms[t], k, t == 0 and k == 0,
                                 t == p.n_terms - 1 and k + BLOCK_DEPTH >= p.terms[t].depth,
                                 first, last - first, column, n_columns, scratch)


cdef inline Py_ssize_t row_unit(const Product* p) noexcept nogil:
    # A left operand that lies across is packed by vectors, which must stay within its padded rows.
    return PADDING if p.n_terms and p.terms[0].left.across else 2


cdef double product_cost(const Product* p) noexcept nogil:
    # With few rows, the time goes into reading the right operand.
    cdef double n_rows = p.last_row - p.first_row, per_column = n_rows * ELEMENT_COST
    cdef int t
    for t in range(p.n_terms):
        per_column += max(n_rows, 4.0) * p.terms[t].depth
    if p.sparse.starts:
        per_column += 4.0 * (p.sparse.starts[p.last_row] - p.sparse.starts[p.first_row])
    return per_column * p.n_columns


cdef Py_ssize_t plan_blocks(Product* p, int n_threads) noexcept nogil:
    """Cut the result into blocks that fit the scratch and share out evenly; give their number."""
    cdef Py_ssize_t n_rows = p.last_row - p.first_row, n_down = 1
    cdef Py_ssize_t n_across = ceil_div(p.n_columns, BLOCK_COLUMNS)
    cdef bint can_cut_rows, can_cut_columns
    if p.n_terms == 2 or (p.n_terms == 1 and p.terms[0].depth > BLOCK_DEPTH):
        n_down = ceil_div(n_rows, CARRIED_ROWS)
    elif p.n_terms:  # a sparse product has one block a thread, which finds its rows in its cache
        n_down = ceil_div(n_rows, 8 * CARRIED_ROWS)
    while n_down * n_across % n_threads and n_down * n_across < 8 * n_threads:
        can_cut_rows = n_rows >= (n_down + 1) * PADDING
        can_cut_columns = n_across < ceil_div(p.n_columns, TILE_COLUMNS)
        if can_cut_rows and (n_rows * n_across >= p.n_columns * n_down or not can_cut_columns):
            n_down += 1
        elif can_cut_columns:
            n_across += 1
        else:
            break
    p.n_row_blocks, p.n_column_blocks = n_down, n_across
    return n_down * n_across


cdef void multiply_listed_block(void* job, Py_ssize_t index, real* scratch) noexcept nogil:
    cdef Product* p = <Product*>job
    while index >= p.n_row_blocks * p.n_column_blocks:
        index -= p.n_row_blocks * p.n_column_blocks
        p += 1
    multiply_block(p, index, scratch)


cdef void multiply(const Team* team, Product* products, Py_ssize_t n_products) noexcept nogil:
    """Run independent products side by side."""
    cdef double cost = 0
    cdef Py_ssize_t i, n_blocks = 0
    for i in range(n_products):
        cost += product_cost(products + i)
    for i in range(n_products):
        n_blocks += plan_blocks(products + i, threads_for(team, cost))
    run_tasks(team, multiply_listed_block, products, n_blocks, cost)
