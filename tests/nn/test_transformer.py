"""The attention layer and the transformer layers, against PyTorch's with the same state."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from oracles import assert_same, eagerly, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim, random

LATER = ~np.tri(5, dtype=bool)
PADDING = np.arange(5) >= np.array([[5], [3], [1]])
X, MEMORY = normal(5, 3, 8), normal(4, 3, 8)


def assert_matches_pytorch(transform, make, inputs, options):
    """In keys, results, and the gradients of parameters and inputs. An input that is listed twice is passed twice."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs, ours = make(torch.nn).double(), make(nn).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    distinct = {id(x): x for x in inputs}
    places = [list(distinct).index(id(x)) for x in inputs]

    def loss(model, arrays, options):
        results = model(*(arrays[i] for i in places), **options)
        results = [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]
        return sum((y**3).sum() for y in results), results

    tensors = [torch.tensor(x, requires_grad=True) for x in distinct.values()]
    given = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    total, results = loss(theirs, tensors, given)
    total.backward()
    gradients = {name: x.grad.numpy() for name, x in theirs.named_parameters()}, [x.grad.numpy() for x in tensors]
    function = transform(lambda *args: jg.grad(loss, (0, 1), has_aux=True)(ours, *args))
    assert_same(function(list(distinct.values()), options), (gradients, [y.detach().numpy() for y in results]), 1e-10)


ATTENTIONS = {
    "self": ({}, (X, X, X), {"attn_mask": LATER, "key_padding_mask": PADDING}),
    "batch first": ({"batch_first": True, "bias": False}, (X, X[:, :2], X[:, 1:]), {"average_attn_weights": False}),
    "memory": ({}, (X, MEMORY, MEMORY), {"attn_mask": normal(6, 5, 4), "key_padding_mask": normal(3, 4)}),
    "other widths": ({"kdim": 3, "vdim": 6}, (X, normal(4, 3, 3), normal(4, 3, 6)), {"need_weights": False}),
    "no batch": ({}, (X[:, 0],) * 3, {"attn_mask": normal(2, 5, 5), "key_padding_mask": PADDING[1]}),
    "added keys": (
        {"add_bias_kv": True, "add_zero_attn": True},
        (X, X, X),
        {"attn_mask": LATER, "key_padding_mask": PADDING, "is_causal": True},
    ),
}


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("case", ATTENTIONS)
def test_multihead_attention_matches_pytorch(case):
    arguments, *call = ATTENTIONS[case]
    assert_matches_pytorch(eagerly, lambda nn: nn.MultiheadAttention(8, 2, **arguments), *call)


MODELS = {
    "encoder": (
        lambda nn: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 6, 0.0, "gelu", 1e-3, True, True, False), 2, enable_nested_tensor=False
        ),
        (X.swapaxes(0, 1),),
        {"mask": LATER, "src_key_padding_mask": PADDING, "is_causal": True},
    ),
    "whole": (
        lambda nn: nn.Transformer(8, 2, 1, 1, 6, activation=lambda x: x * x).eval(),
        (MEMORY, X),
        {
            "src_mask": normal(4, 4),
            "tgt_mask": LATER,
            "memory_mask": normal(5, 4) > 9,
            "tgt_key_padding_mask": PADDING,
            "memory_key_padding_mask": PADDING[:, :4],
        },
    ),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_an_encoder_and_decoder_match_pytorch():
    assert_matches_pytorch(partial(jg.jit, backend="numpy"), *MODELS["whole"])


def test_an_encoder_matches_pytorch_on_every_backend(transform):
    assert_matches_pytorch(transform, *MODELS["encoder"])


@pytest.mark.parametrize("options", [{}, {"kdim": 40, "add_bias_kv": True}])
def test_initial_values_are_spread_as_pytorchs(torch, options):
    random.seed(0)
    theirs = torch.nn.MultiheadAttention(256, 2, **options).state_dict()
    for name, value in nn.MultiheadAttention(256, 2, **options).state_dict().items():
        assert value.dtype == np.float32 and value.std() == pytest.approx(float(theirs[name].std()), rel=0.2), name


@pytest.mark.parametrize("added", [False, True])
def test_is_causal_needs_no_mask(added):
    layer, mask = nn.MultiheadAttention(8, 2, add_zero_attn=added), nn.Transformer.generate_square_subsequent_mask(5)
    assert_same(layer(X, X, X, is_causal=True), layer(X, X, X, attn_mask=mask))


def test_the_weights_are_those_that_dropout_left(transform):
    layer = nn.MultiheadAttention(5, 1, dropout=0.5, bias=False, dtype=np.float64)
    layer.load_state_dict({"in_proj_weight": np.tile(np.eye(5), (3, 1)), "out_proj.weight": np.eye(5)})
    random.seed(0)
    out, weights = transform(lambda x: layer(x, x, x))(np.eye(5))
    assert_same(out, weights)
    assert 0 < np.count_nonzero(np.asarray(weights)) < 25
    assert layer.eval()(*[np.eye(5)] * 3)[1].all()


def test_unused_weights_cost_nothing():
    layer = nn.MultiheadAttention(8, 2)
    function = jg.jit(lambda x, needed: layer(x, x, x, need_weights=needed)[0], "numpy")
    assert function.program(X, True).details() == function.program(X, False).details()


def test_a_layer_with_dropout_trains_and_is_copied():
    random.seed(0)
    layer = nn.TransformerDecoderLayer(8, 2, 16, activation="gelu")
    step = optim.Adam(layer, lr=0.02).minimize(lambda x: (layer(x, MEMORY)[..., 0] ** 2).mean(), backend="numpy")
    losses = [step(X) for _ in range(30)]
    assert losses[-1] < losses[0] / 10
    for other in (copy.deepcopy(layer.eval()), pickle.loads(pickle.dumps(layer))):
        assert_same(other(X, MEMORY), layer(X, MEMORY))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda _: nn.MultiheadAttention(8, 3), ValueError, "8, which 3 heads"),
        (lambda _: nn.MultiheadAttention(8, 2, 1.5), ValueError, "from 0 to 1"),
        (lambda _: nn.TransformerEncoderLayer(8, 2, activation="swish"), ValueError, "'swish'"),
        (lambda _: nn.TransformerDecoderLayer(8, 2, 4)(X, None), TypeError, "memory is None"),
        (lambda layer: layer(X, X[:, :1], X[:, :1]), ValueError, r"\(5, 1, 8\), but must have \(queries, batch, 8\)"),
        (lambda layer: layer(X, X, MEMORY), ValueError, r"\(4, 3, 8\)"),
        (lambda layer: layer(X[..., :4], X, X), ValueError, r"\(5, 3, 4\)"),
        (lambda layer: layer(X, X, X, PADDING.T), ValueError, r"key_padding_mask has shape \(5, 3\).*\(3, 5\)"),
        (lambda layer: layer(X, X, X, attn_mask=normal(3, 5, 5)), ValueError, r"\(5, 5\) or \(6, 5, 5\)"),
        (lambda layer: layer(X, X, X, attn_mask=LATER * 1), TypeError, "not int64"),
    ],
)
def test_bad_input_is_named(call, kind, message):
    with raises_here(kind, message):
        call(nn.MultiheadAttention(8, 2))
