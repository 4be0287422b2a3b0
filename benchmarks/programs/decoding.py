"""One token through 8 transformer layers of width 576, attending over 512 cached entries of a cache of 4,096."""

from functools import partial

import numpy as np

LAYERS, WIDTH, HEADS, HIDDEN, FILLED, CAPACITY = 8, 576, 9, 1536, 512, 4096
DEPTH = WIDTH // HEADS
TOLERANCE = 1e-3


def inputs():
    return [(np.random.default_rng(0).standard_normal((1, WIDTH), np.float32),)]


def _layers(capacity):
    """The weights of each, as (outputs, inputs), and then its keys and values."""
    rng = np.random.default_rng(1)
    for _ in range(LAYERS):
        shapes = (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
        caches = np.zeros((2, 1, HEADS, capacity, DEPTH), np.float32)
        caches[..., :FILLED, :] = rng.standard_normal((2, 1, HEADS, FILLED, DEPTH), np.float32)
        yield *(rng.standard_normal(shape, np.float32) / shape[1] ** 0.5 for shape in shapes), *caches


def _decode(layers, x, position, functions, attention):
    for qkv, out, gate, up, down, keys, values in layers:
        y = functions.rms_norm(x, normalized_shape=(WIDTH,), eps=1e-6)
        q, k, v = functions.linear(y, qkv).reshape(3, 1, HEADS, DEPTH)
        keys[..., position, :], values[..., position, :], n = k, v, position + 1
        y = attention(q[..., None, :], keys[..., :n, :], values[..., :n, :])
        x = x + functions.linear(y.reshape(1, WIDTH), out)
        y = functions.rms_norm(x, normalized_shape=(WIDTH,), eps=1e-6)
        x = x + functions.linear(functions.silu(functions.linear(y, gate)) * functions.linear(y, up), down)
    return x


def jitgrad(capacity=CAPACITY):
    import jitgrad as jg
    from jitgrad import nn

    layers = [list(map(jg.Variable, layer)) for layer in _layers(capacity)]
    decode = jg.jit(lambda x, position: _decode(layers, x, position, nn, nn.attention))
    return lambda x: (decode(x, FILLED - 1),)


def torch(capacity=CAPACITY, compiled=False):
    import torch
    import torch.nn.functional as functions

    layers = [list(map(torch.from_numpy, layer)) for layer in _layers(capacity)]
    forward = torch.compile(_decode) if compiled else _decode

    @torch.inference_mode()
    def decode(x):
        y = forward(layers, torch.from_numpy(x), FILLED - 1, functions, functions.scaled_dot_product_attention)
        return (y.numpy(),)

    return decode


torch_compiled = partial(torch, compiled=True)
