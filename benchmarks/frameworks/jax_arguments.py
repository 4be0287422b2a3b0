"""JAX: the gradient under `jit`, with its results taken to NumPy by the shortest way for each form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.arguments import Arguments, nested
from benchmarks.frameworks.jax_steps import configure


def build(workload: Arguments, device: str):
    configure(device, "float64")
    gradient = jax.jit(jax.grad(partial(workload.objective, jnp)))

    def of_nest(nest):
        result = gradient(nest)
        first, second = result["biases"]
        return {"weight": np.asarray(result["weight"]), "biases": (np.asarray(first), np.asarray(second))}

    if workload.options:
        return lambda x: np.asarray(gradient(x, None, scale=0.5))
    return of_nest if workload.form is nested else lambda x: np.asarray(gradient(x))
