"""All that a twin's code calls, under the names that `syntax` and `control_syntax` write."""

# ruff: noqa: F401

from typing import Any

from jitgrad.errors import TraceError, error
from jitgrad.follow.access import Target, Updated, attribute, cell_of, item, iterated, module
from jitgrad.follow.branches import Frame, chosen, fork, unless_raising
from jitgrad.follow.calls import callee, holds_traced, used
from jitgrad.follow.constructs import caught, survived
from jitgrad.follow.loops import Collector, collected, steps
from jitgrad.follow.operators import BINARY, IN_PLACE, UNARY, is_, is_in, is_not, is_not_in, not_, truth
from jitgrad.follow.sequences import sequence_callee
from jitgrad.trace.journal import made

globals().update(BINARY | UNARY | {f"i{name}": function for name, function in IN_PLACE.items()})


def matched(subject: Any, has_classes: bool) -> Any:
    """The subject of a `match`, whose patterns have no hooks."""
    if has_classes and holds_traced(subject):
        raise error(TraceError, "a class pattern cannot match a traced value: test it with isinstance")
    return used(subject)
