"""Gradients of lookups visit only the rows that were read."""

import numpy as np
import pytest

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.lower.program import Fused

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(4000, 4))
FEW, MANY = RNG.integers(0, 9, (4, 6)) * 400, RNG.integers(0, 90, (4, 140)) * 40  # with repeats


def loss(table, index):
    """The last lookup has a gradient of zero, which SparseAdam still counts as a visit."""
    return (table(index[1:]) * table(index[:-1]) ** 2).sum() + 0 * table(index[:1] + 400).sum()


def largest(step, *args):
    return max(x.size for x in step.program(*args).instructions if isinstance(x, Fused))


RULES = {
    "SGD": ("SGD", {}, {}),
    "clipped by norm": ("SGD", {}, {"clip_norm": 1.0}),
    "clipped by value": ("SGD", {"maximize": True}, {"clip_value": 0.5}),
    "Adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1}, {}),
    "SparseAdam": ("SparseAdam", {}, {}),
    "SparseAdam with options": ("SparseAdam", {"betas": (0.5, 0.6), "eps": 0.01, "maximize": True}, {}),
}


def trained_by_torch(torch, rule, batches):
    name, options, clipping = RULES[rule]
    table = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), False, 0, sparse=not clipping)
    optimizer = getattr(torch.optim, name)(table.parameters(), 0.01, **options)
    for index in batches:
        optimizer.zero_grad()
        loss(table, torch.tensor(index)).backward()
        for key, limit in clipping.items():
            getattr(torch.nn.utils, f"clip_grad_{key[5:]}_")(table.parameters(), limit)
        optimizer.step()
    return table.weight.detach().numpy()


def trainer(rule, sparse=False):
    name, options, clipping = RULES[rule]
    table = nn.Embedding.from_pretrained(TABLE, False, 0, sparse=sparse)
    return table, getattr(optim, name)(table, 0.01, **options, **clipping)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.sampled(every=12)
@pytest.mark.parametrize("batches", [MANY, FEW], ids=["sorted", "compared"])
@pytest.mark.parametrize("rule", RULES)
def test_a_step_visits_only_the_rows_that_were_read(torch, rule, batches, backend):
    table, optimizer = trainer(rule)
    step = optimizer.minimize(lambda index: loss(table, index), backend=backend)
    for index in batches:
        step(index)
    np.testing.assert_allclose(table.weight.numpy(), trained_by_torch(torch, rule, batches), 1e-9)
    assert largest(step, index) < TABLE.size / 4


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("rule", RULES)
def test_eager_steps_do_the_same(torch, rule):
    table, optimizer = trainer(rule, sparse=True)
    for index in FEW[:2]:
        optimizer.apply_gradients(optimizer.compute_gradients(lambda index: loss(table, index), index))
    for index in FEW[2:]:
        with jg.GradientTape() as tape:
            value = loss(table, index)
        optimizer.apply_gradients([(tape.gradient(value, table.weight), table.weight)])
    np.testing.assert_allclose(table.weight.numpy(), trained_by_torch(torch, rule, FEW), 1e-9)


@pytest.mark.parametrize(
    "update",
    [
        lambda w, g, lr: w - lr * g,
        lambda w, g, lr: g * -lr + w,
        lambda w, g, lr: w - g / 3 - lr * np.sign(g),
        lambda w, g, lr: w - np.clip(g, -1, 1),
        lambda w, g, lr: w - lr * g / np.sqrt((g**2).sum()),
        lambda w, g, lr: w - lr * g / np.linalg.norm(g),
        lambda w, g, lr: w - g / abs(g).max(),
    ],
)
def test_so_do_updates_that_are_written_by_hand(update):
    w, index = jg.Variable(TABLE), FEW[0]

    def step(index, lr):
        w.assign(update(w, jg.grad(lambda w: (w[index] ** 2).sum() + w[index + 1].sum())(w), lr))

    gradient = np.zeros_like(TABLE)
    np.add.at(gradient, index, 2 * TABLE[index])
    np.add.at(gradient, index + 1, 1)
    (step := jg.jit(step, "numpy"))(index, 0.1)
    np.testing.assert_allclose(w.numpy(), update(TABLE, gradient, 0.1), 1e-12)
    assert largest(step, index, 0.1) < TABLE.size / 4


def test_sparse_adam_takes_the_rows_of_a_dense_gradient_that_are_not_zero():
    w = jg.Variable(np.ones((3, 2)))
    optimizer = optim.SparseAdam(w, 0.25)
    optimizer.apply_gradients([(np.array([[1.0, 0], [0, 0], [0, 0]]), w)])
    optimizer.apply_gradients([(np.array([[0.0, 0], [0, 0], [0, 0]]), w)])
    np.testing.assert_allclose(w.numpy(), [[0.75, 1], [1, 1], [1, 1]], 1e-6)


@pytest.mark.parametrize("rule", ["SparseAdam", "Adagrad"])
def test_resuming_is_exact(rule, tmp_path):
    def run(batches, resume=False):
        table, optimizer = trainer(rule)
        step = optimizer.minimize(lambda index: loss(table, index), backend="numpy")
        if resume:
            saved = jg.load(tmp_path / "saved")
            table.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        for index in batches:
            step(index)
        jg.save(tmp_path / "saved", [table, optimizer])
        return table.weight.numpy()

    whole = run(FEW)
    run(FEW[:2])
    np.testing.assert_array_equal(run(FEW[2:], resume=True), whole)


def test_steps_in_a_native_loop_are_sparse_too():
    (table, optimizer), (other, stepwise) = trainer("SGD"), trainer("SGD")
    step = optimizer.minimize(lambda index: loss(table, index))
    epoch = jg.jit(lambda batches: jg.scan(lambda _, index: (None, step(index)), None, batches)[1], "numpy")
    expected = list(map(stepwise.minimize(lambda index: loss(other, index), backend="numpy"), FEW))
    np.testing.assert_allclose(epoch(FEW), expected, 1e-12)
    np.testing.assert_allclose(table.weight.numpy(), other.weight.numpy(), 1e-12)
    assert largest(epoch, FEW) < TABLE.size / 4


def test_a_sparse_gradient_acts_as_the_whole_array():
    table, optimizer = trainer("SGD", sparse=True)
    ((gradient, _),) = optimizer.compute_gradients(lambda index: loss(table, index), FEW[0])
    whole = jg.grad(loss)(table, FEW[0])["weight"]
    for use in (np.asarray, np.linalg.norm, lambda g: g[400] + 1, jg.jit(lambda g: 2 * g, "numpy")):
        np.testing.assert_allclose(use(gradient), use(whole))
    (w := jg.Variable(TABLE)).__isub__(-gradient / 4 * 3)
    np.testing.assert_allclose(w.numpy(), TABLE + 0.75 * whole)
    gradient *= 2
    gradient[1] = 5
    optimizer.apply_gradients([(gradient, table.weight)])
    np.testing.assert_allclose(table.weight.numpy()[2:], (TABLE - 0.02 * whole)[2:])
    np.testing.assert_allclose(table.weight.numpy()[1], TABLE[1] - 0.05)
