"""The gradient of the solution of an initial value problem.

Differentiating the steps would leave the error of a derivative unchecked: at an equilibrium, the steps grow long while
the sensitivities still change. So the derivatives solve differential equations of their own, to the same tolerance.

For a few inputs these are the forward sensitivity equations, which give the whole Jacobian. They are a problem like the
first, so they have this gradient in turn. For many inputs they are the adjoint equations, which give `J.T @ c`. With a
seed `v` for that, the gradient for `c` is `J @ v`, and the others are the gradients of `c @ J @ v`.
"""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.batch import mapped
from jitgrad.autodiff.bundles import with_rule
from jitgrad.autodiff.linear import WrongMode, filled, pushforward
from jitgrad.autodiff.loops.replay import placed
from jitgrad.errors import TraceError
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, Risk, spread
from jitgrad.libraries.integrate import runge_kutta, stepping_on_host
from jitgrad.libraries.integrate.problem import FIRST_OPERAND, START, STATE, TIMES, Problem
from jitgrad.libraries.solving.closures import applied, closed, with_sources
from jitgrad.libraries.solving.jumps import Switches
from jitgrad.trace.array import Array, as_array, check, lift
from jitgrad.trace.scope import active
from jitgrad.trace.stable import constant

Parts = Mapping[int, Any]  # an array for some places among those of a problem

# The adjoint equations start afresh at each result, which costs most where Python takes the steps.
MOST_DIRECTIONS = {runge_kutta: 16, stepping_on_host: 32}
_JUMP = (
    "the right-hand side jumps at a time that moves with what is differentiated: "
    "integrate up to the jump and on from it in two calls, or smooth it"
)


def _stepping(problem: Problem) -> Any:
    return runge_kutta if problem.method in runge_kutta.METHODS else stepping_on_host


def _atol(problem: Problem) -> Any:
    """A derivative starts at zero, where a relative tolerance alone cannot be met."""
    return np.where(problem.atol > 0, problem.atol, 1e-6 * problem.rtol)


def _size(x: Any) -> Any:
    """By a large input the derivative is small, and so must the absolute tolerance be."""
    return np.maximum(abs(x), 1)


def _tangents(problem: Problem, directions: Parts) -> Array:
    """The change of the states along each direction, by time and direction. Each input has a stack of directions."""
    count, (rows, width) = len(next(iter(directions.values()))), problem.state.shape
    places = [i for i in directions if i != STATE]

    def change(time: Node, state: Node, tangents: Nodes) -> Nodes:
        moved = [1, *(2 + i - FIRST_OPERAND for i in places)]
        inputs, sources = with_sources([time, state, *(x.node for x in problem.operands)], moved)
        results = applied(problem.slope, inputs)
        return filled(pushforward(results, sources, tangents), results)

    def slope(time: Node, joint: Node) -> Nodes:
        state, tangents = Array(joint)[:rows], Array(joint)[rows:].reshape(count, rows, width)
        given = [Batched(lift(x)) for x in (tangents, *map(directions.get, places))]
        (changes,) = mapped(functools.partial(change, time, state.node), given, count)
        return [
            lift(np.concatenate([problem.at(Array(time), state), Array(spread(changes, count)).reshape(-1, width)]))
        ]

    lengths = [(abs(x) / _size(problem.arrays[i])).reshape(count, -1).max(1) for i, x in directions.items()]
    length = functools.reduce(np.maximum, lengths)
    atol = _atol(problem) * np.where(length > 0, length, 1)[:, None, None]
    first = directions.get(STATE, np.zeros_like(atol))
    body, operands = closed(slope, (), ((1 + count) * rows, width))
    joint = problem._replace(
        slope=body,
        state=np.concatenate([problem.state, first.reshape(-1, width)]),
        atol=constant(np.concatenate([problem.atol, atol.reshape(-1, width)])),
        operands=tuple(map(Array, operands)),
    )
    return with_gradient(joint, _stepping(joint).integrated(joint)[0])[:, rows:].reshape(-1, count, rows, width)


def _by_jacobian(problem: Problem, seeds: Array, places: Sequence[int]) -> Parts:
    inputs = [problem.arrays[i] for i in places]
    *cuts, count = itertools.accumulate(x.size for x in inputs)
    units = zip(places, np.split(np.eye(count), cuts, 1), inputs)
    jacobian = _tangents(problem, {i: as_array(unit.reshape(count, *x.shape).copy()) for i, unit, x in units})
    gradient = (jacobian * seeds[:, None]).sum((0, 2, 3))
    return {i: piece.reshape(x.shape) for i, piece, x in zip(places, np.split(gradient, cuts), inputs)}


def _adjoint_rule(
    problem: Problem, places: Sequence[int], vs: Any, _: Any, *arrays: Array, wanted: Sequence[Risk]
) -> Any:
    moved = [i for i, risk in enumerate(wanted[:-1]) if risk]
    inputs, sources = with_sources([x.node for x in arrays[:-1]], moved)
    directions = {i: v[None] for i, v in zip(places, vs) if v is not None}
    changes = _tangents(problem.with_arrays(list(map(Array, inputs))), directions)[:, 0].node
    parts = dict(zip(moved, pullback([changes], [arrays[-1].node], sources)))
    return placed(parts | {len(arrays) - 1: changes}, len(arrays))


def _adjoint_state(problem: Problem, seeds: Array, places: Sequence[int]) -> Parts:
    places = [i for i in places if i != STATE]

    def rates(time: Any, state: Any, adjoint: Any) -> list[Any]:
        moved = [1, *(2 + i - FIRST_OPERAND for i in places)]
        inputs, sources = with_sources([lift(x) for x in (time, state, *problem.operands)], moved)
        first, *rest = map(Array, filled(pullback(applied(problem.slope, inputs), [lift(-adjoint)], sources), sources))
        return [first, *(x.astype(first.dtype).ravel() for x in rest)]

    length = abs(seeds).max()
    least = _atol(problem).min() * np.where(length > 0, length, 1)
    atol = [least / _size(problem.state), *((least / _size(problem.arrays[i])).ravel() for i in places)]
    found = _stepping(problem).adjoint_state(problem, seeds, rates, atol)
    return {i: x.reshape(problem.arrays[i].shape) for i, x in zip([STATE, *places], found)}


def _by_adjoint(problem: Problem, seeds: Array, places: Sequence[int]) -> Parts:
    if active.transposing:  # forward mode needs only the rule of these gradients
        found: Parts = {i: np.full_like(problem.arrays[i], np.nan) for i in places}
    else:
        found = _adjoint_state(problem, seeds, places)
    rule = functools.partial(_adjoint_rule, _static(problem), places)
    values = [Array(lift(found[i], problem.arrays[i].dtype)) for i in places]
    return dict(zip(places, with_rule(rule, values, [x.node for x in (*problem.arrays, seeds)])))


def _require_no_jump(problem: Problem, places: Sequence[int]) -> None:
    switches = Switches(problem.slope, [0, 1], [1, *(2 + i - FIRST_OPERAND for i in places if i != STATE)])
    if switches:
        test = functools.partial(switches.jumps, fixed=[x.node for x in problem.operands])
        check(_stepping(problem).any_step(problem, test), as_array(0), TraceError, _JUMP)


def _gradients(problem: Problem, seeds: Array, places: Sequence[int]) -> Parts:
    _require_no_jump(problem, places)
    if sum(problem.arrays[i].size for i in places) <= MOST_DIRECTIONS[_stepping(problem)]:
        with contextlib.suppress(WrongMode):
            return _by_jacobian(problem, seeds, places)
    return _by_adjoint(problem, seeds, places)


def _rule(problem: Problem, dys: Any, ys: Any, *arrays: Array, wanted: Sequence[Risk]) -> Any:
    """A later start has the effect of a step back along the slope."""
    problem, (seeds,), (states,) = problem.with_arrays(arrays), dys, ys
    places = [STATE] if wanted[STATE] or wanted[START] else []
    places += [i for i, x in enumerate(arrays) if i >= FIRST_OPERAND and wanted[i] and x.size]
    parts = dict(_gradients(problem, seeds, places)) if places else {}
    if wanted[START]:
        parts[START] = -(parts[STATE] * problem.at(problem.start, problem.state)).sum()
    if wanted[TIMES]:
        given = [Batched(problem.times.node), Batched(states.node)]
        (slopes,) = mapped(lambda x: [problem.at(*map(Array, x)).node], given, len(states))
        parts[TIMES] = (seeds * Array(spread(slopes, len(states)))).sum((1, 2))
    return placed({i: lift(x) for i, x in parts.items()}, len(arrays))


def _static(problem: Problem) -> Problem:
    """A rule may hold no node."""
    return problem.with_arrays([None] * FIRST_OPERAND)


def with_gradient(problem: Problem, states: Array) -> Array:
    """The solution at the problem's times, with its gradient."""
    return with_rule(functools.partial(_rule, _static(problem)), [states], [x.node for x in problem.arrays])[0]
