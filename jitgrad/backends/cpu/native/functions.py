"""The functions that kernel expressions call, each written once for both float widths and any number of lanes."""

from functools import partial

import llvmlite.binding as llvm

from jitgrad.backends.cpu.native import exponentials, trigonometry
from jitgrad.backends.cpu.native.external import external
from jitgrad.backends.cpu.target import Target
from jitgrad.backends.native import floats
from jitgrad.backends.native.functions import Functions, completed
from jitgrad.backends.native.vector import cast, fma, llvm_intrinsic, where

_EXPONENTIALS = ("exp", "exp2", "expm1", "log", "log1p", "power", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")

_ON_FLOATS: Functions = {
    **{name: partial(llvm_intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    **{name: getattr(floats, name) for name in ("absolute", "cbrt", "fmod", "hypot", "nextafter")},
    **{name: getattr(exponentials, name) for name in _EXPONENTIALS},
    **{name: getattr(trigonometry, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
}

FUNCTIONS: Functions = {**completed(_ON_FLOATS), "cast": cast, "where": where, "fma": fma, "external": external}


def tuned(target: Target) -> Functions:
    """`FUNCTIONS`, with the same results. From LLVM 22 on, `ldexp` is one instruction of AVX-512."""
    if target.vector_bytes < 64 or llvm.llvm_version_info < (22,):
        return FUNCTIONS
    exp = partial(exponentials.exp, scaled=exponentials.scaled_by_instruction)
    return {**FUNCTIONS, **completed({**_ON_FLOATS, "exp": exp})}
