"""The traced array. NumPy hands each ufunc and function that meets one to the registry here."""

import functools
import inspect
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from jitgrad.errors import TraceError, error, user_line
from jitgrad.graph import build
from jitgrad.graph.evaluate import evaluate
from jitgrad.graph.node import Failure, Node, Shape, ancestors, describe
from jitgrad.trace.inputs import flatten, host_array, supported
from jitgrad.trace.scope import Capture, active, current, opened

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def implements(*originals: Callable[..., Any]) -> Callable[[Function], Function]:
    """Registers the traced form of NumPy functions or ufuncs."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def dispatch(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if active.scope is None:
        args, kwargs = _replacing((args, kwargs), Operand, _read_only)
        return original(*args, **kwargs)
    if original not in FUNCTIONS:
        raise error(TraceError, f"{_name(original)} is not supported on traced arrays")
    function = FUNCTIONS[original]
    try:
        return function(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise error(TraceError, f"{_name(original)} on a traced array: {mismatch}") from None
        raise


def _name(original: Callable[..., Any]) -> str:
    owner = getattr(original, "__self__", None)
    return f"{owner.__name__}.{original.__name__}" if isinstance(owner, np.ufunc) else original.__name__


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = dispatch(ufunc, operands[::-1] if reflected else operands, {})
        if isinstance(result, Array) and result.dtype == np.float64:
            result.weak = all(map(is_weak, operands))
        return result

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """The plain, reflected and in-place forms of a binary operator."""
    plain = _operator(ufunc)
    return plain, _operator(ufunc, reflected=True), lambda self, other: self._replaced(plain(self, other))


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch(function, args, kwargs)


class Operand:
    """What traced arrays and Variables share: NumPy's operators and methods."""

    __slots__ = ()
    __array_priority__ = __pandas_priority__ = 5000

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    def _read(self) -> Node:
        """The value, as a node of the current scope."""
        raise NotImplementedError

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        """A copy of the value, for a use that the graph cannot see. An exact use would need a gradient."""
        raise NotImplementedError

    def _replaced(self, value: Any) -> Any:
        """The result of an in-place operator."""
        raise NotImplementedError

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __hash__ = object.__hash__
    __getitem__ = _method(operator.getitem)

    sum, mean, var, std, prod = map(_method, (np.sum, np.mean, np.var, np.std, np.prod))
    max, min, argmax, argmin, any, all = map(_method, (np.max, np.min, np.argmax, np.argmin, np.any, np.all))
    dot, take, round, copy = map(_method, (np.dot, np.take, np.round, np.copy))
    ravel, squeeze, swapaxes = map(_method, (np.ravel, np.squeeze, np.swapaxes))
    cumsum, cumprod, repeat, argsort = map(_method, (np.cumsum, np.cumprod, np.repeat, np.argsort))
    diagonal, trace, nonzero = map(_method, (np.diagonal, np.trace, np.nonzero))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return dispatch(np.astype, (self, dtype), {})

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return dispatch(np.clip, (self, min, max), {})

    def flatten(self) -> Any:
        return self.ravel().copy()

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return dispatch(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Any:
        return dispatch(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def item(self) -> Any:
        return self._concrete(".item()", "keep it as an array").item()

    def tolist(self) -> Any:
        return self._concrete(".tolist()", "keep it as an array").tolist()

    def __format__(self, specification: str) -> str:
        if not specification or (active.scope and not active.scope.eager):
            return repr(self)
        return format(self._concrete("format()", "", exact=False), specification)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __len__(self) -> int:
        if not self.shape:
            raise error(TypeError, "a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        advice = "build the new array with np.where or np.concatenate, and give it to a Variable with .assign()"
        raise error(TraceError, f"item assignment is not supported: {advice}")

    def __bool__(self) -> bool:
        return bool(self._concrete("Python's `if`, `while`, `and` or `or`", "choose with np.where", exact=False))

    def __int__(self) -> int:
        return int(self._concrete("int()", "use .astype(int)", exact=False))

    def __index__(self) -> int:
        advice = "pass sizes as Python ints; to index a plain array A, write np.asarray(A, like=i)[i]"
        return operator.index(self._concrete("A Python integer", advice, exact=False))

    def __float__(self) -> float:
        return float(self._concrete("float() or a `math` function", "keep it as an array and use NumPy's functions"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        advice = (
            "write np.stack([a, b]) for np.array([a, b]), A @ x for A.dot(x), "
            "np.asarray(A, like=i)[i] for A[i], and np.asarray(x, like=x) for np.asarray(x)"
        )
        return np.asarray(self._concrete("A plain NumPy array", advice), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs and (active.scope or any(isinstance(x, Operand) for x in kwargs["out"])):
            raise error(TraceError, f"{ufunc.__name__} cannot write in place here: write a = a + b for a += b")
        if method == "at":
            raise error(TraceError, f"{ufunc.__name__}.at is not supported on traced arrays or Variables")
        return dispatch(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return dispatch(function, args, kwargs)


class Array(Operand):
    """Stands for an array while a function is traced or differentiated."""

    __slots__ = ("__weakref__", "aliases", "node", "scope", "shared", "weak")

    def __init__(self, node: Node, *, weak: bool = False, shared: bool = False) -> None:
        self.node = node
        self.scope = current()
        self.weak = weak  # a Python float: it takes the precision of whatever it meets
        self.shared = shared  # in NumPy, its memory would belong to the caller or to a Variable
        self.aliases: list[weakref.ref[Array]] = []  # the arrays that would be views of the same memory
        pending, line = [node], None
        while pending:  # one NumPy call may have made several nodes
            node = pending.pop()
            if node.line is None:
                node.line = line = line or self.scope.blamed or user_line()
                pending.extend(node.inputs)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    def __repr__(self) -> str:
        if self.scope.eager:
            return f"Traced({evaluate(self.node)!r})"
        return f"Traced({describe(self.shape, self.dtype)})"

    def __copy__(self, memo: Any = None) -> "Array":
        return Array(self._read(), weak=self.weak)

    __deepcopy__ = __copy__

    def _read(self) -> Node:
        if self.scope is not active.scope:
            advice = "return it from the function, or assign it to a Variable"
            raise error(
                TraceError, f"a traced array was kept after its trace ended: {advice}\n  made at {self.node.line}"
            )
        return self.node

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        node = self._read()
        if not self.scope.eager:
            raise error(TraceError, f"{use} needs a value, which a traced array does not have yet: {advice}")
        if exact and _carries_gradient(node):
            raise error(TraceError, f"{use} would lose the gradient: {advice}, or call jg.stop_gradient first")
        return np.array(evaluate(node))

    def _replaced(self, value: Any) -> Any:
        if not self.shape:  # NumPy's scalars are immutable
            return value
        if self.shared or any(alias() is not None and alias() is not self for alias in self.aliases):
            message = "an argument, a view or an array with views cannot change in place: write a = a + b for a += b"
            raise error(TraceError, message)
        if value.shape != self.shape or not np.can_cast(value.dtype, self.dtype, "same_kind"):
            given, held = describe(value.shape, value.dtype), describe(self.shape, self.dtype)
            raise error(ValueError, f"an in-place operator cannot store {given} in {held}")
        self.node = Array(build.cast(value.node, self.dtype)).node
        return self


def _carries_gradient(node: Node) -> bool:
    """Whether a source of differentiation, which is always an identity node, can move this one."""
    path = ancestors([node], lambda x: x.dtype.kind == "f" and x.op != "stop_gradient")
    return any(x.op == "identity" for x in path)


def is_weak(x: Any) -> bool:
    return type(x) in (bool, int, float) or (type(x) is Array and x.weak)


def lift(x: Any, dtype: np.dtype | None = None) -> Node:
    """Any array-like as a node of the current scope, cast if a dtype is given."""
    if isinstance(x, Operand):
        node = x._read()
    elif type(x) in (bool, int, float) and dtype is not None:
        try:
            return build.constant(x, dtype)
        except OverflowError as overflow:
            raise error(OverflowError, str(overflow)) from None
    elif isinstance(x, int | float | np.generic):
        node = build.constant(x, host_array(x).dtype)
    elif isinstance(x, list | tuple) and any(isinstance(leaf, Operand) for leaf in flatten(x)[0]):
        node = FUNCTIONS[np.stack](x).node
    else:
        node = _capture(host_array(x))
    return node if dtype is None else build.cast(node, dtype)


def _capture(array: np.ndarray) -> Node:
    scope, dtype = current(), supported(array.dtype)
    if scope.eager:  # a copy, as the caller may overwrite the array before the backward pass
        return Node("data", (), array.shape, dtype, value=array.astype(dtype))
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return build.transpose(_capture(array.T), tuple(reversed(range(array.ndim))))
    if id(array) not in scope.captured or scope.captured[id(array)].detach_if_changed():
        scope.captured[id(array)] = Capture(array, dtype)
    return scope.captured[id(array)].node


def as_array(x: Any) -> Array:
    return x if isinstance(x, Array) else Array(lift(x), weak=type(x) is float)


def view(x: Any, node: Node) -> Array:
    """A result that NumPy would give as a view of `x`."""
    if not isinstance(x, Array):
        return Array(node, shared=True)
    result = Array(node, shared=x.shared)
    result.aliases = x.aliases = x.aliases or [weakref.ref(x)]
    result.aliases.append(weakref.ref(result))
    return result


def _replacing(nest: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    leaves, structure = flatten(nest)
    return structure.unflatten([replace(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves])


def _settled(x: Operand) -> Any:
    value = x._concrete("A result", "", exact=False)
    return value if value.ndim else value[()]


def _read_only(x: Operand) -> Any:
    """NumPy is given a copy of a Variable, so a write to it, or to a view of it, would be lost without a word."""
    value = _settled(x)
    if value.ndim:
        value.flags.writeable = False
    return value


def recorded(function: Function) -> Function:
    """Makes `function` join the scope that calls it, or else run in an eager one and return plain arrays."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if active.scope:
            return function(*args, **kwargs)
        with opened(eager=True):
            return _replacing(function(*args, **kwargs), Array, _settled)

    return run  # type: ignore[return-value]


def check(failed: Array, value: Array, kind: type[Exception], message: str) -> None:
    """Raises `kind` at run time if the scalar `failed` is true. The message's `{}` shows the integer `value`."""
    scope = current()
    node = build.check(lift(failed), lift(value, build.INDEX), Failure(kind, message, user_line()))
    if scope.eager:
        evaluate(node)
    else:
        scope.checks.append(Array(node).node)
