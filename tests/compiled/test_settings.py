import gc
import threading
import weakref

import numpy as np
import pytest
from isolation import isolated
from oracles import traces_of

import jitgrad as jg
from jitgrad.backends.cpu import blocks, pool


def work_of_the_workers(function, x):
    """Whether a call hands out any task, which it does by naming a row on a worker's queue."""
    pool.shared._words[2:, blocks.ROW] = pool.shared._state[blocks.NARROW_UNTIL] = 0
    return function(x), bool(pool.shared._words[2:, blocks.ROW].any())


def change_the_count():
    x = np.random.default_rng(0).normal(size=(600, 600)).astype(np.float32)
    traces = traces_of(square := jg.jit(lambda x: x @ x))
    first = square(x)
    assert (jg.get_num_threads(), threading.active_count()) == (1, 1)
    for count in (np.int64(7), 1, 2):
        jg.set_num_threads(count)
        for _ in range(2):
            result, shared = work_of_the_workers(square, x)
            np.testing.assert_array_equal(result, first)
            assert shared == (count > 1)
        assert jg.get_num_threads() == count
    assert 4 <= threading.active_count() <= 7
    assert len(traces) == 1


def test_a_new_thread_count_reaches_compiled_functions_without_tracing_or_changing_results():
    isolated(change_the_count, JITGRAD_NUM_THREADS=1)


@pytest.mark.parametrize("count", [0, -1, 10**6, 2.0, "2", None, True])
def test_a_bad_thread_count_changes_nothing(count):
    before = jg.get_num_threads()
    with pytest.raises((TypeError, ValueError), match="number of threads"):
        jg.set_num_threads(count)
    assert jg.get_num_threads() == before


def test_settings_keep_no_function_alive():
    function = jg.jit(np.negative, backend="numpy")
    function(1.0)
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None
