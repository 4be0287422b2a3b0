import copy
import pickle

import numpy as np
import pytest
from oracles import assert_same, fetched, normal, raises_here

import jitgrad as jg


def reverse(a, b):
    a.assign(a[::-1])


def transpose(a, b):
    a.assign(a.T)


def square(a, b):
    a.assign(a @ a)


def swap(a, b):
    kept = a + 0
    a.assign(b)
    b.assign(kept)


def centre(a, b):
    a -= a.mean(0)
    b += a[0]


def read_between_writes(a, b):
    first = a * 1
    a += b
    second = a.copy()
    a *= 0.5
    b.assign(0)
    return first, second, a.sum()


class Plain(np.ndarray):
    """What a Variable should act like."""

    def assign(self, value):
        self[...] = np.array(value)


@pytest.mark.parametrize("program", [reverse, transpose, square, swap, centre, read_between_writes])
@pytest.mark.parametrize("size", [3, 70])
def test_reads_and_writes_follow_program_order(transform, program, size):
    starts = [normal(size, size, seed=seed) / size for seed in range(2)]
    variables, arrays = [jg.Variable(x) for x in starts], [x.copy().view(Plain) for x in starts]
    function = transform(lambda: program(*variables))
    for _ in range(2):
        assert_same(function(), program(*arrays), 1e-12)
        assert_same([x.numpy() for x in variables], arrays, 1e-12)


def test_one_variable_under_two_names_is_one_variable(transform):
    def bump(a, b):
        a += 1
        return b * 1

    variable = jg.Variable(1.0)
    assert_same(transform(bump)(variable, variable), 2.0)


def test_values_handed_in_or_out_are_copies(transform):
    start = np.zeros(3)
    variable = jg.Variable(start)
    step = transform(lambda: variable.assign(variable + 1)[...])
    kept = [variable.numpy(), np.asarray(variable), step(), step(), step()]
    assert_same([start, *kept], [np.full(3, value) for value in (0.0, 0.0, 0.0, 1.0, 2.0, 3.0)])


def test_an_assignment_from_python_is_seen_by_compiled_code(transform):
    variable = jg.Variable(np.float32([1, 2]))
    step = transform(lambda: variable.assign(variable * 2).sum())
    step()
    variable += np.float64([1, 1])
    assert_same(step(), np.float32(16))


def test_a_variable_acts_as_an_array_outside_any_trace():
    x = normal(2, 3)
    variable = jg.Variable(x)

    def uses(v):
        return v @ v.T, x * v, np.exp(v), v[0], v.cumsum(), np.median(v), np.stack([v, v]), v.tolist(), len(v)

    assert_same(uses(variable), uses(x))
    assert f"{jg.Variable(0.25):.1e}" == "2.5e-01"


@pytest.mark.parametrize(
    "write",
    [
        lambda v: v[0].__setitem__(0, 1),
        lambda v: np.clip(v, 1, 2, out=v),
    ],
)
def test_a_write_that_would_be_lost_is_an_error(write):
    with pytest.raises((ValueError, jg.TraceError)):
        write(jg.Variable(np.zeros((2, 2))))


@pytest.mark.parametrize(("value", "message"), [(np.ones(3, int), r"int64\[3\].*int64\[2\]"), (0.5, "float64")])
def test_an_assignment_keeps_the_shape_and_kind(transform, value, message):
    variable = jg.Variable([1, 2])
    for assign in (variable.assign, transform(variable.assign)):
        with raises_here(ValueError, message):
            assign(value)
    assert variable.tolist() == [1, 2]


def test_a_failed_check_leaves_all_state_alone(backend):
    count = jg.Variable(0)
    function = jg.jit(lambda x, i: (count.assign(count + 1) + 0, x[i]), backend)
    with raises_here(IndexError, "index 5"):
        fetched(function(normal(3), np.array(5)))
    assert count.numpy() == 0


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_up_to_date(transform, duplicate):
    variable = jg.Variable(np.float32([1, 2]), trainable=False)
    step = transform(lambda v: v.assign(v * 2).sum())
    step(variable)
    twin = duplicate(variable)
    step(twin)
    assert_same((variable.numpy(), twin.numpy()), (np.float32([2, 4]), np.float32([4, 8])))
    assert not twin.trainable


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_deep_copy_keeps_ties(duplicate):
    variable = jg.Variable(1.0)
    first, second = duplicate([variable, variable])
    assert first is second is not variable


@pytest.mark.parametrize("read", [jg.Variable.numpy, copy.deepcopy, float])
def test_compiled_code_cannot_freeze_a_variables_value(read):
    variable = jg.Variable(1.0)
    with raises_here(jg.TraceError, "needs a value"):
        jg.jit(lambda: read(variable), "numpy")()


def test_a_variable_made_on_every_call_is_an_error(backend):
    with raises_here(jg.TraceError, r"(?s)every call.*jg\.Variable\(1\.0\)"):
        jg.jit(lambda x: x * jg.Variable(1.0), backend)(1.0)


def test_an_integer_that_does_not_fit_is_refused():
    counter = jg.Variable(np.uint8(7))
    for assign in (counter.assign, jg.jit(counter.assign, "numpy")):
        with raises_here(OverflowError, "cannot assign 300 to a Variable of uint8"):
            assign(300)
    assert counter.numpy() == 7
