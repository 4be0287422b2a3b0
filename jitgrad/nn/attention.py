"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from jitgrad import random
from jitgrad.autodiff.attention import blockwise
from jitgrad.errors import error
from jitgrad.graph import attention as formulas
from jitgrad.graph import build
from jitgrad.graph.attention import Operands
from jitgrad.nn.arguments import broadcasts_to, floating, require_dropout
from jitgrad.trace.array import as_array, check
from jitgrad.trace.operand import Operand
from jitgrad.trace.stable import overridable, standard


def _batch(q: Any, k: Any, v: Any, mask: Any) -> tuple[int, ...]:
    """Checks the shapes, and returns the axes in front of time."""

    def refusal(text: str, advice: str = "") -> Exception:
        return error(ValueError, f"{text} q of shape {q.shape}, k of {k.shape} and v of {v.shape}{advice}")

    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise refusal("attention needs a time axis and a feature axis, but has")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise refusal("attention needs the same features in q and k, and time in k and v, but has")
    try:
        batch = build.common_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    except ValueError:
        advice = "; for grouped queries, pass enable_gqa=True" if q.shape[-3:-2] > k.shape[-3:-2] else ""
        raise refusal("the batch and head axes do not broadcast together for", advice) from None
    scores = (*batch, q.shape[-2], k.shape[-2])
    if mask is not None and not broadcasts_to(mask.shape, scores):
        raise error(ValueError, f"a mask of shape {mask.shape} does not broadcast to the scores' shape {scores}")
    return batch


def _with_dropout(x: Operands, p: Any) -> Operands:
    if not isinstance(require_dropout(p), Operand) and p == 0:
        return x
    rate = as_array(p)
    if isinstance(p, Operand):
        check(~((rate >= 0) & (rate <= 1)), as_array(0), ValueError, "the probability of dropout must be from 0 to 1")
    *batch, queries, _ = x.q.shape
    bits = as_array(random.integers(1 << 32, size=(*batch, queries + x.k.shape[-2]), dtype=np.uint32))
    rate = rate.astype(x.q.dtype).reshape((1,) * x.q.ndim)
    return x._replace(query_bits=bits[..., :queries, None], key_bits=bits[..., None, queries:], rate=rate)


def _without_padding(k: Any, v: Any, mask: Any) -> tuple[Any, Any]:
    """With zeros for the keys that the mask hides from every query. A weight of zero would not hide a NaN in them."""
    seen = (mask if mask.dtype == bool else mask != -np.inf).any(-2)[..., None]
    return np.where(seen, k, 0), np.where(seen, v, 0)


def _operands(q: Any, k: Any, v: Any, mask: Any, scale: Any, dropout_p: Any) -> tuple[Operands, float]:
    q, k, v, mask = floating(q), floating(k), floating(v), None if mask is None else as_array(mask)
    batch, dtype = _batch(q, k, v, mask), np.result_type(q.dtype, k.dtype, v.dtype)
    if mask is not None:
        if mask.dtype.kind not in "bf":
            raise error(TypeError, f"a mask must be bool, True to attend, or floats to add, not {mask.dtype}")
        mask = mask if mask.dtype == bool else mask.astype(dtype)
        mask = mask.reshape((1,) * (len(batch) + 2 - mask.ndim) + mask.shape)
        k, v = _without_padding(k, v, mask)
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    elif np.shape(scale):
        raise error(ValueError, f"scale must be one number, not an array of shape {np.shape(scale)}: multiply q by it")
    elif not isinstance(scale, int | float | np.number):  # known only at run time
        q, scale = q * as_array(scale).astype(dtype), 1
    q, k, v = (np.broadcast_to(x.astype(dtype), (*batch, *x.shape[-2:])) for x in (q, k, v))
    return _with_dropout(Operands(q, k, v, mask), dropout_p), float(scale)


def _weights(x: Operands, causal: bool, scale: float) -> Any:
    if not x.k.shape[-2]:
        return x.q @ x.k.mT
    return formulas.dropped(x, formulas.weights(x.ordered(causal), scale)[0])


def _output(x: Operands, causal: bool, scale: float) -> Any:
    if (out := standard("attention", x, causal, scale)) is not None:
        return out
    # One query has no more scores than keys, and would leave most of a kernel's lanes idle.
    if x.q.shape[-2] == 1 or not (x.q.size and x.v.size):
        return _weights(x, causal, scale) @ x.v
    return blockwise(x, causal, scale)


def _grouped(q: Any, k: Any, v: Any, mask: Any) -> tuple[Any, Any, Any, Any]:
    """With the heads of `q` on two axes, so that each group broadcasts against its one head of `k` and `v`."""
    q, k, v, mask = as_array(q), as_array(k), as_array(v), None if mask is None else as_array(mask)
    if min(q.ndim, k.ndim, v.ndim) < 3 or k.shape[-3] != v.shape[-3] or not k.shape[-3] or q.shape[-3] % k.shape[-3]:
        need = "grouped-query attention needs the same heads in k and v, on axis -3, and a multiple of them in q"
        raise error(ValueError, f"{need}, but has q of shape {q.shape}, k of {k.shape} and v of {v.shape}")
    heads, groups = q.shape[-3], k.shape[-3]

    def split(x: Any) -> Any:
        sizes = (groups, heads // groups) if x.shape[-3] == heads else (x.shape[-3], 1)
        return x.reshape(*x.shape[:-3], *sizes, *x.shape[-2:])

    if mask is not None and mask.ndim > 2:
        if mask.shape[-3] not in (1, heads):
            raise error(ValueError, f"a mask of shape {mask.shape} needs one head, or the {heads} of q")
        mask = split(mask)
    return split(q), split(k), split(v), mask


def attention_and_weights(q: Any, k: Any, v: Any, mask: Any, causal: bool, dropout_p: Any) -> tuple[Any, Any]:
    """As `attention`, and also its weights, after the same dropout. They are computed only if they are used."""
    x, scale = _operands(q, k, v, mask, None, dropout_p)
    return _output(x, causal, scale), _weights(x, causal, scale)


@overridable
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    causal: bool = False,
    scale: Any = None,
    dropout_p: Any = 0.0,
    enable_gqa: bool = False,
) -> Any:
    """`softmax(q @ k.mT * scale) @ v`, block by block, in memory that is linear in the sequence.

    The arrays have the shape (..., time, feature), usually with batch and head in front; those axes broadcast. `mask`
    broadcasts to (..., queries, keys), and is either True where a query may attend, or floats to add to the scores.
    With `causal`, query i also sees no key after key i. A query that sees no key gives zeros. `scale` is by default
    one over the square root of the features. Each weight is dropped with probability `dropout_p`.
    With `enable_gqa`, `k` and `v` may have fewer heads than `q`: each serves a run of neighbouring heads of `q`.
    """
    if not isinstance(causal, int | np.bool_):
        raise error(TypeError, f"causal must be True or False, not {type(causal).__name__}")
    if enable_gqa:
        q, k, v, mask = _grouped(q, k, v, mask)
    x, scale = _operands(q, k, v, mask, scale, dropout_p)
    out = _output(x, bool(causal), scale)
    return out.reshape(*out.shape[:-4], math.prod(out.shape[-4:-2]), *out.shape[-2:]) if enable_gqa else out
