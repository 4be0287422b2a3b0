"""Branches on traced values: both sides are traced, and what they leave behind is merged by a `cond`."""

import sys
from collections.abc import Callable, Hashable
from types import CellType, FrameType
from typing import Any, NamedTuple, NoReturn

from jitgrad.errors import TraceError, error, user_line
from jitgrad.follow.constructs import Construct
from jitgrad.follow.exits import GOING, ONLY, RESULT, RETURN, Variables, has_code
from jitgrad.follow.links import link, link_array, reopened, set_open
from jitgrad.follow.lists import Maybe
from jitgrad.follow.operators import truth
from jitgrad.follow.snapshots import Snapshot, Type, note_widened
from jitgrad.graph import build
from jitgrad.graph.node import Failure, Node
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.assumptions import Site, assume, can_retrace, give_up, is_fixed, is_plain, may_be_caught
from jitgrad.trace.journal import MISSING, Cell, Place, changes, is_unchanged, made, undo
from jitgrad.trace.scope import Scope, current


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
    filled: dict[str, Site]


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
        self._logs = Cell(CellType()), Cell(CellType())  # what each side has printed, or added to a counter or a list
        self._can_retrace, self._line = can_retrace(), user_line()
        codes = variables.codes if variables else ONLY[GOING]
        self._codes = [ONLY[GOING], codes - ONLY[GOING]] if going else [codes, codes]
        filled = variables.filled if variables else {}
        self._filled = [{} if going else filled, filled]
        self._begin()

    def _begin(self) -> None:
        self.enter().journal.update({x.key: (x, MISSING) for x in (self._value, self._logs[len(self._sides)])})
        if self.trace.outside:
            self.trace.outside.logs.append(made([]))
        if self.variables:
            self.variables.filled = dict(self._filled[len(self._sides)])
            self.variables.narrow(self._codes[len(self._sides)])

    def _end(self, value: Any) -> None:
        self.require_innermost()
        self._value.set(value)
        if self.trace.outside and (log := self.trace.outside.logs.pop()):
            self._logs[len(self._sides)].set(tuple(log))
        codes, filled = (self.variables.codes, self.variables.filled) if self.variables else (ONLY[GOING], {})
        self._sides.append(_Side(self.scope, changes(self.scope), codes, filled))
        self.leave()

    def second(self, value: Any = None) -> bool:
        self._end(value)
        self._spoiled_by_first = list(self.spoiled)
        set_open(self._spoiled_by_first, True)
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
        if side is self._sides[1]:
            spoiled_by_other = self._spoiled_by_first
        else:  # an array that both have spoiled has the second side's scope
            spoiled_by_other = [] if self._spoiled_by_first else self.spoiled
        with reopened([side.scope, *spoiled_by_other]):
            found = {key: Snapshot(place.get(), side.scope, place) for key, place in places.items()}
        undo(side.scope)
        return found

    def _may_fill(self, name: str, side: int) -> bool:
        """Whether a variable that is unbound on one side can have the other side's value.

        If that side has left, it can until the loop goes on. Where it is read later, the side is taken not to run.
        """
        assert self.variables
        if GOING in self._sides[side].codes or self.variables.cleans_up or name in self.variables.hidden:
            return False
        if is_plain((self.site, name)) and self._can_retrace:
            assume(build.elementwise("invert", self._test) if side else self._test, self.site)
        else:
            self._sides[side].filled[name] = self.site, name
        return True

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
                is_unread = side.codes == ONLY[RETURN] and not self.variables.cleans_up
            if is_unread or (is_unbound and name != RESULT and self._may_fill(name, i)):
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
        set_open(self._spoiled_by_first, False)
        places = {key: place for side in self._sides for key, (place, _) in side.changes.items()}
        names = {cell.key: name for name, cell in self.variables.cells.items()} if self.variables else {}
        uneven = {key: found for key, place in places.items() if (found := self._appended_by_one(place))}
        uneven |= {x.key: (i, 0) for i, x in enumerate(self._logs) if x.key in places}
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
        for merge in merges:
            merge.place.set(self._merged(merge, results))
        for key, (side, length) in uneven.items():
            items, taken = places[key].owner, build.elementwise("invert", self._test) if side else self._test
            if places[key] in self._logs:
                self.trace.outside.append(Maybe(Array(taken, weak=True), places[key].get()))
            else:
                items[length:] = [Maybe(Array(taken, weak=True), x) for x in items[length:]]
        for key in places.keys() - {x.place.key for x in merges}:
            places[key].set(MISSING)
        if self.variables:
            self.variables.filled = self._sides[0].filled | self._sides[1].filled
            self.variables.narrow(self._sides[0].codes | self._sides[1].codes)
        return self._value.get()

    def _merged(self, merge: _Merge, results: Any) -> Any:
        given = merge.given
        if not merge.types and all(x.value is given[0].value for x in given):
            return given[0].value
        leaves = [x.value for x in given[0].leaves]
        for i, kind in merge.types.items():
            leaves[i] = given[0].leaves[i].like(node := next(results), kind)
            note_widened(node, [x.leaves[i] for x in given], self.site)
            for snapshot in given:
                link_array(leaves[i], snapshot.leaves[i], self.site)
        value, containers = given[0].rebuilt(leaves, self.site)
        for snapshot in given:
            for new, old in zip(map(made, containers), snapshot.containers):
                link(new, old, self.site, any(id(old) in side.scope.made for side in self._sides))
        return value


def _decided(site: Site, test: Any) -> Any:
    """The truth of a test: a bool, or a node if both sides are to be traced."""
    test = test if type(test) is bool else truth(test)
    if type(test) is bool or (is_plain(site) and (can_retrace() or is_fixed(lift(test)))):
        return bool(test)
    for side in (True, False):
        if is_plain((site, side)) and can_retrace():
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
        """A copy. The user's `__init__` may take other arguments than those that it passes on."""
        base: Any = next(x for x in self.kind.__mro__ if x.__module__ == "builtins" and issubclass(x, BaseException))
        args = base.__reduce__(self.original)[1]
        base.__init__(failure := base.__new__(self.kind, *args), *args)
        vars(failure).update(vars(self.original), __notes__=[f"  at {self.line}"])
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
    failure.original, current().trace.is_hopeful = original, True
    require(build.check(failed, build.constant(0, build.INDEX), failure))
    return not side
