"""The coefficients of a polynomial with given roots, as `np.poly` and `scipy.signal.zpk2tf` compute them.

Both drop the imaginary parts if the roots come in conjugate pairs. That loses no gradient while the pairs move
together. If what is being differentiated would part them, the coefficients stay complex, as they are at points nearby.
"""

import inspect
from typing import Any

import numpy as np

from jitgrad.autodiff.backward import pullback
from jitgrad.autodiff.linear import filled
from jitgrad.follow.calls import follows, holds_traced, used
from jitgrad.follow.twins import twin
from jitgrad.graph import build
from jitgrad.graph.node import ancestors
from jitgrad.libraries.forms import Original, is_differentiated
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.stable import constant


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
    written = inspect.unwrap(original)
    coefficients = (twin(written) or written)(x)
    if x.ndim == 2 and x.dtype.kind == "c":  # a real matrix always has a real characteristic polynomial
        x = np.linalg.eigvals(x)
    return with_imaginary_parts(coefficients, x) if x.ndim == 1 else coefficients
