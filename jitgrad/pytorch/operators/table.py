"""The table from ATen's ops to array code.

A key is an op's name, which serves all its overloads and its in-place form, or else "name.overload". A function takes
the op's own arguments, and never writes to one. If it has a keyword-only `dtype`, that is the dtype which PyTorch gives
the result. The result is cast to that in any case.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.trace.array import Array, lift
from jitgrad.trace.operand import Function

TABLE: dict[str, Callable[..., Any]] = {}


def rows(functions: dict[str, Callable[..., Any]]) -> None:
    """Each key is one or more names, with spaces between."""
    TABLE.update({name: function for names, function in functions.items() for name in names.split()})


def row(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        rows({names: function})
        return function

    return register


def cast(x: Any, dtype: np.dtype) -> Any:
    """An array or a number as a traced array. A Variable gives its present value."""
    return Array(lift(x, dtype))
