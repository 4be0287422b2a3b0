"""The nodes that mix the two parts of a complex number: products, and the elementary functions."""

import functools
from collections.abc import Sequence

from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, building
from jitgrad.graph.patterns import Steps, fact
from jitgrad.lower.complex.formulas import FORMULAS
from jitgrad.trace.array import Array, lift
from jitgrad.trace.scope import Scope, Trace, active, entered, setting

Parts = Sequence[Node]  # the real and the imaginary part, or one node for a value that is not complex

_add, _subtract, _multiply = (functools.partial(build.elementwise, op) for op in ("add", "subtract", "multiply"))


@fact
def vanishes(x: Node) -> Steps[bool]:
    """Whether a part is a zero of either sign, as long as the other part is finite. Real numbers have such a part."""
    if x.primitive.view or x.op in ("negative", "copy"):
        return (yield x.inputs[0])
    if x.op in ("add", "subtract"):
        return (yield x.inputs[0]) and (yield x.inputs[1])
    if x.op == "multiply":
        return (yield x.inputs[0]) or (yield x.inputs[1])
    return x.op == "constant" and x.attributes["value"] == 0


def multiplied(x: Parts, y: Parts) -> Parts:
    """Terms that vanish stay, since the sign of a zero matters on a branch cut."""
    (a, b), (c, d) = x, y
    return _subtract(_multiply(a, c), _multiply(b, d)), _add(_multiply(a, d), _multiply(b, c))


def _with_term(total: Node, a: Node, b: Node, is_negative: bool = False) -> Node:
    if vanishes(a) or vanishes(b):
        return total
    is_negative ^= (a.op == "negative") != (b.op == "negative")
    a, b = (x.inputs[0] if x.op == "negative" else x for x in (a, b))
    return build.elementwise("multiply_subtract" if is_negative else "multiply_add", a, b, total)


def multiplied_and_added(x: Parts, y: Parts, total: Parts) -> Parts:
    """One term of a matrix product."""
    (a, b), (c, d) = x, y
    return _with_term(_with_term(total[0], a, c), b, d, True), _with_term(_with_term(total[1], a, d), b, c)


def matrix_product(x: Parts, y: Parts) -> Parts:
    """Four real products, or two if one side is real."""
    (a, b), (c, d) = x, y
    if vanishes(b) and not vanishes(a):
        return build.matmul(a, c), build.matmul(a, d)
    if vanishes(d) and not vanishes(c):
        return build.matmul(a, c), build.matmul(b, c)
    return _subtract(build.matmul(a, c), build.matmul(b, d)), _add(build.matmul(a, d), build.matmul(b, c))


def function_of(node: Node, operands: Sequence[Parts]) -> Parts:
    if node.op not in FORMULAS:
        raise error(TraceError, f"{node.op} is not supported for {node.inputs[-1].dtype}", node.line)
    if node.op == "exp" and vanishes(operands[0][0]) and not vanishes(angle := operands[0][1]):
        return build.elementwise("cos", angle), build.elementwise("sin", angle)
    with (
        entered(Scope(Trace())),
        setting(active, overrides=None, as_written=True),
        setting(building, recorder=None, line=node.line),
    ):
        results = FORMULAS[node.op](*[Array(x) for parts in operands for x in parts])
        return [lift(x, build.real_dtype(node.dtype)) for x in results]
