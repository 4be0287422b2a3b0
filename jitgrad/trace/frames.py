"""Room on Python's stack of frames.

CPython keeps frames in chunks of 16 KiB. It maps a new chunk for a frame that does not fit, and unmaps it as soon as
that frame ends. Code whose calls go back and forth over such an edge pays for both on each, and takes three times as
long; whether it does depends on how deep its caller happens to be. A frame that is larger than a chunk gets one of the
next power of two, and all that it calls fits in the rest.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

_FRAME_WORDS = 8192
_LONG_SECONDS = 1e-3  # beside which a chunk's own cost, some tens of microseconds, is small


def with_room(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


with_room.__code__ = with_room.__code__.replace(co_stacksize=_FRAME_WORDS)


class _Last(threading.local):
    was_long = False


_last = _Last()


def with_room_if_long(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For calls that are apt to take as long as the last one did."""
    start = time.perf_counter()
    result = with_room(function, *args, **kwargs) if _last.was_long else function(*args, **kwargs)
    _last.was_long = time.perf_counter() - start > _LONG_SECONDS
    return result
