"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.trace.array import as_array
from jitgrad.trace.reductions import floating
from jitgrad.trace.stable import finite_maximum, overridable


@overridable
def attention(
    q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False, scale: Any = None, dropout_p: float = 0.0
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, for arrays of shape (..., time, feature). `True` in the mask means attend."""
    q, k, v = map(floating, (q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise error(ValueError, f"attention cannot combine shapes {q.shape}, {k.shape} and {v.shape}")
    scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if mask is not None:
        mask = as_array(mask)
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - finite_maximum(scores, -1))
    total = weights.sum(-1, keepdims=True)
    weights = weights / np.where(total == 0, 1, total)
    if dropout_p:
        from jitgrad import random

        weights = np.where(random.bernoulli(1 - dropout_p, weights.shape), weights / (1 - dropout_p), 0)
    return weights @ v
