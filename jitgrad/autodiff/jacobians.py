"""`vjp` and `jvp`, and the matrices of derivatives, which are those products mapped over a basis."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import Parts, pullback
from jitgrad.autodiff.batch import mapped
from jitgrad.autodiff.linear import WrongMode, filled, pushforward
from jitgrad.autodiff.transforms import grad, nodes_or_variables, source_nodes, split_aux, totals, with_sources
from jitgrad.autodiff.wrapping import transform
from jitgrad.errors import TraceError, error
from jitgrad.follow import followed
from jitgrad.graph import build, masks
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node, describe
from jitgrad.graph.primitive import Batched, spread
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.trace import bodies
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.eager import EagerTrace, eager_trace, scoped, settled
from jitgrad.trace.functions.numbers import raise_if
from jitgrad.trace.inputs import flatten
from jitgrad.trace.scope import Scope, active, current, entered, watching

Function = Callable[..., Any]


class _Linearised:
    """One call of a function, and the products with its Jacobian there. They take and give a node for each leaf."""

    def __init__(self, function: Function, args: Sequence[Any], positions: Sequence[int], has_aux: bool) -> None:
        arguments, leaves, self.input_structure = with_sources(args, positions)
        self.inputs = [build.zeros(x) for x in leaves]  # for their shapes and dtypes
        sources = nodes_or_variables(leaves)
        with watching() as reads:
            output, self.aux = split_aux(followed(function)(*arguments), has_aux, "output")
            outputs, self.output_structure = flatten(output)
            self.outputs = [lift(y) for y in outputs]
        self._places, self._sources = source_nodes(sources, reads)

    def output(self, parts: Parts) -> Any:
        return self.output_structure.unflatten(map(Array, filled(parts, self.outputs)))

    def backward(self, seeds: Parts) -> list[Node]:
        return filled(totals(pullback(self.outputs, seeds, self._sources), self._places, len(self.inputs)), self.inputs)

    def forward(self, tangents: Parts) -> list[Node]:
        return filled(pushforward(self.outputs, self._sources, [tangents[i] for i in self._places]), self.outputs)


def _matching(nest: Any, structure: Any, likes: Nodes, name: str) -> list[Node]:
    """The leaves of a nest that must have the given structure and shapes, in the given dtypes."""
    try:
        leaves = structure.flatten_up_to(nest)
    except ValueError:
        raise error(TypeError, f"the {name} must have the structure {structure}, not {flatten(nest)[1]}") from None
    nodes = [lift(leaf, like.dtype) for leaf, like in zip(leaves, likes)]
    for node, like in zip(nodes, likes):
        if node.shape != like.shape:
            raise error(ValueError, f"a {name} of shape {node.shape} does not fit {describe(like.shape, like.dtype)}")
    return nodes


@contextmanager
def _resumed(scope: Scope) -> Iterator[EagerTrace]:
    """A custom gradient may use the traced arrays of its forward pass, which only their own trace can read."""
    trace = scope.trace
    assert isinstance(trace, EagerTrace)
    rewind, inner = trace.rewinder(), Scope(trace)
    try:
        with entered(inner):
            yield trace
    finally:
        rewind()
        inner.open = False


def _imported(call: _Linearised, scope: Scope, seeds: Nodes) -> list[Node]:
    """The backward pass of an eager scope that has ended, as nodes of the current one."""
    with _resumed(scope) as eager:
        parameters = list(map(build.parameter, seeds))
        trace = bodies.traced(lambda: call.backward(parameters))
        (body,), residuals = bodies.outline(parameters, {}, (trace, trace.results)).closed()
        values = eager.evaluate(residuals)
    gradients, checks = body.applied([*seeds, *map(lift, values)])
    for node in checks:
        require(node)
    return gradients


@scoped
def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `function(*primals)` and its pullback, and then `aux` with `has_aux`.

    The pullback takes a cotangent shaped like the output, and returns a tuple with a gradient for each primal.
    """
    scope = current()
    call = _Linearised(function, primals, range(len(primals)), has_aux)
    if scope.eager:  # the pullback may be called many times, and needs the values on the way
        eager_trace().evaluate(call.outputs)

    def pull(cotangent: Any) -> Any:
        is_own = active.scope is not None and active.scope.trace is scope.trace
        if not (scope.open and (is_own or scope.eager)):
            raise error(TraceError, "a pullback was kept after its trace ended: call it in the same compiled function")
        if active.scope is None:
            with _resumed(scope):
                return settled(pull(cotangent))
        seeds = _matching(cotangent, call.output_structure, call.outputs, "cotangent")
        gradients = call.backward(seeds) if is_own else _imported(call, scope, seeds)
        return call.input_structure.unflatten(map(Array, gradients))

    return call.output(call.outputs), pull, *([call.aux] if has_aux else [])


@scoped
def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `function(*primals)` and its derivative in the direction `tangents`, and then `aux` with `has_aux`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise error(TypeError, "jvp takes a tuple of primals and a tuple of tangents: write jvp(f, (x,), (dx,))")
    call = _Linearised(function, primals, range(len(primals)), has_aux)
    changes = call.forward(_matching(tuple(tangents), call.input_structure, call.inputs, "tangent"))
    return call.output(call.outputs), call.output(changes), *([call.aux] if has_aux else [])


def over_basis(product: Callable[[Parts], Nodes], likes: Nodes, index: int, value: complex = 1) -> list[Node]:
    """The product with each unit vector of one leaf, stacked on a first axis."""
    like = likes[index]

    def one(unit: Nodes) -> Nodes:
        # As a `where`, the vector's zeros stay zero beside an infinite derivative.
        vector = masks.applied(unit[0] if unit else None, build.constant(value, like.dtype, like.shape))
        return product([vector if i == index else None for i in range(len(likes))])

    if like.size == 1:
        return [build.reshape(y, (1, *y.shape)) for y in one([])]
    places = build.iota(like.size)
    units = build.elementwise("equal", build.reshape(places, (like.size, 1)), places)
    basis = Batched(build.reshape(units, (like.size, *like.shape)))
    return [spread(y, like.size) for y in mapped(one, [basis], like.size)]


def _over_parts(product: Callable[[Parts], Nodes], likes: Nodes, index: int) -> list[tuple[Node, ...]]:
    """`over_basis`. For a complex leaf, each result has the products with the imaginary unit vectors too."""
    values = (1, 1j) if likes[index].dtype.kind == "c" else (1,)
    return list(zip(*(over_basis(product, likes, index, value) for value in values)))


def _joined(parts: Sequence[Node], is_reverse: bool) -> Node:
    """A block from the results of `_over_parts`. Between complex values, those must fit one complex derivative."""
    if len(parts) == 1:
        return parts[0]
    first, second = map(Array, parts)
    if first.dtype.kind != "c":
        return complex_of(first, second).node
    if first.size:
        failed = abs(second - 1j * first).max() > math.sqrt(np.finfo(first.dtype).eps) * abs(first).max()
        advice = "use jg.jvp, jg.vjp or jg.hvp, or take the real and imaginary parts as real arguments"
        raise_if(failed, ValueError, f"the function has no complex derivative, as it is not holomorphic: {advice}")
    return build.conjugate(first.node) if is_reverse else first.node


def _blocks(call: _Linearised, mode: str) -> list[list[Node]]:
    """A block of the Jacobian for each output and input, with the elements of the output first."""
    if mode == "reverse":
        rows = (_over_parts(call.backward, call.outputs, j) for j in range(len(call.outputs)))
        return [[_joined(x, True) for x in row] for row in rows]
    columns = [[_joined(y, False) for y in _over_parts(call.forward, call.inputs, i)] for i in range(len(call.inputs))]
    return [
        [_in_precision(build.move_axis(column[j], 0, len(y.shape)), x) for column, x in zip(columns, call.inputs)]
        for j, y in enumerate(call.outputs)
    ]


def _in_precision(block: Node, x: Node) -> Node:
    return build.cast(block, build.complex_dtype(x.dtype) if block.dtype.kind == "c" else x.dtype)


def _cheaper_blocks(call: _Linearised) -> list[list[Node]]:
    if sum(x.size for x in call.inputs) < sum(y.size for y in call.outputs):
        with contextlib.suppress(WrongMode):
            return _blocks(call, "forward")
    return _blocks(call, "reverse")


@transform
def jacobian(
    function: Function, argnums: int | tuple[int, ...] = 0, has_aux: bool = False, mode: str | None = None
) -> Function:
    """Returns a function that gives the derivative of each element of the output by each of the arguments `argnums`.

    A block has the shape `output.shape + argument.shape`. With nests, each leaf of the output's structure holds the
    argument's. `mode` is "forward" or "reverse"; left out, it is the one that needs fewer products. With `has_aux`,
    `function` returns `(output, aux)` and the result is `(jacobian, aux)`.
    """
    if mode not in (None, "forward", "reverse"):
        raise error(ValueError, f'mode must be "forward", "reverse" or None, not {mode!r}')
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @scoped
    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        call = _Linearised(functools.partial(function, **kwargs), args, positions, has_aux)
        for y in call.outputs:
            if y.dtype.kind not in "fc":
                raise error(TypeError, f"only floating-point results have a Jacobian, not {describe(y.shape, y.dtype)}")
        rows = []
        for y, blocks in zip(call.outputs, _blocks(call, mode) if mode else _cheaper_blocks(call)):
            shaped = [Array(build.reshape(block, y.shape + x.shape)) for block, x in zip(blocks, call.inputs)]
            row = call.input_structure.unflatten(shaped)
            rows.append(row[0] if isinstance(argnums, int) else row)
        result = call.output_structure.unflatten(rows)
        return (result, call.aux) if has_aux else result

    return differentiated


@transform
def hessian(function: Function, argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Function:
    """The `jacobian` of the `jacobian`: a block has the shape `output.shape + argument.shape + argument.shape`."""
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)


@transform
def hvp(function: Function) -> Function:
    """Returns `product(x, v, *args)`: the Hessian of the scalar `function(x, *args)` times `v`, a nest like `x`.

    The Hessian is never formed. This is the signature of `hessp` in `scipy.optimize.minimize`.
    """
    gradient = grad(function)

    @scoped
    def product(x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        return jvp(lambda x: gradient(x, *args, **kwargs), (x,), (v,))[1]

    return product
