"""What a rolled loop changes from step to step: the places that it carries, and the lists that it appends to."""

import itertools
import operator
from collections.abc import Iterator
from types import CellType
from typing import Any, NoReturn

from jitgrad.follow.constructs import GROWING
from jitgrad.follow.identity import note_copies
from jitgrad.follow.links import freeze
from jitgrad.follow.lists import Earlier, Maybe
from jitgrad.follow.outside import is_log
from jitgrad.follow.snapshots import Leaf, Snapshot, Type, note_widened
from jitgrad.graph import build
from jitgrad.graph.body import substituted
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Node, ancestors
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site, assume, give_up, pinned
from jitgrad.trace.journal import MISSING, Cell, Place, made
from jitgrad.trace.mutation import memory_of
from jitgrad.trace.operand import Operand
from jitgrad.trace.rows import rows


class Carry:
    """A place that the body changes. `start` is its value before the loop, and `end` that after the body.

    If the two are not alike the place is hidden: the body starts with it unbound, and must assign it before use.
    """

    def __init__(self, place: Place, start: Snapshot) -> None:
        self.place, self.start, self.end = place, start, start
        self.is_hidden = start.value is MISSING
        self.types: dict[int, Type] = {}  # of the leaves that change
        self.parameters: dict[int, Node] = {}
        self.given: dict[int, Any] = {}  # what the body got for each of those

    def begin(self, site: Site) -> None:
        self.parameters = {i: build.parameter(kind.filler()) for i, kind in self.types.items()}
        if self.is_hidden:
            self.place.set(MISSING)
        elif self.types:
            leaves = [x.value for x in self.start.leaves]
            for i, parameter in self.parameters.items():
                note_widened(parameter, [self.start.leaves[i], self.end.leaves[i]], site)
            self.given = {i: self.start.leaves[i].like(x, self.types[i]) for i, x in self.parameters.items()}
            value, containers = self.start.rebuilt([self.given.get(i, x) for i, x in enumerate(leaves)], site)
            for container in containers + self.start.containers:
                freeze(container, site)
            self.place.set(value)

    def fit(self, end: Snapshot) -> bool:
        """Whether the body was traced with types that hold what it leaves here. If not, they are widened."""
        self.end = end
        if self.is_hidden:
            self.types = {i: x.type for i, x in enumerate(end.leaves) if x.type and (x.is_inner or x.is_own)}
            self.parameters = {i: build.parameter(kind.filler()) for i, kind in self.types.items()}
            return True
        types: dict[int, Any] = {}
        for i, (first, last) in enumerate(zip(self.start.leaves, end.leaves)):
            if i in self.types or not first.matches(last):
                types[i] = (kind := first.joined(last)) and kind.joined(self.types.get(i, kind))
        is_renewed = not types and end.value is not self.start.value and end.containers
        if end.structure != self.start.structure or None in types.values() or is_renewed:
            self.is_hidden, self.types = True, {}
            return False
        earlier, self.types = self.types, types
        return earlier == types

    def first(self) -> list[Node]:
        return [
            kind.filler() if self.is_hidden else self.start.leaves[i].node_as(kind) for i, kind in self.types.items()
        ]

    def following(self) -> list[Node]:
        return [self.end.leaves[i].node_as(kind) for i, kind in self.types.items()]

    def finish(self, results: Iterator[Node], site: Site) -> tuple[dict[int, Any], list[Any]]:
        """Gives the place its last value. Returns the new leaves and containers of that."""
        new = {i: self.end.leaves[i].like(next(results), kind) for i, kind in self.types.items()}
        if not new:
            self.place.set(self.end.value if self.is_hidden else self.start.value)
            return {}, []
        value, containers = self.end.rebuilt([new.get(i, x.value) for i, x in enumerate(self.end.leaves)], site)
        self.place.set(value)
        return new, list(map(made, containers))


def _flags(item: Any) -> list[Any]:
    return [item.is_there, *_flags(item.item)] if type(item) is Maybe else []


def _present(item: Any) -> list[Any]:
    return [item] if type(item) is not Maybe else _present(item.item) if item.is_there else []


class Growth:
    """A list that each step appends to. The last few items are carried, if the body reads them.

    If some steps append more than others, the trace is specialised on which do.
    """

    def __init__(self, items: list[Any], site: Site) -> None:
        self.items, self.site, self.before = items, site, list(items)
        self.tail = Cell(CellType(()))
        self.wanted = 0  # the length that the tail should have
        self.added: Snapshot | None = None  # a tuple of a step's items
        self._kept: list[Any] = []

    def begin(self, steps: Array, first_values: dict[Node, Node]) -> None:
        """`steps` counts those that have been taken. `first_values` has each parameter's value at the first."""
        self._steps, self._first_values = steps, first_values
        self._kept = [Earlier(self.site), *self.tail.get()]
        self.items[:] = self._kept

    def _refuse(self) -> NoReturn:
        give_up(self.site, GROWING)

    def length(self) -> Any:
        assert self.added
        if self.is_conditional:
            self._refuse()
        return len(self.before) + len(self.items) - len(self._kept) + len(self.added.value) * self._steps

    def _from_end(self, key: Any) -> int:
        """A traced position, such as that in `s[t - 1]`, is taken to stay as far from the end as it is at first."""
        offset = lift(key - self.length(), build.INDEX)
        nodes = ancestors([offset], lambda x: x not in self._first_values)
        at_first = substituted(nodes, dict(self._first_values))[offset]
        if not all(x.inputs or x.primitive.generated for x in ancestors([at_first])):
            self._refuse()
        found = int(evaluate(at_first))
        assume(build.elementwise("not_equal", offset, build.constant(found, build.INDEX)), self.site)
        return found

    @property
    def is_conditional(self) -> bool:
        """Whether a step may or may not append an item."""
        return self.added is not None and any(type(x) is Maybe for x in self.added.value)

    def item(self, key: Any) -> Any:
        if self.is_conditional:
            self._refuse()
        if type(key) is slice:
            if key.stop is not None or key.step is not None or type(key.start) is not int or key.start >= 0:
                self._refuse()
            return made([self.item(i) for i in range(key.start, 0)])
        key = self._from_end(key) if isinstance(key, Operand) else operator.index(key)
        if key >= 0:
            return (
                self.before[key]
                if key < len(self.before) and not isinstance(self.before[0], Earlier)
                else self._refuse()
            )
        if -key < len(self.items):
            return self.items[key]
        depth = -key - (len(self.items) - len(self._kept))
        if depth > len(self.before) or isinstance(self.before[-depth], Earlier):
            self._refuse()
        self.wanted = max(self.wanted, depth)
        return self.before[-depth]

    def end(self) -> tuple[Any, ...]:
        """Moves the tail on, and returns the step's items."""
        kept = self._kept or self.before
        if len(self.items) < len(kept) or not all(map(operator.is_, self.items, kept)):
            self._refuse()
        if size := len(self.tail.get()):
            if any(type(x) is Maybe for x in self.items):
                self._refuse()
            self.tail.set(tuple(self.items[-size:]))
        return tuple(self.items[len(kept) :])

    def fit(self, added: Snapshot) -> bool:
        earlier, self.added = self.added, added
        if earlier is None or earlier.structure != added.structure:
            return False
        return all(b.type or a.matches(b) for a, b in zip(earlier.leaves, added.leaves))

    def stacked(self) -> dict[int, Leaf]:
        assert self.added
        return {i: x for i, x in enumerate(self.added.leaves) if x.is_inner or x.is_own}

    def finish(self, results: Iterator[Node], steps: int, shared: int) -> None:
        """The items of the last `shared` steps are copies of what has other names too, so they cannot change."""
        assert self.added
        flags = {id(x) for item in self.added.value for x in _flags(item) if not is_log(self.items)}
        columns = [[x.value] * steps for x in self.added.leaves]
        for i, leaf in self.stacked().items():
            assert leaf.type
            node = next(results)
            if id(leaf.value) in flags:
                if (values := pinned(node, may_vary=True)) is None:
                    self._refuse()
                columns[i] = values.tolist()
                continue
            columns[i] = rows(node, leaf.type.weak)
            for row in columns[i][steps - shared :] if leaf.owner is not None else ():
                freeze(memory_of(row), self.site)
        added: Any = zip(*columns) if columns else [()] * steps
        if any(self.added.structure[2]):
            added, containers = zip(*map(self.added.rebuilt, added))
            for container in itertools.chain(*containers[steps - shared :]):
                freeze(container, self.site)
            note_copies(itertools.chain(*containers) if shared > 1 else (), self.site)
        self.items[:] = self.before + [y for step in added for x in step for y in (_present(x) if flags else [x])]
