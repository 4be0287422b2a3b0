import numpy as np
import pytest
from oracles import assert_same, fetched, normal, raises_here

import jitgrad as jg
from jitgrad import nn, random


@pytest.mark.parametrize(
    ("layer", "shape", "shared"),
    [
        (nn.Dropout, (7, 1001), ()),
        (nn.Dropout1d, (70, 101, 3), (2,)),
        (nn.Dropout1d, (7001, 3), (1,)),
        (nn.Dropout2d, (70, 101, 3), (2,)),
        (nn.Dropout2d, (70, 101, 2, 3), (2, 3)),
    ],
)
def test_values_and_gradients_share_one_scaled_mask(transform, layer, shape, shared):
    x, dropout = normal(*shape, dtype=np.float32), layer(0.2)

    def both(x):
        y, pullback = jg.vjp(dropout, x)
        return y, *pullback(np.ones_like(x))

    random.seed(0)
    y, mask = fetched(transform(both)(x))
    assert_same(y, x * mask)
    assert set(mask.flat) == {0, 1.25}
    assert abs((mask == 0).mean() - 0.2) < 0.015
    assert (mask.min(shared) == mask.max(shared)).all()
    random.seed(0)
    assert np.array_equal(dropout(x), y)


@pytest.mark.parametrize("p", [0.0, 0.5, 1.0])
def test_a_run_time_probability_gives_what_a_fixed_one_does(transform, p):
    x = normal(40, dtype=np.float32)
    random.seed(0)
    expected = nn.dropout(x, p)
    random.seed(0)
    assert_same(transform(nn.dropout)(x, p), expected)
    assert expected.any() == (p < 1)


def test_the_mask_is_made_in_the_kernel_that_uses_it():
    program = jg.jit(lambda x: nn.dropout(np.tanh(x)), "numpy").program(normal(9, 11))
    assert not any(x.shape for x in program.of_kind("temporary"))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nn.Dropout(1.5), ValueError, "from 0 to 1, not 1.5"),
        (lambda: nn.dropout(np.ones(3), -0.1, training=False), ValueError, "from 0 to 1"),
        (lambda: nn.dropout(np.arange(3)), TypeError, "needs floats"),
        (lambda: nn.dropout2d(np.ones((3, 3))), ValueError, r"3 or 4 axes, not shape \(3, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with raises_here(kind, message):
        call()
