"""Rolls a loop: traces its body once, with a traced position, into a `scan` or a `while`.

What the body changes is not known beforehand. So it is traced, undone, and traced again with a parameter for each
thing that it changed, until an attempt finds nothing new.
"""

from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, NoReturn

from jitgrad.follow.carries import Carry, Growth
from jitgrad.follow.constructs import Construct
from jitgrad.follow.exits import CODE, CONTINUE, GOING, ONLY, RESULT, Variables, has_code
from jitgrad.follow.independent import INDEX_OF_LOOP, at_once, is_counted
from jitgrad.follow.links import freeze, link, link_array, possible, reopened, spoil
from jitgrad.follow.lists import Buffer
from jitgrad.follow.sequences import Sequence
from jitgrad.follow.snapshots import Leaf, Snapshot, note_widened
from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.sizes import LARGEST, Span
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import Site, assume, give_up, value_of
from jitgrad.trace.integers import bounded, interval
from jitgrad.trace.journal import MISSING, Contents, Place, changes
from jitgrad.trace.mutation import Elements, memory_of
from jitgrad.trace.scope import active, setting

_MOST_ATTEMPTS = 12  # a body that still changes something new is unrolled
_MOST_UNUSED_BYTES = 256 << 20  # that are stacked at every step, for a list that only some steps append to


class Rolled(Construct):
    """The steps of a loop from `first` on. With no sequence, it runs until it is left."""

    def __init__(self, site: Site, variables: Variables | None, frame: FrameType, items: Sequence | None, first: int):
        super().__init__(site, variables, frame)
        self._items, self._first = items, first
        self._carries: dict[Hashable, Carry] = {}
        self._growths: dict[Hashable, Growth] = {}
        self._names = {cell.key: name for name, cell in variables.cells.items()} if variables else {}
        self._codes = variables.codes if variables else ONLY[GOING]
        self._hidden = variables.hidden if variables else frozenset()
        self._filled = variables.filled if variables else {}
        self.buffers: dict[int, Buffer] = {}
        self._growing = dict(self.trace.growing)
        for name, cell in variables.cells.items() if variables else ():
            if cell.get() is MISSING or name == CODE:
                self._carry(cell)

    def __iter__(self) -> Iterator[Any]:
        for _ in range(_MOST_ATTEMPTS):
            yield self._begin()
            if self._end():
                return self._finish()
        self._fail("changes something new at every step")

    def _fail(self, reason: str) -> NoReturn:
        give_up(self.site, f"this loop on traced values {reason}")

    def _carry(self, place: Place) -> Carry:
        if place.key not in self._carries:
            with reopened(self.spoiled):
                self._carries[place.key] = Carry(place, Snapshot(place.get(), self.outer, place))
            carry = self._carries[place.key]
            carry.start.leaves[:] = [x._replace(is_inner=False, is_own=False) for x in carry.start.leaves]
        return self._carries[place.key]

    @property
    def _is_counted(self) -> bool:
        """Whether the number of steps is known."""
        return self._codes == ONLY[GOING] and self._items is not None and isinstance(self._items.length, int)

    def _begin(self) -> Any:
        scope, items = self.enter(), self._items
        scope.conditional = False
        self._position = build.parameter(build.constant(0, build.INDEX))
        if items is not None:
            most = items.length if isinstance(items.length, int) else interval(lift(items.length)).high
            bounded(self._position, self._first, max(self._first, min(most, LARGEST) - 1))
            if isinstance(items.length, int) or is_counted(lift(items.length)):
                self._position.memo[INDEX_OF_LOOP] = True
        first_values = {self._position: build.constant(self._first, build.INDEX)}
        for carry in self._carries.values():
            scope.journal.setdefault(carry.place.key, (carry.place, carry.place.get()))
            carry.begin(self.site)
            first_values.update(zip(carry.parameters.values(), carry.first()))
        for key, growth in self._growths.items():
            scope.journal[key] = Contents(growth.items), growth.before
            growth.begin(Array(self._position, weak=True) - self._first, first_values)
            self.trace.growing[id(growth.items)] = growth
        if self.variables:
            self.variables.exit(GOING)
            self.variables.filled = {}
            hidden = {self._names.get(key) for key, carry in self._carries.items() if carry.is_hidden}
            self.variables.hidden = self._hidden.union(filter(None, hidden))
            self.trace.unbound.update(dict.fromkeys(self.variables.hidden - self._hidden, self.site))
        return None if items is None else items.at(Array(self._position, weak=True), self.site)

    def _end(self) -> bool:
        """Undoes the body. Returns whether it was traced with all that it changes."""
        self.require_innermost()
        scope, codes = self.scope, self._codes
        if self.variables:
            self.variables.recode({CONTINUE: GOING})
            self._codes, self.variables.hidden = codes | self.variables.codes, self._hidden
        places = {key: place for key, (place, _) in changes(scope).items()}
        if self._items and any(Contents(x).key in places for x in self._items.lists()):
            self._fail("changes the list that it goes over")
        for key, place in places.items():
            if type(place.owner) is list and key not in self._growths and len(place.owner) > len(scope.journal[key][1]):
                self._growths[key] = Growth(place.owner, self.site)
                self._growths[key].before = scope.journal[key][1]
        added = {key: Snapshot(growth.end(), scope) for key, growth in self._growths.items()}
        places = {key: x.place for key, x in self._carries.items()} | places
        ends = {key: Snapshot(place.get(), scope, place) for key, place in places.items() if key not in added}
        self.leave()
        for growth in self._growths.values():  # an outer loop may be appending to it too
            self.trace.growing.pop(id(growth.items), None)
        self.trace.growing.update(self._growing)
        fits = [self._carry(places[key]).fit(end) for key, end in ends.items()]
        fits += [self._fit_growth(self._growths[key], x) for key, x in added.items()]
        for key, carry in self._carries.items():
            if carry.is_hidden and key not in self._names:
                self._fail("gives part of an object another shape or type: make it the same at every step")
        return all(fits) and self._has_exact_aliases()

    def _fit_growth(self, growth: Growth, added: Snapshot) -> bool:
        fits = growth.fit(added)
        if growth.wanted > len(growth.tail.get()):
            growth.tail.set(tuple(growth.before[-growth.wanted :]))
            self._carries.pop(growth.tail.key, None)
            self._carry(growth.tail)
            return False
        return fits

    def _results(self) -> list[Node]:
        stacked = [x.node for growth in self._growths.values() for x in growth.stacked().values() if x.node]
        return [x for carry in self._carries.values() for x in carry.following()] + stacked

    def _has_exact_aliases(self) -> bool:
        """Each carried array has memory of its own, where in Python it may be shared. That must make no difference."""
        carries = self._carries.values()
        slots = [(x, i) for x in carries for i in x.types if x.end.leaves[i].owner is not None]
        given = {id(memory_of(x.given[i])): (x, i) for x, i in slots if not x.is_hidden}
        self._written = written = [(x, i) for x, i in given.values() if self._is_changed(x.given[i], x.parameters[i])]
        changed = {id(x.place.owner) for x in carries if _is_written(x)}
        appended = [x for growth in self._growths.values() for x in growth.stacked().values()]
        if self._owners(*appended) & changed:
            self._fail("appends a view of an array that it changes: append a .copy()")
        objects = {id(x.place.owner) for x in carries} | {id(x.items) for x in self._growths.values()}
        copied = [x.end for x in carries if x.types] + [x.added for x in self._growths.values() if x.added]
        if any(id(y) in objects for x in copied for y in x.containers):
            self._fail("changes an object that two variables share: give each a copy")
        if not (written or (changed and given)):
            return True
        roots = [*self._results(), *self.scope.checks, *self.scope.writes.values()]
        read = set(ancestors(roots, lambda x: x.number >= self.scope.start))
        live = [(x, i) for x, i in given.values() if x.parameters[i] in read]
        if any(self._owners(x.start.leaves[i], x.end.leaves[i]) & changed for x, i in live):
            self._fail("keeps a view of an array that it changes: keep a .copy()")
        for carry, i in written:  # the list grows: what flows into a written array is written a step later
            sources = self._owners(carry.end.leaves[i])
            written += [slot for key, slot in given.items() if key in sources and slot not in written]
        doomed = []
        for slot in written:
            start, end = (x.leaves[slot[1]] for x in (slot[0].start, slot[0].end))
            others = [x.leaves[i] for carry, i in live if (carry, i) != slot for x in (carry.start, carry.end)]
            is_whole = end.is_own and getattr(end.owner, "node", end.node) is end.node
            if not is_whole or self._owners(start, end) & self._owners(*others, *appended):
                self._fail("changes an array that two variables share: give each a .copy()")
            if getattr(start.value, "shared", False):
                self._fail("changes an argument in place: start with a .copy()")
            doomed += [x for leaf in (start, end) if leaf.owner is not None for x in possible(leaf.owner)]
        return not sum(spoil(x, self.site) for x in doomed)  # then a use of one would show

    def _is_changed(self, given: Array, parameter: Node) -> bool:
        """Whether the body has written to a carried array, or to one that may be it."""
        return memory_of(given).node is not parameter or given.scope is not self.scope

    def _owners(self, *leaves: Leaf) -> set[int]:
        """The ids of the traced memories that some arrays may have, or else of the plain ones."""
        owners = [x for leaf in leaves if leaf.owner is not None for x in possible(leaf.owner) if x is not None]
        return {id(shadow.memory if (shadow := self.trace.shadows.get(id(x))) else x) for x in owners}

    def _goes_on(self, code: Node | None, position: Node) -> Node:
        going = has_code(Array(code), GOING) if code else build.constant(True, build.BOOL)
        if self._items is None:
            return going
        is_inside = build.elementwise("less", position, lift(self._items.length, build.INDEX))
        return build.elementwise("bitwise_and", going, is_inside)

    def _loop(self) -> tuple[list[Node], int]:
        """The last carries and then the stacked values, and the number of steps if there are any of those."""
        carries, items, position = self._carries.values(), self._items, self._position
        parameters = [x for carry in carries for x in carry.parameters.values()]
        first, results = [x for carry in carries for x in carry.first()], self._results()
        if items and self._codes == ONLY[GOING] and (self._is_counted or not self._growths):
            length = items.length if self._is_counted else lift(items.length, build.INDEX)
            step, origin = bodies.Traced(self.scope, results), items.origin
            origin = None if origin is None else lift(origin, build.INDEX)
            if (outputs := at_once(step, [*parameters, position], first, self._first, length, origin)) is not None:
                self.trace.independent.add(self.site)
                return outputs, items.length - self._first if self._is_counted else 0
        if items and self._is_counted:
            count = items.length - self._first
        elif items is None and self._codes == ONLY[GOING]:
            self._fail("has no way out")
        else:
            code = next((x for key, x in self._carries.items() if self._names.get(key) == CODE and x.types), None)
            following, start = build.elementwise("add", position, _index(1)), _index(self._first)
            test = bodies.traced(lambda: [self._goes_on(code.parameters[0] if code else None, position)])
            step = bodies.Traced(self.scope, [*results[: len(first)], following])
            if not self._growths:
                return bodies.repeated(test, step, [*parameters, position], [*first, start]), 0
            # A list needs a length, so the trace is specialised on the number of steps that this call takes.
            aside = bodies.traced(lambda: bodies.repeated(test, step, [*parameters, position], [*first, start]))
            if (last := value_of(aside.results[-1], may_vary=True)) is None or last == self._first:
                self._fail("appends to a list, whose length would depend on them: write into an array")
            count, site = int(last) - self._first, (self.site, "steps")
            assume(build.elementwise("invert", self._goes_on(code.first()[0] if code else None, start)), site)
            with setting(active, scope=self.scope):
                is_before_last = build.elementwise("less", following, _index(int(last)))
                going = self._goes_on(code.following()[0] if code else None, following)
                assume(build.elementwise("not_equal", going, is_before_last), site)
        stacked = sum(x.size * x.dtype.itemsize for x in results[len(first) :])
        if any(x.is_conditional for x in self._growths.values()) and stacked * count > _MOST_UNUSED_BYTES:
            self._fail("appends large arrays at only some steps: write into an array")
        positions = build.slice_of(build.iota(self._first + count), [Span(self._first, count)])
        step = bodies.Traced(self.scope, results)
        return bodies.scanned(step, parameters, [position], first, [positions], count, False, None), count

    def _shares_items(self, parameters: set[int]) -> bool:
        """Whether an array or object that is appended, at any step but the last, may have another name too."""
        added = [x.added for x in self._growths.values() if x.added]
        arrays = [x for growth in self._growths.values() for x in growth.stacked().values() if x.owner is not None]
        objects = [y for x in added for y in x.containers]
        owners = [y for x in [*(x.owner for x in arrays), *objects] for y in possible(x)]
        if len(set(map(id, owners))) < len(owners) or len(owners) > len(arrays) + len(objects):
            return True
        tails = {x.tail.key for x in self._growths.values()}
        ends = [x.end.leaves[i] for key, x in self._carries.items() if key not in tails for i in x.types]
        is_new = all(x.is_own for x in arrays) and all(id(x) in self.scope.made for x in objects)
        return not is_new or bool(self._owners(*arrays, *ends) & parameters)

    def _finish(self) -> None:
        outputs, count = self._loop()
        results = iter(outputs)
        given = [(x, i) for x in self._carries.values() if not x.is_hidden for i in x.types]
        parameters = {id(memory_of(x.given[i])) for x, i in given if x.end.leaves[i].owner is not None}
        starts = [y.leaves[i] for x, i in given if (x, i) not in self._written for y in (x.start, x.end)]
        is_shared = self._shares_items(parameters)
        for key, carry in self._carries.items():
            leaves, containers = carry.finish(results, self.site)
            if carry.is_hidden and not self._is_counted and self._names[key] != RESULT:
                carry.place.set(MISSING)  # the loop may have taken no step
                continue
            for i, array in leaves.items():
                sources = [carry.end.leaves[i]]
                if type(array) is Array:
                    note_widened(array.node, sources, self.site)
                if (carry, i) not in self._written and self._owners(*sources) & parameters:
                    sources += starts  # it may be any array that an earlier step had
                for source in sources + ([] if self._is_counted or carry.is_hidden else [carry.start.leaves[i]]):
                    link_array(array, source, self.site)
            for new, old in zip(containers, carry.end.containers):
                link(new, old, self.site, id(old) in self.scope.made)
                if not self._is_counted:
                    freeze(new, self.site)
        for growth in self._growths.values():
            growth.finish(results, count, count if is_shared else 1)
            assert growth.added
            for owner in [x.owner for x in growth.stacked().values() if x.owner is not None] + growth.added.containers:
                for other in possible(owner):
                    freeze(other, self.site)
        for start in starts if self._growths and is_shared else ():
            freeze(start.owner, self.site)
        for key, buffer in self.buffers.items():
            del self.trace.growing[key]
            buffer.finish()
        if self.variables:
            self.variables.filled = self._filled
            self.variables.narrow(self._codes - ONLY[GOING] if self._items is None else self._codes)


def _index(value: int) -> Node:
    return build.constant(value, build.INDEX)


def _is_written(carry: Carry) -> bool:
    return isinstance(carry.place, Elements) and carry.end.value is not carry.parameters.get(0)
