"""The attention layer."""

from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.nn import init
from jitgrad.nn.arguments import cast_like, require_dropout, require_size
from jitgrad.nn.attention import attention_and_weights
from jitgrad.nn.linear import Linear, linear
from jitgrad.nn.module import Module
from jitgrad.nn.parameter import filled
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import scoped
from jitgrad.trace.functions.creation import offsets


def _mask(name: str, mask: Any, shapes: dict[Any, Any]) -> Any:
    """One of PyTorch's masks as one of `attention`'s. `shapes` has the four axes for each shape that it may have."""
    if mask is None:
        return None
    mask = as_array(mask)
    if mask.dtype.kind not in "bf":
        raise error(TypeError, f"{name} must be bool, True to hide, or floats to add, not {mask.dtype}")
    if mask.shape not in shapes:
        raise error(ValueError, f"{name} has shape {mask.shape}, but must have {' or '.join(map(str, shapes))}")
    return (~mask if mask.dtype == bool else mask).reshape(shapes[mask.shape])


def _both(first: Any, second: Any) -> Any:
    """A mask that does what two do."""
    if first is None or second is None:
        return second if first is None else first
    first, second = (first, second) if first.dtype == bool else (second, first)
    if first.dtype != bool:
        return first + second
    return first & second if second.dtype == bool else np.where(first, second, -np.inf)


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the joined heads.

    Inputs are (time, batch, feature), or (batch, time, feature) with `batch_first`, or (time, feature).
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        self.embed_dim = width = require_size("embed_dim", embed_dim, 1)
        self.num_heads = require_size("num_heads", num_heads, 1)
        if width % self.num_heads:
            raise error(ValueError, f"embed_dim is {width}, which {num_heads} heads cannot share equally")
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else require_size("kdim", kdim, 1)
        self.vdim = width if vdim is None else require_size("vdim", vdim, 1)
        self.dropout, self.add_zero_attn, self.batch_first = require_dropout(dropout), add_zero_attn, batch_first

        def projection(rows: int, columns: int, needed: bool) -> Any:
            return init.xavier_uniform_(filled((rows, columns), dtype=dtype)) if needed else None

        joined = self.kdim == self.vdim == width
        self.in_proj_weight = projection(3 * width, width, joined)
        self.q_proj_weight = projection(width, width, not joined)
        self.k_proj_weight = projection(width, self.kdim, not joined)
        self.v_proj_weight = projection(width, self.vdim, not joined)
        self.in_proj_bias = filled(3 * width, dtype=dtype) if bias else None
        self.bias_k, self.bias_v = (
            init.xavier_normal_(filled((1, 1, width), dtype=dtype)) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(width, width, bias, dtype=dtype)
        if bias:
            init.zeros_(self.out_proj.bias)

    def _checked(self, *inputs: Any) -> list[Any]:
        """The query, key and value as traced arrays. One that was passed twice stays one."""
        arrays = {id(x): cast_like(x, self.out_proj.weight) for x in inputs}
        query, key, value = found = [arrays[id(x)] for x in inputs]
        batch = slice(0, -2) if self.batch_first else slice(1, -1)
        if not (
            query.ndim == key.ndim in (2, 3)
            and key.shape[:-1] == value.shape[:-1]
            and query.shape[batch] == key.shape[batch]
            and [x.shape[-1] for x in found] == [self.embed_dim, self.kdim, self.vdim]
        ):
            sides = ("queries", self.embed_dim), ("keys", self.kdim), ("keys", self.vdim)
            form = "(batch, {}, {})" if self.batch_first else "({}, batch, {})"
            expected, shapes = ", ".join(form.format(*side) for side in sides), ", ".join(str(x.shape) for x in found)
            raise error(ValueError, f"query, key and value have shapes {shapes}, but must have {expected}, or no batch")
        return found

    def _projected(self, query: Any, key: Any, value: Any) -> list[Any]:
        """Projections that have one input are one product."""
        width, joined = self.embed_dim, self.in_proj_weight is not None
        found: list[Any] = []
        runs = [(query, 1), (key, 1), (value, 1)]
        if joined and key is value:
            runs = [(query, 3)] if query is key else [(query, 1), (key, 2)]
        for x, count in runs:
            rows = slice(len(found) * width, (len(found) + count) * width)
            weight = self.in_proj_weight[rows] if joined else getattr(self, f"{'qkv'[len(found)]}_proj_weight")
            bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
            found += np.split(linear(x, weight, bias), count, -1)
        return found

    def _heads(self, x: Any) -> Any:
        """As (batch, head, time, feature)."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)
        return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2)

    def _extended(self, x: Any, learned: Any) -> Any:
        """Keys or values, followed by those of `add_bias_kv` and `add_zero_attn`."""
        extras = [] if learned is None else [self._heads(as_array(learned))]
        if self.add_zero_attn:
            extras.append(np.zeros((), x.dtype, like=x))
        return np.concatenate([x, *(np.broadcast_to(y, (*x.shape[:2], 1, self.head_dim)) for y in extras)], 2)

    @scoped
    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """The output, and with `need_weights` the weights: (batch, queries, keys), or unaveraged with an axis of heads.

        `True` in a mask hides a key, which is the opposite of `nn.attention`; floats are added to the scores.
        `key_padding_mask` is (batch, keys). `attn_mask` is (queries, keys) or (batch * heads, queries, keys).
        `is_causal` hides later keys by itself. Compiled code spends nothing on weights that it does not use.
        """
        query, key, value = self._checked(query, key, value)
        q, k, v = map(self._heads, self._projected(query, key, value))
        (batch, heads, queries), keys = q.shape[:3], k.shape[2]
        shapes = {(queries, keys): (1, 1, queries, keys), (batch * heads, queries, keys): (batch, heads, queries, keys)}
        padding = {(batch, keys) if query.ndim == 3 else (keys,): (batch, 1, 1, keys)}
        mask = _both(_mask("attn_mask", attn_mask, shapes), _mask("key_padding_mask", key_padding_mask, padding))
        if self.bias_k is not None or self.add_zero_attn:  # every query sees the added keys
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
            mask, is_causal = _both(mask, offsets(queries, keys) <= 0 if is_causal else None), False
            if mask is not None:
                shown = np.full((*mask.shape[:-1], k.shape[2] - keys), mask.dtype == bool, mask.dtype, like=mask)
                mask = np.concatenate([mask, shown], -1)
        out, weights = attention_and_weights(q, k, v, mask, bool(is_causal), self.dropout if self.training else 0)
        out = out.swapaxes(1, 2).reshape(batch, queries, self.embed_dim)
        out = self.out_proj(out[0] if query.ndim == 2 else out if self.batch_first else out.swapaxes(0, 1))
        if not need_weights:
            return out, None
        weights = weights.mean(1) if average_attn_weights else weights
        return out, weights[0] if query.ndim == 2 else weights
