import numpy as np
import pytest
from oracles import assert_matches_numpy, eagerly, fetched
from scipy import special

import jitgrad as jg

Z = np.array([0.3 + 0.2j, -2.4 + 1.5j, 1.5 - 0.7j, 13 + 2j])
UNARY = "wofz erf erfc erfi erfcx dawsn ndtr exp1 expi expm1 log1p spence wrightomega"
UNARY += " lambertw psi loggamma gamma rgamma"
FUNCTIONS = {
    **{name: getattr(special, name) for name in UNARY.split()},
    **{
        name: lambda z, name=name: getattr(special, name)(1.3, z)
        for name in ["jv", "yv", "iv", "kv", "kve", "hankel1", "hankel2", "hankel1e", "hankel2e", "h1vp"]
    },
    "hyp1f1": lambda z: special.hyp1f1(0.7, 1.9, z),
    "hyp2f1": lambda z: special.hyp2f1(0.7, 1.4, 1.9, z),
    "lower branch": lambda z: special.lambertw(z, -1),
}


def slope(function):
    """The complex derivative is the conjugate of the gradient of the real part."""
    return lambda z: np.conj(jg.grad(lambda z: function(z).real.sum())(z))


def check(transform, function):
    found = fetched(transform(lambda z: (function(z), slope(function)(z), slope(slope(function))(z)))(Z))
    steps = [(f(Z + 1e-6j) - f(Z - 1e-6j)) / 2e-6j for f in (function, slope(function))]
    np.testing.assert_allclose(found, [function(Z), *steps], 1e-6, 1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_complex_argument_to_second_order(name):
    check(eagerly, FUNCTIONS[name])


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", ["wofz", "hankel1", "lower branch"])
def test_compiled(backend, name):
    check(lambda f: jg.jit(f, backend=backend), FUNCTIONS[name])


def test_dtypes_and_real_arguments():
    def function(x, z):
        return special.wofz(x), special.hankel1(0, x), special.lambertw(x), special.erf(z), special.erf(z.real)

    assert_matches_numpy(eagerly, function, np.array([0.5, 2]), Z.astype(np.complex64))
    assert jg.grad(lambda x: special.lambertw(x).real)(0.0) == 1
