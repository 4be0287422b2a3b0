"""Checks what every pass takes for granted about a graph. The tests switch it on, and nothing else pays for it."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.body import Body
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.primitive import Output

Claims = Iterable[tuple[object, str]]  # what must be true, and the fault if it is not

enabled = False


class InvalidGraph(AssertionError):
    """A fault of jitgrad's own, never of the user's."""


def _view_claims(node: Node, x: Node) -> Claims:
    nothing = np.broadcast_to(False, x.shape)
    yield node.primitive.evaluate(nothing, **node.attributes).shape == node.shape, "has another shape in NumPy"
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    if node.size and (found := node.primitive.restride(strides, x.shape, **node.attributes)):
        ends = [(length - 1) * stride for length, stride in zip(node.shape, found[1], strict=True)]
        low, high = (found[0] + sum(pick(end, 0) for end in ends) for pick in (min, max))
        yield low >= 0 and high < x.size, "reaches outside its input"


def _body_claims(node: Node, name: str, body: Body, output: Callable[[Node], Output]) -> Claims:
    carries, slices = node.attributes.get("carries", len(body.results)), node.attributes.get("slices", 0)
    steps = (node.attributes["length"],) if "length" in node.attributes else ()

    def stacked(nodes: list[Node], stop: int) -> tuple[Output, ...]:
        return tuple((steps * (carries <= i < stop) + x.shape, x.dtype) for i, x in enumerate(nodes))

    given = build.outputs_like(node.inputs[node.op == "cond" :])
    yield stacked([*body.parameters], carries + slices) == given, f"has inputs that do not fit its {name}"
    outputs = (((), build.BOOL),) if name == "test" else node.attributes["outputs"]
    yield stacked([*body.results], len(body.results)) == outputs, f"has outputs that do not fit its {name}"
    yield (
        node.op in ("cond", "adjoint") or name == "test" or outputs[:carries] == given[:carries],
        "changes the type of a carry",
    )
    leaves = {x for x in body.nodes if not (x.inputs or x.primitive.generated or x.primitive.control)}
    yield leaves.issubset(body.parameters), f"has a {name} that is not closed"
    for x in body.nodes:
        _require(x, _claims(x, output))


def _claims(node: Node, output: Callable[[Node], Output]) -> Claims:
    primitive, inputs, attributes = node.primitive, node.inputs, node.attributes
    yield all(x.number < node.number for x in inputs), "is numbered before an input"
    yield all(x.primitive.several == (node.op == "item") for x in inputs) or node.op == "bundle", "reads the wrong kind"
    if inputs or primitive.generated:
        shape, dtype = output(node)
        yield shape == node.shape and (dtype == node.dtype or node.op == "copy"), f"should be {dtype}{list(shape)}"
    if primitive.elementwise:
        yield all(x.shape == node.shape for x in inputs), "broadcasts an input without a node for it"
        yield len({x.dtype for x in inputs[node.op == "where" :]}) == 1, "mixes dtypes"
        yield node.op != "where" or inputs[0].dtype == build.BOOL, "has a condition that is not of bools"
    if "window" in attributes:
        spans = list(zip(attributes["window"], inputs[0].shape, strict=True))
        yield all(0 <= x.start < n and 0 <= x.last < n for x, n in spans if x.length), "has a window out of range"
        piece = inputs[-1] if primitive.update else node
        yield piece.shape == tuple(x.length for x, _ in spans), "has a piece that does not fit its window"
    if primitive.view:
        yield from _view_claims(node, *inputs)
    if primitive.indexed:
        first, *others = [x.shape[: attributes["axis"]] + x.shape[attributes["axis"] + 1 :] for x in inputs]
        yield all(x == first for x in others) and inputs[1].dtype == build.INDEX, "has an index that does not fit"
    if primitive.product:
        (a, b), batch = inputs, node.shape[:-2]
        fits = a.shape[: len(batch)] == b.shape[:-2] and a.size == math.prod(node.shape[:-1]) * b.shape[-2]
        yield fits and a.dtype == b.dtype, "has sides that do not fit"
    for name, body in attributes.items() if primitive.control else ():
        yield from _body_claims(node, name, body, output) if isinstance(body, Body) else ()


def _require(node: Node, claims: Claims) -> None:
    try:
        fault = next((fault for holds, fault in claims if not holds), None)
    except (ValueError, IndexError) as failure:
        fault = f"is refused by its own rules ({failure})"
    if fault:
        raise InvalidGraph(f"{node} of {list(node.inputs)} {fault}\n  made at {node.line}")


def recorded_output(node: Node) -> Output:
    return node.primitive.output(*node.inputs, **node.attributes)


def validate(
    graph: Graph, allowed: Callable[[Node], object] = bool, output: Callable[[Node], Output] = recorded_output
) -> None:
    """`allowed` tells the nodes that may be left at this stage, and `output` the type that each should have."""
    arguments, checks = set(graph.arguments), set(graph.checks)
    for node in ancestors(graph.roots):
        _require(node, _claims(node, output))
        of_graph = [
            (allowed(node), "should be gone by now"),
            (node.op != "argument" or node in arguments, "is not an argument of this graph"),
            (node.op in ("check", "host") or node.primitive.control or node not in checks, "is listed as a check"),
        ]
        _require(node, of_graph)
    for variable, node in graph.writes.items():
        held = (*variable.shape, *[2] * (variable.dtype.kind == "c")), build.real_dtype(variable.dtype)
        _require(node, [((node.shape, node.dtype) == held, "does not fit its Variable")])
