import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad.lower.program import Matmul

A, B, C, X = normal(48, 40), normal(40, 56), normal(56, 44), normal(56)


def matmuls(f, *args):
    return sum(isinstance(x, Matmul) for x in f.program(*args).instructions)


CHAINS = {
    "vector": lambda a, b, c, x: np.sum(np.sin(a @ b @ x)),
    "vector first": lambda a, b, c, x: np.sum(np.sin(x @ (a @ b).T)),
    "both ends": lambda a, b, c, x: a[:, 0] @ (a @ b @ c) @ c[0],
    "scaled": lambda a, b, c, x: np.sum(np.sin(-(2 * (a @ b)) / 30 @ x)),
    "total": lambda a, b, c, x: np.sum(a @ b @ c),
    "rows": lambda a, b, c, x: np.sum(np.sin((a @ b).sum(1))),
    "mean of a layer": lambda a, b, c, x: np.sum(np.sin((a @ b - x).mean(0))),
    "batch": lambda a, b, c, x: np.sum((a.reshape(6, 8, 1, 40) @ b).reshape(6, 8, 56)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_product_that_only_thin_readers_need_is_never_made(name):
    loss, args = CHAINS[name], (A, B, C, X)
    f = jg.jit(jg.value_and_grad(loss, (0, 1, 2, 3)), "numpy")
    value, gradients = f(*args)
    assert matmuls(f, *args) == 0
    np.testing.assert_allclose(value, loss(*args), rtol=1e-11)
    steps = [normal(*x.shape) for x in args]
    slope = loss(*(x + 1e-30j * step for x, step in zip(args, steps))).imag * 1e30
    np.testing.assert_allclose(sum(map(np.vdot, gradients, steps)), slope, rtol=1e-10)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda a, b, c, x: (a @ b @ x, np.sin(a @ b)), 1),
        (lambda a, b, c, x: a @ b @ c, 2),
        (lambda a, b, c, x: np.sum((a @ b).astype(np.float32) - np.float32(1)), 1),
        (lambda a, b, c, x: np.sum(a.astype(np.float32) @ b.astype(np.float32) - x.astype(np.float32)), 1),
    ],
)
def test_brackets_stay_where_nothing_is_gained_or_digits_would_be_lost(function, count):
    assert matmuls(jg.jit(function, "numpy"), A, B, C, X) == count


def test_a_long_sum_of_products_is_right():
    def total(a, b):
        return np.sum(sum([(a + i) @ b for i in range(100)]))

    np.testing.assert_allclose(jg.jit(total, "numpy")(A, B), total(A, B), rtol=1e-11)


@pytest.mark.parametrize("repeated", [(1, 40), (48, 1), (1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_side_that_repeats_is_multiplied_once(repeated, transposed):
    def product(a, b):
        a = np.broadcast_to(a, A.shape)
        return b.T @ a.T if transposed else a @ b

    f, a = jg.jit(product, "numpy"), normal(*repeated)
    np.testing.assert_allclose(f(a, B), product(a, B), atol=1e-12)
    assert matmuls(f, a, B) == 0


def test_float32_products_keep_their_brackets_and_so_their_range(backend):
    a, b, x = (normal(*shape, dtype=np.float32) for shape in ((200, 200), (200, 200), (200,)))
    a, b, x = a * np.float32(1e-25), b * np.float32(1e25), x * np.float32(1e25)
    assert_same(jg.jit(lambda a, b, x: a @ b @ x, backend)(a, b, x) / 1e27, a @ b @ x / 1e27, 1e-4)
