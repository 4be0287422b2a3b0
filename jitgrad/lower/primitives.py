"""The primitives that only lowering makes."""

from collections.abc import Sequence

from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Output, Primitive, primitive
from jitgrad.graph.primitives.arithmetic import Elementwise
from jitgrad.graph.sizes import Window
from jitgrad.lower.program import Buffer

Primitive("empty")

# `c + a * b` and `c - a * b`, rounded once where the processor can, as the terms of a matmul are.
Elementwise("multiply_add", evaluate=lambda a, b, c: c + a * b, expression="fma({0}, {1}, {2})")
Elementwise("multiply_subtract", evaluate=lambda a, b, c: c - a * b, expression="fma(-{0}, {1}, {2})")

# Whether each position lies in a `window`. Its input is only a constant of its shape.
Elementwise("inside")
Primitive("masked_load", indexed=True)  # its input in a `window`, and zero elsewhere
TESTED = ("inside", "masked_load")  # they test positions in their own shape


@primitive("join")
class Join(Primitive):
    update = opaque = alone = True

    def output(self, *pieces: Node, windows: Sequence[Window], interleaved: bool = False) -> Output:
        return tuple([1 + max(max(x.start, x.last) for x in spans) for spans in zip(*windows)]), pieces[0].dtype


# The work of an interleaved join: its first input, with each of the others written over one of the `windows`.
Primitive("zip", update=True)


def empty(like: Node | Buffer) -> Node:
    """Memory that holds anything."""
    return Node("empty", (), like.shape, like.dtype)


def is_in_place(x: Node) -> bool:
    """An update of `empty` changes a part of its result's memory. No pass may have it write the rest."""
    return x.primitive.update and x.inputs[0].op == "empty"


def join(like: Node, pieces: Sequence[Node], windows: Sequence[Window], interleaved: bool = False) -> Node:
    """An array that its pieces fill exactly. They may be written in any order, or by one kernel.

    Pieces that are `interleaved` have one shape and share lines of the cache, so one kernel writes them all.
    """
    attributes = {"windows": tuple(windows), "interleaved": interleaved}
    return Node("join", tuple(pieces), like.shape, like.dtype, attributes, like.line)
