"""SciPy's constructors and other functions of sparse matrices, on traced values."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jitgrad.errors import error
from jitgrad.follow.calls import follows, holds_traced, used
from jitgrad.libraries.forms import Original
from jitgrad.libraries.sparse import patterns
from jitgrad.libraries.sparse.matrices import Traced, is_traced, paired, traced
from jitgrad.libraries.sparse.patterns import KINDS, kind_like, split
from jitgrad.libraries.sparse.storage import dense, known
from jitgrad.trace.array import Array
from jitgrad.trace.operand import Function


def on_traced(*originals: Any) -> Callable[[Function], Function]:
    """Registers `form(original, *args, **kwargs)` for the calls that have a traced value among their arguments."""

    def register(form: Function) -> Function:
        def chosen(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = used(args), used(kwargs)
            return form(original, *args, **kwargs) if is_traced([*args, *kwargs.values()]) else NotImplemented

        follows(*originals)(chosen)
        return form

    return register


class _Numbering:
    """Numbers the values of several operands in one run."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._next, self.is_loose = 1, False

    def _add(self, values: Any) -> int:
        self._values.append(values.ravel())
        self._next += values.size
        return self._next - values.size

    def of_array(self, x: Any) -> Any:
        values, self.is_loose = dense(x), True
        return (self._add(values) + np.arange(float(values.size)).reshape(values.shape))[()]

    def of_matrix(self, x: Any) -> Any:
        matrix = traced(x)._merged()
        self.is_loose |= matrix._loose or matrix.format == "dia"
        numbered = matrix._pattern.numbered(self._add(matrix._values))
        return numbered if sparse.issparse(x) else numbered.toarray()  # which SciPy may treat in another way

    def result(self, numbered: Any, dtype: Any) -> Any:
        values = np.concatenate(self._values)
        return Traced.rearranged(numbered, values if dtype is None else values.astype(dtype), self.is_loose)


def _arguments(original: Original, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The first argument, the dtype, and the others by name with plain values."""
    given = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    first, dtype = given.pop(next(iter(given))), given.pop("dtype", None)
    return first, dtype, {name: known(x) for name, x in given.items()}


@on_traced(sparse.bmat, sparse.block_array)
def _blocks(original: Original, *args: Any, **kwargs: Any) -> Any:
    (rows, dtype, options), numbering = _arguments(original, args, kwargs), _Numbering()
    blocks = np.empty((len(rows), len(rows[0])), object)
    for i, row in enumerate(rows):
        for j, block in zip(range(blocks.shape[1]), row, strict=True):
            blocks[i, j] = None if block is None else numbering.of_matrix(block)
    return numbering.result(original(blocks, **options), dtype)


@on_traced(sparse.hstack, sparse.vstack, sparse.block_diag)
def _joined(original: Original, *args: Any, **kwargs: Any) -> Any:
    (blocks, dtype, options), numbering = _arguments(original, args, kwargs), _Numbering()
    blocks = [x if sparse.issparse(x) else np.atleast_2d(dense(x) if holds_traced(x) else x) for x in blocks]
    return numbering.result(original(list(map(numbering.of_matrix, blocks)), **options), dtype)


@on_traced(sparse.tril, sparse.triu)
def _triangle(original: Original, *args: Any, **kwargs: Any) -> Any:
    (matrix, _, options), numbering = _arguments(original, args, kwargs), _Numbering()
    return numbering.result(original(numbering.of_matrix(matrix), **options), None)


@on_traced(sparse.diags, sparse.diags_array, sparse.spdiags)
def _diagonals(original: Original, *args: Any, **kwargs: Any) -> Any:
    (given, dtype, options), numbering = _arguments(original, args, kwargs), _Numbering()
    is_ragged = isinstance(given, list | tuple) and any(isinstance(x, list | tuple) or np.ndim(x) for x in given)
    numbers = list(map(numbering.of_array, given)) if is_ragged else numbering.of_array(given)
    result = numbering.result(original(numbers, **options), dtype)
    is_promoted = dtype is None and original is not sparse.spdiags and result.dtype.kind in "biu"
    return result.astype(float) if is_promoted else result


@on_traced(*KINDS)
def _constructed(kind: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, **options: Any) -> Any:
    shape, name = known(shape), kind.__name__[:3]
    options = {key: known(x) for key, x in options.items()}
    if not is_traced(arg1) or (type(arg1) is tuple and not (is_traced(arg1[0]) and dense(arg1[0]).ndim)):
        return kind(known(arg1), shape, dtype, copy, **options)
    if type(arg1) is tuple:
        values, index = dense(arg1[0]), known(arg1[1:])
        is_listed = len(index) == 1 and name != "dia"
        numbers = np.arange(1.0, values.size + 1).reshape(values.shape)
        try:
            numbered = (kind_like(kind, "coo") if is_listed else kind)((numbers, *index), shape, copy=True)
        except ValueError as failure:
            raise error(ValueError, str(failure)) from None
        is_whole = numbered.data.shape == values.shape
        matrix = Traced(split(numbered)[0], values) if is_whole else Traced.rearranged(numbered, values, False)
    else:
        matrix = traced(
            arg1 if sparse.issparse(arg1) or issubclass(kind, sparse.sparray) else np.atleast_2d(dense(arg1))
        )
        if shape is not None and tuple(shape) != matrix.shape:
            matrix._refuse("another shape")
        own = kind_like(kind, matrix.format)
        matrix = Traced(patterns.relabelled(matrix._pattern, own), matrix._values, matrix._loose)
    options.pop("maxprint", None)
    matrix = matrix._converted(name, copy, **{key: x for key, x in options.items() if x is not None})
    return matrix if dtype is None else matrix.astype(dtype, copy=False)


@on_traced(sparse.kron)
def _kron(original: Original, A: Any, B: Any, format: str | None = None) -> Any:
    a, b = traced(A), traced(B)
    if a.ndim != 2 or b.ndim != 2:
        a._refuse("kron of a vector")
    has_array = any(isinstance(x, sparse.sparray) for x in (A, B))
    is_blocked = 2 * len(b._pattern.keys) >= math.prod(b.shape) and format in (None, "bsr")
    kind = kind_like(sparse.coo_array if has_array else sparse.coo_matrix, "coo" if is_blocked else format or "coo")
    result = paired(patterns.by_blocks, kind, (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]), a, b)
    return result._converted("bsr", blocksize=b.shape) if is_blocked else result


@on_traced(sparse.kronsum)
def _kronsum(original: Original, A: Any, B: Any, format: str | None = None) -> Any:
    identity = sparse.eye_array if any(isinstance(x, sparse.sparray) for x in (A, B)) else sparse.eye
    left, right = (identity(np.shape(x)[0], dtype=bool) for x in (B, A))
    return (_kron(sparse.kron, left, A, "coo") + _kron(sparse.kron, B, right, "coo")).asformat(format)


@on_traced(sparse.find)
def _find(original: Original, A: Any) -> tuple[np.ndarray, np.ndarray, Array]:
    entries = traced(A)._as(sparse.coo_array)
    entries.eliminate_zeros()
    return entries.row.copy(), entries.col.copy(), entries.data
