"""The iterators of a twin's loops, which run the first steps in Python, and roll the rest if that is worth it."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CellType, FrameType
from typing import Any

from jitgrad.follow.eager import iterated
from jitgrad.follow.exits import BREAK, BROKEN, CONTINUE, FINISHED, GOING, ONLY, Variables, has_code
from jitgrad.follow.operators import BINARY
from jitgrad.follow.rolling import Rolled
from jitgrad.follow.sequences import Sequence, sequence
from jitgrad.graph.symbolic import Symbolic
from jitgrad.trace.array import Array
from jitgrad.trace.assumptions import Site, can_retrace, is_plain
from jitgrad.trace.journal import Cell, Contents, made, note
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active, current

# A short loop is faster unrolled, where its steps fuse. These bound the operations that it may be unrolled into.
FEWEST_STEPS, FEWEST_OPERATIONS = 8, 300

_ENDLESS: Any = object()


def _is_worth_rolling(items: Sequence | None, taken: int, last: int, total: int) -> bool:
    """`last` and `total` count the operations of the last step, and of all those taken."""
    if items is None:
        return taken >= FEWEST_STEPS and last > 0 and total > FEWEST_OPERATIONS
    if type(items.length) is Symbolic and current().trace.layers:  # an export needs one graph for every length
        return True
    return items.length - taken >= FEWEST_STEPS and (items.length - taken) * last > FEWEST_OPERATIONS


def _steps(
    site: Site, variables: Variables | None, frame: FrameType, items: Sequence | None, plain: Any
) -> Iterator[Any]:
    scope = active.scope
    may_roll = scope is not None and not scope.eager and (items is None or items.length is not None)
    may_roll = may_roll and not (is_plain(site) and can_retrace())
    if plain is None:  # the number of steps is traced
        yield from Rolled(site, variables, frame, items, 0)
        return
    whole: Any = (*site, "whole") if scope and scope.trace.guess and site in scope.trace.independent else None  # type: ignore[misc]
    if whole and may_roll and items and items.length >= FEWEST_STEPS and not is_plain(whole) and items.can_roll():
        # It has become array code before, which is better with no first step apart. Failing that, it is as any other.
        yield from Rolled(whole, variables, frame, items, 0)
        return
    first = before = scope.trace.operations if scope else 0
    for taken, item in enumerate(plain, 1):
        yield item
        is_in_doubt = False
        if variables and variables.codes != ONLY[GOING]:
            variables.recode({CONTINUE: GOING})
            if GOING not in variables.codes:
                return
            is_in_doubt = len(variables.codes) > 1
        if may_roll and (items is None or taken < items.length):
            assert scope
            now = scope.trace.operations
            is_due = is_in_doubt or (
                scope.trace.guess and _is_worth_rolling(items, taken, now - before, now - first) and not is_plain(site)
            )
            if is_due and (may_roll := items is None or items.can_roll()):
                yield from Rolled(site, variables, frame, items, taken)
                return
            before = now
        elif may_roll:
            continue
        if variables and is_in_doubt:
            is_going = bool(Array(has_code(variables.code.cell_contents, GOING)))
            variables.narrow(ONLY[GOING] if is_going else variables.codes - ONLY[GOING])
            if not is_going:
                return


def _started(site: Site, variables: Variables | None, frame: FrameType, iterable: Any) -> Iterator[Any]:
    if iterable is _ENDLESS:
        return _steps(site, variables, frame, None, itertools.repeat(None))
    if active.scope is None or active.scope.eager:
        return iter(iterated(iterable))
    items = sequence(iterable)
    if not isinstance(items.length, Operand):
        return _steps(site, variables, frame, items, iter(items))
    if (is_plain(site) and can_retrace()) or not items.can_roll():
        items.length = None
        return _steps(site, variables, frame, items, iter(items))
    return _steps(site, variables, frame, items, None)


def _ended(steps: Iterator[Any], variables: Variables, has_else: bool) -> Iterator[Any]:
    yield from steps
    if variables.codes != ONLY[GOING]:
        variables.recode({FINISHED: GOING, BREAK: BROKEN if has_else else GOING})


def steps(site: Site, variables: Variables, has_else: bool, iterable: Any = _ENDLESS) -> Iterator[Any]:
    """The iterator of a `for` loop, or with no iterable of a `while`."""
    started = _started(site, variables, sys._getframe(1), iterable)
    is_plain_for = iterable is not _ENDLESS and (active.scope is None or active.scope.eager)
    return started if is_plain_for else _ended(started, variables, has_else)


class Collector:
    """The loops of a comprehension, and its items. If `consumer` is the builtin `sum`, traced items are added up."""

    def __init__(self, site: Site, iterable: Any, consumer: Any) -> None:
        self.items: list[Any] = made([])
        self.scope, self._frame = active.scope, sys._getframe(1)
        self.total = Cell(made(CellType(0)))
        self._adds = consumer is sum and self.scope is not None and not self.scope.eager
        self._steps = self.inner(site, iterable)

    def __iter__(self) -> Iterator[Any]:
        return self._steps

    def inner(self, site: Site, iterable: Any) -> Iterator[Any]:
        return _started(site, None, self._frame, iterable)

    def append(self, item: Any) -> None:
        if self._adds and (isinstance(item, Operand) or active.scope is not self.scope):
            self.total.write(BINARY["add"](self.total.get(), item))
        else:
            if not (self.scope and self.scope.eager):
                note(Contents(self.items))
            self.items.append(item)

    def rest(self) -> list[Any]:
        self._frame = None  # type: ignore[assignment]
        total = self.total.get()
        return self.items if type(total) is int and not total else [*self.items, total]


def _as_they_come(collector: Collector, steps: Iterable[None]) -> Iterator[Any]:
    for _ in steps:
        if active.scope is collector.scope or not (active.scope and active.scope.site):
            items, collector.items[:] = collector.items[:], []
            yield from items
    yield from collector.rest()


def collected(collector: Collector, steps: Iterable[None]) -> Any:
    """The value of a comprehension, given the list or the generator that has run its steps."""
    return collector.rest() if type(steps) is list else made(_as_they_come(collector, steps))
