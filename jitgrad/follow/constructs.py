"""What branches and loops share: a scope whose changes are undone, and the choice of what to blame for an exception."""

import collections
import itertools
import sys
from types import FrameType

from jitgrad.follow.exits import GOING, ONLY, Variables
from jitgrad.trace.assumptions import EVERYWHERE, Retrace, Site, give_up
from jitgrad.trace.journal import undo
from jitgrad.trace.scope import Scope, Trace, active, current

GROWING = "a list that a loop on traced values appends to can only be indexed from its end"


class Construct:
    """A branch or a loop that is being traced into the graph."""

    def __init__(self, site: Site, variables: Variables | None, frame: FrameType) -> None:
        self.site, self.variables, self.frame = site, variables, frame
        self.outer = current()
        self.trace = self.outer.trace
        self.trace.rolled.append(site)
        self.spoiled: list[Scope] = []  # those of the arrays that it has made unusable

    def enter(self) -> Scope:
        active.scope = self.scope = scope = Scope(self.trace, self.outer)
        scope.site, scope.journal = self.site, {}
        self.trace.constructs.append(self)
        if self.variables:
            scope.journal.update({cell.key: (cell, cell.get()) for cell in self.variables.cells.values()})
            self.variables.depth += 1
        return scope

    def require_innermost(self) -> None:
        if active.scope is not self.scope:  # code that is not followed has caught an exception
            give_up(self.trace.constructs[-1].site, "an exception was caught across a loop or branch on traced values")

    def leave(self) -> None:
        """Ends the scope, and undoes what it changed."""
        undo(self.scope)
        self.trace.constructs.pop()
        active.scope, self.scope.open = self.outer, False
        if self.variables:
            self.variables.depth -= 1

    def blamed(self) -> Site | None:
        """What to trace otherwise, after an exception in the scope. None if nothing would help."""
        return self.site


def blamed(trace: Trace, failure: BaseException) -> Site | None:
    """The site that may have caused an exception, which Python need not raise. None if the exception is real."""
    if isinstance(failure, NameError):
        for name, site in trace.unbound.items():
            if repr(name) in str(failure):
                return site
    if trace.ragged:
        return trace.ragged.sites[-1]
    if trace.constructs:
        return trace.constructs[-1].blamed()
    return EVERYWHERE if trace.rolled or trace.is_hopeful else None


class Fallbacks:
    """The sites that run as plain Python, as the attempts at one trace find them."""

    def __init__(self, plain: set[Site]) -> None:
        self.plain = plain
        self._inside: dict[Site, set[Site]] = collections.defaultdict(set)
        self._retried: set[tuple[Site, Site]] = set()

    def add(self, site: Site, trace: Trace) -> None:
        """A site that failed inside another gets a second chance once that is plain, as it may have failed for want of
        the other's index."""
        site = EVERYWHERE if site in self.plain else site
        for inner in self._inside.pop(site, ()):
            self.plain.discard(inner)
            self._retried.add((inner, site))
        self.plain.add(site)
        for outer in itertools.takewhile(lambda x: x.site != site, trace.constructs):
            if (site, outer.site) not in self._retried:
                self._inside[outer.site].add(site)


def _retrace(trace: Trace, failure: BaseException) -> None:
    site = blamed(trace, failure)
    if site is None or trace.guess is None:
        raise failure
    raise Retrace(site)


def _is_abandoned(construct: Construct, frame: FrameType | None, first: int, last: int) -> bool:
    """Whether an exception has left a construct, on its way to the block with these lines in the frame."""
    if construct.frame is frame:
        return bool(first <= construct.site[1] <= last)  # type: ignore[index]
    while frame and frame is not construct.frame:
        frame = frame.f_back
    return frame is None


def caught(first: int, last: int, variables: Variables | None) -> None:
    """Starts a handler, which must not see an exception that only tracing has caused."""
    failure, scope = sys.exception(), active.scope
    if isinstance(failure, Retrace):
        raise failure
    if scope and failure:
        trace = scope.trace
        if trace.constructs and _is_abandoned(trace.constructs[-1], sys._getframe(1), first, last):
            _retrace(trace, failure)
        if isinstance(failure, NameError) and any(repr(name) in str(failure) for name in trace.unbound):
            _retrace(trace, failure)
        if variables and variables.codes != ONLY[GOING]:
            give_up(EVERYWHERE, "an exception was caught on the way out of a branch on traced values")


def survived(first: int, last: int) -> None:
    """Follows a `with` block, which may have swallowed an exception."""
    constructs = active.scope and active.scope.trace.constructs
    if constructs and _is_abandoned(constructs[-1], sys._getframe(1), first, last):
        give_up(constructs[-1].site, "an exception was swallowed across a loop or branch on traced values")


def require_plain(what: str) -> None:
    """Precedes what cannot be undone or repeated, as a side and a rolled body have to be."""
    if (scope := active.scope) and scope.site is not None:
        give_up(scope.site, f"{what} cannot be in a loop or branch on traced values: move it outside")
