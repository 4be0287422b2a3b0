import numpy as np
import pytest
from oracles import assert_same, normal, raises_here, torch_vjp, traces_of

import jitgrad as jg
from jitgrad import nn


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(("k", "axis", "largest"), [(2, -1, True), (3, 0, False), (20, 1, True), (0, 1, True)])
def test_values_indices_and_gradients_match_pytorch(torch, transform, k, axis, largest):
    x = normal(3, 20, 5, dtype=np.float32)
    values, seed, gradient = torch_vjp(lambda x: x.topk(k, axis, largest).values, x)

    def ours(x):
        top = nn.topk(x, k, axis, largest)
        return top.values, top.indices, jg.grad(lambda x: (nn.topk(x, k, axis, largest)[0] * seed).sum())(x)

    assert_same(transform(ours)(x), (values, torch.tensor(x).topk(k, axis, largest).indices.numpy(), gradient))


def test_nan_is_largest_and_ties_keep_their_order():
    x = np.array([1, -np.inf, np.nan, 3, 1, -np.inf, 3])
    assert nn.topk(x, 7).indices.tolist() == [2, 3, 6, 0, 4, 1, 5]
    assert nn.topk(x, 7, largest=False).indices.tolist() == [1, 5, 0, 4, 3, 6, 2]
    assert nn.topk(np.uint8([0, 255, 7]), 2).values.tolist() == [255, 7]
    assert nn.topk(np.int8([-128, 5, 0]), 2).values.tolist() == [5, 0]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("length", "k"), [(128, 1), (1003, 5), (5000, 12)])
def test_long_rows_with_ties_and_nan_give_the_start_of_a_stable_sort(transform, length, k, largest):
    x = np.round(normal(5, length))
    x[1, [3, -1]], x[2], x[3, :-20], x[3, -20:] = np.nan, 0, np.nan, np.inf
    x[4, -2:] = 9, -9
    sign = -1 if largest else 1
    order = np.lexsort((sign * np.nan_to_num(x), sign * np.isnan(x)))[:, :k]
    assert_same(tuple(transform(lambda x: nn.topk(x, k, largest=largest))(x)), (np.take_along_axis(x, order, 1), order))


@pytest.mark.parametrize("start", [20, 202])
def test_new_lengths_share_a_trace(start):
    top = jg.jit(lambda x: nn.topk(x, 2).values, backend="numpy")
    traces = traces_of(top)
    for length in range(start, start + 6):
        x = normal(length)
        assert_same(top(x), np.sort(x)[:-3:-1])
    assert len(traces) == 2


def test_bad_arguments_are_named():
    with raises_here(ValueError, r"cannot take 4 elements from axis -1 of shape \(5, 3\)"):
        nn.topk(normal(5, 3), 4)
    with raises_here(ValueError, "k must be at least 0"):
        nn.topk(normal(3), -1)
    with raises_here(TypeError, "real numbers"):
        nn.topk(normal(3, dtype=complex), 1)
