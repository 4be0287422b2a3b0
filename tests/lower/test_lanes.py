"""Arrays with short axes are split into parts. The NumPy backend runs most cases, as it has nothing to compile."""

import functools

import numpy as np
import pytest
import scipy.linalg
from lower.checker import checked
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad.backends import numpy as numpy_backend
from jitgrad.compiled import traces
from jitgrad.lower.lanes.grids import regridded
from jitgrad.lower.program import Check, Fused

ITEMS = 19


@pytest.fixture
def split(monkeypatch):
    """`jit` for the NumPy backend, with the CPU's splitting."""
    monkeypatch.setattr(numpy_backend, "TUNING", numpy_backend.TUNING._replace(splits_short_axes=True))
    return functools.partial(jg.jit, backend="numpy")


def drawn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def with_gradient(function):
    def both(x):
        y, pull = jg.vjp(function, x)
        return y, pull(np.cos(y))[0]

    return both


def assigned(x):
    y = x.copy()
    y[..., 0] = np.sin(x[..., -1])
    y[..., -1] += x[..., 0]
    return y


def put(x):
    y = x.copy()
    np.put_along_axis(y, x.argmin(-1, keepdims=True), x[..., :1] * 2, -1)
    return y


def rows(x):
    return np.arange(2 * len(x)).reshape(-1, 2) * 7 % len(x) - 2


STEPS = [
    np.tanh,
    assigned,
    put,
    lambda x: x.astype(np.float32).astype(float).round(1) + x,
    lambda x: x * x.sum(-1, keepdims=True) / 4,
    lambda x: x - x.mean(0),
    lambda x: x - x.max((0, -1), keepdims=True),
    lambda x: x / (1 + (x * x).sum()) ** 0.1,
    lambda x: np.tanh(x).prod(-1),
    lambda x: x.min(1),
    lambda x: np.where((x > 0).any(-1, keepdims=True), x, x[..., ::-1]),
    lambda x: x[..., 1:],
    lambda x: x[:, ::2],
    lambda x: x[1:] - x[:-1],
    lambda x: x[::-1] * x[3],
    lambda x: np.roll(x, 1, -1) + np.roll(x, 1, 0),
    lambda x: x[..., [-1, 0, 0]],
    lambda x: np.take_along_axis(x, np.argsort(x, -1)[..., 1:], -1),
    lambda x: np.sort(x, 1),
    lambda x: np.cumsum(x, -1) + np.cumprod(np.tanh(x), 1),
    lambda x: x[rows(x)],
    lambda x: x[rows(x)[:, 0]] * x,
    lambda x: np.swapaxes(x, 1, -1),
    lambda x: np.sin(x.T).T,
    lambda x: np.stack([x[..., 0], x[..., -1] ** 2]).T.reshape(len(x), -1),
    lambda x: x.reshape(len(x), -1),
    lambda x: np.cos(x.reshape(-1, x.shape[-1])),
    lambda x: np.sin(x.ravel()).reshape(x.shape),
    lambda x: x.reshape(len(x), 2, -1),
    lambda x: np.stack([x, np.cos(x)], -1),
    lambda x: np.concatenate([x, x[..., :1] * 2, np.ones_like(x)], -1),
    lambda x: np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 0)]),
    lambda x: x[..., None] * x[..., None, :2],
    lambda x: np.sin(x[:, None] - x).mean(1),
    lambda x: x @ drawn(x.shape[-1], 3),
    lambda x: np.tanh(x @ drawn(x.shape[-1], 40)) @ drawn(40, 2),
    lambda x: x @ x.mT / 4,
    lambda x: x @ np.tanh(x.reshape(-1, x.shape[-1]).T @ x.reshape(-1, x.shape[-1]) / 50),
    lambda x: np.einsum("n...i,n...i->n...", x, np.cos(x)),
    lambda x: np.cross(x[..., [0, 1, 2]], np.sin(x[..., [2, 1, 0]])),
    lambda x: np.diagonal(x, 0, -1, -2),
    lambda x: np.triu(x),
    lambda x: x / (1 + np.linalg.norm(x, axis=-1, keepdims=True)),
]


def random_program(seed):
    random = np.random.default_rng(seed)
    x = y = drawn(ITEMS + 4, *random.choice([2, 3, 3, 4, 6], random.integers(1, 3)), seed=seed)
    steps = []
    while len(steps) < 4:
        step = STEPS[random.integers(len(STEPS))]
        try:
            z = step(y)
        except (ValueError, IndexError):
            continue
        if z.ndim > 1 and 0 < z.size < 3000 and len(z) > 4 and len(np.unique(z)) > 4:
            steps, y = [*steps, step], z
    return lambda x: functools.reduce(lambda x, step: step(x), steps, x), x


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_on_short_axes_keep_their_values_and_gradients(seed, split):
    function, x = random_program(seed)
    compiled = split(with_gradient(function))
    y, gradient = compiled(x)
    assert_same((y, gradient), (function(x), with_gradient(function)(x)[1]), 1e-9)


def definite(a):
    return a @ a.mT + np.eye(a.shape[-1])


SOLVERS = {
    "solve": lambda a: np.linalg.solve(a, np.cos(a[..., :2])),
    "inv": np.linalg.inv,
    "det": np.linalg.det,
    "slogdet": lambda a: np.prod(np.linalg.slogdet(a), 0),
    "cholesky": lambda a: np.linalg.cholesky(definite(a)),
    "triangular": lambda a: scipy.linalg.solve_triangular(definite(a), np.sin(a), trans=1),
}


@pytest.mark.parametrize("shape", [(ITEMS, 2, 2), (ITEMS, 3, 3), (ITEMS, 2, 4, 4)], ids=str)
@pytest.mark.parametrize("name", SOLVERS)
def test_stacks_of_small_matrices_are_factorised_in_kernels(name, shape, split):
    function, a = SOLVERS[name], drawn(*shape)
    a[0] = np.eye(shape[-1])[::-1]  # which needs its pivots
    compiled = split(with_gradient(function))
    assert_same(compiled(a), (function(a), with_gradient(function)(a)[1]), 1e-9)
    assert all(isinstance(x, Fused | Check) for x in compiled.program(a).instructions)


@pytest.mark.parametrize(("function", "problem"), [(np.linalg.inv, "singular"), (np.linalg.cholesky, "not positive")])
def test_a_matrix_that_fails_in_its_lane_is_reported(function, problem, split):
    a = definite(drawn(ITEMS, 3, 3))
    a[7] = [[1, 2, 0], [2, 4, 0], [0, 0, 0]]
    with pytest.raises(np.linalg.LinAlgError, match=f"matrix 7 of the stack is {problem}"):
        split(function)(a)


def test_a_sort_in_lanes_is_stable_and_puts_nan_last(split):
    x = np.random.default_rng(0).choice([np.nan, -0.0, 0.0, 1, np.inf], (200, 4))
    values, order = split(lambda x: (np.sort(x), np.argsort(x)))(x)
    np.testing.assert_array_equal(order, np.argsort(x, stable=True))
    assert values.tobytes() == np.sort(x, stable=True).tobytes()


@pytest.mark.parametrize(
    ("grid", "old", "new", "expected"),
    [
        ((1, 2, 3), (50, 2, 3), (100, 3), (2, 3)),
        ((2, 3), (100, 3), (50, 6), (1, 6)),
        ((3, 1), (3, 50), (3, 5, 1, 10), (3, 1, 1, 1)),
        ((1, 3), (50, 3), (75, 2), None),
        ((3, 1), (3, 50), (150,), None),
    ],
)
def test_a_reshape_keeps_the_parts_unless_it_cuts_across_them(grid, old, new, expected):
    assert regridded(grid, old, new) == expected


@pytest.mark.parametrize(("shape", "axis"), [((50, 4), 1), ((4, 50, 3), 0), ((50, 4, 3), 1)])
def test_a_step_that_writes_one_place_of_a_short_axis_leaves_the_others(shape, axis, split):
    def step(x, i):
        before = (slice(None),) * axis
        x[*before, i] = np.sin(x[*before, i - 1])
        return x, None

    x, places = drawn(*shape), np.array([1, 2, 1])
    found = split(lambda x, places: jg.scan(step, x.copy(), places)[0])(x, places)
    assert_same(found, functools.reduce(lambda x, i: step(x, i)[0], places, x.copy()))


def projected(camera, point):
    seen = point + np.cross(camera[:3], point) * np.sin(camera[:3] @ point) - camera[3:6]
    return seen[:2] / (3 + seen[2] ** 2) * camera[6] + camera[7:9]


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_the_jacobians_of_a_batch_are_one_kernel(mode):
    cameras, points, seen = drawn(40, 9), drawn(1027, 3), np.arange(1027) * 7 % 40
    jacobian = jg.jacobian(projected, (0, 1), mode=mode)
    compiled = jg.jit(lambda cameras, points: jg.vmap(jacobian)(cameras[seen], points), "cpu")
    found = compiled(cameras, points)
    for i in (0, 513, 1026):
        assert_same([x[i] for x in found], list(jacobian(cameras[seen[i]], points[i])), 1e-12)
    assert compiled.program(cameras, points).arena_bytes < 1024


def test_pairwise_forces_store_no_pairs_and_take_any_number_of_bodies():
    def forces(x):
        apart = x - x[:, None]
        return (apart / ((apart**2).sum(-1, keepdims=True) + 0.1) ** 1.5).sum(1)

    compiled = jg.jit(forces, "cpu")
    for bodies in (50, 61, 75, 3):
        assert_same(compiled(drawn(bodies, 3)), forces(drawn(bodies, 3)), 1e-12)
    assert compiled.program(drawn(50, 3)).arena_bytes < 50 * 50 * 8


@pytest.mark.parametrize("seed", range(4))
def test_split_programs_keep_the_promises_of_a_program(seed, split):
    function, x = random_program(seed)
    checked(split(with_gradient(function)).program(x))


def test_channels_that_are_last_in_memory_are_not_split_by_a_small_image(split):
    def normalised(x):
        image = x.transpose(0, 3, 1, 2)
        return image / image.sum((2, 3), keepdims=True)

    assert len(split(normalised).program(drawn(8, 2, 2, 32)).instructions[0].steps) < 8


def test_a_short_length_that_varies_gives_the_bits_of_a_fixed_one():
    def function(x):
        return np.tanh(x * x.sum(1, keepdims=True) - x.sum(0))

    compiled = jg.jit(function, "cpu")
    for columns in 7, 9, 3:
        found = compiled(x := normal(70, columns))
    np.testing.assert_array_equal(found, jg.jit(function, "cpu")(x))


def test_lengths_that_are_not_split_share_their_programs(monkeypatch):
    lowered, lower, points = [], traces.lower, normal(50, 3)
    monkeypatch.setattr(traces, "lower", lambda *args: lowered.append(None) or lower(*args))
    compiled = jg.jit(
        lambda x: (np.concatenate([x[:, 1:], x], 1) ** 2, np.linalg.norm(points * x[0, 0], axis=1)), "cpu"
    )
    for length in range(20, 40):
        compiled(normal(8, length))
    assert len(lowered) <= 4


def test_a_long_chain_of_views_needs_no_deep_recursion(split):
    def function(x):
        y = x / np.linalg.norm(x, axis=1, keepdims=True)
        for _ in range(600):
            y = y[1:]
        return np.cross(y, x[600:])

    assert_same(jg.jit(function, "numpy")(x := normal(700, 3)), function(x))


@pytest.mark.parametrize(("count", "side"), [(1, 2), (200, 2), (2, 9)], ids=["unrolled", "lanes", "loops"])
def test_two_infinities_in_a_column_give_an_infinite_determinant(count, side):
    a = np.tile(np.eye(side), (count, 1, 1))
    a[:, :2, :2] = [[np.inf, -1], [np.inf, 3]]
    a[1:2, 1, 0] = np.nan
    expected = np.where(np.arange(count) == 1, np.nan, np.inf)
    determinant, (sign, logarithm) = jg.jit(lambda a: (np.linalg.det(a), np.linalg.slogdet(a)))(a)
    np.testing.assert_array_equal([determinant, sign * logarithm], [expected, expected])
