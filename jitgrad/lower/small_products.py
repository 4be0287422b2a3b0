"""Products of a small matrix with a long one, written out term by term.

`tensordot` and `einsum` make a matrix of an array by moving axes, which takes a copy, and a side of two or four fills
no register tile. Here each term reads its slice of the array where it lies, and the result keeps the array's order in
memory. So a chain of operators on different axes, as in a quantum circuit, moves no data between them.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jitgrad.graph import build
from jitgrad.graph.build import matrix_transpose
from jitgrad.graph.node import Node
from jitgrad.graph.sizes import Shape, Size, Span
from jitgrad.lower.layout import contiguous

SMALL_SIDE = 4


class _Digit(NamedTuple):
    """An axis, or a factor of one, of an array in C order."""

    stride: Size
    length: Size


Digits = list[_Digit]  # of one axis of a view, outermost first


def _joined(digits: Digits) -> Digits:
    found: Digits = []
    for stride, length in digits:
        is_run = found and found[-1].stride == stride * length
        found.append(_Digit(stride, length * found.pop().length if is_run else length))
    return found


def _reshaped(axes: list[Digits], shape: Shape) -> list[Digits] | None:
    """None if an axis would end inside a digit."""
    left, found = _joined([digit for axis in axes for digit in axis]), []
    for wanted in shape:
        found.append(axis := Digits())
        while wanted > 1:
            stride, length = left.pop(0)
            if length > wanted and not length % wanted:
                left.insert(0, _Digit(stride, length // wanted))
                stride, length = stride * (length // wanted), wanted
            if wanted % length:
                return None
            axis.append(_Digit(stride, length))
            wanted //= length
    return found


class _Matrices(NamedTuple):
    """A stack of matrices, as the array that it is a rearrangement of."""

    base: Node
    axes: list[Digits]

    @staticmethod
    def of(x: Node) -> "_Matrices":
        if x.op in ("reshape", "transpose", "conjugate"):
            base, axes = _Matrices.of(x.inputs[0])
            if x.op == "transpose":
                return _Matrices(base, [axes[i] for i in x.attributes["axes"]])
            if (reshaped := _reshaped(axes, x.shape)) is not None:
                return _Matrices(build.conjugate(base) if x.op == "conjugate" else base, reshaped)
        return _Matrices(x, [[_Digit(*x)] * (x[1] > 1) for x in zip(contiguous(x.shape).strides, x.shape)])

    @property
    def digits(self) -> Digits:
        """In the order of memory."""
        return sorted((digit for axis in self.axes for digit in axis), reverse=True)

    def windows(self, axis: int) -> Iterator[list[Span]]:
        """Each position on an axis, as a window over the digits."""
        for places in itertools.product(*(range(x.length) for x in self.axes[axis])):
            taken = dict(zip(self.axes[axis], places))
            yield [Span(taken[x], 1) if x in taken else Span(0, x.length) for x in self.digits]

    def lines(self, axis: int) -> list[Node]:
        array = build.reshape(self.base, tuple(x.length for x in self.digits))
        return [build.slice_of(array, window) for window in self.windows(axis)]

    def in_view_order(self, x: Node) -> Node:
        """From an axis for each digit in the order of memory."""
        return build.transpose(x, tuple(self.digits.index(digit) for axis in self.axes for digit in axis))


def _total(terms: Iterator[tuple[Node, Node]]) -> Node:
    total = None
    for a, b in terms:
        total = build.elementwise("multiply_add", a, b, total or build.zeros(b))
    assert total
    return total


def _applied(small: Node, large: Node) -> Node:
    """`small @ large`, for square matrices."""
    x = _Matrices.of(large)
    batch = [digit for axis in x.axes[:-2] for digit in axis]
    order, lines = [*batch, *(digit for digit in x.digits if digit not in batch)], x.lines(-2)

    def entry(i: int, k: int) -> Node:
        found = build.slice_of(small, [*(Span(0, n) for n in small.shape[:-2]), Span(i, 1), Span(k, 1)])
        found = build.reshape(found, tuple(digit.length if digit in batch else 1 for digit in order))
        return build.transpose(found, tuple(map(order.index, x.digits)))

    result = build.constant(0, large.dtype, tuple(digit.length for digit in x.digits))
    for i, window in enumerate(x.windows(-2)):
        result = build.place(result, _total((entry(i, k), line) for k, line in enumerate(lines)), window)
    return build.reshape(x.in_view_order(result), large.shape)


def _inner_products(a: Node, b: Node) -> Node:
    """`a @ b.mT`, for a few long rows."""
    batch, sides = a.shape[:-2], [_Matrices.of(a), _Matrices.of(b)]
    depth = max((tuple(digit.length for digit in x.axes[-1]) for x in sides), key=len)

    left, right = ([build.reshape(x.in_view_order(y), (*batch, *depth)) for y in x.lines(-2)] for x in sides)

    def inner(left: Node, right: Node) -> Node:
        terms = _total(iter([(left, right)]))
        return build.reshape(build.reduce("sum", terms, tuple(range(len(batch), len(terms.shape)))), (*batch, 1, 1))

    return build.concatenate(
        [build.concatenate([inner(x, y) for y in right], len(batch) + 1) for x in left], len(batch)
    )


def written_out(node: Node) -> Node | None:
    """The rule for a product of arrays that are not empty."""
    a, b = node.inputs
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if 1 < rows == depth <= SMALL_SIDE < columns:
        return _applied(a, b)
    if 1 < columns == depth <= SMALL_SIDE < rows:
        return matrix_transpose(_applied(matrix_transpose(b), matrix_transpose(a)))
    return _inner_products(a, matrix_transpose(b)) if max(rows, columns) <= SMALL_SIDE < depth else None
