"""Tracebacks that show the user's frames, without those of jitgrad and its compiler."""

import functools
import linecache
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from jitgrad.errors import NUMPY_LACKS, frame_package, in_library

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

FULL = "JITGRAD_FULL_TRACEBACK"
_HIDDEN = frozenset({"jitgrad", "numba", "llvmlite", "contextlib"})
# These do what the user's line says, so Python's errors in them are the user's.
_HOOKS = tuple(
    f"jitgrad.follow.{name}" for name in ("access", "calls", "eager", "loops", "operators", "sequences", "table")
)

FLATTEN = "NumPy's x.flatten() joins all the axes: write nn.flatten(x, 1) for x.flatten(1)."
# Errors that Python or a library words: a part of the message, a part of the line, and what to do.
_HINTS = (
    (
        "'int' object is not callable",
        ".size(",
        "As in NumPy, write x.shape[0] for x.size(0), and x.shape for x.size().",
    ),
    ("order must be str", ".flatten(", FLATTEN),
    *((part, "", FLATTEN) for part in ("flatten() takes", "flatten() got an unexpected keyword argument 'start_dim'")),
    ("keyword argument 'inplace'", "", "Leave out inplace=, and use the result."),
    ("Cannot interpret", ".view(", "As in NumPy, write x.reshape(shape) for x.view(shape)."),
    ("keyword argument 'dim'", "", "As in NumPy, write axis= for dim=."),
    ("keyword argument 'keepdim'", "", "As in NumPy, write keepdims= for keepdim=."),
    ("keyword argument 'learning_rate'", "", "As in PyTorch, write lr= for learning_rate=."),
    ("Traced(", "", "A traced array has no value yet: work this out before the call, and pass it in."),
    ("must be Tensor", "", "Only NumPy's functions, and those of jitgrad.nn, take traced arrays."),
    *((part, "", "") for part in ("positional argument", "keyword argument", "keyword-only argument")),
)


def _is_hidden(entry: TracebackType) -> bool:
    return frame_package(entry.tb_frame) in _HIDDEN


def _entries(failure: BaseException) -> list[TracebackType]:
    entries, entry = [], failure.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _explain(failure: BaseException, entries: list[TracebackType]) -> None:
    """An error that jitgrad did not word may be its own fault, so it keeps the means to report it."""
    entries = [x for x in entries if not str(x.tb_frame.f_globals.get("__name__")).startswith(_HOOKS)] or entries
    last = next((x for x in reversed(entries) if _is_hidden(x) or not in_library(x.tb_frame)), entries[-1])
    file, text = last.tb_frame.f_code.co_filename, str(failure)
    if "\n  at " in text:
        return
    line = linecache.getline(file, last.tb_lineno)
    hint = next((hint for part, code, hint in _HINTS if part in text and code in line), None)
    if isinstance(failure, AttributeError) and type(failure.obj).__module__ == "numpy":
        advice = NUMPY_LACKS.get(failure.name or "")
        hint = advice and f"NumPy has no `{failure.name}`: {advice}."
    if hint:
        failure.add_note(hint)
    elif hint is None and _is_hidden(last):
        advice = f"If the call is right, this is a fault in jitgrad: report it, as run with {FULL}=1"
        failure.add_note(f"Raised in {last.tb_frame.f_code.co_name} ({file}:{last.tb_lineno}). {advice}.")


def trim(failure: BaseException) -> None:
    """Call it in an `except` block. A bare `raise` then adds no frame."""
    entries = _entries(failure)
    if os.environ.get(FULL, "0") not in ("", "0") or not entries:
        return
    if not vars(failure).get("_jitgrad_trimmed"):
        vars(failure)["_jitgrad_trimmed"] = True
        _explain(failure, entries)
        if failure.__cause__:
            trim(failure.__cause__)
    kept = None
    for entry in reversed(entries):
        if not _is_hidden(entry):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    failure.__traceback__ = kept


def trimmed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Has what the function raises show the user's frames only."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except Exception as failure:
            trim(failure)
            raise

    return call
