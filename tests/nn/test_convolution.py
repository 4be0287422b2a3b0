"""Convolution and pooling, against PyTorch."""

import numpy as np
import pytest
from lower.checker import checked
from oracles import torch_vjp

import jitgrad as jg
from jitgrad import nn
from jitgrad.lower.program import Matmul

CONVOLUTIONS = [
    ("conv2d", [(3, 5, 9, 11), (7, 5, 3, 3), (7,)], {"padding": 1}),
    ("conv2d", [(2, 1, 12, 12), (19, 1, 5, 4), (19,)], {"stride": (2, 3), "padding": (2, 0)}),
    ("conv2d", [(2, 6, 11, 10), (9, 2, 3, 2)], {"stride": 2, "dilation": (2, 3), "groups": 3, "padding": 3}),
    ("conv2d", [(2, 20, 7, 6), (20, 1, 3, 3), (20,)], {"groups": 20, "padding": "same"}),
    ("conv2d", [(2, 3, 7, 6), (6, 1, 3, 3)], {"groups": 3, "stride": 2}),
    ("conv2d", [(4, 9, 8), (1, 4, 4, 2), (1,)], {"padding": "same", "dilation": (1, 2)}),
    ("conv2d", [(2, 3, 9, 8), (70, 3, 4, 4)], {"stride": 4}),
    ("conv2d", [(2, 17, 5, 5), (3, 17, 1, 1), (3,)], {"stride": 2, "padding": 1}),
    ("conv2d", [(2, 3, 10, 10), (4, 3, 2, 2)], {"stride": 3}),
    ("conv2d", [(1, 3, 3, 3), (4, 3, 3, 3)], {}),
    ("conv2d", [(0, 3, 5, 5), (4, 3, 3, 3)], {}),
    ("conv2d", [(37, 2, 19, 19), (3, 2, 3, 3)], {}),
    ("conv2d", [(1, 130, 5, 40), (5, 130, 3, 3)], {"padding": 1}),
    ("conv2d", [(9, 16, 31, 30), (13, 16, 3, 3)], {"padding": (1, 2)}),
    ("conv2d", [(2, 86, 5, 6), (6, 86, 3, 2)], {}),
    ("conv2d", [(2, 5, 1, 2), (4, 5, 3, 3)], {"padding": 1, "stride": (1, 2)}),
    ("conv2d", [(2, 4, 3, 5), (4, 1, 5, 3)], {"padding": (6, 5), "dilation": (2, 5), "stride": (4, 1), "groups": 4}),
    ("conv1d", [(3, 4, 21), (6, 2, 5), (6,)], {"stride": 2, "dilation": 2, "groups": 2, "padding": 4}),
    ("conv3d", [(2, 2, 5, 6, 4), (3, 2, 2, 3, 2), (3,)], {"stride": (1, 2, 1), "padding": 1}),
    ("conv_transpose2d", [(2, 4, 5, 3), (4, 6, 4, 4), (6,)], {"stride": 2, "padding": 1}),
    ("conv_transpose2d", [(2, 6, 4, 3), (6, 2, 3, 2)], {"stride": 3, "output_padding": (2, 0), "groups": 2}),
    ("conv_transpose1d", [(3, 7), (3, 2, 3), (2,)], {"dilation": 2, "padding": 5, "output_padding": 1}),
]
POOLS = [
    ("max_pool2d", [(2, 19, 7, 8)], (2,)),
    ("max_pool2d", [(2, 3, 9, 8)], (3, 2, 1)),
    ("max_pool2d", [(3, 8, 9)], ((2, 3), (3, 1), (1, 0), (2, 2), True)),
    ("max_pool1d", [(2, 3, 5)], (2, 2, 1, 1, True)),
    ("avg_pool2d", [(2, 5, 7, 8)], (2,)),
    ("avg_pool2d", [(2, 5, 6, 8)], (3, 2, 1, True)),
    ("avg_pool2d", [(2, 5, 6, 8)], (3, 2, 1, True, False)),
    ("avg_pool2d", [(5, 6, 8)], (3, 1, 0, False, True, 4)),
    ("avg_pool1d", [(2, 5, 9)], (8, 1)),
    ("adaptive_avg_pool2d", [(2, 5, 6, 8)], (1,)),
    ("adaptive_avg_pool2d", [(2, 5, 7, 3)], ((3, None),)),
    ("adaptive_avg_pool1d", [(2, 5, 3)], (5,)),
]


def normal(shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_matches(transform, ours, theirs, arrays):
    expected, seed, *gradients = torch_vjp(theirs, *(x.astype(np.float64) for x in arrays))
    seed = seed.astype(arrays[0].dtype)

    def both(seed, *xs):
        y, pullback = jg.vjp(ours, *xs)
        return y, *pullback(seed)

    for found, right in zip(transform(both)(seed, *arrays), [expected, *gradients], strict=True):
        assert (found.shape, found.dtype) == (right.shape, seed.dtype)
        scale = np.abs(right[np.isfinite(right)]).max(initial=1)
        np.testing.assert_allclose(np.asarray(found), right, atol=30 * np.finfo(seed.dtype).eps * scale, rtol=0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "shapes", "options"), CONVOLUTIONS)
def test_a_convolution_matches_pytorch(torch, transform, name, shapes, options):
    ours, theirs = getattr(nn, name), getattr(torch.nn.functional, name)
    assert_matches(transform, lambda *xs: ours(*xs, **options), lambda *xs: theirs(*xs, **options), normal(shapes))


@pytest.mark.parametrize(("name", "shapes", "options"), POOLS)
def test_a_pool_matches_pytorch_also_on_ties(torch, transform, name, shapes, options):
    ours, theirs = getattr(nn, name), getattr(torch.nn.functional, name)
    arrays = [x.round() for x in normal(shapes)]
    assert_matches(transform, lambda x: ours(x, *options), lambda x: theirs(x, *options), arrays)


def test_a_residual_network_with_skips_matches_pytorch_in_float64(torch, transform):
    def network(f, join, norm):
        def run(x, first, second, third):
            y = f.relu(norm(f.conv2d(x, first, None, 1, 1)))
            y = join([y + f.conv2d(y, second, None, 1, 1), x, y[:, :1] * 2], 1)
            return f.conv2d(f.max_pool2d(y, 2), third).reshape(len(x), -1)

        return run

    functional = torch.nn.functional
    theirs = network(functional, torch.cat, lambda x: functional.batch_norm(x, None, None, training=True))
    arrays = normal([(3, 2, 8, 6), (5, 2, 3, 3), (5, 5, 3, 3), (4, 8, 2, 2)], np.float64)
    assert_matches(transform, network(nn, np.concatenate, nn.batch_norm), theirs, arrays)


@pytest.mark.parametrize("groups", [1, 4])
def test_a_convolution_has_second_derivatives(groups):
    x, w = normal([(2, 4, 5, 4), (4, 4 // groups, 3, 2)], np.float64)
    jg.check_grads(lambda x, w: nn.avg_pool2d(np.sin(nn.conv2d(x, w, None, (2, 1), 1, 1, groups)), 2, 1), (x, w), 2)


def test_a_transposed_convolution_has_second_derivatives():
    x, w = normal([(2, 3, 3, 2), (3, 2, 3, 2)], np.float64)
    jg.check_grads(lambda x, w: np.sin(nn.conv_transpose2d(x, w, None, 2, (1, 0))), (x, w), 2)


def products(function, *shapes):
    program = jg.jit(function).program(*normal(shapes))
    return [step for step in program.instructions if isinstance(step, Matmul)]


def test_taps_that_meet_only_padding_are_skipped():
    (product,) = products(lambda x, w: nn.conv2d(x, w, padding=1), (8, 16, 1, 4), (16, 16, 3, 3))
    assert product.depth == 3 * 16


def test_each_gradient_of_a_transposed_convolution_is_one_product():
    gradients = jg.grad(lambda x, w: nn.conv_transpose2d(x, w, None, 2, 1).sum(), (0, 1))
    assert len(products(gradients, (2, 8, 5, 5), (8, 6, 4, 4))) == 2


def test_vmap_gives_each_example_its_own_gradient(transform):
    x, w = normal([(3, 2, 6, 6), (4, 2, 3, 3)], np.float64)
    gradient = jg.grad(lambda w, x: (nn.max_pool2d(nn.conv2d(x, w, padding=1), 3, 2) ** 2).sum())
    found = transform(jg.vmap(gradient, (None, 0)))(w, x)
    np.testing.assert_allclose(np.asarray(found), [gradient(w, one) for one in x], atol=1e-11)


@pytest.mark.parametrize("stride", [1, 2])
def test_no_buffer_holds_all_the_windows(stride):
    x, w = normal([(8, 16, 20, 20), (16, 16, 5, 5)], np.float64)
    gradients = jg.grad(lambda x, w: (nn.conv2d(x, w, None, stride, 2) ** 2).sum(), (0, 1))
    program = checked(jg.jit(gradients).program(x, w))
    assert max(buffer.nbytes for buffer in program.buffers) < 2 * x.nbytes
    assert sum(isinstance(step, Matmul) and bool(step.gathered) for step in program.instructions) == 2 + stride**2


LAYERS = [
    ("Conv2d", (4, 6, (3, 2)), {"stride": 2, "padding": 1, "groups": 2}, (2, 4, 6, 5)),
    ("Conv2d", (2, 3, 3), {"padding": "same", "padding_mode": "reflect", "bias": False}, (2, 2, 6, 5)),
    ("Conv1d", (2, 3, 4), {"padding": 2, "padding_mode": "circular"}, (2, 7)),
    ("Conv3d", (2, 3, 2), {"padding": 1, "padding_mode": "replicate"}, (1, 2, 3, 3, 3)),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), {}, (2, 4, 3, 3)),
    ("ConvTranspose1d", (4, 6, 3), {}, (2, 4, 3)),
    ("MaxPool1d", (3, 2), {"ceil_mode": True}, (2, 4, 8)),
    ("MaxPool2d", (2,), {}, (2, 4, 5, 5)),
    ("AvgPool1d", (2,), {}, (2, 4, 5)),
    ("AvgPool2d", (3, 2, 1), {"count_include_pad": False}, (2, 4, 5, 5)),
    ("AdaptiveAvgPool1d", (2,), {}, (2, 4, 5)),
    ("AdaptiveAvgPool2d", ((2, 3),), {}, (2, 4, 5, 6)),
]


@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS)
def test_a_layer_takes_the_arguments_and_state_of_pytorchs(torch, name, args, options, shape):
    ours, theirs = (getattr(library, name)(*args, **options) for library in (nn, torch.nn))
    for key, value in ours.state_dict().items():
        assert 0.5 < np.abs(value).max() / theirs.weight.abs().max().item() < 2 or key == "bias"
    ours.load_state_dict(theirs.state_dict())
    (x,) = normal([shape])
    np.testing.assert_allclose(ours(x), theirs(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: nn.conv2d(x[:, :2], w), r"weights of shape \(4, 3, 3, 3\) do not fit .* \(2, 2, 5, 5\)"),
        (lambda x, w: nn.conv2d(x, w, np.zeros(3)), "does not fit 4 output channels"),
        (lambda x, w: nn.conv2d(x, w, dilation=3), "spans 7 does not fit an axis of 5"),
        (lambda x, w: nn.conv2d(x, w, stride=0), "stride must be"),
        (lambda x, w: nn.conv2d(x, w, stride=2, padding="same"), "needs a stride of 1"),
        (lambda x, w: nn.conv2d(x[0, 0], w), "needs a batch axis"),
        (lambda x, w: nn.conv_transpose2d(x, w[:3], output_padding=1), "less than the stride"),
        (lambda x, w: nn.max_pool2d(x, 2, padding=2), "at most half"),
        (lambda x, w: nn.Conv2d(3, 4, 3, groups=2), "do not divide into 2 groups"),
    ],
)
def test_bad_arguments_are_named_with_the_line(call, message):
    with pytest.raises(ValueError, match=f"(?s){message}.*test_convolution.py"):
        call(*normal([(2, 3, 5, 5), (4, 3, 3, 3)]))
