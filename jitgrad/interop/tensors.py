"""PyTorch's tensors, whose operators are NumPy's, but some of whose methods only have the same names."""

import functools
import sys
from typing import Any

import numpy as np

from jitgrad.interop.standin import StandIn, of_ufunc, plain
from jitgrad.trace.advice import name_of
from jitgrad.trace.operand import dispatch

# Methods that mean what NumPy's do, or else that PyTorch lacks.
_ALIKE = frozenset({"sum", "mean", "prod", "any", "all", "argmax", "argmin", "cumsum", "cumprod", "clip", "round"})
_ALIKE |= {"reshape", "ravel", "squeeze", "swapaxes", "dot", "trace", "astype", "copy", "item", "tolist"}
_ALIKE_WITHOUT_ARGUMENTS = frozenset({"max", "min", "flatten", "diagonal", "argsort"})
# NumPy's functions that return a tensor when they are given one.
_WRAPPING = frozenset({"clip", "round", "around", "squeeze", "transpose", "swapaxes", "moveaxis", "rollaxis"})
_WRAPPING |= {"reshape", "repeat", "take", "delete", "insert", "diagflat", "real", "cumsum", "cumprod", "ptp"}
_WRAPPING |= {"linalg.inv", "linalg.cholesky"}


class Tensor(StandIn):
    """Stands for a `torch.Tensor`."""

    __slots__ = ()
    _CONVERSION = ".numpy()"

    def _restored(self, values: np.ndarray) -> Any:
        return sys.modules["torch"].tensor(values)

    def _slice(self, array: Any, axis: int) -> Any:
        return self._around(array)

    def _result(self, values: Any) -> Any:
        return self._around(values) if hasattr(values, "shape") else values

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], by_operator: bool) -> Any:
        result = dispatch(function, *plain((args, kwargs)))
        name = name_of(function)
        model = args[-1] if name == "linalg.solve" else args[0] if name in _WRAPPING and args else None
        return self._result(result) if of_ufunc(function) or isinstance(model, Tensor) else result

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name in ("std", "var") and len(args) <= 1 and not any(isinstance(x, bool) for x in args):
            kwargs = {"ddof": 1, **kwargs}
        elif name == "transpose" and len(args) == 2:
            name = "swapaxes"
        elif name not in _ALIKE and name != "transpose" and (args or kwargs):
            self._refuse(f".{name}() with arguments")
        return self._result(getattr(self._values(), name)(*plain(args), **kwargs))

    def _attribute(self, name: str) -> Any:
        if name in ("T", "mT", "real"):
            return self._result(getattr(self._values(), name))
        if name in _ALIKE or name in _ALIKE_WITHOUT_ARGUMENTS or name in ("std", "var", "transpose"):
            return functools.partial(self._method, name)
        return super()._attribute(name)

    def _item(self, key: Any) -> Any:
        return self._result(self._values()[plain(key)])

    def numpy(self) -> Any:
        self._viewed = True
        return self._values()
