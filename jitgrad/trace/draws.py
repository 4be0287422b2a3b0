"""Random numbers from NumPy or Python, which a function that is traced once would repeat every time that it runs.

A draw from an existing generator shows in its state. A new generator with no seed leaves no mark but the entropy that
it takes, so the two places where Python hands that out are wrapped while any thread is watched. The wrappers change no
value, and only take note on a watched thread.
"""

import contextlib
import os
import pickle
import random
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Self

import numpy as np

from jitgrad.errors import Line, TraceError, error, in_library, package_of, user_line
from jitgrad.graph.body import Nodes
from jitgrad.trace.bodies import traced
from jitgrad.trace.guards import Reach

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0  # seconds
_GENERATORS = ("random", "secrets", "numpy")
_OWN_USERS = ("jitgrad", "tempfile", "uuid", "multiprocessing")  # their entropy is for names and keys


class _Watched(threading.local):
    draws: "Draws | None" = None


_watched = _Watched()


def _note_entropy() -> None:
    draws, frame = _watched.draws, sys._getframe(2)
    if draws is None or draws.unseeded:
        return
    while (package_of(frame) in _GENERATORS or frame.f_code.co_name in ("applied", "_call")) and frame.f_back:
        frame = frame.f_back
    if package_of(frame) not in _OWN_USERS and not draws.is_importing(frame):
        while _is_passed_over(frame) and frame.f_back:
            frame = frame.f_back
        draws.unseeded = Line(frame.f_code.co_filename, frame.f_lineno)


def _is_passed_over(frame: FrameType) -> bool:
    return in_library(frame) or package_of(frame) in _GENERATORS


class _Wrappers:
    """Wraps `random._urandom`, which NumPy, `secrets` and `SystemRandom` call, and `Random.seed`."""

    def __init__(self) -> None:
        self.lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def _wrap(self, owner: Any, name: str, takes_entropy: Callable[..., bool]) -> None:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if takes_entropy(*args, **kwargs):
                _note_entropy()
            return original(*args, **kwargs)

        setattr(owner, name, wrapper)
        self._undo.callback(setattr, owner, name, original)

    def acquire(self) -> None:
        with self.lock:
            self._users += 1
            if self._users == 1:
                self._wrap(random, "_urandom", lambda size: True)
                self._wrap(random.Random, "seed", lambda generator, a=None, version=2: a is None)

    def release(self) -> None:
        with self.lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_wrappers = _Wrappers()
if hasattr(os, "register_at_fork"):
    _lock = _wrappers.lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Draws:
    """Notices draws, in a `with` block, from the global generators, from some others, and from new unseeded ones."""

    def __init__(self, generators: list[Any]) -> None:
        self._generators = [x for x in generators if not isinstance(x, random.SystemRandom)]
        self._before, self._start = self._state(), time.monotonic()
        self.unseeded: Line | None = None

    def _state(self) -> tuple[Any, ...]:
        shared = np.random.get_state(legacy=False)
        own = [x.tobytes() if type(x) is np.ndarray else x for x in shared.pop("state").values()]
        return random.getstate(), shared, own, self._generators and pickle.dumps(self._generators)

    def __enter__(self) -> Self:
        _wrappers.acquire()
        self._outer, _watched.draws, self._frame = _watched.draws, self, id(sys._getframe(1))
        return self

    def __exit__(self, *failure: object) -> None:
        _watched.draws = self._outer
        _wrappers.release()

    def is_importing(self, frame: FrameType | None) -> bool:
        """Whether the frame is of an import that the block began. A module may seed a generator of its own."""
        while frame and id(frame) != self._frame:
            if frame.f_code.co_name == "_find_and_load":
                return True
            frame = frame.f_back
        return False

    def verify(self, when: str, again: Callable[[], Any]) -> None:
        """Raises if there was a draw. `again` repeats the block, to tell whose it was and to find the line."""
        if self.unseeded or (self._state() != self._before and not self._was_another_thread(when, again)):
            message = f"the function drew random numbers, which would repeat {when}: use jg.random, or pass them in"
            raise error(TraceError, message, self.unseeded or self._line_of_draw(again))

    def _moves_during(self, action: Callable[[], Any]) -> bool:
        before = self._state()
        action()
        return self._state() != before

    def _was_another_thread(self, when: str, again: Callable[[], Any]) -> bool:
        """A thread that loads data may draw from the same generators."""
        if threading.active_count() == 1:
            return False
        pause = min(max(time.monotonic() - self._start, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if self._moves_during(lambda: time.sleep(pause)):
            message = f"another thread is drawing random numbers, which hides any that would repeat {when}"
            warnings.warn_explicit(f"{message}: give that thread a generator of its own", RuntimeWarning, *user_line())
            return True
        return not self._moves_during(again)

    def _line_of_draw(self, again: Callable[[], Any]) -> Line:
        line, before, tracer = user_line(), self._state(), sys.gettrace()

        def follow(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal line
            if _is_passed_over(frame) or "__name__" not in frame.f_globals:
                return None
            if self._state() != before:
                raise StopIteration
            caller = frame.f_back if event == "return" and frame.f_back and not in_library(frame.f_back) else frame
            line = Line(caller.f_code.co_filename, caller.f_lineno)
            return follow

        sys.settrace(follow)
        try:
            with contextlib.suppress(Exception):
                again()
        finally:
            sys.settrace(tracer)
        return line


def refusing_draws(body: Callable[..., Nodes], when: str, roots: Iterable[Any]) -> Callable[..., Nodes]:
    """For the body of a loop or a `vmap`, which runs the user's `roots`. Under `jit` the whole function is watched."""
    if _watched.draws:
        return body

    def watched(*nodes: Nodes) -> Nodes:
        with Draws(Reach(roots).generators) as draws:
            results = body(*nodes)
        draws.verify(when, again=lambda: traced(lambda: body(*nodes)))
        return results

    return watched
