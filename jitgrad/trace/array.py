"""The traced array, and how other values become nodes."""

import functools
import operator
import weakref
from typing import Any

import numpy as np

from jitgrad import limits
from jitgrad.errors import Refusals, TraceError, error, user_line
from jitgrad.errors.tracebacks import trim
from jitgrad.graph import build
from jitgrad.graph.evaluate import evaluate, evaluate_all
from jitgrad.graph.node import Failure, Node, Shape, ancestors, describe
from jitgrad.graph.origin import origin
from jitgrad.trace.inputs import flatten, host_array, supported
from jitgrad.trace.operand import FUNCTIONS, Function, Operand, settled
from jitgrad.trace.scope import ENDED, LARGEST_WATCHED_BYTES, Capture, Scope, active, current, opened

_LARGEST_COPIED_PARAMETER = 256 << 10  # bytes
_FLOATS = {dtype: dtype for dtype in map(np.dtype, (np.float32, np.float64))}


class Array(Operand):
    """Stands for an array while a function is traced or differentiated."""

    __slots__ = ("__weakref__", "aliases", "node", "scope", "shared", "weak")

    def __init__(self, node: Node, *, weak: bool = False, shared: bool = False) -> None:
        self.node = node
        scope = active.scope
        assert scope is not None
        self.scope: Scope = scope
        self.weak = weak  # a Python float: it takes the precision of whatever it meets
        self.shared = shared  # in NumPy, its memory would belong to the caller or to a Variable
        self.aliases: Any = None  # the arrays that would be views of the same memory
        if scope.arrays is not None:
            scope.arrays.append(weakref.ref(self))
        if node.line is None:
            scope.operations += scope.blamed is None
            if scope.operations > limits.MOST_OPERATIONS and not scope.eager:
                advice = "a Python loop is traced step by step, so write it with jg.scan or on whole arrays"
                raise error(TraceError, f"the trace has more than {limits.MOST_OPERATIONS:,} operations: {advice}")
            node.line = line = scope.blamed or (
                user_line() if scope.eager and not active.nans else origin(scope.origins)
            )
            pending = [*node.inputs]
            for x in pending:  # one NumPy call may have made several nodes
                if x.line is None:
                    x.line = line
                    pending += x.inputs

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    def __repr__(self) -> str:
        return repr(evaluate(self.node)) if self.scope.eager else f"Traced({describe(self.shape, self.dtype)})"

    def __str__(self) -> str:
        return str(evaluate(self.node)) if self.scope.eager else repr(self)

    def __format__(self, specification: str) -> str:
        return format(evaluate(self.node), specification) if self.scope.eager else repr(self)

    def numpy(self) -> np.ndarray:
        """A copy of the value of an eager array. No gradient flows through it."""
        return self._concrete(".numpy()", "keep it as an array", exact=False)

    def __copy__(self, memo: Any = None) -> Any:
        return self.numpy() if self.scope is ENDED else Array(self._read(), weak=self.weak)

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        return self._concrete("Pickling", "return it from the function").__reduce__()

    def _read(self) -> Node:
        if self.scope is not active.scope:
            if self.scope is ENDED:
                return _capture(self.node.value)
            advice = "return it from the function, or assign it to a Variable"
            raise error(
                TraceError, f"a traced array was kept after its trace ended: {advice}\n  made at {self.node.line}"
            )
        return self.node

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        if self.scope is ENDED:
            return self.node.value.copy()
        node = self._read()
        if not self.scope.eager:
            raise error(TraceError, f"{use} needs a value, which a traced array does not have yet: {advice}")
        if exact and _carries_gradient(node):
            raise error(TraceError, f"{use} would lose the gradient: {advice}, or call jg.stop_gradient first")
        return np.array(evaluate(node))

    def _replaced(self, value: Any) -> Any:
        return value if self.scope is ENDED else FUNCTIONS[operator.iadd](self, value)


def passes_gradient(node: Node) -> bool:
    return (node.dtype.kind == "f" or node.op in build.SEVERAL) and node.op != "stop_gradient"


def _carries_gradient(node: Node) -> bool:
    """Whether a source of differentiation, which is always an identity node, can move this one."""
    return any(x.op == "identity" for x in ancestors([node], passes_gradient))


def lift(x: Any, dtype: np.dtype | None = None) -> Node:
    """Any array-like as a node of the current scope, cast if a dtype is given."""
    if isinstance(x, Operand):
        node = x._read()
    elif type(x) is np.ndarray and x.dtype in _FLOATS:
        node = _capture(x)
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


def lift_parameter(x: Any) -> Node:
    """As `lift`, for an array that is no scratch space, and so is worth borrowing at a smaller size."""
    return _capture(x, _LARGEST_COPIED_PARAMETER) if type(x) is np.ndarray and x.dtype in _FLOATS else lift(x)


def _capture(array: np.ndarray, largest_copy: int = LARGEST_WATCHED_BYTES) -> Node:
    scope, dtype = current(), _FLOATS.get(array.dtype) or supported(array.dtype)
    if scope.eager:  # the caller may overwrite the array before the backward pass
        lent = array.nbytes > largest_copy and array.dtype == dtype
        value = scope.loans.borrow(array) if lent and scope.loans else array.astype(dtype)
        return Node("data", (), array.shape, dtype, value=value)
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return build.transpose(_capture(array.T), tuple(reversed(range(array.ndim))))
    if id(array) not in scope.captured or scope.captured[id(array)].detach_if_changed():
        scope.captured[id(array)] = Capture(array, dtype)
    return scope.captured[id(array)].node


def as_array(x: Any) -> Array:
    if type(x) is Array:
        return Array(x._read(), weak=x.weak) if x.scope is ENDED else x
    return Array(lift(x), weak=type(x) is float)


def settled_nest(nest: Any) -> Any:
    """The nest with plain values for its traced arrays."""
    leaves, structure = flatten(nest)
    nodes = [x._read() for x in leaves if isinstance(x, Array)]
    evaluate_all(nodes)
    if active.nans:
        active.nans.check(active.scope, nodes)
    taken: set[int] = set()

    def plain(x: Array) -> Any:
        value = x.node.value
        if "spare" in x.node.attributes and value.ndim and value.base is None and id(value) not in taken:
            taken.add(id(value))  # a gradient that nothing else will read needs no copy
            return value
        return settled(x)

    return structure.unflatten([plain(x) if isinstance(x, Array) else x for x in leaves])


def recorded(function: Function) -> Function:
    """Makes `function` join the scope that calls it, or else run in an eager one and return plain arrays."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            if active.scope:
                return function(*args, **kwargs)
            with opened(eager=True), Refusals():
                return settled_nest(function(*args, **kwargs))
        except Exception as failure:
            trim(failure)
            raise

    return run  # type: ignore[return-value]


def require(node: Node) -> None:
    """Has a check, or a control node with checks inside, run even if nothing uses it."""
    scope = current()
    Array(node)  # which gives it a line
    if scope.eager:
        evaluate(node)
    else:
        scope.checks.append(node)


def check(failed: Array, value: Array, kind: type[Exception], message: str) -> None:
    """Raises `kind` at run time if the scalar `failed` is true. The message's `{}` shows the integer `value`."""
    require(build.check(lift(failed), lift(value, build.INDEX), Failure(kind, message, user_line())))
