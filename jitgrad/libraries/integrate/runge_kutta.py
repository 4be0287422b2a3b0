"""SciPy's explicit Runge-Kutta pairs as native loops, with its tables and its choice of steps.

A state is a list of arrays. A step is accepted if each row of each of them meets the tolerance.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import integrate

from jitgrad.autodiff.loops.reverse import adjoint
from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.primitives.stacks import empty_stack, pop, push
from jitgrad.libraries.integrate.problem import Problem
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift
from jitgrad.trace.inputs import flatten

METHODS = integrate.RK45, integrate.RK23

_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0

State = Sequence[Any]
Carry = TypeVar("Carry")


def _nodes(nest: Any) -> Nodes:
    return [lift(x) for x in flatten(nest)[0]]


def _repeated(test: Callable[[Carry], Any], step: Callable[[Carry], Carry], first: Carry) -> Carry:
    def nest(nodes: Nodes) -> Any:
        return flatten(first)[1].unflatten(map(Array, nodes))

    return nest(bodies.while_loop(lambda x: lift(test(nest(x))), lambda x: _nodes(step(nest(x))), _nodes(first)))


def _combined(length: Any, weights: Sequence[float], stages: Sequence[State]) -> State:
    terms = [[length * float(weight) * x for x in stage] for weight, stage in zip(weights, stages) if weight]
    return [functools.reduce(operator.add, each) for each in zip(*terms)]


class _Piece(NamedTuple):
    """What it takes to interpolate the first array of the state over one step."""

    start: Any
    length: Any
    state: Any
    stages: Sequence[Any]  # those that the method's interpolant reads

    def at(self, time: Any, method: Any) -> Any:
        share = (time - self.start) / self.length
        polynomials = [row[::-1].tolist() for row in method.P if row.any()]
        weights = [functools.reduce(lambda total, x: total * share + x, row) for row in polynomials]
        change = functools.reduce(operator.add, map(operator.mul, weights, self.stages))
        return self.state + (time - self.start) * change


class _Progress(NamedTuple):
    time: Any
    state: State
    slope: State
    step: Any  # the length to try next, which is NaN once the integration has failed
    was_rejected: Any
    attempts: Any
    piece: _Piece | None  # of the last attempt


class _Stepper(NamedTuple):
    method: Any
    slope: Callable[[Any, State], State]
    rtol: Any
    atol: State
    max_step: Any
    direction: Any
    magnitude: Callable[[Any], Any] = abs

    def _squared_norm(self, values: State, sizes: State) -> Any:
        ratios = [x / (atol + size * self.rtol) for x, size, atol in zip(values, sizes, self.atol)]
        return functools.reduce(np.maximum, [(x * x).sum(-1).max() / x.shape[-1] for x in ratios])

    def _shortest(self, time: Any) -> Any:
        return 10 * abs(np.nextafter(time, self.direction * np.inf) - time)

    def _first_step(self, time: Any, state: State, slope: State, span: Any) -> Any:
        """The estimate of Hairer, Norsett and Wanner."""
        sizes = list(map(self.magnitude, state))
        size, speed = (np.sqrt(self._squared_norm(x, sizes)) for x in (state, slope))
        trial = np.minimum(np.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed), span)
        ahead = self.slope(
            time + trial * self.direction, [y + trial * self.direction * f for y, f in zip(state, slope)]
        )
        bend = np.sqrt(self._squared_norm([b - a for a, b in zip(slope, ahead)], sizes)) / trial
        fastest = np.where(bend > speed, bend, speed)
        power = 1 / (self.method.error_estimator_order + 1)
        step = np.where(fastest <= 1e-15, np.maximum(1e-6, trial * 1e-3), (0.01 / fastest) ** power)
        return np.minimum(np.minimum(100 * trial, step), span)

    def _piece(self, time: Any, length: Any, state: State, stages: Sequence[State]) -> _Piece:
        return _Piece(time, length, state[0], [x[0] for x, row in zip(stages, self.method.P) if row.any()])

    def begun(self, time: Any, state: State, end: Any, step: Any = None, interpolates: bool = True) -> _Progress:
        slope = self.slope(time, state)
        step = self._first_step(time, state, slope, abs(end - time)) if step is None else step
        piece = self._piece(time, 1.0, state, [[np.zeros_like(state[0])]] * len(self.method.P))
        step = np.minimum(np.maximum(step, self._shortest(time)), self.max_step)
        return _Progress(time, state, slope, step, False, 0, piece if interpolates else None)

    def attempted(self, now: _Progress, end: Any) -> _Progress:
        method, time, state, stages = self.method, now.time, now.state, [now.slope]
        later = time + now.step * self.direction
        later = np.where(self.direction * (later - end) > 0, end, later)
        length = later - time
        for weights, share in [*zip(method.A[1:], method.C[1:]), (method.B, 1.0)]:
            ahead = [y + change for y, change in zip(state, _combined(length, weights, stages))]
            stages.append(self.slope(time + float(share) * length, ahead))
        sizes = [np.maximum(self.magnitude(a), self.magnitude(b)) for a, b in zip(state, ahead)]
        error = self._squared_norm(_combined(length, method.E, stages), sizes)
        accepts, factor = error < 1, _SAFETY * error ** (-0.5 / (method.error_estimator_order + 1))
        longer = abs(length) * np.minimum(factor, np.where(now.was_rejected, 1.0, _MOST_FACTOR))
        shorter = abs(length) * np.where(factor > _LEAST_FACTOR, factor, _LEAST_FACTOR)
        time = np.where(accepts, later, time)
        shortest = self._shortest(time)
        step = np.where(accepts, np.minimum(np.maximum(longer, shortest), self.max_step), shorter)
        return _Progress(
            time,
            [np.where(accepts, new, old) for new, old in zip(ahead, state)],
            [np.where(accepts, new, old) for new, old in zip(stages[-1], now.slope)],
            np.where(step >= shortest, step, np.nan),
            ~accepts,
            now.attempts + 1,
            now.piece and self._piece(now.time, length, state, stages),
        )

    def goes_on(self, now: _Progress, target: Any) -> Any:
        return (self.direction * (target - now.time) > 0) & (now.step > 0)

    def past(self, now: _Progress, target: Any, end: Any) -> _Progress:
        return _repeated(lambda x: self.goes_on(x, target), lambda x: self.attempted(x, end), now)


def _stepper(problem: Problem) -> _Stepper:
    direction = np.where(problem.times[-1] < problem.start, -1.0, 1.0)

    def slope(time: Any, state: State) -> State:
        return [problem.at(time, *state)]

    return _Stepper(problem.method, slope, problem.rtol, [problem.atol], problem.max_step, direction)


def _complex_magnitude(parts: Any) -> Any:
    return np.tile(np.hypot(*np.split(parts, 2, -1)), 2)


def integrated(problem: Problem, first_step: Any = None, is_complex: bool = False) -> tuple[Array, Array, Array]:
    """The state at each time, or NaN past a failure; whether it reached the end; and how often it took the slope.

    A complex state has its real parts and then its imaginary ones.
    """
    stepper, end = _stepper(problem), problem.times[-1]
    if is_complex:
        rtol, atol = problem.rtol / np.sqrt(2), [problem.atol / np.sqrt(2)]
        stepper = stepper._replace(rtol=rtol, atol=atol, magnitude=_complex_magnitude)
    first = stepper.begun(problem.start, [problem.state], end, first_step)
    structure = flatten(first)[1]

    def advance(carries: Nodes, slices: Nodes) -> Nodes:
        target = Array(slices[0])
        now = stepper.past(structure.unflatten(map(Array, carries)), target, end)
        assert now.piece
        return _nodes(
            [now, np.where(stepper.direction * (target - now.time) > 0, np.nan, now.piece.at(target, problem.method))]
        )

    *last, states = map(Array, bodies.scan(advance, _nodes(first), [problem.times.node], len(problem.times), False, 0))
    now = structure.unflatten(last)
    return states, now.time == end, 1 + (first_step is None) + problem.method.n_stages * now.attempts


def any_step(problem: Problem, test: Callable[[Nodes, Nodes], Any]) -> Any:
    """Whether a test of the time and the state at both ends of a step holds for any step."""
    stepper, end = _stepper(problem), problem.times[-1]

    def step(carry: tuple[_Progress, Any]) -> tuple[_Progress, Any]:
        before, after = carry[0], stepper.attempted(carry[0], end)
        return after, Array(test(*(_nodes([x.time, x.state]) for x in (before, after))))

    first = stepper.begun(problem.start, [problem.state], end, interpolates=False)
    return _repeated(lambda x: stepper.goes_on(x[0], end) & ~x[1], step, (first, False))[1]


def _recorded(problem: Problem, stepper: _Stepper) -> tuple[_Progress, list[Array]]:
    """Integrates to the end, and pushes the piece of each step."""
    end = problem.times[-1]
    first = stepper.begun(problem.start, [problem.state], end)

    def step(carry: tuple[_Progress, list[Array]]) -> tuple[_Progress, list[Array]]:
        before, stacks = carry
        now = _repeated(lambda x: (x.time == before.time) & (x.step > 0), lambda x: stepper.attempted(x, end), before)
        return now, [Array(push(stack.node, x)) for stack, x in zip(stacks, _nodes(now.piece))]

    return _repeated(
        lambda x: stepper.goes_on(x[0], end), step, (first, [Array(empty_stack()) for _ in _nodes(first.piece)])
    )


def adjoint_state(problem: Problem, seeds: Array, rates: Callable[..., State], atol: State) -> list[Array]:
    """Integrates the adjoint equations from the end to the start, and adds each time's seed to their first array.

    They have steps of their own, within each of the forward steps. `rates(time, state, adjoint)` are their slopes.
    """
    forward, times = _stepper(problem), problem.times

    def across(piece: _Piece, carry: tuple[Any, Any, State]) -> tuple[Any, Any, State]:
        """Goes back to the start of the piece or to the next time with a seed, whichever comes first."""
        time, number, state = carry
        stepper = forward._replace(
            slope=lambda t, x: rates(t, piece.at(t, problem.method), x[0]), atol=atol, direction=-forward.direction
        )
        place = np.maximum(number, 0)
        is_seeded = (number >= 0) & (forward.direction * (times[place] - piece.start) > 0)
        end = np.where(is_seeded, times[place], piece.start)
        now = stepper.past(stepper.begun(time, state, end, 2 * abs(time - end), False), end, end)
        first, *rest = [np.where(now.time == end, x, np.nan) for x in now.state]
        return end, number - is_seeded, [first + np.where(is_seeded, seeds[place], 0), *rest]

    def run() -> Nodes:
        last, stacks = _recorded(problem, forward)
        likes, structure = flatten(last.piece)

        def step(carry: tuple[Any, list[Array]]) -> tuple[Any, list[Array]]:
            below, values = zip(*(map(Array, pop(x.node, like.node)) for x, like in zip(carry[1], likes)))
            piece = structure.unflatten(values)
            return _repeated(lambda x: x[0] != piece.start, functools.partial(across, piece), carry[0]), list(below)

        succeeded = last.time == times[-1]
        first = np.where(succeeded, last.time, problem.start), len(times) - 1, [np.zeros_like(x) for x in atol]
        _, number, (state, *rest) = _repeated(lambda x: x[0][0] != problem.start, step, (first, stacks))[0]
        at_start = (Array(build.iota(len(times))) <= number)[:, None, None]
        return _nodes([np.where(succeeded, x, np.nan) for x in (state + np.where(at_start, seeds, 0).sum(0), *rest)])

    return list(map(Array, adjoint(bodies.traced(run))))
