"""Runs one of SciPy's solvers from the middle of a program."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.host_calls import host_call
from jitgrad.errors import Line, user_line
from jitgrad.follow.calls import used
from jitgrad.graph import build
from jitgrad.graph.node import Failure, Node
from jitgrad.graph.primitive import Output
from jitgrad.graph.symbolic import Symbolic
from jitgrad.libraries.solving.closures import Closure
from jitgrad.libraries.solving.evaluators import evaluator_of
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.assumptions import checked_by_python
from jitgrad.trace.operand import Operand, is_weak

COUNT: Output = (), build.INDEX
Remake = Callable[[Sequence[np.ndarray]], Any]  # a value, from the plain arrays of the call

_MOST_KEPT = 64
_raised: dict[int, Exception] = {}  # the latest exceptions, by the number that the program has for each
_next_number = itertools.count(1).__next__


class _Raised(Failure):
    """The exception that the solver or the user's function has raised. As a check, a `try` around it can catch it."""

    def exception(self, value: int) -> Exception:
        return _raised[value]


def _number_of(failure: Exception, line: Line) -> int:
    failure.add_note(f"  at {line}")
    _raised[number := _next_number()] = failure
    _raised.pop(number - _MOST_KEPT, None)
    return number


def _bound(closure: Closure, inputs: list[Node]) -> Remake:
    """The function that SciPy calls, with arguments of the shapes that it was traced for."""
    start, stop, count = len(inputs), len(inputs) + len(closure.operands), len(closure.body.results)
    inputs += closure.operands
    evaluator = evaluator_of(closure.body)

    def remake(arrays: Sequence[np.ndarray]) -> Callable[..., Any]:
        operands = arrays[start:stop]

        def function(*args: Any) -> Any:
            results = evaluator.run(*map(np.float64, args), *operands)
            return results[0] if count == 1 else tuple(results[:count])

        return function

    return remake


def _remaker(x: Any, inputs: list[Node]) -> Remake:
    """What is traced in the value joins `inputs`."""
    if isinstance(x, Closure):
        return _bound(x, inputs)
    if isinstance(x := used(x), Node | Operand | Symbolic):
        place, is_number = len(inputs), is_weak(x)
        inputs.append(x if isinstance(x, Node) else lift(x))
        return lambda arrays: arrays[place].item() if is_number else arrays[place][()]
    if isinstance(x, list | tuple):
        parts, make = [_remaker(y, inputs) for y in x], getattr(type(x), "_make", type(x))
        return lambda arrays: make([part(arrays) for part in parts])
    if isinstance(x, dict):
        named = {key: _remaker(y, inputs) for key, y in x.items()}
        return lambda arrays: {key: part(arrays) for key, part in named.items()}
    kept = x.copy() if isinstance(x, np.ndarray) else x
    return lambda arrays: kept


def on_host(name: str, function: Callable[..., Sequence[Any]], outputs: Sequence[Output], *args: Any) -> list[Array]:
    """The results of `function(*args)`, with no gradient. In nests, it gets plain values for nodes and traced arrays,
    and plain functions for closures."""
    inputs: list[Node] = []
    remake, line = _remaker(args, inputs), user_line()

    def call(*arrays: np.ndarray) -> Sequence[Any]:
        try:
            return [0, *function(*remake(arrays))]
        except Exception as failure:
            return [_number_of(failure, line), *[0] * len(outputs)]

    raised, *results = host_call(name, call, inputs, [COUNT, *outputs])[1]
    test = build.cast(raised, build.BOOL), raised, _Raised(Exception, f"{name} raised", line)
    if not checked_by_python(*test):
        require(build.check(*test))
    return list(map(Array, results))
