import ctypes
import hashlib
import threading
import time

import numpy as np
import pytest
from backends.numerics import whole_numbers
from isolation import isolated

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.backends.cpu import blocks, loader, pool, table, target, tasks
from jitgrad.backends.cpu.native import autotuning, compiler, runner


def from_python(function):
    """A native function of words. One that returns None gives a word that means nothing."""
    image = target.machine(*target.current()[:3]).emit_object(compiler.module_of(function, loader.SYMBOL))
    code = loader.Code(image, {})
    return lambda *words: ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(words)))(code.address)(*words)


def hand_over_tiny_tasks(calls):
    tasks.CYCLES_PER_THREAD, tasks.CYCLES_PER_MOVED_BYTE, tasks.CYCLES_PER_TASK = 2, 0, 200
    table.AUTOTUNED_CYCLES = 0

    def function(x):
        for rows in (64, 3, 40, 2, 17, 64, 5) * 4:
            x = np.concatenate([x[:rows] + 1, x[rows:]])[::-1]
        return x

    x = whole_numbers((64, 200), np.float32)
    compiled, expected = jg.jit(function), function(x)
    for number in range(calls):
        pool.shared._state[blocks.NARROW_UNTIL] = 0
        assert np.array_equal(compiled(x), expected)
        time.sleep(0.002 * (number % 50 == 0))  # about as long as a worker takes to fall asleep
    assert threading.active_count() > 2


@pytest.mark.parametrize(("threads", "calls"), [(6, 2000), (64, 100)])
def test_no_task_is_lost_or_repeated_among_more_threads_than_cores(threads, calls):
    isolated(hand_over_tiny_tasks, calls, JITGRAD_NUM_THREADS=threads)


@pytest.mark.parametrize("setting", ["0", "-1", "two"])
def test_a_bad_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("JITGRAD_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="JITGRAD_NUM_THREADS"):
        pool.thread_count()


def train():
    jg.random.seed(0)
    random, results = np.random.default_rng(0), []

    def data(*shape):
        return random.normal(size=shape).astype(np.float32)

    lstm, pooled = nn.LSTM(32, 96, batch_first=True), [nn.ReLU(), nn.MaxPool2d(2)]
    models = [
        (nn.Sequential(nn.Linear(600, 250), nn.BatchNorm1d(250), nn.Tanh(), nn.Dropout(0.1)), data(1100, 600)),
        (nn.Sequential(nn.Conv2d(1, 16, 3), *pooled, nn.Conv2d(16, 32, 3), *pooled), data(50, 1, 28, 28)),
        (nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True), data(6, 130, 64)),
        (lambda x: lstm(x)[0], data(50, 20, 32)),
    ]
    for model, x in models:
        optimizer = optim.Adam()
        step = optimizer.minimize(lambda x, model=model: np.square(model(x) - 1).mean())
        results += [step(x) for _ in range(3)] + list(optimizer.state_dict().values())
    results += jg.jit(lambda x: (x.sum(), x.sum(0), x.var(1), x.reshape(4, -1) @ x.reshape(-1, 4)))(data(2100, 1000))
    results += jg.jit(lambda x: (np.linalg.inv(x), np.linalg.eigh(x)[1], x.cumsum(), np.sort(x)))(data(200, 40, 40))
    assert threading.active_count() == pool.thread_count()
    print(hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest())


@pytest.mark.slow
def test_results_are_the_same_to_the_bit_in_every_run_on_any_number_of_threads():
    assert len({isolated(train, JITGRAD_NUM_THREADS=count) for count in (1, 2, 8, 8)}) == 1


def test_repeated_stalls_narrow_a_team_by_steps_and_it_widens_soon_after():
    note_stall = from_python(lambda pool, team, waited: runner.note_stall(pool, team, waited))
    width_now = from_python(lambda pool: runner.width_now(pool))
    state, far = np.zeros(8, np.int64), time.monotonic_ns() + 10**12
    note_stall(state.ctypes.data, 64, 3_000_000)
    assert width_now(state.ctypes.data) >= pool.MOST_THREADS  # one stall is let go
    widths, penalties = [64], []
    while widths[-1] > 1:
        state[blocks.LAST_STALL] = far
        note_stall(state.ctypes.data, widths[-1], 3_000_000)
        state[blocks.NARROW_UNTIL] = far
        widths.append(width_now(state.ctypes.data))
        penalties.append(state[blocks.PENALTY] // 10**6)
    assert widths[:4] == [64, 48, 36, 27] and penalties[:8] == [3, 6, 12, 24, 48, 96, 100, 100]
    state[blocks.NARROW_UNTIL] = time.monotonic_ns() - 50_000_000
    assert width_now(state.ctypes.data) >= 64


@pytest.mark.parametrize("times", [(100, 250), (700, 300), (100, 900)], ids=str)
def test_a_short_program_keeps_to_the_quicker_way_and_follows_a_change(times):
    note_call = from_python(lambda state, spent: autotuning.note_call(state, spent))
    state = np.array(blocks.NEW_AUTOTUNER)
    for shared, alone in (times, times[::-1]):
        spent = []
        for _ in range(30_000):
            spent.append(alone if state[blocks.ALONE] else shared)
            note_call(state.ctypes.data, spent[-1])
        assert np.mean(spent[10_000:]) < 1.01 * min(times)
