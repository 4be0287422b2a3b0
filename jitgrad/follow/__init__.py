"""Follows the user's Python, so that NumPy code is traced as it stands.

Each Python function that a trace reaches is run as a twin: its source compiled again, with hooks on calls, operators,
reads, writes, branches and loops. A twin on plain values does what the original does. On traced values its hooks do
what NumPy's protocols cannot: they build arrays from lists, let plain arrays hold traced values, trace both sides of a
branch, and roll loops.
"""

import functools
from collections.abc import Callable
from typing import Any

from jitgrad.follow import hooks, kept, shadows, table, twins  # noqa: F401
from jitgrad.follow.bodies import refusing_effects
from jitgrad.follow.calls import callee, used
from jitgrad.follow.purity import refusing_draws
from jitgrad.trace.scope import active, current

twins.supply(hooks)


__all__ = ["followed", "refusing_draws", "refusing_effects"]


def _called(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The caller has no hooks, so it gets shadows in place of plain arrays."""
    scope = current()
    trace = scope.trace
    trace.depth += 1
    try:
        result = function(*args, **kwargs)
    finally:
        trace.depth -= 1
    if trace.shadows or trace.tables:
        result = used(result)
        if scope.eager and not trace.depth:
            shadows.release()
    return result


def followed(function: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in place of a function of the user's, at this point of a trace or outside any."""
    return functools.partial(_called, callee(function)) if active.scope else function
