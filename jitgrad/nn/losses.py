"""Losses, as functions. `reduction` is "mean", "sum", or "none" for the loss of each element."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.nn.activations import log_softmax
from jitgrad.nn.arguments import broadcasts_to, floating, option_like
from jitgrad.trace import stable
from jitgrad.trace.array import as_array, check, check_range


def _is_label(logits: Any, labels: Any) -> Any:
    return labels[..., None] == np.arange(logits.shape[-1], like=labels)


@stable.named
def label_loss(logits: Any, labels: Any) -> Any:
    """Each row's loss. Its terms are those of `softmax`, so the gradient shares them."""
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - np.where(_is_label(logits, labels), shifted, 0).sum(-1)


@gradient_of("label_loss")
def _label_loss(dy: Any, y: Any, logits: Any, labels: Any) -> tuple[Any, None]:
    probabilities = stable.softmax(logits, axis=-1)
    return dy[..., None] * np.where(_is_label(logits, labels), probabilities - 1, probabilities), None


@stable.named
def label_score(scores: Any, labels: Any) -> Any:
    """Its own rule keeps the mask of the ignored labels from passing through the whole network, at a cost."""
    return np.where(_is_label(scores, labels), scores, 0).sum(-1)


gradient_of("label_score")(lambda dy, y, scores, labels: (np.where(_is_label(scores, labels), dy[..., None], 0), None))


def _reduced(losses: Any, reduction: str, total: Any = None) -> Any:
    """A mean divides by `total` if there is one."""
    if reduction not in ("mean", "sum", "none"):
        raise error(ValueError, f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    if reduction == "mean":
        return losses.mean() if total is None else losses.sum() / total
    return losses.sum() if reduction == "sum" else losses


def class_axis(scores: Any, labels: Any) -> int:
    """PyTorch's axis 1 or the last, whichever alone fits the shape of the class numbers."""
    shape, given = np.shape(scores), np.shape(labels)
    if len(shape) <= 2 or given not in (shape, shape[:1] + shape[2:]):
        return -1
    if given in (shape, shape[:-1]):
        doubt = f"with scores of shape {shape} and labels of shape {given}, the classes could be on either of two axes"
        raise error(ValueError, f"{doubt}: pass axis=1 for PyTorch's layout, or axis=-1 for the last")
    return 1


def _classes_last(scores: Any, labels: Any, axis: int | None, name: str, soft: bool) -> tuple[Any, Any, bool]:
    """The scores and the labels with classes on the last axis, and whether the labels are class numbers."""
    scores, labels = floating(scores), as_array(labels)
    if axis is None:
        axis = class_axis(scores, labels) if labels.shape == scores.shape else -1
    moved = np.moveaxis(scores, axis, -1) if scores.ndim else scores
    numbered = labels.shape == moved.shape[:-1]
    if not scores.ndim or not (numbered or (soft and labels.shape == scores.shape)):
        advice = ": for classes on axis 1, pass axis=1" if labels.shape == scores.shape[:1] + scores.shape[2:] else ""
        raise error(ValueError, f"{name} of shape {scores.shape} do not go with labels of shape {labels.shape}{advice}")
    if numbered and labels.dtype.kind == "f":
        raise error(TypeError, f"class numbers must be integers, not {labels.dtype}: use labels.astype(int)")
    return moved, labels if numbered else np.moveaxis(labels, axis, -1), numbered


def _class_weights(weight: Any, scores: Any) -> Any:
    if weight is not None and np.shape(weight) != scores.shape[-1:]:
        raise error(ValueError, f"weight of shape {np.shape(weight)} does not fit {scores.shape[-1]} classes")
    return None if weight is None else option_like(weight, scores)


def _counted(scores: Any, labels: Any, weight: Any, ignore_index: int | None) -> tuple[Any, Any, Any]:
    """The checked labels, with zero for an ignored one; which are kept; and the weight of each."""
    labels, classes = labels.astype(np.int64), scores.shape[-1]
    kept = np.ones_like(labels, bool) if ignore_index is None else labels != ignore_index
    valid: Any = np.where(kept, labels, 0)
    check_range(valid, 0, classes, IndexError, "label {} is out of range for {} classes", classes)
    return valid, kept, kept.astype(scores.dtype) if weight is None else np.where(kept, weight[valid], 0)


def _weighted_sum(weights: Any, scores: Any) -> Any:
    """Over the classes. One with no weight adds nothing, even where its score is minus infinity."""
    return (weights * np.where((weights == 0) & np.isinf(scores), 0, scores)).sum(-1)


@stable.overridable
def cross_entropy(
    logits: Any,
    labels: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Any:
    """The cross-entropy of `softmax(logits)`, with classes on the last axis unless `axis` names another.

    `labels` are integer class numbers, shaped like `logits` without that axis, or probabilities shaped like `logits`.
    Probabilities with more than two axes need `axis`, since their shape cannot tell.
    `weight` has a number for each class. With class numbers, those equal to `ignore_index` count for nothing, and
    the mean divides by the total weight of the rest. `label_smoothing` is the share of each label that is spread
    evenly over the classes.
    """
    if not 0 <= label_smoothing <= 1:
        raise error(ValueError, f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    logits, labels, numbered = _classes_last(logits, labels, axis, "logits", soft=True)
    weight, classes, spread = _class_weights(weight, logits), logits.shape[-1], float(label_smoothing)
    if not numbered:
        if classes == 1 and labels.dtype.kind != "f":
            raise error(ValueError, f"logits of shape {logits.shape} have one class, so their loss is always zero")
        shares = labels.astype(logits.dtype)
        shares = shares * (1 - spread) + spread / classes if spread else shares
        shares = shares if weight is None else shares * weight
        return _reduced(0 - _weighted_sum(shares, log_softmax(logits)), reduction)
    labels, kept, weights = _counted(logits, labels, weight, ignore_index)
    losses = label_loss(logits, labels) if weight is None else label_loss(logits, labels) * weights
    if spread:
        even = _weighted_sum(1 if weight is None else weight, log_softmax(logits))
        losses = (1 - spread) * losses - spread / classes * even
    return _reduced(np.where(kept, losses, 0), reduction, weights.sum())


@stable.overridable
def nll_loss(
    scores: Any,
    labels: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    axis: int = -1,
) -> Any:
    """Minus the score of each label, for `scores` that are log-probabilities. The rest is as in `cross_entropy`."""
    scores, labels, _ = _classes_last(scores, labels, axis, "scores", soft=False)
    labels, kept, weights = _counted(scores, labels, _class_weights(weight, scores), ignore_index)
    losses = 0 - label_score(scores, labels) * weights
    return _reduced(np.where(kept, losses, 0), reduction, weights.sum())


def _paired(x: Any, target: Any) -> tuple[Any, Any]:
    """Both in the dtype of the prediction. To broadcast (n, 1) against (n,) would give a wrong loss unnoticed."""
    x, target = floating(x), as_array(target)
    if x.shape != target.shape:
        raise error(ValueError, f"predictions of shape {x.shape} do not go with targets of shape {target.shape}")
    return x, target.astype(x.dtype)


def _factor(name: str, given: Any, x: Any) -> Any:
    given = option_like(given, x)
    if not broadcasts_to(given.shape, x.shape):
        raise error(ValueError, f"{name} of shape {given.shape} does not broadcast to shape {x.shape}")
    return given


@stable.named
def logit_loss(x: Any, target: Any) -> Any:
    """The binary cross-entropy of each logit, without overflow."""
    return np.where(x < 0, -target, 1 - target) * x + np.log1p(np.exp(-abs(x)))


gradient_of("logit_loss", elementwise=True)(lambda dy, y, x, target: (dy * (stable.sigmoid(x) - target), -dy * x))


@stable.overridable
def binary_cross_entropy_with_logits(
    logits: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    """The cross-entropy of `sigmoid(logits)`. `weight` scales each loss, and `pos_weight` its positive term."""
    x, target = _paired(logits, target)
    losses = logit_loss(x, target)
    if pos_weight is not None:
        losses = losses - (_factor("pos_weight", pos_weight, x) - 1) * target * stable.log_sigmoid(x)
    return _reduced(losses if weight is None else losses * _factor("weight", weight, x), reduction)


def _floored_logarithms(p: Any) -> tuple[Any, Any]:
    return np.maximum(np.log(abs(p)), -100), np.maximum(np.log1p(-p), -100)


@stable.named
def probability_loss(p: Any, target: Any) -> Any:
    """The binary cross-entropy of each probability."""
    yes, no = _floored_logarithms(p)
    return (target - 1) * no - target * yes


@gradient_of("probability_loss", elementwise=True)
def _probability_loss(dy: Any, y: Any, p: Any, target: Any) -> tuple[Any, Any]:
    yes, no = _floored_logarithms(p)
    return dy * (p - target) / np.maximum(p * (1 - p), 1e-12), dy * (no - yes)


@stable.overridable
def binary_cross_entropy(p: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Any:
    """The cross-entropy of probabilities, with logarithms kept above -100. The form on logits is more accurate."""
    p, target = _paired(p, target)
    outside = ((p < 0) | (p > 1)).sum()
    check(outside > 0, outside, ValueError, "{} probabilities are not from 0 to 1: is the sigmoid missing?")
    losses = probability_loss(p, target)
    return _reduced(losses if weight is None else losses * _factor("weight", weight, p), reduction)


@stable.overridable
def mse_loss(x: Any, target: Any, *, reduction: str = "mean") -> Any:
    """The squared error. The shapes must be equal."""
    miss = np.subtract(*_paired(x, target))
    return _reduced(miss * miss, reduction)


@stable.overridable
def l1_loss(x: Any, target: Any, *, reduction: str = "mean") -> Any:
    """The absolute error. The shapes must be equal."""
    return _reduced(abs(np.subtract(*_paired(x, target))), reduction)


def _huber(x: Any, target: Any, delta: float) -> Any:
    miss = np.subtract(*_paired(x, target))
    return np.where(abs(miss) < delta, 0.5 * miss * miss, delta * (abs(miss) - 0.5 * delta))


@stable.overridable
def huber_loss(x: Any, target: Any, *, reduction: str = "mean", delta: float = 1.0) -> Any:
    """Half the squared error up to `delta`, and a straight line from there on."""
    if not delta > 0:
        raise error(ValueError, f"delta must be positive, not {delta}")
    return _reduced(_huber(x, target, float(delta)), reduction)


@stable.overridable
def smooth_l1_loss(x: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Any:
    """The absolute error, rounded off within `beta` of zero: `huber_loss` divided by `beta`."""
    if not beta >= 0:
        raise error(ValueError, f"beta must be at least 0, not {beta}")
    if not beta:
        return l1_loss(x, target, reduction=reduction)
    return _reduced(_huber(x, target, float(beta)) / float(beta), reduction)


@stable.overridable
def kl_div(x: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Any:
    """`target * (log(target) - x)` for log-probabilities `x`. The divergence itself is `reduction="batchmean"`."""
    x, target = _paired(x, target)
    p = np.exp(target) if log_target else target
    absent = p == 0
    losses = p * ((np.where(absent, 0, target) if log_target else np.log(np.where(absent, 1, p))) - x)
    losses = np.where(absent & (x == -np.inf), 0, losses)
    return losses.sum() / (x.shape or (1,))[0] if reduction == "batchmean" else _reduced(losses, reduction)
