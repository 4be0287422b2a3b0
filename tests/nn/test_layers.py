import math
from functools import partial

import numpy as np
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_same, fetched, normal, raises_here, torch_vjp

import jitgrad as jg
from jitgrad import nn

KINKS = np.array([[-1e3, -30, -6, -3, -1, -0.0, 0, 1e-9, 1, 3, 6, 19, 21, 1e3]])
MIXED = np.concatenate([KINKS, 3 * normal(2, 14)])
PLAIN = "ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Mish Softplus Tanh Sigmoid LogSigmoid Hardtanh Hardsigmoid Hardswish"

# Each layer, made from either library's `nn`, with an input.
LAYERS = {
    **{name: (lambda nn, name=name: getattr(nn, name)(), MIXED) for name in PLAIN.split()},
    "steep LeakyReLU": (lambda nn: nn.LeakyReLU(1.5, inplace=False), MIXED),
    "wide ELU": (lambda nn: nn.ELU(0.3), MIXED),
    "tanh GELU": (lambda nn: nn.GELU("tanh"), MIXED),
    "sharp Softplus": (lambda nn: nn.Softplus(2.5, 4), MIXED),
    "uneven Hardtanh": (lambda nn: nn.Hardtanh(-3, 1), MIXED),
    "PReLU": (lambda nn: nn.PReLU(), MIXED),
    "PReLU by channel": (lambda nn: nn.PReLU(3), normal(2, 3, 5)),
    "PReLU of a vector": (lambda nn: nn.PReLU(), normal(5)),
    "Softmax": (lambda nn: nn.Softmax(1), normal(2, 3, 5)),
    "LogSoftmax": (lambda nn: nn.LogSoftmax(0), MIXED),
    "GLU": (lambda nn: nn.GLU(1), normal(3, 6, 5)),
    "Identity": (lambda nn: nn.Identity(3, unused=True), normal(3)),
    "Flatten": (lambda nn: nn.Flatten(), normal(2, 3, 5)),
    "Flatten inside": (lambda nn: nn.Flatten(-3, 2), normal(2, 3, 1, 5)),
    "Flatten of no rows": (lambda nn: nn.Flatten(), normal(0, 3, 5)),
    "Unflatten": (lambda nn: nn.Unflatten(1, (-1, 2)), normal(3, 6, 5)),
    "Linear": (lambda nn: nn.Linear(7, 3), normal(2, 5, 7)),
    "Linear of a vector": (lambda nn: nn.Linear(7, 1, bias=False), normal(7)),
    "Linear of no rows": (lambda nn: nn.Linear(7, 3), normal(0, 7)),
    "Embedding": (lambda nn: nn.Embedding(5, 3), np.array([[4, 0, 4], [1, 4, 2]])),
    "Embedding with padding": (lambda nn: nn.Embedding(5, 3, -1), np.array([4, 0, 4, 1], np.int32)),
    "Embedding of a scalar": (lambda nn: nn.Embedding(5, 1), np.array(3)),
    "Embedding of nothing": (lambda nn: nn.Embedding(5, 3), np.zeros((2, 0), int)),
    "BatchNorm1d": (lambda nn: nn.BatchNorm1d(3), normal(5, 3)),
    "BatchNorm1d of all batches": (lambda nn: nn.BatchNorm1d(3, 0.1, None, affine=False), normal(1, 3, 7)),
    "BatchNorm1d untracked": (lambda nn: nn.BatchNorm1d(3, track_running_stats=False), normal(5, 3)),
    "BatchNorm2d": (lambda nn: nn.BatchNorm2d(3, momentum=0.3), normal(2, 3, 1, 5)),
    "LayerNorm": (lambda nn: nn.LayerNorm(7), normal(2, 5, 7)),
    "LayerNorm of two axes": (lambda nn: nn.LayerNorm((5, 7), 0.1, bias=False), normal(2, 5, 7)),
    "LayerNorm alone": (lambda nn: nn.LayerNorm([5, 7], elementwise_affine=False), normal(5, 7)),
    "RMSNorm": (lambda nn: nn.RMSNorm(7), normal(2, 5, 7)),
    "RMSNorm alone": (lambda nn: nn.RMSNorm((5, 7), 0.1, False), normal(2, 5, 7)),
    "GroupNorm": (lambda nn: nn.GroupNorm(2, 6), normal(3, 6, 1, 5)),
    "InstanceNorm1d": (lambda nn: nn.InstanceNorm1d(3), normal(2, 3, 5)),
    "InstanceNorm2d": (lambda nn: nn.InstanceNorm2d(3, 0.1, affine=True), normal(2, 3, 4, 5)),
    "Upsample": (lambda nn: nn.Upsample(scale_factor=(2, 3)), normal(2, 3, 4, 5)),
    "Upsample to a size": (lambda nn: nn.Upsample((82, 3)), normal(1, 2, 2, 7)),
    "Upsample exactly": (lambda nn: nn.Upsample(scale_factor=1.7, mode="nearest-exact"), normal(2, 3, 9)),
    "Upsample linearly": (lambda nn: nn.Upsample(scale_factor=0.6, mode="linear"), normal(2, 3, 9)),
    "Upsample bilinearly": (lambda nn: nn.Upsample(scale_factor=2, mode="bilinear"), normal(2, 3, 4, 5)),
    "Upsample by corners": (lambda nn: nn.Upsample((1, 7, 4), None, "trilinear", True), normal(2, 1, 3, 4, 1)),
    "ZeroPad2d": (lambda nn: nn.ZeroPad2d((1, -2, -1, 3)), normal(2, 3, 4, 5)),
    "ReflectionPad2d": (lambda nn: nn.ReflectionPad2d(2), normal(2, 3, 4, 5)),
    "ReplicationPad2d": (lambda nn: nn.ReplicationPad2d((0, 2, 3, -1)), normal(3, 4, 5)),
    "GroupNorm alone": (lambda nn: nn.GroupNorm(2, 6, 0.1, False), normal(3, 6)),
}
COMPILED = ["ELU", "GELU", "tanh GELU", "Mish", "Linear", "Embedding with padding", "BatchNorm2d", "LayerNorm"]
COMPILED += ["BatchNorm1d of all batches", "RMSNorm", "GroupNorm", "Upsample bilinearly"]

FUNCTIONS = {
    "normalize": (nn.normalize, lambda F, x: F.normalize(x)),
    "normalize in the 1-norm": (partial(nn.normalize, p=1, axis=-1), lambda F, x: F.normalize(x, 1, -1)),
    "normalize a short vector": (partial(nn.normalize, eps=1.5), lambda F, x: F.normalize(x, eps=1.5)),
    "cosine": (lambda x: nn.cosine_similarity(x, x[:1, :, :1]), lambda F, x: F.cosine_similarity(x, x[:1, :, :1])),
    "pad": (lambda x: nn.pad(x, (1, 2), value=3.0), lambda F, x: F.pad(x, (1, 2), value=3.0)),
    "pad in a circle": (lambda x: nn.pad(x, (1, 2), "circular"), lambda F, x: F.pad(x, (1, 2), "circular")),
    "layer_norm": (nn.layer_norm, lambda F, x: F.layer_norm(x, (5,))),
    "layer_norm by its bias": (lambda x: nn.layer_norm(x, None, x[0]), lambda F, x: F.layer_norm(x, (3, 5)) + x[0]),
    "rms_norm": (lambda x: nn.rms_norm(x, x[1]), lambda F, x: F.rms_norm(x, (3, 5), x[1])),
}


def assert_layer_matches(name, transform, dtype, tolerance):
    torch = pytest.importorskip("torch")
    make, x = LAYERS[name]
    x = x.astype(dtype) if x.dtype.kind == "f" else x
    ours, theirs = make(nn).astype(dtype), make(torch.nn).to(getattr(torch, np.dtype(dtype).name))
    for i, parameter in enumerate(theirs.parameters()):
        parameter.data = torch.tensor(normal(*parameter.shape, dtype=dtype, seed=i + 1))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())

    @transform
    def run(x, weights):
        y, pull = jg.vjp(lambda layer, z: layer(z if x.dtype.kind == "f" else x), ours, x.astype(dtype))
        return y, *pull(weights)

    for training in (True, True, False):
        ours.train(training), theirs.train(training).zero_grad()
        leaf = torch.tensor(x, requires_grad=x.dtype.kind == "f")
        y = theirs(leaf)
        weights = normal(*y.shape, dtype=dtype, seed=9)
        y.backward(torch.tensor(weights))
        slopes = {key: parameter.grad for key, parameter in theirs.named_parameters()}
        expected = y.detach(), slopes, np.zeros(x.shape, dtype) if leaf.grad is None else leaf.grad
        assert_same(run(x, weights), expected, tolerance)
        assert_same(ours.state_dict(), dict(theirs.state_dict()), tolerance)
    assert type(ours(x)) is np.ndarray
    assert_same(ours(x), y.detach(), tolerance)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_pytorch_in_values_gradients_and_state(name):
    tolerance = 1e-7 if name == "Hardsigmoid" else 1e-11  # PyTorch's slope there is a float32
    assert_layer_matches(name, lambda f: f, np.float64, tolerance)


@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_layer_matches_pytorch_in_float32(name, backend):
    assert_layer_matches(name, partial(jg.jit, backend=backend), np.float32, 1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_matches_pytorch(torch, name):
    (ours, theirs), x = FUNCTIONS[name], normal(2, 3, 5)
    expected, weights, gradient = torch_vjp(lambda x: theirs(torch.nn.functional, x), x)
    y, pull = jg.vjp(ours, x)
    assert_same((y, *pull(weights)), (expected, gradient), 1e-12)


@pytest.mark.parametrize("function", [nn.gelu, partial(nn.gelu, approximate="tanh"), nn.rms_norm, nn.layer_norm])
def test_a_written_gradient_can_be_differentiated_again(function):
    assert_two_orders_match(lambda x: (function(x) * normal(3, 5, seed=2)).sum(), normal(3, 5), lambda f: f)


@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 12), (np.float64, 37)])
def test_gelu_keeps_its_digits_far_into_the_tail(backend, dtype, far):
    x = np.append(np.linspace(-far, far, 1001), [-1e30, 1e30]).astype(dtype)
    exact = x.astype(float) * np.array([math.erfc(-value / math.sqrt(2)) for value in x.tolist()]) / 2
    allowed = np.finfo(dtype).eps * (8 + np.minimum(abs(x), far) ** 2) * abs(exact)  # as the square is rounded
    assert (abs(np.asarray(jg.jit(nn.gelu, backend=backend)(x)) - exact) <= allowed).all()


def test_gelu_has_its_derivatives_at_zero():
    assert (jg.grad(nn.gelu)(0.0), jg.grad(jg.grad(nn.gelu))(0.0)) == pytest.approx((0.5, math.sqrt(2 / math.pi)))


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_and_its_gradient_share_one_exponential(form):
    gradient = jg.jit(jg.value_and_grad(lambda x: nn.gelu(x, form).sum()), backend="numpy")
    text = gradient.program(normal(5)).details()
    assert text.count("= exp ") == 1 and "= tanh " not in text


@pytest.mark.parametrize("name", PLAIN.split())
def test_an_activation_passes_nan_on(name):
    assert np.isnan(getattr(nn, name)()(np.float32([np.nan]))).all()


@pytest.mark.parametrize("dtype", [np.float64, np.uint8, np.int64])
def test_layers_cast_inputs_to_the_dtype_of_their_parameters(dtype):
    for layer in (nn.Linear(3, 2), nn.LayerNorm(3, np.float64(0.1)), nn.BatchNorm1d(3, affine=False), nn.PReLU()):
        x = np.arange(6).reshape(2, 3).astype(dtype)
        assert layer(x).dtype == layer(x.tolist()).dtype == jg.jit(layer, "numpy")(x).dtype == np.float32


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_outside_an_embedding_is_an_error_that_changes_nothing(index, backend):
    table = nn.Embedding(5, 3)
    before = table.state_dict()
    step = jg.optim.SGD(list(table.parameters()), lr=1).minimize(lambda i: table(i).sum(), backend=backend)
    with raises_here(IndexError, f"index {index} is out of range for 5 embeddings"):
        fetched(step(np.array([0, index])))
    assert_same(table.state_dict(), before)


def test_a_pretrained_embedding_is_frozen_and_a_padding_row_starts_at_zero():
    layer = nn.Embedding.from_pretrained(normal(4, 2))
    assert not layer.weight.trainable
    assert_same(layer([3, 0]), normal(4, 2)[[3, 0]])
    assert nn.Embedding(4, 2, padding_idx=1).weight.numpy().any(1).tolist() == [True, False, True, True]


def test_one_hot_marks_each_label():
    assert_same(nn.one_hot(np.uint8([[2], [0]]), 3), np.eye(3, dtype=np.int64)[[[2], [0]]])


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: nn.Linear(4, 2)(normal(3, 5)), ValueError, r"\(3, 5\).*\(2, 4\)"),
        (lambda: nn.linear(normal(3, 4), normal(2, 4), normal(3, 1)), ValueError, "bias"),
        (lambda: nn.Linear(4.0, 2), TypeError, "in_features"),
        (lambda: nn.Linear(4, 2, dtype=int), TypeError, "float32 or float64"),
        (lambda: nn.Embedding(4, 2)(normal(3)), TypeError, "integers"),
        (lambda: nn.Embedding(4, 2, 4), ValueError, "padding_idx"),
        (lambda: nn.one_hot([3], 3), IndexError, "label 3"),
        (lambda: nn.LayerNorm(1)(normal(3, 5)), ValueError, r"\(1,\).*\(3, 5\)"),
        (lambda: nn.layer_norm(normal(3, 5), (5,)), TypeError, "normalized_shape"),
        (
            lambda: nn.batch_norm(normal(4, 3), *[nn.Buffer(normal(3))] * 2, *nn.LayerNorm(3).parameters()),
            TypeError,
            "unlike",
        ),
        (lambda: nn.BatchNorm2d(3)(normal(2, 3, 5)), ValueError, "4 axes"),
        (lambda: nn.BatchNorm1d(3)(normal(2, 5, 3)), ValueError, "3 channels"),
        (lambda: nn.InstanceNorm2d(3)(normal(3, 3, 5)), ValueError, "4 axes"),
        (lambda: nn.interpolate(normal(2, 3, 5)), ValueError, "size or scale_factor"),
        (lambda: nn.interpolate(normal(2, 3, 5), 4, mode="bicubic"), ValueError, "'bicubic'"),
        (lambda: nn.interpolate(normal(2, 3, 5), 4, mode="bilinear"), ValueError, r"\(2, 3, 5\)"),
        (lambda: nn.interpolate(normal(2, 3, 5), None, 0.1), ValueError, "scale_factor 0.1"),
        (lambda: nn.pad(normal(3), (1, 2, 3)), ValueError, "two widths"),
        (lambda: nn.pad(normal(3), (-2, -2)), ValueError, "crops more"),
        (lambda: nn.pad(normal(3), (1, 1), "edge"), ValueError, "'edge'"),
        (lambda: nn.GroupNorm(4, 6), ValueError, "6 channels"),
        (lambda: nn.PReLU(5)(normal(2, 3, 5)), ValueError, "slopes"),
        (lambda: nn.Softmax()(normal(2, 3, 5)), ValueError, "dim="),
        (lambda: nn.gelu(normal(3), "fast"), ValueError, "'fast'"),
        (lambda: nn.glu(normal(3)), ValueError, "halve"),
        (lambda: nn.Flatten()(normal(3)), ValueError, "axis 1"),
        (lambda: nn.Unflatten(0, (2, -1))(normal(3)), ValueError, "split"),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(call, kind, message):
    with raises_here(kind, message):
        call()


def test_reset_parameters_gives_what_a_new_layer_has():
    def layers():
        jg.random.seed(0)
        weighted = nn.Linear(2, 3), nn.Conv2d(4, 2, 3, groups=2), nn.ConvTranspose1d(2, 3, 2), nn.Embedding(3, 2, 0)
        norms = nn.BatchNorm1d(2), nn.LayerNorm(2), nn.RMSNorm(2), nn.GroupNorm(1, 2), nn.InstanceNorm1d(2, affine=True)
        return nn.ModuleList([*weighted, *norms, nn.LSTM(2, 3, 2, bidirectional=True), nn.GRUCell(2, 3), nn.PReLU()])

    model, expected = layers(), layers().state_dict()
    model.load_state_dict({key: x + 7 for key, x in expected.items()})
    jg.random.seed(0)
    for layer in model:
        layer.reset_parameters()
    assert_same(model.state_dict(), expected, 0)
