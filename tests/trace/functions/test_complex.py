"""Complex arrays give NumPy's values, and gradients that agree with finite differences."""

import itertools

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, eagerly, finite_differences, normal

import jitgrad as jg
from jitgrad.system import WINDOWS

Z, W, X = normal(3, 4, dtype=complex), normal(3, 4, dtype=complex, seed=1), normal(3, 4, seed=2)
ANALYTIC = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh"
ANALYTIC = [*ANALYTIC.split(), "arctanh", "square", "reciprocal"]
SMOOTH = [
    *(f"np.{name}(z)" for name in (*ANALYTIC, "conj", "real", "imag", "angle", "abs", "sign", "negative")),
    "z + w - x, z * w, x * z, z / w, x / z, z / x, 2j * x, (1 + 2j) / z",
    "z**w, z**3, z**-2, z**0.5, z**1.7, z**1j, 2**z, x**z",
    "np.exp(1j * x), abs(z) ** 2, z.conj() * z, np.sinc(z), np.angle(z, deg=True)",
    "z.sum(), z.mean(0), z.prod(), z.prod(1), z.var(), z.std(0), np.trace(z)",
    "z.cumsum(1), z.cumprod(0), z.cumprod(), np.diff(z)",
    "z @ w.T, x @ z.T, z.T @ x, z[0] @ w[1], np.vdot(z, w), np.vecdot(z, w), np.outer(z[0], w[0]), np.kron(z, w)",
    "np.einsum('ij,kj,kl->il', z, w, x), np.tensordot(z, w, (0, 0)), np.linalg.matrix_power(z[:, :3], 3)",
    "np.linalg.norm(z), np.linalg.norm(z, 1), np.linalg.norm(z[0], 3), np.linalg.norm(z, np.inf, axis=1)",
    "z[1:, ::-2], z[[0, 0, 2]], np.where(x > 0, z, 1j), np.concatenate([z, x]), np.roll(z, 1), np.pad(z, 1)",
    "np.stack([z[0, 0], 1j, x[0, 0]]), x.astype(complex), np.maximum(z, w), np.minimum(z, w)",
    "z.max(), z.min(0), np.sort(z), np.sort_complex(x), np.cov(z), np.corrcoef(z), np.nan_to_num(z), np.median(z)",
    "np.lib.scimath.sqrt(x), np.lib.scimath.log(x), np.lib.scimath.log2(x), np.lib.scimath.log10(x)",
    "np.lib.scimath.arcsin(x), np.lib.scimath.arccos(x), np.lib.scimath.arctanh(x)",
    "np.emath.sqrt(x * x), np.emath.sqrt(z), np.lib.scimath.logn(3, x), np.lib.scimath.power(x, 0.5)",
]
STEPPED = [
    "z == w, z != z, z < w, z >= x, np.isnan(z), np.isinf(z), np.isfinite(z), z.astype(bool), z.any(), z == 0",
    "np.rint(z), np.round(z, 1), np.iscomplex(z), np.isreal(x + 0j), np.iscomplexobj(z), np.isrealobj(z)",
    "np.real_if_close(z), np.real_if_close(x + 1e-20j), np.isclose(z, w), np.allclose(z, z), np.zeros_like(z)",
    "z.astype(np.complex64) * 2j, x.astype(np.float32) * 1j, z.astype(np.complex64) * x",
]


def function_of(source):
    return eval(f"lambda z, w, x: ({source},)")


@pytest.mark.sampled(every=24)
@pytest.mark.parametrize("source", SMOOTH + STEPPED)
def test_values_are_numpys(transform, source):
    function = function_of(source)
    assert_same(transform(function)(Z, W, X), function(Z, W, X), 1e-6 if "64" in source else 1e-13)


@pytest.mark.parametrize("source", SMOOTH)
def test_gradients_agree_with_finite_differences(source):
    def loss(*args):
        return sum(np.sum(y * normal(*y.shape, dtype=complex)).real for y in function_of(source)(*args))

    expected, gradient = finite_differences(loss, Z, W, X), jg.grad(loss, (0, 1, 2))
    assert_same(gradient(Z, W, X), expected, 1e-6)
    assert_same(jg.jit(gradient, backend="numpy")(Z, W, X), expected, 1e-6)


def grid(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal * 64,
        info.tiny,
        1e-20,
        1e-5,
        0.5,
        1,
        1.001,
        2,
        30,
        np.log(info.max) + 0.25,
        1e20,
        info.max,
    ]
    parts = np.array([*sizes, *(-float(x) for x in sizes)], info.dtype)
    return np.array(list(itertools.product(parts, parts))).view(dtype).ravel()


@pytest.mark.sampled(every=24)
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("name", [name for name in (*ANALYTIC, "abs", "angle") if name not in ("exp2", "square")])
def test_branch_cuts_and_extremes_are_numpys(backend, name, dtype):
    z, function, info = grid(dtype), getattr(np, name), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = function(z)
        found, is_finite = np.asarray(jg.jit(function, backend=backend)(z)), np.isfinite(expected)
        if WINDOWS and name == "sqrt":  # there NumPy's own is wrong at the largest numbers, and rough at subnormals
            size = np.maximum(abs(z.real), abs(z.imag))
            is_finite &= (size < info.max) & ((size >= info.tiny) | (size == 0))
        floor = info.eps if name in ("log1p", "expm1") else info.tiny  # NumPy's own lose digits near zero
        is_close = abs(found / 2 - expected / 2) <= 8 * info.eps * abs(expected / 2) + floor
    assert not list(zip(*(x[is_finite & ~is_close] for x in (z, found, expected))))


@pytest.mark.parametrize("name", ["sqrt", "log", "arcsin", "arccos", "arccosh", "arcsinh", "arctan", "arctanh"])
def test_the_gradient_on_a_cut_is_that_of_its_side(name):
    on = np.array([[x, zero] for x in (-2, -0.5, 2) for zero in (0.0, -0.0)])
    on = np.concatenate([on, on[:, ::-1]])
    beside = np.where(on == 0, np.copysign(1e-12, on), on)
    gradient = jg.grad(lambda z: (getattr(np, name)(z) * (1 + 2j)).real.sum())
    assert_same(gradient(on.view(complex)), gradient(beside.view(complex)), 1e-9)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_matrices_and_series_keep_their_meaning(transform):
    pandas = pytest.importorskip("pandas")
    series = pandas.Series([1j, np.nan, 2 - 3j])
    assert_same(jg.jit(lambda s: (s.sum(), s.mean()), backend="numpy")(series), (series.sum(), series.mean()))
    assert_matches_numpy(transform, lambda z: np.asarray(np.matrix(z).H), Z)


@pytest.mark.parametrize("name", ["sqrt", "log", "arccos", "arccosh", "arctanh"])
def test_infinities_give_numpys_values(name):
    z = np.array([[0, np.inf], [-1, -np.inf], [np.inf, np.inf], [-np.inf, np.inf]]).view(complex)
    found, expected = jg.jit(getattr(np, name), backend="numpy")(z), getattr(np, name)(z)
    assert_same(found.view(float), expected.view(float))


@pytest.mark.parametrize("transform", [eagerly, lambda function: jg.jit(function, backend="numpy")])
def test_parts_and_items_are_assigned(transform):
    def function(z, x):
        y, plain = z.copy(), np.zeros(4, complex)
        part = y.imag
        y.real[0] = x[1]
        y.imag *= 2
        y[1].real = 5
        y[2, [0, 3]] = 1j * x[0, :2]
        y[x > 1] = 3j
        np.add.at(y, ([0, 0], [1, 1]), z[1, :2])
        plain[1], plain[2:] = z[0, 0], x[0, :2]
        plain.imag[0] = x[2, 2]
        plain += z[1]
        return y, part, plain

    assert_matches_numpy(transform, function, Z, X)


def test_an_imaginary_part_is_never_dropped_in_silence():
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_same(eagerly(lambda z: z.astype(float))(Z), Z.real)
    with pytest.raises(TypeError, match="real numbers"):
        jg.nn.mse_loss(Z, W)
    with pytest.raises(TypeError, match="no order"):
        eagerly(lambda c: c < 1)(1j)
    with pytest.raises(TypeError, match=r"\.real"):
        jg.grad(lambda z: z.sum())(Z)
    with pytest.raises(ValueError, match="cannot assign complex128"):
        jg.Variable(X).assign(Z)
