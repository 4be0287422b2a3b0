"""Functions that run as SciPy's own Python, or as a few lines on top of other forms."""

import numpy as np
import pytest
from library_cases import assert_values_match, first_or_slow
from optree import tree_leaves
from oracles import assert_slopes, eagerly, normal
from scipy import integrate, interpolate, linalg, ndimage, optimize, signal, sparse, spatial, stats
from scipy.spatial.transform import Rotation

import jitgrad as jg

X, T = 2 + 0.3 * normal(5, 8), np.linspace(0, 2, 8)
SURFACE = interpolate.RectBivariateSpline(T[:5], T, X)


def band(x):
    return np.stack([0.2 * x[0], x[1]])


def system(x):
    return x[0, :2], [1, x[1, 0], x[1, 1]]


def turn(x):
    return Rotation.from_rotvec(0.3 * x[0, :3])


CASES = {
    "butter": lambda x: (signal.butter(3, x[0, 0] / 9), signal.cheby1(2, x[0, 1], 0.3), signal.firwin(5, x[0, 0] / 9)),
    "freqz": lambda x: (
        signal.freqz(x[0], x[1, :1], 6),
        signal.freqs(*system(x), T),
        signal.sosfreqz(x[:2, :6] / x[:2, 3:4], 4),
    ),
    "zpk": lambda x: (
        signal.zpk2tf(x[0, :2], x[1, :3], x[2, 0]),
        signal.freqz_zpk(x[0], x[1], 2, 4),
        signal.freqs_zpk(x[0], -x[1], 2, T),
    ),
    "spectra": lambda x: (signal.welch(x, nperseg=4), signal.periodogram(x), signal.csd(x[0], x[1], nperseg=4)),
    "coherence": lambda x: (signal.coherence(x[0], x[1], nperseg=4), signal.lombscargle(T, x[0], x[1])),
    "stft": lambda x: (signal.istft(signal.stft(x, nperseg=4)[2] ** 2), signal.spectrogram(x, nperseg=4)),
    "resample": lambda x: (signal.resample(x, 7), signal.resample_poly(x, 3, 2), signal.upfirdn(x[0], x, 2, 3)),
    "decimate": lambda x: signal.decimate(x.ravel(), 2),
    "filters": lambda x: (
        signal.medfilt(x),
        signal.wiener(x),
        signal.deconvolve(x[0], x[1, :3]),
        signal.lfiltic(*system(x), x[2]),
    ),
    "responses": lambda x: (
        signal.lsim(system(x), x[2], T),
        signal.step(system(x), T=T),
        signal.impulse(system(x), T=T),
    ),
    "bode": lambda x: (signal.bode(system(x), T + 1), signal.freqresp(signal.TransferFunction(*system(x)), T)),
    "state space": lambda x: (signal.ss2tf(*signal.tf2ss(*system(x))), signal.cont2discrete(system(x), 0.1)),
    "methods": lambda x: (signal.lti(*system(x)).bode(T + 1), signal.lti(*system(x)).output(x[2], T)),
    "dlsim": lambda x: signal.dlsim((*system(x), 0.1), x[3]),
    "circular": lambda x: (stats.circmean(x), stats.circstd(x), stats.circvar(x, axis=0)),
    "spreads": lambda x: (stats.gstd(x), stats.iqr(x), stats.median_abs_deviation(x), stats.sem(x), stats.variation(x)),
    "means": lambda x: (stats.hmean(x), stats.moment(x, 3), stats.trim_mean(x, 0.2), tuple(stats.describe(x))[1:]),
    "tests": lambda x: [
        tuple(f(x[0], x[1])) for f in (stats.ttest_ind, stats.ttest_rel, stats.pearsonr, stats.linregress)
    ],
    "one sample": lambda x: (*stats.ttest_1samp(x, 2), *stats.chisquare(x)),
    "distances": lambda x: [
        f(x[0], x[1]) for f in (stats.energy_distance, stats.wasserstein_distance, spatial.distance.jensenshannon)
    ],
    "transforms": lambda x: (stats.boxcox(x[0], x[1, 0]), stats.yeojohnson(x[0] - 2, x[1, 0]), stats.zmap(x[0], x[1])),
    "structured": lambda x: (
        linalg.convolution_matrix(x[0], 3),
        linalg.leslie(x[0], x[1, 1:]),
        linalg.matmul_toeplitz(x[0], x[1]),
    ),
    "circulant": lambda x: (linalg.solve_circulant(x[0], x[1]), linalg.subspace_angles(x[:, :2], x[:, 2:4])),
    "expm_frechet": lambda x: linalg.expm_frechet(x[:3, :3] / 5, x[:3, 3:6]),
    "banded": lambda x: linalg.cho_solve_banded((linalg.cholesky_banded(band(x)), False), x[2]),
    "lower band": lambda x: linalg.cho_solve_banded((linalg.cholesky_banded(band(x)[::-1], lower=True), True), x.T),
    "sparse inverse": lambda x: [
        f(sparse.csc_array(x[:, :5] - 2)).toarray() for f in (sparse.linalg.inv, sparse.linalg.expm)
    ],
    "expm_multiply": lambda x: sparse.linalg.expm_multiply(sparse.diags_array([x[0, 1:], -x[1]], offsets=[1, 0]), x[2]),
    "sampled integrals": lambda x: (integrate.cumulative_simpson(x, x=T), integrate.romb(x, axis=0)),
    "rosen": lambda x: (optimize.rosen(x[0]), optimize.rosen_der(x[0]), optimize.rosen_hess(x[0])),
    "Rbf": lambda x: interpolate.Rbf(T, x[0])(x[1] / 2),
    "surface": lambda x: interpolate.RectBivariateSpline(T[:5], T, x, ky=2)(T / 2, T[1:4], dx=1),
    "plain surface": lambda x: SURFACE.ev(x[0] / 2, x[1] - 1),
    "ranks": lambda x: [
        f(x, (2, 3), origin=(0, 1)) for f in (ndimage.maximum_filter, ndimage.minimum_filter, ndimage.median_filter)
    ],
    "footprint": lambda x: ndimage.rank_filter(x, -2, footprint=np.eye(3), mode="constant"),
    "gaussians": lambda x: (
        ndimage.center_of_mass(x),
        ndimage.gaussian_gradient_magnitude(x, 1),
        ndimage.gaussian_laplace(x, 1),
    ),
    "warps": lambda x: (
        ndimage.rotate(x, 20, order=1),
        ndimage.zoom(x, (1.4, 0.8)),
        ndimage.affine_transform(X, x[:2, :3] / 7),
    ),
    "procrustes": lambda x: spatial.procrustes(x[:, :2], x[:, 2:4]),
    "rotation": lambda x: ((turn(x) * Rotation.from_quat(x[1, :4]).inv()).apply(x[:, :3]), turn(x).magnitude()),
    "angles": lambda x: (Rotation.from_euler("xyz", x[:, :3] / 3)[1:].mean().as_matrix(), turn(x).as_euler("ZYX")),
    "rotation matrix": lambda x: Rotation.from_matrix(turn(x).as_matrix() + x[:3, :3] - X[:3, :3]).as_rotvec(),
}

# Each function with a point at which SciPy takes a shortcut.
SHORTCUTS = {
    "a first coefficient of one": (lambda x: signal.lfiltic([1, 2], x, [0.5], [0.3]), [1, 0.4]),
    "a border of zero": (lambda x: signal.resample_poly(T, 2, 3, cval=x[0]), [0]),
    "a repeated pole": (lambda x: signal.bode((x[:2], x[2:]), T + 1), [0, 1, 1, 2, 1]),
    "no feedthrough": (lambda x: signal.freqresp(([[-3, x[0]], [1, 0]], [[1], [0]], [[0, 1]], x[1:]), T), [-1, 0]),
    "tied samples": (lambda x: stats.wasserstein_distance(x[:3], T + 3, x[3:]), [1, 1, 2, 1, 2, 3]),
    "a unit exponent": (lambda x: [(Rotation.from_quat(-X[0, :4]) ** n).as_matrix() for n in x], [1, 0, -1]),
    "a plain rotation": (lambda x: Rotation.from_quat(X[:3, :4]).mean(x).apply(x), [1, 1, 1]),
    "a complex root that is real": (
        lambda x: signal.zpk2tf([x[0] + 1j * x[1]], [x[2] + 1j * x[3], 1 - 1j], 2),
        [0.5, 0, 1, 1],
    ),
    "rows of zeros": (lambda x: signal.zpk2tf([[x[0] + 1j * x[1]], [x[0]]], [1, 2], 3), [0.5, 0]),
    "np.poly": (lambda x: (np.poly([x[0] + 1j * x[1], 2]), np.poly(np.diag([x[0] + 1j * x[1], 2]))), [0.5, 0]),
    "a traced window": (lambda x: (signal.welch(T, x[0], x), signal.firwin(9, 0.3, width=x[3])), [1, 1, 1, 0.5]),
}


def loss_of(function):
    def loss(x):
        parts = [y for whole in tree_leaves(function(x)) for y in (np.real(whole), np.imag(whole))]
        return sum(np.sum(y * normal(*np.shape(y))) for y in parts)

    return loss


@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_values_and_slopes(name):
    assert_values_match(eagerly, CASES[name], X, tolerance=1e-9)
    loss = loss_of(CASES[name])
    assert_slopes([jg.grad(loss)(X)], loss, X)


@pytest.mark.filterwarnings("ignore::scipy.signal.BadCoefficients")
@pytest.mark.parametrize("name", SHORTCUTS)
def test_a_shortcut_loses_no_gradient(name):
    if name in ("a unit exponent", "a plain rotation"):
        pytest.importorskip("scipy.spatial.transform._rotation_xp")
    function, x = SHORTCUTS[name][0], np.array(SHORTCUTS[name][1], float)
    assert_values_match(eagerly, function, x, tolerance=1e-9)
    gradient = jg.grad(loss := loss_of(function))
    assert_slopes([gradient(x)], loss, x)
    assert_slopes([jg.jit(gradient, "numpy")(x)], loss, x)


def test_roots_that_stay_conjugate_give_real_coefficients():
    def loss(x):
        b, a = signal.zpk2tf([0j], x[0] * np.exp(1j * x[1] * np.array([1, -1])), 1)
        return signal.lfilter(b, a, T).sum() + signal.lfilter(*signal.butter(3, x[0]), T).sum()

    assert_slopes([jg.jit(jg.grad(loss), "numpy")(X[0, :2] / 3)], loss, X[0, :2] / 3)


@pytest.mark.parametrize("start", [0.0, 0.3])
def test_a_simulation_has_a_gradient_for_its_first_time(start):
    def loss(start):
        return signal.lsim(([[-1, 2.0], [0, -3]], [[1], [2]], [[1, 1]], 0), X[0], start + T, [1, 2])[1].sum()

    expected = (4 * loss(start + 1e-5) - loss(start + 2e-5) - 3 * loss(start)) / 2e-5  # no time is negative
    np.testing.assert_allclose([jg.grad(loss)(start), jg.jit(jg.grad(loss), "numpy")(start)], expected, 1e-6)


def test_an_array_whose_memory_is_cythons_can_be_captured():
    matrix = Rotation.from_quat(X[0, :4]).as_matrix()
    np.testing.assert_array_equal(jg.jit(lambda x: x * matrix, "numpy")(2.0), 2 * matrix)


def test_a_differentiated_denominator_keeps_its_degree():
    with pytest.raises(ValueError, match="cannot begin with zero"):
        jg.grad(lambda a: signal.bode(([1], a), T)[1].sum())(np.array([0.0, 1, 1]))


@pytest.mark.parametrize("name", first_or_slow(CASES))
def test_a_trace_serves_other_values(name):
    compiled = jg.jit(CASES[name], "numpy")
    for x in X, X + 0.01 * normal(5, 8, seed=1):
        assert_values_match(lambda _: compiled, CASES[name], x, tolerance=1e-9)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: stats.zscore(x + 1j), "complex numbers"), (lambda x: linalg.companion(x), "first coefficient")],
)
def test_what_would_be_wrong_is_refused(function, message):
    with pytest.raises((jg.TraceError, ValueError), match=message):
        eagerly(function)(T)


@pytest.mark.filterwarnings("ignore:Method BFGS cannot handle bounds")
def test_bounds_that_the_method_ignores_hold_nothing():
    def lowest(a):
        return optimize.minimize(lambda x: (x[0] - a) ** 2, [0.0], method="BFGS", bounds=[(-1, 0.999)]).x[0]

    np.testing.assert_allclose(jg.grad(lowest)(1.0), 1)
