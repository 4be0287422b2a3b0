"""The primitives that take complex numbers apart and put them together.

The gradient of a complex value `z` is `dL/dz.real + 1j * dL/dz.imag`. A function that has a complex derivative
therefore passes back the conjugate of that: see `Primitive.holomorphic`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.masks import Mask
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import PRIMITIVES, Output, Primitive, Risk, Rule
from jitgrad.graph.primitives import routines  # noqa: F401
from jitgrad.graph.primitives.arithmetic import Elementwise
from jitgrad.graph.special import like_numpy


@like_numpy
def complex_of(real: Any, imag: Any) -> Any:
    """The complex array with these parts. Unlike `real + 1j * imag`, it keeps infinities and the signs of zeros."""
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, imag, 1j))
    result.real, result.imag = real, imag
    return result


class Part(Elementwise):
    """Lowering leaves no work of these, as it keeps the parts of a complex array apart."""

    dtype: Callable[[np.dtype], np.dtype] = staticmethod(build.real_dtype)

    def output(self, *inputs: Node) -> Output:
        return inputs[0].shape, self.dtype(inputs[0].dtype)

    def risk(self, node: Node) -> Risk:
        return Risk.LINEAR


Part("complex", evaluate=complex_of, dtype=build.complex_dtype, derivative=lambda dy, y, real, imag: (dy.real, dy.imag))
Part("real", evaluate=np.real, derivative=lambda dy, y, z: (complex_of(dy, 0),))
Part("imag", evaluate=np.imag, derivative=lambda dy, y, z: (complex_of(0, dy),))
Part("conjugate", evaluate=np.conjugate, dtype=np.dtype, derivative=lambda dy, y, z: (dy.conj(),))


class Layout(Primitive):
    """The same memory, as complex numbers or as real ones with the two parts on a last axis."""

    inverse: str

    def output(self, x: Node) -> Output:
        if x.dtype.kind == "c":
            return (*x.shape, 2), build.real_dtype(x.dtype)
        return x.shape[:-1], build.complex_dtype(x.dtype)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind == "c":
            return np.asarray(x)[..., None].view(build.real_dtype(x.dtype))
        return np.ascontiguousarray(x).view(build.complex_dtype(x.dtype))[..., 0]

    def transpose(self, node: Node, dy: Node) -> Sequence[Node]:
        return [build.apply(self.inverse, dy)]

    def risk(self, node: Node) -> Risk:
        return Risk.LINEAR

    def mask(self, node: Node, mask: Mask, risks: Sequence[Risk]) -> Sequence[Mask]:
        if mask is None or node.dtype.kind == "c":
            return [mask and build.reshape(mask, (*mask.shape, 1))]
        return [build.reshape(build.reduce("max", mask, (len(mask.shape) - 1,)), mask.shape[:-1])]


Layout("interleave", inverse="deinterleave")
Layout("deinterleave", inverse="interleave")

# On a branch cut, the sign of a zero imaginary part tells the side. `z - 1` keeps it, and `1 - z` and `z + 1` do not.
ON_CUTS: dict[str, Rule] = {
    "arcsin": lambda dy, y, z: (dy / np.sqrt(-(z - 1)) / np.sqrt(z - -1),),
    "arccos": lambda dy, y, z: (-dy / np.sqrt(-(z - 1)) / np.sqrt(z - -1),),
    "arccosh": lambda dy, y, z: (dy / np.sqrt(z - 1) / np.sqrt(z - -1),),
}

# The rows of the elementwise table that take complex operands. `lower/complex` has a formula for each.
ON_COMPLEX = {"add", "subtract", "multiply", "divide", "negative", "where", "power", "sqrt", "exp", "expm1", "log"}
ON_COMPLEX |= {"log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arccosh", "arctanh"}

vars(PRIMITIVES["cumulate"]).update(holomorphic=True)
