"""Convolutions by Winograd's method, against PyTorch's in float64."""

import hashlib

import numpy as np
import pytest
from isolation import isolated
from numpy.lib.stride_tricks import sliding_window_view
from oracles import normal, torch_vjp, traces_of

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.backends.cpu.winograd_matrices import Filtering
from jitgrad.lower.program import Routine

F43 = "F(4, 3) x F(4, 3)"
CASES = [
    ("conv2d", (8, 64, 32, 32), (64, 64, 3, 3), {"padding": 1}, F43),
    ("conv2d", (3, 61, 23, 18), (75, 61, 3, 3), {"padding": (2, 0)}, F43),
    ("conv2d", (32, 512, 4, 4), (256, 512, 3, 3), {"padding": 1}, F43),
    ("conv2d", (2, 528, 32, 28), (144, 528, 3, 3), {"padding": 1}, F43),
    ("conv2d", (4, 48, 24, 23), (48, 48, 3, 3), {"padding": 3, "dilation": (3, 2)}, F43),
    ("conv2d", (9, 256, 2, 2), (256, 256, 3, 3), {"padding": 1}, "F(2, 3) x F(2, 3)"),
    ("conv_transpose2d", (4, 64, 14, 14), (64, 48, 3, 3), {}, F43),
    ("conv1d", (4, 128, 301), (96, 128, 7), {"stride": 2, "padding": 3}, "F(4, 7)"),
]


def with_gradients(function):
    def both(seed, *xs):
        y, pullback = jg.vjp(function, *xs)
        return y, *pullback(seed)

    return jg.jit(both)


def schemes(compiled, *args):
    routines = [x for x in compiled.program(*args).instructions if isinstance(x, Routine)]
    return [str(x.options["scheme"]) for x in routines if x.name == "winograd"]


def compared(ours, theirs, *arrays):
    """Asserts that the result and the gradients are right, and returns the schemes that made them."""
    expected, seed, *gradients = torch_vjp(theirs, *arrays)
    compiled, args = with_gradients(ours), [x.astype(np.float32) for x in (seed, *arrays)]
    for found, right in zip(compiled(*args), [expected, *gradients], strict=True):
        np.testing.assert_allclose(found, right, atol=1e-5 * abs(right[np.isfinite(right)]).max(), rtol=0)
    return schemes(compiled, *args)


@pytest.mark.parametrize("outputs", [1, 2, 4])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_the_matrices_of_every_filtering_give_a_correlation(outputs, stride):
    for taps in range(1, 17):
        patch, weights, tile = map(Filtering(outputs, taps, stride).matrix, ("patch", "filter", "tile"))
        x, w = normal(patch.shape[1]), normal(taps, seed=1)
        assert len(patch) == Filtering(outputs, taps, stride).points
        np.testing.assert_allclose((patch @ x * (weights @ w)) @ tile, np.correlate(x, w)[::stride], atol=1e-12)


@pytest.mark.parametrize(("name", "image", "weights", "options", "scheme"), CASES)
def test_the_error_stays_under_1e_5_of_the_scale(torch, name, image, weights, options, scheme):
    ours, theirs = getattr(nn, name), getattr(torch.nn.functional, name)
    x, w = np.maximum(normal(*image), 0) + 0.5, normal(*weights)  # as after a ReLU, so that terms do not cancel
    found = compared(lambda *xs: ours(*xs, **options), lambda *xs: theirs(*xs, **options), x, w)
    assert len(found) >= 3
    assert scheme in found


def test_a_product_with_windows_in_numpy_goes_the_same_way(torch):
    def ours(x, w):
        windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
        return (windows.reshape(-1, 64 * 9) @ w.reshape(64 * 9, 48)).reshape(4, 16, 16, 48)

    def theirs(x, w):
        return torch.nn.functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 0, 1, 2), padding=1).permute(0, 2, 3, 1)

    assert compared(ours, theirs, normal(4, 16, 16, 64), normal(64, 3, 3, 48)) == [F43] * 2


def test_what_is_not_finite_reaches_only_what_it_would_term_by_term(torch):
    x, w = normal(4, 64, 14, 15), normal(64, 64, 3, 3)
    x[0, 3, 5, 6], x[1, 7, 0, 14], x[3, 9, 13, 2] = np.nan, np.inf, -np.inf
    assert compared(nn.conv2d, torch.nn.functional.conv2d, x[..., :14], w) == [F43] * 3


@pytest.mark.parametrize(
    ("image", "weights", "dtype"),
    [((8, 64, 16, 16), (64, 64, 3, 3), np.float64), ((1, 32, 8, 8), (32, 32, 3, 3), np.float32)],
)
def test_float64_and_small_convolutions_are_summed_term_by_term(image, weights, dtype):
    assert not schemes(jg.jit(nn.conv2d), normal(*image, dtype=dtype), normal(*weights, dtype=dtype))


def energy_gradients(x, w):
    return jg.grad(lambda x, w: (nn.conv2d(x, w, padding=1) ** 2).sum(), (0, 1))(x, w)


def test_later_sizes_need_no_trace_and_give_what_a_fresh_function_gives():
    compiled, w = jg.jit(energy_gradients), normal(64, 64, 3, 3, dtype=np.float32)
    traces = traces_of(compiled)
    for batch, height, width in [(4, 16, 20), (5, 19, 15), (7, 23, 28), (13, 31, 32), (2, 4, 4), (6, 20, 19)]:
        x = normal(batch, 64, height, width, dtype=np.float32)
        assert all(map(np.array_equal, compiled(x, w), jg.jit(energy_gradients)(x, w)))
    assert len(traces) == 2
    assert schemes(compiled, x, w) == [F43] * 3


def print_digest():
    found = jg.jit(energy_gradients)(normal(13, 64, 31, 32, dtype=np.float32), normal(64, 64, 3, 3, dtype=np.float32))
    print(hashlib.sha256(b"".join(x.tobytes() for x in found)).hexdigest())


def test_results_do_not_depend_on_the_number_of_threads():
    assert isolated(print_digest, JITGRAD_NUM_THREADS=1) == isolated(print_digest, JITGRAD_NUM_THREADS=5)


def residual_network(nn):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            units = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(2)]
            self.layers = nn.Sequential(*units[0], *units[1])

        def forward(self, x):
            return x + self.layers(x)

    return nn.Sequential(Block(), Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def test_training_follows_the_losses_of_pytorch(torch):
    ours, theirs = residual_network(nn), residual_network(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    step = optim.SGD(lr=0.05, momentum=0.9).minimize(lambda x, y: nn.cross_entropy(ours(x), y))
    optimizer, losses = torch.optim.SGD(theirs.parameters(), 0.05, 0.9), []
    x, y = normal(8, 32, 16, 16, dtype=np.float32), np.arange(8)
    for _ in range(8):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))).backward()
        optimizer.step()
        losses.append(float(step(x, y)))
        assert losses[-1] == pytest.approx(loss.item(), abs=1e-4)
    assert losses[-1] < 0.9 * losses[0]
    assert schemes(step, x, y) == [F43] * 11
