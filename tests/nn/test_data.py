"""`Parameter.data` behaves as PyTorch's does."""

import copy
import pickle

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import nn

START = np.arange(6.0).reshape(2, 3) + 0.3


def restore(w, zeros, init):
    kept = w.data
    w.data = zeros
    seen = w.data.sum() + kept.sum()
    w.data = kept
    return seen


def restore_a_view(w, zeros, init):
    row = w.data[1]
    w.data = zeros
    w.data[0] = row
    return row * 1


def write_to_the_old_values(w, zeros, init):
    kept = w.data
    row = kept[0]
    w.data = zeros + 1
    kept *= 2
    kept[0, 1] = 7
    return row * 1


def follow_writes(w, zeros, init):
    kept, column = w.data, w.data[:, 1]
    w.data *= 2
    w.data[0] = 5
    w.data[1] += 1
    w.data[1, 2] -= 3
    return kept.sum() + column


def write_to_views(w, zeros, init):
    w.data[0][1] = 9
    w.data.T[2] *= 3
    w.data.reshape(-1)[3:4] += 2
    w.data.ravel()[0] = -1
    w.data.swapaxes(0, 1)[1, 1] = 4
    for row in w.data:
        row += 1
    return w.data * 1


def write_to_copies(w, zeros, init):
    picked, flat = w.data[[0, 1]], w.data.T.reshape(-1)
    w.data[[1], [2]] = 8
    w.data[w.data < 1] = 0
    return picked.sum() + flat


def initialise(w, zeros, init):
    init.ones_(w.data)
    init.constant_(w.data[:, 1:], 3)
    return w.data * 1


def assign_its_own_view(w, zeros, init):
    w.data = w.data.reshape(3, 2).T * 1
    w.data = w.data[:]
    return w.data * 1


def taped(function):
    def run():
        with jg.GradientTape():
            result = function()
        return result

    return run


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize(
    "program",
    [
        restore,
        restore_a_view,
        write_to_the_old_values,
        follow_writes,
        write_to_views,
        write_to_copies,
        initialise,
        assign_its_own_view,
    ],
)
def test_a_program_does_what_it_does_in_pytorch(torch, program, kind):
    def under_grad(function):
        return lambda: jg.grad(lambda t: (t, function()), has_aux=True)(1.0)[1]

    for way in (lambda f: f, taped, under_grad, lambda f: jg.jit(f, "numpy")):
        ours, theirs = kind(START), torch.nn.Parameter(torch.tensor(START))
        run = way(lambda w=ours: program(w, np.zeros((2, 3)), nn.init))
        for _ in range(2):
            expected = program(theirs, torch.zeros(2, 3, dtype=torch.float64), torch.nn.init)
            np.testing.assert_allclose(run(), expected.numpy())
            np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy())


def test_no_gradient_passes(transform):
    w = nn.Parameter(START)

    def loss(w):
        return (w + (np.round(w.data) - w.data)).sum() + (w[0] * w.data[1]).sum()

    np.testing.assert_allclose(transform(lambda: jg.grad(loss)(w))(), [1 + START[1], [1, 1, 1]])


def test_eager_code_can_read_it_as_numbers():
    w = nn.Parameter(START)
    gradient = jg.grad(lambda w: w.sum() * float(w.data[0, 1]) * w.data.numpy()[0, 0] * np.asarray(w.data)[1, 0])(w)
    np.testing.assert_allclose(gradient, np.full((2, 3), 1.3 * 0.3 * 3.3))


def test_numpy_writes_through_it(transform):
    w = nn.Parameter(START)

    def write(i):
        np.minimum(w.data, 4, out=w.data)
        np.add.at(w.data[0], [1, 1], 1.0)
        w.data[i][0] = -1

    transform(write)(np.int64(1))
    np.testing.assert_allclose(w.numpy(), [[0.3, 3.3, 2.3], [-1, 4, 4]])


def test_compiled_code_follows_what_it_captured(backend):
    w = nn.Parameter(START)
    kept = w.data
    total = jg.jit(lambda: kept.sum(), backend)
    assert total() == pytest.approx(START.sum())
    w.data *= 2
    assert total() == pytest.approx(2 * START.sum())
    w.data = np.zeros((2, 3))
    with pytest.raises(ValueError, match=r"\.data\.copy\(\)"):
        float(total())


def test_old_values_that_compiled_code_overwrote_are_an_error(backend):
    w = nn.Parameter(START)

    @jg.jit(backend=backend)
    def halve():
        w.data = w.data / 2

    for _ in range(2):
        kept = w.data
        halve()
        with pytest.raises(ValueError, match=r"\.data\.copy\(\)"):
            w.data = kept
    np.testing.assert_allclose(w.data, START / 4)


def test_copies_keep_their_values():
    w = nn.Parameter(START)
    kept = w.data
    copies = [kept.copy(), copy.deepcopy(kept), pickle.loads(pickle.dumps(kept)), copy.deepcopy(w).data]
    w.data += 1
    for x in copies:
        np.testing.assert_array_equal(x, START)


def test_it_serves_as_an_argument_and_inside_transforms(transform):
    w = nn.Parameter(START)

    def loss(w, x):
        rows = jg.vmap(lambda row: (row * w.data[0] * w[1]).sum())(x)
        total, _ = jg.scan(lambda total, y: (total + y * w.data.sum(), None), np.float64(0), rows)
        return total + jg.checkpoint(lambda y: (y * w.data).sum())(w)

    expected = START + np.outer([0, 1], START.sum() * START[0] * START.sum(0))
    np.testing.assert_allclose(transform(lambda x: jg.grad(loss)(w, x))(w.data), expected)


def test_a_plain_variable_refuses_it():
    with pytest.raises(AttributeError, match="assign"):
        jg.Variable(START).data = 0
