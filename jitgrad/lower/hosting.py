"""Sends a routine, or an external primitive, for which a backend has no kernel through the host."""

from collections.abc import Iterator

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import PRIMITIVES, named
from jitgrad.graph.primitives.routines import HostFunction


class Externals:
    """The names of the external primitives, for a row of rules. Libraries add more, so each use lists them anew."""

    def __init__(self, *, with_kernels: bool) -> None:
        self._with_kernels = with_kernels

    def __iter__(self) -> Iterator[str]:
        return (name for name in named("external") if self._with_kernels or not PRIMITIVES[name].expression)


def meaning_on_host(node: Node) -> HostFunction:
    """What a node means in NumPy, as a function that fills its outputs."""
    count, evaluate, attributes = len(node.inputs), node.primitive.evaluate, node.attributes
    several = node.primitive.several

    @np.errstate(all="ignore")
    def run(*arrays: np.ndarray) -> None:
        values = evaluate(*arrays[:count], **attributes)
        for output, value in zip(arrays[count:], values if several else [values], strict=True):
            output[...] = value

    return HostFunction(node.op, run, attributes["outputs"] if several else build.outputs_like([node]))


def on_host(node: Node) -> Node:
    """A rewrite rule, for `Tuning.rewrites`."""
    function = meaning_on_host(node)
    call = build.routine("host", [build.constant(True, build.BOOL), *node.inputs], function.outputs, function=function)
    return call if node.primitive.several else build.items(call)[0]
