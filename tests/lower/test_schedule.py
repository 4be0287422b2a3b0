import numpy as np
import pytest
from lower.checker import checked

import jitgrad as jg
from jitgrad import nn, optim

START = np.arange(37.0 * 37).reshape(37, 37) % 5


def assign(variable, value):
    """For a Variable or a plain array."""
    value = np.broadcast_to(value.astype(variable.dtype), variable.shape)
    if isinstance(variable, jg.Variable):
        variable.assign(value)
    else:
        variable[...] = value.copy()


def swap(a, b):
    kept = a + 0
    assign(a, b)
    assign(b, kept)


@pytest.mark.parametrize(
    "change",
    [
        lambda a, b: assign(a, a[::-1]),
        lambda a, b: assign(a, a.T + a),
        lambda a, b: assign(a, a @ a),
        lambda a, b: assign(a, b @ b + a),
        lambda a, b: assign(a, a - a.sum(0)),
        lambda a, b: assign(a, a - a[0]),
        lambda a, b: assign(a, a[a[0].astype(int)]),
        lambda a, b: (assign(a, a @ b), assign(b, a @ b), assign(a, a + 1)),
        swap,
    ],
    ids=["reverse", "transpose", "square", "epilogue", "sum", "row", "gather", "in turn", "swap"],
)
def test_assignments_give_what_eager_code_gives(backend, change):
    expected = START.copy(), START[::-1] * 2
    variables = [jg.Variable(x) for x in expected]
    compiled = jg.jit(lambda a, b: [change(a, b), None][1], backend=backend)
    checked(compiled.program(*variables))
    for _ in range(2):
        compiled(*variables)
        change(*expected)
    for variable, value in zip(variables, expected):
        np.testing.assert_array_equal(variable.numpy(), value)


def test_a_failed_check_leaves_state_that_was_assigned_before_it(backend):
    count, weights = jg.Variable(0), jg.Variable(np.ones((3, 4), np.float32))

    def loss(x, labels):
        count.assign(count + 1)
        return nn.cross_entropy(x @ weights, labels)

    step = optim.Adam([weights]).minimize(loss, backend=backend)
    x = np.eye(2, 3, dtype=np.float32)
    float(step(x, np.array([0, 3])))
    before = weights.numpy()
    with pytest.raises(IndexError, match="label 4 is out of range"):
        float(step(x, np.array([0, 4])))
    assert count.numpy() == 1
    np.testing.assert_array_equal(weights.numpy(), before)
    float(step(x, np.array([0, 3])))
    assert count.numpy() == 2


def test_the_first_failure_in_program_order_is_raised(backend):
    def function(x, i, j):
        early = j.max()
        return x[(i @ i).max()] + x[early]

    with pytest.raises(IndexError, match="index 18 "):
        float(jg.jit(function, backend=backend)(np.ones(3), np.full((2, 2), 3), np.array([7, 7])))


@pytest.mark.parametrize("source", ["argument", "result", "variable", "captured"])
def test_a_failed_check_reports_the_value_wherever_it_lies(backend, source):
    variable, captured = jg.Variable(77), np.array([0, 77])
    functions = {
        "argument": lambda x, i: [x[i]],
        "result": lambda x, i: [x[i * i // 77], i * i // 77],
        "variable": lambda x, i: [x[variable]],
        "captured": lambda x, i: [x[np.asarray(captured, like=x)[1]]],
    }
    with pytest.raises(IndexError, match="index 77 "):
        float(jg.jit(functions[source], backend=backend)(np.ones(3), np.array(77))[0])


def test_zeros_are_not_laid_out_long_before_they_are_needed():
    norm, x = jg.nn.BatchNorm2d(8), np.ones((4, 8, 4, 4), np.float32)

    def network(x, labels, w):
        for _ in range(8):
            x = jg.nn.conv2d(norm(x), w, padding=2)[..., 1:-1, 1:-1]
        return jg.nn.cross_entropy(x.sum((2, 3)), labels)  # its check holds up the norm's writes

    program = jg.jit(network).program(x, np.zeros(4, int), np.ones((8, 8, 3, 3), np.float32))
    assert program.arena_bytes < 8 * 4 * x.nbytes  # which the padded images alone would take
