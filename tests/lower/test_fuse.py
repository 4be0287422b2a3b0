import numpy as np
import pytest
from lower.checker import checked

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.lower.groups import LARGEST_GROUP
from jitgrad.lower.program import Fused, Matmul

X = np.random.default_rng(0).normal(size=(24, 10)).astype(np.float32)
LABELS = np.arange(24) % 10


def instructions(function, *args):
    return checked(jg.jit(function, backend="numpy").program(*args)).instructions


def own_softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.tanh(x * 2 + 1) * x - x[::-1],
        nn.softmax,
        lambda x: nn.softmax(x, axis=0),
        own_softmax,
        jg.grad(lambda x: (nn.softmax(x) * X).sum()),
        lambda x: nn.batch_norm(x, X[0], X[1]),
        jg.grad(lambda x: (nn.batch_norm(x, X[0], X[1]) * X).sum()),
        lambda x: nn.relu(x @ X.T + X[:, 0]),
    ],
    ids=["map", "softmax", "by columns", "user's", "softmax gradient", "batch norm", "its gradient", "dense layer"],
)
def test_it_is_a_single_kernel(function):
    assert len(instructions(function, X)) == 1


def test_cross_entropy_and_its_gradient_walk_the_logits_in_one_kernel():
    found = instructions(jg.value_and_grad(nn.cross_entropy), X, LABELS)
    assert sum(isinstance(x, Fused) and x.size >= X.size for x in found) == 1


@pytest.mark.parametrize(
    ("optimizer", "arrays"), [(optim.SGD, 1), (lambda: optim.SGD(momentum=0.9), 2), (optim.Adam, 3)]
)
def test_a_weight_gradient_and_its_update_are_one_instruction(optimizer, arrays):
    first, second = jg.Variable(np.ones((10, 7), np.float32)), jg.Variable(np.ones((7, 10), np.float32))
    step = optimizer().minimize(lambda x, y: nn.cross_entropy(nn.relu(x @ first) @ second, y), backend="numpy")
    program = checked(step.program(X, LABELS))
    for weights in (first, second):
        (writer,) = (x for x in program.instructions if any(buffer.origin is weights for buffer in x.written))
        assert isinstance(writer, Matmul)
        assert [buffer.kind for buffer in writer.written] == ["variable"] * arrays


@pytest.mark.usefixtures("unrolled")
def test_a_long_expression_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for _ in range(500):
            x = np.tanh(x) + x
        return x

    found = instructions(chain, X)
    assert 1 < len(found) < 20
    assert max(len(x.steps) for x in found) < 2 * LARGEST_GROUP


def test_shared_work_is_done_once_and_unused_work_not_at_all():
    (kernel,) = instructions(lambda x: (np.sin(x), np.exp(x) + np.exp(x))[1], X)
    assert [step.op for step in kernel.steps] == ["load", "exp", "add", "store"]


def test_views_are_not_copied():
    (kernel,) = instructions(lambda x: x[::-2, 1:][1:].T.reshape(3, 3, 11)[None] + 1, X)
    assert [step.op for step in kernel.steps] == ["load", "constant", "add", "store"]


def test_what_follows_a_product_with_many_short_rows_fuses_with_its_sum():
    rows = np.ones((2000, 3))
    found = instructions(jg.value_and_grad(lambda w: np.exp(np.tanh(rows @ w)).sum()), np.ones(3))
    (kernel,) = [x for x in found if any(step.op == "tanh" for step in x.steps)]
    assert kernel.reduced == (2000,)
