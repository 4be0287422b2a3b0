"""The traced array, and how other values become nodes."""

import operator
import sys
import warnings
import weakref
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error, user_line
from jitgrad.graph import build
from jitgrad.graph.node import Failure, Node, ancestors, building, describe
from jitgrad.graph.sizes import Shape, Size
from jitgrad.graph.symbolic import hint, is_ragged
from jitgrad.trace.assumptions import assume, checked_by_python, give_up, pinned
from jitgrad.trace.inputs import host_array, supported
from jitgrad.trace.integers import interval, limits
from jitgrad.trace.operand import FUNCTIONS, Operand, holds_operand, python_type
from jitgrad.trace.scope import ENDED, Scope, active, current

_FLOATS = {dtype: dtype for dtype in map(np.dtype, "fdFD")}


class _Unknown:
    def __init__(self, node: Node) -> None:
        self._text = f"Traced({describe(node.shape, node.dtype)})"

    def __repr__(self, specification: str = "") -> str:
        return self._text

    __format__ = __repr__


class Array(Operand):
    """Stands for an array while a function is traced or differentiated."""

    __slots__ = ("__weakref__", "aliases", "node", "scope", "shared", "value", "weak")

    value: np.ndarray  # once it has outlived a tape's block

    def __init__(self, node: Node, weak: bool = False, shared: bool = False) -> None:
        self.node = node
        self.scope: Scope = active.scope  # type: ignore[assignment]
        self.weak = weak
        self.shared = shared  # in NumPy, its memory would belong to the caller or to a Variable
        self.aliases: Any = None  # how it looks at memory that other arrays may share
        if (arrays := self.scope.trace.arrays) is not None:
            arrays.append(weakref.ref(self))
        if shared and (arrays := self.scope.trace.borrowed) is not None:
            arrays.append(self)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    def _value(self) -> Any:
        """The value, or else words that stand for it."""
        if self.scope is ENDED:
            return self.value
        trace: Any = self.scope.trace
        return (
            np.asarray(trace.evaluate([self.node])[0]) if self.scope.eager and self.scope.open else _Unknown(self.node)
        )

    def __bool__(self) -> bool:
        trace: Any = self.scope.trace
        if self.scope is active.scope and self.scope.eager and self.node.dtype is build.BOOL and not self.node.shape:
            return bool(trace.evaluate((self.node,))[0])  # eager code comes here for every `if`
        return super().__bool__()

    def _shown(self) -> Any:
        """Text may be a key or a message, so it has to be the real one, and the trace then holds for no other."""
        is_traced = active.scope and self.scope.open and self.scope.trace is active.scope.trace
        value = pinned(self._read(), may_vary=True) if is_traced and self.scope.trace.guess else None
        return self._value() if value is None else value.item() if self.weak else value[()]

    def __repr__(self) -> str:
        return repr(self._shown())

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, specification: str) -> str:
        return format(self._shown(), specification)

    def __hash__(self) -> int:
        """To the user's code a scalar is a key by its value. jitgrad's own tables hold arrays by identity."""
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if self.shape or (caller.startswith("jitgrad.") and not caller.startswith("jitgrad.follow.")):
            return id(self) >> 4
        value = None if self.scope.eager or self.scope is ENDED else pinned(self._read(), may_vary=True)
        advice = "compare it with ==, or pass it as a Python int or a string"
        return hash((self._concrete("A key of a set or dict", advice, exact=False) if value is None else value).item())

    def numpy(self) -> np.ndarray:
        """A copy of the value of an eager array. No gradient flows through it."""
        return self._concrete(".numpy()", "keep it as an array", exact=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype) if self.scope is ENDED else super().__array__(dtype, copy)

    def __float__(self) -> float:
        return float(self.value) if self.scope is ENDED else super().__float__()

    def is_integer(self) -> Any:
        return np.isfinite(self) & (np.floor(self) == self)

    def __copy__(self, memo: Any = None) -> Any:
        return self.numpy() if self.scope is ENDED else Array(self._read(), weak=self.weak)

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        return self._concrete("Pickling", "return it from the function").__reduce__()

    def _read(self) -> Node:
        scope = self.scope
        if scope is active.scope or (scope.open and active.scope and scope.trace is active.scope.trace):
            return self.node
        if scope is ENDED:
            return lift(self.value)
        if scope.site is not None and active.scope and scope.trace is active.scope.trace:
            reason = "this array may or may not be the one that a loop or branch has changed in place"
            give_up(scope.site, f"{reason}: work on a .copy()")
        advice = "return it from the function, or assign it to a Variable"
        raise error(TraceError, f"a traced array was kept after its trace ended: {advice}\n  made at {self.node.line}")

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        if self.scope is not ENDED:
            node = self._read()
            if not self.scope.eager:
                if (value := pinned(node, may_vary=node.size == 1 and node.dtype.kind not in "fc")) is None:
                    raise error(TraceError, f"{use} needs a value, which a traced array does not have yet: {advice}")
                return np.array(value)
            if exact and carries_gradient(node):
                raise error(TraceError, f"{use} would lose the gradient: {advice}, or call jg.stop_gradient first")
            self.scope.trace.escaped += [node] if node.dtype.kind in "fc" else []
        return np.array(self._value())

    def _replaced(self, value: Any) -> Any:
        return value if self.scope is ENDED else FUNCTIONS[operator.iadd](self, value)


def passes_gradient(node: Node) -> bool:
    return (node.dtype.kind in "fc" or node.primitive.several) and node.op != "stop_gradient"


def carries_gradient(node: Node) -> bool:
    """Whether a source of differentiation, which is always an identity node, can move this one."""
    for x in ancestors([node], lambda x: carries_gradient not in x.memo):
        is_moved = x.op == "identity" or any(y.memo[carries_gradient] for y in x.inputs)
        x.memo[carries_gradient] = is_moved and passes_gradient(x)
    return bool(node.memo[carries_gradient])


def stands_for(x: Array) -> type:
    """The type that the value has when the function runs on NumPy's arrays."""
    return python_type(x) or (np.ndarray if x.shape or x.aliases else x.dtype.type)


def shadowing(x: np.ndarray) -> Any:
    """What stands for a plain array that holds traced values, or else the array. `jitgrad.follow` implements it."""
    return FUNCTIONS[shadowing](x)


def lift(x: Any, dtype: np.dtype | None = None) -> Node:
    """Any array-like as a node of the current scope, cast if a dtype is given."""
    if isinstance(x, Operand):
        node = x._read()
        if x.weak and dtype is not None and dtype.kind in "iu" and node.dtype.kind == "i":
            low, high = limits(dtype)
            check_range(Array(node), low, high + 1, OverflowError, f"Python integer {{}} out of bounds for {dtype}")
    elif isinstance(x, np.ndarray) and current().trace.shadows and (shadow := shadowing(x)) is not x:
        node = shadow._read()
    elif type(x) is np.ndarray and x.dtype in _FLOATS:
        node = current().trace.captured(x, _FLOATS[x.dtype])
    elif isinstance(x, (float, np.float32)) and (number := current().trace.number(x)):
        node = number
    elif dtype is not None and (x.__class__ in (bool, int, float) or (x.__class__ is complex and dtype.kind == "c")):
        try:
            return build.constant(x, dtype)
        except OverflowError as overflow:
            raise error(OverflowError, str(overflow)) from None
    elif isinstance(x, int | float | complex | np.generic):
        node = build.constant(x, host_array(hint(x)).dtype)
    elif isinstance(x, list | tuple) and x and (isinstance(x[-1], Operand) or holds_operand(x)):
        node = FUNCTIONS[np.stack](x).node
    else:
        array = host_array(x)
        node = current().trace.captured(array, supported(array.dtype))
    return node if dtype is None else build.cast(node, dtype)


def converted(x: Any, dtype: np.dtype) -> Node:
    """`lift`, for a cast that the user has written. As in NumPy, one from complex to real numbers warns."""
    if python_type(x) or dtype.kind in "bc":
        return lift(x, dtype)
    if (node := lift(x)).dtype.kind != "c":
        return build.cast(node, dtype)
    line, message = user_line(), "Casting complex values to real discards the imaginary part"
    warnings.warn_explicit(message, np.exceptions.ComplexWarning, line.file, line.number)
    return build.cast(build.elementwise("real", node), dtype)


def as_array(x: Any) -> Array:
    """Only a float or a complex stays weak. An int or a bool, plain or traced, becomes NumPy's."""
    if type(x) is Array:
        weak = x.weak and x.node.dtype.kind in "fc"
        return Array(x._read(), weak) if x.scope is ENDED or weak != x.weak else x
    return Array(lift(x), weak=x.__class__ in (float, complex))


def require(node: Node) -> None:
    """Has a check, or a control node with checks inside, run even if nothing uses it."""
    scope = current()
    trace: Any = scope.trace
    if scope.eager and building.recorder:  # or else the call in progress does this as it returns
        effects = trace.effects
        trace.evaluate([node])
        trace.effects = effects
    else:
        scope.checks.append(node)


def check(failed: Array, value: Array, kind: type[Exception], message: str, *sizes: Size) -> None:
    """Raises `kind` at run time if the scalar `failed` is true. Each `{}` shows the integer `value`, then a size."""
    nodes, failure = (lift(failed), lift(value, build.INDEX)), Failure(kind, message, user_line(), sizes)
    if not checked_by_python(*nodes, failure):
        require(build.check(*nodes, failure))


def check_range(values: Array, low: int, high: int, kind: type[Exception], message: str, *sizes: Size) -> None:
    """Raises at run time unless `low <= values < high`. The message's first `{}` shows the integer farthest out."""
    values = Array(lift(values))
    known = interval(values.node)
    if is_ragged(high):  # the error comes from a trace that has the length
        return assume(lift(np.any((values < low) | (values >= high))), current().trace.ragged.site(high))
    if not values.size or known.within(low, high - 1):
        return
    if is_ragged(values.size):  # which may turn out to be zero
        least, most = values.min(initial=np.iinfo(values.dtype).max), values.max(initial=np.iinfo(values.dtype).min)
    else:
        least, most = (values.min(), values.max()) if values.shape else (values, values)
    if known.low >= low:
        check(most >= high, most, kind, message, *sizes)
    elif known.high < high:
        check(least < low, least, kind, message, *sizes)
    else:
        farthest: Any = np.where(least < low, least, most) if values.shape else most
        check((least < low) | (most >= high), farthest, kind, message, *sizes)
