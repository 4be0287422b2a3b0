"""Complex numbers in Python's own code, in loops and transforms, and as state."""

import cmath

import numpy as np
import pytest
from oracles import assert_matches_numpy, assert_same, fetched, finite_differences, normal

import jitgrad as jg
from jitgrad import nn, optim

Z, X = normal(20, dtype=complex), normal(20, seed=1)
A = normal(20, 20, dtype=complex)


def rolled_loop(z, x):
    total, out = 0, np.zeros(len(z), complex)
    for i in range(len(z)):
        total = 0.5 * total + z[i] * cmath.exp(1j * x[i])
        out[i] = total if x[i] > 0 else 1j
    return out, total


def iteration(z, x):
    w, steps = z[0] / 8, 0
    while abs(w) < 2 and steps < 30:
        w, steps = w * w + complex(0.4, x[0] / 4), steps + 1
    return w


def scanned(z, x):
    last, stacked = jg.scan(lambda c, row: (np.tanh(c / 2 + row[0] * row[1]), c * 1j), 0.0, (z / 4, x))
    return (
        last,
        stacked,
        jg.cond(x[0] > 0, lambda: z * z, lambda: z.conj()),
        jg.cond(x[1] > 9, lambda: z[0], lambda: 1.0),
    )


def mapped(z, x):
    return jg.vmap(lambda row, s: np.vdot(row, z) * np.sqrt(s + 0j) + row.prod())(A / 2, x), jg.checkpoint(np.sin)(z)


def python_numbers(z, x):
    c, r = complex(z[0]), float(x[0])
    found = [f(c) for f in (cmath.sqrt, cmath.log, cmath.acos, cmath.tanh, cmath.phase, abs)]
    found += [*cmath.polar(c), cmath.rect(r, c.imag), cmath.log(c, 3), cmath.sqrt(-r * r), c.conjugate() ** 2 / r]
    assert isinstance(c, complex) and isinstance(c.real, float) and not cmath.isnan(c) and cmath.isclose(c, c)
    return np.array(found), np.array([[r, 1j * r], [z[1].item(), 0]]), sum(z), complex(r, c), np.complex128(r)


def views(z, x):
    out, pairs = np.empty(20, complex), x.copy()
    out.real, out.imag = x, 2 * x
    out.imag[::2] += z.real[1::2]
    pairs.view(complex)[1] = z[0]
    return out, pairs, x.view(complex) * z[:10], z.view(float) * 2, jg.ravel({"z": z})[1](np.tile(x, 2))["z"]


def signals(z, x):
    return np.convolve(z, z[::-1]), np.correlate(x, z, "same"), np.interp(x, np.arange(20), z), np.sort(z), z.max()


PROGRAMS = [rolled_loop, iteration, scanned, mapped, python_numbers, views, signals]


@pytest.mark.sampled(every=len(PROGRAMS))
@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_give_numpys_values_and_their_gradients(transform, program, monkeypatch):
    monkeypatch.setattr("jitgrad.follow.loops.FEWEST_OPERATIONS", 0)

    def loss(z, x):
        results = program(z, x)
        return sum(np.sum(np.cos(y / 9) * (1 + 2j)).real for y in (results if type(results) is tuple else [results]))

    value, gradients = transform(jg.value_and_grad(loss, (0, 1)))(Z, X)
    assert_same(value, loss(Z, X), 1e-12)
    assert_same(gradients, finite_differences(loss, Z, X), 1e-5)


def test_a_loop_over_complex_numbers_stays_a_loop():
    assert any(
        "jump" in str(x)
        for x in jg.jit(rolled_loop, backend="numpy").program(np.tile(Z, 9), np.tile(X, 9)).instructions
    )


def test_python_numbers_take_the_precision_of_arrays(transform):
    assert_matches_numpy(transform, lambda c, x: (c * x, c.real * x, abs(c) * x), 1 + 2j, X.astype(np.float32))


def test_cmath_raises_what_python_does(backend):
    with pytest.raises(ValueError, match="domain"):
        fetched(jg.jit(lambda c: cmath.log(c), backend=backend)(0j))
    with pytest.raises(OverflowError):
        fetched(jg.jit(lambda c: cmath.exp(c), backend=backend)(1000 + 1j))


def test_arguments_and_captured_arrays_are_read_on_each_call(backend):
    table = A.copy()
    function = jg.jit(lambda z, c: (c * (table[:, ::2] @ z), (table * c).sum(), z), backend=backend)
    for z, c in [(Z[:10], 2j), (Z[::2], 1 - 1j), (Z[10:], np.complex128(3j)), (Z[10:], np.complex128(1j))]:
        table[0] *= 1j
        assert_same(function(z, c), (c * (table[:, ::2] @ z), (table * c).sum(), z), 1e-12)


def test_derivatives_of_each_mode_and_order():
    jg.check_grads(lambda z, x: (np.log(z * x) * abs(z), A[:3, :3] @ z.conj(), np.angle(z)), (Z[:3], X[:3]))
    with pytest.raises(AssertionError, match="is wrong"):
        jg.check_grads(jg.custom_gradient(lambda z: (z * z, lambda dy: 2 * z * dy)), (Z,))
    jg.check_grads(jg.custom_gradient(lambda z: (z * z, lambda dy: 2 * z.conj() * dy)), (Z,))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_jacobians(mode):
    z, x = Z[:3], X[:3]
    assert_same(jg.jacobian(lambda x: np.exp(1j * x), mode=mode)(x), np.diag(1j * np.exp(1j * x)))
    assert_same(jg.jacobian(lambda z: abs(z) ** 2, mode=mode)(z), np.diag(2 * z))
    assert_same(jg.jacobian(lambda z: A[:2, :3] @ np.sin(z), mode=mode)(z), A[:2, :3] * np.cos(z))
    with pytest.raises(ValueError, match="not holomorphic"):
        jg.jacobian(lambda z: z * z.conj(), mode=mode)(z)


def test_hessians():
    assert_same(jg.hessian(lambda z: (z**3).sum())(Z[:3]), np.diag(6 * Z[:3]))
    assert_same(jg.hessian(lambda x: abs(x[0] + 2j * x[1]) ** 2)(np.zeros(2)), np.diag([2.0, 8]))
    assert_same(jg.hvp(lambda z: (z.real**2).sum())(Z, Z), 2 * Z.real + 0j)


def test_the_phase_and_size_of_zero_have_no_gradient():
    assert_same(jg.grad(lambda z: np.angle(z) + abs(z))(0j), np.complex128(0))


def test_the_tape_watches_complex_values():
    weight = jg.Variable(Z)
    with jg.GradientTape() as tape:
        loss = (abs(weight - 1j) ** 2).sum()
    assert_same(tape.gradient(loss, weight), 2 * (Z - 1j))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5}),
        ("Adagrad", {"initial_accumulator_value": 0.3}),
    ],
)
def test_optimizers_take_pytorchs_steps(torch, name, options):
    ours, theirs = nn.Parameter(Z), torch.tensor(Z, requires_grad=True)
    optimizer = getattr(optim, name)([ours], lr=0.01, clip_norm=30, **options)
    reference = getattr(torch.optim, name)([theirs], lr=0.01, **options)
    step = jg.jit(
        lambda: optimizer.apply_gradients(optimizer.compute_gradients(lambda: abs(A @ ours).sum())), backend="numpy"
    )
    for _ in range(5):
        step()
        reference.zero_grad()
        abs(torch.tensor(A) @ theirs).sum().backward()
        torch.nn.utils.clip_grad_norm_([theirs], 30)
        reference.step()
    assert_same(ours.numpy(), theirs.detach().numpy(), 1e-10)


def test_variables_change_in_place(backend):
    state = jg.Variable(Z.astype(np.complex64))

    @jg.jit(backend=backend)
    def step():
        state.assign(state[::-1] * 1j)
        state.imag += 1

    step()
    state.real = 2 * state.real
    assert_same(state.numpy(), (-2 * Z.imag + 1j * (Z.real + 1))[::-1].astype(np.complex64))


def test_checkpoints_hold_complex_values(tmp_path):
    values = {"double": A.T, "single": Z.astype(np.complex64), "scalar": Z[0], "python": 1 - 2j, "empty": Z[:0]}
    jg.save(tmp_path / "values.safetensors", values)
    loaded = jg.load(tmp_path / "values.safetensors")
    assert_same(loaded, values, 0)
    assert [type(x) for x in loaded.values()] == [type(x) for x in values.values()]
