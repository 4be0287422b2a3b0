"""All that a twin's code calls, under the names that `syntax` and `control_syntax` write."""

# ruff: noqa: F401

from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow import calls, reads
from jitgrad.follow.access import Updated, cell_of, item, module
from jitgrad.follow.branches import Frame, chosen, fork, unless_raising
from jitgrad.follow.calls import holds_traced, special
from jitgrad.follow.constructs import caught, survived
from jitgrad.follow.eager import attribute, callee, iterated, target
from jitgrad.follow.errstate import errstate
from jitgrad.follow.identity import keyed
from jitgrad.follow.loops import Collector, collected, steps
from jitgrad.follow.operators import BINARY, IN_PLACE, UNARY, is_, is_in, is_not, is_not_in, not_, truth
from jitgrad.follow.outside import defined
from jitgrad.follow.reads import enclosed, imported, named, walk
from jitgrad.follow.sequences import sequence_callee
from jitgrad.follow.text import formatted, joined, made_now
from jitgrad.follow.twins import is_followed_class
from jitgrad.trace.array import Array
from jitgrad.trace.journal import made
from jitgrad.trace.nests import LEAF, flatten_containers
from jitgrad.trace.operand import python_type

globals().update(BINARY | UNARY | {f"i{name}": function for name, function in IN_PLACE.items()})


def stored(owner: Any, name: str, value: Any) -> Any:
    """The value of a `:=` whose variable is global or nonlocal."""
    setattr(owner, name, value)
    return value


class _Manager:
    __slots__ = ("__enter__", "__exit__")

    def __init__(self, *methods: Any) -> None:
        self.__enter__, self.__exit__ = methods


def managed(x: Any) -> Any:
    """What a `with` statement is to enter, so that the methods of a user's class are followed."""
    if type(x) is np.errstate:
        return errstate(x)
    if not is_followed_class(type(x)) or hasattr(type(x), "__aenter__"):
        return x
    methods = [special(x, name, followed_only=False) for name in _Manager.__slots__]
    return _Manager(*methods) if all(methods) else x


def used(x: Any) -> Any:
    """What to hand to syntax that has no hooks."""
    if not isinstance(x, dict):
        reads.walk(x)
    return calls.used(x)


def matched(subject: Any, has_classes: bool, has_bools: bool, patterns: Any) -> Any:
    """The subject of a `match`. Its patterns have no hooks, and name what the closure `patterns` does."""
    if has_classes and holds_traced(subject):
        raise error(TraceError, "a class pattern cannot match a traced value: test it with isinstance")
    reads.walk([subject, patterns])
    leaves, structure = flatten_containers(subject) if has_bools else ([], LEAF)
    if any(type(x) is Array and python_type(x) is bool for x in leaves):  # `case True` tests with `is`
        subject = structure.unflatten([bool(x) if python_type(x) is bool else x for x in leaves])
    return calls.used(subject)
