# Copies a block of a matrix into the words and the order that the tile reads.
#
# A product is sums[i, j] = sum over k of left(i, k) * right(j, k): each operand is a set of lines
# (i or j) that run along the depth (k). In the 16-bit formats a word holds depths k and k + LANES,
# so that two vectors pair up lane by lane. A shorter rest pairs its first half with its second.
#
# INT16 is fixed point. Each line of a block is scaled to Euclidean length 32767, so by the
# Cauchy-Schwarz inequality no 32-bit sum can overflow. At a full block's depth the rounding is
# 1.4e-4 of a line's root mean square, a tenth of bfloat16's.

cdef struct Operand:
    const real* data  # rows are padded; the padding may hold anything
    Py_ssize_t stride
    bint across       # element (line, k) is data[k * stride + line], else data[line * stride + k]
    bint holds_bytes  # whole numbers from -255 to 255: INT16 takes them as they are, and is exact

cdef struct Block:
    Operand source       # its data points at the block's first element
    Py_ssize_t n_lines, depth


cdef inline Operand by_rows(const real* data, Py_ssize_t stride) noexcept nogil:
    """The operand whose lines are a matrix's rows."""
    return Operand(data, stride, False, False)


cdef inline Operand by_columns(const real* data, Py_ssize_t stride) noexcept nogil:
    return Operand(data, stride, True, False)


cdef inline Block block_of(const Operand* operand, Py_ssize_t line, Py_ssize_t n_lines,
                           Py_ssize_t k, Py_ssize_t depth) noexcept nogil:
    cdef Block block = Block(operand[0], n_lines, depth)
    block.source.data += k * operand.stride + line if operand.across else line * operand.stride + k
    return block


cdef inline Py_ssize_t count_words(Format format, Py_ssize_t depth) noexcept nogil:
    return depth if format == FULL else (depth + 1) // 2


cdef inline vec squared_lengths(const Block* block, Py_ssize_t line) noexcept nogil:
    """Of LANES lines from this one on."""
    cdef const real* data = block.source.data
    cdef Py_ssize_t stride = block.source.stride, k, r, whole = block.depth // LANES * LANES
    cdef vec sums[LANES]
    cdef const real* lines[LANES]
    cdef vec x
    for r in range(LANES):
        sums[r] = splat(0)
    if block.source.across:
        for k from 0 <= k < whole by LANES:
            for r in range(LANES):
                x = load(data + (k + r) * stride + line)
                sums[r] += x * x
        for k in range(whole, block.depth):
            x = load(data + k * stride + line)
            sums[0] += x * x
    else:
        for r in range(LANES):
            lines[r] = data + min(line + r, block.n_lines - 1) * stride
        for k from 0 <= k < whole by LANES:
            for r in range(LANES):
                x = load(lines[r] + k)
                sums[r] += x * x
        if whole < block.depth:
            for r in range(LANES):
                x = first_lanes(load(lines[r] + whole), block.depth - whole)
                sums[r] += x * x
    return sum_of(sums) if block.source.across else lane_sums(sums)


cdef inline vec read_vector(const Block* block, bint across, bint inside, Py_ssize_t line,
                            Py_ssize_t k, Py_ssize_t end, Py_ssize_t r,
                            bint may_pass_padding) noexcept nogil:
    """Row r, as it lies in memory, of the LANES x LANES square at (line, k); 0 from depth end.

    Lines past the last may hold anything.
    """
    cdef const real* data = block.source.data
    cdef Py_ssize_t stride = block.source.stride
    cdef real last[2 * LANES]
    if across:
        if inside or k + r < end:
            return load(data + (k + r) * stride + line)
    elif inside:
        return load(data + (line + r) * stride + k)
    else:
        data += min(line + r, block.n_lines - 1) * stride + k
        if may_pass_padding:
            store(last, load(data - k % LANES))
            store(last + LANES, splat(0))
            data = last + k % LANES
        return keep(less_int(lane_numbers(), splat_int(end - k)), load(data))
    return splat(0)


cdef inline void pack_square(const Block* block, Format format, bint across, bint inside,
                             Py_ssize_t line, Py_ssize_t k, const real* factors, bint as_panel,
                             real* words, Py_ssize_t stride) noexcept nogil:
    """Write LANES words for each of LANES lines."""
    cdef vec square[LANES]
    cdef vec low, high, factor
    cdef Py_ssize_t r, middle = k + LANES
    cdef bint is_tight = False  # the second half ends too near the end of the row to load it as is
    if not inside:
        middle = min(middle, k + count_words(format, block.depth - k))
        is_tight = middle + LANES > round_up(
            block.depth, LANES if block.source.stride % PADDING else PADDING)
    for r in range(LANES):
        low = read_vector(block, across, inside, line, k, middle, r, False)
        if format == FULL:
            square[r] = low
            continue
        high = read_vector(block, across, inside, line, middle, block.depth, r, is_tight)
        if format == INT16:
            factor = load(factors) if across else splat(factors[r])
            square[r] = pair_int16(low * factor, high * factor)
        else:
            square[r] = pair_bfloat16(low, high)
    if across != as_panel:
        transpose(square)
    for r in range(LANES):
        store(words + r * stride, square[r])


cdef inline void pack_as(Block block, Format format, bint across, bint as_panels, real* words,
                         Py_ssize_t stride, real* units) noexcept nogil:
    cdef Py_ssize_t reach = LANES if format == FULL else 2 * LANES
    cdef Py_ssize_t line, k, step = TILE_COLUMNS if as_panels else stride
    cdef real factors[LANES]
    cdef real* place
    cdef vec unit
    block.source.across = across
    for line from 0 <= line < block.n_lines by LANES:
        if format == INT16:
            # The small addend covers squares that underflow. NaN and overflow spread to the sums.
            if block.source.holds_bytes:
                unit = splat(1)
            else:
                unit = square_root(squared_lengths(&block, line) + splat(1e-34)) / 32766
            store(units + line, unit)
            store(factors, 1 / unit)
        if as_panels:
            place = words + line // TILE_COLUMNS * stride + line % TILE_COLUMNS
        else:
            place = words + line * stride
        k = 0
        while k < block.depth:
            if k + reach <= block.depth and (across or line + LANES <= block.n_lines):
                pack_square(&block, format, across, True, line, k, factors, as_panels, place, step)
            else:
                pack_square(&block, format, across, False, line, k, factors, as_panels, place, step)
            place += LANES * TILE_COLUMNS if as_panels else LANES
            k += reach


cdef inline void pack_format(const Block* block, Format format, bint as_panels, real* words,
                             Py_ssize_t stride, real* units) noexcept nogil:
    if block.source.across:
        pack_as(block[0], format, True, as_panels, words, stride, units)
    else:
        pack_as(block[0], format, False, as_panels, words, stride, units)


cdef inline void pack(const Block* block, Format format, bint as_panels, real* words,
                      Py_ssize_t stride, real* units) noexcept nogil:
    if IS_FLOAT32 and format == INT16:
        pack_format(block, INT16, as_panels, words, stride, units)
    elif IS_FLOAT32 and format == BFLOAT16:
        pack_format(block, BFLOAT16, as_panels, words, stride, units)
    else:
        pack_format(block, FULL, as_panels, words, stride, units)


cdef void pack_left(const Block* block, Format format, real* words, Py_ssize_t stride,
                    real* units) noexcept nogil:
    """words[line * stride + word]"""
    pack(block, format, False, words, stride, units)


cdef inline Py_ssize_t panel_size(Format format, Py_ssize_t depth) noexcept nogil:
    return round_up(count_words(format, depth), LANES) * TILE_COLUMNS


cdef void pack_right(const Block* block, Format format, real* words, real* units) noexcept nogil:
    """One panel after another, each words[word * TILE_COLUMNS + line]."""
    pack(block, format, True, words, panel_size(format, block.depth), units)


# ---- A right operand packed whole, for many products ----

cdef struct Packed:
    real* words  # block after block of BLOCK_DEPTH, each with all its panels; NULL if not packed
    real* units
    Py_ssize_t n_panels

cdef struct PackingJob:
    Packed packed
    Operand operand
    Format format
    Py_ssize_t depth


cdef inline real* packed_words(const Packed* packed, Format format, Py_ssize_t line, Py_ssize_t k,
                               Py_ssize_t depth) noexcept nogil:
    """The panels, from this line on, of the block that starts at k and has this depth."""
    return (packed.words + k // BLOCK_DEPTH * packed.n_panels * panel_size(format, BLOCK_DEPTH)
            + line // TILE_COLUMNS * panel_size(format, depth))


cdef inline real* packed_units(const Packed* packed, Py_ssize_t line, Py_ssize_t k) noexcept nogil:
    return packed.units + k // BLOCK_DEPTH * packed.n_panels * TILE_COLUMNS + line


cdef Packed new_packed(Arena arena, Py_ssize_t n_lines, Py_ssize_t depth, Format format) except *:
    cdef Py_ssize_t n_panels = ceil_div(n_lines, TILE_COLUMNS)
    return Packed(arena.reals(n_panels * panel_size(format, depth)),
                  arena.reals(n_panels * TILE_COLUMNS * ceil_div(depth, BLOCK_DEPTH)), n_panels)


cdef void pack_into(const Packed* packed, Py_ssize_t first, Operand lines, Py_ssize_t n_lines,
                    Py_ssize_t depth, Format format) noexcept nogil:
    """They become its lines from `first` on, which is the start of a panel."""
    cdef Block block
    cdef Py_ssize_t k
    for k from 0 <= k < depth by BLOCK_DEPTH:
        block = block_of(&lines, 0, n_lines, k, min(<Py_ssize_t>BLOCK_DEPTH, depth - k))
        pack_right(&block, format, packed_words(packed, format, first, k, block.depth),
                   packed_units(packed, first, k))


cdef void pack_lines(void* job, Py_ssize_t first, Py_ssize_t last, real* _scratch) noexcept nogil:
    cdef PackingJob* p = <PackingJob*>job
    pack_into(&p.packed, first, block_of(&p.operand, first, 0, 0, 0).source, last - first, p.depth,
              p.format)


cdef Packed pack_whole(Arena arena, Operand operand, Py_ssize_t n_lines, Py_ssize_t depth,
                       Format format, int n_threads) except *:
    cdef PackingJob job = PackingJob(
        new_packed(arena, n_lines, depth, format), operand, format, depth)
    cdef Team team = new_team(arena, n_threads, 0)
    with nogil:
        run_ranges(&team, pack_lines, &job, 0, n_lines, TILE_COLUMNS, depth * ELEMENT_COST)
    return job.packed
