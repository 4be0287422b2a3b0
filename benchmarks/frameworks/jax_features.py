"""JAX: each expression under one `jit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.expressions import Feature
from benchmarks.frameworks.jax_steps import configure


def place(array: np.ndarray, device: str):
    return jax.device_put(array)


def conv2d(x, w, stride: int, padding: int, groups: int):
    return jax.lax.conv_general_dilated(x, w, [stride] * 2, [(padding, padding)] * 2, feature_group_count=groups)


def attention(q, k, v, causal: bool):
    return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), is_causal=causal).swapaxes(1, 2)


NAMES = {
    "xp": jnp,
    "softmax": jax.nn.softmax,
    "add_at": lambda x, indices, values: x.at[indices].add(values),
    "sort": jnp.sort,
    "einsum": jnp.einsum,
    "convolve": partial(jnp.convolve, mode="valid"),
    "conv2d": conv2d,
    "attention": attention,
    "grad": jax.grad,
    "vmap": jax.vmap,
}


def build(feature: Feature, device: str):
    configure(device, "float64")
    compiled = jax.jit(feature.function(NAMES))
    return lambda *inputs: [result.block_until_ready() for result in compiled(*inputs)]
