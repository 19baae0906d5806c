# Random numbers without state: each is a hash of a key and a position, so any thread can draw
# any of them, and the backward pass can draw the forward pass's mask again.

cdef inline uint64_t subkey(uint64_t key, uint64_t number) noexcept nogil:
    """An independent key for each number, by the SplitMix64 mixer."""
    key += (number + 1) * 0x9E3779B97F4A7C15ULL
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9ULL
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBULL
    return key ^ (key >> 31)


cdef inline vec uniform(uint64_t key, Py_ssize_t position) noexcept nogil:
    """Draws from [0, 1) for LANES positions from this one on, by the MurmurHash3 mixer."""
    cdef hashvec h = count_from(<uint32_t>position + <uint32_t>key)
    h = (h ^ (h >> 16)) * splat_hash(0x85EBCA6BU) + splat_hash(<uint32_t>(key >> 32))
    h = (h ^ (h >> 13)) * splat_hash(0xC2B2AE35U)
    return top_24_bits(h ^ (h >> 16)) * splat(1.0 / 16777216)


cdef inline vec normal(uint64_t key, Py_ssize_t position) noexcept nogil:
    """Standard normal draws, by the Box-Muller transform; its sine is right to 4e-6."""
    cdef vec radius = square_root(absolute(2 * vector_log(1 - uniform(key, position))))
    cdef vec angle = (uniform(subkey(key, 0), position) - 0.5) * splat(3.141592653589793)
    cdef vec series = splat(1)
    cdef int k
    for k in range(9, 1, -2):
        series = 1 - series * (angle * angle) * splat(1.0 / (k * (k - 1)))
    return radius * angle * series


cdef inline vec mask(uint64_t key, Py_ssize_t position, real share) noexcept nogil:
    """0 for that share of the positions; for the rest, the factor that keeps the mean."""
    return choose(less(uniform(key, position), splat(share)), splat(0), splat(1 / (1 - share)))


def shuffled(numbers, uint64_t seed, uint64_t step, uint64_t window=0):
    """A copy in random order, by Fisher and Yates's method."""
    copy = np.array(numbers, np.intp)
    cdef Py_ssize_t[::1] items = copy
    cdef uint64_t key = subkey(subkey(~seed, step), window)
    cdef Py_ssize_t i, j
    for i in range(items.shape[0] - 1, 0, -1):
        j = subkey(key, i) % <uint64_t>(i + 1)
        items[i], items[j] = items[j], items[i]
    return copy
