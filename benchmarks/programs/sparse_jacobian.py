"""The tridiagonal Jacobian of nonlinear diffusion with a Bratu source, on 100,000 points, as a SciPy CSR array.

Each framework finds the pattern from the same source, and each call makes a new matrix.

CasADi evaluates scalar expressions in its virtual machine, straight into the matrix. Its matrix expressions are no
quicker, compiled by gcc or not, with `map` or without. Scalar expressions are quicker when compiled, but gcc takes
12 seconds for each 1,000 points.
"""

import numpy as np
from scipy.sparse import csr_array

POINTS = 100_000
TOLERANCE = 1e-12


def residuals(u, exp=np.exp, join=np.hstack):
    padded = join([0.0, u, 0.0])
    flux = (1 + (0.5 * (padded[1:] + padded[:-1])) ** 2) * (padded[1:] - padded[:-1])
    return flux[1:] - flux[:-1] + 0.1 * exp(u)


def inputs():
    random = np.random.default_rng(0)
    return [(random.random(POINTS),) for _ in range(4)]


def _arrays(matrix):
    return matrix.data, matrix.indices, matrix.indptr


def jitgrad():
    import jitgrad as jg

    jacobian = jg.sparse_jacobian(residuals)
    return lambda u: _arrays(jacobian(u))


def casadi():
    import casadi as ca

    symbols = ca.SX.sym("u", POINTS)
    transposed = ca.jacobian(residuals(symbols, ca.exp, ca.vcat), symbols).T  # CasADi stores by columns
    indptr, indices = (np.array(x, np.int32) for x in transposed.sparsity().get_ccs())
    function = ca.Function("jacobian", [symbols], [transposed])
    buffer, evaluate = function.buffer()

    def call(u):
        data = np.empty(len(indices))
        buffer.set_arg(0, memoryview(u))
        buffer.set_res(0, memoryview(data))
        evaluate()
        return _arrays(csr_array((data, indices, indptr), (POINTS, POINTS)))

    return call
