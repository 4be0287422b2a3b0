"""The assertions of `np.testing`, as checks that run with the program."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow.calls import callee, holds_traced
from jitgrad.trace.functions.numbers import raise_if


def _close(
    actual: Any, desired: Any, rtol: Any = 1e-7, atol: Any = 0, equal_nan: bool = True, *_: Any, **__: Any
) -> Any:
    return np.isclose(actual, desired, rtol, atol, equal_nan)


def _to_decimals(default: int) -> Callable[..., Any]:
    def holds(actual: Any, desired: Any, decimal: int = default, *_: Any, **__: Any) -> Any:
        return (abs(actual - desired) < 1.5 * 10.0**-decimal) | _close(actual, desired, 0)

    return holds


_CONDITIONS: dict[str, Callable[..., Any]] = {
    "assert_allclose": _close,
    "assert_almost_equal": _to_decimals(7),
    "assert_array_almost_equal": _to_decimals(6),
    "assert_array_less": lambda x, y, *_, **__: (x < y) | (np.isnan(x) & np.isnan(y)),
    **dict.fromkeys(("assert_equal", "assert_array_equal"), lambda x, y, *_, **__: _close(x, y, 0)),
}


def is_assertion(function: Any) -> bool:
    """`np.testing` takes long to import, so its functions are known by name."""
    return function.__name__ in _CONDITIONS and function is getattr(
        sys.modules.get("numpy.testing"), function.__name__, None
    )


def checked(function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or not holds_traced(args[:2]):
        return NotImplemented
    a, b = (callee(np.asarray)(x) for x in args[:2])
    if a.shape and b.shape and a.shape != b.shape:
        return function(np.zeros(a.shape), np.zeros(b.shape))
    holds = callee(_CONDITIONS[function.__name__])(a, b, *args[2:], **kwargs)
    return raise_if(~holds.all(), AssertionError, f"{function.__name__} has failed")
