"""NumPy's older functions of polynomials, where their shortcuts would lose a gradient.

`np.poly` and `scipy.signal.zpk2tf` drop the imaginary parts if the roots come in conjugate pairs. That does no harm
while the pairs move together. If what is being differentiated would part them, the coefficients stay complex, as they
are at points nearby. `np.polydiv` and the operators of `np.poly1d` drop leading zeros, which stay here if they are
being differentiated.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.linear import filled
from jitgrad.follow import reads
from jitgrad.follow.calls import applied, follows, follows_special, holds_traced, used
from jitgrad.follow.twins import twin
from jitgrad.graph import build
from jitgrad.graph.node import ancestors
from jitgrad.libraries.forms import Original, is_differentiated
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.stable import constant


def as_written(function: Original, *args: Any, **kwargs: Any) -> Any:
    """Follows NumPy's own Python for a function."""
    function = inspect.unwrap(function)
    return (twin(function) or function)(*args, **kwargs)


def _leaves_conjugate_pairs(roots: Any) -> bool:
    """Whether the polynomial is real now, but has a phase with a gradient, at a real point beyond all its roots."""
    sources = [x for x in ancestors([lift(roots)]) if x.op == "identity" and x.dtype.kind in "fc"]

    def slopes(y: Any) -> list[Any]:
        return [abs(Array(x)) for x in filled(pullback([lift(y)], [build.constant(1, y.dtype)], sources), sources)]

    reach = constant(abs(roots).max())
    factors = np.log(np.e * reach + (reach == 0) - roots)
    uncancelled = ((factors.real + factors.imag) * np.sqrt(np.arange(len(roots)) + np.pi)).sum()
    phase, rounding = factors.imag.sum(), np.finfo(roots.dtype).eps ** 0.5
    moves = [(x > rounding * scale).any() for x, scale in zip(slopes(phase), slopes(uncancelled))]
    return bool((abs(phase) <= rounding) & np.any(moves))


def with_imaginary_parts(coefficients: Any, roots: Any, gain: Any = 1) -> Any:
    """The library's coefficients for a vector of roots; or complex ones, if a gradient needs their imaginary parts."""
    if not (np.iscomplexobj(roots) and len(roots) and is_differentiated(roots) and _leaves_conjugate_pairs(roots)):
        return coefficients
    product = np.ones(1, roots.dtype)
    for root in roots:
        product = np.pad(product, (0, 1)) - root * np.pad(product, (1, 0))
    return gain * product


@follows(np.poly)
def _poly(original: Original, seq_of_zeros: Any) -> Any:
    if not holds_traced(seq_of_zeros):
        return NotImplemented
    x = np.atleast_1d(as_array(used(seq_of_zeros)))
    coefficients = as_written(original, x)
    if x.ndim == 2 and x.dtype.kind == "c":  # a real matrix always has a real characteristic polynomial
        x = np.linalg.eigvals(x)
    return with_imaginary_parts(coefficients, x) if x.ndim == 1 else coefficients


@follows(np.polydiv)
def _polydiv(original: Original, u: Any, v: Any) -> Any:
    if not holds_traced((u, v)):
        return NotImplemented
    u, v = (np.atleast_1d(as_array(used(x))) for x in (u, v))
    quotient, remainder = as_written(original, u, v)
    if is_differentiated(remainder):
        remainder = u + 0.0 if len(u) < len(v) else (u - np.convolve(quotient, v))[-max(len(v) - 1, 1) :]
    return quotient, remainder


def follow_operators(kind: type, arrays_of: Callable[[Any], Any]) -> None:
    """Has the operators of a class of polynomials followed, if any operand holds a traced value."""

    def operator(name: str, *operands: Any) -> Any:
        if name.startswith("__r") and hasattr(kind, "__array__") and hasattr(operands[1], "dtype"):
            return NotImplemented  # an array on the left takes the polynomial for its coefficients
        method = getattr(type(operands[0]), name)
        if not holds_traced([arrays_of(x) if isinstance(x, kind) else x for x in operands]):
            return applied(method, operands, {})
        reads.walk([x for x in operands if isinstance(x, kind)])
        return as_written(method, *operands)

    for name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "pow", "neg"):
        follows_special(kind, f"__{name}__")(functools.partial(operator, f"__{name}__"))


follow_operators(np.poly1d, lambda x: x.coeffs)
