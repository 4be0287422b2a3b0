"""Functions that Numba compiles, which are followed through their Python source."""

import sys
from typing import Any

import numpy as np

from jitgrad.follow.calls import callee, follows, follows_kind
from jitgrad.follow.reads import reached
from jitgrad.follow.sequences import MAKERS


def _learn_names() -> None:
    """Numba's own functions are known only once the user has imported it."""
    numba = sys.modules["numba"]
    if id(numba.prange) not in MAKERS:
        MAKERS[id(numba.prange)] = MAKERS[id(range)]
        follows(numba.prange)(lambda original, *bounds: range(*bounds))


@follows_kind("numba.core.registry")
def _compiled(dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(dispatcher, "py_func"):
        return NotImplemented
    _learn_names()
    return callee(reached(dispatcher, dispatcher.py_func))(*args, **kwargs)


@follows_kind("numba.np.ufunc.dufunc")
def _elementwise(ufunc: Any, /, *args: Any, **kwargs: Any) -> Any:
    _learn_names()
    result = callee(np.vectorize(reached(ufunc, ufunc._dispatcher.py_func)))(*args, **kwargs)
    return result if result.shape else result[()]
