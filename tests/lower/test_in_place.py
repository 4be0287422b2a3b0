"""A write to part of a Variable costs that part, and a failure after it leaves the Variable as it was."""

import math
import signal
import tracemalloc

import numpy as np
import pytest
from systems import interrupted_after

import jitgrad as jg
from jitgrad.lower.program import Fused, Matmul, kernel_of

TABLE = np.random.default_rng(0).normal(size=(1024, 8))
X, ROW, MANY = np.arange(8.0), np.int64(5), np.array([3, 900, 3, -1])


def by_slice(v, i, many, x):
    v[3:5, 2:] = x[2:]


def by_position(v, i, many, x):
    v[i] = x
    v[i, 2] += 1
    v[i : i + 2] *= 2


def by_array(v, i, many, x):
    v[many] = x * many[:, None]
    v[many] += 1


def through_a_view(v, i, many, x):
    v[many, 2:5] = x[:3] * many[:, None]
    v.reshape(32, 32, 8)[many % 32, :2, i] = 3
    np.add.at(v, (many, 1), 1)


def by_adding(v, i, many, x):
    np.add.at(v, many, x)


def swapping(v, i, many, x):
    old = v[i].copy()
    v[i] = v[7]
    v[7] = old
    return old


def read_back(v, i, many, x):
    v[i] = x
    y = v[:10] @ x
    v[i + 1] = y[:8]
    return v[:10].sum(0)


def in_a_scan(v, i, many, x):
    def step(carry, j):
        v[j] = v[j - 1] + carry
        return carry + 1, None

    jg.scan(step, x, many)


def in_a_while(v, i, many, x):
    while i > 0:
        v[i] += v[i + 1]
        i = i - 1


def in_a_branch(v, i, many, x):
    if x[1] > 0:
        v[i] = x
    if x[1] < 0:
        v[i] = 0
    else:
        v[2, 3] += 1


def in_a_branch_in_a_loop(v, i, many, x):
    for j in range(i):
        if v[j, 0] > 0:
            v[j] = -v[j]


WRITES = [by_slice, by_position, by_array, through_a_view, by_adding, swapping, read_back]
WRITES += [in_a_scan, in_a_while, in_a_branch, in_a_branch_in_a_loop]


def expected(write, calls=1):
    v = TABLE.copy()
    if write is in_a_scan:
        for k, j in [*enumerate(MANY)] * calls:
            v[j] = v[j - 1] + X + k
        return v, None
    return v, [write(v, ROW, MANY, X) for _ in range(calls)][-1]


def largest(function, *args):
    """The most indices that a kernel walks, apart from the copy that ends an undo log."""
    kernels = [kernel_of(x) for x in function.program(*args).instructions if isinstance(x, Fused | Matmul)]
    return max(x.size for x in kernels if not all(y.shape == (TABLE.size,) and y.origin for y in x.written))


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_costs_its_part(write, backend):
    v = jg.Variable(TABLE)
    f = jg.jit(lambda *args: write(v, *args), backend)
    found, (table, result) = [f(ROW, MANY, X) for _ in range(3)][-1], expected(write, 3)
    np.testing.assert_allclose(v.numpy(), table, 1e-12)
    if result is not None:
        np.testing.assert_allclose(found, result, 1e-12)
    assert largest(f, ROW, MANY, X) <= 128


@pytest.mark.sampled(every=11)
@pytest.mark.parametrize("write", WRITES)
def test_a_failure_after_a_write_undoes_it(write, backend):
    v, count = jg.Variable(TABLE), jg.Variable(0)

    def function(shift):
        write(v, ROW, MANY, X)
        count.assign(count + 1)
        return X[shift + (v[ROW, 0] == math.inf)]

    f = jg.jit(function, backend)
    for calls in range(3):
        with pytest.raises(IndexError, match="index 8"):
            float(f(np.int64(8)))
        np.testing.assert_allclose(v.numpy(), expected(write, calls)[0] if calls else TABLE, 1e-12)
        assert int(count) == calls and f(np.int64(1)) == 1


@pytest.mark.parametrize("steps", [3, 200])
def test_a_loop_that_outgrows_its_log_is_undone(steps, backend):
    v = jg.Variable(TABLE)

    def function(n, fault):
        for j in range(n):
            v[j % 150] += 1 + X[fault * (j == n - 1)]

    f, table = jg.jit(function, backend), TABLE.copy()
    for _ in range(2):
        with pytest.raises(IndexError):
            f(np.int64(steps), np.int64(9))
            v.numpy()
        np.testing.assert_array_equal(v.numpy(), table)
        f(np.int64(steps), np.int64(0))
        np.add.at(table, np.arange(steps) % 150, 1)
        np.testing.assert_array_equal(v.numpy(), table)


@pytest.mark.slow
@pytest.mark.parametrize("passed", ["captured", "argument", "strided"])
@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("write", [by_slice, by_array, read_back, in_a_while, in_a_branch])
def test_a_plain_array_is_written_in_place_too(write, passed, backend):
    table = np.repeat(TABLE, 2, 1)[:, ::2] if passed == "strided" else TABLE.copy()

    def function(shift, v=None):
        write(table if v is None else v, ROW + shift * 0, MANY, X + shift * 0)
        return X[shift]

    f, given = jg.jit(function, backend), [table] * (passed != "captured")
    for calls in range(1, 4):
        f(np.int64(0), *given)
        with pytest.raises(IndexError):
            f(np.int64(8), *given)
        np.testing.assert_allclose(table, expected(write, calls)[0], 1e-12)
    if backend == "cpu":
        f.profile(np.int64(0), *given)
        np.testing.assert_allclose(table, expected(write, calls)[0], 1e-12)
        assert largest(f, np.int64(0), *given) <= 128


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, bool])
def test_adding_at_repeated_places_costs_its_part_in_any_dtype(dtype):
    v, table = jg.Variable(np.zeros(TABLE.shape, dtype)), np.zeros(TABLE.shape, dtype)
    f = jg.jit(lambda v, many: np.add.at(v, many, (X * 30).astype(dtype)), "numpy")
    f(v, MANY), f.function(table, MANY)
    np.testing.assert_array_equal(v.numpy(), table)
    assert largest(f, v, MANY) <= 128


def test_an_exception_in_a_callback_undoes_a_write_that_it_was_shown(backend):
    v = jg.Variable(TABLE)

    def refuse(row):
        raise KeyError(row.sum())

    def function(i):
        v[i] = X
        return jg.callback(refuse, X, v[i])

    with pytest.raises(KeyError, match="28"):
        jg.jit(function, backend)(ROW)
    np.testing.assert_array_equal(v.numpy(), TABLE)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
def test_an_interrupt_undoes_the_writes_of_a_loop(backend):
    v = jg.Variable(TABLE)

    def function(n):
        for j in range(n):
            v[j % 7] += 1

    f = jg.jit(function, backend)
    f.compile(ROW)
    with interrupted_after(0.05):
        f(np.int64(1 << 60))
    np.testing.assert_array_equal(v.numpy(), TABLE)


@pytest.mark.parametrize("where", ["outside", "grad", "tape"])
@pytest.mark.parametrize("write", [x for x in WRITES if x not in (in_a_scan, swapping)])
def test_an_eager_write_copies_nothing_else(write, where):
    v = jg.Variable(np.tile(TABLE, (64, 1)))
    table = v.numpy()

    def function(x):
        return x.sum(), write(v, ROW, MANY, X) if write is not through_a_view else v.__setitem__((MANY, 2), 1)

    def call():
        if where == "tape":
            with jg.GradientTape():
                return function(X)
        return jg.grad(function, has_aux=True)(X) if where == "grad" else function(X)

    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found, v = v.numpy(), table
    function(X), function(X)
    np.testing.assert_allclose(found, table, 1e-12)
    assert peak < table.nbytes / 4


@pytest.mark.parametrize("change", ["part", "all", "compiled"])
def test_a_tape_keeps_the_values_that_it_read(change, backend):
    v, double = jg.Variable(TABLE), jg.jit(lambda: v.assign(2 * v).sum(), backend)
    double(), v.assign(TABLE)
    with jg.GradientTape() as tape:
        x = tape.watch(X)
        row, loss = v[5], (v @ x).sum()
    {"part": lambda: v.__setitem__(MANY + 2, 0), "all": lambda: v.assign(0), "compiled": double}[change]()
    np.testing.assert_allclose(tape.gradient(loss, x), TABLE.sum(0))
    np.testing.assert_array_equal(row, TABLE[5])


def test_a_slice_keeps_its_values_across_an_eager_write():
    v = jg.Variable(TABLE)

    def function(x):
        old = v[5]
        v[5] = 0
        return (old * x + v[5]).sum()

    np.testing.assert_array_equal(jg.grad(function)(X), TABLE[5])


def test_outside_a_trace_only_the_variable_itself_takes_a_write():
    v = jg.Variable(np.zeros((3, 2)))
    for _ in range(20):  # Python changes the instructions that it has run often
        v[1] += 1
        v[1:] *= 1
    row = v[1]
    with pytest.raises(ValueError, match="read-only"):
        row += 1
    with pytest.raises(IndexError):
        np.add.at(v, [0, 3], 1)
    assert v.tolist() == [[0, 0], [20, 20], [0, 0]]


@pytest.mark.parametrize("write", [by_slice, by_position, by_array, through_a_view, read_back])
def test_a_complex_variable_is_written_in_place_and_undone(write):
    v, table = jg.Variable(TABLE * 1j), TABLE * 1j
    f = jg.jit(lambda shift: (write(v, ROW, MANY, X + 2j), X[shift]), "numpy")
    f(ROW), write(table, ROW, MANY, X + 2j)
    with pytest.raises(IndexError):
        f(ROW + 3)
    np.testing.assert_allclose(v.numpy(), table, 1e-12)
    assert largest(f, ROW) <= 256


@pytest.mark.slow
def test_numba_code_has_no_undo_log_and_so_writes_last():
    numba, v = pytest.importorskip("numba"), jg.Variable(TABLE)

    def function(i):
        v[3] += 1
        return X[i]

    native = jg.jit(function).to_numba(ROW)
    call = numba.njit(lambda i: native(i))
    with pytest.raises(IndexError):
        call(9)
    assert call(2) == 2
    np.testing.assert_array_equal(v[3], TABLE[3] + 1)
