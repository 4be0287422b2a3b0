"""Arrays and containers that may or may not be the same object.

After `y = a if c else b`, `y` is a new traced array, where in Python it is `a` or `b`. That shows only if one of them
is then changed in place and another is used. So a change spoils the others, and the use of a spoiled array has the
branch or loop run as plain Python.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.follow.shadows import shadow_of
from jitgrad.follow.snapshots import Leaf
from jitgrad.trace.assumptions import Site, give_up
from jitgrad.trace.mutation import Memory, memory_of
from jitgrad.trace.scope import Scope, current

_REASON = "this may or may not be the object that a loop or branch has chosen, so it cannot change: make a copy first"


def spoil(owner: Any, site: Site) -> bool:
    """Makes a traced or plain memory unusable. Returns whether it was usable."""
    if not isinstance(owner, Memory | np.ndarray):
        give_up(site, _REASON)
    memory = owner if isinstance(owner, Memory) else shadow_of(owner).memory
    ended = Scope(trace := current().trace)
    ended.open, ended.site = False, site
    usable = [x for x in memory.users() if x.scope.open]
    for x in usable:
        x.scope = ended
    for construct in trace.constructs if usable else ():
        construct.spoiled.append(ended)
    return bool(usable)


@contextmanager
def reopened(scopes: list[Scope]) -> Iterator[None]:
    """A block in which the arrays of scopes that have ended, or that `spoil` has made, can be read."""
    set_open(scopes, True)
    try:
        yield
    finally:
        set_open(scopes, False)


def set_open(scopes: list[Scope], is_open: bool) -> None:
    for scope in scopes:
        scope.open = is_open


@dataclass(eq=False)
class _Link:
    owner: Any  # kept alive, so that no other object takes its id
    other: Any  # None if the owner must not change at all
    site: Site

    def __call__(self) -> None:
        spoil(self.other, self.site)


def _add(owner: Any, other: Any, site: Site) -> None:
    trace = current().trace
    if owner is None:
        return
    links = trace.links.setdefault(id(owner), [])
    if not any(isinstance(x, _Link) and x.other is other for x in links):
        links.append(_Link(owner, other, site))
    if shadow := trace.shadows.get(id(owner)):
        trace.links.setdefault(id(shadow.memory), links)


def possible(owner: Any) -> list[Any]:
    """A memory or container, and those that it may be. None is among them if it is frozen."""
    return [owner, *(x.other for x in current().trace.links.get(id(owner), ()) if isinstance(x, _Link))]


def link(new: Any, old: Any, site: Site, has_ended: bool = False) -> None:
    """Notes that one memory or container may be another, or any that the other may be.

    If `old` has ended with its scope, a change to `new` need not spoil it.
    """
    for other in possible(old):
        if other is not new and not (has_ended and other is old):
            _add(new, other, site)
        if other is not new:
            _add(other, new, site)


def link_array(new: Any, old: Leaf, site: Site) -> None:
    if old.owner is None:
        return
    link(memory_of(new), old.owner, site, old.is_own)
    if getattr(old.value, "shared", False) or getattr(old.owner, "variable", None) is not None:
        freeze(memory_of(new), site)  # a change would have to reach the caller


def freeze(owner: Any, site: Site) -> None:
    """Has any change to a memory or container run the site as plain Python."""
    _add(owner, None, site)
