"""Slopes that follow from those of another function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.libraries.special.table import Form


def negated(slopes: Sequence[Form]) -> list[Form]:
    """Those of `1 - f`."""
    return [lambda *values, slope=slope: -slope(*values) for slope in slopes]


def inverted(slopes: Sequence[Form], order: str = "") -> list[Form]:
    """Those of the function that solves `f(...) = p` for one argument, by the implicit function theorem.

    `order` has a character for each argument of that function: the position that it has in `f`, or `p`. By default `p`
    takes the place of the last.
    """
    order = order or "".join(map(str, range(len(slopes) - 1))) + "p"
    (unknown,) = (i for i in range(len(slopes)) if str(i) not in order)

    def slope(wanted: str, root: Any, *operands: Any) -> Any:
        given = dict(zip(order, operands))
        values = [given["p"], *(given.get(str(i), root) for i in range(len(slopes)))]
        return (1 if wanted == "p" else -slopes[int(wanted)](*values)) / slopes[unknown](*values)

    return [lambda *values, wanted=wanted: slope(wanted, *values) for wanted in order]


def of_quantile(slopes: Sequence[Form], top: float) -> list[Form]:
    """As `inverted`, for a support from zero to `top`. At its ends a quantile stays there, whatever the shapes."""
    *by_shapes, by_probability = inverted(slopes)
    ends = [lambda x, *given, f=f: np.where((x == 0) | (x == top), 0, f(x, *given)) for f in by_shapes]
    return [*ends, by_probability]
