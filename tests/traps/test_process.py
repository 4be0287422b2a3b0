"""Faults of the process around a program: its cache, threads, forks, interrupts and disks."""

import ast
import atexit
import builtins
import contextlib
import ctypes
import errno
import gc
import importlib.metadata
import importlib.resources
import itertools
import mmap
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from backends.numerics import whole_numbers
from isolation import TIMEOUT, finish, isolated, outcome, python, start
from systems import interrupted_after, linux_only, posix_only

import jitgrad as jg
from jitgrad.backends import cache
from jitgrad.backends.cpu import blocks, loader, pool, table, target, tasks
from jitgrad.errors import PACKAGE

X = whole_numbers((300, 300), np.float32)


def parallel_square():
    square = jg.jit(lambda x: x @ x)
    np.testing.assert_array_equal(square(X), X @ X)
    assert threading.active_count() > 1
    return square


def fork():
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        signal.alarm(TIMEOUT)
    return child


def copy_of_the_package(folder):
    return shutil.copytree(PACKAGE, folder / "jitgrad", ignore=shutil.ignore_patterns("data", "__pycache__"))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the source, which the cache takes for the package's."""
    copy = copy_of_the_package(tmp_path)
    monkeypatch.setattr(importlib.resources, "files", lambda name: copy)
    for name, value in {"_digests": {}, "_changed": []}.items():
        monkeypatch.setattr(cache, name, value)
    return copy


def key():
    cache._digests.clear()
    return loader._toolchain.__wrapped__()


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_editing_any_file_that_native_code_imports_changes_the_key(package, name):
    def key():
        cache._digests.clear()
        return cache.source_digest(name)

    native = [*package.glob(f"backends/{name}/native/*.py"), *package.glob("backends/native/*.py")]
    nodes = [node for file in native for node in ast.walk(ast.parse(file.read_text()))]
    imports = [x for x in nodes if isinstance(x, ast.ImportFrom) and x.module.startswith("jitgrad.")]
    modules = {module for x in imports for module in (x.module, *(f"{x.module}.{y.name}" for y in x.names))}
    imported = (package.joinpath(*module.split(".")[1:]).with_suffix(".py") for module in modules)
    for file in {*native, *filter(Path.exists, imported)}:
        before = key()
        file.write_text(file.read_text() + "\n")
        assert key() != before, file


def test_another_compiler_or_processor_changes_the_key(package, monkeypatch):
    keys, host = {key()}, target.current()
    for changed in ("numba", "llvmlite"):
        monkeypatch.setattr(importlib.metadata, "version", lambda name, changed=changed: str(name == changed))
        keys.add(key())
    for field in ("triple", "cpu", "features"):
        monkeypatch.setattr(target, "current", lambda field=field: host._replace(**{field: "other"}))
        keys.add(key())
    assert len(keys) == 6


def test_nothing_is_stored_once_the_source_has_changed_under_the_process(empty_cache, package):
    helper, name = package / "backends/native/vector.py", key()
    original = helper.read_text()
    for text in (original + "\n", original):
        helper.write_text(text)
        assert cache.cached(name, lambda: b"code") == b"code" and not cache.entries()


def test_two_versions_in_zip_files_have_different_keys(tmp_path):
    helper, digests = copy_of_the_package(tmp_path / "source") / "backends/native/vector.py", []
    for version in ("first", "second"):
        archive = shutil.make_archive(tmp_path / version, "zip", tmp_path / "source")
        code = "from jitgrad.backends import cache; assert '.zip' in cache.__file__; print(cache.source_digest('cpu'))"
        digests.append(finish(python("-P", "-c", code, PYTHONPATH=archive)))
        helper.write_text(helper.read_text() + "\n")
    assert digests[0] == cache.source_digest("cpu") != digests[1]


@pytest.mark.parametrize(("name", "shared"), [("OPT", False), ("BOUNDSCHECK", False), ("DISABLE_JIT", True)])
def test_settings_of_numba_that_change_code_have_entries_of_their_own(empty_cache, monkeypatch, name, shared):
    with monkeypatch.context() as patch:
        patch.setenv(f"NUMBA_{name}", "0")
        assert cache.cached("a", lambda: b"first") == b"first"
    assert cache.cached("a", lambda: b"second") == (b"first" if shared else b"second")


def test_nothing_is_stored_while_a_program_has_assigned_to_numbas_configuration(empty_cache, monkeypatch):
    cache.cached("a", bytes)
    monkeypatch.setattr("numba.config.LOOP_VECTORIZE", 0)
    assert cache.cached("b", lambda: b"code") == b"code" and len(cache.entries()) == 1


def compile_in_an_odd_process():
    def tagged(*args, original=print):
        original("rank 0:", *args)

    builtins.print = tagged
    x = np.array([[3.0, 1.0], [1.0, 2.0]])
    with mock.patch.object(cache, "cached", uncached_unless_the_runner):
        found = jg.jit(lambda x: np.sort(np.linalg.cholesky(x @ x) + 1))(x)
    np.testing.assert_allclose(found, np.sort(np.linalg.cholesky(x @ x) + 1))
    assert jg.jit(np.negative).to_numba(1.0)(2.0) == -2
    print(sys.modules["numba"].config.DISABLE_JIT)


def uncached_unless_the_runner(key, build, cached=cache.cached):
    is_runner = any(key.endswith(repr(recipe)) for recipe in loader._RUNNER)
    with contextlib.nullcontext() if is_runner else mock.patch.object(cache, "_private_folder", lambda: None):
        return cached(key, build)


def test_kernels_compile_with_print_replaced_and_numbas_jit_disabled():
    assert isolated(compile_in_an_odd_process, NUMBA_DISABLE_JIT=1) == "rank 0: 1"


def make_short_lived_functions():
    def resident_after(count):
        for _ in range(count):
            jg.jit(np.negative)(np.ones(3))
            gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    resident_after(1)
    gc.freeze()
    before = resident_after(20)
    assert resident_after(200) - before < 1 << 20


@linux_only
def test_short_lived_functions_leave_no_memory_behind():
    isolated(make_short_lived_functions)


def fill_the_cache():
    for number in range(200):
        code = bytes([number]) * 20_000
        assert cache.cached(str(number), lambda code=code: code) == code


def test_several_processes_can_fill_one_cache(empty_cache):
    for process in [start(fill_the_cache) for _ in range(4)]:
        finish(process)
    assert len(list(empty_cache.iterdir())) == 200


def run_a_kernel():
    assert jg.jit(lambda x: x * x)(np.float64(3)) == 9
    print("numba" in sys.modules)


def test_a_warm_start_does_not_import_numba_and_a_truncated_kernel_is_compiled_again(empty_cache):
    assert isolated(run_a_kernel) == "True"
    assert isolated(run_a_kernel) == "False"
    entry = min(empty_cache.iterdir(), key=lambda entry: entry.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:200])
    assert isolated(run_a_kernel) == "True"


def test_a_run_needs_no_writable_folder(empty_cache):
    empty_cache.touch()
    assert isolated(run_a_kernel) == "True"


def test_one_function_can_be_called_from_eight_threads(backend):
    count = jg.Variable(0)

    @jg.jit(backend=backend)
    def function(x):
        count.assign(count + 1)
        return (x @ x).sum()

    def work(number):
        x = np.full((150 + number % 2,) * 2, float(number))
        return all(float(function(x)) == number**2 * len(x) ** 3 for _ in range(20))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))
    assert count.numpy() == 160


def call_from_eight_threads():
    shared, barrier = jg.jit(lambda x: x @ x), threading.Barrier(8)

    def work(number):
        own, x = jg.jit(lambda x: x @ x), X + number
        expected = x @ x
        barrier.wait()
        return all(np.array_equal(square(x), expected) for square in (own, shared) * 20)

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def test_eight_threads_can_make_their_first_calls_at_once():
    isolated(call_from_eight_threads, JITGRAD_NUM_THREADS=4)


def fork_while_another_thread_steps():
    square, done, expected = parallel_square(), threading.Event(), X @ X
    thread = threading.Thread(target=lambda: [square(X) for _ in iter(done.is_set, True)])
    thread.start()
    try:
        for _ in range(5):
            if not (child := fork()):
                right = all(np.array_equal(square(X), expected) for _ in range(3))
                os._exit(0 if right and threading.active_count() > 1 else 1)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()
    np.testing.assert_array_equal(square(X), expected)


@posix_only
def test_a_forked_child_gets_workers_of_its_own():
    isolated(fork_while_another_thread_steps, JITGRAD_NUM_THREADS=2)


def exit_in_the_middle():
    atexit.register(lambda: print(np.array_equal(square(X), X @ X)))
    square = parallel_square()
    threading.Thread(target=lambda: [square(X).size for _ in itertools.count()], daemon=True).start()
    square(X)


def test_a_process_exits_cleanly_even_with_steps_still_running():
    assert isolated(exit_in_the_middle, JITGRAD_NUM_THREADS=2) == "True"


def fork_during_a_trace():
    tracing, forked = threading.Event(), threading.Event()

    @jg.jit(backend="numpy")
    def function(x):
        if threading.current_thread() is not threading.main_thread():
            tracing.set()
            forked.wait()
        return x + 1

    threading.Thread(target=function, args=(X,)).start()
    tracing.wait()
    if not (child := fork()):
        os._exit(int(function(1.0) != 2))
    forked.set()
    assert os.waitpid(child, 0)[1] == 0


@posix_only
def test_a_child_forked_while_another_thread_traces_can_use_the_function():
    isolated(fork_during_a_trace)


def fork_during_a_compile():
    compiling, original = threading.Event(), loader._compile

    def compile_slowly(recipe):
        compiling.set()
        time.sleep(0.05)
        return original(recipe)

    loader._compile, cache.cached, function = compile_slowly, uncached_if_fused, jg.jit(lambda x: np.cumsum(x + 1))
    threading.Thread(target=function, args=(X,)).start()
    compiling.wait()
    if not (child := fork()):
        os._exit(int(function(np.ones(2))[-1] != 4))
    assert os.waitpid(child, 0)[1] == 0


def uncached_if_fused(key, build, cached=cache.cached):
    with mock.patch.object(cache, "_private_folder", lambda: None) if "'fused'" in key else contextlib.nullcontext():
        return cached(key, build)


@posix_only
def test_a_child_forked_while_another_thread_compiles_can_compile():
    isolated(fork_during_a_compile)


def map_in_processes(method):
    square = jg.jit(np.linalg.matrix_power)
    expected = square(X, 2)
    with warnings.catch_warnings(action="ignore"), multiprocessing.get_context(method).Pool(2) as processes:
        assert all(np.array_equal(x, expected) for x in processes.starmap(square, [(X, 2)] * 4))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_compiled_function_can_be_sent_to_other_processes(method):
    isolated(map_in_processes, method, JITGRAD_NUM_THREADS=2)


def wait_for_sleep():
    square = parallel_square()
    threads, queues = zip(*pool.shared._threads)
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
    for _ in range(3):
        before = None
        while before != (before := list(map(time.clock_gettime_ns, clocks))) or not all(
            x[blocks.ASLEEP] for x in queues
        ):
            time.sleep(0.05)
        np.testing.assert_array_equal(square(X), X @ X)


@linux_only
def test_idle_workers_use_no_processor_time_and_wake_again():
    isolated(wait_for_sleep, JITGRAD_NUM_THREADS=5)


def stall_a_worker():
    """It stops in mid-task, as when it loses its core to another process or to a container's quota."""
    library = ctypes.CDLL(None)
    library.signal(signal.SIGHUP, library.sleep)  # a thread that gets signal 1 now sleeps for a second
    table.AUTOTUNED_CYCLES = 0  # or else it may find one thread quicker
    square, state, x = parallel_square(), pool.shared._state, np.ones((1500, 1500), np.float32)
    ((worker, _),) = pool.shared._threads
    square.compile(x)
    state[blocks.NARROW_UNTIL], state[blocks.LAST_STALL] = 0, time.perf_counter_ns() + 10**13  # as after another stall
    while not state[blocks.NARROW_UNTIL]:
        threading.Timer(0.01, signal.pthread_kill, (worker.ident, signal.SIGHUP)).start()
        assert (square(x) == 1500).all()
        time.sleep(1.1)  # if the signal found it between tasks, it wakes before the next try
    assert state[blocks.WIDTH] == 1


@posix_only
def test_a_thread_that_loses_its_core_is_left_out():
    isolated(stall_a_worker, JITGRAD_NUM_THREADS=2)


def interrupt_steps():
    x = np.zeros((600, 600), np.float32)
    first, second = jg.Variable(x), jg.Variable(np.zeros(3))

    @jg.jit
    def step(x, products):
        for _ in range(products):
            x = np.tanh(x @ x)
        first.assign(first + (x @ x < np.inf))
        second.assign(second + (first.sum() > 0))

    def steps_done_when_interrupted(products, delay):
        step.compile(x, products)
        with interrupted_after(delay):
            while True:
                step(x, products)
        (count,) = np.unique(np.append(first.numpy(), second.numpy()))
        return count

    step(x, 1)
    assert steps_done_when_interrupted(2000, 0.1) == 1
    for delay in np.linspace(0.001, 0.03, 20):
        count = steps_done_when_interrupted(1, delay)
    step(x, 1)
    assert second.numpy()[0] == count + 1


def test_an_interrupt_cuts_a_long_step_short_and_leaves_no_half_applied_update():
    isolated(interrupt_steps, JITGRAD_NUM_THREADS=2)


def interrupt_one_instruction():
    total = jg.Variable(np.zeros(5000))
    step = jg.jit(lambda x: total.assign(total + np.sort(np.sin(x[:, None, None] * x[:, None] + x).sum((1, 2)))))
    step.compile(np.ones(5000))
    with interrupted_after(0.1):
        step(np.ones(5000))
    assert not total.numpy().any()


def test_an_interrupt_cuts_one_long_instruction_short():
    isolated(interrupt_one_instruction, JITGRAD_NUM_THREADS=2)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_instruction_that_pauses_for_signals_goes_on_where_it_stopped(monkeypatch, threads):
    monkeypatch.setattr(tasks, "LONGEST_TASK_CYCLES", 10_000)
    monkeypatch.setattr(blocks, "POLL_CYCLES", 10_000)
    monkeypatch.setattr(pool.shared, "limit", threads)
    function = jg.jit(lambda x: (x @ x + 1)[::-1].T @ abs(x))
    for _ in range(2):
        np.testing.assert_array_equal(function(X), function.function(X))


def test_an_interrupt_while_compiling_changes_nothing_and_the_next_call_works(monkeypatch):
    def compile_interrupted(recipe, original=loader._compile):
        signal.raise_signal(signal.SIGINT)
        compiled.append(original(recipe))
        return compiled[-1]

    total, compiled = jg.Variable(np.zeros(3, np.int16)), []
    step = jg.jit(lambda x: total.assign(total + (x << 3 | 1)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "cached", uncached_if_fused)
        patch.setattr(loader, "_compile", compile_interrupted)
        step(np.ones(3, np.int16))
    signal.signal(signal.SIGINT, previous)
    assert len(compiled) == 1 and not total.numpy().any()
    assert step(np.ones(3, np.int16)).tolist() == [9] * 3


def call_from_a_handler():
    count = jg.jit(lambda x, end: jg.while_loop(lambda x: x < end, lambda x: x + 1, x))
    count(0.0, 1.0)
    signal.signal(signal.SIGVTALRM, lambda *_: count(0.0, 1.0))
    with pytest.raises(RuntimeError, match="signal handler"):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)  # in processor time, so the call is under way by then
        count(0.0, np.inf)
    assert count(0.0, 3.0) == 3


@posix_only
def test_a_signal_handler_that_calls_the_interrupted_function_gets_an_error_and_no_hang():
    isolated(call_from_a_handler)


def save_beyond_the_limit(path, killed):
    """The limit stands in for a full disk. Its signal, unless ignored, kills the process in the middle of a write."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jg.load(path)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    with pytest.raises(OSError, match=path) as caught:
        jg.save(path, np.ones(10_000))
    assert caught.value.errno == errno.EFBIG


@posix_only
@pytest.mark.parametrize("killed", [False, True])
def test_a_failed_or_killed_save_leaves_the_earlier_file_and_the_next_tidies_up(tmp_path, killed):
    path = tmp_path / "state"
    jg.save(path, "earlier")
    status, _, errors = outcome(start(save_beyond_the_limit, str(path), killed))
    assert status == (-signal.SIGXFSZ if killed else 0), errors
    assert jg.load(path) == "earlier"
    if killed:
        jg.save(path, "later")
    assert os.listdir(path.parent) == [path.name]


def exit_under_a_daemon():
    nest = {"a": [np.ones(2)], "b": types.SimpleNamespace(c=[1.0, 2.0], d=np.ones(2))}
    gradient, calls = jg.grad(lambda nest: nest["a"][0].sum()), threading.Semaphore(0)

    def call_for_ever(function):
        while True:
            function({**nest, "more": [nest] * 50})
            calls.release()

    sys.setswitchinterval(1e-5)
    for function in (gradient, jg.jit(gradient, "numpy"), jg.jit(gradient)):
        function({**nest, "more": [nest] * 50})
        for _ in range(3):
            threading.Thread(target=call_for_ever, args=(function,), daemon=True).start()
    for _ in range(20):
        calls.acquire()


def test_a_process_exits_cleanly_while_daemon_threads_take_nests_apart():
    isolated(exit_under_a_daemon)
