"""Additions at repeated indices, whose order is fixed."""

import numpy as np
import pytest
from isolation import simulated
from oracles import assert_same, normal

import jitgrad as jg


def added(table, index, values):
    table = table.copy()
    np.add.at(table, index, values)
    return table


def simulate():
    from jitgrad.backends.cuda import scatter

    scatter.FAN_IN = 4  # so that a short scatter has several levels
    generator = np.random.default_rng(0)
    for index in np.zeros(65, int), generator.permutation(17), generator.choice(3, 64, p=[0.2, 0.7, 0.1]):
        for table, where, values in (
            (np.arange(17), index, generator.integers(1000, size=len(index))),
            (np.ones((2, 17)), (slice(None), index), generator.integers(1000, size=(2, len(index))) / 1),
        ):
            assert_same(jg.jit(added, "cuda")(table, where, values), added(table, where, values))


def test_every_level_of_the_sums_is_right_under_the_simulator():
    simulated(simulate)


@pytest.mark.parametrize(("shape", "count"), [((65, 64), 4096), ((5003, 96), 2049), ((3,), 300_001)])
def test_repeated_indices_give_the_same_bits_at_every_call(backend, shape, count):
    index = np.random.default_rng(0).zipf(1.3, count) % shape[0]
    table, values = np.zeros(shape, np.float32), normal(count, *shape[1:], dtype=np.float32)
    compiled = jg.jit(added, backend)
    first, *others = (np.asarray(compiled(table, index, values)) for _ in range(4))
    assert all(first.tobytes() == other.tobytes() for other in others)
    np.testing.assert_allclose(first, added(table.astype(float), index, values), rtol=1e-4, atol=1e-3)
