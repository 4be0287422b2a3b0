"""How SciPy's own sparse objects come to meet traced values: by operators, methods, assignment, and as nests."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow import reads
from jitgrad.follow.calls import applied, follows_special, holds_traced, used
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.operators import IN_PLACE
from jitgrad.follow.outside import outside
from jitgrad.libraries.sparse.matrices import PROMOTED, Traced, is_traced, read_pattern, traced
from jitgrad.libraries.sparse.patterns import KINDS, LISTED, Pattern, split
from jitgrad.libraries.sparse.storage import is_scalar, known
from jitgrad.trace.array import Array
from jitgrad.trace.journal import Place
from jitgrad.trace.nests import SPARSE_KINDS, Sparse
from jitgrad.trace.scope import current

_OF_PATTERN = ("shape", "ndim", "nnz", "size", "format")


class _Values(Place):
    """Those of a promoted matrix. If it outlives eager code, it is given them, and is plain again."""

    def get(self) -> Any:
        return traced(self.owner)._values

    def set(self, value: Any) -> None:
        vars(self.owner).update(vars(vars(self.owner).pop(PROMOTED)._pattern.plain(value)))


def _writable(matrix: Any) -> Traced:
    """What takes a write of traced values. A plain matrix gives up its own, so that no code can read stale ones."""
    if isinstance(matrix, Traced) or PROMOTED in vars(matrix):
        return traced(matrix)
    if (found := outside()) and found.has(matrix):
        raise error(TraceError, "a sparse matrix from outside cannot take traced values: write to a .copy() of it")
    require_plain("A change to a sparse matrix")
    stand_in = traced(matrix).copy()
    vars(matrix).clear()
    vars(matrix).update({PROMOTED: stand_in, "_shape": stand_in.shape})
    if current().trace.eager:
        current().trace.touched[id(matrix), None] = _Values(matrix), 0
    return stand_in


def _operate(name: str, matrix: Any, *other: Any) -> Any:
    """An operator. Plain arrays and stored values that meet traced ones are read in place, and need no guard."""
    other = tuple(map(used, other))
    if not is_traced([matrix, *other]):
        return NotImplemented
    reads.walk([x for x in other if isinstance(x, list | tuple)])
    return getattr(traced(matrix), name)(*other)


def _call(name: str, matrix: Any, *args: Any, **kwargs: Any) -> Any:
    if name == "setdiag":
        require_plain("A change to a sparse matrix")
    if not is_traced([matrix, *args, *kwargs.values()]):
        return applied(getattr(matrix, name), args, kwargs)
    return applied(getattr(_writable(matrix) if name == "setdiag" else traced(matrix), name), args, kwargs)


def _attribute(matrix: Any, name: str) -> Any:
    if PROMOTED in vars(matrix):
        return getattr(traced(matrix), name)
    if name in _OF_PATTERN:
        read_pattern(matrix)
        return getattr(matrix, name)
    is_computed = name not in vars(matrix) and name != "setdiag" and not name.startswith("_")
    return getattr(traced(matrix), name) if is_computed and is_traced(matrix) else NotImplemented


def _item(matrix: Any, key: Any) -> Any:
    reads.walk(key)
    return traced(matrix)[key] if is_traced(matrix) else applied(operator.getitem, (matrix, known(key)), {})


def _store(matrix: Any, key: Any, value: Any) -> None:
    require_plain("A change to a sparse matrix")
    value = traced(value) if type(value) in KINDS and is_traced(value) else value
    applied(operator.setitem, (_writable(matrix) if is_traced([matrix, value]) else matrix, known(key), value), {})


def _scale(name: str, matrix: Any, other: Any) -> Any:
    """`*=` or `/=`."""
    if not is_traced([matrix, other]):
        require_plain("A change to a sparse matrix")
        return applied(getattr(operator, f"i{name}"), (matrix, other), {})
    if not is_scalar(other):
        return NotImplemented
    if isinstance(matrix, Traced) or matrix.format in LISTED or PROMOTED in vars(matrix):
        getattr(_writable(matrix), f"__i{name}__")(other)
    else:
        read_pattern(matrix)
        IN_PLACE[name](matrix.data, other)
    return matrix


def _accumulate(name: str, matrix: Any, other: Any) -> Any:
    """`+=` or `-=`, which only LIL does in place."""
    if matrix.format != "lil":
        return NotImplemented
    if not is_traced([matrix, other]):
        require_plain("A change to a sparse matrix")
        return applied(getattr(operator, f"i{name}"), (matrix, other), {})
    total = traced(getattr(traced(matrix), f"__{name}__")(other))
    _writable(matrix)._change(total._as(matrix.__class__))
    return matrix


def _split(matrix: Any) -> tuple[Pattern, Any]:
    return traced(matrix)._settled() if isinstance(matrix, Traced) or PROMOTED in vars(matrix) else split(matrix)


def _joined(pattern: Pattern, values: Any) -> Any:
    if getattr(values, "shape", None) != pattern.data_shape:
        raise error(TraceError, f"a {pattern} cannot be batched, sliced or stacked here: use its .data or .toarray()")
    if not holds_traced(values):
        return pattern.plain(np.asarray(values))
    matrix = Traced(pattern, values if isinstance(values, Array) else values[...])
    matrix._is_borrowed = True
    return matrix


_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "matmul") for side in ("", "r")]
_FORMS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_operate, name) for name in (*_OPERATORS, "__truediv__", "__pow__")},
    **{f"__i{name}__": functools.partial(_scale, name) for name in ("mul", "truediv")},
    **{f"__i{name}__": functools.partial(_accumulate, name) for name in ("add", "sub")},
    "__neg__": lambda x: -traced(x) if is_traced(x) else applied(operator.neg, (x,), {}),
    "__getitem__": _item,
    "__setitem__": _store,
}
_PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    "attribute": _attribute,
    **{x: functools.partial(_call, x) for x in ("dot", "multiply", "setdiag")},
}

for _kind in (*KINDS, Traced):
    SPARSE_KINDS[_kind] = Sparse(_split, _joined)
    for _name, _form in (_FORMS | _PLAIN_FORMS if _kind in KINDS else _FORMS).items():
        follows_special(_kind, _name)(_form)
