import numpy as np
import pytest
from isolation import finish, python
from oracles import assert_matches_numpy, assert_same, raises_here
from scipy import special

import jitgrad as jg


def test_a_kernel_calls_scipy_among_its_other_steps():
    function, x = jg.jit(lambda x: (special.gammainc(2.5, x) * x).sum(), backend="cpu"), np.linspace(0, 9, 21)
    assert_same(function(x), (special.gammainc(2.5, x) * x).sum())
    assert len(function.program(x).instructions) == 1


def test_a_cached_kernel_finds_scipy_in_another_process():
    code = """
import sys, numpy as np, scipy.special as sp, jitgrad as jg
x = np.linspace(0.1, 9, 21)
assert np.array_equal(jg.jit(lambda x: sp.gamma(x), backend="cpu")(x), sp.gamma(x))
assert "numba" not in sys.modules
"""
    jg.jit(lambda x: special.gamma(x), backend="cpu")(np.linspace(0.1, 9, 21))
    finish(python("-c", code))


def test_float32_stays_and_integers_become_float64(transform):
    def function(x, n):
        return special.gammainc(2.0, x).astype(x.dtype), special.gamma(x), special.gamma(n), special.fresnel(x)

    assert_matches_numpy(transform, function, np.float32([0.5, 3]), np.arange(1, 3))


def test_a_ufunc_with_no_row_has_a_value(transform):
    x = np.array([[0.2, 0.5], [0.7, 0.9]])
    assert_matches_numpy(transform, lambda x: (special.tklmbda(x.T, 0.3) * 2, special.itairy(x[0, 0])), x)


def test_a_missing_derivative_is_an_error_only_for_whoever_wants_it(transform):
    def function(x, scale):
        return scale * special.tklmbda(0.5, x)

    assert_same(transform(jg.grad(function, 1))(0.2, 3.0), special.tklmbda(0.5, 0.2))
    with raises_here(TypeError, "scipy.special.tklmbda is not available in its argument 2, `lmbda`"):
        transform(jg.grad(function))(0.2, 3.0)


def test_forward_mode_and_vmap(transform):
    a, x = np.array([0.5, 2.0, 7.0]), np.float64(1.5)
    expected = (special.gammainc(a + 1e-6, x) - special.gammainc(a - 1e-6, x)) / 2e-6
    forward = transform(lambda a: jg.jvp(lambda a: special.gammainc(a, x), (a,), (np.ones(3),))[1])(a)
    assert_same([forward, transform(jg.vmap(jg.grad(lambda a: special.gammainc(a, x))))(a)], [expected] * 2, 1e-8)


@pytest.mark.parametrize("name", ["gammainc", "tklmbda"])
def test_inside_a_native_loop(backend, name):
    function = getattr(special, name)

    def iterated(x):
        for _ in range(300):
            x = 0.5 + function(0.7, x)
        return x

    assert_same(jg.jit(iterated, backend=backend)(np.float64(0.3)), iterated(0.3))
