"""The functions that make text or keep their results."""

import contextlib
import functools
from typing import Any

from jitgrad.follow import text
from jitgrad.follow.calls import callee, follows, follows_kind, holds_traced
from jitgrad.follow.outside import outside
from jitgrad.trace.guards import is_same
from jitgrad.trace.scope import entered


@follows(str, repr, format, ascii)
def _text(original: Any, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else text.deferred(original, *args)


@follows_kind(type(functools.cache(len)))
def _memoized(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A cache gives the same object until it is cleared. It must not be left with a traced array."""
    found = outside()
    if holds_traced((*args, *kwargs.values())):
        return callee(found.reach(function.__wrapped__) if found else function.__wrapped__)(*args, **kwargs)
    if found is None or not found.has(function):
        return NotImplemented
    with entered(None):
        result = function(*args, **kwargs)

    def holds() -> bool:
        with contextlib.suppress(Exception):  # the next trace raises it, at the user's line
            return is_same(function(*args, **kwargs), result)
        return False

    found.test(function, (args, *kwargs.items()), holds)
    return found.reach(result)
