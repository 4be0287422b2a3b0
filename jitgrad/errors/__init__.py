"""The user's source line, and errors that name it."""

import linecache
import os
import sys
from collections.abc import Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple, NoReturn, TypeVar

from jitgrad.errors.refusals import Refusals as Refusals
from jitgrad.errors.refusals import refused
from jitgrad.memo import Memo

Failure = TypeVar("Failure", bound=BaseException)

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = frozenset({"jitgrad", "numpy", "scipy", "pandas", "copy", "contextlib", "collections"})
NUMPY_LACKS: dict[str, str] = {}  # the advice for each attribute of other libraries' arrays, which `trace` supplies


class TraceError(TypeError):
    """The code does something with a traced array that a graph cannot express."""


class BackendError(RuntimeError):
    """The chosen backend cannot run here."""


class CheckpointError(ValueError):
    """A checkpoint file is damaged, or is of a kind that jitgrad cannot read."""


class Line(NamedTuple):
    """A place in the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + (f": {text}" if text else "")


IN_LIBRARY = Memo[str | None, bool](lambda module: str(module).partition(".")[0] in _LIBRARIES)  # by a module's name


def package_of(x: object) -> str:
    """The top-level package of a class or a function."""
    return str(getattr(x, "__module__", "")).partition(".")[0]


def frame_package(frame: FrameType) -> str:
    """The top-level package of the code that a frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def in_library(frame: FrameType) -> bool:
    """Whether a frame is of jitgrad, or of a library that hands it arrays."""
    return IN_LIBRARY[frame.f_globals.get("__name__")]


def user_line() -> Line:
    """The innermost line being run that belongs to neither jitgrad nor a library that hands it arrays."""
    frame: FrameType = sys._getframe(1)
    while IN_LIBRARY[frame.f_globals.get("__name__")] and (outer := frame.f_back):
        frame = outer
    return tuple.__new__(Line, (frame.f_code.co_filename, frame.f_lineno))  # eager code comes here for every op


def error(kind: type[Failure], message: str, line: Line | None = None) -> Failure:
    """An exception whose message ends with the user's line."""
    failure = kind(f"{message}\n  at {line or user_line()}")
    if issubclass(kind, TraceError):
        refused(failure)
    return failure


class _Absent:
    def __init__(self, name: str, advice: str, is_refusal: bool) -> None:
        self._name, self._advice, self._is_refusal = name, advice, is_refusal

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        failure = error(AttributeError, f"{owner.__name__} has no `{self._name}`: {self._advice}")
        if self._is_refusal:
            refused(failure)
        raise failure


def explain_absence(owner: type | ModuleType, advice: Mapping[str, str], stands_for: type = object) -> None:
    """Has a class or module that lacks these attributes, which other libraries have, say what to write instead.

    To lack one that the type it `stands_for` has is a refusal.
    """

    def refuse(name: str) -> NoReturn:
        if name in advice:
            raise error(AttributeError, f"{owner.__name__} has no `{name}`: {advice[name]}")
        raise AttributeError(f"module {owner.__name__!r} has no attribute {name!r}", name=name, obj=owner)

    if isinstance(owner, ModuleType):
        vars(owner)["__getattr__"] = refuse
    else:
        for name, text in advice.items():
            setattr(owner, name, _Absent(name, text, hasattr(stands_for, name)))
