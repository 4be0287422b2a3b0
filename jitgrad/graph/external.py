"""Elementwise primitives that not every backend computes in its own kernels, such as SciPy's special functions.

They work on float64. Where a backend has no kernel for one, lowering makes it a call to the host, of its NumPy meaning.
"""

from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Risk
from jitgrad.graph.primitives.arithmetic import Elementwise


class External(Elementwise):
    """With no `expression`, the CPU has no kernel for it either."""

    external = True
    address = 0  # of the C function that its expression calls under the primitive's name, in this process

    def risk(self, node: Node) -> Risk:
        return Risk.SINGULAR

    def cost(self, node: Node) -> float:
        return 100 * node.size


def placeholders(count: int) -> str:
    return ", ".join(f"{{{i}}}" for i in range(count))


def external_call(name: str, parameters: str, result: int) -> str:
    """The kernel expression that calls a C function; `cpu.native.external` explains the other arguments."""
    count = sum({"d": 1, "n": 1, "D": 2}.get(letter, 0) for letter in parameters)
    return f"external({name!r}, {parameters!r}, {result}, {placeholders(count)})"
