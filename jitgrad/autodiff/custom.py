"""`custom_gradient`: a function that comes with its own backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jitgrad.autodiff.bundles import closed_since, filled, fitted, made_since, with_rule
from jitgrad.errors import Line, TraceError, error, user_line
from jitgrad.graph import build
from jitgrad.graph.body import parameter
from jitgrad.graph.node import Node
from jitgrad.graph.origin import BACKWARD, in_phase
from jitgrad.interop import like
from jitgrad.trace.array import Array, as_array, lift, passes_gradient, require
from jitgrad.trace.inputs import flatten
from jitgrad.trace.operand import Operand, is_weak
from jitgrad.trace.scope import active, current, now, overriding

# From the gradients of the outputs, and any further operands, to one gradient a traced input.
Pullback = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array | None]]


def _pair(output: Any, name: str) -> tuple[Any, Callable[..., Any]]:
    if not (isinstance(output, tuple | list) and len(output) == 2 and callable(output[1])):
        raise error(TypeError, f"{name} has a custom gradient, so it must return a pair (y, backward)")
    return output[0], output[1]


def _per_leaf(returned: Any, args: Any, name: str, line: Line) -> list[Array | None]:
    """What `backward` returned, as one gradient for each traced leaf of the arguments."""
    single = isinstance(returned, tuple | list) and len(returned) == 1
    if len(args) == 1 and (not single or (isinstance(args[0], tuple | list) and len(args[0]) == 1)):
        returned = [returned]
    if not isinstance(returned, tuple | list) or len(returned) != len(args):
        count = len(returned) if isinstance(returned, tuple | list) else 1
        message = f"{name} must return one gradient, or None, for each of {len(args)} arguments, but returned {count}"
        raise error(TypeError, message, line)
    found = []
    for position, (given, argument) in enumerate(zip(returned, args)):
        leaves, structure = flatten(argument)
        try:
            parts = [None] * len(leaves) if given is None else structure.flatten_up_to(given)
        except ValueError:
            message = f"{name} must return a gradient of structure {structure} for argument {position}"
            raise error(TypeError, message, line) from None
        found += [fitted(part, x, name, line) for part, x in zip(parts, leaves) if isinstance(x, Array)]
    return found


def _traced_now(pullback: Pullback, ys: Sequence[Array], name: str) -> tuple[Pullback, list[Node]]:
    """The pullback as a body, which stays right when its node is copied, and the forward values that it reads."""
    scope, start = current(), now()
    dys = [Array(parameter(y.node)) for y in ys]
    parameters, writes, earlier = [dy.node for dy in dys], dict(scope.writes), len(scope.checks)
    with overriding(None):
        parts = pullback(dys, ())
    if scope.writes != writes:
        message = f"{name} cannot assign a Variable in compiled code, a loop or vmap, nor draw random numbers there"
        raise error(TraceError, message)
    checks, scope.checks[earlier:] = scope.checks[earlier:], []
    present = [part is not None for part in parts]
    body, residuals = closed_since(start, parameters, [lift(part) for part in parts if part is not None], checks)
    for node in body.nodes:
        node.line = in_phase(BACKWARD, node.line)

    def applied(dys: Sequence[Array], residuals: Sequence[Array]) -> list[Array | None]:
        results, checks = body.applied([x.node for x in (*dys, *residuals)])
        for node in checks:
            require(node)
        return [Array(results.pop(0)) if there else None for there in present]

    return applied, residuals


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that returns `(y, backward)`, so that it returns `y` and has `backward` as its gradient.

    `backward(dy)` takes a gradient with the structure of `y`, and returns one for each positional argument, with that
    argument's structure, or None. Keywords are options. Whatever is differentiated must come in as a positional
    argument: a gradient that would go to a Variable or an array from anywhere else is an error.
    """
    name = getattr(function, "__name__", "the function")

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if active.scope is None:
            return _pair(function(*args, **options), name)[0]
        line, label = user_line(), f"the backward function of {name}"
        leaves, structure = flatten(args)
        leaves = [
            like(x, Array(build.marker("identity", lift(x)), weak=is_weak(x), shared=True))
            if isinstance(x, Operand)
            else x
            for x in leaves
        ]
        inputs, start = [x.node for x in leaves if isinstance(x, Array)], now()
        output, backward = _pair(function(*structure.unflatten(leaves), **options), name)
        outputs, shape = flatten(output)
        ys = list(map(as_array, outputs))
        hidden = [x for x in made_since(start, [lift(y) for y in ys], passes_gradient)[1] if x not in inputs]

        def direct(dys: Sequence[Array], residuals: Sequence[Array]) -> list[Array | None]:
            return _per_leaf(backward(shape.unflatten(dys)), structure.unflatten(leaves), label, line)

        pullback, residuals = (direct, []) if current().eager else _traced_now(direct, ys, label)
        given, kept = len(inputs), len(inputs) + len(hidden)

        def rule(dys: Any, ys: Any, *operands: Array, wanted: Sequence[bool]) -> tuple[Any, ...]:
            if any(wanted[given:kept]):
                advice = "pass it as a positional argument, or wrap it in jg.stop_gradient"
                message = f"{name} has a custom gradient, but uses a differentiated value or Variable from outside"
                raise error(TraceError, f"{message}: {advice}", line)
            return *pullback(filled(dys, ys), operands[kept:]), *[None] * (len(operands) - given)

        return shape.unflatten(with_rule(rule, ys, [*inputs, *hidden, *residuals]))

    return call
