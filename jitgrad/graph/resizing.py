"""What is done with expressions of sizes once a piece of work is built: testing other sizes, and putting them in."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

from jitgrad.graph.node import Node, ancestors, new_node
from jitgrad.graph.sizes import HoldsSizes
from jitgrad.graph.symbolic import ANY, Symbolic, Symbols, derived, has_symbols, is_natural, require

_WRITTEN_TESTS = {is_natural: "{} >= 0", operator.not_: "not {}"}


def _items(parts: Iterable[Any]) -> Iterator[Any]:
    for part in parts:
        yield from part.values() if type(part) is dict else part if type(part) in (list, tuple) else [part]


class Substitution:
    """Copies graphs, programs and their parts, with these values for the symbols. A value may be an expression."""

    def __init__(self, symbols: Symbols, values: Sequence[Any]) -> None:
        self._atoms, self.has_replaced = symbols.atoms, False
        self._copies: dict[int, tuple[Any, Any]] = {id(x): (x, y) for x, y in zip(symbols.symbols, values, strict=True)}

    def __call__(self, x: Any) -> Any:
        kind = type(x)
        if kind in (int, str, bool):
            return x
        self.has_replaced |= kind is Symbolic
        if (known := self._copies.get(id(x))) is None:
            known = self._copies[id(x)] = x, self._copy(x, kind)
        return known[1]

    def _copy(self, x: Any, kind: Any) -> Any:
        if kind is Symbolic:
            if x.function:
                return derived(x.function, *map(self, x.arguments))
            return sum([factor * math.prod([self(self._atoms[i]) for i in y]) for y, factor in x.terms.items()])
        if kind is Node:
            return self.nodes([x])[0]
        if issubclass(kind, tuple):
            items = list(map(self, x))
            return x if all(map(operator.is_, items, x)) else tuple.__new__(kind, items)
        if kind is list:
            return list(map(self, x))
        if kind in (dict, MappingProxyType):
            return {key: self(value) for key, value in x.items()}
        if isinstance(x, HoldsSizes):
            parts = [getattr(x, field.name) for field in dataclasses.fields(kind)]
            self.nodes([y for y in _items(parts) if type(y) is Node])  # all at once, to keep their order
            return kind(*map(self, parts))
        return x

    def nodes(self, roots: Sequence[Node]) -> list[Node]:
        """Copies in the order of their making, which later passes follow."""
        for x in ancestors(roots, lambda x: id(x) not in self._copies):
            inputs = tuple([self._copies[id(y)][1] for y in x.inputs])
            self._copies[id(x)] = x, new_node(x.op, inputs, self(x.shape), x.dtype, self(x.attributes), x.line)
        return [self._copies[id(x)][1] for x in roots]


def depends_on(symbols: Symbols, work: Any) -> bool:
    """Whether some work holds an expression."""
    copy = Substitution(symbols, [x.value for x in symbols.symbols])
    copy(work)
    return copy.has_replaced


def solved(symbols: Symbols, values: list[Any]) -> list[Any]:
    """Puts a constant, or an expression of the others, in place of each symbol that the conditions fix."""
    values = [low if low == high else x for x, (low, high) in zip(values, symbols.ranges.values())]
    used: set[int] = set()
    for x, test, answer in symbols.conditions.values():
        atoms = [number for monomial in x.terms or () for number in monomial]
        if test is operator.not_ and answer and x.terms and max(atoms) < len(values):
            alone = (i for i in sorted(atoms, reverse=True) if atoms.count(i) == 1 and abs(x.terms.get((i,), 0)) == 1)
            if (i := next((i for i in alone if i not in used and type(values[i]) is Symbolic), None)) is not None:
                values[i] -= Substitution(symbols, values)(x) * x.terms[i,]
                used.update(atoms)
    return values


def are_pinned(symbols: Symbols) -> bool:
    """Whether the conditions admit no sizes but those at hand."""
    stand_ins = Symbols([x.value for x in symbols.symbols], [ANY] * len(symbols.symbols))
    return not has_symbols(solved(symbols, stand_ins.symbols))


def reopened(symbols: Symbols, sizes: Sequence[int]) -> tuple[Symbols, Substitution]:
    """New symbols for sizes that the old admit, under the same conditions, and what carries work over to them."""
    new = Symbols(sizes, [symbols.ranges[i] for i in range(len(sizes))])
    values = solved(symbols, list(new.symbols))
    copy = Substitution(symbols, values)
    held = [x == y for x, y in zip(new.symbols, values)]
    for number in symbols.narrowed:
        low, high = symbols.ranges[number]
        held.append(low <= copy(symbols.atoms[number]) <= high)
    for x, test, answer in symbols.conditions.values():
        y = copy(x)
        is_opaque = type(y) is Symbolic and test not in _WRITTEN_TESTS
        held.append(answer == (new.assume(y, test) if is_opaque else bool(test(y))))
    require(all(held))
    new.required = [x for x in copy(symbols.required) if type(x) is Symbolic]
    return new, copy


class _Source:
    """A Python function of the sizes, with a line for each expression that it needs."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols, self.lines = symbols, list[str]()
        self._names = {id(x): f"s{i}" for i, x in enumerate(symbols.symbols)}
        self._parameters = ", ".join(self._names.values())
        self._space: dict[str, Any] = {"inf": math.inf}
        self.objects: list[str] = []  # the names of the values that are no ints

    def name(self, x: Any) -> str:
        if type(x) is int:
            return str(x)
        if id(x) not in self._names:
            text = self._expression(x) if type(x) is Symbolic else None
            self._names[id(x)] = name = f"s{len(self._names)}"
            if text is None:
                self._space[name] = x
            else:
                self.lines.append(f"{name} = {text}")
                self.objects += [] if x.terms else [name]
        return self._names[id(x)]

    def _expression(self, x: Symbolic) -> str:
        if x.function is operator.floordiv:
            return " // ".join(map(self.name, x.arguments))
        if x.function:
            return f"{self.name(x.function)}({', '.join(map(self.name, x.arguments))})"
        assert x.terms
        products = (
            [factor] * (factor != 1 or not y) + [self._symbols.atoms[i] for i in y] for y, factor in x.terms.items()
        )
        return " + ".join([" * ".join(map(self.name, factors)) for factors in products])

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def end_conditions(self) -> None:
        """An expression may fail for sizes that an earlier test in the user's code would have kept from it."""
        self.lines = [
            "try:",
            *(f"    {x}" for x in self.lines),
            "except (ArithmeticError, ValueError):",
            "    return None",
        ]

    def function(self, result: str) -> Callable[..., Any]:
        exec("\n    ".join([f"def evaluate({self._parameters}):", *self.lines, f"return {result}"]), self._space)
        return self._space.pop("evaluate")


def evaluator(symbols: Symbols, expressions: Iterable[Any] = ()) -> Callable[..., tuple[Any, ...] | None]:
    """Closes the symbols. Returns a function of their sizes, which gives None unless the conditions admit those.

    Otherwise it gives the values of the expressions, and last a tuple of the objects that were made on the way.
    """
    source, symbols.is_open = _Source(symbols), False
    for number in sorted(symbols.narrowed):
        low, high = symbols.ranges[number]
        source.require(f"{low} <= {source.name(symbols.atoms[number])} <= {high}")
    for x, test, answer in symbols.conditions.values():
        text = (_WRITTEN_TESTS.get(test) or f"{source.name(test)}({{}})").format(source.name(x))
        source.require(text if answer else f"not ({text})")
    for x in symbols.required:
        source.name(x)
    source.end_conditions()
    names = list(map(source.name, expressions))
    return source.function(f"({''.join(f'{x}, ' for x in names)}({''.join(f'{x}, ' for x in source.objects)}),)")
