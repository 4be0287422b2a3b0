import multiprocessing
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from isolation import isolated
from oracles import assert_same, fetched, raises_here

import jitgrad as jg
from jitgrad import nn, random
from jitgrad.graph.threefry import CHUNK, on_integers

COUNT = 100_000


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def distinct(*nest):
    values = np.concatenate([np.ravel(x) for x in fetched(nest)])
    return len(np.unique(values)) == len(values)


def exact_draws():
    return (
        random.uniform(-1, 2, (3, 37), np.float32),
        random.uniform(size=CHUNK + 3),
        random.uniform(size=(0, 2)),
        random.uniform(),
        random.bernoulli(np.linspace(0, 1, 37), (2, 37)),
        random.integers(-3, 100, 37, np.int8),
        random.permutation(37),
        random.permutation(np.arange(12.0).reshape(3, 4), axis=-1),
    )


def rounded_draws():
    logits = np.log([[0.2, 0.3, 0.5]] * 9)
    return random.normal(size=37, dtype=np.float32), random.normal(1, 2, 37), random.categorical(logits)


@pytest.mark.parametrize(("function", "tolerance"), [(exact_draws, 1e-300), (rounded_draws, None)])
def test_a_seed_gives_one_sequence_however_it_is_run(transform, function, tolerance):
    expected = [function(), function(), random.state_dict()]
    compiled = transform(function)
    for _ in range(2):
        random.seed(0)
        assert_same([compiled(), compiled(), random.state_dict()], expected, tolerance)
    assert distinct(expected[0][1], expected[1][1])


def test_the_stored_format_and_its_sequence_do_not_change():
    random.load_state_dict({"key": np.int64(0), "counter": np.int64(0)})
    key = 0x99BA4EFE_6B200159
    assert random.uniform(size=3).tolist() == [on_integers(key, i) % 2**53 / 2**53 for i in range(3)]
    assert_same(random.state_dict(), {"key": np.int64(0), "counter": np.int64(1)})
    random.seed(0)
    assert random.state_dict()["key"].view(np.uint64) == key


def test_a_state_resumes_a_compiled_function(backend):
    draw = jg.jit(lambda: random.uniform(), backend)
    draw()
    state, expected = random.state_dict(), float(draw())
    random.seed()
    assert float(draw()) != expected
    random.load_state_dict(state)
    assert float(draw()) == expected


@pytest.mark.parametrize(
    "state",
    [{"key": 1}, {"key": 1, "counter": 1.5}, {"key": [1, 2], "counter": 0}, {"key": 1, "counter": -1}],
)
def test_a_bad_state_changes_nothing(state):
    before = random.state_dict()
    with raises_here(ValueError, "random state"):
        random.load_state_dict(state)
    assert_same(random.state_dict(), before)


def test_seeds_and_streams_are_independent():
    rows = [random.seed(seed, stream) or random.uniform(size=COUNT) for seed in range(3) for stream in range(3)]
    assert abs(np.corrcoef(rows) - np.eye(9)).max() < 0.015


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_have_their_distributions(dtype):
    stats = pytest.importorskip("scipy.stats")
    for draw, law in (random.uniform, stats.uniform(-1, 4)), (random.normal, stats.norm(-1, 3)):
        x = draw(-1, 3, COUNT, dtype)
        assert x.dtype == dtype
        assert stats.kstest(x, law.cdf).pvalue > 0.001
        assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.015


@pytest.mark.parametrize(
    ("draw", "expected"),
    [
        (lambda: random.bernoulli(0.3, COUNT, int), [0.7, 0.3]),
        (lambda: random.integers(3, size=COUNT), [1 / 3] * 3),
        (lambda: random.integers(3 << 62, size=COUNT, dtype=np.uint64) >> 62, [1 / 3] * 3),
        (lambda: random.integers(3 << 62, size=COUNT, dtype=np.uint64) % 3, [1 / 3] * 3),
        (lambda: random.integers(1 << 64, size=COUNT, dtype=np.uint64) >> 63, [0.5] * 2),
        (lambda: random.integers(-128, 128, COUNT, np.int8) // 64 + 2, [0.25] * 4),
        (lambda: random.categorical([np.log(0.1), -np.inf, np.log(0.9)], COUNT), [0.1, 0, 0.9]),
        (lambda: random.categorical(np.full(2, 1e30, np.float32), COUNT), [0.5] * 2),
        (lambda: jg.vmap(lambda _: random.permutation(3))(np.empty(COUNT))[:, :2] @ [3, 1], np.arange(8) % 4 > 0),
    ],
)
def test_whole_numbers_have_their_frequencies(draw, expected):
    np.testing.assert_allclose(np.bincount(draw().astype(int)) / COUNT, expected / np.sum(expected), atol=0.006)


@pytest.mark.parametrize("length", [0, 1, 1000, (1 << 20) + 1])
def test_a_permutation_has_each_number_once(length):
    assert np.array_equal(np.sort(random.permutation(length)), np.arange(length))


def test_certain_events_are_certain():
    assert random.bernoulli([0, 1], (COUNT, 2)).sum(0).tolist() == [0, COUNT]


def test_gradients_reach_the_parameters(transform):
    def sample(loc, scale):
        return random.normal(loc, scale, (5, 3)).sum() + random.uniform(0, scale).sum()

    loc, scale = np.zeros(3, np.float32), np.full(3, 2, np.float32)
    value, (by_loc, by_scale) = fetched(transform(jg.value_and_grad(sample, (0, 1)))(loc, scale))
    assert_same((by_loc, (by_scale * scale).sum()), (np.full(3, 5, np.float32), value))


def test_loops_and_branches_draw_as_python_does(transform):
    def function(flag):
        _, steps = jg.scan(lambda carry, _: (carry, random.uniform(size=2)), 0, length=3)
        total = jg.while_loop(lambda x: x < 2, lambda x: x + random.uniform(), 0.0)
        return steps, total, jg.cond(flag, random.uniform, lambda: 0.0), random.uniform()

    steps, total = np.stack([random.uniform(size=2) for _ in range(3)]), 0
    while total < 2:
        total += random.uniform()
    expected = steps, total, random.uniform(), random.uniform()
    random.seed(0)
    assert_same(transform(function)(np.True_), expected)


def test_each_example_of_vmap_has_its_own_draws(transform):
    def example(limit):
        inner = jg.vmap(lambda _: random.uniform())(np.zeros(3))
        steps = jg.scan(lambda carry, _: (carry, random.uniform()), 0, length=2)[1]
        accepted = jg.while_loop(lambda x: x > limit, lambda x: random.uniform(), 1.0)
        return inner, steps, accepted, random.uniform(size=3)

    limits = np.array([0.9, 0.05, 0.3])
    function = transform(lambda limits: (*jg.vmap(example)(limits), random.uniform(size=3)))
    first, second = fetched([function(limits), function(limits)])
    assert distinct(*first, *second)
    assert (first[2] <= limits).all()


def noisy(x):
    return x * random.uniform(size=x.shape)


@pytest.mark.parametrize(
    "function",
    [
        jg.checkpoint(noisy),
        jg.vmap(jg.checkpoint(noisy)),
        jg.checkpoint(jg.vmap(noisy)),
        lambda x: jg.scan(lambda carry, row: (carry, noisy(row)), 0, x)[1],
    ],
)
def test_a_gradient_sees_the_draw_of_its_value(transform, function):
    def both(x):
        y, pullback = jg.vjp(function, x)
        return y, pullback(np.ones_like(x))[0], jg.jacobian(function)(x).sum((0, 1))

    y, gradient, again = transform(both)(np.ones((3, 2)))
    assert_same(gradient, y)
    assert distinct(y, again)


def test_a_checkpoint_draws_again_in_place_of_keeping_the_mask():
    function = jg.jit(jg.value_and_grad(lambda x: (jg.checkpoint(nn.dropout)(x) @ x).sum()), "numpy")
    assert not any(x.dtype == bool and x.shape for x in function.program(np.ones((9, 9))).buffers)


def test_threads_never_share_a_draw(backend):
    def work(draw):
        return [float(draw()) for _ in range(30)]

    compiled = [jg.jit(lambda: random.uniform(size=COUNT).sum(), backend) for _ in range(3)]
    with ThreadPoolExecutor(5) as pool:
        assert distinct(list(pool.map(work, [*compiled, compiled[0], random.uniform])))
    assert random.state_dict()["counter"] == 150


def family():
    first, draws = random.uniform(), []
    for _ in range(2):
        random.seed(1)
        for _ in range(2):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                draws.append(pool.apply(random.uniform))
        draws.append(random.uniform())
    assert draws[:3] == draws[3:]
    assert distinct(draws[:3])
    assert "numba" not in sys.modules
    print(first)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_differ_and_forked_children_follow_their_parents_seed():
    assert isolated(family) != isolated(family)


def test_an_eager_draw_needs_little_memory_beside_its_result():
    tracemalloc.start()
    x = random.normal(0, 0.02, 4_000_000, np.float32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * x.nbytes


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: random.seed(-1), ValueError, "seed must be an integer"),
        (lambda: random.seed(1.5), ValueError, "seed must be an integer"),
        (lambda: jg.jit(random.seed, "numpy")(), jg.TraceError, "call it outside"),
        (lambda: random.normal((3, 4)), TypeError, r"size=\(3, 4\)"),
        (lambda: random.normal(np.zeros(3), size=2), ValueError, "broadcast"),
        (lambda: random.normal(0, -1), ValueError, "negative"),
        (lambda: random.uniform(size=-1), ValueError, "size is -1"),
        (lambda: random.uniform(size=2.0), ValueError, "size is 2.0"),
        (lambda: random.uniform(1, 0), ValueError, "low <= high"),
        (lambda: random.uniform(dtype=int), TypeError, "float32 or float64"),
        (lambda: random.bernoulli(np.nan), ValueError, "probability"),
        (lambda: random.integers(0), ValueError, "low < high"),
        (lambda: random.integers(1.5), TypeError, "integer bounds"),
        (lambda: random.integers(257, dtype=np.uint8), ValueError, "do not fit in uint8"),
        (lambda: random.permutation(-1), ValueError, "zero or more"),
        (lambda: random.permutation(2.5), ValueError, "Python int"),
        (lambda: random.categorical([-np.inf, -np.inf]), ValueError, "finite logit"),
        (lambda: random.categorical(1.0), ValueError, "last axis"),
    ],
)
def test_bad_arguments_are_named_and_draw_nothing(call, kind, message):
    with raises_here(kind, message):
        call()
    assert random.state_dict()["counter"] == 0


def test_parameters_are_checked_at_run_time(backend):
    draw = jg.jit(lambda p, n: (random.bernoulli(p, 50), random.integers(n, size=50)), backend)
    flags, numbers = fetched(draw(1.0, np.int32(2)))
    assert (set(flags), set(numbers)) == ({True}, {0, 1})
    for args, message in ((1.5, np.int32(2)), "probability"), ((0.5, np.int32(0)), "low < high"):
        with raises_here(ValueError, message):
            fetched(draw(*args))
    assert random.state_dict()["counter"] == 3
