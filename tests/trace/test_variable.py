import copy
import pickle

import numpy as np
import pytest
from oracles import assert_same, normal, raises_here

import jitgrad as jg


def test_one_variable_under_two_names_is_one_variable(transform):
    def bump(a, b):
        a += 1
        return b * 1

    variable = jg.Variable(1.0)
    assert_same(transform(bump)(variable, variable), 2.0)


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


@pytest.mark.parametrize("read", [jg.Variable.numpy, copy.deepcopy])
def test_compiled_code_cannot_freeze_a_variables_value(read):
    variable = jg.Variable(1.0)
    with raises_here(jg.TraceError, "needs a value"):
        jg.jit(lambda: read(variable), "numpy")()


def test_an_integer_that_does_not_fit_is_refused():
    counter = jg.Variable(np.uint8(7))
    for assign in (counter.assign, jg.jit(counter.assign, "numpy")):
        with raises_here(OverflowError, "cannot assign 300 to a Variable of uint8"):
            assign(300)
    assert counter.numpy() == 7
