"""A nest of arrays as one vector, which is how SciPy's solvers want it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.trace.holder import with_parameters
from jitgrad.trace.inputs import flatten_in_order, host_array, supported
from jitgrad.trace.nests import Structure
from jitgrad.trace.operand import Operand


def _array(x: Any) -> Any:
    return x if isinstance(x, Operand) else host_array(x)


def _numbers(x: Any) -> Any:
    return np.stack([x.real, x.imag], -1).ravel() if x.dtype.kind == "c" else x.ravel()


def _leaf(numbers: Any, shape: Any, dtype: np.dtype) -> Any:
    return (complex_of(numbers[::2], numbers[1::2]) if dtype.kind == "c" else numbers).reshape(shape).astype(dtype)


def _unravel(structure: Structure, layout: list[tuple[slice, Any, np.dtype]], size: int, vector: Any) -> Any:
    vector = _array(vector)
    if vector.shape != (size,):
        raise error(ValueError, f"expected a vector of shape ({size},), not {vector.shape}")
    return structure.unflatten([_leaf(vector[part], shape, dtype) for part, shape, dtype in layout])


def ravel(nest: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Returns the floating-point leaves of a nest joined in one vector, and the function that undoes that.

    A dict's values come in the dict's order. The inverse gives arrays with the leaves' shapes and dtypes. Both work on
    traced arrays, and pass gradients. A Module stands for the dict of its trainable parameters.
    The vector is real: a complex number takes two places in it.
    """
    leaves, structure = flatten_in_order(with_parameters(nest))
    arrays = list(map(_array, leaves))
    for path, x in zip(structure.paths(), arrays):
        if x.dtype.kind not in "fc":
            raise error(TypeError, f"ravel takes floating-point values, but the leaf at {path} has dtype {x.dtype}")
    pieces = list(map(_numbers, arrays))
    edges = list(itertools.accumulate((x.size for x in pieces), initial=0))
    layout = [(slice(*span), x.shape, supported(x.dtype)) for span, x in zip(itertools.pairwise(edges), arrays)]
    unravel = functools.partial(_unravel, structure, layout, edges[-1])  # unlike a closure, it can be pickled
    return np.concatenate(pieces) if arrays else np.zeros(0), unravel
