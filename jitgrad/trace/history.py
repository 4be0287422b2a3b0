"""What eager code has done on this thread, kept so that it need not be done again.

The history is a tree. Each step from its root is a call or a new node, under a key that says all that the step depends
on, and leads to the nodes that it made. Nodes hold no values, so a function that takes the same steps on other numbers
gets the very same nodes, at the cost of one look-up a call.

Where it takes another step, the tree may gain a branch. Code whose shapes or branches never repeat would only pay for
that, so a new way is first taken with no recording: once for each fork that the path has, this one included.
"""

import functools
import sys
import threading
from collections.abc import Hashable
from types import CodeType, MappingProxyType
from typing import Any

import numpy as np

from jitgrad.errors import in_library
from jitgrad.graph.body import Body
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Risk
from jitgrad.trace.nests import Structure

# How far up the stack the user's frame is, its code, the instruction in that, and its file and line.
Site = tuple[int, CodeType, int, tuple[str, int]]

# The tree is dropped when it has this many nodes beyond several times those of the longest recording in it.
SPARE_NODES, RECORDINGS = 30_000, 8
VISITS_A_FORK = 1
BYTES_A_NODE = 1024  # how arrays that the tree holds count against that

BY_VALUE = frozenset({Node, Body, Structure, str, type, type(None), type(...)})
_NUMBERS = (int, bool, Risk)


class Position(dict[Hashable, Any]):
    """Each step from one point of the tree, with what it gave, the position that it leads to, and its site."""

    __slots__ = ("forks",)

    def __init__(self, forks: int = 0) -> None:
        self.forks = forks  # on the way here, when it was recorded

    def find(self, key: Hashable) -> tuple[Any, Hashable, Site | None]:
        """For a step whose nodes have the user's line: the step or None, its whole key, and the site of a new one.

        Most keys come from one line only. Looking at that frame alone takes a fraction of the time of a search for it.
        """
        if step := self.get(key):
            depth, code, instruction, line = step[2]
            try:
                frame = sys._getframe(depth)
                if frame.f_code is code and frame.f_lasti == instruction:
                    return step, key, None
            except ValueError:  # the stack is not so deep
                pass
        depth, frame = 1, sys._getframe(1)
        while in_library(frame) and frame.f_back:
            depth, frame = depth + 1, frame.f_back
        site = depth, frame.f_code, frame.f_lasti, (frame.f_code.co_filename, frame.f_lineno)
        if not step:
            return None, key, site
        if site[-1] != line:
            return self.get(key := (key, site[-1])), key, None
        self[key] = *step[:2], site  # Python moves a call to another instruction as it specialises hot code
        return step, key, None

    def is_worth_recording(self, key: Hashable) -> bool:
        """Counts a step that is not here yet."""
        visits = self.pop((Position, key), 0)
        if visits >= VISITS_A_FORK * (self.forks + 1) or not (self or visits):
            return True
        self[Position, key] = visits + 1
        history.size += not visits
        return False


class History(threading.local):
    def __init__(self) -> None:
        self.root = Position()
        self.size = self.longest = 0
        self.impure: set[Hashable] = set()  # calls that have an effect, so that only their own steps can be replayed

    def start(self) -> Position:
        if self.size > SPARE_NODES + RECORDINGS * self.longest:
            self.__init__()  # type: ignore[misc]
        return self.root


history = History()


class NoKey(Exception):
    """A value that a later call could not be compared with."""


def key_of(value: Any, strict: bool = True) -> Hashable:
    """What is equal only for values that no function can tell apart. Other objects go by identity, unless `strict`."""
    kind: Any = type(value)
    if kind in BY_VALUE:
        return value
    if kind in _NUMBERS:
        return kind, value
    if isinstance(value, (float, np.generic)):
        return kind, value.hex() if isinstance(value, float) else value.tobytes()
    if kind is complex:
        return kind, value.real.hex(), value.imag.hex()
    if isinstance(value, (tuple, list)):
        return kind, *[key_of(x, strict) for x in value]
    if kind is slice or kind is range:
        return kind, key_of(value.start, strict), key_of(value.stop, strict), key_of(value.step, strict)
    if kind is dict or kind is MappingProxyType:
        return kind, *[key_of(x, strict) for x in (*value, *value.values())]
    if isinstance(value, np.dtype):
        return np.dtype, value
    if strict:
        raise NoKey
    if kind is functools.partial:
        return value.func, key_of((value.args, value.keywords), strict)
    return (value.shape, value.dtype, value.tobytes()) if kind is np.ndarray else id(value)
