import atexit
import hashlib
import itertools
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends.isolation import isolated
from backends.numerics import whole_numbers

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.backends.cpu import blocks, pool, tasks

X = whole_numbers((300, 300), np.float32)


def parallel_square():
    square = jg.jit(lambda x: x @ x)
    np.testing.assert_array_equal(square(X), X @ X)
    assert threading.active_count() > 1
    return square


def train():
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(1100, 600)).astype(np.float32), random.integers(0, 10, 1100)
    first, second = (
        jg.Variable(random.normal(size=shape).astype(np.float32) / 20) for shape in ((600, 250), (250, 10))
    )

    def loss(x, labels):
        return nn.cross_entropy(np.tanh(nn.batch_norm(x @ first)) @ second, labels) + (first * first).mean()

    step = optim.Adam().minimize(loss)
    results = [step(x, labels) for _ in range(3)]
    results += jg.jit(lambda x: (x.sum(), x.sum(0), x.reshape(4, -1) @ x.reshape(-1, 4)))(x)
    assert threading.active_count() == pool.thread_count()
    print(hashlib.sha256(b"".join(x.tobytes() for x in (*results, first.numpy(), second.numpy()))).hexdigest())


def test_results_are_the_same_to_the_bit_on_any_number_of_threads():
    assert len({isolated(train, JITGRAD_NUM_THREADS=count) for count in (1, 2, 8)}) == 1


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


def hand_over_tiny_tasks():
    tasks.CYCLES_PER_THREAD, tasks.CYCLES_PER_MOVED_BYTE, tasks.CYCLES_PER_TASK = 2, 0, 200

    def function(x):
        for rows in (64, 3, 40, 2, 17, 64, 5) * 4:
            x = np.concatenate([x[:rows] + 1, x[rows:]])[::-1]
        return x

    x = whole_numbers((64, 200), np.float32)
    compiled, expected = jg.jit(function), function(x)
    for number in range(2000):
        pool.shared._state[blocks.NARROW_UNTIL] = 0
        assert np.array_equal(compiled(x), expected)
        time.sleep(0.002 * (number % 50 == 0))  # about as long as a worker takes to fall asleep
    assert threading.active_count() > 2


def test_no_task_is_lost_or_repeated_among_more_threads_than_cores():
    isolated(hand_over_tiny_tasks, JITGRAD_NUM_THREADS=6)


def fork_while_another_thread_steps():
    square, done, expected = parallel_square(), threading.Event(), X @ X
    thread = threading.Thread(target=lambda: [square(X) for _ in iter(done.is_set, True)])
    thread.start()
    try:
        for _ in range(5):
            with warnings.catch_warnings(action="ignore"):
                child = os.fork()
            if not child:
                signal.alarm(100)
                right = all(np.array_equal(square(X), expected) for _ in range(3))
                os._exit(0 if right and threading.active_count() > 1 else 1)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()
    np.testing.assert_array_equal(square(X), expected)


def test_a_forked_child_gets_workers_of_its_own():
    isolated(fork_while_another_thread_steps, JITGRAD_NUM_THREADS=2)


def exit_in_the_middle():
    atexit.register(lambda: print(np.array_equal(square(X), X @ X)))
    square = parallel_square()
    threading.Thread(target=lambda: [square(X).size for _ in itertools.count()], daemon=True).start()
    square(X)


def test_a_process_exits_cleanly_even_with_steps_still_running():
    assert isolated(exit_in_the_middle, JITGRAD_NUM_THREADS=2) == "True"


def wait_for_sleep():
    square = parallel_square()
    seats = pool.shared._words[2 : 1 + threading.active_count()]
    for _ in range(3):
        while not seats[:, blocks.ASLEEP].all():
            time.sleep(0.01)
        np.testing.assert_array_equal(square(X), X @ X)


def test_idle_workers_sleep_and_wake_again():
    isolated(wait_for_sleep, JITGRAD_NUM_THREADS=3)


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
        step.program(x, products)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, delay)
            while True:
                step(x, products)
        (count,) = np.unique(np.append(first.numpy(), second.numpy()))
        return count

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    step(x, 1)
    assert steps_done_when_interrupted(2000, 0.1) == 1
    for delay in np.linspace(0.001, 0.03, 20):
        count = steps_done_when_interrupted(1, delay)
    step(x, 1)
    assert second.numpy()[0] == count + 1


def test_an_interrupt_cuts_a_long_step_short_and_leaves_no_half_applied_update():
    isolated(interrupt_steps, JITGRAD_NUM_THREADS=2)


@pytest.mark.parametrize("setting", ["0", "-1", "two"])
def test_a_bad_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("JITGRAD_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="JITGRAD_NUM_THREADS"):
        pool.thread_count()
