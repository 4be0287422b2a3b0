"""`callback`: Python that runs on plain arrays, each time that traced code comes to it."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.autodiff.bundles import with_rule
from jitgrad.autodiff.callback_closures import Copies, as_now
from jitgrad.autodiff.host_calls import Function, outside_trace, shaped_host_call
from jitgrad.autodiff.linear import WrongMode
from jitgrad.autodiff.wrapping import require_function
from jitgrad.errors import Line, TraceError, error, user_line
from jitgrad.follow import output, text
from jitgrad.follow.calls import follows
from jitgrad.follow.constructs import require_plain
from jitgrad.graph import build
from jitgrad.graph.body import Nodes
from jitgrad.graph.node import Node, Shape, describe
from jitgrad.graph.primitive import Output
from jitgrad.trace import stream
from jitgrad.trace.array import Array, lift, require
from jitgrad.trace.callback_log import CallbackLog, callback_log
from jitgrad.trace.eager import eager_trace
from jitgrad.trace.inputs import flatten, host_array, is_array, is_number_list, subscripts, supported
from jitgrad.trace.nests import Structure
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active, current


def _is_data(x: Any) -> bool:
    return isinstance(x, Operand | int | float | complex) or is_array(x) or is_number_list(x)


def _output(x: Any) -> Output:
    if not _is_data(x):
        raise error(TypeError, f"`like` must be an array or a nest of arrays, not {type(x).__name__}")
    array = x if isinstance(x, Operand) else host_array(x)
    return array.shape, supported(array.dtype)


def _checked(result: Any, like: Structure, outputs: Sequence[Output], name: str, line: Line) -> list[np.ndarray]:
    try:
        leaves = like.flatten_up_to(result) if outputs else []
    except ValueError:
        raise error(TypeError, f"{name} returned {flatten(result)[1]}, but `like` is {like}", line) from None
    arrays = []
    for i, (leaf, (shape, dtype)) in enumerate(zip(leaves, outputs)):
        adapts = type(leaf) in (bool, int, float, complex) and np.result_type(leaf, dtype) == dtype
        array = np.array(leaf, dtype if adapts else None)
        if (array.shape, array.dtype.newbyteorder("=")) != (shape, dtype):
            given = describe(array.shape, array.dtype) if _is_data(leaf) else type(leaf).__name__
            message = f"{name} returned {given}, but like{subscripts(like.paths()[i])} is {describe(shape, dtype)}"
            raise error(TypeError if array.shape == shape else ValueError, message, line)
        arrays.append(array.astype(dtype, copy=False))
    return arrays


def _once(log: CallbackLog, function: Function, lanes: int, shapes: Any, *arrays: np.ndarray) -> list[np.ndarray]:
    """The arrays start with the log's count, and the example's number in each `vmap`."""
    key: tuple[Any, ...] = function, *map(int, arrays[: 1 + lanes])
    if (results := log.results.get(key)) is None:
        results = [key[1] + 1, *function(shapes[1:], *arrays[1 + lanes :])]
        if log.is_needed:
            log.results[key] = results
    return results


def _recorded(name: str, function: Function, inputs: Nodes, outputs: Sequence[Output]) -> list[Node]:
    trace, log, lanes = current().trace, callback_log(), stream.lanes.numbers
    trace.leave_history()
    if trace.in_gradient_rule:  # which is copied for each gradient, with no count
        node, results = shaped_host_call(name, function, inputs, outputs)
        require(node)
        return results
    trace.repeats_callbacks |= bool(lanes)
    once = functools.partial(_once, log, function, len(lanes))
    inputs, outputs = [lift(log.count), *lanes, *inputs], [((), build.INDEX), *outputs]
    node, (count, *results) = shaped_host_call(name, once, inputs, outputs)
    require(node)
    log.count.assign(Array(count))
    return results


def _refuse(name: str, line: Line, *arrays: Any, wanted: Any) -> Any:
    advice = "give it one with jg.custom_gradient, or wrap its arguments in jg.stop_gradient"
    raise error(WrongMode, f"{name} has no gradient: {advice}", line)


def callback(function: Callable[..., Any], like: Any, *args: Any) -> Any:
    """Calls `function(*args)` on plain arrays, from eager or compiled code, and returns its result.

    `like` is an array, or a nest of arrays, with the shapes and dtypes of the result; None stands for no result. The
    function is not traced. It runs once each time that the code comes here, and under `vmap` once for each example.
    It has no gradient unless `custom_gradient` gives it one.
    """
    require_function(function, "callback")
    name, line = f"the callback {getattr(function, '__name__', type(function).__name__)}", user_line()
    (leaves, structure), (likes, nest) = flatten(args), flatten(like)
    outputs, places = list(map(_output, likes)), [i for i, x in enumerate(leaves) if _is_data(x)]
    data, others, scope = [leaves[i] for i in places], [None if _is_data(x) else x for x in leaves], active.scope
    shapes, dtypes = [shape for shape, _ in outputs], [dtype for _, dtype in outputs]
    remake: Any = as_now((function, *others), data) if scope else lambda _: (function, *others)

    def call(shapes: Sequence[Shape], *arrays: np.ndarray) -> list[np.ndarray]:
        remade, *given = remake(copies := Copies(arrays))
        for i, array in zip(places, arrays):
            given[i] = array
        result = remade(*structure.unflatten(given))
        if copies.have_changed():
            raise error(TraceError, f"{name} changes an object that the traced code has made: return the value", line)
        return _checked(result, nest, list(zip(shapes, dtypes)), name, line)

    if scope is None:
        return nest.unflatten([x if x.ndim else x[()] for x in call(shapes, *map(np.array, map(host_array, data)))])
    inputs = [lift(x) for x in data]
    if scope.eager:
        values = outside_trace(call, shapes, *map(np.array, eager_trace().evaluate(inputs)))
        results = [scope.trace.captured(x, x.dtype) for x in values]
    else:
        results = _recorded(name.removeprefix("the "), call, inputs, outputs)
    return nest.unflatten(with_rule(functools.partial(_refuse, name, line), list(map(Array, results)), inputs))


@follows(warnings.warn, hooked=True)
def _warn(_: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Nothing of a body is left to repeat after the call, so there the program itself warns."""
    if output.is_in_body():
        text.require_values((args, kwargs))
        return callback(output.warning(*args, **kwargs), None)
    require_plain("A call of warn")
    return output.warning(*args, **kwargs)()
