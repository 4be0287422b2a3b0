"""Rewrites of formulas that are right on paper, but overflow or lose a derivative when computed as written.

A rewrite happens as its node is made, so before differentiation, and in eager code too. It follows from that node
alone, and leaves a marker that holds the formula as it was written.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.patterns import Match, Pattern, Row, replaced, table
from jitgrad.trace.array import Array
from jitgrad.trace.formulas import exponentials, lengths
from jitgrad.trace.formulas.exponentials import (
    exponential_in,
    is_exponential_or_sum,
    is_large,
    is_reciprocal,
    is_sigmoid,
    logit_or_logarithm,
)
from jitgrad.trace.formulas.lengths import is_length, is_never_negative, is_sum_of_squares, squared
from jitgrad.trace.formulas.moves import written_as
from jitgrad.trace.scope import active, as_written
from jitgrad.trace.stable import log_sigmoid, logistic


@dataclass(eq=False, frozen=True)
class _Around:
    """The values in a formula that its stable form may not use. Their gradients need the formula as written.

    They are listed only when asked for, since they may be all the earlier steps of a long loop.
    """

    match: Match
    opened: list[Node]  # the operands that the rewrite may have looked inside

    def __iter__(self) -> Iterator[Node]:
        found: set[Node] = set()
        matches, opened = [self.match], list(self.opened)
        for x in opened:
            if x not in found and ((kind := exponential_in(x)) or is_length(x)):
                found.add(x)
                opened += kind.parts if kind else lengths.parts(x)
                matches += [kind.match] if kind and kind.match else []
                if written_as(x):
                    matches.append(x.attributes["around"].match)
                    opened += x.attributes["around"].opened
        twins = [pair for match in matches for pair in match.twins]
        for a, b in twins:
            twins += [pair for pair in zip(a.inputs, b.inputs) if pair[0] is not pair[1] and pair not in twins]
        return iter(found.union(*twins, *(match.inside for match in matches)))


def _row(source: str, replacement: Callable[..., Any], **tests: Callable[[Node], object]) -> Row:
    """The replacement takes arrays, and may decline with None. It may look inside those that have a test."""
    pattern = Pattern(source, **tests)

    def rewrite(written: Node) -> Node | None:
        if (match := pattern.match(written)) is None:
            return None
        with as_written():
            result = replacement(**{name: Array(x) for name, x in match.named.items()})
        if result is None:
            return None
        value = build.broadcast(result.node, written.shape)
        around = _Around(match, [match.named[name] for name in tests])
        return build.marker("rewritten", value, written=written, stable=value, around=around)

    return [pattern.op], rewrite


REWRITES = table(
    _row("log(e)", lambda e: logit_or_logarithm(e), e=is_exponential_or_sum),
    _row("log(1 + e)", lambda e: 0 - log_sigmoid(-logit_or_logarithm(e)), e=is_exponential_or_sum),
    _row("log1p(e)", lambda e: 0 - log_sigmoid(-logit_or_logarithm(e)), e=is_exponential_or_sum),
    _row("log1p(-p)", lambda p: log_sigmoid(-logit_or_logarithm(p)), p=is_sigmoid),
    _row("log(1 + -p)", lambda p: log_sigmoid(-logit_or_logarithm(p)), p=is_sigmoid),
    _row("log(x)", exponentials.logarithm, x=exponential_in),
    _row("exp(z) / (1 + exp(z))", lambda z: logistic(z)),
    _row("1 / (1 + exp(z))", lambda z: logistic(-z)),
    _row("a / (1 + exp(z))", lambda a, z: None if exponential_in(a.node) else a * logistic(-z)),
    _row("a / b", exponentials.ratio, b=exponential_in, a=lambda a: True),
    _row("sqrt(s)", lambda s: lengths.root(s) if is_sum_of_squares(s.node) else None),
    _row("absolute(s)", lambda s: s if is_never_negative(s.node) else None),
    _row("r * r", lambda r: squared(r), r=is_length),
    _row("-r * r", lambda r: -squared(r), r=is_length),
    _row("w * r * r", lambda w, r: squared(r, lambda x: w * x), r=is_length),
    _row("r / w * r", lambda w, r: squared(r, lambda x: x / w), r=is_length),
    _row("a * b", exponentials.product, b=is_reciprocal, a=is_large),
)


def stabilised(written: Array) -> Array:
    """A stable form of an array whose node has just been made, or else that array."""
    node = written.node
    if node.op not in REWRITES or node.dtype.kind != "f" or active.as_written:
        return written
    return Array(marker) if (marker := replaced(node, REWRITES)) else written
