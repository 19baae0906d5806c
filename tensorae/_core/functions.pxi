# Element-wise functions on vectors. exp and log are right to a few units in the last place.

cdef enum Activation:
    LINEAR
    RELU
    SIGMOID
    TANH

ACTIVATIONS = {"linear": LINEAR, "relu": RELU, "sigmoid": SIGMOID, "tanh": TANH}


cdef inline vec vector_exp(vec x) noexcept nogil:
    """exp(x), with x held to the range where the result is a normal number."""
    cdef real limit = 87 if IS_FLOAT32 else 708
    x = smaller(splat(limit), larger(splat(-limit), x))
    # exp(x) = 2^n exp(r), |r| <= ln(2) / 2. The first part of ln 2 times n is exact.
    cdef vec n = round_to_whole(x * splat(1.4426950408889634))
    cdef vec r = (x - n * splat(0.693359375)) + n * splat(2.1219444005469058e-4)
    cdef vec series = splat(1.0 / 5040)
    cdef int k
    if not IS_FLOAT32:
        series = splat(1)
        for k in range(13, 7, -1):
            series = 1 + series * r * splat(1.0 / k)
        series = series * splat(1.0 / 5040)
    series = (series * r + splat(1.0 / 720)) * r + splat(1.0 / 120)
    series = (series * r + splat(1.0 / 24)) * r + splat(1.0 / 6)
    return (((series * r + 0.5) * r + 1) * r + 1) * power_of_two(n)


cdef inline vec log_one_plus(vec x) noexcept nogil:
    """log(1 + x) for x in [-0.3, 1], as 2 atanh(x / (2 + x))."""
    cdef vec s = x / (2 + x), series = splat(0)
    cdef int k, last_term = 13 if IS_FLOAT32 else 33
    for k in range(last_term, 0, -2):
        series = series * (s * s) + splat(2.0 / k)
    return series * s


cdef inline vec vector_log(vec x) noexcept nogil:
    """log(x) of a positive normal number."""
    cdef vec n = binary_exponent(x * splat(1.4142135623730951))
    return n * splat(0.6931471805599453) + log_one_plus(x * power_of_two(-n) - 1)


cdef inline vec vector_log1p(vec x) noexcept nogil:
    """log(1 + x) for any x >= 0."""
    cdef vec n = binary_exponent((1 + x) * splat(1.4142135623730951))
    x = choose(less(n, splat(0.5)), x, (1 + x) * power_of_two(-n) - 1)
    return n * splat(0.6931471805599453) + log_one_plus(x)


cdef inline vec log_of_sum(vec a, vec b) noexcept nogil:
    """log(exp(a) + exp(b))"""
    return larger(a, b) + log_one_plus(vector_exp(-absolute(a - b)))


cdef inline vec activate(Activation f, vec z) noexcept nogil:
    if f == RELU:
        return larger(splat(0), z)
    if f == SIGMOID:
        return 1 / (1 + vector_exp(-z))
    if f == TANH:
        return 2 / (1 + vector_exp(-(z + z))) - 1
    return z


cdef inline vec slope(Activation f, vec a) noexcept nogil:
    """f'(z), from a = f(z)."""
    if f == RELU:
        return keep(less(splat(0), a), splat(1))
    if f == SIGMOID:
        return a * (1 - a)
    if f == TANH:
        return 1 - a * a
    return splat(1)


cdef inline vec slope_change(Activation f, vec a) noexcept nogil:
    """f''(z) / f'(z), from a = f(z)."""
    if f == SIGMOID:
        return 1 - 2 * a
    if f == TANH:
        return -(a + a)
    return splat(0)
