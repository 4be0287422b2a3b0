"""`grad` and its relatives."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import Parts, pullback
from jitgrad.autodiff.linear import filled
from jitgrad.autodiff.wrapping import transform
from jitgrad.errors import error
from jitgrad.follow import followed
from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node, describe
from jitgrad.interop import like
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.eager import scoped
from jitgrad.trace.holder import Holder, with_parameters
from jitgrad.trace.inputs import flatten, host_array, is_array
from jitgrad.trace.nests import Structure
from jitgrad.trace.operand import Operand, is_weak
from jitgrad.trace.scope import Reads, active, current, replayed, watching
from jitgrad.trace.variable import Variable

_STATE = (Variable, Holder)  # which stand for themselves


@scoped
def stop_gradient(x: Any) -> Any:
    """The same value, or nest of values, with no gradient through it."""
    leaves, structure = flatten(x)
    if any(isinstance(leaf, Holder) for leaf in leaves):
        raise error(TypeError, "stop_gradient takes arrays: stop a Module's output, or call its requires_grad_(False)")
    arrays = map(as_array, leaves)
    return structure.unflatten([Array(build.marker("stop_gradient", lift(y)), weak=y.weak) for y in arrays])


def split_aux(output: Any, has_aux: bool, first: str) -> tuple[Any, Any]:
    """What is to be differentiated, and the rest or None."""
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise error(TypeError, f"with has_aux=True the function must return a pair ({first}, aux)")
    return output if has_aux else (output, None)


def loss_and_aux(output: Any, has_aux: bool) -> tuple[Array, Any]:
    loss, aux = split_aux(output, has_aux, "loss")
    if not (is_array(loss) or isinstance(loss, float | int | complex)):
        advice = ": pass has_aux=True to return more" if isinstance(loss, tuple) else ""
        raise error(TypeError, f"the function must return a scalar to differentiate, not {type(loss).__name__}{advice}")
    return scalar_loss(as_array(loss)), aux


def scalar_loss(loss: Array) -> Array:
    """An array of one element counts, such as `r.T @ r` for a column `r`."""
    if (loss.shape and loss.size != 1) or loss.dtype.kind != "f":
        found = describe(loss.shape, loss.dtype) + ": return its .real" * (loss.dtype.kind == "c")
        raise error(TypeError, f"the loss must be a floating-point scalar, not {found}\n  made at {loss.node.line}")
    return loss.reshape(()) if loss.shape else loss


def require_floating(x: Operand, name: str) -> None:
    if x.dtype.kind not in "fc":
        advice = "write 3.0 for 3, or cast it with .astype(float)"
        raise error(TypeError, f"{name} has dtype {x.dtype}, but only floating-point values have gradients: {advice}")


def source_nodes(sources: Sequence[Node | Variable], reads: Reads) -> tuple[Sequence[int], Nodes]:
    """The nodes that stand for the sources, after the place of each one's source. A Variable has one for each value."""
    nodes = [x for x in sources if isinstance(x, Node)]
    if len(nodes) == len(sources):
        return range(len(nodes)), nodes
    read: dict[Variable, list[Node]] = {}
    for (variable, _), node in reads.items():
        read.setdefault(variable, []).append(node)
    pairs = [(i, node) for i, x in enumerate(sources) for node in ([x] if isinstance(x, Node) else read.get(x, ()))]
    return [i for i, _ in pairs], [node for _, node in pairs]


def totals(parts: Parts, places: Sequence[int], count: int) -> Parts:
    """The gradient of each source, from those of its nodes."""
    found: list[Node | None] = [None] * count
    for i, part in zip(places, parts):
        earlier = found[i]
        found[i] = build.elementwise("add", earlier, part) if earlier and part else earlier or part
    return found


def _pulled_back(y: Node, seed: Node | None, oldest: int, places: Sequence[int], count: int, *nodes: Node) -> Parts:
    return totals(pullback([y], [seed or build.constant(1, y.dtype)], nodes, oldest=oldest), places, count)


def source_gradients(
    y: Node, seed: Node | None, sources: Sequence[Node | Variable], reads: Reads, oldest: int = 0
) -> Parts:
    """The gradient of each source, or None if `y` does not depend on it. With no seed, `y` is a scalar."""
    scope = current()
    if not scope.trace.eager:
        scope.trace.losses += [y] if scope.parent is None else []
    elif active.nans:
        active.nans.check(scope, [y])
    places, nodes = source_nodes(sources, reads)
    return replayed(_pulled_back, y, seed, oldest, places, len(sources), *nodes)


def nodes_or_variables(sources: Iterable[Any]) -> list[Node | Variable]:
    return [x.node if isinstance(x, Array) else x for x in sources]


def as_source(x: Any) -> Array:
    return Array(build.marker("identity", lift(x)), is_weak(x), shared=True)


def _identities(*leaves: Any) -> list[Array]:
    return list(map(as_source, leaves))


def as_sources(leaves: list[Any], name: Callable[[int], str]) -> list[Any]:
    """What stands for each leaf that is differentiated. A node of its own keeps nested gradients apart."""
    arrays = [host_array(x) if type(x) is list else x for x in leaves if not isinstance(x, _STATE)]
    made, sources = iter(current().trace.call(_identities, arrays, {}, np.asarray)), []
    for i, x in enumerate(leaves):
        sources.append(source := x if isinstance(x, _STATE) else like(x, next(made)))
        if not isinstance(source, Holder) and source.dtype.kind not in "fc":
            require_floating(source, name(i))
    return sources


def with_sources(args: Sequence[Any], positions: Sequence[int]) -> tuple[list[Any], list[Any], Structure]:
    """The arguments, with each leaf of the differentiated ones replaced by what stands for it.

    The leaves and the structure are those of the tuple of gradients.
    """
    for position in positions:
        if not -len(args) <= position < len(args):
            raise error(TypeError, f"argnums has {position}, but the call has {len(args)} positional arguments")
    leaves, structure = flatten(tuple(map(args.__getitem__, positions)))
    trace = current().trace
    trace.borrowed = trace.borrowed or []
    sources = as_sources(leaves, lambda i: f"argument {positions[structure.paths()[i][0]]}")
    trace.origins.append((sources, leaves))
    arguments = list(args)
    for position, nest in zip(positions, structure.unflatten(sources)):
        arguments[position] = nest
    if {*map(type, sources)} == {Array} and len({i % len(args) for i in positions}) == len(positions):
        return arguments, sources, structure
    return arguments, *flatten(with_parameters(tuple(map(arguments.__getitem__, positions))))


@transform
def value_and_grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that gives the scalar `function`'s value and its gradient for the arguments `argnums`.

    An argument may be a nest of arrays or Variables, and its gradient has the same structure. A Module's gradient is
    a dict, by name, for its trainable parameters. With `has_aux`, `function` returns `(loss, aux)` and the result is
    `((loss, aux), gradient)`. Outside `jit` it runs eagerly.
    """
    return _differentiated(function, argnums, has_aux, with_value=True)


@transform
def grad(function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux` the result is `(gradient, aux)`."""
    return _differentiated(function, argnums, has_aux, with_value=False)


def _differentiated(
    function: Callable[..., Any], argnums: int | tuple[int, ...], has_aux: bool, with_value: bool
) -> Callable[..., Any]:
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(function, updated=())
    @scoped
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        arguments, sources, structure = with_sources(args, positions)
        nodes = nodes_or_variables(sources)  # before the function writes to any
        with watching() as reads:
            loss, aux = loss_and_aux(followed(function)(*arguments, **kwargs), has_aux)
        found = source_gradients(lift(loss), None, nodes, reads)
        gradient = structure.unflatten(map(Array, filled(found, sources)))
        gradient = gradient[0] if isinstance(argnums, int) else gradient
        if with_value:
            return (loss, aux) if has_aux else loss, gradient
        return (gradient, aux) if has_aux else gradient  # eager code computes only what the gradient needs of the loss

    return differentiated


@scoped
def variable_gradients(
    function: Callable[[], Any], variables: Iterable[Variable] | None, has_aux: bool
) -> tuple[Any, list[tuple[Array, Variable]]]:
    """The function's output, and a `(gradient, variable)` pair for each trainable Variable that it depends on."""
    with watching() as reads:
        loss, aux = loss_and_aux(function(), has_aux)
    if variables is None:
        variables = [variable for variable, _ in reads if variable.dtype.kind in "fc"]
    variables = dict.fromkeys(variables)
    current().trace.consulted.update(variables)
    trainable = [variable for variable in variables if variable.trainable]
    for variable in trainable:
        require_floating(variable, "a trainable Variable")
    found = source_gradients(lift(loss), None, trainable, reads)
    return (loss, aux) if has_aux else loss, [(Array(part), x) for part, x in zip(found, trainable) if part]
