"""The recording in progress on this thread.

A compiled function's scope holds shapes only. An eager scope, which `grad` opens outside `jit`, holds values too.
Whatever is called inside a scope joins it, so scopes never nest.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jitgrad.errors import Line
from jitgrad.graph.node import Node

# For one differentiation: each value that a Variable had, and the node that stood for it.
Reads = dict[tuple[Any, Node], Node]


@dataclass(eq=False)
class Scope:
    eager: bool
    state: dict[Any, Node] = field(default_factory=dict)  # each Variable's value at this point of the program
    writes: dict[Any, Node] = field(default_factory=dict)
    checks: list[Node] = field(default_factory=list)
    captured: dict[int, Node] = field(default_factory=dict)  # by the array's id
    watchers: list[Reads] = field(default_factory=list)
    created: list[Line] = field(default_factory=list)  # where Variables were made
    blamed: Line | None = None  # the forward line that backward nodes take as theirs


class _Active(threading.local):
    scope: Scope | None = None


active = _Active()


@contextmanager
def opened(eager: bool) -> Iterator[Scope]:
    active.scope = Scope(eager)
    try:
        yield active.scope
    finally:
        active.scope = None


def current() -> Scope:
    assert active.scope is not None
    return active.scope
