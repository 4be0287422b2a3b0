"""The other methods. SciPy takes the steps, with our right-hand side and Jacobian.

This has the same functions as `runge_kutta`, for the derivatives. Those are flat vectors here. The Jacobian of the
user's `y` stands for that of every row, which is close enough for the Newton iterations of an implicit method.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate, sparse

from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node
from jitgrad.libraries.integrate.problem import LEAST_RTOL, Problem
from jitgrad.libraries.solving.closures import FLOAT, Closure, closed, jacobians
from jitgrad.libraries.solving.host import on_host
from jitgrad.trace.array import Array, lift

_IMPLICIT = integrate.BDF, integrate.Radau, integrate.LSODA
_LARGEST_DENSE = 100  # states
_MOST_STEPS = 10**6  # of LSODA between two results


def at_times(run: Callable[[np.ndarray], Any], start: float, times: np.ndarray, first: np.ndarray) -> Any:
    """The state at each time, or NaN past a failure; and the result of `run(t_eval)`, which takes no time twice."""
    direction = -1 if times[-1] < start else 1
    distinct, places = np.unique(direction * times, return_inverse=True)
    result, states = run(direction * distinct), np.full((len(distinct), first.size), np.nan, first.dtype)
    if len(result.t):
        states[: len(result.t)] = result.y.T
    states[direction * distinct == start] = first
    return states[places], result


class _Solver(NamedTuple):
    """For a state that starts with `rows` vectors, each of the length of the side of the Jacobian."""

    method: Any
    slope: Any
    jacobian: Any
    rows: int
    rtol: float
    atol: np.ndarray
    max_step: float

    def _block(self, time: float, state: np.ndarray) -> np.ndarray:
        return np.nan_to_num(self.jacobian(time, state), nan=0, posinf=0, neginf=0)  # as a square root's is at zero

    def _matrix(self, time: float, state: np.ndarray) -> Any:
        block = self._block(time, state)
        if state.size > _LARGEST_DENSE and self.method is not integrate.LSODA:
            rest = sparse.csc_array((state.size - self.rows * len(block),) * 2)
            return sparse.block_diag([*[sparse.csc_array(block)] * self.rows, rest], "csc")
        return np.pad(np.kron(np.eye(self.rows), block), (0, state.size - self.rows * len(block)))

    def _bands(self, time: float, state: np.ndarray) -> np.ndarray:
        side = len(block := self._block(time, state))
        bands, (i, j) = np.zeros((2 * side - 1, side)), np.indices(block.shape)
        bands[i - j + side - 1, j] = block
        return np.pad(np.tile(bands, self.rows), [(0, 0), (0, state.size - self.rows * side)])

    def solve_ivp(self, span: Sequence[float], state: np.ndarray, **options: Any) -> Any:
        """SciPy's norm is a mean over all the rows, so one of them could use up the tolerance of all."""
        options |= {"jac": self._matrix} if issubclass(self.method, _IMPLICIT) else {}
        share = self.rows**-0.5
        options |= {"rtol": max(share * self.rtol, LEAST_RTOL), "atol": share * self.atol, "max_step": self.max_step}
        return integrate.solve_ivp(self.slope, span, state, self.method, **options)

    def states(self, start: float, times: np.ndarray, state: np.ndarray, side: int) -> np.ndarray:
        """At each time, or NaN."""
        if not (np.isfinite(state).all() and np.isfinite(self.slope(start, state)).all()):
            return np.full((len(times), state.size), np.nan)
        if self.method is not integrate.LSODA:
            return at_times(lambda x: self.solve_ivp((start, x[-1]), state, t_eval=x), start, times, state)[0]
        options = {"Dfun": self._bands, "ml": side - 1, "mu": side - 1, "tcrit": times[-1:], "mxstep": _MOST_STEPS}
        options |= {"rtol": self.rtol, "atol": self.atol, "hmax": self.max_step if self.max_step < np.inf else 0}
        with warnings.catch_warnings(action="ignore", category=integrate.ODEintWarning):
            return by_odeint(self.slope, state, np.append(start, times), options | {"tfirst": True})[0][1:]


def by_odeint(slope: Any, state: np.ndarray, times: np.ndarray, options: dict[str, Any]) -> tuple[np.ndarray, str]:
    """The states, with NaN past a failure, and the message."""
    states, details = integrate.odeint(slope, state, times, full_output=True, **options)
    if "success" not in details["message"] and times[-1] != times[0]:
        is_short = np.sign(times[-1] - times[0]) * (details["tcur"] - times[1:]) < 0
        states[1 + np.argmax(is_short & (times[1:] != times[0])) :] = np.nan
    return states, details["message"]


def _jacobian(problem: Problem) -> Closure | None:
    """Of the user's `y`, as a function of the time and the flat state."""

    def jacobian(time: Node, flat: Node) -> Nodes:
        state = Array(flat).reshape(problem.state.shape)
        y = build.marker("identity", state[0].node)
        return jacobians(problem.at(Array(time), np.concatenate([Array(y)[None], state[1:]]))[0].node, [y])

    return closed(jacobian, (), (problem.state.size,)) if issubclass(problem.method, _IMPLICIT) else None


def flat_slope(problem: Problem) -> Closure:
    def slope(time: Node, flat: Node) -> Nodes:
        return [lift(problem.at(Array(time), Array(flat).reshape(problem.state.shape)).ravel())]

    return closed(slope, (), (problem.state.size,))


def _solver(problem: Problem) -> _Solver:
    """With traced values, which `on_host` replaces."""
    limits: Any = problem.rtol, problem.atol.ravel(), problem.max_step
    return _Solver(problem.method, flat_slope(problem), _jacobian(problem), len(problem.state), *limits)


def _states(solver: _Solver, start: float, times: np.ndarray, state: np.ndarray) -> list[np.ndarray]:
    return [solver.states(start, times, state.ravel(), state.shape[1]).reshape(-1, *state.shape)]


def integrated(problem: Problem) -> list[Array]:
    output = (*problem.times.shape, *problem.state.shape), FLOAT
    return on_host("sensitivities", _states, [output], _solver(problem), problem.start, problem.times, problem.state)


def _any_step(solver: _Solver, test: Any, start: float, end: float, state: np.ndarray) -> list[bool]:
    result = solver.solve_ivp((start, end), state.ravel())
    return [any(test(*a, *b) for a, b in itertools.pairwise(zip(result.t, result.y.T.reshape(-1, *state.shape))))]


def any_step(problem: Problem, test: Callable[[Nodes, Nodes], Any]) -> Array:
    tested = closed(lambda *ends: [test(ends[:2], ends[2:])], *[(), problem.state.shape] * 2)
    given = _solver(problem), tested, problem.start, problem.times[-1], problem.state
    return on_host("search for jumps", _any_step, [((), build.BOOL)], *given)[0]


def _adjoint(forward: _Solver, rates: Any, atol: np.ndarray, start: float, *arrays: np.ndarray) -> list[np.ndarray]:
    (times, state, seeds), total = arrays, np.zeros(atol.size)
    result = forward.solve_ivp((start, times[-1]), state.ravel(), dense_output=True)
    if not result.success:
        return [total + np.nan]
    path = functools.lru_cache(maxsize=4)(result.sol)
    backward = forward._replace(
        slope=lambda t, x: rates(t, path(t), x),
        jacobian=lambda t, x: -forward.jacobian(t, path(t)).T,
        atol=atol,
    )
    for time, earlier, seed in reversed([*zip(times, [start, *times], seeds)]):
        total[: seed.size] += seed.ravel()
        if time != earlier and total.any():
            total = backward.states(time, np.array([earlier]), total, state.shape[1])[0]
    return [total]


def adjoint_state(problem: Problem, seeds: Array, rates: Callable[..., Any], atol: Sequence[Array]) -> list[Any]:
    shape, tolerances = problem.state.shape, np.concatenate([x.ravel() for x in atol])

    def flat_rates(time: Node, state: Node, total: Node) -> Nodes:
        arrays = Array(time), Array(state).reshape(shape), Array(total)[: problem.state.size].reshape(shape)
        return [lift(np.concatenate([x.ravel() for x in rates(*arrays)]))]

    given = (
        _solver(problem),
        closed(flat_rates, (), (problem.state.size,), tolerances.shape),
        tolerances,
        problem.start,
        problem.times,
    )
    (total,) = on_host("adjoint", _adjoint, [(tolerances.shape, FLOAT)], *given, problem.state, seeds)
    pieces = np.split(total, list(itertools.accumulate(x.size for x in atol))[:-1])
    return [piece.reshape(x.shape) for piece, x in zip(pieces, atol)]
