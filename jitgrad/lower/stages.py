"""What a graph may hold after each pass, for the validator."""

from jitgrad.graph.evaluate import computed
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.patterns import constant_value
from jitgrad.graph.primitive import Output
from jitgrad.graph.symbolic import unrecorded
from jitgrad.lower import validate
from jitgrad.lower.products import product_output


def _is_simple(x: Node) -> bool:
    """No marker or parameter is left, and an empty array is only ever zeros."""
    return computed(x) is x and x.op not in ("parameter", "bundle") and (x.size > 0 or constant_value(x) == 0)


def _is_expanded(x: Node) -> bool:
    trivial = x.primitive.reduction and x.inputs[0].shape == x.shape
    return _is_simple(x) and x.op != "concatenate" and not trivial


def _output(x: Node) -> Output:
    return product_output(*x.inputs, **x.attributes) if x.primitive.product else validate.recorded_output(x)


_ALLOWED = {
    "tracing": bool,
    **dict.fromkeys(["simplify", "motion", "forward", "lanes"], _is_simple),
    **dict.fromkeys(["expand", "arrange"], _is_expanded),
}


def after(stage: str, graph: Graph) -> Graph:
    """The graph, validated if the validator is on."""
    if validate.enabled:
        try:
            with unrecorded(size for node in ancestors(graph.roots) for size in node.shape):
                validate.validate(graph, _ALLOWED[stage], _output)
        except validate.InvalidGraph as fault:
            raise validate.InvalidGraph(f"after {stage}: {fault}") from None
    return graph
