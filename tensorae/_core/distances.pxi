# Squared distances in double precision, from the differences.

cdef enum:
    EXACT_LANES = 8  # rows of doubles are padded with zeros to a multiple of this


cdef inline double squared_distance(const double* x, const double* y, Py_ssize_t n,
                                    bint skips_nan) noexcept nogil:
    cdef doubles totals[EXACT_LANES]
    cdef doubles gap
    cdef Py_ssize_t j, v
    for v in range(EXACT_LANES // DOUBLE_LANES):
        totals[v] = splat_double(0)
    for j from 0 <= j < n by EXACT_LANES:
        for v in range(EXACT_LANES // DOUBLE_LANES):
            gap = load_doubles(x + j + v * DOUBLE_LANES) - load_doubles(y + j + v * DOUBLE_LANES)
            if skips_nan:
                gap = zero_for_nan(gap)
            totals[v] += gap * gap
    for v in range(1, EXACT_LANES // DOUBLE_LANES):
        totals[0] += totals[v]
    return sum_of_doubles(totals[0])


cdef double distance_to_sparse(const double* x, double squared_norm, const RowData* rows,
                               Py_ssize_t row, double factor, const RowData* source=NULL,
                               Py_ssize_t source_row=0) noexcept nogil:
    """Between a dense x and factor times a CSR row whose indices are sorted.

    x may come from a CSR row of the source, and then costs no more than its entries.
    """
    cdef Py_ssize_t entry, i, j, first = first_entry(rows, row), last = first_entry(rows, row + 1)
    cdef double shared = 0, rest = squared_norm, gap
    for entry in range(first, last):
        j = column_at(rows, entry)
        gap = x[j] - factor * value_at(rows, entry)
        shared += gap * gap
        rest -= x[j] * x[j]
    if shared + rest >= 1e-4 * squared_norm:
        return shared + max(rest, 0.0)
    # The subtraction lost too many digits: add up the other elements instead.
    cdef Py_ssize_t start = first_entry(source, source_row) if source else 0
    entry = first
    for i in range(start, first_entry(source, source_row + 1) if source else rows.n_columns):
        j = column_at(source, i) if source else i
        while entry < last and column_at(rows, entry) < j:
            entry += 1
        if entry == last or column_at(rows, entry) != j:
            shared += x[j] * x[j]
    return shared
