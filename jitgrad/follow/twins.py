"""Twins: functions compiled again from their source, with hooks."""

import contextlib
import functools
import os
import sys
import sysconfig
import threading
from types import CodeType, FunctionType, ModuleType
from typing import Any

from jitgrad.follow.control_syntax import ControlRewriter
from jitgrad.follow.sources import source_of
from jitgrad.follow.syntax import HOOKS
from jitgrad.memo import Memo

# Their functions work on traced arrays through NumPy's protocols, or not at all, and read none of the user's settings.
LIBRARIES = {
    *("jitgrad", "numpy", "scipy", "pandas", "numba", "llvmlite", "torch", "jax", "jaxlib", "cupy", "optree"),
    *("mpmath", "sympy", "tqdm", "matplotlib", "transformers", "pytest", "_pytest"),
}
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep
_MOST_KEPT = 4096  # twins
_MORE_FRAMES = 10_000

_deepening = threading.Lock()
# By the id of the original, as equal ones may differ in file, and by the hooks.
_twins: dict[tuple[int, ModuleType | None], tuple[CodeType, CodeType | None]] = {}
_hooks: list[ModuleType] = []


def supply(hooks: ModuleType) -> None:
    """Names the module of hooks, which in turn asks for twins."""
    _hooks.append(hooks)


def is_library(space: dict[str, Any]) -> bool:
    """Whether a module, given by its `__dict__`, is one whose code is not followed."""
    return _is_library(str(space.get("__name__")), space.get("__file__") or "")


@functools.lru_cache(maxsize=_MOST_KEPT)
def _is_library(name: str, file: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names and package != "__main__":  # the user's own file may go by such a name
        return not file.endswith(".py") or os.path.realpath(file).startswith(os.path.realpath(_STANDARD_FOLDER))
    return package in LIBRARIES and not name.startswith("jitgrad.mnist")


def _is_followed_class(kind: type) -> bool:
    """Whether it, or a class that it derives from, is not a library's."""
    spaces = (getattr(sys.modules.get(x.__module__), "__dict__", {"__name__": x.__module__}) for x in kind.__mro__)
    # Under `exec`, a class may have no module of its own.
    methods = (y for x in kind.__mro__ if x.__module__ == "builtins" for y in vars(x).values())
    return not all(map(is_library, spaces)) or FunctionType in map(type, methods)


is_followed_class = Memo(_is_followed_class, _MOST_KEPT).__getitem__


def is_users(function: Any) -> bool:
    """Whether it is a Python function that is not a library's."""
    return type(function) is FunctionType and not is_library(function.__globals__)


def linked(code: CodeType, hooks: ModuleType | None = None) -> CodeType:
    """The hooks are a constant of the code, so the user's module gains no name."""
    hooks = hooks or _hooks[0]
    constants = [
        linked(x, hooks) if type(x) is CodeType else hooks if type(x) is str and x == HOOKS else x
        for x in code.co_consts
    ]
    return code.replace(co_consts=tuple(constants))


def is_twin(code: CodeType) -> bool:
    return any(x is _hooks[0] for x in code.co_consts)


class Identity:
    """A code object by its identity, since equal ones may be of different files."""

    def __init__(self, code: CodeType, space: dict[str, Any]) -> None:
        self.code, self.space = code, space

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: Any) -> bool:
        return self.code is other.code


def _compiled(code: CodeType, space: dict[str, Any]) -> CodeType | None:
    source = source_of(code, space)
    return source and source.compiled(code, ControlRewriter(source, code).body())


def _twin_code(code: CodeType, space: dict[str, Any]) -> CodeType | None:
    with contextlib.suppress(RecursionError):
        return _compiled(code, space)
    with _deepening, contextlib.suppress(RecursionError):  # a generated formula may have a thousand terms
        sys.setrecursionlimit((limit := sys.getrecursionlimit()) + _MORE_FRAMES)
        try:
            return _compiled(code, space)
        finally:
            sys.setrecursionlimit(limit)
    return None


def twin(function: FunctionType, hooks: ModuleType | None = None) -> FunctionType | None:
    """None if the function has no source. A library's function may be given other hooks than the user's have."""
    if (known := _twins.get(key := (id(original := function.__code__), hooks))) is None:
        if len(_twins) > _MOST_KEPT:
            _twins.clear()
        code = _twin_code(original, function.__globals__)
        known = _twins[key] = original, code and linked(code, hooks)
    if (code := known[1]) is None:
        return None
    closure = function.__closure__
    if code.co_freevars != function.__code__.co_freevars:
        cells = dict(zip(function.__code__.co_freevars, closure or ()))
        closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__, result.__qualname__ = function.__kwdefaults__, function.__qualname__
    return result
