"""The gradient of a branch: another branch, on the same condition."""

from collections.abc import Mapping, Sequence
from functools import partial

from jitgrad.autodiff.loops.linear import Given, has_mask, joined, mask_of, value_of
from jitgrad.autodiff.loops.replay import Found, Replay, is_transient
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of
from jitgrad.graph.extension import extended_branch
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Risk
from jitgrad.trace import bodies


def branch_gradients(node: Node, seeds: Given, totals: Mapping[int, Node], wanted: Sequence[Risk]) -> Given:
    """The gradients of the node's inputs, by position. They include the `totals`."""
    condition, *inputs = node.inputs
    risks = {i: risk for i, risk in enumerate(wanted[1:]) if risk}
    buffers = [i for i, x in enumerate(inputs) if is_transient(x)]
    replays, reached = list[Replay](), list[Found]()

    def branch(body: Body) -> Nodes:
        replays.append(Replay(body, inputs, risks, buffers))
        reached.append(replays[-1].gradients(seeds, {i - 1: total for i, total in totals.items()}))
        return []

    traces = [bodies.traced(partial(branch, body)) for body in bodies_of(node).values()]
    pairs = {i: pair for i in risks if any(pair := [found[i] for found in reached])}
    shapes = {  # what only the other branch uses is not selected
        i: build.common_shape(*(mask_of(x, inputs[i]).shape for x in pair))
        for i, pair in pairs.items()
        if risks[i] > Risk.LINEAR and any(x is None or has_mask(x) for x in pair)
    }
    for trace, found in zip(traces, reached):
        trace.results.extend(value_of(found[i], inputs[i]) for i in pairs)
        trace.results.extend(mask_of(found[i], inputs[i], shape) for i, shape in shapes.items())
    if buffers:
        residuals = list(map(Replay.residuals, replays, traces))
        values = extended_branch(node, *(list(x.values()) for x in residuals))
        kept = [dict(zip(*pair)) for pair in zip(residuals, values)]
        traces = [bodies.traced(partial(Replay.copy, *each)) for each in zip(replays, traces, kept)]
    outputs = bodies.branched(condition, *traces)
    return {i + 1: x for i, x in joined(dict(zip(pairs, outputs)), dict(zip(shapes, outputs[len(pairs) :]))).items()}
