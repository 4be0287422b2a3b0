import numpy as np
import pytest
from oracles import normal, raises_here

import jitgrad as jg
from jitgrad import nn

WEIGHT = normal(6, 3).round()  # so that maxima tie
INDICES = np.array([1, 2, 2, 5, 0, 2, 4, 3, 1])
BAGS = {
    "rows": (np.array([[1, 5, 3], [2, 2, 2], [2, 0, 4]]), None, False),
    "offsets": (INDICES, np.array([0, 0, 1, 3, 3, 9]), False),
    "last offset": (INDICES, np.array([0, 2, 2, 9]), True),
    "one bag": (INDICES, np.array([0]), False),
    "no indices": (INDICES[:0], np.array([0, 0]), False),
}


@pytest.mark.sampled(every=40)
@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("bags", BAGS)
def test_bags_and_their_gradients_are_pytorchs(torch, bags, mode, padding, transform):
    indices, offsets, last = BAGS[bags]
    scales, weighted = np.linspace(1, 2, indices.size).reshape(indices.shape), mode == "weighted"
    options = {"mode": "sum" if weighted else mode, "include_last_offset": last, "padding_idx": padding}

    def loss(bag, weight, scales, indices, offsets):
        y = bag(indices, weight, offsets, per_sample_weights=scales if weighted else None, **options)
        return ((y + 1) ** 2).sum() + scales.sum(), y

    tensors = [torch.tensor(x, requires_grad=True) for x in (WEIGHT, scales)]
    value, y = loss(
        torch.nn.functional.embedding_bag, *tensors, *(x if x is None else torch.tensor(x) for x in (indices, offsets))
    )
    gradients, found = transform(jg.grad(loss, (1, 2), has_aux=True))(
        nn.embedding_bag, WEIGHT, scales, indices, offsets
    )
    for ours, theirs in zip((found, *gradients), (y.detach(), *torch.autograd.grad(value, tensors))):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_the_layer_holds_its_options():
    layer = nn.EmbeddingBag.from_pretrained(WEIGHT, mode="sum", include_last_offset=True, padding_idx=-1)
    np.testing.assert_allclose(layer(np.array([0, 5, 1]), np.array([0, 2, 3]), np.full(3, 2.0)), 2 * WEIGHT[:2])
    assert nn.EmbeddingBag(4, 2, sparse=True)(np.zeros((3, 5), int)).dtype == np.float32


@pytest.mark.parametrize(
    ("offsets", "message"), [([1, 2], "first"), ([0, 3, 2], "decrease"), ([0, 10], "out of range"), (None, "matrix")]
)
def test_bad_offsets_are_an_error(offsets, message):
    with raises_here(ValueError, message):
        jg.jit(nn.embedding_bag, "numpy")(INDICES, WEIGHT, offsets and np.array(offsets))
