"""The stream of random bits: a key and a count of draws, both in Variables.

Element `i` of draw `n` is `threefry(threefry(key, n), i)`. That is plain arithmetic on a Variable, so kernels fuse it,
loops carry the count, and whatever computes a value again gets the same one. Under `vmap` each example's number is
folded into the draw's key.
"""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from jitgrad import system
from jitgrad.graph import build
from jitgrad.graph.node import Node, Shape
from jitgrad.graph.threefry import CHUNK, on_integers, threefry
from jitgrad.trace.array import Array, lift
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable


def fresh_key() -> int:
    return int.from_bytes(os.urandom(8), "little", signed=True)


KEY = Variable(np.int64(fresh_key()), trainable=False)
COUNTER = Variable(np.int64(0), trainable=False)


class _Lanes(threading.local):
    numbers: tuple[Node, ...] = ()  # of the example, in each `vmap` that is being traced


lanes = _Lanes()
_lock = threading.RLock()
_children = 0


@contextmanager
def in_lane(number: Node) -> Iterator[None]:
    outer, lanes.numbers = lanes.numbers, (*lanes.numbers, number)
    try:
        yield
    finally:
        lanes.numbers = outer


def is_traced() -> bool:
    return active.scope is not None and not active.scope.eager


@contextmanager
def turn() -> Iterator[None]:
    """Keeps other threads from the stream. An eager scope forgets what it has read, which they may have changed."""
    with _lock:
        if active.scope and active.scope.eager:
            active.scope.trace.effects += 1
            for variable in (KEY, COUNTER):
                active.scope.state.pop(variable, None)
        yield


def exclusive(run: Callable[..., Any]) -> Callable[..., Any]:
    """A program reads the count when it starts and writes it when it ends, so those that draw take turns."""

    def in_turn(*arguments: Any) -> Any:
        with _lock:
            return run(*arguments)

    return in_turn


def position() -> tuple[int, int]:
    with turn():
        return int(KEY._storage.read()), int(COUNTER._storage.read())


def move_to(key: int, counter: int) -> None:
    global _children
    with turn():
        KEY.assign(key)
        COUNTER.assign(counter)
        _children = 0


def _traced_bits(shape: Shape) -> Array:
    key = build.elementwise("threefry", lift(KEY), lift(COUNTER))
    COUNTER.assign(COUNTER + 1)
    for number in lanes.numbers:
        key = build.elementwise("threefry", key, build.elementwise("invert", number))  # no element's number is negative
    return Array(build.elementwise("threefry", key, build.reshape(build.iota(math.prod(shape)), shape)))


def draw(shape: Shape, convert: Callable[..., Any], words: int = 1) -> Any:
    """The elementwise function `convert` of `words` arrays of random int64. Eagerly it runs a chunk at a time."""
    if is_traced():
        return convert(*(_traced_bits(shape) for _ in range(words)))
    with turn():
        key, counter = position()
        COUNTER._storage.write(np.array(counter + words))
    keys, size = [on_integers(key, counter + i) for i in range(words)], math.prod(shape)
    result: Any = None
    for start in range(0, max(size, 1), CHUNK):
        numbers = np.arange(start, min(start + CHUNK, size))
        values = convert(*(threefry(x, numbers) for x in keys))
        result = np.empty(size, values.dtype) if result is None else result
        result[start : start + CHUNK] = values
    return result.reshape(shape)


def _count_child() -> None:
    global _children
    _children += 1


def _leave_parent() -> None:
    """A forked child takes a stream of its own, which a seeded parent can reproduce. It cannot read a GPU's copy."""
    global _lock, _children
    _lock = threading.RLock()
    KEY._storage.write(np.array(on_integers(int(KEY._storage.host), -_children)))
    COUNTER._storage.write(np.array(0))
    _children = 0


system.at_fork(before=_count_child, after_in_child=_leave_parent)
