"""Plain arrays that follow from sizes known only at run time, such as `np.arange(len(x)) / 10`.

With fixed sizes NumPy computes them while the function is traced. With symbols they are traced arrays. So that results
are the same to the bit either way, a step whose rounding could differ from NumPy's is a call to NumPy on the host.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node, ancestors
from jitgrad.graph.primitives.routines import HostFunction
from jitgrad.graph.symbolic import Symbolic, hint, pin
from jitgrad.trace.array import Array, lift, shadowing
from jitgrad.trace.assumptions import is_fixed
from jitgrad.trace.inputs import flatten
from jitgrad.trace.nests import flatten_containers
from jitgrad.trace.operand import FUNCTIONS, Operand, dispatch, implements, is_weak, on_symbols
from jitgrad.trace.scope import active, current, now

# Every implementation of these rounds alike.
_EXACT = frozenset({np.add, np.subtract, np.multiply, np.divide, np.negative, np.sqrt, np.maximum, np.minimum})


def holds_symbolic(x: Any) -> bool:
    """Whether a value is an expression of sizes, or is a shape or a key with one."""
    if type(x) is slice:
        return holds_symbolic((x.start, x.stop, x.step))
    return any(map(holds_symbolic, x)) if type(x) in (tuple, list) else type(x) is Symbolic


def pinned_sizes(x: Any) -> Any:
    """The value with plain numbers in place of its expressions."""
    if not holds_symbolic(x):
        return x
    if type(x) is slice:
        return slice(*pinned_sizes((x.start, x.stop, x.step)))
    return pin(x) if type(x) is Symbolic else type(x)(map(pinned_sizes, x))


def _is_sized(node: Node) -> bool:
    """Whether it is such an array, or a later state of one."""
    for x in ancestors([node], lambda x: _is_sized not in x.memo) if is_fixed(node) else ():
        x.memo[_is_sized] = any(y.memo[_is_sized] for y in x.inputs)
    return bool(node.memo.get(_is_sized))


def marked(x: Array) -> Array:
    """Declares that an array would be a plain one with fixed sizes."""
    x.node.memo[_is_sized] = True
    return x


def _rounds(result: Node, start: int) -> bool:
    new = ancestors([result], lambda x: x.number >= start)
    return any(x.dtype.kind in "fc" and x.inputs and not (x.primitive.moves or x.op in ("copy", "where")) for x in new)


def _on_host(original: Callable[..., Any], call: Any, like: list[Array]) -> list[Node]:
    leaves, structure = flatten_containers(call)
    given = {i: is_weak(x) for i, x in enumerate(leaves) if isinstance(x, Operand | Symbolic | np.ndarray)}
    inputs = [lift(leaves[i]) for i in given]
    leaves = [None if i in given else x for i, x in enumerate(leaves)]

    def run(*arrays: np.ndarray) -> None:
        values = dict(enumerate(leaves)) | {i: x.item() if given[i] else x[()] for i, x in zip(given, arrays)}
        args, kwargs = structure.unflatten(list(values.values()))
        for output, value in zip(arrays[len(given) :], flatten(original(*args, **kwargs))[0]):
            output[...] = value

    outputs = build.outputs_like(x.node for x in like)
    function = HostFunction(original.__name__, run, outputs)
    return build.items(build.routine("host", [build.constant(True, build.BOOL), *inputs], outputs, function=function))


def _as_numpy(original: Callable[..., Any], args: Any, kwargs: dict[str, Any], traced: Callable[[], Any]) -> Any:
    """It is no operation of the trace, since it would be none with fixed sizes."""
    trace, start = current().trace, now()
    operations, result = trace.operations, traced()
    arrays = [x for x in flatten(result)[0] if type(x) is Array]
    may_differ = not trace.layers and (original not in _EXACT or arrays[0].dtype.kind == "c")  # an export has no host
    if may_differ and any(_rounds(x.node, start) for x in arrays):
        for array, node in zip(arrays, _on_host(original, (args, kwargs), arrays)):
            array.node, array.aliases = node, None
    for array in arrays:
        array.node.memo[_is_sized] = array.node.number >= start or _is_sized(array.node)
    trace.operations = operations
    return result


@implements(on_symbols)
def _dispatched(original: Callable[..., Any], args: Any, kwargs: dict[str, Any], traced: Callable[[], Any]) -> Any:
    """One of the user's calls, in a trace with symbols."""
    leaves = flatten_containers((args, kwargs))[0]
    operands = [x for x in (shadowing(x) if isinstance(x, np.ndarray) else x for x in leaves) if isinstance(x, Operand)]
    is_plain = all(type(x) is Array and _is_sized(x.node) for x in operands)
    return _as_numpy(original, args, kwargs, traced) if is_plain and (operands or holds_symbolic(args)) else traced()


def _with_plain_arrays(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> Any:
    if any(isinstance(x, Operand) for x in inputs):
        return NotImplemented
    is_traced = (
        active.scope and ufunc in FUNCTIONS and all(type(x) is np.ndarray or not np.ndim(hint(x)) for x in inputs)
    )
    return dispatch(ufunc, inputs, {}) if is_traced else ufunc(*map(pin, inputs))


Symbolic.on_arrays = _with_plain_arrays
