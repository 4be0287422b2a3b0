"""JAX: the whole step under one `jit`, with its state donated."""

import os
from functools import partial

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.frameworks.jax_networks import LOSSES, NETWORKS, start_layers
from benchmarks.workloads import ADAM_EPSILON, BETA1, BETA2, Workload

jax.config.update("jax_default_matmul_precision", "highest")
# Every step's loss is read at once, so a hand-off to another thread is pure cost.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def place(array: np.ndarray, device: str):
    # JAX would otherwise narrow the labels in every step.
    array = array.astype(np.int32) if array.dtype == np.int64 else array
    return array if device == "cpu" else jax.device_put(array)


def sgd(lr, count, parameter, gradient):
    return [parameter - lr * gradient]


def adam(lr, count, parameter, gradient, mean, square):
    mean = BETA1 * mean + (1 - BETA1) * gradient
    square = BETA2 * square + (1 - BETA2) * gradient * gradient
    correction = jnp.sqrt(1 - BETA2**count)
    rate = lr * correction / (1 - BETA1**count)
    return [parameter - rate * mean / (jnp.sqrt(square) + ADAM_EPSILON * correction), mean, square]


# An optimizer is its rule and the number of arrays it keeps for each parameter.
OPTIMIZERS = {"sgd": (sgd, 0), "adam": (adam, 2)}


def configure(device: str, dtype: str) -> None:
    # Naming the platform turns a missing GPU into an error, where JAX would move to the CPU.
    jax.config.update("jax_platforms", device)
    jax.config.update("jax_enable_x64", dtype == "float64")


def build(workload: Workload, device: str):
    configure(device, workload.dtype)
    start, structure = jax.tree.flatten(start_layers(workload))
    update, slot_count = OPTIMIZERS[workload.optimizer]

    def loss(parameters, x, y):
        return LOSSES[workload.loss](NETWORKS[type(workload)](workload, structure.unflatten(parameters), x), y)

    @partial(jax.jit, donate_argnums=0)
    def train(state, x, y):
        count, parameters, *slots = state
        value, gradients = jax.value_and_grad(loss)(parameters, x, y)
        count = count + 1 if slots else None
        return (count, *zip(*map(partial(update, workload.lr, count), parameters, gradients, *slots))), value

    slots = [tuple(map(jnp.zeros_like, start)) for _ in range(slot_count)]
    state = (jnp.zeros((), workload.dtype) if slots else None, tuple(map(jnp.array, start)), *slots)

    def step(x, y):
        nonlocal state
        state, value = train(state, x, y)
        # This reaches a Python float sooner than `float` on a JAX array does.
        return np.asarray(value)

    return step
