"""Random programs of complex numbers, against NumPy and its finite differences."""

import random

import numpy as np
import pytest
from fuzz.scripts import execute
from oracles import assert_same, normal

import jitgrad as jg

SHAPE = (2, 3, 2, 4)
# Each makes `y` from the complex arrays `a` and `b` and the real `r`, all of one shape, and is smooth.
STEPS = [
    "y = {a} * {b}.conj() - {r}",
    "y = {a} / (2 + abs({b}) ** 2 + 1j * {r})",
    "y = np.exp(1j * {r}) * np.sqrt(3 + np.tanh({a}.real) + 1j * {b}.imag)",
    "y = np.log(2 + np.sin({a} / 8)) + np.arctan({b} / 16) ** 3",
    "y = np.where(x > 0, {a}, {r}) + np.where(x > 1, 1j, {b})",
    "y = {a} - {b}.mean({axis}, keepdims=True) * {r}.sum() / 48",
    "y = {a}.cumsum({axis}) / 2 + (1 + {b} / 4).cumprod({axis}) - (1 + {a} / 8).prod({axis}, keepdims=True)",
    "y = np.moveaxis(np.tensordot({a}[0, 0, :, :2], {b}, (1, 2)), 0, 2)",
    "y = np.einsum('abcd,cdxy->xbya', {a}[0, 1].reshape(2, 2, 2, 1).repeat(2, 3), {b}.reshape(2, 2, 3, 4))"
    ".reshape(3, 2, 4, 2).transpose(1, 0, 3, 2)",
    "y = {a} @ {b}.reshape(12, 4)[::3].conj().T / 2",
    "y = {a} * np.vdot({b}, {r}) / 16 + np.roll({b}, 1, {axis})[::-1]",
    "y = {a}.copy()\ny.imag[1] += {r}[0]\ny[:, [2, 0]] = {b}[:, :2]",
    "y = np.zeros(x.shape, complex)\ny.real = {r}\ny[x < 0] = 2j\nnp.add.at(y, ([0, 0], [1, 1]), {a}[:, 0])",
    "y = ({a}.copy().view(float) * np.arange(8) / 4).view(complex) + CAPTURED * {b}[:, :, ::-1]",
    "y = jg.scan(lambda c, row: (c * 0.5j + row, c * row), {a}[0], {b})[1]",
    "y = jg.cond(x[0, 0, 0, {axis}] > 0, lambda: {a} * {r}, lambda: {b}.conj())",
    "y = jg.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * {b} / 2 + 1j), (0, {a}))[1]",
    "y = jg.vmap(lambda p, q: p @ (q[0].T @ q[1]) / 2)({a}, {b})",
    "y = jg.checkpoint(lambda p: np.cos(p / 4) * {b})({a})",
    "y = {a}.ravel().copy()\nfor i in range(1, 48):\n    y[i] += 0.5j * y[i - 1] * np.cos(x.ravel()[i])"
    "\ny = y.reshape(x.shape)",
]


def source_of(seed):
    draw, names, lines = random.Random(seed), ["z", "CAPTURED"], []
    for i in range(draw.randint(2, 6)):
        real = draw.choice(["x", *(f"{name}.{part}" for name in names for part in ("real", "imag"))])
        step = draw.choice(STEPS).format(a=names[-1], b=draw.choice(names), r=real, axis=draw.randrange(4))
        lines += [*step.split("\n"), f"v{i} = y / np.sqrt(1 + abs(y) ** 2)"]
        names.append(f"v{i}")
    return "\n    ".join(["def main(z, x):", *lines, f"return {names[-1]} + {draw.choice(names)}"])


def assert_right(seed, backend):
    space = {"np": np, "jg": jg, "CAPTURED": normal(*SHAPE, dtype=complex, seed=1)}
    execute(source := source_of(seed), space)
    z, dz, weights = (normal(*SHAPE, dtype=complex, seed=seed + i) for i in (2, 3, 4))
    x, dx = (normal(*SHAPE, seed=seed + i) for i in (5, 6))

    def derivatives(z, x):
        y, change = jg.jvp(space["main"], (z, x), (dz, dx))
        by_z, by_x = jg.vjp(space["main"], z, x)[1](weights)
        return y, change, np.vdot(by_z, dz).real + np.vdot(by_x, dx)

    above, below = (space["main"](z + step * dz, x + step * dx) for step in (1e-6, -1e-6))
    change = (above - below) / 2e-6
    expected = space["main"](z, x), change, np.vdot(weights, change).real
    found = derivatives(z, x)
    assert_same(found, expected, 1e-6, source)
    assert_same(jg.jit(derivatives, backend=backend)(z, x), found, 1e-10, source)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_values_and_derivatives_are_right(seed):
    assert_right(seed, "numpy")
