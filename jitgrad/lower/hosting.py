"""Sends a routine for which a backend has no kernel through the host."""

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.routines import HostFunction


def on_host(node: Node) -> Node:
    """A rewrite rule, for `Tuning.rewrites`."""
    count, evaluate, attributes = len(node.inputs), node.primitive.evaluate, node.attributes

    def run(*arrays: np.ndarray) -> None:
        for output, value in zip(arrays[count:], evaluate(*arrays[:count], **attributes), strict=True):
            output[...] = value

    function = HostFunction(node.op, run, attributes["outputs"])
    return build.routine("host", [build.constant(True, build.BOOL), *node.inputs], function.outputs, function=function)
