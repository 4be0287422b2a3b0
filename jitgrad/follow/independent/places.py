"""Arrays of indices as affine forms, which say which elements they pick."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.patterns import Steps, fact, same
from jitgrad.graph.sizes import Shape, Size, Span, Window, c_strides
from jitgrad.graph.symbolic import integer
from jitgrad.trace.integers import Interval, combined, interval

_MOST_TRIED = 8  # values of one unknown, before two indices are taken to meet
_MOST_RUNS = 4


class Term(NamedTuple):
    """A factor times a position on one axis of the index, or times a node whose elements lie along that axis."""

    factor: Size
    stride: Size  # of the axis, in C order. It is zero for a single number
    length: Size
    node: Node | None = None

    def is_like(self, other: "Term") -> bool:
        return self[1:3] == other[1:3] and (
            same(self.node, other.node) if self.node and other.node else self[3] is other[3]
        )

    @property
    def values(self) -> Interval:
        return interval(self.node) if self.node else Interval(0, self.length - 1)


class Form(NamedTuple):
    constant: Size
    terms: tuple[Term, ...] = ()

    def plus(self, other: "Form", factor: Size = 1) -> "Form":
        terms = list(self.terms)
        for term in other.terms:
            like = next((i for i, x in enumerate(terms) if x.is_like(term)), None)
            terms.append(term._replace(factor=factor * term.factor + (0 if like is None else terms.pop(like).factor)))
        return Form(self.constant + factor * other.constant, tuple([x for x in terms if x.factor]))

    def equals(self, other: "Form") -> bool:
        return self.plus(other, -1) == (0, ())

    @property
    def values(self) -> Interval:
        low, high = _reach([(x.factor, x.values) for x in self.terms])
        return Interval(self.constant + low, self.constant + high)


Unknown = tuple[Size, Interval]  # its factor and its values


def _reach(unknowns: Sequence[Unknown]) -> Interval:
    ends = [(factor * x.low, factor * x.high)[:: 1 if factor > 0 else -1] for factor, x in unknowns]
    return Interval(sum([low for low, _ in ends]), sum([high for _, high in ends]))


def _moved(term: Term, view: Node) -> Term | None:
    """A term of the input of a broadcast or a transpose, as one of its result."""
    source = view.inputs[0].shape
    found = view.primitive.restride(c_strides(source), source, **view.attributes)
    assert found
    for length, old, new in zip(view.shape, found[1], c_strides(view.shape)):
        if (
            0 < old <= term.stride < old * length
            and term.stride % old == old * length % (term.stride * term.length) == 0
        ):
            return term._replace(stride=term.stride // old * new)
    return None if term.stride else term


@fact
def form_of(x: Node) -> Steps[Form]:
    """What is not affine is a term by itself."""
    if x.op == "constant":
        return Form(integer(x.attributes["value"]))
    if x.op == "iota":
        return Form(0, (Term(1, 1, x.size),) * (x.size > 1))
    if x.dtype == build.INDEX and Interval not in x.memo:
        if x.op == "reshape":
            return (yield x.inputs[0])
        if x.op in ("broadcast", "transpose"):
            inner = yield x.inputs[0]
            if all(terms := [_moved(term, x) for term in inner.terms]):
                return Form(inner.constant, tuple(filter(None, terms)))
        if x.op != "copy" and (form := (yield from combined(x, Form(0)))) is not None:  # a cast is a term by itself
            return form
    return Form(0, (Term(1, int(x.size > 1), x.size, x),))


def moving_axes(index: Node) -> set[int]:
    """Those along which it may vary."""
    axes, terms = enumerate(zip(c_strides(index.shape), index.shape)), form_of(index).terms
    return {i for i, (stride, n) in axes if any(x.stride < stride * n and stride < x.stride * x.length for x in terms)}


def _can_sum_to(total: Size, unknowns: Sequence[Unknown]) -> bool:
    """It may say yes in vain. The factors are positive, and fall."""
    if not unknowns:
        return bool(total == 0)
    (factor, values), rest = unknowns[0], _reach(unknowns[1:])
    low, high = max(values.low, -((rest.high - total) // factor)), min(values.high, (total - rest.low) // factor)
    if high - low >= _MOST_TRIED:
        return True
    return any(_can_sum_to(total - factor * (low + i), unknowns[1:]) for i in range(_MOST_TRIED) if low + i <= high)


def _can_vanish(constant: Size, unknowns: Sequence[Unknown]) -> bool:
    joined: list[Unknown] = []
    positive = [(factor, x) if factor > 0 else (-factor, Interval(-x.high, -x.low)) for factor, x in unknowns if factor]
    for factor, x in sorted(positive, key=lambda unknown: -unknown[0]):
        if joined and joined[-1][0] == factor:
            x = _reach([(1, x), (1, joined.pop()[1])])
        joined.append((factor, x))
    return _can_sum_to(-constant, joined)


class Places(NamedTuple):
    """The elements of an array, counted in C order, that each of some steps touches. The steps are the first axis."""

    form: Form
    shape: Shape

    def is_step(self, term: Term) -> bool:
        return bool(term.stride == math.prod(self.shape[1:]) and term.length == self.shape[0])

    def equals(self, other: "Places") -> bool:
        return math.prod(self.shape) == math.prod(other.shape) and self.form.equals(other.form)

    def follows(self, other: "Places") -> bool:
        """Whether a step may touch here an element that an earlier step has touched there."""
        shared, unknowns, slopes = Form(0), list[Unknown](), [0, 0]
        for side, (places, sign) in enumerate(((self, 1), (other, -1))):
            shared = shared.plus(
                Form(places.form.constant, tuple([x for x in places.form.terms if not x.stride])), sign
            )
            for x in filter(lambda x: x.stride, places.form.terms):
                if places.is_step(x) and not x.node:
                    slopes[side] = x.factor
                else:
                    unknowns.append((sign * x.factor, x.values))
        unknowns += [(x.factor, x.values) for x in shared.terms]
        last = self.shape[0] - 1
        if slopes[0] != slopes[1]:
            steps = [(slopes[0], Interval(0, last)), (-slopes[1], Interval(0, last))]
            return _can_vanish(shared.constant, [*unknowns, *steps])
        return _can_vanish(shared.constant, [*unknowns, (slopes[0], Interval(1, last))])

    def runs(self) -> list["Places"]:
        """The steps in a few runs that are each affine, if they index by a fixed table such as `(i + 1) % n`."""
        along = [x for x in self.form.terms if self.is_step(x)]
        tables = [x.node for x in along if x.node]
        if not tables or not all(x.inputs or x.primitive.generated for x in ancestors(tables)):
            return []
        values = np.sum([x.factor * (evaluate(x.node).ravel() if x.node else np.arange(x.length)) for x in along], 0)
        found, rest = list[Places](), tuple([x for x in self.form.terms if not self.is_step(x)])
        while len(found) < _MOST_RUNS and len(values):
            steps = np.diff(values)
            count = 1 + int(np.argmax(np.append(steps != steps[:1], True)))
            count = 1 if count == 2 < len(values) else count
            own = (Term(int(steps[0]), along[0].stride, count),) if count > 1 and steps[0] else ()
            found.append(Places(Form(self.form.constant + int(values[0]), rest + own), (count, *self.shape[1:])))
            values = values[count:]
        return [] if len(values) else found

    def vector(self) -> Node:
        size = math.prod(self.shape)
        total = build.constant(self.form.constant, build.INDEX)
        for factor, stride, length, node in sorted(self.form.terms, key=lambda x: x.stride):
            x = build.elementwise("multiply", node or build.iota(length), build.constant(factor, build.INDEX))
            if stride:
                x = build.broadcast(build.reshape(x, (length, 1)), (size // (length * stride), length, stride))
            total = build.elementwise("add", total, build.reshape(x, (size,) if stride else ()))
        return build.broadcast(total, (size,))


class Slice(NamedTuple):
    """Places that are a window of an array in some shape. `axes` are those that it runs along, in their order."""

    shape: Shape
    window: Window
    axes: list[int]

    def read(self, array: Node, shape: Shape) -> Node:
        part = build.slice_of(build.reshape(array, self.shape), self.window)
        part = build.reshape(part, tuple([self.window[axis].length for axis in sorted(self.axes)]))
        return build.reshape(build.transpose(part, tuple(map(sorted(self.axes).index, self.axes))), shape)

    def written(self, array: Node, values: Node, add: bool) -> Node:
        part = build.reshape(values, tuple([self.window[axis].length for axis in self.axes]))
        part = build.transpose(part, tuple(map(self.axes.index, sorted(self.axes))))
        part = build.reshape(part, tuple([span.length for span in self.window]))
        return build.reshape(build.place(build.reshape(array, self.shape), part, self.window, add), array.shape)


def _shapes(shape: Shape, terms: Sequence[Term]) -> Iterator[Shape]:
    """An array's own shape, and then one with an axis for each term."""
    yield shape
    units = [math.prod(shape)]
    for factor in sorted([abs(x.factor) for x in terms], reverse=True)[:-1]:
        units.append(math.gcd(units[-1], factor))
    yield tuple([a // b for a, b in zip(units, [*units[1:], 1])])


def as_slice(places: Places, shape: Shape) -> Slice | None:
    """For an array of this shape."""
    (constant, terms), size = places.form, 1
    for x in (terms := tuple(sorted(terms, key=lambda x: x.stride))):
        if x.node or x.stride != size:
            return None
        size *= x.length
    if size != math.prod(places.shape) or not places.form.values.within(0, math.prod(shape) - 1):
        return None
    for each in _shapes(shape, terms):
        strides, axes = c_strides(each), []
        window = [Span(constant // stride % length, 1) for stride, length in zip(strides, each)]
        for x in reversed(terms):
            axes.append(axis := next(i for i, n in enumerate(strides) if each[i] > 1 and x.factor % n == 0))
            window[axis] = Span(window[axis].start, x.length, x.factor // strides[axis])
        if len(set(axes)) == len(axes) and all(0 <= span.last < length for span, length in zip(window, each)):
            return Slice(each, tuple(window), axes)
    return None
