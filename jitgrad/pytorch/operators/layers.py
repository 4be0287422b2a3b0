"""Ops that are layers, activations or losses of `nn`, and so keep their kernels and their stable gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad import nn, random
from jitgrad.errors import TraceError, error
from jitgrad.graph.symbolic import pin
from jitgrad.pytorch.operators.table import cast, row, rows
from jitgrad.trace.functions.creation import positions

_REDUCTIONS = "none", "mean", "sum"


def _same(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that has ATen's arguments. ATen spells one size for every axis as a list of one, or of none."""

    def call(*args: Any, **options: Any) -> Any:
        return function(*((x[0] if x else None) if type(x) is tuple and len(x) < 2 else x for x in args), **options)

    return call


_SAME_NAME = """relu relu6 leaky_relu prelu selu gelu silu mish softplus hardtanh hardsigmoid hardswish glu log_sigmoid
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d max_pool1d max_pool2d avg_pool1d avg_pool2d
    adaptive_avg_pool1d adaptive_avg_pool2d cosine_similarity topk"""
rows({name: _same(getattr(nn, name)) for name in _SAME_NAME.split()})


def _require_unscaled(by_frequency: bool) -> None:
    if by_frequency:
        raise error(TraceError, "from_torch does not support scale_grad_by_freq")


@row("embedding")
def _embedding(weight: Any, index: Any, padding: int = -1, by_frequency: bool = False, sparse: bool = False) -> Any:
    _require_unscaled(by_frequency)
    return nn.embedding(index, weight, None if padding < 0 else padding)


@row("embedding_bag")
def _embedding_bag(weight: Any, index: Any, offsets: Any, by_frequency: bool = False, *settings: Any) -> Any:
    """Its other three results serve only PyTorch's backward pass."""
    _require_unscaled(by_frequency)
    options = dict(zip(("mode", "sparse", "per_sample_weights", "include_last_offset", "padding_idx"), settings))
    options.pop("sparse", None)
    options["mode"] = ("sum", "mean", "max")[options.get("mode", 0)]
    return nn.embedding_bag(index, weight, offsets, **options), None, None, None


@row("batch_norm")
def _batch_norm(x: Any, *arguments: Any) -> Any:
    return nn.batch_norm(x, *arguments[:-1])  # the last asks for cuDNN


@row("instance_norm")
def _instance_norm(
    x: Any, scale: Any, bias: Any, mean: Any, var: Any, is_own: bool, momentum: float, eps: float, cudnn: bool
) -> Any:
    if not is_own:
        return nn.batch_norm(x, scale, bias, mean, var, False, momentum, eps)
    if mean is not None:
        space = tuple(range(2, x.ndim))
        mean += momentum * (x.mean(space).mean(0) - mean)
        var += momentum * (x.var(space, ddof=1).mean(0) - var)
    return nn.group_norm(x, x.shape[1], scale, bias, eps)


@row("jitgrad.recurrent")
def _recurrent(x: Any, state: Sequence[Any], weights: Sequence[Any], *settings: Any) -> list[Any]:
    bias, layers, dropout, training, bidirectional, batch_first, kind = settings
    width, hidden = state[0].shape[-1], state[-1].shape[-1]
    layer = nn.Module.__new__({"LSTM": nn.LSTM, "GRU": nn.GRU}.get(kind, nn.RNN))  # with no parameters of its own
    own = vars(layer)
    own.update(input_size=x.shape[-1], hidden_size=hidden, proj_size=width * (width != hidden), nonlinearity=kind)
    own.update(bias=bias, num_layers=layers, dropout=dropout, training=training)
    own.update(bidirectional=bidirectional, batch_first=batch_first)
    names = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * bias + ["weight_hr"] * (width != hidden)
    suffixes = [suffix for index in range(layers) for suffix in layer._suffixes(index)]
    own.update(zip((name + suffix for suffix in suffixes for name in names), weights, strict=True))
    output, last = layer.forward(x, state if kind == "LSTM" else state[0])
    return [output, *last] if kind == "LSTM" else [output, last]


@row("feature_dropout")
def _channel_dropout(x: Any, p: float, training: bool) -> Any:
    return nn.dropout1d(x.reshape(*x.shape[:2], -1), p, training).reshape(x.shape)


@row("native_dropout")
def _dropout_and_mask(x: Any, p: float, training: bool | None) -> tuple[Any, Any]:
    p = 0.0 if training is False else p
    kept = random.bernoulli(1 - p, x.shape)
    return np.where(kept, x / (1 - p + (p == 1)), 0), kept


@row("elu")
def _elu(x: Any, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Any:
    y = nn.elu(x, alpha) if input_scale == 1 else np.where(x > 0, x, alpha * np.expm1(x * input_scale))
    return scale * y


@row("_weight_norm")
def _weight_norm(v: Any, g: Any, axis: int = 0) -> Any:
    """An axis of -1 stands for none."""
    others = tuple(i for i in range(v.ndim) if axis == -1 or i != axis % v.ndim)
    return v * (g / np.linalg.vector_norm(v, axis=others, keepdims=True))


@row("im2col")
def _patches(x: Any, size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    padded = nn.pad(x, [padding[1]] * 2 + [padding[0]] * 2)
    extent = [(n - 1) * step + 1 for n, step in zip(size, dilation)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, extent, (-2, -1))
    windows = windows[..., :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    return np.moveaxis(windows, (-2, -1), (-4, -3)).reshape(*x.shape[:-3], x.shape[-3] * size[0] * size[1], -1)


@row("adaptive_max_pool2d")
def _adaptive_max_pool(x: Any, size: Sequence[int]) -> tuple[Any, Any]:
    def maximum(i: int, j: int) -> tuple[Any, Any]:
        key = ..., *(slice(k * n // m, -(-(k + 1) * n // m)) for k, n, m in zip((i, j), x.shape[-2:], size))
        cell = x[key].reshape(*x.shape[:-2], -1)
        index = np.argmax(cell, -1, keepdims=True)
        return np.take_along_axis(cell, index, -1), numbers[key].ravel()[index]

    numbers = positions(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:])
    cells = [maximum(i, j) for i, j in np.ndindex(*size)]
    values, indices = (np.concatenate(parts, -1).reshape(*x.shape[:-2], *size) for parts in zip(*cells))
    return values, indices


def _nearest(mode: str, x: Any, size: Any, factors: Any) -> Any:
    return nn.interpolate(x, size, factors, mode)


def _linear(mode: str, x: Any, size: Any, align_corners: bool, factors: Any) -> Any:
    return nn.interpolate(x, size, factors, mode, align_corners)


def _triangle(distance: Any) -> Any:
    return np.maximum(1 - distance, 0)


def _cubic(distance: Any) -> Any:
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _antialiased(kernel: Any, x: Any, size: Any, align_corners: bool, factors: Any) -> Any:
    """Each axis that changes its length is multiplied by a matrix of weights, and swapped with the other."""
    for axis in (-1, -2):
        old = pin(x.shape[-1])
        new = pin(size[axis]) if size else int(old * factors[axis])
        step = (old - 1) / max(new - 1, 1) * (new > 1) if align_corners else old / new if size else 1 / factors[axis]
        weights = kernel(abs(np.arange(old)[:, None] + 0.5 - step * (np.arange(new) + 0.5)) / max(step, 1))
        x = (x if new == old else x @ (weights / weights.sum(0)).astype(x.dtype)).mT
    return x


row("_upsample_bilinear2d_aa.vec")(functools.partial(_antialiased, _triangle))
row("_upsample_bicubic2d_aa.vec")(functools.partial(_antialiased, _cubic))
for _rank, _mode in enumerate(("linear", "bilinear", "trilinear"), 1):
    row(f"upsample_nearest{_rank}d.vec")(functools.partial(_nearest, "nearest"))
    row(f"_upsample_nearest_exact{_rank}d.vec")(functools.partial(_nearest, "nearest-exact"))
    row(f"upsample_{_mode}{_rank}d.vec")(functools.partial(_linear, _mode))


def _classifying(
    loss: Any, x: Any, labels: Any, weight: Any = None, reduction: int = 1, ignored: int = -100, *smoothing: float
) -> Any:
    options = dict(zip(["label_smoothing"], smoothing), reduction=_REDUCTIONS[reduction], ignore_index=ignored)
    return loss(x, labels, weight, axis=min(x.ndim - 1, 1), **options)


def _regressing(loss: Any, option: str, x: Any, target: Any, reduction: int = 1, *setting: float) -> Any:
    return loss(*np.broadcast_arrays(x, target), reduction=_REDUCTIONS[reduction], **dict(zip([option], setting)))


rows(
    {
        "softmax _softmax": lambda x, axis, _=None, *, dtype: nn.softmax(cast(x, dtype), axis),
        "log_softmax _log_softmax": lambda x, axis, _=None, *, dtype: nn.log_softmax(cast(x, dtype), axis),
        "scaled_dot_product_attention": lambda q, k, v, mask=None, p=0.0, causal=False, **options: nn.attention(
            q, k, v, mask, causal, dropout_p=p, **options
        ),
        "dropout": lambda x, p, training: nn.dropout(x, p, training),
        "layer_norm": lambda x, shape, scale=None, bias=None, eps=1e-5, cudnn=True: nn.layer_norm(
            x, scale, bias, eps, shape
        ),
        "rms_norm": lambda x, shape, scale=None, eps=None: nn.rms_norm(x, scale, eps, shape),
        "group_norm": lambda x, groups, scale=None, bias=None, eps=1e-5, cudnn=True: nn.group_norm(
            x, groups, scale, bias, eps
        ),
        "cross_entropy_loss": functools.partial(_classifying, nn.cross_entropy),
        "nll_loss nll_loss_nd": functools.partial(_classifying, nn.nll_loss),
        "mse_loss": functools.partial(_regressing, nn.mse_loss, ""),
        "l1_loss": functools.partial(_regressing, nn.l1_loss, ""),
        "huber_loss": functools.partial(_regressing, nn.huber_loss, "delta"),
        "smooth_l1_loss": functools.partial(_regressing, nn.smooth_l1_loss, "beta"),
        "binary_cross_entropy": lambda p, target, weight=None, reduction=1: nn.binary_cross_entropy(
            p, target, weight, reduction=_REDUCTIONS[reduction]
        ),
        "binary_cross_entropy_with_logits": lambda x, target, weight=None, positive=None, reduction=1: (
            nn.binary_cross_entropy_with_logits(
                x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=positive
            )
        ),
    }
)
