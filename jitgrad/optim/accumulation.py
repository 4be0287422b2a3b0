"""Gradient accumulation inside a compiled step.

Every call computes the update, and keeps it only if it is due. A branch would have to copy all the state in and out,
and on CUDA wait for the device; a choice for each element stays in the update's own kernel.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.optim.clipping import Pairs
from jitgrad.optim.state import State
from jitgrad.trace.array import as_array
from jitgrad.trace.scope import current
from jitgrad.trace.variable import Variable


def only_if(condition: Any, action: Callable[[], None]) -> None:
    """Runs `action`, and keeps its assignments to Variables only if the traced scalar `condition` is true."""
    scope = current()
    if scope.eager:
        if condition:
            action()
        return
    before, written = dict(scope.state), dict(scope.writes)
    action()
    for variable in [x for x, node in scope.writes.items() if written.get(x) is not node]:
        new = as_array(variable)
        del scope.state[variable]
        if variable in before:
            scope.state[variable] = before[variable]
        variable.assign(np.where(condition, new, variable))


def accumulate(
    state: State,
    batches: int,
    pairs: Pairs,
    prepared: Callable[[Pairs], Pairs],
    update: Callable[[Pairs], None],
    finish: Callable[[], None],
) -> None:
    """Adds the gradients to running sums. On the last of `batches` calls, their means are prepared and applied.

    As in PyTorch, a variable is updated if any of those calls gave it a gradient.
    """

    def total(variable: Variable) -> Variable:
        return state.slot(variable, "accumulated_gradient", variable, 0)

    for gradient, variable in pairs:
        total(variable).assign(total(variable) + gradient)
    state.arrivals.advance(variable for _, variable in pairs)
    state.pending.assign(state.pending + 1)

    def apply() -> None:
        share = 1 / state.pending
        variables = [x for x in state.variables() if state.arrivals.get(x) is not None]
        together = collections.defaultdict(list)
        for pair in prepared([(total(x) * share.astype(x.dtype), x) for x in variables]):
            together[state.arrivals.get(pair[1])].append(pair)
        for arrivals, some in together.items():
            assert arrivals is not None
            if len(some) == len(pairs) == len(variables):  # this very call gave them all a gradient
                update(some)
            else:
                only_if(arrivals > 0, functools.partial(update, some))
            arrivals.assign(0)
        for variable in (*map(total, variables), state.pending):
            variable.assign(0)
        finish()

    only_if(state.pending >= batches, apply)
