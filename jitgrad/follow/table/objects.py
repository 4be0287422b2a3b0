"""The functions that stand for Python's syntax, and copies of objects."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow import access, operators
from jitgrad.follow.calls import callee, follows, follows_kind, special, used
from jitgrad.follow.table.type_tests import has_attribute
from jitgrad.trace.array import Array
from jitgrad.trace.journal import MISSING, made

_SYNTAX: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": hook for name, hook in (operators.BINARY | operators.UNARY).items()},
    **{f"__i{name}__": hook for name, hook in operators.IN_PLACE.items()},
    **{"getitem": access.item, "setitem": access.store_item, "delitem": access.store_item},
    **{name: getattr(operators, name) for name in ("not_", "truth", "is_", "is_not")},
    "contains": lambda container, x: operators.is_in(x, container),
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


@follows(copy.copy)
def _shallow_copy(original: Any, x: Any) -> Any:
    if method := special(x, "__copy__"):
        return method()
    x = used(x, deeply=False)
    if type(x) is Array:
        return np.copy(x) if x.shape else copy.copy(x)
    return x if (result := copy.copy(x)) is x else made(result)
