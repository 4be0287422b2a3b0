"""`np.errstate` in traced code raises where NumPy does."""

import numpy as np
import pytest
from oracles import assert_same

import jitgrad as jg
from jitgrad import nn

FAULTS = [
    (np.log, 0.0),
    (np.log, -1.0),
    (np.log, np.nan),
    (np.exp, 800.0),
    (np.exp, -800.0),
    (np.exp, -np.inf),
    (lambda x: 1 / x, 0.0),
    (lambda x: x - x, np.inf),
    (lambda x: x @ x, 1e200),
    (lambda x: x.prod(), 1e200),
    (lambda x: 1.0 * (3 // x.astype(int)), 0.0),
]


@pytest.mark.parametrize(("function", "value"), FAULTS)
@pytest.mark.parametrize("kind", ["all", "divide", "over"])
def test_a_handler_runs_where_it_would_in_numpy(function, value, kind):
    def loss(x):
        try:
            with np.errstate(all="ignore"), np.errstate(**{kind: "raise"}):
                return function(x).sum()
        except FloatingPointError:
            return np.float64(-7)

    compiled = jg.jit(loss, "numpy")
    for x in (np.full(2, 2.0), np.full(2, value), np.full(2, 3.0)):
        assert_same((compiled(x), jg.value_and_grad(loss)(x)[0]), (loss(x), loss(x)))


def test_a_decorator_raises_at_the_users_line(transform):
    @np.errstate(invalid="raise")
    def root(x):
        with np.errstate(invalid="ignore"):
            unused = np.log(x - 9)
        return np.where(unused > 0, 0, np.sqrt(x)).sum()

    slope = transform(jg.grad(root))
    assert slope(np.full(1, 4.0))[0] == 0.25
    with pytest.raises(FloatingPointError, match=r"(?s)invalid value encountered in sqrt.*np\.where"):
        slope(-np.ones(1))


def test_what_a_library_computes_inside_does_not_raise():
    def smooth(x):
        with np.errstate(all="raise"):
            return nn.softmax(x), nn.dropout(x, 1.0)

    assert_same(jg.jit(smooth, "numpy")(np.array([-800.0, 0])), (np.array([0.0, 1]), np.zeros(2)))


def test_a_setting_around_the_first_call_is_not_kept():
    compiled = jg.jit(np.log, "numpy")
    with np.errstate(all="raise"):
        compiled(np.ones(1))
    assert compiled(np.zeros(1))[0] == -np.inf
