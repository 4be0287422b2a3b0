"""Random numbers from NumPy or Python, which a function that is traced once would repeat every time that it runs."""

import contextlib
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from jitgrad.errors import Line, TraceError, error, in_library, user_line
from jitgrad.trace.guards import Reach

# A generator that is made with no seed leaves no other mark, so while a trace is watched these two are wrapped.
# NumPy, `secrets` and `SystemRandom` all take their entropy through the first.
_urandom, _seed = vars(random)["_urandom"], random.Random.seed
_watches: dict["Draws", int] = {}  # with the thread of each


def _is_watched() -> bool:
    return threading.get_ident() in list(_watches.values())


def _note_entropy() -> None:
    """An import may seed a generator of its own, and so may jitgrad and the standard library."""
    frame: FrameType | None = sys._getframe(2)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("random", "secrets", "numpy"):
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0] if frame else "jitgrad"
    if package == "jitgrad" or package in ("tempfile", "uuid", "multiprocessing"):
        return
    while frame and frame.f_globals.get("__name__") != "jitgrad.compiled.function":
        if frame.f_code.co_name == "_find_and_load":
            return
        frame = frame.f_back
    for watch, thread in list(_watches.items()):
        if thread == threading.get_ident():
            watch.unseeded = watch.unseeded or Line(*_outside_random())


def _outside_random() -> tuple[str, int]:
    frame: Any = sys._getframe(1)
    while frame.f_back and (in_library(frame) or frame.f_globals.get("__name__") in ("random", "secrets")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _watched_urandom(size: int) -> bytes:
    _note_entropy()
    return _urandom(size)


def _watched_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
    if a is None:
        _note_entropy()
    _seed(self, a, version)


class Draws:
    """Notices draws, in a `with` block, from the global generators, from some others, and from new unseeded ones."""

    def __init__(self, generators: list[Any]) -> None:
        self._generators = generators
        self._before = self._state()
        self.unseeded: Line | None = None

    def _state(self) -> tuple[Any, ...]:
        stateful = [x for x in self._generators if not isinstance(x, random.SystemRandom)]
        return random.getstate(), pickle.dumps([np.random.get_state(legacy=False), stateful])

    def __enter__(self) -> "Draws":
        _watches[self] = threading.get_ident()
        vars(random)["_urandom"], random.Random.seed = _watched_urandom, _watched_seed  # type: ignore[method-assign]
        return self

    def __exit__(self, *failure: object) -> None:
        del _watches[self]
        if not _watches:
            vars(random)["_urandom"], random.Random.seed = _urandom, _seed  # type: ignore[method-assign]

    def verify(self, when: str, again: Callable[[], Any] | None = None) -> None:
        """Raises if there was a draw. `again` repeats the block, to find the line."""
        if self.unseeded or self._state() != self._before:
            message = f"the function drew random numbers, which would repeat {when}: use jg.random, or pass them in"
            raise error(TraceError, message, self.unseeded or (self._line_of_draw(again) if again else None))

    def _line_of_draw(self, again: Callable[[], Any]) -> Line:
        lines, before, tracer = [user_line()], self._state(), sys.gettrace()

        def follow(frame: FrameType, event: str, argument: Any) -> Any:
            if in_library(frame) or frame.f_globals.get("__name__", "random") in ("random", "secrets"):
                return None
            if self._state() != before:
                raise StopIteration
            caller = frame.f_back if event == "return" and frame.f_back and not in_library(frame.f_back) else frame
            lines[0] = Line(caller.f_code.co_filename, caller.f_lineno)
            return follow

        sys.settrace(follow)
        try:
            with contextlib.suppress(Exception):
                again()
        finally:
            sys.settrace(tracer)
        return lines[0]


@contextlib.contextmanager
def refusing_draws(when: str, *functions: Any) -> Iterator[None]:
    """For the body of a loop or a `vmap`, in eager code. In compiled code, `jit` watches the whole function."""
    if _is_watched():
        yield
        return
    with Draws(Reach(functions).generators) as draws:
        yield
    draws.verify(when)
