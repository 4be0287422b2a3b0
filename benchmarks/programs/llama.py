"""A step of AdamW on two Llama blocks of width 512 under a vocabulary of 32,000: 39 million weights, 2 x 128 tokens."""

from functools import partial

import numpy as np

TOLERANCE = 2e-3
VOCABULARY, WIDTH, HEADS, HIDDEN, LAYERS, BATCH, TOKENS, RATE = 32_000, 512, 8, 1376, 2, 2, 128, 3e-4
DEPTH = WIDTH // HEADS


def inputs():
    text = np.random.default_rng(0).integers(0, VOCABULARY, (3, BATCH, TOKENS + 1))
    return [(x[:, :-1].copy(), x[:, 1:].copy()) for x in text]


def _weights():
    """The embedding, the last norm and the head, and then nine arrays for each block."""
    random, norm, square = np.random.default_rng(1), (WIDTH,), (WIDTH, WIDTH)
    block = norm, square, square, square, square, norm, (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    for shape in ((VOCABULARY, WIDTH), norm, (VOCABULARY, WIDTH), *block * LAYERS):
        yield random.standard_normal(shape, np.float32) * 0.02 + (shape == norm)


def _rotations():
    angles = np.tile(np.arange(TOKENS)[:, None] * 1e4 ** -np.linspace(0, 1, DEPTH // 2, endpoint=False), 2)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _loss(library, functions, attention, rotations, weights, tokens, targets):
    (embedding, last_norm, head, *blocks), (cos, sin), linear = weights, rotations, functions.linear

    def norm(x, scale):
        return scale * functions.rms_norm(x, normalized_shape=(WIDTH,), eps=1e-6)

    def rotated(x):
        return x * cos + library.concatenate([-x[..., DEPTH // 2 :], x[..., : DEPTH // 2]], -1) * sin

    x = embedding[tokens]
    for start in range(0, len(blocks), 9):
        first_norm, *projections, out, second_norm, gate, up, down = blocks[start : start + 9]
        y = norm(x, first_norm)
        q, k, v = (linear(y, weight).reshape(BATCH, TOKENS, HEADS, DEPTH).swapaxes(1, 2) for weight in projections)
        x = x + linear(attention(rotated(q), rotated(k), v).swapaxes(1, 2).reshape(x.shape), out)
        y = norm(x, second_norm)
        x = x + linear(functions.silu(linear(y, gate)) * linear(y, up), down)
    return functions.cross_entropy(linear(norm(x, last_norm), head).reshape(-1, VOCABULARY), targets.reshape(-1))


def jitgrad():
    import jitgrad as jg
    from jitgrad import nn, optim

    weights, rotations = list(map(jg.Variable, _weights())), _rotations()

    def attention(q, k, v):
        return nn.attention(q, k, v, causal=True)

    step = optim.AdamW(weights, RATE).minimize(lambda *batch: _loss(np, nn, attention, rotations, weights, *batch))
    return lambda *batch: (step(*batch),)


def torch(compiled=False):
    import torch
    import torch.nn.functional as functions

    weights = [torch.nn.Parameter(torch.from_numpy(x)) for x in _weights()]
    rotations, optimizer = list(map(torch.from_numpy, _rotations())), torch.optim.AdamW(weights, RATE, fused=True)
    forward = torch.compile(_loss) if compiled else _loss

    def attention(q, k, v):
        return functions.scaled_dot_product_attention(q, k, v, is_causal=True)

    def step(*batch):
        optimizer.zero_grad()
        loss = forward(torch, functions, attention, rotations, weights, *map(torch.from_numpy, batch))
        loss.backward()
        optimizer.step()
        return (loss.detach().numpy(),)

    return step


torch_compiled = partial(torch, compiled=True)
