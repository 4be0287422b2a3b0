import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, torch_vjp

import jitgrad as jg
from jitgrad import nn

LABELS = np.array([[0, 4, 2], [1, 1, 3]])

# Each function, with its equal in terms of `torch.nn.functional`.
CASES = {
    "relu": (nn.relu, lambda F, x: F.relu(x)),
    "sigmoid": (nn.sigmoid, lambda F, x: x.sigmoid()),
    "log_sigmoid": (nn.log_sigmoid, lambda F, x: F.logsigmoid(x)),
    "softmax": (nn.softmax, lambda F, x: x.softmax(-1)),
    "softmax down columns": (lambda x: nn.softmax(x, 0), lambda F, x: x.softmax(0)),
    "log_softmax": (lambda x: nn.log_softmax(x, axis=1), lambda F, x: x.log_softmax(1)),
    "logsumexp": (nn.logsumexp, lambda F, x: x.logsumexp((0, 1, 2))),
    "logsumexp of axes": (lambda x: nn.logsumexp(x, (0, -1), True), lambda F, x: x.logsumexp((0, 2), True)),
    "class numbers": (
        lambda x: nn.cross_entropy(x, LABELS),
        lambda F, x: F.cross_entropy(x.movedim(-1, 1), x.new_tensor(LABELS).long()),
    ),
    "probabilities": (
        lambda x: nn.cross_entropy(x[0], nn.softmax(x[1])),
        lambda F, x: F.cross_entropy(x[0], x[1].softmax(-1)),
    ),
    "batch_norm": (
        lambda x: nn.batch_norm(x, x[0, :, 0], x[1, :, 1]),
        lambda F, x: F.batch_norm(x, None, None, x[0, :, 0].clone(), x[1, :, 1].clone(), training=True),
    ),
}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_values_and_gradients_match_pytorch(torch, transform, name, dtype, tolerance):
    ours, theirs = CASES[name]
    x = 3 * normal(2, 3, 5, dtype=dtype)
    expected, weights, gradient = torch_vjp(lambda x: theirs(torch.nn.functional, x), x)
    found = transform(lambda x: (ours(x), jg.grad(lambda x: (ours(x) * weights).sum())(x)))(x)
    assert_same(found, (expected, gradient), tolerance)


def test_functions_take_and_give_plain_arrays():
    x = np.array([1, 2, 3])
    assert type(nn.softmax(x)) is np.ndarray
    assert_same(nn.softmax([1, 2, 3]), np.exp(x) / np.exp(x).sum())
    assert_same(nn.cross_entropy(x, 1), np.log(np.exp(x).sum()) - 2)
    assert_same(nn.logsumexp(np.zeros((2, 0)), 1), np.full(2, -np.inf))


@pytest.mark.parametrize("labels", [np.float32([[0, 1]]), np.array([[0, 1]]), np.uint8([1]), np.array([True])])
def test_an_impossible_class_with_no_weight_costs_nothing(transform, labels):
    found = transform(jg.value_and_grad(nn.cross_entropy))(np.float32([[-np.inf, 0]]), labels)
    assert_same(found, (np.float32(0), np.float32([[0, 0]])))


def statistics(channels):
    return [jg.Variable(np.full(channels, start, np.float32), trainable=False) for start in (0, 1)]


def test_batch_norm_takes_its_settings_at_run_time(transform):
    mean, variance = statistics(1)
    gradient = jg.grad(lambda x, momentum, eps: nn.batch_norm(x, None, None, mean, variance, True, momentum, eps)[1, 0])
    assert_same(transform(gradient)(np.float32([[1], [3]]), 0.5, 3.0), np.float32([[-3 / 16], [3 / 16]]))
    assert_same(mean.numpy(), np.float32([1]))


@pytest.mark.parametrize(
    ("shape", "scale", "message"),
    [((1, 2), None, "more than one value"), ((2,), None, "channel axis"), ((4, 2), np.ones(3), r"\(3,\).*\(4, 2\)")],
)
def test_batch_norm_refuses_bad_shapes_and_keeps_its_statistics(transform, shape, scale, message):
    mean, variance = statistics(2)
    with raises_here(ValueError, message):
        transform(lambda x: nn.batch_norm(x, scale, None, mean, variance))(normal(*shape))
    assert (mean.tolist(), variance.tolist()) == ([0, 0], [1, 1])
