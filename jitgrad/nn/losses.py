"""Losses."""

from typing import Any

import numpy as np

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import error
from jitgrad.nn.activations import log_softmax
from jitgrad.trace import stable
from jitgrad.trace.array import as_array
from jitgrad.trace.indexing import check_range
from jitgrad.trace.reductions import floating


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


@stable.overridable
def cross_entropy(logits: Any, labels: Any) -> Any:
    """The mean cross-entropy, with classes on the last axis.

    `labels` are integer class numbers, shaped like `logits` without that axis, or probabilities shaped like `logits`.
    """
    logits, labels = as_array(logits), as_array(labels)
    numbered = labels.shape == logits.shape[:-1]
    if not logits.ndim or not (numbered or labels.shape == logits.shape):
        raise error(ValueError, f"logits of shape {logits.shape} do not go with labels of shape {labels.shape}")
    if numbered and labels.dtype.kind == "f":
        raise error(TypeError, f"class numbers must be integers, not {labels.dtype}: use labels.astype(int)")
    classes = logits.shape[-1]
    if numbered:
        labels = labels.astype(np.int64)
        check_range(labels, 0, classes, IndexError, f"label {{}} is out of range for {classes} classes")
        return label_loss(floating(logits), labels).mean()
    if classes == 1 and labels.dtype.kind != "f":
        raise error(ValueError, f"logits of shape {logits.shape} have one class, so their loss is always zero")
    scores = log_softmax(logits)
    # A class with no weight adds nothing, even where its score is minus infinity.
    terms = labels.astype(scores.dtype) * np.where((labels == 0) & np.isinf(scores), 0, scores)
    return 0 - terms.sum(-1).mean()
