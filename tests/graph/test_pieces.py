import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg


def product_by_elements(x):
    a, total = np.array([[x[0], 1.0, x[1]], [x[2], x[0], 2.0], [0.5, x[3], x[1]]]), np.zeros((3, 3))
    for i in range(3):
        for j in range(3):
            for k in range(3):
                total[i, j] += a[i, k] * a.T[j, k]
    return total[:2, 1:]


def scrambled(x, seed):
    random = np.random.default_rng(seed)

    def key():
        starts = random.integers(4, size=2).tolist()
        return tuple(random.choice([i, slice(i, i + 1), slice(i, None, 2), slice(i, None, -1)]) for i in starts)

    y, total = np.concatenate([x[:2], np.ones((1, 4)), np.sin(x[2:3])]), 0.0
    for _ in range(12):
        y[key()] = np.sin(y[key()]).sum() * random.integers(2) + x[random.integers(4), 1]
        y = y.T.copy() if random.random() < 0.2 else y
        total = total + np.cos(y[key()]).sum()
    return total


def differences(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.stack([(function(x + h) - function(x - h)) / 2e-6 for h in steps], -1)


def test_a_small_array_that_is_used_by_elements_is_never_made():
    function, x = jg.jit(jg.jacobian(product_by_elements, mode="reverse"), "numpy"), normal(4)
    assert_same(function(x), differences(product_by_elements, x), 1e-7)
    assert "3, 3]" not in str(function.program(x))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.usefixtures("unrolled")
def test_reads_of_pieces_have_the_values_and_gradients_of_numpy(seed):
    x = normal(4, 4)
    value, gradient = jg.jit(jg.value_and_grad(lambda x: scrambled(x, seed)), "numpy")(x)
    assert_same(value, scrambled(x, seed), 1e-12)
    assert_same(gradient.ravel(), differences(lambda x: scrambled(x, seed), x), 1e-6)


def test_a_tape_has_the_gradient_of_an_array_that_was_only_read_by_elements():
    with jg.GradientTape() as tape:
        x = tape.watch(np.array([2.0, 3.0]))
        pair = np.concatenate([x[:1] ** 2, x[1:]])
        y = pair[0] * pair[1]
    assert_same(tape.gradient(y, [pair, x]), [np.array([3.0, 4.0]), np.array([12.0, 4.0])])


def test_a_source_whose_piece_is_not_read_has_a_gradient_of_zero():
    with jg.GradientTape() as tape:
        a, b = tape.watch(np.ones(1)), tape.watch(np.ones(1))
        y = np.concatenate([np.sqrt(a - 1), 3 * b])[1]
    assert_same(tape.gradient(y, [a, b]), [np.zeros(1), np.full(1, 3.0)])
