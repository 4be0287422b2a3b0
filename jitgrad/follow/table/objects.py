"""The functions that stand for Python's syntax, and copies of objects."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow import access, operators, reads, shadows
from jitgrad.follow.calls import callee, follows, follows_kind, special, used
from jitgrad.follow.staleness import stale_arrays
from jitgrad.follow.table.type_tests import has_attribute
from jitgrad.trace.array import Array
from jitgrad.trace.journal import MISSING, made
from jitgrad.trace.kinds import is_subclassed
from jitgrad.trace.scope import active

_SYNTAX: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": hook for name, hook in (operators.BINARY | operators.UNARY).items()},
    **{f"__i{name}__": hook for name, hook in operators.IN_PLACE.items()},
    **{"getitem": access.item, "setitem": access.store_item, "delitem": access.store_item},
    **{name: getattr(operators, name) for name in ("not_", "truth", "is_", "is_not")},
    "contains": lambda container, x: operators.is_in(x, container),
    "iconcat": operators.IN_PLACE["add"],
    "abs": lambda x: callee(abs)(x),
}
for _name, _hook in _SYNTAX.items():
    follows(getattr(operator, _name))(functools.partial(lambda hook, original, *args: hook(*args), _hook))

follows(setattr, delattr)(lambda original, *args: access.store_attribute(*args))


@follows(getattr)
def _attribute(original: Any, owner: Any, name: str, /, *default: Any) -> Any:
    if default and isinstance(owner, Array) and not has_attribute(owner, name):
        return default[0]
    try:
        return access.attribute(owner, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@follows(hasattr)
def _has_attribute(original: Any, owner: Any, name: str, /) -> bool:
    if type(owner) is np.ndarray:
        return hasattr(owner, name)
    return (
        has_attribute(owner, name)
        if isinstance(owner, Array)
        else _attribute(getattr, owner, name, MISSING) is not MISSING
    )


@follows_kind(operator.itemgetter, operator.attrgetter)
def _parts(getter: Any, owner: Any, /) -> Any:
    keys = getter.__reduce__()[1]
    if type(getter) is operator.itemgetter:
        found = [access.item(owner, key) for key in keys]
    else:
        found = [functools.reduce(access.attribute, key.split("."), owner) for key in keys]
    return tuple(found) if len(found) > 1 else found[0]


@follows_kind(operator.methodcaller)
def _method_call(caller: Any, owner: Any, /) -> Any:
    make, args = caller.__reduce__()  # with keywords, `make` is a partial that holds the name
    given = [*getattr(make, "args", []), *args]
    return callee(access.attribute(owner, given[0]))(*given[1:], **getattr(make, "keywords", {}))


@follows(copy.copy)
def _shallow_copy(original: Any, x: Any) -> Any:
    if method := special(x, "__copy__"):
        return method()
    if is_subclassed(x):
        return callee(x.copy)()
    reads.copied(x)
    x = used(x, deeply=False)
    if type(x) is Array:
        return np.copy(x) if x.shape else copy.copy(x)
    return x if (result := copy.copy(x)) is x else made(result)


@follows(copy.deepcopy)
def _deep_copy(original: Any, x: Any, memo: dict[int, Any] | None = None) -> Any:
    if active.scope is None:
        return NotImplemented
    x, memo = used(x, deeply=False), {} if memo is None else memo
    reads.walk(x)
    stale = stale_arrays(x)
    if any(array.dtype.names for array in stale):
        return NotImplemented
    memo.update({id(array): _shallow_copy(copy.copy, array) for array in stale if id(array) not in memo})
    result = original(x, memo)
    for key, new in memo.items() if not active.scope.eager else ():
        if key not in (id(new), id(memo)):
            shadows.note_new(new) if isinstance(new, np.ndarray) and new.base is None else made(new)
    return result


@follows(dataclasses.replace)
def _replaced(original: Any, record: Any, /, **changes: Any) -> Any:
    fields = dataclasses.fields(record)
    if not changes.keys() <= {x.name for x in fields if x.init}:
        return NotImplemented
    return callee(type(record))(**{x.name: access.attribute(record, x.name) for x in fields if x.init} | changes)
