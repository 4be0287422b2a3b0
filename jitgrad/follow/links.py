"""Arrays and containers that may or may not be the same object.

After `y = a if c else b`, `y` is a new traced array, where in Python it is `a` or `b`. That shows only if one of them
is then changed in place and another is used. So a change spoils the others, and the use of a spoiled array has the
branch or loop run as plain Python.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgrad.follow.shadows import shadow_of
from jitgrad.trace.assumptions import Site, give_up
from jitgrad.trace.mutation import Memory
from jitgrad.trace.scope import Scope, current

_REASON = "this may or may not be the object that a loop or branch has chosen, so it cannot change: make a copy first"


def spoil(owner: Any, site: Site) -> bool:
    """Makes a traced or plain memory unusable. Returns whether it was usable."""
    if not isinstance(owner, Memory | np.ndarray):
        give_up(site, _REASON)
    memory = owner if isinstance(owner, Memory) else shadow_of(owner).memory
    ended = Scope(current().trace)
    ended.open, ended.site = False, site
    usable = [x for x in memory.users() if x.scope.open]
    for x in usable:
        x.scope = ended
    return bool(usable)


@dataclass(eq=False)
class _Link:
    owner: Any  # kept alive, so that no other object takes its id
    other: Any
    site: Site

    def __call__(self) -> None:
        spoil(self.other, self.site)


def link(new: Any, old: Any, site: Site) -> None:
    """Notes that one memory or container may be another, or any that the other may be."""
    links = current().trace.links
    for other in [old, *(x.other for x in links.get(id(old), ()) if isinstance(x, _Link))]:
        if other is not new:
            links.setdefault(id(new), []).append(_Link(new, other, site))
            links.setdefault(id(other), []).append(_Link(other, new, site))


def freeze(owner: Any, site: Site) -> None:
    """Has any change to a memory or container run the site as plain Python."""
    current().trace.links.setdefault(id(owner), []).append(_Link(owner, None, site))
