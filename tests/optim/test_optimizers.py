import copy
import pickle

import numpy as np
import pytest
from oracles import assert_same, fetched, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.0, 0.9), "eps": 1e-3}),
]


def values(*variables):
    return [variable.numpy() for variable in variables]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_training_matches_pytorch(torch, backend, name, settings, dtype, tolerance):
    starts = [normal(*shape, dtype=dtype) for shape in [(5, 7), (7,), (7, 3)]]
    ours, theirs = [jg.Variable(x) for x in starts], [torch.tensor(x, requires_grad=True) for x in starts]
    optimizer, reference = getattr(optim, name)(ours, **settings), getattr(torch.optim, name)(theirs, **settings)
    step = optimizer.minimize(
        lambda x, y: nn.cross_entropy(nn.relu(x @ ours[0] + ours[1]) @ ours[2], y), backend=backend
    )
    for number in range(6):
        x, y = normal(8, 5, dtype=dtype, seed=number), np.arange(number, number + 8) % 3
        if number == 3:
            optimizer.lr = reference.param_groups[0]["lr"] = 0.02
        logits = (torch.tensor(x) @ theirs[0] + theirs[1]).relu() @ theirs[2]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(y))
        reference.zero_grad()
        expected.backward()
        reference.step()
        assert_same(step(x, y), expected.detach().numpy(), tolerance)
    assert_same(values(*ours), [x.detach().numpy() for x in theirs], tolerance)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_the_two_halves_make_the_same_step(transform, name, settings):
    whole, halved = jg.Variable(normal(3)), jg.Variable(normal(3))
    step = getattr(optim, name)(**settings).minimize(lambda x: np.sin(whole * x).sum(), backend="numpy")
    optimizer = getattr(optim, name)(**settings)

    @transform
    def halves(x):
        optimizer.apply_gradients(optimizer.compute_gradients(lambda x: np.sin(halved * x).sum(), x))

    for x in (1.0, 2.0, 3.0):
        step(x), halves(x)
    assert_same(halved.numpy(), whole.numpy())


def test_gradients_can_be_changed_in_plain_numpy_between_the_halves():
    v = jg.Variable(np.float32([1, 5]))
    optimizer = optim.SGD(v, lr=1)
    [(gradient, variable)] = optimizer.compute_gradients(lambda: (v * v).sum())
    assert variable is v
    optimizer.apply_gradients([(np.clip(gradient, -3, 3), v), ([1, 1], v)])
    assert_same(v.numpy(), np.float32([-2, 1]))


def test_left_out_variables_are_the_trainable_ones_that_the_loss_depends_on(backend):
    used, frozen, count, only_aux = (
        jg.Variable(1.0),
        jg.Variable(2.0, trainable=False),
        jg.Variable(3),
        jg.Variable(4.0),
    )
    step = optim.SGD(lr=1).minimize(lambda: (used * frozen * count, only_aux * 2), has_aux=True, backend=backend)
    assert_same(step(), (6.0, 8.0))
    assert values(used, frozen, count, only_aux) == [-5, 2, 3, 4]


def test_a_variable_frozen_later_stops_moving(backend):
    a, b = jg.Variable(0.0), jg.Variable(0.0)
    step = optim.SGD([a, b], lr=1).minimize(lambda: a + b, backend=backend)
    step()
    b.trainable = False
    step()
    assert values(a, b) == [-2, -1]


def test_a_new_rate_needs_no_new_trace(backend):
    v = jg.Variable(0.0)
    optimizer = optim.SGD([v], lr=1)
    step = optimizer.minimize(lambda: v * 1, backend=backend)
    program = step.program()
    step()
    optimizer.lr *= 0.25
    step()
    assert (optimizer.lr, v.numpy()) == (0.25, -1.25)
    assert step.program() is program


def test_a_schedule_can_be_compiled_with_the_step(transform):
    v = jg.Variable(0.0)
    optimizer = optim.SGD([v], lr=1)
    step = optimizer.minimize(lambda: v * 1)

    @transform
    def scheduled():
        step()
        optimizer.lr *= 0.5

    scheduled(), scheduled()
    assert (optimizer.lr, v.numpy()) == (0.25, -1.5)


def test_a_deep_copy_trains_on_by_itself(backend):
    def step_of(optimizer):
        return optimizer.minimize(lambda: (optimizer.variables[0] ** 2).sum(), backend=backend)

    optimizer = optim.Adam([jg.Variable(normal(3))], lr=0.1)
    step_of(optimizer)()
    twin = copy.deepcopy(optimizer)
    assert_same(step_of(optimizer)(), step_of(twin)())
    assert_same(values(*twin.variables), values(*optimizer.variables))


def test_a_bad_batch_changes_nothing(backend):
    def trained(batches):
        weights = jg.Variable(normal(3, 4))
        step = optim.Adam(lr=0.1).minimize(lambda x, y: nn.cross_entropy(x @ weights, y), backend=backend)
        for labels, failure in batches:
            if failure:
                with raises_here(failure, "label"):
                    fetched(step(normal(2, 3), np.array(labels)))
            else:
                step(normal(2, 3), np.array(labels))
        return weights.numpy()

    good = [0, 3], None
    assert_same(trained([good, ([0, 4], IndexError), ([0, 1, 2], ValueError), good]), trained([good, good]))


@pytest.mark.parametrize(
    ("misuse", "kind", "message"),
    [
        (lambda v: optim.SGD([v.numpy()]), TypeError, "not ndarray"),
        (lambda v: optim.SGD(0.1), TypeError, "not float"),
        (lambda v: optim.SGD([]), ValueError, "at least one"),
        (lambda v: optim.SGD(lr=-1), ValueError, "lr"),
        (lambda v: setattr(optim.SGD(), "lr", np.float32("nan")), ValueError, "lr"),
        (lambda v: optim.SGD(nesterov=True), ValueError, "momentum"),
        (lambda v: optim.Adam(betas=(0.9, 1)), ValueError, "betas"),
        (lambda v: optim.SGD().minimize(v.sum()), TypeError, "function"),
        (lambda v: optim.SGD([v]).minimize(np.sin)(1.0), ValueError, "depends on none"),
        (lambda v: optim.SGD([v]).minimize(lambda: v * 2)(), TypeError, "scalar"),
        (lambda v: optim.SGD([v, jg.Variable(1)]).minimize(v.sum)(), TypeError, "int64"),
        (lambda v: optim.SGD().apply_gradients([(np.ones(2), v), (np.ones(3), v)]), ValueError, r"\(3,\).*\(2,\)"),
        (lambda v: optim.SGD().apply_gradients([(v, np.ones(2))]), TypeError, "gradient, variable"),
        (lambda v: optim.SGD().apply_gradients([(None, v)]), TypeError, "NoneType"),
    ],
)
def test_misuse_names_the_line_and_changes_nothing(misuse, kind, message):
    v = jg.Variable(np.ones(2))
    with raises_here(kind, message):
        misuse(v)
    assert v.tolist() == [1, 1]


class Trainer:
    def __init__(self, backend):
        self.weight = jg.Variable(0.0)
        self.step = optim.SGD([self.weight], lr=1.0, momentum=0.5).minimize(self.loss, backend=backend)

    def loss(self):
        return -self.weight


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_the_step_of_a_copied_model_trains_the_copy(backend, clone):
    original = Trainer(backend)
    original.step()
    other = clone(original)
    other.step()
    assert (original.weight.numpy(), other.weight.numpy()) == (1, 2.5)
