"""Traces a function until the sizes of its free axes are covered.

A trace holds only for the class of sizes that its conditions admit, and never for both 1 and more. So the function is
traced again at each other size that a search finds. That trace mostly proves equal to the first, whose graph then
serves its class too. If not, it is a variant of its own. At any size that is left the model fails.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitgrad.errors import Line, TraceError, error, user_line
from jitgrad.export import layers
from jitgrad.export.equality import are_equal
from jitgrad.export.operators import NeedsFormula, operator
from jitgrad.export.preparation import prepared
from jitgrad.export.sizes import admitted, are_same
from jitgrad.graph import build
from jitgrad.graph.body import bodies_of
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.resizing import Substitution, evaluator, solved
from jitgrad.graph.sizes import LARGEST, Shape
from jitgrad.graph.symbolic import Symbolic, Symbols
from jitgrad.trace.array import Array
from jitgrad.trace.scope import Scope, Trace, as_written, entered

MOST_CLASSES, MOST_VARIANTS = 32, 8
_MOST_FAILURES = 3  # on the way from the first trace's sizes to smaller or larger ones
_DENSE, _LAST = 4096, 1 << 30  # the search tries every length up to the first, and a few up to the second

Sizes = tuple[int, ...]
Axes = Mapping[str, Sequence[tuple[int, int]]]  # each free axis by its name: the inputs that have it, and where


class Traced(NamedTuple):
    graph: Graph
    outputs: Sequence[tuple[str, Sequence[Node]]]  # each result's name, and if it is padded its true lengths
    name_of: Callable[[object, str], str]


# Traces the function for inputs of these shapes, and offers its layers to a table.
Tracer = Callable[[Sequence[Shape], Symbols | None, Mapping[str, Callable[..., Any]]], Traced]


@dataclass(eq=False)
class Variant:
    traced: Traced  # whose graph is prepared
    shapes: list[list[Any]]  # of the results. None is a length that depends on data
    classes: list[Symbols]  # the first is that of the graph's own expressions


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """A block in which formulas can be traced."""
    with entered(Scope(Trace())), as_written():
        yield


def _trimmed(x: Node, lengths: Sequence[Node]) -> Node:
    if not lengths:
        return x
    x = build.apply("interleave", x) if x.dtype.kind == "c" else x
    ends = Array(build.concatenate([build.reshape(n, (1,)) for n in lengths], 0))
    return operator("Slice", Array(x), ends * 0, ends).node


def _has_empty_value(nodes: Sequence[Node]) -> bool:
    inner = (y.nodes for x in nodes for y in bodies_of(x).values())
    return any(type(n) is not Symbolic and n <= 0 for x in nodes for n in x.shape) or any(map(_has_empty_value, inner))


def _make_checks(graph: Graph, symbols: Symbols, sizes: Sizes) -> None:
    """Raises if a check that needs no data fails, as for a sequence that is longer than a table of positions."""
    for check in graph.checks:
        if all(x.primitive.generated or (x.inputs and not x.primitive.several) for x in ancestors([check])):
            evaluate(Substitution(symbols, sizes)(check))


def _outline(variant: Variant) -> list[Any]:
    traced = variant.traced
    return [(name, len(x.shape), x.dtype) for (name, _), x in zip(traced.outputs, traced.graph.results)]


def _sizes(symbols: Symbols) -> list[Any]:
    """With a plain number for each symbol that the conditions fix."""
    return solved(symbols, list(symbols.symbols))


def _edges(symbols: Symbols) -> Iterator[int]:
    """Lengths at which a class may end, or have a hole."""
    yield from (symbols.ranges[i][1] + 1 for i in range(len(symbols.symbols)))
    yield from (abs(x.terms.get((), 0)) for x, *_ in symbols.conditions.values() if x.terms)


def _test(symbols: Symbols) -> Callable[..., object]:
    """Whether the conditions admit some sizes."""
    if not symbols.symbols:
        return lambda: True
    admits, symbols.is_open = evaluator(symbols), True  # translation still does arithmetic on them
    return admits


def _warn(message: str, line: Line | None = None) -> None:
    warnings.warn_explicit(message, RuntimeWarning, *(line or user_line()))


class Search:
    """The variants of one function, for one choice of free axes."""

    def __init__(self, tracer: Tracer, shapes: Sequence[Shape], axes: Axes) -> None:
        self._tracer, self._shapes, self.axes = tracer, shapes, axes
        self._given = tuple(shapes[i][axis] for (i, axis), *_ in axes.values())
        self._layers = layers.LAYERS
        self.variants: list[Variant] = []
        self._tests: list[Callable[..., object]] = []
        self.obstacle: tuple[str, Line | None] | None = None  # why and where a size had to be a plain number

    def _trace(self, sizes: Sizes) -> Variant:
        symbols = Symbols(sizes, [(2, LARGEST) if n > 1 else (n, n) for n in sizes])
        shapes = list(map(list, self._shapes))
        for places, size in zip(self.axes.values(), _sizes(symbols)):
            for i, axis in places:
                shapes[i][axis] = size
        try:
            traced = self._tracer(list(map(tuple, shapes)), symbols if sizes else None, self._layers)
        except NeedsFormula:
            self._layers = layers.DIFFERENTIABLE
            return self._trace(sizes)
        if symbols.needed_at:
            self.obstacle = "the function needs the length as a plain number here", symbols.needed_at
        with scope():
            results = [_trimmed(x, lengths) for x, (_, lengths) in zip(traced.graph.results, traced.outputs)]
            graph = prepared(Graph(traced.graph.arguments, results, {}, traced.graph.checks))
            admitted([symbols])  # which refuses a condition that ONNX cannot test
        _make_checks(graph, symbols, sizes)
        known = [[*[None] * len(y), *x.shape[len(y) :]] for x, (_, y) in zip(graph.results, traced.outputs)]
        return Variant(traced._replace(graph=graph), known, [symbols])

    def _is_covered(self, sizes: Sizes) -> bool:
        return any(admits(*sizes) for admits in self._tests)

    def start(self) -> bool:
        """Makes the first trace, if there is one in which every axis is free. With no such axis, it may raise.

        A size may be pinned only because it happens to equal another, so a few are tried.
        """
        given = self._given
        nearby = [tuple(n + 2 * i + step for i, n in enumerate(given)) for step in (1, 4)]
        for sizes in dict.fromkeys([given, *nearby, tuple(2 * n for n in given)]):
            if min(sizes, default=2) < 2:
                continue
            try:
                variant = self._trace(sizes)
            except Exception as failure:
                if not given:
                    raise
                if isinstance(failure, TraceError):
                    self.obstacle = str(failure).partition("\n")[0], None
                continue
            admits = _test(variant.classes[0])
            others = (
                [(*sizes[:i], m, *sizes[i + 1 :]) for m in (*range(1, _DENSE), n + 1, 2 * n) if m != n]
                for i, n in enumerate(sizes)
            )
            if all(any(admits(*x) for x in line) for line in others):
                self.variants, self._tests = [variant], [admits]
                return True
        return False

    def _add(self, new: Variant) -> str:
        """Returns why the model cannot have it, if it cannot."""
        first, (symbols,) = self.variants[0], new.classes
        if _outline(new) != _outline(first):
            return "the function returns other dtypes or numbers of axes"
        same = next((x for x in self.variants if self._serves(x, new)), None)
        if same is None and len(self.variants) == MOST_VARIANTS:
            return "the function goes too many different ways"
        if same:
            same.classes.append(symbols)
        else:
            self.variants.append(new)
        shapes = (Substitution(x.classes[0], _sizes(symbols))(x.shapes) for x in (first, new))
        for shape, *pair in zip(first.shapes, *shapes):
            shape[:] = [n if are_same(a, b) else None for n, a, b in zip(shape, *pair)]
        self._tests.append(_test(symbols))
        return ""

    def _serves(self, variant: Variant, new: Variant) -> bool:
        """Its graph may make no sense at the new sizes, and operators differ on empty arrays."""
        with scope(), contextlib.suppress(ArithmeticError, IndexError, ValueError):
            sizes = _sizes(new.classes[0])
            graphs = [Substitution(x.classes[0], sizes)(x.traced.graph) for x in (variant, new)]
            return not _has_empty_value(ancestors(graphs[0].roots)) and are_equal(*map(prepared, graphs))
        return False

    def _lengths_from(self, length: int) -> Iterator[int]:
        while length <= _LAST:
            yield length
            if (length := length + 1) > _DENSE:
                edges = (n for x in self.variants for symbols in x.classes for n in _edges(symbols) if n >= length)
                length = min([1 << (length - 1).bit_length(), *edges])

    def _lines(self) -> Iterator[Iterator[Sizes]]:
        """Sizes to try, outward from those of the first trace: of one axis or several at once, with others at 1."""
        centre = tuple(x.value for x in self.variants[0].classes[0].symbols)
        corners = itertools.product(*((n, 1) for n in centre))
        yield from (iter([x]) for x in corners)
        for choice in itertools.product(*((n, None, 1) for n in centre)):
            if middle := min((n for n, x in zip(centre, choice) if x is None), default=0):
                for way in (self._lengths_from(middle), range(middle - 1, 0, -1)):
                    yield (tuple(x or n for x in choice) for n in way)

    def complete(self) -> None:
        """A size at which the function itself raises is left to fail, with no warning."""
        refusals = {self._given: self._add(self._trace(self._given))} if not self._is_covered(self._given) else {}
        if reason := refusals.get(self._given):
            raise error(ValueError, f"{reason} for the examples than for larger ones: pass those, or dynamic_axes={{}}")
        for line in self._lines():
            failures = 0
            for sizes in itertools.filterfalse(self._is_covered, line):
                if sizes not in refusals:
                    refusals[sizes] = self._attempt(sizes)
                if (failures := failures + (not self._is_covered(sizes))) == _MOST_FAILURES:
                    break
        if found := next((x for x in refusals.items() if x[1]), None):
            where = ", ".join(f"{name}={n}" for name, n in zip(self.axes, found[0]))
            _warn(f"the model will fail for {where}, and perhaps for other sizes: {found[1]}")

    def _attempt(self, sizes: Sizes) -> str:
        if len(self._tests) >= MOST_CLASSES:
            return "the function tests its sizes in too many ways"
        try:
            new = self._trace(sizes)
        except TraceError as refusal:
            return str(refusal)
        except Exception:
            return ""
        return self._add(new)


def _first_axes(shapes: Sequence[Shape]) -> Iterator[Axes]:
    """For each length that a first axis has, those inputs."""
    for length in dict.fromkeys(x[0] for x in shapes if x and x[0]):
        yield {"batch": [(i, 0) for i, x in enumerate(shapes) if x[:1] == (length,)]}


def searched(tracer: Tracer, shapes: Sequence[Shape], axes: Axes | None) -> Search:
    """With no `axes`, the batch is the first of the first axes that can be free."""
    obstacle = None
    for choice in _first_axes(shapes) if axes is None else [axes]:
        search = Search(tracer, shapes, choice)
        if search.start():
            search.complete()
            return search
        obstacle = obstacle or search.obstacle
    (search := Search(tracer, shapes, {})).start()
    reason, line = obstacle or ("the function takes no other length", None)
    if axes:
        raise error(ValueError, f"not all of the axes {', '.join(axes)} can be free: {reason}", line)
    if any(shapes):
        _warn(f"the model has no free batch axis, as {reason}; dynamic_axes names other axes, or with {{}} none", line)
    return search
