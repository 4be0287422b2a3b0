import os
from functools import partial

import pytest
from oracles import eagerly

import jitgrad as jg
from jitgrad.backends import cache

BACKENDS = os.environ.get("JITGRAD_TEST_BACKENDS", "numpy,cpu").split(",")


def pytest_configure():
    # Idle threads of PyTorch and OpenBLAS spin, on cores that the other workers and child processes need.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each backend under test."""
    return request.param


@pytest.fixture(params=["eager", *BACKENDS])
def transform(request):
    """Each way to run a function on traced arrays: eagerly, and compiled for each backend."""
    return eagerly if request.param == "eager" else partial(jg.jit, backend=request.param)


@pytest.fixture
def torch():
    """PyTorch, seeded. Without it the test is skipped."""
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The folder of a kernel cache that only this test and its child processes use."""
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path))
    return cache.folder()
