"""`complex` and `cmath`. As with `math`, a traced result is weak."""

import cmath
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.follow.calls import follows, special, used
from jitgrad.follow.table.numbers import DEFINITIONS, has_value, require_number, weak
from jitgrad.graph import build
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.trace.array import Array, lift
from jitgrad.trace.functions.numbers import raise_if
from jitgrad.trace.scope import current

_SAME = "exp log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh isnan isinf isfinite isclose"
_FORMS: dict[Any, Callable[..., Any]] = {
    **{getattr(cmath, name): DEFINITIONS[name] for name in _SAME.split()},
    cmath.log: lambda z, *base: np.log(z) / np.log(*base) if base else np.log(z),
    cmath.phase: np.angle,
    cmath.polar: lambda z: (abs(z), np.angle(z)),
    cmath.rect: lambda r, phi: complex_of(r.real * np.cos(phi.real), r.real * np.sin(phi.real)),
}
_WITH_POLES = (cmath.log, cmath.log10, cmath.atan, cmath.atanh)
_OVERFLOWING = (cmath.exp, cmath.sin, cmath.cos, cmath.sinh, cmath.cosh)


def _number(x: Any) -> Any:
    x = method() if (method := special(x, "__complex__") or special(x, "__float__")) else used(x)
    require_number(abs(x) if getattr(x, "shape", ()) else x)
    return x


def _computed(name: str, *operands: Any, **options: Any) -> list[Any]:
    original = getattr(cmath, name)
    numbers = [Array(build.reshape(lift(x, np.dtype(complex)), ())) for x in operands]
    result = _FORMS[original](*numbers, **options)
    if original in _WITH_POLES or original in _OVERFLOWING:
        failed = functools.reduce(np.bitwise_and, map(np.isfinite, numbers), ~np.isfinite(result))
        is_pole = original in _WITH_POLES
        raise_if(failed, *((ValueError, "math domain error") if is_pole else (OverflowError, "math range error")))
    return list(result) if type(result) is tuple else [result]


@follows(*_FORMS)
def _cmath(original: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(map(_number, args))
    if all(map(has_value, (*args, *kwargs.values()))):
        return original(*args, **kwargs)
    results = tuple(map(weak, current().trace.call(_computed, (original.__name__, *args), kwargs, np.add)))
    return results if len(results) > 1 else results[0]


@follows(complex)
def _complex(original: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tuple(map(_number, args)), {name: _number(x) for name, x in kwargs.items()}
    if all(map(has_value, (*args, *kwargs.values()))):
        return original(*args, **kwargs)
    return weak(_joined(*args, **kwargs), np.dtype(complex))


def _joined(real: Any = 0.0, imag: Any = None) -> Any:
    if imag is None:
        return real
    return real + 1j * imag if np.iscomplexobj(real) or np.iscomplexobj(imag) else complex_of(real, imag)
