# Every kernel, in order of dependence. setup.py builds this file once per variant and precision.
#
# Strided loops are written `for j from 0 <= j < n by LANES`: Cython turns `range` into a C loop
# only when the step is a literal. setup.py makes `inline` binding.

cimport cython
from cpython.buffer cimport (
    PyBUF_SIMPLE, PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer)
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pyport cimport PY_SSIZE_T_MAX
from cython.parallel cimport prange, threadid
from libc.math cimport INFINITY, NAN, copysign, exp, fabs, frexp, ldexp, log, pow, sqrt
from libc.stdint cimport (
    int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t)
from libc.string cimport memcpy, memmove, memset
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

import math

import numpy as np

include "primitives.pxi"
include "threads.pxi"
include "parts.pxi"
include "functions.pxi"
include "random.pxi"

include "packing.pxi"
include "product.pxi"
include "amx.pxi"

include "table.pxi"
include "reading.pxi"
include "copying.pxi"
include "statistics.pxi"
include "metric.pxi"
include "embedding.pxi"
include "groups.pxi"

include "matrices.pxi"
include "gram.pxi"
include "operator.pxi"
include "basis.pxi"

include "distances.pxi"
include "pairs.pxi"
include "gaussians.pxi"
include "screening.pxi"
include "cells.pxi"
include "winners.pxi"
include "search.pxi"
include "sparse_search.pxi"
include "ranking.pxi"
include "weighting.pxi"
include "walk.pxi"

include "lattice.pxi"
include "linkage.pxi"
include "validity.pxi"

include "layer.pxi"
include "backward.pxi"
include "factors.pxi"
include "network.pxi"
include "losses.pxi"
include "optimiser.pxi"
include "trainer.pxi"
include "patches.pxi"
