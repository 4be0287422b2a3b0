import contextlib
import ctypes
import gc
import mmap
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from isolation import isolated
from systems import posix_only

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.backends.cpu import loader


def test_a_new_batch_size_compiles_nothing(monkeypatch):
    first, second = jg.Variable(np.ones((20, 30), np.float32)), jg.Variable(np.ones((30, 10), np.float32))
    step = optim.Adam().minimize(lambda x, y: nn.cross_entropy(nn.relu(nn.batch_norm(x @ first)) @ second, y))
    load, recipes = loader.load, set()
    monkeypatch.setattr(loader, "load", lambda *recipe: recipes.add(recipe) or load(*recipe))
    step(np.ones((100, 20), np.float32), np.zeros(100, int))
    expected = recipes | {("worker",)}  # which is compiled with the entry, and loaded when threads first pay
    for size in (2, 10, 20, 30, 37, 256):
        step(np.ones((size, 20), np.float32), np.zeros(size, int))
    assert recipes <= expected


@pytest.mark.parametrize("outcome", ["one result", "several", "none", "failure", "declined"])
def test_calls_leak_neither_references_nor_memory(outcome):
    settings = {"scale": 2.5 + len(outcome)}

    @jg.jit
    def function(x, index):
        value = x[index] * settings["scale"]
        return {"one result": value, "none": None}.get(outcome, (value, value.sum()))

    x, index = np.ones(5, np.float32), np.array([1, 9 if outcome == "failure" else 2])
    inputs = [x, x[:4] if outcome == "declined" else x]

    def call(count):
        for i in range(count):
            with contextlib.suppress(IndexError):
                function(inputs[i % 2], index)
        gc.collect()
        watched = x, index, x.dtype, settings, settings["scale"], NotImplemented, np.float32
        return [sys.getrefcount(value) for value in watched], tracemalloc.get_traced_memory()[0]

    call(10)
    tracemalloc.start()
    try:
        (references, memory), (later_references, later_memory) = call(10), call(2000)
    finally:
        tracemalloc.stop()
    assert later_references == references
    assert later_memory - memory < 8000


def test_a_dropped_function_frees_its_variables():
    def use():
        variable = jg.Variable(np.ones(3))
        jg.jit(lambda x: variable * x)(2.0)
        return weakref.ref(variable)

    reference = use()
    gc.collect()
    assert reference() is None


def test_a_dropped_model_that_holds_its_own_step_is_freed():
    class Model:
        def __init__(self):
            self.weights, self.scale = jg.Variable(np.ones(3)), 2.0
            self.step = optim.SGD([self.weights]).minimize(self.loss)

        def loss(self, x):
            return (self.weights * x * self.scale).sum()

    model = Model()
    model.step(1.0)
    reference = weakref.ref(model.weights)
    del model
    gc.collect()
    assert reference() is None


def load_between_distant_holes():
    """Leaves free pages gigabytes apart, as large arrays and a GPU's driver do, and has a kernel loaded into them."""
    jg.jit(np.negative)(np.ones(3))
    library = ctypes.CDLL(None)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long

    def reserve(size):
        return library.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

    gap, holes = 5 << 30, 64
    start = reserve(gap * holes)
    for _ in range(20_000):
        reserve(mmap.PAGESIZE)
    for i in range(1, holes):
        library.munmap(ctypes.c_void_p(start + i * gap), ctypes.c_size_t(mmap.PAGESIZE))
    print(jg.jit(np.exp)(np.zeros(40)).sum())


@posix_only
def test_kernels_load_into_a_fragmented_address_space():
    assert [isolated(load_between_distant_holes) for _ in range(2)] == ["40.0"] * 2
