"""NumPy's linear algebra, on stacks of matrices: checks of the input, and then routines.

`solve`, `inv`, `det` and `slogdet` start from the same LU factors, which a compiled function works out only once.
The factors have no gradient. They are passed to named calls beside their matrix, so that the rules can use them again.
Complex matrices go to LAPACK in place of the routines.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from jitgrad.errors import error
from jitgrad.graph import build
from jitgrad.graph.node import Shape
from jitgrad.graph.primitive import Output
from jitgrad.trace.array import Array, as_array, carries_gradient, check, lift
from jitgrad.trace.functions.lapack import Made, Updated, lapack, row_order
from jitgrad.trace.functions.shapes import broadcast_to, moveaxis
from jitgrad.trace.functions.ufuncs import broadcast_shape, where
from jitgrad.trace.libraries import load_forms
from jitgrad.trace.operand import FUNCTIONS, implements
from jitgrad.trace.stable import constant, named, surrogate

_HIGHEST_ORDER = 8  # of a derivative that is checked for near ties
_STATUS = np.dtype(np.int32)
# NumPy's named tuples, which it does not export.
_SlogdetResult: Any = type(np.linalg.slogdet(np.eye(0)))
_EighResult: Any = type(np.linalg.eigh(np.eye(0)))


def _routine(name: str, inputs: list[Array], outputs: list[Output], **options: bool) -> list[Array]:
    return list(map(Array, build.items(build.routine(name, [x.node for x in inputs], outputs, **options))))


def inexact(*operands: Any) -> list[Any]:
    """In one dtype, which is in single precision only if they all are."""
    arrays = list(map(as_array, operands))
    dtype = np.result_type(*[x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays])
    return [Array(lift(x, dtype)) for x in arrays]


def _operands(name: str, *operands: Any) -> list[Array]:
    """Square matrices and any others."""
    a, *_ = arrays = inexact(*operands)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise error(LinAlgError, f"{name} needs square matrices on the last two axes, not shape {a.shape}")
    return arrays


def below_diagonal(side: int) -> Array:
    """For each place in a square matrix, how far below the diagonal it is."""
    places = Array(build.iota(side))
    return places[:, None] - places


def identity_like(a: Array) -> Array:
    return broadcast_to((below_diagonal(a.shape[-1]) == 0).astype(a.dtype), a.shape)


def diagonal(a: Array) -> Array:
    return a.reshape(*a.shape[:-2], a.shape[-1] ** 2)[..., :: a.shape[-1] + 1]


def refuse(failed: Array, problem: str) -> None:
    """Raises at run time for the first matrix that failed."""
    subject = "matrix {} of the stack" if failed.ndim else "the matrix"
    check(failed.any(), failed.argmax() if failed.ndim else failed, LinAlgError, f"{subject} {problem}")


def _refuse_singular(triangle: Array) -> None:
    refuse((diagonal(triangle) == 0).any(-1), "is singular")


@named
def complex_substitution(a: Any, b: Any, *, lower: bool, transposed: bool, unit: bool, right: bool) -> Any:
    form = "LR"[right], "UL"[lower], "NT"[transposed], "NU"[unit]
    return lapack("trsm", *form, *b.shape[-2:], 1.0, a, a.shape[-1], Updated(b), b.shape[-2])[0]


def substitute(
    a: Any, b: Any, *, lower: bool, transposed: bool = False, unit: bool = False, right: bool = False
) -> Array:
    """The triangular solve of `graph.primitives.routines`, with no check."""
    node, swap = a.node, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    while node.op == "transpose" and node.attributes["axes"] == swap:  # which saves a copy
        node, lower, transposed = node.inputs[0], not lower, not transposed
    options = {"lower": lower, "transposed": transposed, "unit": unit, "right": right}
    if a.dtype.kind == "c":
        return complex_substitution(Array(node), b, **options)
    return _routine("triangular_solve", [Array(node), b], [(b.shape, b.dtype)], **options)[0]


def factorised(a: Array) -> tuple[Array, Array, Array]:
    """The LU factors of `graph.primitives.routines`, the order of the rows, and its sign."""
    if a.dtype.kind == "c":
        n = a.shape[-1]
        factors, pivots, _ = lapack("getrf", n, n, Updated(a), n, Made((n,), _STATUS))
        swaps = (pivots - 1 != Array(build.iota(n))).sum(-1)
        return factors.mT, row_order(pivots - 1, n), (1 - 2 * (swaps & 1)).astype(a.dtype)
    outputs = [(a.shape, a.dtype), (a.shape[:-1], build.INDEX), (a.shape[:-2], a.dtype)]
    factors, order, sign = _routine("lu", [a.mT], outputs)
    return factors, order, sign


@named
def lu_solve(a: Any, b: Any, factors: Any, order: Any, *, transposed: bool) -> Any:
    """`inv(a) @ b`, or `inv(a).mT @ b`."""
    index, axis = broadcast_to(order[..., None], b.shape).node, b.ndim - 2
    if transposed:
        x = substitute(factors, substitute(factors, b, lower=True), lower=False, unit=True)
        return Array(build.gather(x.node, broadcast_to(as_array(np.argsort(order))[..., None], b.shape).node, axis))
    x = substitute(factors.mT, Array(build.gather(b.node, index, axis)), lower=True, unit=True)
    return substitute(factors.mT, x, lower=False)


@named
def lu_inverse(a: Any, factors: Any, order: Any) -> Any:
    return lu_solve(a, identity_like(a), factors, order, transposed=False)


def log_size(factors: Array) -> Array:
    return np.log(abs(diagonal(factors)).astype(np.float64)).sum(-1)


def sign_of(factors: Array, sign: Array) -> Array:
    return sign * np.sign(diagonal(factors)).prod(-1) + 0  # never -0


@named
def lu_log_determinant(a: Any, factors: Any, order: Any) -> Any:
    return log_size(factors).astype(a.dtype)


@named
def lu_determinant(a: Any, factors: Any, order: Any, sign: Any) -> Any:
    return sign_of(factors, sign) * np.exp(log_size(factors)).astype(a.dtype)


def _solved(name: str, a: Array, b: Array, prepare: Callable[[Array], Callable[[Array, Shape], Array]]) -> Array:
    """Solves for a vector or for stacks of columns. `prepare(a)` returns a solver of columns, given their batch."""
    columns = b[:, None] if b.ndim == 1 else b
    if not b.ndim or columns.shape[-2] != a.shape[-1]:
        raise error(ValueError, f"{name} cannot match matrices of shape {a.shape} with a right side of shape {b.shape}")
    batch = broadcast_shape(name, a.shape[:-2], columns.shape[:-2])
    x = broadcast_to(columns, batch + columns.shape[-2:])
    solver = prepare(a) if a.size else None
    if solver and x.size and a.ndim == 2 and batch:  # the whole batch becomes columns for the one matrix
        joined = moveaxis(x, -2, 0)
        x = moveaxis(solver(joined.reshape(len(a), math.prod(joined.shape[1:])), ()).reshape(joined.shape), 0, -2)
    elif solver and x.size:
        x = solver(x, batch)
    return Array((x[..., 0] if b.ndim == 1 else x).node)


def _spread(x: Array, batch: Shape, rank: int = 2) -> Array:
    return broadcast_to(x, batch + x.shape[-rank:])


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Array:
    def prepare(a: Array) -> Callable[[Array, Shape], Array]:
        factors, order, _ = factorised(a)
        _refuse_singular(factors)
        return lambda b, batch: lu_solve(
            _spread(a, batch), b, _spread(factors, batch), _spread(order, batch, 1), transposed=False
        )

    a, b = _operands("solve", a, b)
    return _solved("solve", a, b, prepare)


def solve_triangular(a: Any, b: Any, lower: bool, transposed: bool, unit: bool) -> Array:
    def prepare(a: Array) -> Callable[[Array, Shape], Array]:
        if not unit:
            _refuse_singular(a)
        return lambda b, batch: substitute(_spread(a, batch), b, lower=lower, transposed=transposed, unit=unit)

    a, b = _operands("solve_triangular", a, b)
    return _solved("solve_triangular", a, b, prepare)


@implements(np.linalg.inv)
def inv(a: Any) -> Array:
    (a,) = _operands("inv", a)
    if not a.size:
        return a
    factors, order, _ = factorised(a)
    _refuse_singular(factors)
    return lu_inverse(a, factors, order)


@implements(np.linalg.det)
def det(a: Any) -> Array:
    (a,) = _operands("det", a)
    return lu_determinant(a, *factorised(a)) if a.size else a.prod((-2, -1))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    (a,) = _operands("slogdet", a)
    if not a.size:
        return _SlogdetResult(a.prod((-2, -1)), a.real.sum((-2, -1)))
    factors, order, sign = factorised(a)
    sign, logarithm = sign_of(factors, sign), lu_log_determinant(a, factors, order)
    if a.dtype.kind == "c":  # the imaginary part is zero, and has the gradient of the angle
        return _SlogdetResult(surrogate(sign, sign * np.exp(1j * logarithm.imag)), logarithm.real.copy())
    return _SlogdetResult(sign, logarithm)


@named
def complex_cholesky(a: Any, factor: Any) -> Any:
    return np.tril(factor)


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Array:
    (a,) = _operands("cholesky", a)
    if not a.size:
        return a
    read, n = a.mT if upper else a, a.shape[-1]
    if a.dtype.kind == "c":
        factor, status = lapack("potrf", "L", n, Updated(read), n)
        factor = complex_cholesky(read, factor)
    else:
        factor, status = _routine("cholesky", [read], [(a.shape, a.dtype), (a.shape[:-2], _STATUS)])
    # Libraries differ on whether a NaN is a failure. Here it always is.
    refuse((status != 0) | np.isnan(diagonal(factor)).any(-1), "is not positive definite")
    return Array(factor.mT.node) if upper else factor


def eigen(transposed: Array, vectors: bool) -> list[Array]:
    """The `eigh` of `graph.primitives.routines`, with no check. `libraries.linalg` implements it for complex ones."""
    shape, dtype = transposed.shape, transposed.dtype
    outputs = [(shape[:-1], dtype), (shape[:-2], _STATUS), *[(shape, dtype)] * vectors]
    return _routine("eigh", [transposed], outputs, vectors=vectors)


def _first_unreliable_order(values: Any) -> Any:
    """For each eigenvalue, the order of the first derivative of its vector in which rounding has a large say.

    Each order divides the error once more by the gap to the nearest other eigenvalue.
    """
    size, distances = abs(values), abs(values[..., None] - values[..., None, :])
    gap = where(below_diagonal(values.shape[-1]) == 0, np.inf, distances).min(-1)
    share = np.minimum(gap / (size + size.max(-1, keepdims=True) / 4), 0.5)
    return where(gap == 0, 1, np.ceil(0.75 * math.log(np.finfo(values.dtype).eps) / np.log(share)).clip(1))


@named
def singular_from(x: Any, order: Any) -> Any:
    """Zero, as its derivatives in `x` are below the given order. From there on they are infinite."""
    return where(order > 0, 0, np.full_like(x, np.inf))


def undefined_at_ties(rows: Any, values: Any) -> Any:
    """The same eigenvectors, with no finite derivative of an order that a tie, or a near one, makes unreliable.

    At a tie, any rotation of the vectors would do as well. This is elementwise, so a vector that is not selected
    contributes nothing.
    """
    order = broadcast_to(constant(_first_unreliable_order(values))[..., : rows.shape[-2], None], rows.shape)
    return surrogate(rows, rows - singular_from(where(order <= _HIGHEST_ORDER, rows, 0), order))


def needs_vectors(a: Any) -> bool:
    """Whether the gradient of the values is likely to be taken. One call then gives both them and its vectors."""
    return carries_gradient(lift(a))


def _spectrum(name: str, a: Any, triangle: str, vectors: bool) -> list[Array]:
    (a,) = _operands(name, a)
    if triangle not in ("L", "U", "l", "u"):
        raise error(ValueError, f"UPLO must be 'L' or 'U', not {triangle!r}")
    if not a.size:
        return [a.real.sum(-1), a]
    if a.dtype.kind == "c":
        load_forms("numpy.linalg")
        return FUNCTIONS[eigen](a, triangle in "Ll", "evd", vectors)
    read: Any = np.where(below_diagonal(a.shape[-1]) <= 0, a.mT if triangle in "Ll" else a, 0)
    finite = np.isfinite(read)
    refuse(~finite.all((-2, -1)), "has NaN or infinite entries, so it has no eigenvalues")
    # A GPU runs on after a failed check, and an iteration on NaN might never end.
    values, status, *rows = eigen(where(finite, read, 0), vectors or needs_vectors(a))
    refuse(status != 0, "has eigenvalues that did not converge")
    # Through a product, the gradient of the values reaches the rule with its mask.
    return [values * 1, *(Array(undefined_at_ties(x, values).mT.node) for x in rows if vectors)]


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    return _EighResult(*_spectrum("eigh", a, UPLO, vectors=True))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Array:
    return _spectrum("eigvalsh", a, UPLO, vectors=False)[0]
