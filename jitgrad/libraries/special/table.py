"""The kinds of row that give one of SciPy's ufuncs a traced form. Each returns that form, for other rows to call.

`external` has SciPy compute the value, `with_slopes` takes it from array code, and both take a slope for each argument:
a function of the result and the arguments, in array code, so that it has derivatives in turn. A slope of None is an
error for whoever wants it. `formula` is array code that is differentiated as it is written.

The rows of the first two kinds, and formulas unless they say otherwise, run in float64, and round a float32 result.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import _ufuncs, cython_special

from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.external import External, external_call
from jitgrad.graph.node import building
from jitgrad.graph.primitive import Risk, Rule
from jitgrad.graph.primitives.markers import Call
from jitgrad.trace.array import Array, lift
from jitgrad.trace.functions.special import float_dtype, on_floats
from jitgrad.trace.functions.ufuncs import apply
from jitgrad.trace.operand import FUNCTIONS, SPECIAL_UFUNCS
from jitgrad.trace.scope import as_written

Form = Callable[..., Any]
Slope = Callable[..., Any] | None

_DOUBLE = np.dtype(np.float64)
_C_TYPES = {"d": "double", "n": "Py_ssize_t", "*": "double *", "0": "int __pyx_skip_dispatch"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(name: str, parameters: str) -> int:
    """Of the variant of a function in `cython_special` that has these parameters, or zero."""
    wanted = f"{'void' if '*' in parameters else 'double'} ({', '.join(map(_C_TYPES.__getitem__, parameters))})"
    for key, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key) and _capsule_name(capsule) == wanted.encode():
            return int(_capsule_pointer(capsule, wanted.encode()))
    return 0


def _argument(name: str, position: int) -> str:
    """Its name, if the ufunc's documentation has a signature besides the one that NumPy makes up."""
    signatures = re.findall(rf"^ *{name}\(([\w, =]*)\)$", getattr(_ufuncs, name).__doc__ or "", re.MULTILINE)
    names = signatures[0].split(",") if signatures else []
    return f"argument {position + 1}" + (f", `{names[position].strip()}`" if position < len(names) else "")


def unavailable(name: str, argument: str) -> Exception:
    advice = "hold it constant, with jg.stop_gradient if need be, or supply the derivative with jg.custom_gradient"
    message = f"the derivative of scipy.special.{name} is not available in its {argument}: {advice}"
    return error(TraceError, message, building.line)


def _derivative(name: str, slopes: Sequence[Slope]) -> Rule:
    def part(position: int, dy: Any, *values: Any) -> Any:
        if (slope := slopes[position]) is None:
            raise unavailable(name, _argument(name, position))
        return dy * slope(*values)

    return lambda *values: [functools.partial(part, position, *values) for position in range(len(slopes))]


def in_double(definition: Form) -> Form:
    """The definition on operands that are cast to float64, with its results in the dtype that SciPy gives."""

    def form(*operands: Any) -> Any:
        dtype, found = float_dtype(*operands), definition(*(Array(lift(x, _DOUBLE)) for x in operands))
        return tuple(Array(lift(y, dtype)) for y in found) if isinstance(found, tuple) else Array(lift(found, dtype))

    return form


def _registered(name: str, form: Form) -> Form:
    if isinstance(ufunc := getattr(_ufuncs, name, None), np.ufunc):
        FUNCTIONS[ufunc] = form
    return form


def _output(name: str, slopes: Sequence[Slope], parameters: str | None, result: int = 0) -> Form:
    """The primitive for one result of a ufunc. With no parameters it has no kernel."""
    ufunc = getattr(_ufuncs, name)
    op = f"scipy_{name.lstrip('_')}" + "_" * name.startswith("_") + (str(result) if ufunc.nout > 1 else "")
    letters = (parameters or "") + ("*" * ufunc.nout if ufunc.nout > 1 else "0")

    def evaluate(*inputs: Any) -> Any:
        kinds = letters if parameters else "d" * ufunc.nin
        found = ufunc(*(np.asarray(x).astype(np.int64) if kind == "n" else x for x, kind in zip(inputs, kinds)))
        return found[result] if ufunc.nout > 1 else found

    @functools.cache  # a program uses few of these primitives, so each is defined when it is first applied
    def defined() -> str:
        address = _address(name, letters) if parameters else 0
        expression = external_call(op, letters, result) if address else ""
        External(op, evaluate=evaluate, derivative=_derivative(name, slopes), address=address, expression=expression)
        return op

    return lambda *operands: apply(defined(), *(x.node for x in operands))


def external(name: str, *slopes: Slope, parameters: str = "") -> Form:
    """Kernels call the function in `cython_special`. A ufunc that is not there runs on the host.

    `parameters` has a letter for each argument, `n` for an integer and `d` for a float, unless all are floats.
    """
    return _registered(name, in_double(_output(name, slopes, parameters or "d" * len(slopes))))


def external_results(name: str, *results: Sequence[Slope]) -> Form:
    """As `external`, for a ufunc with several results, each with its slopes."""
    outputs = [_output(name, slopes, "d" * len(slopes), i) for i, slopes in enumerate(results)]
    return _registered(name, in_double(lambda *operands: tuple(output(*operands) for output in outputs)))


def with_slopes(name: str, body: Form, *slopes: Slope, single: bool = False) -> Form:
    """The name may be one that SciPy does not have, for a function that slopes are written in."""
    op = Call(f"special_{name}", risk=lambda node: Risk.SINGULAR).name
    gradient_of(op, elementwise=True)(_derivative(name, slopes))

    def call(*operands: Any) -> Array:
        inputs = np.broadcast_arrays(*operands)
        with as_written():
            result = body(*inputs)
        return Array(build.marker(op, result.node, *(x.node for x in inputs)))

    return formula(name, call, single=single)


def formula(name: str, definition: Form, *, single: bool = False) -> Form:
    """With `single`, it is accurate in float32 too, and runs in that."""
    return _registered(name, functools.partial(on_floats, definition) if single else in_double(definition))


def _without_slopes(name: str, ufunc: np.ufunc) -> Form:
    outputs = [_output(name, [None] * ufunc.nin, None, i) for i in range(ufunc.nout)]
    return in_double(outputs[0] if ufunc.nout == 1 else lambda *x: tuple(output(*x) for output in outputs))


def add_the_other_ufuncs() -> None:
    """A ufunc of floats that has no row gets its value from the host, and has no derivative."""
    for name, ufunc in vars(_ufuncs).items():
        has_no_row = isinstance(ufunc, np.ufunc) and ufunc not in FUNCTIONS and ufunc.__name__ not in SPECIAL_UFUNCS
        if has_no_row and f"{'d' * ufunc.nin}->{'d' * ufunc.nout}" in ufunc.types:
            FUNCTIONS[ufunc] = _without_slopes(name, ufunc)
