"""`solve_ivp` and `odeint`. Their values are SciPy's, since the steps are."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import integrate

from jitgrad.follow.access import item
from jitgrad.graph import build
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.libraries.forms import Original, expect
from jitgrad.libraries.integrate import runge_kutta
from jitgrad.libraries.integrate.events import traced_events, with_events
from jitgrad.libraries.integrate.problem import LEAST_RTOL, Problem
from jitgrad.libraries.integrate.sensitivities import with_gradient
from jitgrad.libraries.integrate.stepping_on_host import at_times, by_odeint, flat_slope
from jitgrad.libraries.solving.closures import FLOAT, Closure, array_of, called, floats_of, shaped, traced_function
from jitgrad.libraries.solving.forms import Arguments, Message, Result, extra_arguments, number_of, refuse, solver
from jitgrad.libraries.solving.host import COUNT, on_host
from jitgrad.trace.array import Array

_METHODS = {name: getattr(integrate, name) for name in ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")}
_NATIVE_OPTIONS = {"rtol", "atol", "max_step", "first_step"}
_ODEINT_TOLERANCE = 1.49012e-8
_REACHED = number_of("The solver successfully reached the end of the integration interval.")
_STALLED = number_of(integrate.OdeSolver.TOO_SMALL_STEP)


def _floats(x: Any) -> Any:
    """Plain values stay plain, so that tests of them need no check in the program."""
    return np.asarray(x, float) if isinstance(x, int | float | np.generic | np.ndarray) else floats_of(x)


def _parts(y: Any) -> Any:
    return np.concatenate([y.real, y.imag], -1)


def _whole(parts: Any) -> Any:
    return complex_of(*np.split(parts, 2, -1))


def _problem(slope: Closure, method: Any, start: Any, times: Any, y0: Any, rtol: Any, atol: Any, max_step: Any) -> Any:
    state, rtol = floats_of(y0)[None], np.maximum(_floats(rtol), LEAST_RTOL).min()
    arrays: Any = map(floats_of, (start, times, state, rtol, np.broadcast_to(_floats(atol), state.shape), max_step))
    return Problem._make([slope.body, method, *arrays, tuple(map(Array, slope.operands))])


class _Steps:
    """Stands for an array with an entry for each step. Their number depends on data, so only the ends can be read."""

    def __init__(self, ends: Any, axis: int) -> None:
        self._ends, self._axis = ends, axis

    @property
    def T(self) -> "_Steps":
        return _Steps(self._ends.T, self._ends.ndim - 1 - self._axis)

    def __getitem__(self, key: Any) -> Any:
        parts, rank = list(key) if isinstance(key, tuple) else [key], self._ends.ndim
        gap = next((i for i, x in enumerate(parts) if x is ...), len(parts))
        parts[gap : gap + 1] = [slice(None)] * (rank - len(parts) + (gap < len(parts)))
        if len(parts) == rank and isinstance(step := parts[self._axis], int | np.integer) and step in (0, -1):
            return self._ends[tuple(parts)]
        if len(parts) != rank or not isinstance(step, slice) or step != slice(None):
            self._refuse()
        ends = self._ends[tuple(parts)]
        return _Steps(ends, self._axis and ends.ndim - 1)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return len(self._ends) if self._axis else self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("solve_ivp", "a use of all its steps", "their number depends on data, so pass t_eval, or read y[:, -1]")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __array__ = __array_ufunc__ = __array_function__ = __neg__ = __abs__ = __pow__ = __bool__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse


def _by_scipy(is_complex: bool, method: Any, slope: Any, start: float, times: Any, y0: Any, options: Any) -> list[Any]:
    function, y0 = (lambda t, y: _whole(slope(t, _parts(y))), _whole(y0)) if is_complex else (slope, y0)

    def run(t_eval: np.ndarray) -> Any:
        return integrate.solve_ivp(function, (start, times[-1]), y0, method, t_eval, **options)

    states, result = at_times(run, start, times, y0)
    counts = result.nfev, result.njev, result.nlu
    return [(_parts(states) if is_complex else states)[:, None], result.success, number_of(result.message), *counts]


def _solved(problem: Problem, options: Arguments, is_complex: bool) -> tuple[Any, Result]:
    """The state at each time, as a row, and what SciPy's result says of the run."""
    message: Any
    counts: list[Any]
    if problem.method in runge_kutta.METHODS:
        states, success, count = runge_kutta.integrated(problem, options.get("first_step"), is_complex)
        message, counts = np.where(success, _REACHED, _STALLED), [count, 0, 0]
    else:
        outputs = [((*problem.times.shape, *problem.state.shape), FLOAT), ((), build.BOOL), *[COUNT] * 4]
        run = functools.partial(_by_scipy, is_complex, problem.method)
        given = flat_slope(problem), problem.start, problem.times, problem.state[0], options
        states, success, message, *counts = on_host("solve_ivp", run, outputs, *given)
    states = with_gradient(problem, states)[:, 0]
    details = Result(success=success, status=success - 1, message=Message(message), t_events=None, y_events=None)
    details.nfev, details.njev, details.nlu = counts
    return _whole(states) if is_complex else states, details


class _DenseOutput:
    """Each call integrates again, with the same steps."""

    def __init__(self, solve: Callable[[Any], Any], start: Any, end: Any) -> None:
        self._solve, self._start, self._end = solve, start, end
        self.t_min, self.t_max = np.minimum(start, end), np.maximum(start, end)

    def __call__(self, t: Any) -> Any:
        times = floats_of(t)
        message = "on traced arrays, the dense output of solve_ivp cannot be read outside t_span"
        expect((times >= self.t_min) & (times <= self.t_max), message)
        if not times.shape:
            return self._solve(times[None])[0][0]
        order = np.argsort(np.where(self._end < self._start, -times, times))
        return self._solve(times[order])[0][np.argsort(order)].T


def _check_options(method: Any, options: Arguments, span: Any, size: int) -> None:
    """SciPy checks them for the methods that it runs."""
    if extraneous := ", ".join(f"`{name}`" for name in options if name not in _NATIVE_OPTIONS):
        warnings.warn(f"The following arguments have no effect for a chosen solver: {extraneous}.", stacklevel=1)
    atol = _floats(options.get("atol", 0))
    expect(atol.shape in ((), (size,)), "`atol` has wrong shape.")
    expect(atol >= 0, "`atol` must be positive.")
    expect(_floats(options.get("max_step", 1)) > 0, "`max_step` must be positive.")
    if options.get("first_step") is not None:
        step = _floats(options["first_step"])
        expect((step > 0) & (step <= span), "`first_step` must be positive, and within the bounds.")
        options["first_step"] = floats_of(step)


def _check_times(times: Any, start: Any, end: Any) -> None:
    expect(times.ndim == 1, "`t_eval` must be 1-dimensional.")
    is_within = (times >= np.minimum(start, end)) & (times <= np.maximum(start, end))
    expect(is_within, "Values in `t_eval` are not within `t_span`.")
    expect((np.sign(end - start) * np.diff(times) > 0) | (end == start), "Values in `t_eval` are not properly sorted.")


@solver(integrate.solve_ivp)
def _solve_ivp(original: Original, given: Arguments) -> Result:
    name, function, y0 = "solve_ivp", given.pop("fun"), array_of(given.pop("y0"))
    events = given.pop("events", None)
    args = () if (args := given.pop("args", None)) is None else tuple(args)
    method, t_eval = given.pop("method", "RK45"), given.pop("t_eval", None)
    method, is_dense, is_vectorized = (
        _METHODS.get(method, method),
        given.pop("dense_output", 0),
        given.pop("vectorized", 0),
    )
    (start, end), is_complex = map(_floats, given.pop("t_span")), y0.dtype.kind == "c"
    is_known = isinstance(method, type) and issubclass(method, integrate.OdeSolver)
    expect(is_known, f"`method` must be one of {', '.join(_METHODS)}, or an OdeSolver class.")
    expect(y0.ndim == 1, "`y0` must be 1-dimensional.")
    if np.ndim(given.get("rtol", 0)) and method in runge_kutta.METHODS:
        refuse(name, "an array for rtol")
    if method in runge_kutta.METHODS:
        _check_options(method, given, abs(end - start), y0.size)
        expect(np.isfinite(y0), "All components of the initial state `y0` must be finite.")
    elif callable(jac := given.get("jac")):
        if is_complex:
            refuse(name, "jac for a complex state")
        given["jac"] = traced_function(name, lambda t, y: [called(jac, t, y, *args)], (), y0.shape)

    def slope(t: Array, state: Array) -> list[Array]:
        y = _whole(state[0]) if is_complex else state[0]
        rates = called(function, t, y[:, None] if is_vectorized else y, *args)
        rates = shaped(rates if rates.shape else np.broadcast_to(rates, y.shape), y.shape, name)
        return [(_parts(rates) if is_complex else rates)[None]]

    first, atol = _parts(y0) if is_complex else y0, _floats(given.get("atol", 1e-6))
    closure = traced_function(name, slope, (), (1, first.size))
    tolerances = given.get("rtol", 1e-3), np.tile(atol, 2) if is_complex and atol.ndim else atol

    def solve(times: Any, end: Any) -> tuple[Any, Result]:
        problem = _problem(
            closure, method, start, np.append(times, end), first, *tolerances, given.get("max_step", np.inf)
        )
        return _solved(problem, given, is_complex)

    if (times := np.zeros(0) if t_eval is None else _floats(t_eval)).size or times.ndim != 1:
        _check_times(times, start, end)
    if events is None:
        (states, result), reached = solve(times, end), len(times)
    elif is_complex:
        refuse(name, "events for a complex state")
    else:
        run = flat_slope(_problem(closure, method, start, end, first, *tolerances, np.inf)), (start, end), y0, times
        result, end, states, reached = with_events(
            traced_events(events, args, y0.size), lambda *xs: solve(*xs)[0], *run, given | {"method": method}
        )
    if t_eval is None:
        ends = np.stack([floats_of(start), np.where(result.success, end, np.nan)])
        result.t, result.y = _Steps(ends, 0), _Steps(np.stack([y0, states[0]], 1), 1)
    else:
        result.t, result.y = item(times.copy(), slice(reached)), states[:reached].T
    result.sol = _DenseOutput(lambda times: solve(times, end), start, end) if is_dense else None
    return result


def _odeint(slope: Any, y0: np.ndarray, times: np.ndarray, options: Arguments) -> list[Any]:
    states, message = by_odeint(slope, y0, times, options)
    return [states[:, None], number_of(message)]


@solver(integrate.odeint)
def _odeint_form(original: Original, given: Arguments) -> Any:
    name, function, args = "odeint", given.pop("func"), extra_arguments(given)
    y0, times = np.atleast_1d(floats_of(given.pop("y0"))), _floats(given.pop("t")).ravel()
    is_full, order = given.pop("full_output", False), 1 if given.get("tfirst") else -1
    expect(y0.ndim == 1, "Initial condition y0 must be one-dimensional.")

    def slope(t: Array, state: Array) -> list[Array]:
        return [shaped(called(function, *(t, state[0])[::order], *args), state.shape, name)]

    closure = traced_function(name, slope, (), (1, y0.size))
    if (jacobian := given.get("Dfun")) is not None:
        given["Dfun"] = traced_function(name, lambda t, y: [called(jacobian, *(t, y)[::order], *args)], (), y0.shape)
    rtol, atol = [_ODEINT_TOLERANCE if given.get(key) is None else given[key] for key in ("rtol", "atol")]
    longest = _floats(given.get("hmax", 0))
    problem = _problem(
        closure, integrate.LSODA, times[0], times, y0, rtol, atol, np.where(longest > 0, longest, np.inf)
    )
    outputs = [((len(times), 1, y0.size), FLOAT), COUNT]
    states, message = on_host(name, _odeint, outputs, flat_slope(problem), y0, times, given | {"tfirst": True})
    states = with_gradient(problem, states)[:, 0]
    return (states, Result(message=Message(message))) if is_full else states
