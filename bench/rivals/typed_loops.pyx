# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# distutils: extra_compile_args = -O3 -march=native -ffast-math
# The flags apply to compiling only: linking with -ffast-math would change the whole process.
# distutils: libraries = m

import numpy as np

from cython cimport floating
from libc.math cimport exp, fabs, log1p


cdef inline floating dot(const floating *row, const floating[::1] w) noexcept:
    cdef floating z = 0
    for j in range(w.shape[0]):
        z += row[j] * w[j]
    return z


def score(const floating[:, ::1] X, const floating[::1] w):
    result = np.empty(X.shape[0], np.float64 if floating is double else np.float32)
    cdef floating[::1] p = result
    for i in range(X.shape[0]):
        p[i] = 1 / (1 + exp(-dot(&X[i, 0], w)))
    return result


def log_loss(const floating[:, ::1] X, const floating[::1] y, const floating[::1] w):
    cdef double z, loss = 0
    for i in range(X.shape[0]):
        z = dot(&X[i, 0], w)
        loss += max(z, 0) - y[i] * z + log1p(exp(-fabs(z)))
    return loss / X.shape[0]


def gradient(const floating[:, ::1] X, const floating[::1] y, const floating[::1] w):
    result = np.zeros(w.shape[0], np.float64 if floating is double else np.float32)
    cdef floating[::1] g = result
    cdef floating residual
    for i in range(X.shape[0]):
        residual = (1 / (1 + exp(-dot(&X[i, 0], w))) - y[i]) / X.shape[0]
        for j in range(w.shape[0]):
            g[j] += residual * X[i, j]
    return result


def loss_and_gradient(const floating[:, ::1] X, const floating[::1] y, const floating[::1] w):
    result = np.zeros(w.shape[0], np.float64 if floating is double else np.float32)
    cdef floating[::1] g = result
    cdef floating residual
    cdef double z, e, loss = 0
    for i in range(X.shape[0]):
        z = dot(&X[i, 0], w)
        e = exp(-fabs(z))
        loss += max(z, 0) - y[i] * z + log1p(e)
        residual = ((e if z < 0 else 1) / (1 + e) - y[i]) / X.shape[0]
        for j in range(w.shape[0]):
            g[j] += residual * X[i, j]
    return loss / X.shape[0], result
