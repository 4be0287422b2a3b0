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
    "exp2 exp10 expm1 cosm1 sindg cosdg tandg exprel wrightomega j0 j1 i0 i1 airy": [REAL],
    "cbrt log1p cotdg entr y0 y1 k0 k1 k0e k1e airye exp1 expi sici shichi spence ellipkm1": [POSITIVE],
    "i0e i1e": [(-55.0, -2.3, 0.01, 0.7, 8.0, 39.0, 41.0)],
    "powm1 boxcox boxcox1p": [POSITIVE, (1e-9, *NEAR)],
    "inv_boxcox inv_boxcox1p": [(-0.3, 0.0, 0.4), NEAR],
    "rel_entr kl_div agm elliprc": [POSITIVE, POSITIVE],
    "huber pseudo_huber": [POSITIVE, REAL],
    "jv yv jve yve": [[-1.5, 0.0, 1.0, 2.3], POSITIVE],
    "iv ive": [(-2.3, -0.5, 0.0, 1.0, 2.3, 30.0), (0.3, 2.6, 4.0)],
    "kv kve": [(-1.5, 0.0, 1.0, 2.3, 30.0), POSITIVE],
    "yn kn expn": [[0, 1, 4], POSITIVE],
    "spherical_jn spherical_in": [[0, 1, 2, 5], REAL],
    "spherical_yn spherical_kn": [[0, 1, 2, 5], (-2.3, *POSITIVE)],
    "jvp yvp ivp kvp": [[0.0, 2.3], POSITIVE],
    "ellipk ellipe": [(-13.5, 0.0, *UNIT)],
    "ellipkinc ellipeinc": [(np.pi / 2, *REAL), (-2.3, 0.0, 0.45, 0.9)],
    "ellipj": [NEAR, UNIT],
    "elliprf elliprd elliprg": [(0.3, 1.0), (1.0, 21.0), (1.0, 2.6)],
    "elliprj": [(0.3, 1.0), (1.0, 21.0), (1.0, 2.6), (0.3, 1.0)],
    "hyp0f1": [(-2.3, *SHAPE), REAL],
    "hyp1f1": [(-2.0, 0.0, 0.6, 4.5), (-0.4, 1.0, 18.0), REAL],
    "hyp2f1": [(-2.0, 0.0, 4.6), (0.7, 3.1), (1.25, 9.4), (-0.4, 0.0, 0.7)],
    "hyperu": [[0.0, 1.5], [0.7, 3.1], POSITIVE],
    "lpmv": [[-1, 0, 1, 2], [2.0, 3.0], UNIT],
    "eval_legendre eval_chebyt eval_chebyu eval_chebyc eval_chebys": [
        [-3, -1, 0, 1, 2, 7],
        (-1.0, 0.0, 0.45, 1.0, 2.6),
    ],
    "eval_sh_legendre eval_sh_chebyt eval_sh_chebyu eval_laguerre": [[0.0, 1.0, 2.4, 7.0], UNIT],
    "eval_hermite eval_hermitenorm": [[0, 1, 2, 7], NEAR],
    "eval_gegenbauer eval_genlaguerre": [[0, 1, 2, 7], [0.3, 2.0], NEAR],
    "eval_jacobi eval_sh_jacobi": [[0, 1, 2, 7], [1.3, 2.0], [0.5], NEAR],
    "poch": [(-2.3, -1.0, 0.0, 0.7, 2000.0), (1.6, 2.0, 4.5)],
    "binom": [(-0.4, 0.0, 1.0, 4.5, 18.0), (-1.0, 0.0, 0.3, 2.0, 7.0)],
    "comb perm": [(4.5, 18.0), (0.3, 2.0, 21.0)],
    "factorial": [(-2.3, *POSITIVE)],
    "zeta": [(1.3, 2.0, 14.2), POSITIVE],
    "zetac": [(-2.0, *REAL)],
    "polygamma": [[0, 1, 4], (-2.3, *POSITIVE)],
    "voigt_profile": [(-30.0, 0.0, 0.7), (0.3, 2.6), (0.02, 1.0)],
}
CASES = [pytest.param(name, axes, id=name) for names, axes in ROWS.items() for name in names.split()]


def differences(function, args, i):
    step = 1e-4 * np.clip(abs(args[i]), 0.1, 3)
    at = [np.array(function(*args[:i], args[i] + k * step, *args[i + 1 :])) for k in (-2, -1, 1, 2)]
    return (8 * (at[2] - at[1]) - (at[3] - at[0])) / (12 * step)


def assert_near(found, expected, scale):
    """Differences lose digits in proportion to what they are taken of."""
    excess = abs(found - expected) - 1e-6 * abs(expected) - 1e-8 * abs(scale) - 1e-11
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


COMPILED = {"gammainc", "bdtr", "airy", "kve", "spherical_in", "hyp0f1", "elliprd", "voigt_profile"}
QUICK = {"gammaincinv", "stdtr", "erfinv", "boxcox", "j1", "kv", "spherical_jn", "ellipk", "eval_legendre", "binom"}


@pytest.mark.parametrize(
    ("name", "axes"), [pytest.param(*x.values, id=x.id, marks=() if x.id in QUICK else pytest.mark.slow) for x in CASES]
)
def test_a_row_to_second_order(name, axes):
    check(eagerly, getattr(special, name), axes)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "axes"), [x for x in CASES if x.id in COMPILED])
def test_a_compiled_row_to_second_order(backend, name, axes):
    check(lambda f: jg.jit(f, backend=backend), getattr(special, name), axes)
