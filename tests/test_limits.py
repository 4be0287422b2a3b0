"""Each limit of docs/limits.md, just under and just over, and memory that stays flat."""

import gc
import runpy
import threading
import tracemalloc

import numpy as np
import pytest
from isolation import isolated
from oracles import raises_here
from systems import linux_only

import jitgrad as jg
from jitgrad import limits, nn, optim
from jitgrad.backends.cpu import pool
from jitgrad.compiled import function as compiled
from jitgrad.compiled import recording

GIB = 1 << 30
MEMINFO = {"proc/meminfo": f"MemAvailable: {8 << 20} kB\nSwapFree: 0 kB\nHugePages_Total: 0"}
SECOND_VERSION = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/cpu.max": "150000 100000",
    "sys/fs/cgroup/job/memory.max": 4 * GIB,
    "sys/fs/cgroup/job/memory.current": 3 * GIB,
    "sys/fs/cgroup/job/memory.stat": f"inactive_file {GIB}\nactive_file 0",
}
FIRST_VERSION = {  # as in a container, whose own group is the mount's root
    "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n1:name=systemd:/",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 150000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file 0\ntotal_active_file {GIB}",
}


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, np.inf, np.inf),
        (MEMINFO, np.inf, 8 * GIB),
        *((MEMINFO | x, 1.5, 2 * GIB) for x in (FIRST_VERSION, SECOND_VERSION)),
    ],
)
def test_the_machine_and_the_groups_above_the_process_limit_it(tmp_path, monkeypatch, files, cores, memory):
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.delenv("JITGRAD_NUM_THREADS", raising=False)
    assert (limits.core_quota(), limits.free_memory()) == (cores, memory)
    assert pool.thread_count() <= cores


@pytest.mark.parametrize("setting", ["-1", "nan", "4G"])
def test_a_bad_figure_for_free_memory_is_refused(monkeypatch, setting):
    monkeypatch.setenv("JITGRAD_FREE_MEMORY", setting)
    with pytest.raises(ValueError, match="JITGRAD_FREE_MEMORY"):
        limits.free_memory()


@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_a_program_too_large_for_memory_says_what_it_needs_and_changes_nothing(name):
    total = jg.Variable(0.0)
    step = jg.jit(lambda x: total.assign(total + np.outer(x, x).cumsum(1).max()), name)
    for _ in range(2):
        with raises_here(MemoryError, r"needs [\d.]+ TiB(?s:.*)float64.1000000, 1000000.*, 7.3 TiB"):
            step(np.ones(10**6))
    assert step.program(np.ones(10**6)).arena_bytes > 10**13 and step(np.ones(2)) == 2


def test_only_what_does_not_fit_is_refused(monkeypatch):
    function, x = jg.jit(lambda x: np.outer(x, x)), np.ones(2048)
    monkeypatch.setenv("JITGRAD_FREE_MEMORY", str(31 << 20))
    with raises_here(MemoryError, "needs 32.0 MiB of memory, and only 31.0 MiB is free"):
        function(x)
    with raises_here(MemoryError, "Variable needs 32.0 MiB"):
        jg.Variable(np.zeros(4 << 20))
    monkeypatch.setenv("JITGRAD_FREE_MEMORY", str(33 << 20))
    assert function(x).all()


def exceed_the_address_space():
    import resource

    function = jg.jit(lambda x: np.outer(x, x).cumsum(1).max())
    function(np.ones(2))
    resource.setrlimit(resource.RLIMIT_AS, (8 * GIB, 8 * GIB))
    with pytest.raises(MemoryError, match="GiB of memory, which the system refused"):
        function(np.ones(30_000))
    assert function(np.ones(3)) == 3


@linux_only
def test_memory_that_the_system_refuses_is_reported_with_the_size():
    isolated(exceed_the_address_space, JITGRAD_FREE_MEMORY="inf", JITGRAD_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1)


def growth(work):
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_memory_stays_flat_over_a_hundred_thousand_steps():
    model, x, y = nn.Linear(4, 3), np.ones((5, 4), np.float32), np.zeros(5, int)
    step = optim.Adam().minimize(lambda x, y: nn.cross_entropy(model(x), y))
    step(x, y)
    assert growth(lambda: all(step(x, y) >= 0 for _ in range(100_000))) < 10_000


@pytest.mark.parametrize("name", ["cpu", "numpy"])
@pytest.mark.slow
def test_a_function_of_many_shapes_holds_the_memory_of_few(monkeypatch, name):
    monkeypatch.setattr(compiled, "MOST_BYTES", 4 << 20)
    function, x = jg.jit(lambda x: (x @ x.T)[::-1].sum(), name), np.ones((500, 2))
    function(x)
    held = growth(lambda: [function(x[:length]) for length in range(400, 500)])
    assert held < 6 * 2 * 8 * 500**2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "numpy"])
def test_memory_stays_flat_over_ten_thousand_shapes(name):
    function, x = jg.jit(lambda x: np.sort(x + 1)[::2], name), np.ones(12_000)
    assert all(function(x[:length]).all() for length in [*range(2, 1000), 12_000])
    # The last few sizes stay bound, with their arrays, so those are small.
    assert growth(lambda: all(function(x[:length]).all() for length in range(10_100, 100, -1))) < 1_000_000


@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_traces(monkeypatch):
    monkeypatch.setattr(compiled, "MOST_SIGNATURES", 10)
    function, x = jg.jit(lambda x: x + len(str(x.shape))), np.ones(1200)
    with pytest.warns(RuntimeWarning, match="traced again"):
        assert all(function(x[:length]).all() for length in range(2, 200))
    # Bounded tables of layouts take some 500 bytes a shape until they are full. A trace takes many times that.
    assert growth(lambda: all(function(x[:length]).all() for length in range(200, 1200))) < 2_000_000


def test_the_arena_can_grow_while_other_threads_run_in_it():
    function, done, wrong = jg.jit(lambda x: (x @ x.T)[::-1].sum()), threading.Event(), []

    def call(length):
        wrong.extend([length] * bool(function(np.ones((length, 50))) != 50 * length**2))

    thread = threading.Thread(target=lambda: [call(300) for _ in iter(done.is_set, True)])
    thread.start()
    try:
        for length in range(300, 900, 10):
            call(length)
    finally:
        done.set()
        thread.join()
    assert not wrong


def test_a_trace_past_the_limit_points_to_scan_and_neither_gradients_nor_eager_code_count(monkeypatch):
    def repeat(x, count):
        for _ in range(count):
            x = np.sin(x)
        return x

    monkeypatch.setattr(limits, "MOST_OPERATIONS", 100)
    slope = jg.jit(jg.grad(repeat), "numpy")
    assert slope(0.0, 95) == 1 == jg.grad(repeat)(0.0, 200)
    with raises_here(jg.TraceError, "more than 100 operations.*jg.scan"):
        slope(0.0, 101)


def test_abandoned_attempts_stop_at_the_limit_of_a_trace(monkeypatch, tmp_path):
    """No branch can be merged, and each attempt would find only the next of them."""
    branch = "    x = x + 0.1 * (x[:1] if x[0] > 0 else x).sum()\n"
    (path := tmp_path / "branches.py").write_text("def f(x):\n" + branch * 40 + "    return x\n")
    f, attempts, attempt = runpy.run_path(str(path))["f"], [], recording._Tracing._attempt
    monkeypatch.setattr(recording._Tracing, "_attempt", lambda *args: attempts.append(None) or attempt(*args))
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 400)
    np.testing.assert_allclose(jg.jit(f, "numpy")(np.ones(2)), f(np.ones(2)))
    assert len(attempts) < 15


def test_an_array_may_have_32_axes_and_a_kernel_more_loops_than_python_nests(backend):
    x = np.arange(2**20, dtype=np.float32).reshape((2,) * 20 + (1,) * 12) % 7
    axes = tuple(range(0, 32, 2))
    np.testing.assert_array_equal(np.asarray(jg.jit(lambda x: x.max(axes), backend)(x)), x.max(axes))


@pytest.mark.parametrize("name", ["cpu", "numpy"])
@pytest.mark.slow
def test_a_function_may_take_and_return_thousands_of_arrays(name):
    arrays = [np.full(2, float(i)) for i in range(2000)]
    np.testing.assert_array_equal(jg.jit(lambda *xs: [-x for x in xs], name)(*arrays), np.negative(arrays))


def test_arrays_of_more_than_two_billion_elements_are_indexed_rightly():
    try:
        x = np.zeros(2**31 + 2**20, np.float32)  # untouched pages take no memory
    except MemoryError:
        pytest.skip("the system grants no 8 GiB of addresses")
    x[-3] = 7

    def reach(x, i):
        tall, wide = x.reshape(-1, 16), x.reshape(4, -1)
        picked = x[i], x[-50:].sum(), x[2**20 - 3 :: 2**26].max(), wide[:, -3] + 1, tall[i // 16]
        return *picked, tall[-5:] @ tall[-7:].T, wide[:, -9:] @ wide[:, -9:].T, wide[:, -4:].T @ wide[:, -4:]

    index = np.array([0, x.size - 3])
    np.testing.assert_equal(jg.jit(reach)(x, index), reach(x, index))


def test_a_reduction_may_run_over_more_than_two_billion_elements():
    x, side = np.arange(50_000, dtype=np.float32), 50_000
    assert jg.jit(lambda x: np.minimum(x[:, None], x).max())(x) == side - 1
