"""The kinds of row that give one of SciPy's ufuncs a traced form. Each returns that form, for other rows to call.

`external` has SciPy compute the value, `with_slopes` takes it from array code, and both take a slope for each argument:
a function of the result and the arguments, in array code, so that it has derivatives in turn. A slope of None is an
error for whoever wants it. `formula` is array code that is differentiated as it is written.
`analytic` is for complex arguments.

The rows of the first two kinds, and formulas unless they say otherwise, run in float64, and round a float32 result.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import _ufuncs, cython_special

from jitgrad import system
from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import TraceError, error
from jitgrad.graph import build
from jitgrad.graph.external import External, external_call
from jitgrad.graph.node import building
from jitgrad.graph.primitive import Risk, Rule
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.graph.primitives.markers import Call
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.special import float_dtype, on_floats
from jitgrad.trace.functions.ufuncs import apply
from jitgrad.trace.operand import FUNCTIONS, is_weak
from jitgrad.trace.scope import as_written

Form = Callable[..., Any]
Slope = Callable[..., Any] | None

_DOUBLE, _COMPLEX = np.dtype(np.float64), np.dtype(np.complex128)
_KINDS = {"d": np.float64, "n": np.long}  # some of the ufuncs take no wider integer, and on Windows it has 32 bits
# The parameters that `cpu.native.external` can pass, as patterns of Cython's names for them.
_C_TYPES = {"d": "double", "n": "Py_ssize_t", "D": "__pyx_t_double_complex", "*": r"double \*"}
_C_TYPES |= {"0": "int __pyx_skip_dispatch", "o": r"struct \w+ \*__pyx_optional_args"}

_FORMS: dict[tuple[str, str], Form] = {}
VALUE_ONLY: set[np.ufunc] = set()  # those with no row

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(name: str, letters: str) -> int:
    """Of the variant of a function in `cython_special` that has these parameters, or zero."""
    if "D" in letters and system.WINDOWS:  # which passes complex numbers through memory
        return 0
    result = "void" if "*" in letters else _C_TYPES["D" if "D" in letters else "d"]
    wanted = rf"{result} \({', '.join(map(_C_TYPES.__getitem__, letters))}\)"
    for key, capsule in cython_special.__pyx_capi__.items():
        if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key) and re.fullmatch(wanted.encode(), _capsule_name(capsule)):
            return int(_capsule_pointer(capsule, _capsule_name(capsule)))
    return 0


def _argument(name: str, position: int) -> str:
    """Its name, if the ufunc's documentation has a signature besides the one that NumPy makes up."""
    signatures = re.findall(rf"^ *{name}\(([\w, =]*)\)$", getattr(_ufuncs, name).__doc__ or "", re.MULTILINE)
    names = signatures[0].split(",") if signatures else []
    return f"argument {position + 1}" + (f", `{names[position].strip()}`" if position < len(names) else "")


def unavailable(name: str, argument: str) -> Exception:
    advice = "hold it constant with jg.stop_gradient, or supply it with jg.callback and jg.custom_gradient"
    message = f"the derivative of scipy.special.{name.removeprefix('_')} is not available in its {argument}: {advice}"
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


def _by_kind(name: str, *operands: Any) -> Any:
    is_complex = (name, "f") not in _FORMS or any(as_array(x).dtype.kind == "c" for x in operands)
    if (form := _FORMS.get((name, "c" if is_complex else "f"))) is None:
        raise error(TraceError, f"scipy.special.{name} is not supported on traced complex numbers: use jg.callback")
    return form(*operands)


def register(name: str, form: Form, kind: str = "f") -> Form:
    """Makes this the form of the ufunc so named, if there is one, for real or for complex operands."""
    if isinstance(ufunc := getattr(_ufuncs, name, None), np.ufunc):
        _FORMS[name, kind], FUNCTIONS[ufunc] = form, functools.partial(_by_kind, name)
    return form


def _on_arrays(ufunc: np.ufunc, parameters: str, result: int, *inputs: Any) -> Any:
    left = map(np.asarray, inputs)
    found = ufunc(
        *(complex_of(next(left), next(left)) if x == "D" else next(left).astype(_KINDS[x]) for x in parameters)
    )
    return (found.real, found.imag)[result] if "D" in parameters else found[result] if ufunc.nout > 1 else found


def _output(name: str, parameters: str, result: int, derivative: Rule | None, is_native: bool = True) -> Form:
    """The primitive for one result of a ufunc, or for one part of a complex result."""
    ufunc, public = getattr(_ufuncs, name), name.removeprefix("_")
    op = f"scipy_{public}" + f"_{parameters}" * (set(parameters) != {"d"}) + (f"_{result}" if result else "")
    letters = parameters + ("*" * ufunc.nout if ufunc.nout > 1 else "0o" if public.startswith("spherical") else "0")

    @functools.cache  # a program uses few of these primitives, so each is defined when it is first applied
    def defined() -> str:
        address = _address(public, letters) if is_native else 0
        expression = external_call(op, letters, result) if address else ""
        evaluate = functools.partial(_on_arrays, ufunc, parameters, result)
        return External(op, evaluate=evaluate, derivative=derivative, address=address, expression=expression).name

    def form(*operands: Any) -> Any:
        inputs = [x for operand, kind in zip(operands, parameters) for x in _parts(operand, kind)]
        value: Any = apply(defined(), *(x.node for x in inputs))
        for x in (x for x, kind in zip(operands, parameters) if kind == "n"):
            value = np.where(np.isnan(x), np.nan, value)  # a cast to an integer would hide it
        return value

    return form


def _parts(x: Any, kind: str) -> list[Any]:
    return [x.real, x.imag] if kind == "D" else [x]


def external(name: str, *slopes: Slope, parameters: str = "") -> Form:
    """Kernels call the function in `cython_special`. A ufunc that is not there runs on the host.

    `parameters` has a letter for each argument, `n` for an integer and `d` for a float, unless all are floats.
    """
    return register(name, in_double(_output(name, parameters or "d" * len(slopes), 0, _derivative(name, slopes))))


def external_results(name: str, *results: Sequence[Slope]) -> Form:
    """As `external`, for a ufunc with several results, each with its slopes."""
    outputs = [_output(name, "d" * len(slopes), i, _derivative(name, slopes)) for i, slopes in enumerate(results)]
    return register(name, in_double(lambda *operands: tuple(output(*operands) for output in outputs)))


def _marked(op: str, body: Form, derivative: Rule) -> Form:
    Call(op, risk=lambda node: Risk.SINGULAR)
    gradient_of(op, elementwise=True)(derivative)

    def call(*operands: Any) -> Array:
        inputs: Any = np.broadcast_arrays(*operands)
        with as_written():
            result = body(*inputs)
        return Array(build.marker(op, result.node, *(x.node for x in inputs)))

    return call


def with_slopes(name: str, body: Form, *slopes: Slope, single: bool = False) -> Form:
    """The name may be one that SciPy does not have, for a function that slopes are written in."""
    return formula(name, _marked(f"special_{name}", body, _derivative(name, slopes)), single=single)


def vectorised(name: str, slope: Slope) -> Form:
    """For one of the functions that `graph.special` has in vectors."""
    return with_slopes(name, lambda x: apply(name, x.node), slope, single=True)


def analytic(name: str, *slopes: Slope, parameters: str = "") -> Form:
    """Adds a complex argument, by default the last, to what a ufunc takes. The slopes are complex derivatives."""
    parameters = parameters or "d" * (len(slopes) - 1) + "D"
    real, imag = (_output(name, parameters, part, None) for part in range(2))
    conjugates = [slope and (lambda *values, slope=slope: np.conj(slope(*values))) for slope in slopes]
    call = _marked(f"complex_{name}", lambda *x: complex_of(real(*x), imag(*x)), _derivative(name, conjugates))

    def form(*operands: Any) -> Any:
        dtypes = {as_array(x).dtype.char for x, kind in zip(operands, parameters) if kind != "n" and not is_weak(x)}
        value = call(*(Array(lift(x, _COMPLEX if kind == "D" else _DOUBLE)) for x, kind in zip(operands, parameters)))
        return Array(lift(value, np.dtype(np.complex64) if dtypes and dtypes <= set("fF") else _COMPLEX))

    return register(name, form, "c")


def formula(name: str, definition: Form, *, single: bool = False) -> Form:
    """With `single`, it is accurate in float32 too, and runs in that."""
    return register(name, functools.partial(on_floats, definition) if single else in_double(definition))


def _without_slopes(name: str, ufunc: np.ufunc) -> Form:
    outputs = [
        _output(name, "d" * ufunc.nin, i, _derivative(name, [None] * ufunc.nin), False) for i in range(ufunc.nout)
    ]
    return in_double(outputs[0] if ufunc.nout == 1 else lambda *x: tuple(output(*x) for output in outputs))


def add_the_other_ufuncs() -> None:
    """A ufunc of floats that has no row gets its value from the host, and has no derivative."""
    for name, ufunc in vars(_ufuncs).items():
        has_no_row = isinstance(ufunc, np.ufunc) and ufunc not in FUNCTIONS
        if has_no_row and f"{'d' * ufunc.nin}->{'d' * ufunc.nout}" in ufunc.types:
            register(name, _without_slopes(name, ufunc))
            VALUE_ONLY.add(ufunc)
