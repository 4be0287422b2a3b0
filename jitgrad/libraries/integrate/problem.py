"""An initial value problem, as the integrators and their gradients take it."""

import sys
from typing import Any, NamedTuple

from jitgrad.graph.body import Body
from jitgrad.libraries.solving.closures import applied
from jitgrad.trace.array import Array

LEAST_RTOL = 100 * sys.float_info.epsilon  # SciPy raises a smaller one to this


class Problem(NamedTuple):
    """Its state is a matrix. The first row is the user's `y`, and any others are sensitivities of that."""

    slope: Body  # of the time, the state and the operands
    method: Any  # a subclass of SciPy's `OdeSolver`
    start: Array
    times: Array  # those of the results, in order. The last is where the integration ends
    state: Any
    rtol: Array
    atol: Array  # with the shape of the state
    max_step: Array
    operands: tuple[Array, ...]

    @property
    def arrays(self) -> tuple[Array, ...]:
        return *self[2:-1], *self.operands

    def with_arrays(self, arrays: Any) -> "Problem":
        fields: Any = *arrays[:FIRST_OPERAND], tuple(arrays[FIRST_OPERAND:])
        return Problem(self.slope, self.method, *fields)

    def at(self, time: Array, state: Any) -> Array:
        return Array(applied(self.slope, [x.node for x in (time, state, *self.operands)])[0])


START, TIMES, STATE, FIRST_OPERAND = 0, 1, 2, 6  # places among a problem's arrays
