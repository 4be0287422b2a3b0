"""JAX: the whole derivative under one `jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.derivatives import Derivative
from benchmarks.frameworks.jax_steps import configure
from benchmarks.objectives import Library

LIBRARY = Library(
    jnp,
    jax.nn.logsumexp,
    jax.lax.scan,
    # Like NumPy's, this reads one triangle.
    partial(jnp.linalg.cholesky, symmetrize_input=False),
    partial(jax.scipy.linalg.solve_triangular, lower=True),
)


def build(workload: Derivative, device: str):
    configure(device, workload.dtype)
    function = workload.transformed(LIBRARY, jax)
    compiled = jax.jit(lambda *inputs: jax.tree.leaves(function(*inputs)))
    return lambda *inputs: [np.asarray(result) for result in compiled(*inputs)]
