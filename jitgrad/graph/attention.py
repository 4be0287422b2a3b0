"""What the two routines of attention mean, as formulas that run on plain arrays and on traced ones.

`attention` returns the output and the statistics of each query: its largest score, and the inverse of the sum of its
exponentials. One logsumexp would lose that sum to rounding under a mask such as -1e9. `attention_gradient` works the
weights out again from those, and returns the gradients of `q`, `k` and `v`.

The option `operands` names a routine's inputs, which may have any strides. With `interleaved`, the outputs other than
the statistics have their time axis before their last batch axis, so that joining the heads copies nothing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

QUERY_BLOCK = 128  # queries whose scores array code holds at one time
DRAWS = 2.0**24  # the number of values that `draw` can give

OUTPUTS = {"attention": ("out", "statistics"), "attention_gradient": ("dq", "dk", "dv")}


class Operands(NamedTuple):
    """Stacks of matrices. None stands for one that is not needed."""

    q: Any
    k: Any
    v: Any
    mask: Any = None  # queries by keys: True to attend, or floats to add
    query_bits: Any = None  # for dropout: a column of random uint32,
    key_bits: Any = None  # a row of them,
    rate: Any = None  # and the probability
    out: Any = None
    statistics: Any = None  # two rows
    dout: Any = None
    positions: Any = None  # of the queries, as a column; only formulas have it, and only if attention is causal

    def given(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if x is not None}

    def by_query(self) -> dict[str, Any]:
        """Those that have a row for each query."""
        names = {"q", "mask", "query_bits", "dout", "positions"}
        return {name: x for name, x in self.given().items() if name in names and x.shape[-2] == self.q.shape[-2]}

    def queries(self, rows: slice) -> "Operands":
        return self._replace(**{name: x[..., rows, :] for name, x in self.by_query().items()})

    def ordered(self, causal: bool) -> "Operands":
        return self._replace(positions=np.arange(self.q.shape[-2], like=self.q)[:, None]) if causal else self


def draw(query_bits: Any, key_bits: Any) -> Any:
    """The random number of one weight, which is dropped if this is below `rate * DRAWS`.

    It is a hash, so no mask is stored. Kernels call it too, and the masks make it right in integers of any width.
    """
    bits = (query_bits + key_bits) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 16 & 0xFFFF)) * 0x7FEB352D) & 0xFFFFFFFF
    bits = (bits ^ (bits >> 15 & 0x1FFFF)) * 0x2C1B3C6D
    return bits >> 8 & 0xFFFFFF


def weights(x: Operands, scale: float) -> tuple[Any, Any, Any]:
    """The softmax of the scores, and their two statistics. A query that sees no key has zeros for all three."""
    scores = (x.q * scale) @ x.k.mT
    if x.mask is not None and x.mask.dtype == bool:
        scores = np.where(x.mask, scores, -np.inf)
    elif x.mask is not None:
        scores = np.where(x.mask == -np.inf, -np.inf, scores + x.mask)
    if x.positions is not None:
        scores = np.where(x.positions >= np.arange(scores.shape[-1], like=scores), scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    top = np.where(top == -np.inf, 0, top)
    powers = np.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    inverse = np.where(total == 0, 0, 1 / total)
    return powers * inverse, top, inverse


def dropped(x: Operands, values: Any) -> Any:
    """Dropout, of an array of queries by keys."""
    if x.rate is None:
        return values
    kept = draw(x.query_bits, x.key_bits).astype(values.dtype) >= x.rate * DRAWS
    return np.where(kept, values * (1 / (1 - x.rate)), 0)


def score_gradient(x: Operands, shares: Any) -> Any:
    slopes = dropped(x, x.dout @ x.v.mT)
    return shares * (slopes - (shares * slopes).sum(-1, keepdims=True))


def gradients(x: Operands, scale: float) -> tuple[Any, Any, Any]:
    shares = weights(x, scale)[0]
    slopes = score_gradient(x, shares)
    return slopes @ x.k * scale, slopes.mT @ x.q * scale, dropped(x, shares).mT @ x.dout


def _blocks(x: Operands, causal: bool) -> Iterator[tuple[slice, slice, Operands]]:
    """Each block of queries, the keys that it can see, and the operands of those."""
    x = x.ordered(causal)
    for start in range(0, x.q.shape[-2], QUERY_BLOCK):
        rows, keys = slice(start, start + QUERY_BLOCK), slice(start + QUERY_BLOCK if causal else None)
        part = x.queries(rows)
        across = {name: y[..., keys] for name, y in part.given().items() if name in ("mask", "key_bits")}
        yield rows, keys, part._replace(k=x.k[..., keys, :], v=x.v[..., keys, :], **across)


def _zeros(like: np.ndarray, columns: int, interleaved: bool) -> tuple[np.ndarray, np.ndarray]:
    """An output with the batch and the rows of `like`: as it is stored, and with its axes in the usual order."""
    if not interleaved:
        return (np.zeros((*like.shape[:-1], columns), like.dtype),) * 2
    stored = np.zeros((*like.swapaxes(-3, -2).shape[:-1], columns), like.dtype)
    return stored, stored.swapaxes(-3, -2)


def attend(*arrays: np.ndarray, operands: tuple[str, ...], causal: bool, scale: float, interleaved: bool) -> list[Any]:
    x = Operands(**dict(zip(operands, arrays)))
    stored, out = _zeros(x.q, x.v.shape[-1], interleaved)
    statistics = np.empty((*x.q.shape[:-1], 2), x.q.dtype)
    for rows, _, part in _blocks(x, causal):
        shares, statistics[..., rows, :1], statistics[..., rows, 1:] = weights(part, scale)
        out[..., rows, :] = dropped(part, shares) @ part.v
    return [stored, statistics.mT]


def attend_backward(
    *arrays: np.ndarray, operands: tuple[str, ...], causal: bool, scale: float, interleaved: bool
) -> list[Any]:
    x = Operands(**dict(zip(operands, arrays)))
    stored, totals = zip(*(_zeros(y, y.shape[-1], interleaved) for y in x[:3]))
    for rows, keys, part in _blocks(x, causal):
        for total, span, piece in zip(totals, (rows, keys, keys), gradients(part, scale)):
            total[..., span, :] += piece
    return list(stored)
