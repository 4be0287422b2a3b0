"""Python's operators, which may reach methods of the user's classes."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitgrad.follow import reads, shadows, text
from jitgrad.follow.calls import (
    CONTAINERS,
    DIRECT,
    applied,
    callee,
    holds_traced,
    inherited,
    library_form,
    needs_no_hooks,
    special,
    used,
)
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.identity import are_same, has_copied_objects, originals, require_originals
from jitgrad.follow.outside import outside
from jitgrad.follow.twins import is_followed_class
from jitgrad.graph import build
from jitgrad.interop.matrices import Matrix
from jitgrad.trace.array import Array, lift, stands_for
from jitgrad.trace.assumptions import EVERYWHERE, give_up
from jitgrad.trace.journal import Contents, made, note
from jitgrad.trace.kinds import FOREIGN, is_subclassed
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active

Operator = Callable[..., Any]

_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "** or pow()"},
    **{"matmul": "@", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_EQUALITY = ("__eq__", "__ne__")
_SIMPLE = DIRECT - {Array}
_ARRAYS = frozenset({Array, np.ndarray})
_SEQUENCES = (list, tuple, str, bytes, bytearray)  # whose `+` and `*` Python tries last
# These move the items of containers, and look at none. So no array among them is compared at each call.
_JOINS = {(dict, "or", dict), (list, "add", list), (tuple, "add", tuple), (list, "mul", int), (tuple, "mul", int)}


def truth(x: Any, negated: bool = False) -> Any:
    """`bool(x)`, as a traced Python bool if it has no value."""
    if type(x) in _SIMPLE:
        x = bool(x)
    else:
        x, scope = shadows.present(x), active.scope
        if isinstance(x, Operand) and x.size == 1 and scope and not scope.eager and not FOREIGN[type(x)]:
            node = build.reshape(lift(x, build.BOOL), ())
            return Array(build.elementwise("invert", node) if negated else node, weak=True)
        if method := special(x, "__bool__"):
            return truth(method(), negated)
        if not (method := special(x, "__len__")):
            reads.walk(x) if isinstance(x, np.ndarray) else reads.length(x)
        x = bool(method() if method else used(x, deeply=False, is_read=False))
    return x is not negated


def not_(x: Any) -> Any:
    return truth(x, negated=True)


def _overloaded(name: str, a: Any, b: Any) -> Any:
    """Python's rule for which method an operator calls, with each one followed."""
    reflected = f"__{_MIRRORED[name]}__" if name in _MIRRORED else f"__r{name}__"
    attempts = [(a, f"__{name}__", b), (b, reflected, a)]
    if type(a) is type(b):
        attempts = attempts[: 1 + (name in _MIRRORED)]
    elif type(a) in type(b).__mro__:
        is_overridden = getattr(type(b), reflected, None) is not getattr(type(a), reflected, None)
        attempts = attempts[:: -1 if is_overridden or name in _MIRRORED else 1]
    elif isinstance(a, Operand) and (not hasattr(b, "__array__") or getattr(b, "__array_ufunc__", True) is None):
        attempts = attempts[1:] if not a.shape or hasattr(b, "__array_ufunc__") else attempts
    if name in ("eq", "ne") and all(inherited(type(x), y) is vars(object)[y] for x in (a, b) for y in _EQUALITY):
        attempts = []
    for x, method, y in attempts:
        if (bound := special(x, method, followed_only=False)) and (result := bound(y)) is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return truth(are_same(a, b), negated=name == "ne")
    kinds = f"{type(a).__name__!r} and {type(b).__name__!r}"
    if name in _MIRRORED:
        raise TypeError(f"{_SYMBOLS[name]!r} not supported between instances of {kinds}")
    raise TypeError(f"unsupported operand type(s) for {_SYMBOLS[name]}: {kinds}")


def binary(name: str) -> Operator:
    function = getattr(operator, f"__{name}__")

    def operate(a: Any, b: Any) -> Any:
        if type(a) in DIRECT and type(b) in DIRECT and not (type(a) is str and type(b) is Array):
            return function(a, b)
        if (type(a) is Array or type(b) is Array) and type(a) in _ARRAYS and type(b) in _ARRAYS and needs_no_hooks():
            return function(a, b)
        if (
            isinstance(a, str)
            and name in ("add", "mod")
            and (result := text.deferred(function, a, b)) is not NotImplemented
        ):
            return result
        if (is_followed_class(type(a)) or is_followed_class(type(b))) and (
            special(a, f"__{name}__") or not isinstance(a, _SEQUENCES)
        ):
            return _overloaded(name, a, b)
        for x, method, y in ((a, f"__{name}__", b), (b, f"__r{name}__", a)):  # a library's class may have a form
            if (form := library_form(x, method)) and (result := form(y)) is not NotImplemented:
                return result
        if name == "mul" and type(a) is np.ndarray and isinstance(shadows.present(b), Matrix):
            return used(b).__rmul__(used(a))  # NumPy would hand it over as np.multiply
        if isinstance(a, np.ndarray | np.floating) or isinstance(b, np.ndarray | np.floating):
            a, b = (callee(np.array)(x) if type(x) in (list, tuple) and holds_traced(x) else x for x in (a, b))
        return applied(function, (a, b), {}, deeply=(type(a), name, type(b)) not in _JOINS)

    return operate


def in_place(name: str) -> Operator:
    function, plain = getattr(operator, f"__i{name}__"), binary(name)

    def operate(a: Any, b: Any) -> Any:
        if type(a) in DIRECT and type(b) in DIRECT:
            return function(a, b)
        if type(a) is np.ndarray or (is_subclassed(a) and not special(a, f"__i{name}__")):
            target = shadows.writable(a, holds_traced(b))
            result = applied(function, (target, np.asarray(b) if is_subclassed(b) else b), {})
            return a if result is target else result
        if method := special(a, f"__i{name}__"):
            return result if (result := method(b)) is not NotImplemented else plain(a, b)
        if not hasattr(type(a), f"__i{name}__") or (type(a) is Array and is_followed_class(type(b))):
            return plain(a, b)
        if type(a) is list and name == "add" and type(b) in (list, tuple) and outside():
            callee(a.extend)(b)
            return a
        if isinstance(a, CONTAINERS):
            note(Contents(a))
            if type(a) is list and name == "add" and type(b) in (list, tuple):
                return function(a, used(b, deeply=False))
        elif not isinstance(a, Operand):
            require_plain(f"A change in place to a {type(a).__name__}")
        return applied(function, (a, b), {}, deeply=(type(a), name, type(b)) not in _JOINS)

    return operate


def unary(name: str) -> Operator:
    function = getattr(operator, name)

    def operate(x: Any) -> Any:
        if type(x) in DIRECT:
            return function(x)
        return method() if (method := special(x, f"__{name}__")) else applied(function, (x,), {})

    return operate


def is_(a: Any, b: Any) -> Any:
    if a is not b and (scope := active.scope):
        first, second = (stands_for(x) if type(x) is Array else type(x) for x in (a, b))
        if first is second and first in (bool, np.bool_):  # each has just two objects
            return truth(a == b)
        is_traced = Array in (type(a), type(b))
        if scope.trace.rolled and is_traced and (first is second or {type(a), type(b)} <= _ARRAYS):
            give_up(EVERYWHERE, "`is` cannot tell what a loop or branch on traced values has chosen: keep a flag")
    return are_same(a, b) if a is b or type(a) not in _ARRAYS else shadows.present(a) is shadows.present(b)


def is_not(a: Any, b: Any) -> Any:
    return not_(is_(a, b))


def is_in(x: Any, container: Any) -> Any:
    if method := special(container, "__contains__"):
        return truth(method(x))
    if isinstance(x, Operand) and not x.shape and type(container) in (set, frozenset, tuple, list):
        members = list(used(container))
        if members and all(type(y) in DIRECT and not np.ndim(y) for y in members):
            return truth(np.any(np.stack([x == y for y in members])))
    if type(traced := shadows.present(container)) is Array and traced.shape:
        return truth(np.any(traced == used(x)))
    require_originals(x, container.keys() if isinstance(container, dict) else container)
    if isinstance(container, Iterator) and has_copied_objects():
        container = made(originals(used(container)))
    if isinstance(container, dict) and reads.read_item(container, x := text.made_now(x)):
        return x in container
    return applied(operator.contains, (container, x), {})


def is_not_in(x: Any, container: Any) -> Any:
    return not_(is_in(x, container))


BINARY = {name: binary(name) for name in _SYMBOLS}
IN_PLACE = {name: in_place(name) for name in _SYMBOLS if name not in _MIRRORED}
UNARY = {name: unary(name) for name in ("neg", "pos", "invert")}
