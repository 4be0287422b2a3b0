"""Which types of array give NumPy's operators and methods a meaning of their own."""

from typing import Any

import numpy as np

from jitgrad.errors import package_of
from jitgrad.memo import Memo

_BEHAVIOUR = ("__add__", "__mul__", "__pow__", "__array_ufunc__", "__array_function__", "sum", "mean", "std")
_PROTOCOLS = ("__array_ufunc__", "__array_function__", "__array_wrap__")


def _is_foreign(kind: type) -> bool:
    if issubclass(kind, np.ndarray):  # a memory map or a record array overrides none of these
        return any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _BEHAVIOUR)
    packages = set(map(package_of, kind.__mro__))
    if packages & {"jitgrad", "cupy"} or issubclass(kind, np.generic) or hasattr(kind, "__array_namespace__"):
        return False  # these follow NumPy, as JAX's arrays do
    return hasattr(kind, "__add__") and (hasattr(kind, "__array__") or hasattr(kind, "__dlpack__"))


def is_subclassed(x: Any) -> bool:
    """Whether it is of a user's subclass of ndarray that leaves NumPy's own functions as they are."""
    kind = type(x)
    if kind is np.ndarray or not isinstance(x, np.ndarray):
        return False
    is_numpys = "numpy" in map(package_of, kind.__mro__[:-2])
    return not is_numpys and all(getattr(kind, name) is getattr(np.ndarray, name) for name in _PROTOCOLS)


FOREIGN = Memo(_is_foreign)  # by type. Calls with such an operand go to `jitgrad.interop`
