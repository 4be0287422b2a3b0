"""Each op against PyTorch's own values and gradients. An input has the shape (2, 4, 6, 6)."""

import numpy as np
import pytest
from oracles import normal

import jitgrad as jg

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn

X = normal(2, 4, 6, 6)
INDEX = torch.tensor([[2, 0, 2], [1, 3, 0]])
LABELS = torch.tensor(np.random.default_rng(0).integers(4, size=(2, 6, 6)))


def each(x, names, owner=torch):
    return [getattr(owner, name)(x) for name in names.split()]


def written(write):
    """The array after a write, and a view that was taken before it."""

    def function(x):
        view = (y := x * 1)[0].mT
        write(y, x)
        return y, view

    return function


def unseen_write(y, x):
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)


def whole(x):
    """Rounded, so that there are ties and zeros, but with a gradient."""
    return x.detach().round() - (x.detach() - x)


def complex_writes(x):
    y = x * 1
    z = torch.view_as_complex(y.view(-1, 2))
    z.real.mul_(2)
    z.imag.add_(1)
    z.conj().mul_(1j)
    return y


def without_gradient(x):
    with torch.no_grad():
        scale, same = x.abs().amax(), x.double()
    return same * x / scale


FUNCTIONS = {
    "unary": lambda x: each(x, "exp expm1 sin cos tanh atan asinh erf erfc sigmoid abs neg floor round sign square"),
    "positive": lambda x: each(x.abs() + 1, "log log2 log1p sqrt rsqrt reciprocal acosh lgamma"),
    "activations": lambda x: each(3 * x, "relu relu6 leaky_relu elu selu celu gelu silu mish softplus glu", F),
    "pieces": lambda x: each(3 * x, "hardtanh hardsigmoid hardswish logsigmoid softsign softshrink tanhshrink", F),
    "arithmetic": lambda x: (
        torch.add(x, x[0], alpha=2),
        1 - x,
        2 / x,
        2**x,
        x**3,
        x % 0.7,
        x.max(x.mT),
        x.lerp(-x, 0.3),
    ),
    "promotion": lambda x: (
        INDEX / 2,
        INDEX * 1.5,
        INDEX.int() + INDEX[0, 0],
        x.float() > 0,
        (x > 0).sum(),
        INDEX.exp() > 2,
    ),
    "integers": lambda x: ((-INDEX).div(2, rounding_mode="trunc"), -INDEX // 2, INDEX & 1, ~(INDEX > 1) | (INDEX == 3)),
    "clamp at its bounds": lambda x: ((x - x.detach()).clamp(0, 1), x.clamp(max=0.2), x.clamp(min=x.mT + 1)),
    "selection": lambda x: (
        torch.where(x > 0, x, 0.5),
        x.masked_fill(x[0] > 0, -2),
        x.tril(1),
        x.triu(),
        x.nan_to_num(),
    ),
    "creation": lambda x: (
        torch.arange(1, 7, 2),
        torch.arange(0, 1, 0.25),
        x.new_ones(2),
        torch.eye(2),
        torch.tensor([1.5]),
    ),
    "sums": lambda x: (
        x.sum(),
        x.mean((1, -1), True),
        x.prod(1),
        x.cumsum(2),
        x.logsumexp(1),
        (x > 0).any(1),
        x.norm(dim=1),
    ),
    "spreads": lambda x: (x.var(), x.var(1, False), x.std((1, 2), keepdim=True), *torch.var_mean(x, 1, correction=0)),
    "extremes": lambda x: (x.max(), *x.max(1), *x.min(-1, True), x.amax((2, 3)), x.argmax(), x.argmin(1)),
    "orderings": lambda x: (*x.sort(1), *x.round().sort(descending=True, stable=True), *x.topk(2, 1), x.argsort()),
    "products": lambda x: (
        x @ x[0],
        torch.einsum("...ij,...kj->...ik", x, x),
        torch.baddbmm(x[0], x[1], x[0], alpha=2, beta=3),
    ),
    "axes": lambda x: (
        x.permute(0, 2, 3, 1).flatten(1),
        x[:1].squeeze(),
        x.squeeze(1),
        x.unflatten(1, (2, -1)),
        x.movedim(1, 3),
    ),
    "repeats": lambda x: (
        x[:, :1].expand(3, -1, 2, -1, -1),
        x.repeat(2, 1, 1, 1, 2),
        x.repeat_interleave(2, 1),
        x.roll((1, -2), (2, 3)),
    ),
    "parts": lambda x: (
        *x.split(3, 1),
        *x.split([1, 5], -1),
        *x.chunk(4, 2),
        *x.unbind(),
        x.narrow(2, 1, 3),
        x.unfold(2, 3, 2),
    ),
    "joins": lambda x: (torch.cat([x, torch.tensor([]), x.flip(1)], 2), torch.stack([x, -x], -1), x.diagonal(1, 2, 3)),
    "indexing": lambda x: (
        x[:, INDEX],
        x[..., -1, 1:-1:2],
        x[[0, 1], :, [2, -1]],
        x.index_select(1, INDEX[0]),
        F.one_hot(INDEX, 5),
    ),
    "gather": lambda x: (
        x[0, 0].gather(1, INDEX),
        x[0, 0].scatter(0, INDEX, x[1, 1, :2, :3]),
        x[0, 0].scatter_add(1, INDEX, x[1, 1, :2, :3]),
    ),
    "masks": lambda x: (x[x > 0].sum(), x.index_add(1, INDEX[0], x[:, :3]), x * x.argmax().item()),
    "scatter_reduce": lambda x: [
        x[0, 0].scatter_reduce(1, INDEX, x[1, 1, :2, :3], reduce, include_self=include_self)
        for reduce in ("sum", "mean", "amax", "amin")
        for include_self in (False, True)
    ],
    "repeated indices": lambda x: (
        x[0, 0].scatter(1, INDEX, x[1, 1, :2, :3]),
        x[0, 0].index_put((INDEX[0],), x[1, 1, :3]),
        x[0, 0].index_fill(0, INDEX[0], x[1, 1, 0, 0]),
        x[0, 0].index_copy(1, INDEX[0], x[1, 1, :, :3]),
    ),
    "tied extremes": lambda x: [
        y[0].scatter_reduce(1, INDEX.repeat(3, 2), y[1], reduce, include_self=include_self)
        for y in [whole(x[0])]
        for reduce in ("amax", "amin")
        for include_self in (False, True)
    ],
    "ties and zeros": lambda x: (
        *(f(*whole(x)) for f in (torch.fmax, torch.fmin, torch.atan2)),
        torch.xlogy(whole(x), x.abs()),
        whole(x).angle(),
    ),
    "mixed comparisons": lambda x: (
        torch.full_like(x, 0.1).float() == torch.tensor(0.1, dtype=torch.float64),
        torch.full_like(x, 2**24 + 1).long() > 2.0**24,
    ),
    "negative options": lambda x: (
        torch._weight_norm(x[0], x[1, :1, :, :1], -2),
        torch.ops.aten.elu(x, 1.0, 1.0, -2.0),
        F.interpolate(x.detach(), scale_factor=1.1, mode="bilinear", antialias=True),
    ),
    "writes to complex views": complex_writes,
    "masked_scatter": lambda x: (x.masked_scatter(x[0] > 0, x.mT.contiguous()), torch.isin(INDEX, INDEX[0])),
    "bags": lambda x: [F.embedding_bag(INDEX, x[0, 0], mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")],
    "pairs": lambda x: (torch.cdist(x, x.mT), F.bilinear(x, x.mT, x[0], x[1, :, 0, 0]), x.logcumsumexp(1)),
    "matrices": lambda x: (x.inverse(), x.det(), *x.slogdet()),
    "grid_sample": lambda x: F.grid_sample(x, x[..., :2], align_corners=False),
    "histogram": lambda x: (x.detach().histc(5, -1, 2), x.detach().histc(3)),
    "padding": lambda x: [F.pad(x, (1, 2, 0, -1), mode) for mode in ("constant", "reflect", "replicate")],
    "pooling": lambda x: (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.max_pool1d(x[0], 2),
    ),
    "unpooling": lambda x: (
        F.max_unpool1d(*F.max_pool1d(x[0], 3, 1, return_indices=True), 3, 1),
        F.max_unpool2d(*F.max_pool2d(x, 3, 1, return_indices=True), 3, 1),
        F.max_unpool3d(*F.max_pool3d(x, 2, 1, return_indices=True), 2, 1),
    ),
    "adaptive pooling": lambda x: (
        F.adaptive_avg_pool2d(x, (4, 1)),
        *F.adaptive_max_pool2d(x, (2, 4), True),
        F.adaptive_max_pool1d(x[0], 1),
    ),
    "resizing": lambda x: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (4, 9), mode="bilinear"),
        F.pixel_shuffle(x, 2),
    ),
    "bicubic": lambda x: F.interpolate(x, (4, 9), mode="bicubic"),
    "antialiasing": lambda x: (
        F.interpolate(x, (4, 9), mode="bicubic", antialias=True),
        F.interpolate(x, None, (0.6, 1.4), "bilinear", antialias=True),
        F.interpolate(x, (3, 8), None, "bilinear", True, antialias=True),
    ),
    "patches": lambda x: F.unfold(x, (2, 3), (2, 1), (1, 0), 2),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), F.normalize(x), F.cosine_similarity(x, x.mT)),
    "attention": lambda x: (
        F.scaled_dot_product_attention(x, x.mT, -x, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], x[0, 0] > -1, enable_gqa=True),
    ),
    "class losses": lambda x: (
        F.cross_entropy(x, LABELS, ignore_index=1, label_smoothing=0.1),
        F.nll_loss(x, LABELS, reduction="none"),
    ),
    "other losses": lambda x: (
        F.mse_loss(x, x.mT),
        F.huber_loss(x, x.mT, "sum", 0.5),
        F.binary_cross_entropy_with_logits(x, (x.mT > 0).double()),
    ),
    "complex": lambda x: (
        torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * 2j),
        torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho")),
    ),
    "detach": lambda x: x * x.detach() + x.data,
    "no_grad": without_gradient,
    "write in place": written(lambda y, x: y.add_(x).addcmul_(x, x).relu_()),
    "write to a slice": written(lambda y, x: y[:, 1:3, 0].mul_(x[:, :2, 1])),
    "write to a transpose": written(lambda y, x: y.view(8, 36).t()[3].zero_()),
    "write to a part": written(lambda y, x: y.narrow(1, 2, 2).copy_(x[0, 0])),
    "write by a mask": written(lambda y, x: y.__setitem__(x > 0, 3.0)),
    "write to a copy": written(lambda y, x: y.mT.reshape(-1).zero_()),
    "write under no_grad": written(unseen_write),
    "write to a detached array": written(lambda y, x: y.detach().mul_(2)),
}

LAYERS = {
    "conv2d": lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2),
    "conv2d, same": lambda: nn.Conv2d(4, 2, 3, padding="same", dilation=2, bias=False),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 3, padding=1, padding_mode="circular")),
    "conv_transpose2d": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "batch_norm": lambda: nn.BatchNorm2d(4, momentum=0.3),
    "batch_norm, eval": lambda: nn.BatchNorm2d(4).eval(),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU(4), nn.LayerNorm((6, 6)), nn.RMSNorm(6)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)),
    "transformer": lambda: nn.Sequential(
        nn.Flatten(0, 1), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    ).eval(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_matches(name, as_module, assert_alike):
    original = as_module(FUNCTIONS[name])
    assert_alike(jg.from_torch(original, X), original, X, tolerance=1e-7)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches(name, assert_alike):
    original = LAYERS[name]().double()
    assert_alike(jg.from_torch(original, X), original, X)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, proj_size=3),
        lambda: nn.GRU(6, 5, bias=False),
        lambda: nn.RNN(6, 5, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_is_a_loop_of_any_length(layer, as_module, assert_alike):
    def forward(model, x):
        y, state = model.layer(x)
        return y, *model.layer(x, state)[1]

    original = as_module(forward, layer=layer()).double()
    imported = jg.from_torch(original, X[0])
    assert_alike(imported, original, normal(3, 7, 6))
    short, long = (len(jg.jit(imported, "numpy").program(normal(9, n, 6)).instructions) for n in (9, 30))
    assert short == long


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cast", [torch.Tensor.to, lambda x, half: torch.empty_like(x, dtype=half).copy_(x)])
def test_a_cast_to_16_bits_rounds_and_passes_the_gradient_on(cast, half, as_module):
    ties = 1 + np.arange(1, 4)[:, None] * 2.0 ** np.array([-8, -11])
    edges = [0, 3e-8, -2e-8, 5e-6, 1e-39, 65519, -65520, 3.4e38, np.inf, -np.inf, np.nan]
    x = np.float32([*normal(50), *ties.ravel(), *edges])
    model = jg.from_torch(as_module(lambda x: cast(x, half).float()), x)
    np.testing.assert_array_equal(model(x), torch.tensor(x).to(half).float())
    np.testing.assert_array_equal(jg.grad(lambda x: model(x).sum())(x), 1)


def test_the_sign_of_nan_is_zero(as_module):
    x = np.array([np.nan, -2, 0, np.inf])
    np.testing.assert_array_equal(jg.from_torch(as_module(torch.sign))(x), torch.tensor(x).sign())


def test_a_grouped_product_gives_each_run_of_rows_its_matrix(as_module):
    x, weights = (np.round(8 * normal(*shape, dtype=np.float32)) / 8 for shape in [(6, 8), (3, 8, 8)])
    original = as_module(lambda x, weights, ends: F.grouped_mm(x.bfloat16(), weights.bfloat16(), offs=ends))
    found = jg.from_torch(original)(x, weights, np.array([2, 2, 6], np.int32))
    np.testing.assert_allclose(found, np.concatenate([x[:2] @ weights[0], x[2:] @ weights[2]]), atol=1e-5)


@pytest.mark.parametrize("dropout", [nn.Dropout(0.25), nn.Dropout(0.25, inplace=True), nn.Dropout2d(0.25)])
def test_dropout_draws_afresh_in_training_only(dropout):
    x = np.ones((50, 40, 2, 2), np.float32)
    model = jg.from_torch(dropout, x)
    compiled = jg.jit(model, "numpy")
    first, second = compiled(x), compiled(x)
    assert set(np.unique(first)) == {0, np.float32(4 / 3)} and abs(first.mean() - 1) < 0.1 and (first != second).any()
    model.eval()
    assert (compiled(x) == 1).all()
