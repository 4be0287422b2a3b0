"""Each use of a plain array sees what it held at that moment, whatever its size."""

import numpy as np
import pytest
from oracles import assert_same, fetched

import jitgrad as jg

LENGTHS = [6, 9_000, 600_000]


def thirds(x):
    mask, total = np.zeros(len(x)), 0
    for k in range(3):
        mask[:] = 0
        mask[k::3] = 1
        total = total + (k + 1) * (x * mask).sum()
    return total


@pytest.mark.parametrize("length", LENGTHS)
def test_a_work_array_is_seen_as_it_was_at_each_use(transform, length):
    x = np.ones(length)
    for _ in range(3):
        assert_same(transform(jg.value_and_grad(thirds))(x), (thirds(x), np.arange(length) % 3 + 1.0))


@pytest.mark.parametrize("length", LENGTHS)
def test_one_element_that_changes_through_an_earlier_view_is_seen(transform, length):
    def loss(x):
        data = np.ones(length)
        view = data[:]
        first = (x * data).sum()
        view[length // 2 + 1] = 5
        return first + (x * data).sum()

    assert fetched(transform(jg.grad(loss))(1.0)) == 2 * length + 4


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("persistent", [False, True])
def test_an_array_may_change_between_a_tape_and_its_gradient(length, persistent):
    data = np.ones(length)
    with jg.GradientTape(persistent) as tape:
        x = tape.watch(data)
        y = (x * x).sum()
    data[:] = 5
    assert x[0] == 1
    assert (tape.gradient(y, x) == 2).all()


def test_a_read_only_view_of_memory_that_changes_is_copied():
    data = np.ones(LENGTHS[-1])
    view = data[:]
    view.flags.writeable = False

    def loss(x):
        y = (x * view).sum()
        data[:] = 5
        return y

    assert jg.grad(loss)(1.0) == len(data)
