"""Sparse linear systems. SciPy solves them on the host, and the gradient solves the transposed system."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse import linalg

from jitgrad.autodiff.control import scan, while_loop
from jitgrad.autodiff.rules import gradient_of
from jitgrad.errors import TraceError, error
from jitgrad.follow.calls import applied, callee, follows_special, holds_traced, used
from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitive import Risk
from jitgrad.graph.primitives.sparse import ByColumns
from jitgrad.libraries.forms import Original
from jitgrad.libraries.sparse.construction import on_traced
from jitgrad.libraries.sparse.matrices import Traced, matrix_power, traced
from jitgrad.libraries.sparse.patterns import Pattern
from jitgrad.libraries.sparse.products import routine, sampled
from jitgrad.libraries.sparse.storage import dense
from jitgrad.trace.array import Array, check, lift
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.stable import constant

_LONGEST_STEP, _TERMS = 2, 25  # of `expm_multiply`: 2**25 / 25! is 2e-18


class Direct(NamedTuple):
    """Solves by SuperLU. A singular matrix gives NaN, as it does in `spsolve`."""

    pattern: Pattern
    options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        return "SuperLU"

    def __call__(self, values: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
        factors = _factorised(self, values.dtype, values.tobytes())
        return np.full_like(b, np.nan) if factors is None else factors.solve(b, "NT"[transposed])


@functools.lru_cache(maxsize=4)
def _factorised(solver: Direct, dtype: np.dtype, contents: bytes) -> Any:
    """The gradient, and any later solve with the same values, finds the factors here."""
    values = np.frombuffer(contents, dtype).reshape(solver.pattern.data_shape).copy()
    try:
        return linalg.splu(solver.pattern.plain(values).tocsc(), **dict(solver.options))
    except RuntimeError:
        return None


class Factored(NamedTuple):
    """Solves by the factors of a plain matrix."""

    factors: Any
    pattern: None = None

    def __str__(self) -> str:
        return "SuperLU"

    def __call__(self, values: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
        return self.factors.solve(b, "NT"[transposed])


class Iterative(NamedTuple):
    """Solves by a Krylov method, and gives NaN if that does not converge."""

    pattern: Pattern
    method: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        return self.method.__name__

    def __call__(self, values: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
        matrix, x = self.pattern.plain(values.reshape(self.pattern.data_shape).copy()).tocsr(), np.empty_like(b)
        for column, side in zip(x.T, b.T):
            found, failed = self.method(matrix.T if transposed else matrix, side, **dict(self.options))
            column[:] = np.nan if failed else found
        return x


Solver = Direct | Factored | Iterative


def _solve(values: np.ndarray, b: np.ndarray, solver: Solver, transposed: bool) -> list[np.ndarray]:
    """The solution for each column of `b`."""
    x = np.empty(b.shape, b.dtype)
    for i in np.ndindex(b.shape[:-2]):
        x[i] = solver(values[i], b[i], transposed)
    return [x]


def _cost(node: Node) -> float:
    return sum(x.size for x in node.inputs)


ByColumns("sparse_solve", function=_solve, cost=_cost)


@gradient_of("sparse_solve")
def _gradient(
    dys: Any, ys: Any, values: Any, b: Any, wanted: Sequence[Risk], solver: Solver, transposed: bool
) -> tuple[Any, Any]:
    db = routine("sparse_solve", values, dys[0], b.shape, solver=solver, transposed=not transposed)
    if not (wanted[0] and solver.pattern):
        return None, db
    return -sampled(db, ys[0], solver.pattern.terms.T if transposed else solver.pattern.terms), db


def _solved(solver: Solver, values: Any, side: int, b: Any, transposed: bool = False) -> Any:
    b = dense(b)
    if b.ndim not in (1, 2) or len(b) != side:
        raise error(ValueError, f"a sparse matrix of side {side} cannot solve for an array of shape {b.shape}")
    dtype = np.result_type(values.dtype, b.real.dtype, np.float32)

    def solve(part: Any) -> Any:
        columns = Array(lift(part if b.ndim == 2 else part[:, None], dtype))
        options = {"solver": solver, "transposed": transposed}
        return routine("sparse_solve", values.ravel().astype(dtype), columns, columns.shape, **options).reshape(b.shape)

    return by_parts(solve, b)


def _system(A: Traced, b: Any, solver: Callable[[Pattern], Solver], transposed: bool = False) -> Any:
    """A complex system is solved as a real one of twice the size."""
    if A.ndim != 2 or A.shape[0] != A.shape[1]:
        raise error(ValueError, f"a sparse system must be square, not of shape {A.shape}")
    if A.dtype.kind != "c":
        return _solved(solver(A._pattern), A._values, A.shape[0], b, transposed)
    A, b, kron = A.T if transposed else A, dense(b), callee(sparse.kron)
    pairs = kron(sparse.eye_array(2, dtype=np.int8), A.real, "csr")
    pairs += kron(sparse.coo_array(np.array([[0, -1], [1, 0]], np.int8)), A.imag, "csr")
    x = _system(pairs, np.concatenate([b.real, b.imag]), solver)
    return x[: len(b)] + 1j * x[len(b) :]


@on_traced(linalg.spsolve)
def _spsolve(original: Original, A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    sides = traced(b).toarray() if sparse.issparse(b) else dense(b)
    x = _system(traced(A), sides, functools.partial(Direct, options=(("permc_spec", permc_spec),)))
    return x.ravel() if x.shape[1:] in ((), (1,)) else traced(x)._as(traced(A)._kind) if sparse.issparse(b) else x


@on_traced(linalg.spsolve_triangular)
def _spsolve_triangular(
    original: Original,
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    offset = -int(unit_diagonal) if lower else int(unit_diagonal)
    triangle = callee(sparse.tril if lower else sparse.triu)(traced(A), offset)
    if unit_diagonal:
        triangle += sparse.eye_array(triangle.shape[0], dtype=triangle.dtype)
    zeros = np.sum(triangle.diagonal() == 0)
    check(zeros > 0, zeros, np.linalg.LinAlgError, "A is singular: its diagonal has {} zeros")
    return _system(
        triangle, b, functools.partial(Direct, options=(("permc_spec", "NATURAL"), ("diag_pivot_thresh", 0)))
    )


class Factorisation:
    """Stands for the `SuperLU` of a traced matrix."""

    def __init__(self, matrix: Traced, options: dict[str, Any]) -> None:
        self._matrix, self.shape = matrix.copy(), matrix.shape
        self._solver = functools.partial(Direct, options=tuple(options.items()))

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        if trans not in ("N", "T", "H"):
            raise error(ValueError, "trans must be N, T, or H")
        return _system(self._matrix.conj() if trans == "H" else self._matrix, rhs, self._solver, trans != "N")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(linalg.SuperLU, name):
            raise AttributeError(name)
        raise error(TraceError, f"the factors of a traced sparse matrix have no .{name}: they can only solve")


@on_traced(linalg.splu)
def _splu(original: Original, A: Any, permc_spec: str | None = None, **options: Any) -> Factorisation:
    if options.pop("options", None):
        raise error(TraceError, "splu does not support options= on a traced matrix: leave it out")
    return Factorisation(traced(A), {"permc_spec": permc_spec, **options})


@on_traced(linalg.factorized)
def _factorized(original: Original, A: Any) -> Callable[..., Any]:
    return Factorisation(traced(A), {}).solve


@follows_special(linalg.SuperLU, "solve")
def _solve_by_factors(factors: Any, rhs: Any, trans: str = "N") -> Any:
    if not holds_traced(rhs := used(rhs)):
        return applied(factors.solve, (rhs, trans), {})
    dtype = factors.solve(np.zeros((factors.shape[0], 0), bool), trans).dtype
    if dtype.kind == "c":
        raise error(TraceError, "complex factors cannot solve for a traced array: call spsolve on the matrix")
    rhs = dense(rhs)
    if not np.can_cast(rhs.dtype, dtype):
        raise error(TypeError, f"factors of {dtype} cannot solve for an array of {rhs.dtype}")
    return _solved(Factored(factors), Array(build.constant(0, dtype, (1,))), factors.shape[0], rhs, trans != "N")


@on_traced(linalg.cg, linalg.bicgstab, linalg.gmres)
def _iterated(original: Original, A: Any, b: Any, x0: Any = None, **options: Any) -> tuple[Any, int]:
    """The gradient is that of the exact solution, so a solve that has not converged is an error."""
    given = {name: x for name, x in {"x0": x0, **options}.items() if x is not None and not (name == "atol" and x == 0)}
    if others := given.keys() - {"rtol", "maxiter", "restart"}:
        raise error(TraceError, f"{original.__name__} does not support {min(others)}= on traced values: leave it out")
    if isinstance(A, linalg.LinearOperator) or traced(A).dtype.kind == "c":
        raise error(TraceError, f"{original.__name__} needs a real matrix to be traced: use spsolve, or jg.callback")
    x = _system(traced(A), dense(b).ravel(), lambda pattern: Iterative(pattern, original, tuple(given.items())))
    failed = np.isnan(x).any()
    check(failed, failed, np.linalg.LinAlgError, f"{original.__name__} has not converged: raise maxiter or rtol")
    return x, 0


@on_traced(linalg.inv, linalg.expm)
def _filled_in(original: Original, A: Any) -> Any:
    """The result has few zeros, if any, so it is made from the dense matrix."""
    result = callee(getattr(scipy.linalg, original.__name__))(traced(A).toarray() if sparse.issparse(A) else A)
    return traced(result)._as(traced(A)._kind) if sparse.issparse(A) else result


@on_traced(linalg.expm_multiply)
def _exponential_times(original: Original, A: Any, B: Any, *times: Any, traceA: Any = None, **options: Any) -> Any:
    """Taylor's series, in steps that are short enough for it to converge to rounding."""
    if any(x is not None for x in (*times, *options.values())) or isinstance(A, linalg.LinearOperator):
        raise error(TraceError, "expm_multiply takes a matrix and no times on traced values: call it for each time")
    A, B = traced(A) if sparse.issparse(A) else dense(A), dense(B)
    size = constant(dense(abs(A).sum(0)).max())
    steps = np.where(np.isfinite(size), np.maximum(np.ceil(size / _LONGEST_STEP), 1), 1)

    def add_term(sums: Any, order: Any) -> Any:
        term = dense(A @ sums[1]) / (steps * order)
        return (sums[0] + term, term), None

    def step(state: Any) -> Any:
        return state[0] + 1, scan(add_term, (state[1],) * 2, np.arange(1, _TERMS, dtype=steps.dtype))[0][0]

    return while_loop(lambda state: state[0] < steps, step, (0, B.astype(np.result_type(A.dtype, B, steps))))[1]


@on_traced(linalg.norm)
def _norm(original: Original, x: Any, ord: Any = None, axis: int | None = None) -> Any:
    matrix = abs(traced(x))
    if axis is None and ord in (1, np.inf):
        return dense(matrix.sum(int(ord != 1))).max()
    if ord not in (None, "fro" if axis is None else 2):
        matrix._refuse(f"norm with ord={ord!r}")
    return (
        np.linalg.norm(matrix._as(sparse.csr_array)._values)
        if axis is None
        else np.sqrt(dense(matrix.power(2).sum(axis)).ravel())
    )


on_traced(linalg.matrix_power)(lambda original, A, power: matrix_power(A, power))
