import numpy as np
import pytest
from library_cases import assert_derivatives_match, assert_values_match, first_or_slow
from oracles import assert_same, eagerly, normal, raises_here
from scipy import interpolate
from scipy.interpolate import CubicSpline, RegularGridInterpolator, interp1d

import jitgrad as jg

X = normal(4, 7)
KNOTS, VALUES = np.cumsum(0.5 + X[0] ** 2) - 3, normal(7)
KINDS = ["linear", "nearest", "nearest-up", "previous", "next", "zero", "slinear", "quadratic", "cubic", 4]
ENDS = ["not-a-knot", "natural", "clamped", ((2, 0.5), "not-a-knot"), ((1, -1.0), (2, 2.0))]
OUTSIDE = [
    CubicSpline(KNOTS, X, axis=1),
    interpolate.PchipInterpolator(KNOTS, VALUES, extrapolate=False),
    interpolate.Akima1DInterpolator(KNOTS, VALUES),
    interpolate.make_interp_spline(KNOTS, X.T, 2),
    interpolate.UnivariateSpline(KNOTS, VALUES, s=1, ext="const"),
    *(interp1d(KNOTS, X, kind, fill_value="extrapolate") for kind in ("linear", "previous", "cubic")),
    interp1d(KNOTS, VALUES, bounds_error=False, fill_value=(-1, 1)),
]
GRID = RegularGridInterpolator((KNOTS[:4], KNOTS[::-1]), X, bounds_error=False, fill_value=None)


def knots(x):
    return np.cumsum(0.5 + x[0] ** 2) - 3


def calculus(x):
    spline = CubicSpline(knots(x), x[1])
    return spline(x[2], 1), spline.derivative(2)(x[2]), spline.antiderivative()(x[3]), spline.integrate(x[2, 0], 1)


def periodic(x):
    spline = CubicSpline(knots(x), np.append(x[1, :6], x[1, 0]), bc_type="periodic")
    return spline(9 * x[2]), spline.integrate(9 * x[3, 0], 20)


def b_spline(x):
    spline = interpolate.BSpline(np.pad(knots(x), 2, "edge"), np.append(x[1], 1), 2)
    return spline(x[2]), spline(x[2], 1), spline.derivative()(x[3]), interpolate.splev(x[2], spline.tck, 2, ext=1)


CASES = {
    "hermite": lambda x: interpolate.CubicHermiteSpline(KNOTS, x[0], x[1], extrapolate=False)(4 * x[2]),
    "cubic": lambda x: CubicSpline(knots(x), x[1:3], axis=1)(x[2:]),
    "calculus": calculus,
    "periodic": periodic,
    "pchip": lambda x: interpolate.PchipInterpolator(knots(x), x[1:].T)(x[3]) / 9,
    "ppoly": lambda x: interpolate.PPoly(x[:3, :6], KNOTS[::-1])(x[3]),
    "b-spline": b_spline,
    "fitpack": lambda x: interpolate.InterpolatedUnivariateSpline(KNOTS, x[0], k=2, ext=3)(5 * x[1]),
    "splrep": lambda x: (interpolate.splrep(knots(x), x[1])[:2], interpolate.UnivariateSpline(KNOTS, x[0], s=0)(x[1])),
    "pchip_interpolate": lambda x: interpolate.pchip_interpolate(KNOTS, x[0], x[1], [0, 1]),
    "unsorted": lambda x: interp1d(x[0], x[1:], fill_value=x[1:, 0], bounds_error=False)(x[2]),
    "interp1d cubic": lambda x: interp1d(knots(x), x[1], "cubic")(x[2] / 9),
    "scalar query": lambda x: (interp1d(KNOTS, x[0])(0.3), CubicSpline(KNOTS, x[0])(0.3)),
    "made outside": lambda x: [f(2 * x[1:3]) / 9 for f in OUTSIDE],
    "methods outside": lambda x: (
        OUTSIDE[0].derivative()(x[0]),
        OUTSIDE[0].integrate(x[0, 0], 1),
        OUTSIDE[0](0.5) * x[0, 0],
    ),
    "grid": lambda x: RegularGridInterpolator((KNOTS[:4], knots(x)), x, bounds_error=False, fill_value=1)((x[1], x[2])),
    "grid outside": lambda x: (GRID(x[:2].T), GRID(x[0, :2]), GRID((x[1], 0.5), "nearest")),
    "interpn": lambda x: interpolate.interpn([KNOTS[:4]], x, [[KNOTS[1] + 0.1]]),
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


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fill", ["extrapolate", (-1, 1)])
def test_every_kind_at_between_and_beyond_the_knots(kind, fill):
    places = np.concatenate([KNOTS, KNOTS[1:] / 2 + KNOTS[:-1] / 2, KNOTS[[0, -1]] + [-1, 1]])
    options = {"kind": kind, "fill_value": fill, "bounds_error": False}
    assert_values_match(eagerly, lambda x, y, at: interp1d(x, y, **options)(at), KNOTS, VALUES, places)
    assert_values_match(eagerly, interp1d(KNOTS, X, **options).__call__, places)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_every_end_with_few_knots(count):
    def splines(x, y):
        found = [CubicSpline(x, y, bc_type=ends).c for ends in ENDS]
        closed = np.append(y[:-1], y[0])
        return found, CubicSpline(x, closed, bc_type="periodic").c, interpolate.PchipInterpolator(x, y).c

    assert_values_match(eagerly, splines, KNOTS[:count], VALUES[:count])


@pytest.mark.parametrize("kind", ["linear", "nearest", "cubic"])
def test_float32(kind):
    arrays = (x.astype(np.float32) for x in (KNOTS, VALUES, KNOTS[1:] - 0.2))
    assert_values_match(eagerly, lambda x, y, at: interp1d(x, y, kind)(at), *arrays, tolerance=1e-5)


def test_a_change_to_an_outside_spline_is_seen():
    spline = CubicSpline(KNOTS, VALUES)
    compiled = jg.jit(lambda x: spline(x), "numpy")
    compiled(X)
    spline.c[-1] += 1
    assert_same(compiled(X), spline(X), 1e-12)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: interp1d(KNOTS, VALUES)(x + 100), ValueError, "outside the interpolation range"),
        (lambda x: CubicSpline(x[0], x[1])(0.0), ValueError, "strictly increasing"),
        (lambda x: CubicSpline(KNOTS, x)(0.0), ValueError, "a value for each"),
        (lambda x: GRID(x[:2].T, "pchip"), jg.TraceError, "method='pchip'"),
    ],
)
def test_bad_arguments(function, kind, message):
    with raises_here(kind, message):
        jg.jit(function, "numpy")(X)


def test_a_constant_extension_extrapolates_derivatives():
    tck = interpolate.splrep(KNOTS, X[0])
    assert_values_match(eagerly, lambda x: interpolate.splev(x, tck, 1, ext=3), KNOTS[[0, -1]] + [-1, 1])


def test_coefficients_are_kept_and_shared_as_in_scipy():
    def changed(x):
        c, cubic, line = x[0].copy(), CubicSpline(KNOTS, x[1]), interp1d(KNOTS, x[2])
        spline = interpolate.BSpline(np.arange(9.0), c, 2)
        c *= 2
        cubic.derivative(0).c[...] = 0
        line.y = x[3]
        return spline(3.3), spline.c, spline.derivative().c, cubic(KNOTS[1:3]), line(KNOTS[1:3])

    assert_values_match(eagerly, changed, X)
