"""Layers and whole networks in ONNX Runtime."""

import numpy as np
import pytest
from exported import tables_of
from oracles import normal

import jitgrad as jg
from jitgrad import nn

CONVOLUTION_CASES, LAYER_CASES = tables_of("nn/test_convolution.py"), tables_of("nn/test_layers.py")
WINDOWS = {"Gather", "GatherElements", "ReduceMax", "ReduceSum"}  # what a layer's formula would be made of


def single(*shape, seed=0):
    return normal(*shape, dtype=np.float32, seed=seed)


def randomised(model):
    """With weights and statistics that are nowhere zero or one."""
    state = model.state_dict()
    for i, (key, x) in enumerate(state.items()):
        if x.dtype.kind == "f":
            values = 0.3 * normal(*x.shape, dtype=x.dtype, seed=i)
            state[key] = 1 + abs(values) if key.endswith("running_var") else values
    model.load_state_dict(state)
    return model.eval()


class Residual(nn.Module):
    def __init__(self):
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 1))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5), nn.Softmax(1))

    def forward(self, image):
        x = self.stem(image)
        return self.head(x + self.block(x))


def test_a_convolutional_network_is_standard_operators_on_its_own_weights(export):
    network = randomised(Residual())
    model = export(network, single(1, 3, 12, 12))
    for batch in (1, 2, 5, 8):
        model.assert_matches(single(batch, 3, 12, 12))
    assert (model.inputs, model.outputs) == ({"image": ["batch", 3, 12, 12]}, {"output": ["batch", 5]})
    wanted = {"Conv", "BatchNormalization", "Relu", "MaxPool", "HardSigmoid", "GlobalAveragePool", "Gemm", "Softmax"}
    assert wanted <= set(model.operators) and not {"If", "Transpose", "ReduceSum"} & set(model.operators)
    weights = {key for key in network.state_dict() if "num_batches" not in key}
    assert weights <= {x.name for x in model.graph.initializer}


def test_the_height_and_width_of_an_image_may_be_free(export):
    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    model = export(randomised(Residual()), single(2, 3, 12, 10), dynamic_axes=axes)
    for shape in [(1, 3, 9, 9), (3, 3, 16, 7), (2, 3, 1, 2)]:
        model.assert_matches(single(*shape))


class Language(nn.Module):
    def __init__(self):
        self.words, self.places = nn.Embedding(11, 8), nn.Embedding(20, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(8, 11)

    def forward(self, tokens, padding):
        x = self.words(tokens) + self.places(np.arange(tokens.shape[1]))
        return {"logits": self.head(self.encoder(x, src_key_padding_mask=padding, is_causal=True))}


def sentences(batch, length):
    return np.random.default_rng(0).integers(11, size=(batch, length)), np.arange(length) > np.arange(batch)[
        :, None
    ] * 3


def test_a_transformer_takes_any_batch_and_any_length_that_it_has_places_for(export):
    both = {0: "batch", 1: "length"}
    model = export(randomised(Language()), *sentences(3, 6), dynamic_axes={"tokens": both, "padding": both})
    for sizes in [(1, 1), (1, 7), (4, 1), (3, 6), (8, 8), (2, 20)]:
        model.assert_matches(*sentences(*sizes))
    assert model.outputs == {"logits": ["batch", "length", 11]}
    assert {"Softmax", "LayerNormalization", "Gelu", "MatMul"} <= set(model.operators)
    assert model.operators.count("Softmax") == 2
    with pytest.raises(Exception, match=r"not exported for this batch and length|out of range for 20 embeddings"):
        model(*sentences(2, 21))
    with pytest.raises(Exception, match=r"out of range for 11 embeddings \(at test_layers.py:"):
        model(-np.ones((2, 3), int), np.zeros((2, 3), bool))


@pytest.mark.parametrize("mask", [None, normal(4, 6) > 0.5, np.where(normal(4, 6) > 0.5, normal(4, 6), -np.inf)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_hides_keys_and_gives_zeros_where_none_is_seen(export, mask, causal):
    def loss(q, k):
        return (nn.attention(q, k, k, mask, causal) ** 2).sum()

    model = export(jg.value_and_grad(loss), single(3, 4, 5), single(3, 6, 5))
    model.assert_matches(single(2, 4, 5), single(2, 6, 5))


@pytest.mark.parametrize(
    ("name", "options", "operator"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True}, "LSTM"),
        ("GRU", {"bidirectional": True}, "GRU"),
        ("RNN", {"nonlinearity": "relu", "bias": False}, "RNN"),
        ("RNN", {}, "RNN"),
        ("LSTM", {"proj_size": 2, "bidirectional": True}, "Loop"),
        ("GRU", {"dtype": np.float64}, "Loop"),
    ],
)
def test_a_recurrent_layer_takes_any_batch_and_steps_with_lengths(export, name, options, operator):
    layer = getattr(nn, name)(3, 4, batch_first=True, **options)
    axes = {"x": {0: "batch", 1: "steps"}, "lengths": {0: "batch"}}
    model = export(lambda x, lengths: layer(x, lengths=lengths), single(2, 5, 3), np.array([5, 2]), dynamic_axes=axes)
    for batch, steps in [(1, 1), (1, 6), (3, 1), (4, 4), (7, 9)]:
        model.assert_matches(single(batch, steps, 3), np.arange(batch) * 2 % steps + 1)
    assert operator in model.operators


def test_a_recurrent_layer_starts_from_a_given_state(export):
    layer = nn.LSTM(3, 4, 2)
    axes = {"input": {1: "batch"}, "hx": {1: "batch"}}
    model = export(layer, single(5, 1, 3), (single(2, 1, 4), single(2, 1, 4)), dynamic_axes=axes)
    for batch in (1, 2, 6):
        model.assert_matches(single(5, batch, 3), (single(2, batch, 4), single(2, batch, 4, seed=1)))
    assert list(model.inputs) == ["input", "hx.0", "hx.1"] and "If" not in model.operators


@pytest.mark.parametrize("make", [Residual, lambda: nn.Sequential(nn.Flatten(2), nn.LayerNorm(36), nn.GELU())])
def test_the_gradient_of_a_network_has_a_free_batch(export, make):
    network = randomised(make())
    gradient = jg.value_and_grad(lambda layers, x: np.mean(np.sin(layers(x))), (0, 1))
    model = export(gradient, network, single(2, 3, 6, 6))
    for batch in (1, 2, 3, 8):
        model.assert_matches(network, single(batch, 3, 6, 6))


def test_the_gradient_of_a_recurrent_layer_is_a_pair_of_loops(export):
    layer = nn.LSTM(3, 4, batch_first=True)
    model = export(jg.grad(lambda layer, x: layer(x)[0].sum()), layer, single(2, 5, 3))
    for batch in (1, 3):
        model.assert_matches(layer, single(batch, 5, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYER_CASES["LAYERS"])
def test_each_layer_matches(export, name):
    make, x = LAYER_CASES["LAYERS"][name]
    x = x.astype(np.float32) if x.dtype.kind == "f" else x
    export(randomised(make(nn)), x, dynamic_axes={}).assert_matches(x)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shapes", "options"), CONVOLUTION_CASES["CONVOLUTIONS"] + CONVOLUTION_CASES["POOLS"])
def test_each_convolution_and_pool_matches_with_its_gradients(export, name, shapes, options):
    def layer(*arrays):
        return getattr(nn, name)(*arrays, **options) if "conv" in name else getattr(nn, name)(*arrays, *options)

    arrays = [single(*shape) / np.float32(np.sqrt(np.prod(shape[1:]))) for shape in shapes]
    model = export(layer, *arrays, dynamic_axes={})
    model.assert_matches(*arrays)
    if name.startswith(("conv", "max")) and arrays[0].size and len(options) < 5:
        assert not WINDOWS & set(model.operators)
    gradient = jg.grad(lambda arrays: np.sin(layer(*arrays)).sum())
    export(gradient, arrays, dynamic_axes={}).assert_matches(arrays, tolerance=1e-4)


def test_a_network_in_float64_keeps_its_digits(export):
    network = randomised(Residual().astype(np.float64))
    export(network, normal(2, 3, 6, 6)).assert_matches(normal(3, 3, 6, 6))
