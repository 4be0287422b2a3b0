import numpy as np
import pytest
from oracles import assert_same, finite_differences, normal

import jitgrad as jg
from jitgrad.graph.node import ancestors
from jitgrad.trace.array import Array, lift
from jitgrad.trace.functions.numbers import total
from jitgrad.trace.rows import rows

LISTS = {
    "all": lambda a, b: a,
    "with others": lambda a, b: [2 * b[0], *a[1:], np.ones(a[0].shape, np.float32), *b],
    "interleaved": lambda a, b: [b[1] + 1, *(x for triple in zip(a, b, a) for x in triple), a[0]],
    "reversed": lambda a, b: a[::-2] + b[:1],
    "shuffled": lambda a, b: [(a + b)[i] for i in np.random.default_rng(0).integers(0, 2 * len(a), len(a))],
}
JOINS = {
    "stack": np.stack,
    "stack last": lambda items: np.stack(items, -1),
    "ravel": lambda items: np.concatenate(items, None),
    "hstack": np.hstack,
    "vstack": np.vstack,
    "dstack": np.dstack,
    "columns": np.column_stack,
    "records": lambda items: as_one(items),
    "sum": lambda items: total(items) if isinstance(items[0], Array) else sum(items),
}


def listed(x, weak=False):
    return rows(lift(x), weak) if isinstance(x, Array) else x.tolist() if weak else list(x.copy())


def as_one(items):
    records = list(zip(items, items[::-1]))
    return Array(lift(records)) if isinstance(items[0], Array) else np.array(records)


@pytest.mark.sampled(every=15)
@pytest.mark.parametrize("arranged", LISTS)
@pytest.mark.parametrize("join", JOINS)
def test_a_list_of_rows_joins_as_in_numpy_with_a_graph_that_does_not_grow(arranged, join, transform):
    def function(a, b):
        result = JOINS[join](LISTS[arranged](listed(a), listed(b)))
        assert not isinstance(result, Array) or len(ancestors([result.node])) < 50
        return result

    for shape in [(), (2,), (2, 3)]:
        a, b = normal(40, *shape), normal(40, *shape, dtype=np.float32, seed=1)
        assert_same(transform(function)(a, b), function(a, b), 1e-5)


@pytest.mark.parametrize("arranged", LISTS)
@pytest.mark.parametrize("join", ["hstack", "sum"])
def test_gradients_reach_the_rows(arranged, join):
    def loss(a, b):
        result = JOINS[join](LISTS[arranged](listed(a), listed(b)))
        return np.sum(np.sin(result) * normal(*result.shape))

    a, b = normal(5, 2), normal(5, 2, seed=1)
    for _ in range(3):  # the last is replayed
        assert_same(jg.grad(loss, argnums=(0, 1))(a, b), finite_differences(loss, a, b), 1e-6)


def test_rows_of_unequal_length_concatenate(transform):
    def function(a, b):
        return np.concatenate([x for pair in zip(listed(a), listed(b)) for x in pair])

    assert_same(transform(function)(normal(4, 2), normal(4, 3)), function(normal(4, 2), normal(4, 3)))


def test_rows_are_copies(transform):
    def function(x):
        x = x.copy()
        items = listed(x)
        items[2] += 1
        x[1] = 0
        return np.stack(items), x

    assert_same(transform(function)(normal(5, 2)), function(normal(5, 2)))


@pytest.mark.parametrize("weak", [False, True])
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float64])
def test_a_sum_has_the_type_that_python_gives_it(weak, dtype):
    def function(x):
        return np.float32(1) * (total if isinstance(x, Array) else sum)(listed(x, weak), 2)

    x = np.arange(6).astype(dtype)
    assert_same(jg.jit(function, backend="numpy")(x), function(x))


def test_a_sum_of_python_ints_does_not_wrap():
    with pytest.raises(OverflowError):
        jg.jit(lambda x: total(listed(x, weak=True)), backend="numpy")(np.full(17, 2**60))
