"""Questions about a value's type, which get the answer that NumPy's value would give."""

import functools
import sys
import types
import typing
from typing import Any

import numpy as np

from jitgrad.errors import in_library
from jitgrad.follow.calls import callee, follows, holds_traced, used
from jitgrad.follow.identity import require_original
from jitgrad.follow.outside import defined
from jitgrad.follow.snapshots import require_one_type
from jitgrad.graph.symbolic import Symbolic, hint
from jitgrad.interop.standin import StandIn
from jitgrad.trace import ragged
from jitgrad.trace.array import Array, stands_for
from jitgrad.trace.nests import SPARSE_KINDS
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active


def example(x: Any) -> Any:
    """A plain value of the same type, shape and dtype, which takes no memory."""
    if type(x) in (list, tuple) and holds_traced(x):
        return type(x)(map(example, x))
    if not isinstance(x, Operand):
        return hint(x)
    if type(x) is Array and (kind := stands_for(x)) is not np.ndarray:
        return kind(0)
    return np.broadcast_to(np.zeros((), x.dtype), tuple(map(hint, x.shape)))


def type_of(x: Any) -> type:
    if type(x) in SPARSE_KINDS or type(x) is Symbolic:
        return x.__class__
    return x._kind if isinstance(x, StandIn) else stands_for(x) if type(x) is Array else type(x)


def _is_ours(kinds: Any) -> bool:
    if isinstance(kinds, tuple) or typing.get_origin(kinds) in (types.UnionType, typing.Union):
        return any(map(_is_ours, kinds if isinstance(kinds, tuple) else typing.get_args(kinds)))
    return kinds in (Array, Operand, StandIn)


@follows(isinstance)
def _is_instance(original: Any, x: Any, kinds: Any, /) -> bool:
    if not isinstance(x, Array) or (_is_ours(kinds) and isinstance(x, kinds)):
        return isinstance(x, kinds)
    if isinstance(0, kinds) != isinstance(example(x), kinds):
        require_one_type(x)
    return issubclass(x._kind, kinds) if isinstance(x, StandIn) else isinstance(example(x), kinds)


@follows(type)
def _type(original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs:
        require_one_type(args[0])
        return type_of(args[0])
    if len(args) != 3:
        return NotImplemented
    frame = sys._getframe(1)  # a new class belongs to the module that makes it
    while in_library(frame) and frame.f_back:
        frame = frame.f_back
    return defined(type(args[0], args[1], {"__module__": frame.f_globals.get("__name__"), **args[2]}, **kwargs))


def has_attribute(x: Array, name: str) -> bool:
    if isinstance(x, StandIn):
        return hasattr(x._kind, name) or (not name.startswith("_") and hasattr(x, name))
    return hasattr(example(x), name)


@follows(np.isscalar, np.iterable, np.ndim, np.iscomplexobj, np.isrealobj, np.result_type)
@follows(np.can_cast, np.common_type, np.finfo, np.iinfo)
def _on_examples(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*(x if type(x) is np.ndarray else example(used(x, deeply=False)) for x in args), **kwargs)


@follows(np.shape, np.size)
def _of_shape(original: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    """An example has the lengths at hand, where an array may have symbols."""
    if active.scope and active.scope.trace.symbols and holds_traced(a):
        return ragged.traced(original(callee(np.asarray)(a), *args, **kwargs))
    return _on_examples(original, a, *args, **kwargs)


@follows(functools.singledispatch(id).__code__)  # type: ignore[attr-defined]
def _dispatched(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return callee(function.dispatch(type_of(args[0])))(*args, **kwargs) if args else NotImplemented


follows(callable)(lambda original, x, /: callable(x))


@follows(id)
def _identity(original: Any, x: Any, /) -> int:
    require_original(x)
    return id(x)
