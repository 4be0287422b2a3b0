import itertools
import subprocess
import sys

import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match, first_or_slow
from oracles import eagerly, finite_differences, normal, raises_here
from scipy import fft, fftpack

import jitgrad as jg

NORMS = [None, "ortho", "forward"]


def argument(name, *shape, dtype=np.float64):
    return normal(*shape, dtype=dtype if name.startswith(("rfft", "ihfft")) else np.result_type(dtype, 1j))


@pytest.mark.parametrize("library", [np.fft, fft], ids=["numpy", "scipy"])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_every_transform_with_every_option(library, name):
    x = argument(name, 3, 6, 5)
    for (n, axis), norm in zip(itertools.product([None, 1, 4, 9, 14], [1, -1]), itertools.cycle(NORMS)):
        assert_values_match(eagerly, lambda x: getattr(library, name)(x, n, axis, norm), x)  # noqa: B023
    for function in (getattr(library, name + suffix, None) for suffix in "2n"):
        for options in [{}, {"axes": (2, 0), "norm": "ortho"}, {"s": (4, 7), "axes": (0, 1)}] if function else ():
            assert_values_match(eagerly, lambda x: function(x, **options), x)  # noqa: B023
    assert_values_match(eagerly, getattr(library, name), argument(name, 7, dtype=np.float32), tolerance=1e-5)
    assert_values_match(eagerly, getattr(library, name), np.arange(6))
    assert_values_match(eagerly, getattr(library, name), np.zeros((0, 4)))


@pytest.mark.parametrize("name", ["dct", "dst", "idct", "idst"])
@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_cosine_and_sine_transforms(name, number):
    def transforms(x):
        found = [getattr(fft, name)(x, number, n, 0, norm) for n, norm in zip([None, 3, 8], NORMS)]
        found += [getattr(fft, name)(x, number, norm=norm, orthogonalize=norm != "ortho") for norm in NORMS]
        found += [getattr(fftpack, name)(x, number, norm=norm) for norm in NORMS]
        return found, getattr(fft, name + "n")(x + 1j * x**2, number, norm="ortho")

    assert_values_match(eagerly, transforms, normal(5, 2))


CASES = {
    "fft2": lambda x: abs(np.fft.fftshift(np.fft.fft2(np.exp(1j * x)))),
    "real": lambda x: fft.irfft(fft.rfft(x, 12) ** 2, 9) / 50,
    "realn": lambda x: np.fft.irfftn(np.fft.rfftn(x) * x[:, :4], x.shape, (0, 1)),
    "round trips": lambda x: np.fft.irfft2(np.fft.rfft2(np.fft.irfft(np.fft.rfft(x)))) * np.fft.ifftn(np.fft.fftn(x)),
    "inverse": lambda x: np.fft.ifft2(x, norm="ortho"),
    "hermitian": lambda x: np.fft.ihfft(np.fft.hfft(x * (1 + 2j), axis=0) ** 2 / 9, 3),
    "dct": lambda x: fft.idstn(fft.dct(x, 4) ** 2, 1),
    "shifts": lambda x: (np.fft.ifftshift(x, 1), fft.fftshift(x), fft.ifftshift([x[0], x[1]], axes=(0,))),
    "frequencies": lambda x: [f(6, x[0, 0]) for f in (np.fft.fftfreq, np.fft.rfftfreq, fft.fftfreq, fft.rfftfreq)],
    "fftpack": lambda x: fftpack.ifft(fftpack.fft2(x, (3, 8)), 5),
}


@pytest.mark.sampled(every=10)
@pytest.mark.parametrize("name", CASES)
def test_values(transform, name):
    assert_values_match(transform, CASES[name], normal(5, 6))


@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_derivatives(name):
    assert_derivatives_match(eagerly, CASES[name], normal(5, 6))


@pytest.mark.slow
def test_a_transform_in_a_native_loop(backend):
    def evolved(x):
        wave = x + 0j
        for _ in range(60):
            wave = np.fft.ifft(np.exp(-0.1j * np.fft.fftfreq(8) ** 2) * np.fft.fft(wave * np.exp(0.01j * abs(wave))))
        return (wave.real * x).sum()

    x = normal(8)
    found = jg.jit(jg.grad(evolved), backend)(x)
    np.testing.assert_allclose(found, finite_differences(evolved, x)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: np.fft.fft(x, 0), ValueError, "number of data points"),
        (lambda x: np.fft.fft(x, norm="unit"), ValueError, "norm must be"),
        (lambda x: np.fft.rfft(x * 1j), TypeError, "cannot take complex128"),
        (lambda x: fft.fft(x, plan=1), jg.TraceError, "plan"),
    ],
)
def test_bad_arguments(function, kind, message):
    with raises_here(kind, message):
        eagerly(function)(normal(4))


@pytest.mark.slow
def test_numpys_transform_does_not_import_scipy():
    """SciPy's transforms are then found in a process that has met no other function of their package."""
    code = "import sys, numpy as np, jitgrad as jg; jg.grad(lambda x: np.fft.fft(x).real.sum())(np.ones(4))"
    later = "import scipy.fft as f, jitgrad.follow.calls as c; jg.grad(lambda x: c.callee(f.dct)(x).sum())(np.ones(4))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'scipy' not in sys.modules; {later}"], check=True)


def test_an_axis_may_repeat():
    assert_values_match(eagerly, lambda x: np.fft.irfftn(x, (3, 5, 6), (0, 0, 1)), normal(4, 4))
