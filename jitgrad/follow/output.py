"""Printing, warnings and logging, which a compiled function does after each call, with that call's values."""

import functools
import io
import logging
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from jitgrad.errors import in_library
from jitgrad.follow import text
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.outside import Outside
from jitgrad.trace.scope import active

_LOGGING = frozenset({"debug", "info", "warning", "error", "critical", "exception", "log"})
_KEPT = frozenset({"file", "exc_info", "category"})  # the keywords that are objects, and not text


def _relay(function: Any, *args: Any, **kwargs: Any) -> Any: return function(*args, **kwargs)  # fmt: skip


def _relays(frames: list[types.FrameType]) -> list[Callable[..., Any]]:
    """Functions that seem to run at the same lines, which is where warnings and logs look for their source."""
    codes = (
        _relay.__code__.replace(co_filename=x.f_code.co_filename, co_firstlineno=x.f_lineno, co_name=x.f_code.co_name)
        for x in frames
    )
    return [types.FunctionType(code, x.f_globals) for code, x in zip(codes, frames)]


def _called(chain: list[Callable[..., Any]], args: Any, kwargs: dict[str, Any]) -> None:
    chain[0](*chain[1:], *args, **kwargs)


def is_output(found: Outside, function: Any) -> bool:
    if function is print or function is warnings.warn:
        return function is print or not is_in_body()
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
    if name in _LOGGING:
        return isinstance(owner, logging.Logger | logging.LoggerAdapter) or function is getattr(logging, name)
    is_stream = isinstance(owner, io.TextIOBase) or owner is sys.stdout or owner is sys.stderr
    return name in ("write", "flush") and is_stream and found.has(owner)


def _recorder() -> Any:
    """What `catch_warnings(record=True)` replaces."""
    return warnings._showwarnmsg_impl  # type: ignore[attr-defined]


def start(found: Outside) -> None:
    """Notes where output goes, unless the function sends it elsewhere."""
    found.notes[start] = sys.stdout, warnings.filters, _recorder()


def _is_local(found: Outside, function: Any, kwargs: dict[str, Any]) -> bool:
    stdout, filters, _ = found.notes[start]
    if function is print:
        return not found.has(file) if (file := kwargs.get("file")) is not None else sys.stdout is not stdout
    return function is warnings.warn and warnings.filters is not filters


def _frames(function: Any, args: Any, kwargs: dict[str, Any]) -> list[types.FrameType]:
    """The user's, innermost first, as far out as the call looks."""
    frame: Any = sys._getframe(1)
    frames: list[types.FrameType] = []
    while frame and len(frames) < max(
        kwargs.get("stacklevel", args[2] if function is warnings.warn and args[2:] else 1), 1
    ):
        frames += [] if in_library(frame) else [frame]
        frame = frame.f_back
    return frames


def is_in_body() -> bool:
    """Whether this code runs under `scan`, `cond` or `vmap`, any number of times that only the program knows."""
    scopes, scope = [], active.scope
    while scope and scope.parent:
        scopes.append(scope)
        scope = scope.parent
    return any(x.site is None for x in scopes) and any(x.conditional for x in scopes)


def warning(*args: Any, **kwargs: Any) -> Callable[[], None]:
    """What gives, at any later time, the warning that this line would give now."""
    chain: list[Callable[..., Any]] = [*_relays(_frames(warnings.warn, args, kwargs)[::-1]), warnings.warn]

    def warn() -> None:
        _called(chain, args, kwargs)

    return warn


def emit(found: Outside, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Logs a call for which `is_output` holds."""
    frames = _frames(function, args, kwargs)
    key = function, *((x.f_code, x.f_lineno) for x in frames)
    call = found.notes.setdefault(key, functools.partial(_called, [*_relays(frames[::-1]), function]))
    if _is_local(found, function, kwargs):
        require_plain("Output that the function itself collects")
        if function is print or _recorder() is not found.notes[start][2]:
            return call(map(text.made_now, args), kwargs)
        with warnings.catch_warnings(record=True) as shown:  # the function's own filters may hide it
            call(map(text.made_now, args), kwargs)
        if not shown:
            return None
    text.require_values((args, kwargs))
    found.repeat(call, text.frozen(args), {k: x if k in _KEPT else text.frozen(x) for k, x in kwargs.items()})
    return len(args[0]) if function.__name__ == "write" and type(args[0]) is str else None


def is_emitted(entry: tuple[Any, ...]) -> bool:
    """Whether an entry of the log is output."""
    return getattr(entry[0], "func", None) is _called
