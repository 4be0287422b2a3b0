"""The networks in JAX's own layouts: channels last, and weights as (inputs, outputs)."""

import jax
import jax.numpy as jnp

from benchmarks.workloads import NORM_EPSILON, Convolutional, Dense, Recurrent, Transformer, Workload

ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh}


def start_layers(workload: Workload):
    layers = workload.layers()
    kept = {Dense: len(layers), Transformer: 1}.get(type(workload), 0)
    return layers[:kept] + jax.tree.map(lambda w: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T, layers[kept:])


def linear(x, weight, bias):
    return x @ weight + bias


def norm(x, scale, bias, axis=-1):
    return jax.nn.standardize(x, axis=axis, epsilon=NORM_EPSILON) * scale + bias


def dense(workload: Dense, layers, x):
    for weight, bias, *batch_norm in layers[:-1]:
        x = linear(x, weight, bias)
        x = ACTIVATIONS[workload.activation](norm(x, *batch_norm, axis=0) if batch_norm else x)
    return linear(x, *layers[-1])


def max_pool(x, size: int):
    """The gradient of this is faster than that of `reduce_window`."""
    batch, height, width, channels = x.shape
    rows, columns = height // size, width // size
    return x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels).max((2, 4))


def convolutional(workload: Convolutional, layers, x):
    x = x.transpose(0, 2, 3, 1)
    for weight, bias in layers[:-1]:
        x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = max_pool(jax.nn.relu(x + bias), workload.pool)
    return linear(x.transpose(0, 3, 1, 2).reshape(len(x), -1), *layers[-1])


def transformer(workload: Transformer, layers, tokens):
    (embedding, positions), *blocks, last_norm, head = layers
    # With batch and time as one axis, the weight gradients need no transposed copies.
    x = (embedding[tokens] + positions[: tokens.shape[1]]).reshape(-1, workload.width)
    for block in blocks:
        first_norm, joint, projection, second_norm, up, down = zip(block[::2], block[1::2])
        parts = jnp.split(linear(norm(x, *first_norm), *joint), 3, axis=-1)
        q, k, v = (part.reshape(*tokens.shape, workload.heads, -1) for part in parts)
        x = x + linear(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), *projection)
        x = x + linear(jax.nn.gelu(linear(norm(x, *second_norm), *up), approximate=True), *down)
    return linear(norm(x, *last_norm), *head).reshape(*tokens.shape, -1)


def recurrent(workload: Recurrent, layers, xs):
    (input_weight, hidden_weight, input_bias, hidden_bias), head = layers

    def cell(state, driven):
        h, c = state
        i, f, g, o = jnp.split(driven + h @ hidden_weight, 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((xs.shape[1], workload.hidden), xs.dtype)
    # The inputs' share of the gates is one product, outside the loop.
    (h, _), _ = jax.lax.scan(cell, (zeros, zeros), linear(xs, input_weight, input_bias + hidden_bias))
    return linear(h, *head)


def cross_entropy(logits, labels):
    return -jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])) / labels.size


NETWORKS = {Dense: dense, Convolutional: convolutional, Transformer: transformer, Recurrent: recurrent}
LOSSES = {"cross_entropy": cross_entropy, "squared_error": lambda outputs, y: jnp.mean((outputs - y) ** 2)}
