"""What the interpolants share."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import solve_banded

from jitgrad.errors import error
from jitgrad.follow import reads
from jitgrad.follow.calls import callee, follows_special
from jitgrad.libraries.forms import form_of, inexact
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.functions.shapes import axis_of


def stands_for(kind: type, *methods: str) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """Registers the function that copies SciPy's objects of a class, for calls of them and of these methods."""

    def register(copied: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def form(name: str, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
            reads.walk(plain)
            return getattr(copied(plain), name)(*args, **kwargs)

        for name in ("__call__", *methods):
            form_of(getattr(kind, name))(functools.partial(form, name))
        follows_special(kind, "__call__")(lambda plain, /, *args, **kwargs: callee(plain.__call__)(*args, **kwargs))
        return copied

    return register


def samples(x: Any, y: Any, axis: int, fewest: int) -> tuple[Any, Any, int]:
    """The knots, the values with their axis first, and that axis."""
    x, y = inexact(x), inexact(y)
    axis = axis_of(axis, y.ndim)
    if x.ndim != 1 or len(x) != y.shape[axis] or len(x) < fewest:
        shapes = f"not shapes {x.shape} and {y.shape}"
        raise error(ValueError, f"this interpolant needs {fewest} or more knots, and a value for each, {shapes}")
    return x, np.moveaxis(y, axis, 0), axis


def kept(coefficients: Any) -> Any:
    """As `inexact`. SciPy does not copy an array in double precision, so a later write changes the interpolant."""
    is_kept = isinstance(coefficients, Array) and coefficients.dtype in (np.float64, np.complex128)
    return coefficients if is_kept else inexact(coefficients)


def rows(table: Any, index: Any) -> Any:
    """`table[index]`, for indices that are in range."""
    return (table if isinstance(index, np.ndarray | np.generic) else as_array(table)).take(index, 0, mode="clip")


def beside(x: Any, count: int) -> Any:
    """With so many more axes at its end, for those of the values."""
    return np.reshape(x, (*np.shape(x), *[1] * count))


def placed(y: Any, rank: int, axis: int) -> Any:
    """Moves the first axes, which are those of the query, to where the interpolated axis was."""
    return np.moveaxis(y, range(rank), range(axis, axis + rank)) if axis else y


def banded_solution(bands: Any, sides: Any) -> Any:
    """As `solve_banded`, with as many bands above the diagonal as below."""
    reach, columns = len(bands) // 2, sides.reshape(len(sides), -1)
    return callee(solve_banded)((reach, reach), bands, columns, check_finite=False).reshape(sides.shape)
