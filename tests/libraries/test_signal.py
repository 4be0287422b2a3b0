import itertools

import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match, first_or_slow
from oracles import assert_same, eagerly, normal, raises_here
from scipy import signal

import jitgrad as jg

X, MODES = normal(5, 24), ["full", "same", "valid"]
B, A = signal.butter(3, 0.3)
SECTIONS = signal.butter(3, 0.3, output="sos")

CASES = {
    "lfilter": lambda x: signal.lfilter(x[0, :4], [2, x[1, 0] / 4, x[1, 1] / 4], x),
    "with a state": lambda x: signal.lfilter(x[0, :2], A * (1 + x[1, :4] / 50), x, 0, zi=x[:3]),
    "shorter than its state": lambda x: signal.lfilter(B, A, x[0, :2], zi=x[1, :3]),
    "no feedback": lambda x: signal.lfilter(x[0, :5], 2, x, zi=np.ones((1, 4))),
    "plain signal": lambda x: signal.lfilter([1], [1, -np.tanh(x[0, 0])], np.arange(9)),
    "complex signal": lambda x: signal.lfilter(B, A, x[0] + 1j * x[1]),
    "steady state": lambda x: signal.lfilter_zi(x[0, :2], A * (1 + x[1, :4] / 50)),
    "sosfilt": lambda x: (signal.sosfilt(SECTIONS, x), signal.sosfilt(SECTIONS, x[0], zi=x[1:3, :2])),
    "filtfilt": lambda x: [signal.filtfilt(B * x[0, 0], A, x.T, 0, kind) for kind in ("odd", "even", "constant", None)],
    "sosfiltfilt": lambda x: signal.sosfiltfilt(SECTIONS, x),
    "savgol": lambda x: [signal.savgol_filter(x, n, 2, 1, 0.5, mode=mode) for n, mode in [(7, "interp"), (4, "wrap")]],
    "even savgol": lambda x: signal.savgol_filter(x.T, 6, 3, axis=0),
    "detrend": lambda x: (signal.detrend(x, 0), signal.detrend(x, type="constant")),
    "hilbert": lambda x: (signal.hilbert(x), signal.hilbert(x, 7, 0)),
    "convolve": lambda x: signal.convolve(x, x[:2, :21], "same") / 9,
    "fftconvolve": lambda x: signal.fftconvolve(x, x[:1, :6], "same", axes=1),
    "convolve2d": lambda x: signal.convolve2d(x, x[:3, :2], "same", fillvalue=2.0),
    "complex correlation": lambda x: signal.correlate(x[0] + 1j * x[1], x[2, :4] * (1 + 2j)),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    assert_values_match(eagerly, CASES[name], X)


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_compiled_values(backend, name):
    assert_values_match(lambda f: jg.jit(f, backend), CASES[name], X)


@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_derivatives(name):
    assert_derivatives_match(eagerly, CASES[name], X)


@pytest.mark.parametrize("shapes", [[(6, 7), (3, 4)], [(2, 3), (5, 6)], [(4, 5), (4, 5)], [(5, 4), (1, 2)]])
@pytest.mark.parametrize("mode", MODES)
def test_where_each_convolution_is_centred(shapes, mode):
    def results(x, w):
        found = [f(x, w, mode) for f in (signal.convolve, signal.correlate, signal.fftconvolve)]
        planar = itertools.product((signal.convolve2d, signal.correlate2d), ("fill", "wrap", "symm"))
        return found, signal.correlate(x, w, mode, "fft"), [f(x, w, mode, boundary) for f, boundary in planar]

    assert_values_match(eagerly, results, *(normal(*shape, seed=i) for i, shape in enumerate(shapes)))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_dtypes(dtype):
    def results(x):
        return (
            signal.convolve(x, x[:3]),
            signal.fftconvolve(x, x),
            signal.lfilter(x[:2] / 2, x[2:4] / 2, x),
            signal.lfilter(B, A, x),
        )

    assert_values_match(eagerly, results, np.arange(1, 7, dtype=dtype), tolerance=1e-5)


@pytest.mark.slow
def test_a_batch_of_filters(transform):
    def filtered(pole):
        return signal.lfilter([1], [1, pole, 0.1], X[0])

    poles = np.array([0.3, -0.5, 0.1])
    assert_same(transform(jg.vmap(filtered))(poles), np.stack(list(map(filtered, poles))))


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: signal.filtfilt(B, A, x, method="gust"), jg.TraceError, "method='gust'"),
        (lambda x: signal.lfilter(B, 0 * x[0], x), ValueError, "cannot be zero"),
        (lambda x: signal.lfilter(B, A, x, zi=x), ValueError, "zi must have length 3"),
        (lambda x: signal.convolve(x, x.T, "valid"), ValueError, "must contain"),
    ],
)
def test_bad_arguments(function, kind, message):
    with raises_here(kind, message):
        jg.jit(function, "numpy")(X)
