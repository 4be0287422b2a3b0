"""Each row's value is SciPy's, and its first and second derivatives are those of finite differences."""

import itertools

import numpy as np
import pytest
from oracles import assert_same, eagerly, fetched
from scipy import special

import jitgrad as jg

REAL, POSITIVE, UNIT = (-13.5, -2.3, -0.4, 0.0, 0.7, 3.1, 14.2), (0.3, 1.0, 2.6, 21.0), (0.02, 0.45, 0.9)
SHAPE, NEAR = (0.6, 1.0, 4.5, 18.0), (-2.3, -0.4, 0.0, 0.7, 3.1)
# The values that each argument takes. Integers, and what stands in a list, are not differentiated.
ROWS = {
    "gamma": [(-2.3, -0.4, 0.7, 1.0, 14.2)],
    "rgamma": [(-3.0, -1.0, *REAL)],
    "gammasgn loggamma": [POSITIVE],
    "gammainc gammaincc chdtr chdtrc": [SHAPE, POSITIVE],
    "gammaincinv gammainccinv chdtri stdtrit": [SHAPE, UNIT],
    "chdtriv pdtrik": [(0.2, 0.45, 0.9), (2.6, 21.0)],
    "gdtr gdtrc": [(0.7, 1.3), SHAPE, POSITIVE],
    "gdtria": [UNIT, SHAPE, POSITIVE],
    "gdtrib": [(0.7, 1.3), UNIT, POSITIVE],
    "gdtrix betaincinv betainccinv fdtri": [SHAPE, SHAPE, UNIT],
    "pdtr pdtrc": [[0.0, 2.5, 7.0], POSITIVE],
    "pdtri": [[0, 3], UNIT],
    "beta betaln": [(-0.4, *SHAPE, 2000.0), (-2.3, *SHAPE)],
    "betainc betaincc": [SHAPE, SHAPE, UNIT],
    "btdtria": [UNIT, SHAPE, UNIT],
    "btdtrib": [SHAPE, UNIT, UNIT],
    "stdtr": [SHAPE, REAL],
    "stdtridf": [(0.8, 0.9), (2.0, 3.0)],
    "fdtr fdtrc": [SHAPE, SHAPE, POSITIVE],
    "bdtr bdtrc nbdtr nbdtrc": [[0, 2, 5], [5, 9], UNIT],
    "bdtri nbdtri": [[0, 2], [5, 9], UNIT],
    "erfcx dawsn erfi fresnel": [REAL],
    "erfinv": [(-0.95, 0.0, *UNIT)],
    "erfcinv ndtri": [UNIT],
    "ndtri_exp": [(-900.0, -3.0, -0.1)],
    "owens_t": [NEAR, NEAR],
}
CASES = [pytest.param(name, axes, id=name) for names, axes in ROWS.items() for name in names.split()]


def differences(function, args, i):
    step = 1e-4 * np.clip(abs(args[i]), 0.1, 3)
    at = [np.array(function(*args[:i], args[i] + k * step, *args[i + 1 :])) for k in (-2, -1, 1, 2)]
    return (8 * (at[2] - at[1]) - (at[3] - at[0])) / (12 * step)


def assert_near(found, expected, scale):
    """Differences lose digits in proportion to what they are taken of."""
    excess = abs(found - expected) - 1e-6 * abs(expected) - 1e-8 * abs(scale) - 1e-12
    assert np.all(excess <= 0), (np.argwhere(~(excess <= 0))[:3], found[~(excess <= 0)], expected[~(excess <= 0)])


def check(transform, function, axes):
    args = [np.array(column) for column in zip(*itertools.product(*axes))]
    free = tuple(i for i, axis in enumerate(axes) if isinstance(axis, tuple))

    def mixed(*args):
        y = function(*args)
        return sum((i + 1) * part for i, part in enumerate(y)) if isinstance(y, tuple) else y

    def slopes(f):
        return jg.grad(lambda *args: f(*args).sum(), free)

    def everything(*args):
        second = [slopes(lambda *args, i=i: slopes(mixed)(*args)[i])(*args) for i in range(len(free))]
        return function(*args), slopes(mixed)(*args), second

    values, first, second = fetched(transform(everything)(*args))
    assert_same(values, function(*args), 1e-11)
    for place, i in enumerate(free):
        assert_near(first[place], differences(mixed, args, i), mixed(*args))
        assert_near(np.array(second)[:, place], differences(slopes(mixed), args, i), np.array(first))


@pytest.mark.parametrize(("name", "axes"), CASES)
def test_a_row_to_second_order(name, axes):
    check(eagerly, getattr(special, name), axes)


@pytest.mark.slow
@pytest.mark.sampled(every=12)
@pytest.mark.parametrize(("name", "axes"), CASES)
def test_a_compiled_row_to_second_order(backend, name, axes):
    check(lambda f: jg.jit(f, backend=backend), getattr(special, name), axes)
