"""Gradient clipping, over `(gradient, variable)` pairs."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitgrad.autodiff.transforms import require_floating
from jitgrad.errors import error
from jitgrad.graph.rows import nonzero_part
from jitgrad.optim import sparse
from jitgrad.optim.ranges import require_positive
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.eager import scoped
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.functions.reductions import squared_size
from jitgrad.trace.operand import Operand
from jitgrad.trace.variable import Variable

Pairs = list[tuple[Any, Variable]]


def summed(pairs: Iterable[tuple[Any, Variable]]) -> Pairs:
    """One pair for each variable, with the sum of its gradients in its own dtype."""
    totals: dict[Variable, Any] = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise error(TypeError, f"expected (gradient, variable) pairs, but one is {type(pair).__name__}")
        given, variable = pair
        if not isinstance(variable, Variable):
            raise error(TypeError, f"a pair must be (gradient, variable), but one ends in {type(variable).__name__}")
        require_floating(variable, "a trainable Variable")
        gradient = as_array(given).astype(variable.dtype)
        if gradient.shape != variable.shape:
            raise error(ValueError, f"a gradient of shape {gradient.shape} is for a Variable of {variable.shape}")
        totals[variable] = totals[variable] + gradient if variable in totals else gradient
    return [(gradient, variable) for variable, gradient in totals.items()]


def _limit(name: str, value: Any) -> Any:
    return as_array(value if isinstance(value, Operand) else require_positive(name, value)).astype(np.float64)


def _norm(gradients: list[Any], order: float) -> Any:
    zero: Any = as_array(np.float64(0))
    if order == math.inf:
        return functools.reduce(np.maximum, (abs(x).max() for x in gradients if x.size), zero)
    if order == 2:
        return np.sqrt(sum((squared_size(x).sum() for x in gradients), zero))
    return sum(((abs(x) ** order).sum() for x in gradients), zero) ** (1 / order)


@scoped
def clip_grad_norm(pairs: Iterable[tuple[Any, Variable]], max_norm: Any, norm_type: float = 2.0) -> tuple[Pairs, Any]:
    """Scales the gradients so that their norm, as one vector, is at most `max_norm`.

    Returns the new pairs, and the norm from before as a float64 scalar.
    """
    pairs = summed(pairs)
    gradients = [Array(nonzero_part(lift(gradient))) for gradient, _ in pairs]
    norm = _norm(gradients, require_positive("norm_type", norm_type))
    scale = np.minimum(_limit("max_norm", max_norm) / (norm + 1e-6), 1)
    return [(gradient * scale.astype(variable.dtype), variable) for gradient, variable in pairs], norm


@scoped
def clip_grad_value(pairs: Iterable[tuple[Any, Variable]], clip_value: Any) -> Pairs:
    """The pairs, with each element of each gradient limited to `[-clip_value, clip_value]`."""
    limit = _limit("clip_value", clip_value)

    def clipped(x: Any) -> Any:
        return np.clip(x, -limit.astype(x.dtype), limit.astype(x.dtype))

    return [(sparse.mapped(functools.partial(by_parts, clipped), x), variable) for x, variable in summed(pairs)]
