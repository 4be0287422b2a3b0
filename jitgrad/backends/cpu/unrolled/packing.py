"""Writes scalar code as source, on vectors where the shuffles cost less than they save. No result depends on that."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jitgrad.backends.cpu.unrolled.scalars import (
    Address,
    Code,
    Lanes,
    Loads,
    Operation,
    Scalar,
    Statement,
    Stores,
    weight,
)
from jitgrad.backends.passes import expression
from jitgrad.graph.primitive import PRIMITIVES

_LOAD = _UNPACKING = 0.5  # beside a simple operation or a shuffle; the second is what a vector's readers may have to do


class _Home(NamedTuple):
    """Where a scalar has been computed."""

    name: str
    lane: int


def _live(code: Code) -> set[Scalar]:
    """The scalars that stores and statements need."""
    pending = [x for item in code.items if isinstance(item, Stores) for x in item.values.values()]
    pending += [x.address.shift for x in code.items if isinstance(x, Stores) and x.address.shift]
    pending += [x for item in code.items if isinstance(item, Statement) for lanes in item.args for x in lanes]
    found = set()
    for x in pending:
        if x not in found:
            found.add(x)
            pending += x.args
    return found


def _is_fixed(x: Scalar) -> bool:
    return x.op == "constant" or (x.op == "load" and x.value[0].is_fixed)


def _operands(pack: Sequence[Scalar]) -> list[Lanes]:
    """The last lane repeats up to a power of two."""
    spare = (1 << (len(pack) - 1).bit_length()) - len(pack)
    return list(zip(*(x.args for x in [*pack, *[pack[-1]] * spare])))


class Packer:
    """`head` has what never changes, and `lines` the rest.

    A vector that is loaded just after its elements were stored one by one has to wait for them. So it does not load
    vectors from the arrays that are written `piecewise`.
    """

    def __init__(self, code: Code, lanes: int, constant: Callable[[Any], str], piecewise: Iterable[Hashable]) -> None:
        self._lanes, self._constant, self._piecewise, self._live = lanes, constant, set(piecewise), _live(code)
        self._numbers = itertools.count()
        self._names: dict[Lanes, str] = {}
        self._homes: dict[Scalar, _Home] = {}
        self.head: list[str] = []
        self._parts: list[list[str]] = [[]]  # loads are added to earlier ones, in the form that their readers ask for
        self._points: dict[Loads, tuple[list[str], str]] = {}  # the part and the pointer of each
        read = {x.value[0] for x in self._live if x.op == "load"}
        for item in code.items:
            if isinstance(item, Operation):
                self._operation([kept for row in item.rows if (kept := [x for x in row if x in self._live])])
            elif isinstance(item, Stores):
                self._stores(item)
            elif isinstance(item, Statement):
                self._define(item.results, item.template.format(*map(self._value, item.args)))
            elif item in read:
                pointer = self._pointer(item.address)
                self._points[item] = self.head if item.is_fixed else self._parts[-1], pointer
                self._parts.append([])
        self.lines = [line for part in self._parts for line in part]

    def _assigned(self, source: str, part: list[str]) -> str:
        part.append(f"{(name := f'v{next(self._numbers)}')} = {source}")
        return name

    def _define(self, lanes: Lanes, source: str) -> None:
        if not lanes:
            return self._parts[-1].extend(source.split("\n"))
        name = self._names[lanes] = self._assigned(source, self._parts[-1])
        return self._homes.update({x: _Home(name, lane) for lane, x in reversed(list(enumerate(lanes)))})

    def _pointer(self, address: Address) -> str:
        return f"{address.pointer} + {self._value((address.shift,))}" if address.shift else address.pointer

    def _run(self, lanes: Lanes) -> range | None:
        """The positions that one load has to span to give these, if there is such a load."""
        if any(x.op != "load" or x.value[0] is not lanes[0].value[0] for x in lanes):
            return None
        positions = [x.value[1] for x in lanes]
        run = range(min(positions), max(positions) + 1)
        return run if len(run) <= (1 if lanes[0].value[0].address.array in self._piecewise else len(lanes)) else None

    def _value(self, lanes: Lanes) -> str:
        """The name of a vector or a scalar, which is put together if need be."""
        if lanes not in self._names:
            self._names[lanes] = self._gathered(lanes)
        return self._names[lanes]

    def _gathered(self, lanes: Lanes) -> str:
        if len(lanes) == 1 and lanes[0].op == "constant":
            return self._constant(lanes[0].value)
        if run := self._run(lanes):
            part, pointer = self._points[lanes[0].value[0]]
            loaded = self._assigned(f"({pointer} + {run.start}).load({len(run)})", part)
            if [x.value[1] for x in lanes] == list(run):
                return loaded
            homes = [_Home(loaded, x.value[1] - run.start) for x in lanes]
        else:
            homes = [self._homes.get(x) or _Home(self._value((x,)), 0) for x in lanes]
        source = f"gathered({', '.join(f'({name}, {lane})' for name, lane in homes)})"
        return self._assigned(source, self.head if all(map(_is_fixed, lanes)) else self._parts[-1])

    def _cost(self, lanes: Lanes) -> float:
        """Of `_value`."""
        if lanes in self._names or all(map(_is_fixed, lanes)):
            return 0
        if self._run(lanes):
            return _LOAD
        if len(lanes) == 1:
            return self._homes[lanes[0]].lane > 0
        sources = {self._homes[x].name if x in self._homes else None if _is_fixed(x) else x for x in lanes}
        return len(sources) * (2 if lanes[0].dtype == "bool" else 1)

    def _cut(self, groups: Iterable[list[Scalar]]) -> list[list[Scalar]]:
        return [group[i : i + self._lanes] for group in groups for i in range(0, len(group), self._lanes)]

    def _packings(self, rows: list[list[Scalar]]) -> Iterator[list[list[Scalar]]]:
        """Each scalar alone; the rows; and the vectors that an operand is in."""
        scalars = [x for row in rows for x in row]
        yield [[x] for x in scalars]
        if len(scalars) == 1 or PRIMITIVES[scalars[0].op].external:
            return
        yield self._cut(rows)
        for args in zip(*(x.args for x in scalars)):
            if len(set(args)) == len(args) and all(x in self._homes for x in args):
                groups: dict[str, list[Scalar]] = {}
                for arg, x in sorted(zip(args, scalars), key=lambda pair: self._homes[pair[0]].lane):
                    groups.setdefault(self._homes[arg].name, []).append(x)
                yield self._cut(groups.values())

    def _packing_cost(self, packs: list[list[Scalar]]) -> float:
        operands = {lanes for pack in packs for lanes in _operands(pack)}
        return sum(map(self._cost, operands)) + sum(weight(x[0].op) + _UNPACKING * (len(x) > 1) for x in packs)

    def _operation(self, rows: list[list[Scalar]]) -> None:
        for pack in min(self._packings(rows), key=self._packing_cost) if rows else ():
            operands, first = _operands(pack), pack[0]
            source = expression(first.op, *map(self._value, operands))
            lanes = (*pack, *[pack[-1]] * (len(operands[0]) - len(pack)))
            self._define(lanes, f"cast({source}, {first.dtype!r})" if first.op == "copy" else source)

    def _stores(self, stores: Stores) -> None:
        """Neighbours that come from one vector, or from one load, are stored together."""

        def origin(numbered: tuple[int, tuple[int, Scalar]]) -> Hashable:
            number, (position, x) = numbered
            source = self._homes[x].name if x in self._homes else x.value[0] if x.op == "load" else None
            return position - number, source

        pointer = self._pointer(stores.address)
        for _, run in itertools.groupby(enumerate(sorted(stores.values.items())), origin):
            positions, values = zip(*(entry for _, entry in run))
            for start, pack in zip(positions[:: self._lanes], self._cut([list(values)])):
                self._define((), f"({pointer} + {start}).store({self._value(tuple(pack))})")
                if len(pack) == 1:
                    self._piecewise.add(stores.address.array)
