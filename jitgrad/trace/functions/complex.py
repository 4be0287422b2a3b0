"""Complex numbers: their parts, and the ufuncs that have no complex derivative.

A traced complex array is an `Array` like any other, whose node has a complex dtype. To build on them:

- `z.real` and `z.imag` take one apart, and `complex_of(real, imag)` makes one, on plain arrays too. All three cost
  nothing in compiled code, since `lower/complex` turns each complex node into two real ones.
- Arithmetic, views, indexing, sums, products and loops take them as they are. `lift` and `build.cast` refuse to drop an
  imaginary part, so code that is written for real numbers raises. `build.real_dtype` and `build.complex_dtype` go
  between the dtypes.
- The gradient of `z` is `dL/dz.real + 1j * dL/dz.imag`, in the rules as for users. So a linear map passes back its
  conjugate transpose, and a function with a complex derivative passes back `dy * conj(slope)`.
- A routine's kernel takes real arrays. Give it the two parts, or `interleaved(z)`, which is the layout of NumPy and
  LAPACK, and read its outputs with `from_interleaved`. A routine that is given complex nodes runs its NumPy meaning on
  the host. The function of a `host` routine gets complex arrays as they are.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.primitives.complex import complex_of
from jitgrad.trace import stable
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.functions.creation import full
from jitgrad.trace.functions.shapes import asarray
from jitgrad.trace.functions.ufuncs import COMPLEX_FORMS, common_dtype, where
from jitgrad.trace.mutation import view, viewable
from jitgrad.trace.operand import FUNCTIONS, implements, is_weak


@implements(complex_of)
def _complex_of(real: Any, imag: Any) -> Array:
    dtype = build.real_dtype(common_dtype(real, imag, 1j))
    return Array(build.elementwise("complex", lift(real, dtype), lift(imag, dtype)))


def interleaved(z: Any) -> Any:
    """The real view of `z` with its parts on a last axis of length two."""
    z = viewable(z)
    return view(z, build.apply("interleave", lift(z)))


def from_interleaved(pairs: Any) -> Any:
    pairs = viewable(pairs)
    return view(pairs, build.apply("deinterleave", lift(pairs)))


def by_parts(function: Callable[..., Any], *operands: Any) -> Any:
    """A function of real numbers. Complex operands are taken as two real ones each."""
    if operands[0].dtype.kind != "c":
        return function(*operands)
    return complex_of(function(*(x.real for x in operands)), function(*(x.imag for x in operands)))


def _part(op: str, val: Any) -> Array:
    z = viewable(val)
    result = view(z, build.elementwise(op, lift(z)))
    result.weak = is_weak(val)
    return result


@implements(np.real)
def real(val: Any) -> Array:
    return _part("real", val) if val.dtype.kind == "c" else val if is_weak(val) else asarray(val)


@implements(np.imag)
def imag(val: Any) -> Array:
    if val.dtype.kind == "c":
        return _part("imag", val)
    return Array(full(val.shape, 0, val.dtype).node, is_weak(val))


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    """As that of `abs` is, the gradient at zero is zero."""
    z = Array(lift(z))
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    radians = where(z == 0, stable.constant(radians), radians)
    return radians * (180 / math.pi) if deg else radians


FUNCTIONS[np.iscomplexobj] = lambda x: as_array(x).dtype.kind == "c"
FUNCTIONS[np.isrealobj] = lambda x: as_array(x).dtype.kind != "c"
FUNCTIONS[np.iscomplex] = lambda x: Array(lift(x)).imag != 0
FUNCTIONS[np.isreal] = lambda x: Array(lift(x)).imag == 0


@implements(np.real_if_close)
def real_if_close(a: Any, tol: float = 100) -> Any:
    """The dtype depends on the values, so a trace holds for the calls that have the same answer."""
    z = asarray(a)
    if z.dtype.kind != "c":
        return z
    bound = float(np.finfo(z.dtype).eps) * tol if tol > 1 else tol
    return z.real if (abs(z.imag) < bound).all() else z


def _widened(x: Any, is_outside: Callable[[Any], Any] = lambda x: x < 0) -> Any:
    """Complex if any element is outside the real domain. A trace holds for the calls that have the same answer."""
    x = Array(lift(x))
    return x.astype(build.complex_dtype(x.dtype)) if x.dtype.kind != "c" and is_outside(x).any() else x


def _continued(ufunc: np.ufunc, x: Any) -> Any:
    return ufunc(_widened(x, lambda x: abs(x) > 1) if ufunc.__name__.startswith("arc") else _widened(x))


for _name in ("sqrt", "log", "log2", "log10", "arcsin", "arccos", "arctanh"):
    FUNCTIONS[getattr(np.emath, _name)] = partial(_continued, getattr(np, _name))
FUNCTIONS[np.emath.logn] = lambda n, x: np.log(_widened(x)) / np.log(_widened(n))
FUNCTIONS[np.emath.power] = lambda x, p: _widened(x) ** (p * 1.0 if np.any(np.less(p, 0)) else p)
FUNCTIONS[np.sort_complex] = lambda a: np.sort(a).astype(build.complex_dtype(a.dtype))


def _turned(function: Any, z: Any) -> Any:
    """`1j * function(-1j * z)`, with the signs of zeros kept."""
    w = function(complex_of(z.imag, -z.real))
    return complex_of(-w.imag, w.real)


def _before(test: np.ufunc, a: Any, b: Any) -> Any:
    """NumPy orders complex numbers by their real parts, and then by their imaginary ones."""
    return ((a.real < b.real) & (a.imag == a.imag) & (b.imag == b.imag)) | ((a.real == b.real) & test(a.imag, b.imag))


def _sign(z: Any) -> Any:
    size = abs(z)
    return where(size == 0, 0, complex_of(z.real / size, z.imag / size))


COMPLEX_FORMS.update(
    conjugate=lambda z: Array(build.elementwise("conjugate", z.node)),
    absolute=lambda z: np.hypot(z.real, z.imag),
    sign=_sign,
    rint=lambda z: by_parts(np.rint, z),
    exp2=lambda z: np.exp(complex_of(z.real * math.log(2), z.imag * math.log(2))),
    log2=lambda z: np.log(z) / math.log(2),
    log10=lambda z: np.log(z) / math.log(10),
    arcsinh=lambda z: _turned(np.arcsin, z),
    arctan=lambda z: _turned(np.arctanh, z),
    isinf=lambda z: np.isinf(z.real) | np.isinf(z.imag),
    isfinite=lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
    equal=lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    not_equal=lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    less=lambda a, b: _before(np.less, a, b),
    less_equal=lambda a, b: _before(np.less_equal, a, b),
    greater=lambda a, b: _before(np.less, b, a),
    greater_equal=lambda a, b: _before(np.less_equal, b, a),
    maximum=lambda a, b: where((a >= b) | (a != a), a, b),
    minimum=lambda a, b: where((a <= b) | (a != a), a, b),
)
