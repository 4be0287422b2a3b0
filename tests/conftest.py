import collections
import gc
import os
import zlib
from functools import partial

# Idle threads of OpenBLAS and PyTorch spin, on cores that other workers need. Each library reads this as it loads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from oracles import eagerly

import jitgrad as jg
from jitgrad.backends import cache
from jitgrad.lower import validate
from jitgrad.trace import history

validate.enabled = True
history.VISITS_A_FORK = 0  # few tests repeat a call, and a call that is not recorded runs as it does under `jit`

BACKENDS = os.environ.get("JITGRAD_TEST_BACKENDS", "numpy,cpu").split(",")


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run a fixed sample of one test in N")


def pytest_collection_modifyitems(config, items):
    """Also thins the native cases of tests marked `sampled`, unless the backends were asked for by name."""
    left_out = {item for item in items if zlib.crc32(item.nodeid.encode()) % config.option.one_in}
    counts = collections.Counter()
    for item in items if "JITGRAD_TEST_BACKENDS" not in os.environ else ():
        if (marker := item.get_closest_marker("sampled")) and "cpu" in map(
            item.callspec.params.get, ("backend", "transform")
        ):
            if counts[item.function] % marker.kwargs["every"]:
                left_out.add(item)
            counts[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or else each `gc.collect()` in a test walks all the other tests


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


@pytest.fixture
def unrolled(monkeypatch):
    """Python's loops are traced step by step, as those that cannot be rolled are."""
    monkeypatch.setattr("jitgrad.follow.loops.FEWEST_STEPS", 10**9)
