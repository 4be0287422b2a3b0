"""Convolution, pooling, embedding, dropout and an LSTM: under the simulator, compiled, and on a GPU if there is one."""

import os

import numpy as np
import pytest
from isolation import simulated
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn
from jitgrad.backends.cuda import tuning

on_a_gpu = pytest.mark.skipif("cuda" not in os.environ.get("JITGRAD_TEST_BACKENDS", ""), reason="needs a GPU")


def convolving(batch, channels, side, filters, groups=1, **options):
    def loss(x, w):
        return np.tanh(nn.max_pool2d(nn.conv2d(x, w, None, groups=groups, **options), 2)).sum()

    x, w = normal(batch, channels, side, side + 1), normal(filters, channels // groups, 3, 2) / channels
    return jg.value_and_grad(loss, (0, 1)), (x, w)


def pooling(batch, channels, side):
    def loss(x):
        return (nn.max_pool2d(x, 3, 2, 1) * nn.avg_pool2d(x, 3, 2, 1)).sum()

    return jg.value_and_grad(loss), (normal(batch, channels, side, side),)


def reading(batch, length, words, width):
    jg.random.seed(0)
    model = nn.Sequential(nn.Embedding(words, width), nn.Dropout(0.2), nn.LSTM(width, width, batch_first=True))
    gradient = jg.value_and_grad(lambda model, tokens: (model(tokens)[0] ** 2).mean())
    return lambda tokens: gradient(model, tokens), (np.arange(batch * length).reshape(batch, -1) ** 2 % words,)


def assert_agrees(function, args, tolerance=1e-4):
    found = []
    for backend in ("cuda", "numpy"):
        jg.random.seed(0)
        found.append(jg.jit(function, backend)(*args))
    assert_same(*found, tolerance)


SMALL = {
    "convolution": lambda: convolving(1, 3, 4, 2, padding=1),
    "pooling": lambda: pooling(1, 2, 4),
    "lstm": lambda: reading(2, 2, 3, 2),
}


def simulate(name):
    assert_agrees(*SMALL[name]())


def simulate_tile(side):
    tuning.matmul_tile = lambda matmul: tuning.Tile(side, {64: 16, 32: 32, 16: 64}[side])
    # The depth passes one slab, and is adjacent in memory for the gradient but not for the value.
    both = jg.value_and_grad(lambda w, x: (nn.conv1d(x, w, None, dilation=2) ** 2).sum())
    assert_agrees(both, (normal(2, side // 2 + 1, 2), normal(1, side // 2 + 1, side + 5)), 1e-10)


@pytest.mark.parametrize(("run", "case"), [*((simulate, x) for x in SMALL), *((simulate_tile, x) for x in (32, 64))])
@pytest.mark.slow
def test_under_the_simulator(run, case):
    simulated(run, case)


@on_a_gpu
@pytest.mark.parametrize(
    "case",
    [
        *SMALL.values(),
        lambda: convolving(5, 3, 17, 7, stride=2, dilation=(1, 2)),
        lambda: convolving(9, 24, 25, 48, groups=2, padding=1),
        lambda: convolving(32, 64, 31, 130, padding=1),
        lambda: pooling(9, 33, 40),
        lambda: reading(33, 21, 65, 48),
        lambda: reading(8, 64, 50_257, 96),
    ],
)
def test_on_a_gpu(case):
    assert_agrees(*case())


@on_a_gpu
@pytest.mark.parametrize(("batch", "channels", "filters"), [(2, 3, 5), (8, 20, 30), (32, 64, 130)])
def test_each_float32_tile_convolves_on_a_gpu(batch, channels, filters):
    both = jg.value_and_grad(lambda x, w: np.sin(nn.conv2d(x, w, None, padding=1)).mean(), (0, 1))
    x, w = normal(batch, channels, 27, 29, dtype=np.float32), normal(filters, channels, 3, 3, dtype=np.float32) / 16
    value, gradients = jg.jit(both, "cuda")(x, w)
    expected, exact = both(x.astype(float), w.astype(float))
    assert float(value) == pytest.approx(expected, abs=1e-6)
    for found, wanted in zip(gradients, exact):
        assert np.linalg.norm(np.asarray(found) - wanted) < 1e-4 * np.linalg.norm(wanted)
