"""Branches on traced values: both sides are traced, and what they leave behind is merged by a `cond`."""

import copy
import sys
from collections.abc import Callable, Hashable
from types import CellType, FrameType
from typing import Any, NamedTuple, NoReturn

from jitgrad.errors import TraceError, error, user_line
from jitgrad.follow.constructs import Construct
from jitgrad.follow.exits import GOING, ONLY, RESULT, RETURN, Variables, has_code
from jitgrad.follow.links import link
from jitgrad.follow.lists import Maybe
from jitgrad.follow.operators import truth
from jitgrad.follow.snapshots import Leaf, Snapshot, Type
from jitgrad.graph import build
from jitgrad.graph.node import Failure, Node
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.assumptions import Site, assume, can_retrace, give_up, is_plain, may_be_caught
from jitgrad.trace.journal import MISSING, Cell, Place, changes, is_unchanged, made, undo
from jitgrad.trace.mutation import memory_of
from jitgrad.trace.scope import Scope


class Taken:
    """A branch whose test has a value. In an expression it keeps the value of the first side."""

    def __init__(self, first: bool) -> None:
        self.first = first

    def second(self, value: Any = None) -> bool:
        self.value = value
        return not self.first

    def join(self, value: Any = None) -> Any:
        return self.value if self.first else value


_TAKEN = Taken(False), Taken(True)  # for statements, which have no value


class _Side(NamedTuple):
    scope: Scope
    changes: dict[Hashable, tuple[Place, Any]]
    codes: frozenset[int]


class _Merge(NamedTuple):
    """How a place gets its value: the snapshot of each side whose value counts, and the types of the traced leaves."""

    place: Place
    snapshots: list[Snapshot | None]
    types: dict[int, Type]

    @property
    def given(self) -> list[Snapshot]:
        return [x for x in self.snapshots if x]

    def nodes(self, side: int) -> list[Node]:
        snapshot = self.snapshots[side]
        return [snapshot.leaves[i].node_as(kind) if snapshot else kind.filler() for i, kind in self.types.items()]


def _alone(place: Place, snapshot: Snapshot, side: int) -> _Merge:
    """For a value that only counts if one side is taken."""
    types = {i: leaf.type for i, leaf in enumerate(snapshot.leaves) if leaf.is_inner and leaf.type}
    return _Merge(place, [None, snapshot] if side else [snapshot, None], types)


def _types(a: Snapshot, b: Snapshot) -> dict[int, Type] | None:
    if a.structure != b.structure or a.value is MISSING or b.value is MISSING:
        return None
    pairs = enumerate(zip(a.leaves, b.leaves))
    types = {i: x.joined(y) for i, (x, y) in pairs if not x.matches(y)}
    return None if None in types.values() else types  # type: ignore[return-value]


class Fork(Construct):
    """`going` makes it a branch on the exit code, whose second side has left."""

    first = True

    def __init__(self, site: Site, test: Node, variables: Variables | None, frame: FrameType, going: bool) -> None:
        super().__init__(site, variables, frame)
        self._test, self._sides, self._value = test, list[_Side](), Cell(CellType())
        self._can_retrace, self._line = can_retrace(), user_line()
        codes = variables.codes if variables else ONLY[GOING]
        self._codes = [ONLY[GOING], codes - ONLY[GOING]] if going else [codes, codes]
        self._begin()

    def _begin(self) -> None:
        self.enter().journal[self._value.key] = self._value, MISSING
        if self.variables:
            self.variables.narrow(self._codes[len(self._sides)])

    def _end(self, value: Any) -> None:
        self.require_innermost()
        self._value.set(value)
        self._sides.append(_Side(self.scope, changes(self.scope), self.variables.codes if self.variables else ONLY[0]))
        self.leave()

    def second(self, value: Any = None) -> bool:
        self._end(value)
        self._begin()
        return True

    def blamed(self) -> Site | None:
        """Inside another construct the test has no value, so the side is taken to be one that raises."""
        if not self._can_retrace:
            return None
        return (self.site, not self._sides) if self.outer.parent else self.site

    def _fail(self, place: Place) -> NoReturn:
        what = "values" if place is self._value or isinstance(place, Cell) else "changes to an object"
        reason = f"the sides of this branch give {what} that differ in shape or type: make them alike"
        if not self._can_retrace:
            raise error(TraceError, reason, self._line)
        give_up(self.site, reason)

    def _snapshots(self, side: _Side, places: dict[Hashable, Place]) -> dict[Hashable, Snapshot]:
        for place, value in side.changes.values():
            place.set(value)
        side.scope.open = True
        found = {key: Snapshot(place.get(), side.scope, place) for key, place in places.items()}
        side.scope.open = False
        undo(side.scope)
        return found

    def _planned(self, place: Place, snapshots: list[Snapshot], name: str | None) -> _Merge | None:
        """None leaves a variable unbound, which is no loss unless it is used."""
        if (types := _types(*snapshots)) is not None:
            return _Merge(place, list(snapshots), types)
        if name is None or self.variables is None:
            self._fail(place)
        for i, side in enumerate(self._sides):
            is_unbound, other = snapshots[i].value is MISSING, snapshots[1 - i]
            if name == RESULT:
                is_unread = RETURN not in side.codes
            else:
                is_skipped = is_unbound and GOING not in side.codes and not self.variables.catches
                is_unread = side.codes == ONLY[RETURN] or (is_skipped and name not in self.variables.hidden)
            if is_unread:
                return _alone(place, other, 1 - i)
        if name == RESULT:
            self._fail(place)
        self.trace.unbound[name] = self.site
        return None

    def _appended_by_one(self, place: Place) -> tuple[int, int] | None:
        """The side that alone has appended to a list, in a rolled loop, and the length that the list had."""
        sides = [i for i, side in enumerate(self._sides) if place.key in side.changes]
        loop = next((x for x in reversed(self.trace.constructs) if not isinstance(x, Fork)), None)
        if type(place.owner) is not list or len(sides) > 1 or loop is None or not self._can_retrace:
            return None
        before, after = place.owner, self._sides[sides[0]].changes[place.key][1]
        inside = self.trace.constructs[self.trace.constructs.index(loop) :]
        is_appended = len(after) > len(before) and is_unchanged(place, before, after[: len(before)])
        return (sides[0], len(before)) if is_appended and all(place.is_older_than(x.scope) for x in inside) else None

    def join(self, value: Any = None) -> Any:
        self._end(value)
        places = {key: place for side in self._sides for key, (place, _) in side.changes.items()}
        names = {cell.key: name for name, cell in self.variables.cells.items()} if self.variables else {}
        uneven = {key: found for key, place in places.items() if (found := self._appended_by_one(place))}
        first, second = (self._snapshots(side, places) for side in self._sides)
        plans = {
            key: _alone(place, (first, second)[uneven[key][0]][key], uneven[key][0])
            if key in uneven
            else self._planned(place, [first[key], second[key]], names.get(key))
            for key, place in places.items()
        }
        merges = [x for x in plans.values() if x]
        traces = [
            bodies.Traced(x.scope, [y for merge in merges for y in merge.nodes(i)]) for i, x in enumerate(self._sides)
        ]
        is_needed = any(x.results or x.writes or x.scope.checks for x in traces)
        results = iter(bodies.branched(self._test, *traces) if is_needed else ())
        holders: dict[int, Any] = {}
        for merge in merges:
            merge.place.set(self._merged(merge, results, holders))
        for key, (side, length) in uneven.items():
            items, taken = places[key].owner, build.elementwise("invert", self._test) if side else self._test
            items[length:] = [Maybe(Array(taken, weak=True), x) for x in items[length:]]
        for key in places.keys() - {x.place.key for x in merges}:
            places[key].set(MISSING)
        if self.variables:
            self.variables.narrow(self._sides[0].codes | self._sides[1].codes)
        return self._value.get()

    def _merged(self, merge: _Merge, results: Any, holders: dict[int, Any]) -> Any:
        """`holders` has, for each memory or container that a side has made, the merged one that may be it."""
        given = merge.given
        if not merge.types and all(x.value is given[0].value for x in given):
            return given[0].value
        leaves = [x.value for x in given[0].leaves]
        for i, kind in merge.types.items():
            leaves[i] = given[0].leaves[i].like(next(results), kind)
            sources: list[Leaf] = [x.leaves[i] for x in given if x.leaves[i].owner is not None]
            for leaf in sources:
                self._link(memory_of(leaves[i]), leaf.owner, leaf.is_own, holders)
        value, containers = given[0].rebuilt(leaves)
        for snapshot in given:
            for new, old in zip(map(made, containers), snapshot.containers):
                self._link(new, old, any(id(old) in side.scope.made for side in self._sides), holders)
        return value

    def _link(self, new: Any, old: Any, is_own: bool, holders: dict[int, Any]) -> None:
        other = holders.setdefault(id(old), new) if is_own else old
        if other is not new:
            link(new, other, self.site)


def _decided(site: Site, test: Any) -> Any:
    """The truth of a test: a bool, or a node if both sides are to be traced."""
    test = test if type(test) is bool else truth(test)
    if type(test) is bool or is_plain(site):
        return bool(test)
    for side in (True, False):
        if is_plain((site, side)):
            assume(lift(test if side else truth(test, negated=True)), site)
            return not side
    return lift(test)


def fork(site: Site, test: Any) -> Taken | Fork:
    """For an expression."""
    test = _decided(site, test)
    return Taken(test) if type(test) is bool else Fork(site, test, None, sys._getframe(1), going=False)


def chosen(fork: Taken | Fork, second: Any) -> Any:
    return fork.join(second)


class Frame(Variables):
    """The state of a running twin that has branches or loops."""

    def fork(self, site: Site, test: Any) -> Taken | Fork:
        test = test if type(test) is bool else _decided(site, test)
        return _TAKEN[test] if type(test) is bool else Fork(site, test, self, sys._getframe(1), going=False)

    def going(self, site: Site) -> Taken | Fork:
        """The branch that runs the rest of a block, unless the code has left it."""
        if len(self.codes) == 1 or GOING not in self.codes:
            return _TAKEN[GOING in self.codes]
        test = _decided(site, Array(has_code(self.code.cell_contents, GOING), weak=True))
        if type(test) is not bool:
            return Fork(site, test, self, sys._getframe(1), going=True)
        self.narrow(ONLY[GOING] if test else self.codes - ONLY[GOING])
        return _TAKEN[test]


class _Raising(Failure):
    """A check that raises an exception of the user's."""

    original: BaseException

    def exception(self, value: int) -> Any:
        failure = copy.copy(self.original)
        failure.__notes__ = [f"  at {self.line}"]
        return failure


def unless_raising(site: Site, test: Any, side: bool, make: Callable[[], Any] | None, is_literal: bool) -> bool:
    """The truth of a test whose one `side` raises what `make` gives. A traced test becomes a check.

    If the message may show values, or a handler may catch the exception, the check has the function traced again with
    the values at hand, so that Python itself raises.
    """
    if type(test) is bool or (is_plain(site) and can_retrace()):
        return bool(test)
    failed = lift(test if side else truth(test, negated=True))
    if can_retrace() and not (make and is_literal and not may_be_caught()):
        assume(failed, site)
        return not side
    original = make() if make else RuntimeError("the function raises an exception here")
    original = original() if isinstance(original, type) else original
    failure = _Raising(type(original), str(original).replace("{", "{{").replace("}", "}}"), user_line())
    failure.original = original
    require(build.check(failed, build.constant(0, build.INDEX), failure))
    return not side
