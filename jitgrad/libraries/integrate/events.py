"""The events of `solve_ivp`. SciPy finds them on the host, and each time is then a root of `event(t, y(t))`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate

from jitgrad.follow import hooks
from jitgrad.graph import build
from jitgrad.libraries.optimize.implicit import solution
from jitgrad.libraries.solving.closures import FLOAT, Closure, applied, called, closed, shaped, traced_function
from jitgrad.libraries.solving.forms import Arguments, Message, Result, number_of
from jitgrad.libraries.solving.host import COUNT, on_host
from jitgrad.trace.array import Array, lift
from jitgrad.trace.stable import surrogate

Solve = Callable[[Any, Any], Any]  # the states, as rows, at some times and then at the time where it ends


class Event(NamedTuple):
    function: Any
    terminal: Any
    direction: Any


def traced_events(events: Any, args: tuple[Any, ...], size: int) -> list[Event]:
    def traced(event: Any) -> Event:
        function = traced_function(
            "solve_ivp", lambda t, y: [shaped(called(event, t, y, *args), (), "solve_ivp")], (), (size,)
        )
        return Event(function, *(hooks.callee(getattr)(event, name, 0) for name in Event._fields[1:]))

    return list(map(traced, [events] if callable(events) else hooks.callee(list)(events)))


def _run(slope: Any, span: Any, y0: np.ndarray, events: list[Event], options: Arguments) -> Any:
    functions = [functools.partial(event.function) for event in events]
    for function, event in zip(functions, events):
        vars(function).update(terminal=event.terminal, direction=event.direction)
    return integrate.solve_ivp(slope, span, y0, events=functions, dense_output=True, **options)


def _counts(*given: Any) -> list[int]:
    """Which event has ended the run, or -1, and how often each has occurred."""
    run = _run(*given)
    last = (i for i, times in enumerate(run.t_events) if run.status == 1 and run.t[-1] in times)
    return [next(last, -1), *map(len, run.t_events)]


def _values(times: np.ndarray, *given: Any) -> list[Any]:
    run, size = _run(*given), len(given[2])
    is_reached = abs(times - run.t[0]) <= abs(run.t[-1] - run.t[0])
    states = np.full((len(times) + 1, size), np.nan)
    states[-1] = run.y[:, -1]
    if is_reached.any():
        states[:-1][is_reached] = run.sol(times[is_reached]).T
    details = run.success, run.status, number_of(run.message), run.nfev, run.njev, run.nlu
    return [states, is_reached.sum(), *details, *run.t_events, *(y.reshape(-1, size) for y in run.y_events)]


def _occurrences(times: Array, event: Closure, solve: Solve, slack: Any) -> Array:
    """The times, with their gradient."""

    def residuals(t: Any) -> Any:
        states = solve(Array(t)[:-1], Array(t)[-1])
        return [lift(np.stack([Array(event(lift(now), lift(y))[0]) for now, y in zip(Array(t), states)]))]

    body, operands = closed(residuals, times.shape)
    return solution(times, True, slack, lambda inputs: applied(body, inputs)[0], operands)


def with_events(
    events: list[Event], solve: Solve, slope: Closure, span: Any, y0: Array, times: Any, options: Arguments
) -> tuple[Result, Any, Any, Any]:
    """The result but for `t` and `y`; the time where it ends; the states, as `solve` has them; and how many of the
    `times` were reached. A trace holds for the calls that have as many events of each kind."""
    given, size, slack = (slope, span, y0, events, options), y0.size, 1e-4 + 100 * options.get("rtol", 1e-3)
    last, *counts = map(int, on_host("solve_ivp", _counts, [COUNT] * (len(events) + 1), *given))
    outputs = [((len(times) + 1, size), FLOAT), COUNT, ((), build.BOOL), *[COUNT] * 5]
    outputs += [((count, *shape), FLOAT) for shape in ((), (size,)) for count in counts]
    states, reached, success, status, message, nfev, njev, nlu, *found = on_host(
        "solve_ivp", _values, outputs, times, *given
    )
    result = Result(success=success, status=status, message=Message(message), nfev=nfev, njev=njev, nlu=nlu)
    result.t_events, result.y_events = [], []
    for event, t, y in zip(events, found, found[len(events) :]):
        t = _occurrences(t, event.function, solve, slack) if t.size else t
        result.t_events.append(t)
        result.y_events.append(surrogate(y, solve(t[:-1], t[-1])) if t.size else t)
    end = span[1] if last < 0 else result.t_events[last][-1]
    within = np.where(np.arange(len(times)) < reached, times, end)
    return result, end, surrogate(states, solve(within, end)), reached
