"""`custom_gradient`: a function that comes with its own backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.bundles import as_users_rule, closed_since, fitted, made_since, variable_reads, with_rule
from jitgrad.autodiff.linear import WrongMode
from jitgrad.autodiff.wrapping import transform
from jitgrad.errors import Line, TraceError, error, user_line
from jitgrad.follow import followed
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.origin import BACKWARD, in_phase
from jitgrad.graph.primitive import Risk
from jitgrad.interop import like
from jitgrad.trace.array import Array, as_array, lift, passes_gradient, require
from jitgrad.trace.eager import eager_trace
from jitgrad.trace.inputs import flatten
from jitgrad.trace.operand import Operand, is_weak
from jitgrad.trace.scope import active, current, now, overriding, setting

Gradients = Sequence[Array | None]
# From the gradients of the outputs, and any further operands, to one gradient a traced input.
Pullback = Callable[[Sequence[Array], Sequence[Array]], Gradients]


def _refuse_unseen(label: str, line: Line, dys: Gradients, *arrays: Any, wanted: Sequence[Risk]) -> Gradients:
    if any(wanted[len(dys) :]):
        message = f"{label} takes values with .numpy(), so forward mode and higher derivatives cannot pass through it"
        raise error(WrongMode, f"{message}: write it on the traced arrays", line)
    return *dys, *[None] * (len(wanted) - len(dys))


def guarded(
    backward: Callable[[], Gradients], label: str, line: Line, earlier: Callable[[Nodes], Nodes] | None = None
) -> Gradients:
    """Runs a gradient of the user's. If it takes plain values, the graph cannot see how it depends on them, so to
    differentiate it for those is an error. `earlier` gives such values of the forward pass, from the gradients."""
    trace, unseen = current().trace, list[Node]()
    trace.effects += 1
    with setting(trace, escaped=unseen, in_gradient_rule=True):
        parts = backward()
    given = [part for part in parts if part is not None]
    nodes = [lift(part) for part in given]
    unseen += earlier(nodes) if earlier else ()
    if not (unseen and given):
        return parts
    marked = with_rule(functools.partial(_refuse_unseen, label, line), given, nodes + unseen)
    return [None if part is None else marked.pop(0) for part in parts]


def _may_use_plain_values(backward: Callable[..., Any], gradients: Nodes, start: int) -> bool:
    """Whether `backward` may have used something that the forward pass computed outside the graph."""
    cells = getattr(backward, "__closure__", None) or ()
    held = [*(cell.cell_contents for cell in cells), *(getattr(backward, "__defaults__", None) or ())]
    found, pending = set(), list(gradients)
    for x in pending:
        if x.number >= start and x not in found:
            found.add(x)
            pending += x.primitive.operands(x)
    return any(x.op in ("data", "number") for x in found) or any(isinstance(x, float | np.floating) for x in held)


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


def _from_body(body: Body, present: Sequence[bool], dys: Sequence[Array], residuals: Sequence[Array]) -> Gradients:
    results, checks = body.applied([x.node for x in (*dys, *residuals)], functools.partial(in_phase, BACKWARD))
    for node in checks:
        require(node)
    return [Array(results.pop(0)) if there else None for there in present]


def _traced_now(pullback: Pullback, ys: Sequence[Array], name: str) -> tuple[Pullback, list[Node]]:
    """The pullback as a body, which stays right when its node is copied, and the forward values that it reads."""
    scope, start = current(), now()
    parameters, writes, earlier = [build.parameter(y.node) for y in ys], dict(scope.writes), len(scope.checks)
    with overriding(None):
        parts = pullback(list(map(Array, parameters)), ())
    if scope.writes != writes:
        message = f"{name} cannot assign a Variable in compiled code, a loop or vmap, nor draw random numbers there"
        raise error(TraceError, message)
    checks, scope.checks[earlier:] = scope.checks[earlier:], []
    body, residuals = closed_since(start, parameters, [lift(part) for part in parts if part is not None], checks)
    return functools.partial(_from_body, body, [part is not None for part in parts]), residuals


def _from_trace(index: int, dys: Sequence[Array], residuals: Sequence[Array]) -> Gradients:
    """Eager nodes serve many calls, so each call's own function is kept with its values."""
    return eager_trace().rules[index](dys, residuals)


def _rule(
    pullback: Pullback, given: int, kept: int, name: str, line: Line, dys: Any, ys: Any, *operands: Array, wanted: Any
) -> Gradients:
    if any(wanted[given:kept]):
        advice = "pass it as a positional argument, or wrap it in jg.stop_gradient"
        message = f"{name} has a custom gradient, but uses a differentiated value or Variable from outside"
        raise error(TraceError, f"{message}: {advice}", line)
    return *as_users_rule(lambda seeds: pullback(seeds, operands[kept:]), dys, ys), *[None] * (len(operands) - given)


@transform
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
        escaped: list[Node] = []
        with setting(current().trace, escaped=escaped):
            output, backward = _pair(followed(function)(*structure.unflatten(leaves), **options), name)
        outputs, shape = flatten(output)
        ys = list(map(as_array, outputs))
        is_own = made_since(start, variable_reads())
        own = ancestors(map(lift, ys), lambda x: is_own(x) and passes_gradient(x))
        read = dict.fromkeys([*(x for node in own for x in node.inputs), *map(lift, ys)])
        hidden = [
            x for x in read if not is_own(x) and passes_gradient(x) and x not in inputs and not build.number_in(x)
        ]

        def direct(dys: Sequence[Array], residuals: Sequence[Array]) -> Gradients:
            return guarded(
                lambda: _per_leaf(followed(backward)(shape.unflatten(dys)), structure.unflatten(leaves), label, line),
                label,
                line,
                lambda parts: escaped if escaped and _may_use_plain_values(backward, parts, start) else (),
            )

        pullback: Pullback
        if current().eager:
            pullback, residuals = functools.partial(_from_trace, len(eager_trace().rules)), list[Node]()
            eager_trace().rules.append(direct)
        else:
            pullback, residuals = _traced_now(direct, ys, label)
        rule = functools.partial(_rule, pullback, len(inputs), len(inputs) + len(hidden), name, line)
        return shape.unflatten(with_rule(rule, ys, [*inputs, *hidden, *residuals]))

    return call
