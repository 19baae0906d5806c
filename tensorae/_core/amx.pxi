# MKL's bfloat16 product, which runs on AMX, in place of the tile. It gets one task's block at a
# time, on that task's thread, so that everything around the tile stays as it is.

ctypedef void (*Bfloat16Gemm)(int layout, int turns_left, int turns_right, int m, int n, int k,
                              float alpha, const void* left, int left_stride, const void* right,
                              int right_stride, float beta, void* sums,
                              int sums_stride) noexcept nogil

cdef enum:
    ROW_MAJOR = 101
    AS_IT_LIES = 111
    TRANSPOSED = 112
    WORDS_STRIDE = BLOCK_DEPTH // 2 + PADDING

cdef Bfloat16Gemm library_gemm = NULL


def use_bfloat16_gemm(uintptr_t address):
    """That of a one-thread cblas_gemm_bf16bf16f32, or 0 for the tile."""
    global library_gemm
    library_gemm = <Bfloat16Gemm>address


cdef void multiply_by_library(const Product* p, const Term* term, Py_ssize_t k, bint is_first,
                              bint is_last, Py_ssize_t first_row, Py_ssize_t n_rows,
                              Py_ssize_t column, Py_ssize_t n_columns,
                              real* scratch) noexcept nogil:
    """As multiply_depth_block. Both operands are packed as left ones, so their depths pair up."""
    cdef Py_ssize_t depth = min(<Py_ssize_t>BLOCK_DEPTH, term.depth - k), i, r, n
    cdef real* left = scratch + BLOCK_COLUMNS * WORDS_STRIDE
    cdef real* sums = scratch + RIGHT_SIZE + LEFT_SIZE
    cdef Block block = block_of(&term.right, column, n_columns, k, depth)
    pack_left(&block, BFLOAT16, scratch, WORDS_STRIDE, NULL)
    for i from 0 <= i < n_rows by CARRIED_ROWS:  # only once, if sums are carried
        n = min(<Py_ssize_t>CARRIED_ROWS, n_rows - i)
        block = block_of(&term.left, first_row + i, n, k, depth)
        pack_left(&block, BFLOAT16, left, WORDS_STRIDE, NULL)
        library_gemm(ROW_MAJOR, AS_IT_LIES, TRANSPOSED, n, n_columns,
                     2 * count_words(BFLOAT16, depth), 1, left, 2 * WORDS_STRIDE, scratch,
                     2 * WORDS_STRIDE, 0 if is_first else 1, sums, SUMS_STRIDE)
        for r from 0 <= r < n * is_last by TILE_ROWS:
            finish_rows(p, sums + r * SUMS_STRIDE, first_row + i + r,
                        min(<Py_ssize_t>TILE_ROWS, n - r), column, n_columns)
