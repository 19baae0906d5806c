# A row's loss, and its error term at the output layer (eq. 15), times the row's weight.

cdef enum Loss:
    SQUARED
    CROSS_ENTROPY
    SOFTMAX

LOSSES = {"squared": SQUARED, "cross_entropy": CROSS_ENTROPY, "softmax": SOFTMAX}


cdef double squared_loss(const MetricData* metric, real euclidean_weight, Activation f,
                         const real* y, const real* target, Py_ssize_t n, real weight, real* delta,
                         real* scratch) noexcept nogil:
    """e' (G + euclidean_weight I) e / 2 with e = y - target (eq. 11)."""
    cdef real* errors = metric_input(metric, scratch)
    cdef Py_ssize_t j
    for j from 0 <= j < n by LANES:
        store(errors + j, first_lanes(load(y + j) - load(target + j), n - j))
    cdef const real* coupled = couple_modes(metric, scratch)
    cdef vec error, pull, total = splat(0)
    cdef vec constant = splat(weight * metric.constant), identity = splat(weight * euclidean_weight)
    for j from 0 <= j < n by LANES:
        error = load(errors + j)
        pull = first_lanes(constant * load(coupled + j), n - j) + identity * error
        total += error * pull
        store(delta + j, pull * slope(f, load(y + j)))
    return lane_sum(total) / 2


cdef double cross_entropy_loss(const real* logits, const real* target, Py_ssize_t n, real weight,
                               real* delta) noexcept nogil:
    """Of sigmoid(logits), against targets held to [0, 1]."""
    cdef vec z, t, small, product, total = splat(0)
    cdef Py_ssize_t run, j
    # The terms log(1 + small) share one logarithm; 64 factors of at most 2 cannot overflow.
    for run from 0 <= run < n by 64 * LANES:
        product = splat(1)
        for j from run <= j < min(n, run + 64 * LANES) by LANES:
            z, t = load(logits + j), smaller(splat(1), larger(splat(0), load(target + j)))
            small = first_lanes(vector_exp(-absolute(z)), n - j)
            total += first_lanes(larger(splat(0), z) - t * z, n - j)
            product *= 1 + small
            z = choose(less(z, splat(0)), small, splat(1)) / (1 + small)
            store(delta + j, first_lanes((z - t) * splat(weight), n - j))
        total += vector_log(product)
    return lane_sum(total) * weight


cdef double softmax_loss(const real* logits, Py_ssize_t label, Py_ssize_t n, real smoothing,
                         real weight, real* delta) noexcept nogil:
    """Cross-entropy against the label, with a share of its mass spread over all classes."""
    cdef real highest = logits[0]
    cdef vec odds, all_odds = splat(0), all_logits = splat(0)
    cdef Py_ssize_t j
    for j in range(1, n):
        highest = max(highest, logits[j])
    for j from 0 <= j < n by LANES:
        odds = first_lanes(vector_exp(load(logits + j) - splat(highest)), n - j)
        all_odds += odds
        all_logits += first_lanes(load(logits + j), n - j)
        store(delta + j, odds)
    cdef real total = lane_sum(all_odds)
    for j from 0 <= j < n by LANES:
        store(delta + j, first_lanes(
            (load(delta + j) / splat(total) - splat(smoothing / n)) * splat(weight), n - j))
    delta[label] -= (1 - smoothing) * weight
    return weight * (log(total) + highest - (1 - smoothing) * logits[label]
                     - smoothing * lane_sum(all_logits) / n)
