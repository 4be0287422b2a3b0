"""NumPy's operators, methods and protocols, which hand each call that meets a traced value to a registry."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from jitgrad.errors import NUMPY_LACKS, TraceError, error, explain_absence
from jitgrad.errors.tracebacks import FLATTEN, trim
from jitgrad.graph.node import Node, Shape, building
from jitgrad.trace.advice import ABSENT, PLAIN_TARGET, conversion, mismatched, unsupported
from jitgrad.trace.inputs import flatten, is_array
from jitgrad.trace.kinds import FOREIGN
from jitgrad.trace.libraries import load_forms
from jitgrad.trace.scope import active

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
SPECIAL_UFUNCS: dict[str, Callable[..., Any]] = {}  # by name, so that the library that has them need not be imported
BY_OPERATOR: dict[str, Any] = {}  # the keywords of an operator's call: to a matrix, `*` is not np.multiply
IN_PLACE: dict[str, Any] = {}  # and those of `array += other`


def implements(*originals: Callable[..., Any]) -> Callable[[Function], Function]:
    """Registers the traced form of NumPy functions or ufuncs."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def mixed(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call with another library's array among its operands, which `jitgrad.interop` implements."""
    return FUNCTIONS[mixed](original, args, kwargs)


def on_symbols(original: Callable[..., Any], args: Any, kwargs: dict[str, Any], traced: Callable[[], Any]) -> Any:
    """A call in a trace whose sizes have symbols, which `jitgrad.trace.sized` implements."""
    return FUNCTIONS[on_symbols](original, args, kwargs, traced)


def dispatch(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for x in args:
        if FOREIGN[type(x)]:
            return mixed(original, args, kwargs)
    if (scope := active.scope) is None:
        args, kwargs = replacing((args, kwargs), Operand, _read_only)
        return original(*args, **kwargs)
    function = FUNCTIONS.get(original)
    if function is None and isinstance(original, np.ufunc):
        function = SPECIAL_UFUNCS.get(original.__name__)
    if function is None:
        if load_forms(getattr(original, "__module__", "scipy.special")):  # SciPy's ufuncs name no module
            return dispatch(original, args, kwargs)
        raise unsupported(original)
    try:
        if scope.trace.checked:
            return scope.trace.checked(original, args, kwargs)
        if active.overrides is not None:
            return active.overrides(original, function, args, kwargs)
        if scope.trace.symbols and building.recorder:
            return on_symbols(original, args, kwargs, lambda: scope.trace.call(function, args, kwargs, original))
        return scope.trace.call(function, args, kwargs, original)
    except Exception as failure:
        if isinstance(failure, TypeError) and (refusal := mismatched(original, function, args, kwargs)):
            raise refusal from None
        if scope.trace.arrays is not None:  # in a tape's block, no call of ours encloses this one
            trim(failure)
        raise


def _change(original: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> None:
    """Calls a function that changes its first argument."""
    if not isinstance(target, Operand):
        if active.scope:
            raise error(TraceError, PLAIN_TARGET)
        args, kwargs = replacing((args, kwargs), Operand, _read_only)
        original(target, *args, **kwargs)
    elif active.scope:
        dispatch(original, (target, *args), kwargs)
    else:
        value = target._concrete("A write", "", exact=False)
        _change(original, value, *args, **kwargs)
        if target._replaced(value) is not target:
            raise error(TraceError, "an array from a finished tape cannot change in place: change its .numpy()")


def _call_ufunc(ufunc: np.ufunc, inputs: tuple[Any, ...], out: Any = None, where: Any = True, **options: Any) -> Any:
    dtype = options.pop("dtype", None)
    if dtype is not None and np.dtype(dtype).kind == "b":  # a comparison would not cast its operands to this
        raise error(TraceError, f"{ufunc.__name__} does not support dtype=bool on traced arrays: use .astype(bool)")
    if dtype is not None:
        inputs = tuple(x.astype(dtype) if hasattr(x, "astype") else np.asarray(x, dtype) for x in inputs)
    if options and ufunc.signature is None:
        raise error(
            TraceError, f"{ufunc.__name__} does not support {', '.join(options)}= on traced arrays: leave it out"
        )
    result = dispatch(ufunc, inputs, options)
    if out is None:
        return result if where is True or ufunc.nout > 1 else np.where(where, result, result.dtype.type(0))
    for target, value in zip(out, result if ufunc.nout > 1 else [result]):
        _change(np.copyto, target, value, where=where)
    return out if ufunc.nout > 1 else out[0]


_PYTHON_TYPES = {"b": bool, "f": float, "c": complex}
CHANGING = frozenset({np.copyto, np.fill_diagonal, np.put, np.put_along_axis, np.putmask, np.place})


_PYTHON_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.multiply: operator.mul,
    np.add: operator.add,
    np.subtract: operator.sub,
    np.divide: operator.truediv,
    np.power: pow,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        ordered = operands[::-1] if reflected else operands
        if operands[-1] is None and ufunc in (np.equal, np.not_equal) and not FOREIGN[type(operands[0])]:
            differs = ufunc is np.not_equal
            return differs if operands[0].weak else np.full(operands[0].shape, differs)[()]
        if operands[0].weak:
            if is_weak(operands[-1]) and len(operands) < 3:
                return FUNCTIONS[is_weak](ufunc, ordered)
            if operands[0].dtype.kind not in "fc" and not is_array(operands[-1]) and ufunc in _PYTHON_OPERATORS:
                # As in `[0.0] * i`, `i == None` or `pow(i, 2, 7)`, which need the int itself.
                return _PYTHON_OPERATORS[ufunc](*[operator.index(x) if isinstance(x, Operand) else x for x in ordered])
        return dispatch(ufunc, ordered, BY_OPERATOR)

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """The plain, reflected and in-place forms of a binary operator."""
    plain = _operator(ufunc)

    def in_place(self: Any, other: Any) -> Any:
        if FOREIGN[type(other)] and not FOREIGN[type(self)] and self.shape:
            return mixed(ufunc, (self, other), IN_PLACE)
        return self._replaced(plain(self, other))

    return plain, _operator(ufunc, reflected=True), in_place


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: dispatch(function, args, kwargs)


def _part(function: Any) -> property:
    def assign(self: Any, value: Any) -> None:
        if function is np.imag and self.dtype.kind != "c":
            raise error(TypeError, "an array of real numbers has no imaginary part to set")
        if active.scope:
            dispatch(function, (self,), {})[...] = value
        else:
            _change(setattr, self, function.__name__, value)

    return property(_method(function), assign)


class Operand:
    """What traced arrays and Variables share: NumPy's operators and methods."""

    __slots__ = ()
    weak = False  # whether it stands for a Python number, which takes the dtype of whatever it meets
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
    dot, take, round = map(_method, (np.dot, np.take, np.round))
    ravel, squeeze, swapaxes = map(_method, (np.ravel, np.squeeze, np.swapaxes))
    cumsum, cumprod, repeat, argsort = map(_method, (np.cumsum, np.cumprod, np.repeat, np.argsort))
    diagonal, trace, nonzero, searchsorted = map(_method, (np.diagonal, np.trace, np.nonzero, np.searchsorted))
    argpartition, choose = map(_method, (np.argpartition, np.choose))
    real, imag = _part(np.real), _part(np.imag)
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def conjugate(self) -> Any:
        if self.dtype.kind != "c":
            return self.real
        return FUNCTIONS[is_weak](np.conjugate, (self,)) if self.weak else dispatch(np.conjugate, (self,), {})

    conj = conjugate

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = dispatch(np.sort, (self, axis), options)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self[...] = dispatch(np.partition, (self, kth, axis), {})

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return dispatch(np.compress, (condition, self, axis), {})

    def astype(
        self, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        if casting != "unsafe":
            np.zeros((), self.dtype).astype(dtype, casting=casting)  # type: ignore[call-overload]
        result = dispatch(np.astype, (self, dtype), {}) if copy or self.dtype != dtype else self
        return result.copy(order) if order in ("C", "F") and result is not self else result

    def put(self, indices: Any, values: Any) -> None:
        _change(np.put, self, indices, values)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return dispatch(np.clip, (self, min, max), {})

    def copy(self, order: str = "C") -> Any:
        return dispatch(np.copy, (self, order), {})

    def flatten(self, order: str = "C") -> Any:
        if isinstance(order, int):
            raise error(TypeError, FLATTEN)
        return self.reshape(-1, order=order).copy()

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

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, ndigits: int | None = None) -> Any:
        return dispatch(round, (self, ndigits), {})

    def __len__(self) -> int:
        if not self.shape:
            raise error(TypeError, "a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise error(TypeError, "a 0-d array cannot be iterated over")
        return (self[i] for whole in [self] for i in range(len(whole)))  # `np.iterable` need not ask for the length

    def __setitem__(self, key: Any, value: Any) -> None:
        _change(operator.setitem, self, key, value)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise error(ValueError, f"the truth of an array of shape {self.shape} is ambiguous: use .any() or .all()")
        advice = "choose with np.where(test, a, b) or jg.cond, or loop with jg.while_loop"
        return bool(self._as(np.bool_)._concrete("Python's `if`, `while`, `and` or `or`", advice, exact=False))

    def _as(self, dtype: type) -> "Operand":
        """A trace holds for all calls that have the same converted value, which is more than have the same float."""
        return self.astype(dtype) if self.dtype.kind in "fc" and active.scope and not active.scope.eager else self

    def __int__(self) -> int:
        return int(self._as(np.int64)._concrete("int()", "use .astype(int)", exact=False))

    def __index__(self) -> int:
        advice = "work this size out before the call, and pass it as a Python int"
        value = self._concrete("A Python integer", advice, exact=False)
        return operator.index(value.item() if self.weak else value)

    def __float__(self) -> float:
        return float(self._concrete(*conversion("A Python float")))

    def __complex__(self) -> complex:
        return complex(self._concrete(*conversion("A Python complex")))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._concrete(*conversion("A plain NumPy array")), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at":
            return _change(ufunc.at, *inputs)
        if method == "outer" and active.scope:
            first, second = (dispatch(np.array, (x,), {}) for x in inputs)
            inputs = first.reshape(first.shape + (1,) * second.ndim), second
        elif method != "__call__":
            return dispatch(getattr(ufunc, method), inputs, kwargs)
        return _call_ufunc(ufunc, inputs, **kwargs) if kwargs else dispatch(ufunc, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("out", True) is None:
            del kwargs["out"]
        if function in CHANGING and args:
            return _change(function, *args, **kwargs)
        for kind in types:  # which has those in lists and keywords too
            if FOREIGN[kind]:
                return mixed(function, args, kwargs)
        return dispatch(function, args, kwargs)


explain_absence(Operand, ABSENT, stands_for=np.ndarray)
NUMPY_LACKS.update({name: advice for name, advice in ABSENT.items() if not hasattr(np.ndarray, name)})


def is_weak(x: Any) -> bool:
    return x.weak if isinstance(x, Operand) else x.__class__ in (bool, int, float, complex)


def python_type(x: Any) -> type | None:
    """Which of bool, int, float and complex a weak value stands for."""
    if isinstance(x, Operand):
        return _PYTHON_TYPES.get(x.dtype.kind, int) if x.weak else None
    return x.__class__ if is_weak(x) else None


def holds_operand(nest: Any) -> bool:
    """Whether a traced array or a Variable is among the leaves."""
    return any(isinstance(x, Operand) for x in flatten(nest)[0])


def replacing(nest: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    leaves, structure = flatten(nest)
    return structure.unflatten([replace(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves])


def plain_value(x: Operand) -> Any:
    value = x._concrete("A result", "", exact=False)
    return value if value.ndim else value[()]


def _read_only(x: Operand) -> Any:
    """NumPy is given a copy of a Variable, so a write to it, or to a view of it, would be lost without a word."""
    value = plain_value(x)
    if value.ndim:
        value.flags.writeable = False
    return value
