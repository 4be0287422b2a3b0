"""`np.matrix`: it always has two axes, and `*` and `**` are those of linear algebra."""

import functools
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.interop.standin import StandIn, is_elementwise, plain
from jitgrad.trace.advice import name_of
from jitgrad.trace.operand import dispatch

_REDUCTIONS = frozenset({"sum", "mean", "var", "std", "prod", "max", "min", "any", "all"})
_KEEPING = frozenset({"matmul", "dot", "transpose", "clip", "linalg.inv", "linalg.cholesky"})
_KEEPING |= {"linalg.matrix_power", "linalg.pinv", "reshape", "concatenate", "vstack", "hstack", "kron"}
_LEAVING = frozenset({"where", "einsum", "outer", "trace", "diag", "linalg.norm", "linalg.det", "linalg.slogdet"})
_METHODS = frozenset({"dot", "transpose", "clip", "reshape", "copy", "astype", "ravel", "flatten"})


class Matrix(StandIn):
    """Stands for an `np.matrix`."""

    __slots__ = ()
    _CONVERSION = ".A or np.asarray"

    def _restored(self, values: np.ndarray) -> Any:
        return values.view(np.matrix)

    def _result(self, values: Any) -> Any:
        if values.ndim > 2:
            self._refuse("a result with more than two axes")
        return self._around(values.reshape(1, -1) if values.ndim == 1 else values) if values.ndim else values

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], by_operator: bool) -> Any:
        name, values = name_of(function), plain(args)
        if function is np.multiply and all(map(np.ndim, values)):
            if by_operator:
                return self._result(np.dot(values[0], np.atleast_2d(values[1])))
            if type(args[0]) is np.ndarray:  # NumPy hands over `array * matrix` as this same call
                self._refuse("array * matrix, or np.multiply(array, matrix),")
        if function is np.power and by_operator:
            if args[0] is not self or not isinstance(args[1], int | np.integer):
                raise error(TypeError, "** takes a matrix and an integer: use np.power for each element")
            return self._result(np.linalg.matrix_power(*values))
        if name in _REDUCTIONS and args[0] is self:
            return self._reduced(name, *args[1:], **kwargs)
        if name == "concatenate" and args[0] is self:
            self._refuse("joining the rows")
        if name in _LEAVING or (name == "linalg.solve" and not isinstance(args[1], Matrix)):
            return dispatch(function, values, plain(kwargs))
        if name in _KEEPING or name == "linalg.solve" or (is_elementwise(function) and function.nout == 1):
            return self._result(dispatch(function, values, plain(kwargs)))
        self._refuse(name)

    def _reduced(self, name: str, axis: int | None = None, **options: Any) -> Any:
        return self._result(getattr(self._values(), name)(axis, keepdims=axis is not None, **options))

    def _attribute(self, name: str) -> Any:
        values = self._values()
        if name in ("A", "A1"):
            return values if name == "A" else values.ravel()
        if name in ("T", "H"):
            return self._result(values.T if name == "T" else values.T.conj())
        if name == "I":
            return self._result(np.linalg.inv(values))
        if name in _REDUCTIONS:
            return functools.partial(self._reduced, name)
        if name in _METHODS:
            return lambda *args, **kwargs: self._result(getattr(values, name)(*plain(args), **kwargs))
        return getattr(values, name) if name in ("item", "tolist") else super()._attribute(name)

    def _item(self, key: Any) -> Any:
        values = self._values()[plain(key)]
        is_column = values.ndim == 1 and isinstance(key, tuple) and len(key) > 1 and _is_position(key[1])
        return self._result(values[:, None] if is_column else values)


def _is_position(index: Any) -> bool:
    return isinstance(index, int) or getattr(index, "shape", None) == ()
