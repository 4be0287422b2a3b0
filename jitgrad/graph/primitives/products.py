"""The product of floating-point matrices with the same batch axes."""

from collections.abc import Sequence

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.build import matrix_transpose
from jitgrad.graph.lines import any_along
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Batched, Output, Primitive, Risk, primitive
from jitgrad.graph.primitives.updates import with_batch_merged
from jitgrad.graph.sizes import Size

_SPEED = 16  # how many of its multiplications take the time of one elementwise operation


@primitive("matmul")
class Matmul(Primitive):
    product = opaque = True
    evaluate = staticmethod(np.matmul)

    def output(self, a: Node, b: Node) -> Output:
        return (*a.shape[:-1], b.shape[-1]), a.dtype

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        a, b = map(build.conjugate, node.inputs)
        return [build.matmul(dy, matrix_transpose(b)), build.matmul(matrix_transpose(a), dy)]

    def risk(self, node: Node) -> Risk:
        return Risk.PRODUCT

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        """The rows of the left side, and the columns of the right, that give a selected element."""
        axes = len(node.shape) - 1, len(node.shape) - 2
        return [any_along(mask, [axis], risk == Risk.SINGULAR) for axis, risk in zip(axes, risks)]

    def batch(self, node: Node, size: Size, inputs: Sequence[Batched]) -> Node:
        a, b = inputs
        rows = len(node.shape) - 2
        if not b.varies:
            return with_batch_merged(a.node, rows, lambda x: build.matmul(x, b.node))
        if not a.varies:
            right = matrix_transpose(a.node)
            return matrix_transpose(with_batch_merged(matrix_transpose(b.node), rows, lambda x: build.matmul(x, right)))
        if a.node.shape[-1] == 1:  # outer and inner products fuse with their neighbours
            return build.elementwise("multiply", a.node, b.node)
        if node.shape[-2:] == (1, 1):
            return build.reduce("sum", build.elementwise("multiply", a.node, matrix_transpose(b.node)), (rows + 2,))
        return build.matmul(a.node, b.node)

    def cost(self, node: Node) -> float:
        return super().cost(node) + node.size * node.inputs[1].shape[-2] / _SPEED
