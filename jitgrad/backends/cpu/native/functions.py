"""The functions that kernel expressions call, each written once for both float widths and any number of lanes."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import llvmlite.binding as llvm

from jitgrad.backends.cpu.native import exponentials, floats, integers, trigonometry
from jitgrad.backends.cpu.native.vector import Value, cast, fma, llvm_intrinsic, where
from jitgrad.backends.cpu.target import Target
from jitgrad.graph import special

Functions = dict[str, Callable[..., Value]]

_EXPONENTIALS = ("exp", "exp2", "expm1", "log", "log1p", "power", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")

_ON_FLOATS: Functions = {
    **{name: partial(llvm_intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: getattr(floats, name) for name in ("absolute", "cbrt", "fmod", "hypot", "nextafter")},
    **{name: getattr(exponentials, name) for name in _EXPONENTIALS},
    **{name: getattr(trigonometry, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
}
_ON_INTEGERS: Functions = {
    name: getattr(integers, name)
    for name in ("absolute", "fmod", "gcd", "left_shift", "power", "quotient", "right_shift", "threefry")
}


def completed(on_floats: Functions) -> Functions:
    """A target's own functions of floats, and the functions that every target shares."""
    words = SimpleNamespace(**on_floats, fma=fma, where=where, rarely=floats.rarely, whole_power=integers.power)
    shared = {name: partial(definition, words) for name, definition in special.DEFINITIONS.items()}
    on_floats = {**shared, "ldexp": floats.ldexp, **on_floats}

    def by_kind(name: str, *operands: Value) -> Value:
        return (on_floats if operands[0].dtype.kind == "f" else _ON_INTEGERS)[name](*operands)

    return {name: partial(by_kind, name) for name in on_floats | _ON_INTEGERS}


FUNCTIONS: Functions = {**completed(_ON_FLOATS), "cast": cast, "where": where}


def tuned(target: Target) -> Functions:
    """`FUNCTIONS`, with the same results. From LLVM 22 on, `ldexp` is one instruction of AVX-512."""
    if target.vector_bytes < 64 or llvm.llvm_version_info < (22,):
        return FUNCTIONS
    exp = partial(exponentials.exp, scaled=exponentials.scaled_by_instruction)
    return {**FUNCTIONS, **completed({**_ON_FLOATS, "exp": exp})}
