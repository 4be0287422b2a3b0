"""Writes a correlation in products and sums, for the backends that fuse them and so never store the windows."""

import functools
import itertools
import math

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Span, whole

# Each unrolled tap has an address of its own. A loop over more is quicker, unless all its sides are short.
_MOST_UNROLLED, _MOST_UNROLLED_BYTES, _SHORT_SIDE = 40, 160, 4


def _by_slices(x: Node, weights: Node, shape: tuple[int, ...], first: int) -> Node:
    terms = []
    for tap in itertools.product(*map(range, weights.shape[first:])):
        piece = build.slice_of(x, [*whole(shape[:first]), *map(Span, tap, shape[first:])])
        weight = build.slice_of(weights, [*whole(shape[:first]), *(Span(i, 1) for i in tap)])
        terms.append(build.elementwise("multiply", piece, weight))
    return functools.reduce(functools.partial(build.elementwise, "add"), terms)


def _by_windows(x: Node, weights: Node, shape: tuple[int, ...], first: int) -> Node:
    for axis in reversed(range(first, len(shape))):
        x = build.slide(x, axis, shape[axis], weights.shape[axis])
    spread = build.reshape(weights, (*shape[:first], *(n for taps in weights.shape[first:] for n in (1, taps))))
    total = build.reduce("sum", build.elementwise("multiply", x, spread), tuple(range(first + 1, len(x.shape), 2)))
    return build.reshape(total, shape)


def as_sums(node: Node) -> Node:
    (x, weights), ((shape, _),) = node.inputs, node.attributes["outputs"]
    first = len(shape) - node.attributes["rank"]
    taps = math.prod(sides := weights.shape[first:])
    is_short = taps <= (_MOST_UNROLLED if max(sides) <= _SHORT_SIDE else _MOST_UNROLLED_BYTES // x.dtype.itemsize)
    return build.bundle([(_by_slices if is_short else _by_windows)(x, weights, shape, first)])
