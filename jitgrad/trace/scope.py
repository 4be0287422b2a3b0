"""The recording in progress on this thread.

A compiled function's scope holds shapes only. An eager scope, which `grad` opens outside `jit`, holds values too.
Whatever is called inside a scope joins it, so scopes never nest.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import Line
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.trace.loans import Loans

LARGEST_WATCHED_BYTES = 4 << 20  # larger captured arrays are data sets, which are too costly to copy and compare

# For one differentiation: each value that a Variable had, and the node that stood for it.
Reads = dict[tuple[Any, Node], Node]


class Rewrite(NamedTuple):
    """A formula that was replaced by a stable one."""

    written: Node
    around: set[Node]  # the values in it that the stable form may not use
    in_body: bool  # of a loop, a branch or a vmap, which keeps only a copy of the nodes


class Capture:
    """A plain array that a traced function uses. Programs read it by reference, so a refilled one is seen."""

    def __init__(self, array: np.ndarray, dtype: np.dtype) -> None:
        self._array = array
        self._contents = array.tobytes() if array.nbytes <= LARGEST_WATCHED_BYTES else None
        self.node = Node("captured", (), array.shape, dtype, {"array": array})

    def detach_if_changed(self) -> bool:
        """An array that the function itself overwrites is scratch space: each use keeps the values that it saw."""
        if self._contents is None or self._contents == self._array.tobytes():
            return False
        self.node.attributes["array"] = np.frombuffer(self._contents, self._array.dtype).reshape(self.node.shape).copy()
        return True


@dataclass(eq=False)
class Scope:
    """All that one recording knows besides its nodes."""

    eager: bool
    state: dict[Any, Node] = field(default_factory=dict)  # each Variable's value at this point of the program
    values: dict[Node, Any] = field(default_factory=dict)  # every value that a Variable has had, and the Variable
    writes: dict[Any, Node] = field(default_factory=dict)
    checks: list[Node] = field(default_factory=list)
    captured: dict[int, Capture] = field(default_factory=dict)  # by the array's id
    watchers: list[Reads] = field(default_factory=list)
    created: list[Line] = field(default_factory=list)  # where Variables were made
    consulted: set[Any] = field(default_factory=set)  # the Variables whose `trainable` has shaped the recording
    statistics: dict[Any, None] = field(default_factory=dict)  # the running means that it moves, which ranks average
    operations: int = 0  # so far, apart from those that transforms derive
    origins: dict[Any, Any] = field(default_factory=dict)
    losses: list[Node] = field(default_factory=list)  # what has been differentiated
    search: Any = None  # what `debug_nans` has found out about an eager scope's nodes
    undo: dict[Any, np.ndarray] = field(default_factory=dict)  # and the values that it would give back to Variables
    blamed: Line | None = None  # the forward line that backward nodes take as theirs
    rewrites: dict[Node, Rewrite] = field(default_factory=dict)  # by the node that stands for the formula
    dead_ends: dict[int, int] = field(default_factory=dict)  # by number: nodes that no rewrite need search again
    as_written: bool = False  # whether formulas are left alone
    arrays: list[weakref.ref[Any]] | None = None  # every traced array, where they are to outlive the scope
    loans: Loans | None = None  # where large arrays need no copy
    suspended: list[tuple[Any, ...]] = field(default_factory=list)  # what those arrays were, after a tape's block


class _Active(threading.local):
    scope: Scope | None = None
    # What `gradient_override_map` has put in force, called as `overrides(op, function, args, kwargs)` in place of
    # an op. Equal maps are one object, so a trace can guard it by identity.
    overrides: Any = None
    nans: Any = None  # the `Watch` of `debug_nans`
    shadowed: tuple[Any, ...] = ()  # what was in force outside each block


active = _Active()

ENDED = Scope(eager=True)  # of the arrays that have outlived a tape's block, and are only values


@contextmanager
def overriding(overrides: Any) -> Iterator[None]:
    """A block with other gradient overrides in force, or with none."""
    outer, active.overrides = active.overrides, overrides
    try:
        yield
    finally:
        active.overrides = outer


@contextmanager
def as_written() -> Iterator[None]:
    """A block whose formulas get no stable rewrite."""
    scope = current()
    outer, scope.as_written = scope.as_written, True
    try:
        yield
    finally:
        scope.as_written = outer


@contextmanager
def watching() -> Iterator[Reads]:
    """Collects the reads of Variables in the block, each as a node that a gradient can be taken for."""
    watchers = current().watchers
    watchers.append({})
    try:
        yield watchers[-1]
    finally:
        watchers.pop()


@contextmanager
def opened(eager: bool) -> Iterator[Scope]:
    """A new recording, on a thread that has none."""
    loans = Loans()
    active.scope = scope = Scope(eager, loans=loans)
    try:
        yield scope
        for capture in scope.captured.values():
            capture.detach_if_changed()
        loans.verify()
    finally:
        loans.give_back()
        active.scope = None


def now() -> int:
    """A number above that of every node made so far, and below that of every later one."""
    return build.iota(0).number


def current() -> Scope:
    """The recording in progress, for code that only runs in one."""
    assert active.scope is not None
    return active.scope
