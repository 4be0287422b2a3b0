"""Follows the block of a `with` statement, in a frame that is already running.

A tape has no function to make a twin of. So, as a debugger could, it stops the frame at the block's first line, runs a
twin of the block on the frame's variables, and skips the block itself by an exception that its `__exit__` swallows.
A block that cannot be moved into a function runs as it is, and only the Modules that it calls are followed.
"""

import __future__

import ast
import ctypes
import dis
import functools
import gc
import itertools
import linecache
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from jitgrad.errors.tracebacks import trim
from jitgrad.follow.control_syntax import ControlRewriter, is_reflective, may_exit
from jitgrad.follow.shadows import present, write_back
from jitgrad.follow.sources import Source, spelling
from jitgrad.follow.syntax import bound_names, own_nodes
from jitgrad.follow.twins import Identity, is_library, is_twin, linked
from jitgrad.trace.frames import with_room_if_long
from jitgrad.trace.journal import MISSING, Cell
from jitgrad.trace.scope import current

_BOUND_TO_FRAME = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith, ast.Global, ast.Nonlocal)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Skipped(BaseException):
    """Leaves a block whose twin has run."""


class _Twin(NamedTuple):
    code: CodeType
    lines: range
    assigned: frozenset[str]


def _statement(node: ast.AST, line: int, around: tuple[ast.AST, ...] = ()) -> Iterator[tuple[ast.With, Any]]:
    """The `with` statements whose heads are on a line, each with the definitions that it is in."""
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= (getattr(child, "end_lineno", None) or line):
            if isinstance(child, ast.With) and line < child.body[0].lineno:
                yield child, around
            yield from _statement(
                child, line, (*around, child) if isinstance(child, (*_FUNCTIONS, ast.ClassDef)) else around
            )


def _can_move(block: ast.With, function: Any, code: CodeType, assigned: set[str]) -> bool:
    """The twin works on copies of a function's variables, which closures of the function would not see."""
    nodes = list(own_nodes(*block.body))
    is_bound_to_frame = any(isinstance(x, _BOUND_TO_FRAME) or getattr(x, "id", None) == "super" for x in nodes)
    if is_bound_to_frame or may_exit(*block.body) or any(map(is_reflective, nodes)):
        return False
    if function is None:
        return not any(isinstance(x, ast.alias) and x.name == "*" for x in nodes)
    if any(isinstance(x, ast.Name) and isinstance(x.ctx, ast.Del) for x in nodes):
        return False
    last = block.end_lineno or 0
    inside, outside = set[str](), set(code.co_freevars)
    for inner in (x for x in code.co_consts if isinstance(x, CodeType) and not x.co_name.endswith("comp>")):
        (inside if block.lineno < inner.co_firstlineno <= last else outside).update(inner.co_freevars)
    later = {
        x.id
        for x in own_nodes(*function.body)
        if isinstance(x, ast.Name) and type(x.ctx) is ast.Store and x.lineno > last
    }
    return not (assigned & outside or inside & later or any(isinstance(x, ast.Nonlocal) for x in ast.walk(function)))


@functools.lru_cache(maxsize=256)
def _twin(key: Identity, offset: int, line: int) -> _Twin | None:
    """For the block whose context manager the instruction at `offset` enters."""
    code, file, space, key.space = key.code, key.code.co_filename, key.space, {}
    if is_twin(code) or is_library(space):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(file, space)))
            flags = (code.co_flags & __future__.annotations.compiler_flag) | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            fresh = compile(tree, file, "exec", flags, dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    block, around = next(_statement(tree, line), (None, ()))
    if block is None or (around and not isinstance(around[-1], _FUNCTIONS)):
        return None
    lines, assigned = range(block.body[0].lineno, (block.end_lineno or 0) + 1), bound_names(*block.body)
    rest = (x for x in dis.get_instructions(code) if x.offset > offset)
    head = itertools.takewhile(lambda x: not (x.positions and x.positions.lineno in lines), rest)
    if any(x.opname in ("BEFORE_WITH", "LOAD_SPECIAL") for x in head):  # another manager would see the exception
        return None
    if spelling(code, lines) != spelling(fresh, lines) or not _can_move(
        block, around[-1] if around else None, code, assigned
    ):
        return None
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} if around else set()
    declarations = [
        kind(sorted(names)) for kind, names in ((ast.Nonlocal, assigned & own), (ast.Global, assigned - own)) if names
    ]
    definition: Any = ast.parse("def _(): ...").body[0]
    definition.name = code.co_name
    definition.body = [*(ast.copy_location(x, block.body[0]) for x in declarations), *block.body]
    source = Source(ast.copy_location(definition, block), around, ())
    like: Any = SimpleNamespace(
        co_freevars=sorted(own), co_filename=file, co_flags=code.co_flags, co_qualname=code.co_qualname
    )
    plain = source.compiled(like)
    return _Twin(
        linked(source.compiled(plain, ControlRewriter(source, plain).body())), lines, frozenset(assigned & own)
    )


class Block:
    """Made in a context manager's `__enter__`, for the frame that calls that."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._twin = _twin(Identity(frame.f_code, frame.f_globals), frame.f_lasti, frame.f_lineno)
        self._failure: BaseException | None = None
        self._tracers = sys.gettrace(), frame.f_trace
        if self._twin:
            frame.f_trace = self._at_line
            sys.settrace(_untraced)

    def _at_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        assert self._twin
        if event != "line" or frame.f_lineno not in self._twin.lines:
            return self._at_line
        code, variables = self._twin.code, frame.f_locals
        cells = {name: CellType(variables[name]) if name in variables else CellType() for name in code.co_freevars}
        sys.call_tracing(self._run, (FunctionType(code, frame.f_globals, closure=tuple(cells.values())),))
        for name in self._twin.assigned.intersection(cells):
            if (value := Cell(cells[name]).get()) is not MISSING:
                variables[name] = present(value)
        _release_overwritten(frame)
        raise _Skipped

    def _run(self, twin: FunctionType) -> None:
        sys.settrace(self._tracers[0])
        trace = current().trace
        trace.depth += 1
        try:
            with_room_if_long(twin, (), {})
            if current().eager and trace.depth == 1:
                write_back()
        except BaseException as failure:
            self._failure = failure
        trace.depth -= 1

    def end(self, failure: BaseException | None, close: Callable[[BaseException | None], None]) -> bool:
        """The whole of `__exit__`. `close` does the manager's own work, given what the block has really raised."""
        if self._twin:
            self._frame.f_trace = self._tracers[1]
            sys.settrace(self._tracers[0])
        is_skipped = isinstance(failure, _Skipped)
        real, self._failure = self._failure if is_skipped else failure, None
        context = real and real.__context__
        try:
            close(real)
            if real and is_skipped:
                raise real
        except BaseException as raised:
            if raised.__context__ is failure and is_skipped:
                raised.__context__ = context if raised is real else real
            if isinstance(raised, Exception):
                trim(raised)
            raise
        if isinstance(real, Exception):
            trim(real)
        return is_skipped


def _release_overwritten(frame: FrameType) -> None:
    """From Python 3.14 a frame keeps each value that is overwritten from outside, in case its stack has borrowed it.

    Between two statements it has not, and a training loop would keep every step's arrays.
    """
    for kept in (x for x in gc.get_referents(frame) if type(x) is tuple) if sys.version_info >= (3, 14) else ():
        words = (ctypes.c_size_t * (FrameType.__basicsize__ // ctypes.sizeof(ctypes.c_size_t))).from_address(id(frame))
        words[list(words).index(id(kept))] = 0
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(kept))


def _untraced(frame: FrameType, event: str, argument: Any) -> None:
    """Turns tracing on, for no frame but the one that asks."""
