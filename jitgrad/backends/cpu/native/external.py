"""Calls, a lane at a time, to the C functions of `graph.external`. The loader links each by its primitive's name."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from jitgrad.backends.native.vector import I32, Value, alike, builder, call, cast

_DOUBLE = ir.DoubleType()


def _scalar_call(name: str, parameters: str, result: int, operands: list[Value]) -> ir.Value:
    emit, left = builder(), iter(operands)
    arguments: list[Any] = []
    outputs = []
    for letter in parameters:
        if letter == "*":
            outputs.append(cgutils.alloca_once(emit, _DOUBLE))
            arguments.append(outputs[-1])
        elif letter == "0":
            arguments.append(I32(0))
        elif letter == "o":
            arguments.append(_DOUBLE.as_pointer()(None))
        elif letter == "D":
            arguments += [next(left).ir, next(left).ir]
        elif letter == "n":
            arguments.append(cast(next(left), np.int64).ir)
        else:
            arguments.append(next(left).ir)
    if outputs:
        call(name, ir.VoidType(), *arguments)
        return emit.load(outputs[result])
    value = call(name, ir.LiteralStructType([_DOUBLE] * 2) if "D" in parameters else _DOUBLE, *arguments)
    for attribute in ("readnone", "nounwind"):  # so that the two parts of a complex result share a call
        value.callee.attributes.add(attribute)
    return emit.extract_value(value, result) if "D" in parameters else value


def external(name: str, parameters: str, result: int, *operands: Value) -> Value:
    """A letter stands for each parameter.

    `d` takes an operand as a double, and `n` as an int64. `D` takes two as a complex number, which the System V and Arm
    conventions pass as two doubles; the function then returns one too. `0` is an int that is zero, `o` a null pointer,
    and `*` points to a double that the function fills. `result` chooses among those, or between the parts.
    """
    values = alike(*operands)
    x = values[0]
    if x.lanes == 1:
        return Value(_scalar_call(name, parameters, result, values), x.dtype)
    found = x.ir
    for lane in range(x.lanes):
        scalar = _scalar_call(name, parameters, result, [value.shuffled([lane]) for value in values])
        found = builder().insert_element(found, scalar, I32(lane))
    return Value(found, x.dtype)
