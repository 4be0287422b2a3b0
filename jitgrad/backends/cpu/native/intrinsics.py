"""Raw memory, atomics and calls for Numba code. Every address is an int64."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jitgrad.backends.cpu.native.pipeline import intrinsic
from jitgrad.backends.cpu.native.pipeline import native as native
from jitgrad.backends.cpu.native.words import on_stack, read_block
from jitgrad.backends.native.vector import I32, I64, INDEX, Pointer, Value, builder, call, emitting, llvm_type


def staged(emit: Callable[..., Any], result: Any = types.void) -> Any:
    """An intrinsic of int64 arguments. `emit` receives them as Values, and returns what LLVM value there is."""

    def generate(context: Any, into: ir.IRBuilder, signature: Any, args: Any) -> Any:
        with emitting(into):
            return emit(*(Value(word, INDEX) for word in args))

    return intrinsic(lambda *args: result(*[types.int64] * len(args)), generate)


def _pointer(address: Value, kind: ir.Type = I64) -> ir.Value:
    return builder().inttoptr(address.ir, kind.as_pointer())


def elements_of(dtype: np.dtype) -> Any:
    """An intrinsic that turns an address into something to index."""
    return staged(lambda address: _pointer(address, llvm_type(dtype)), types.CPointer(numba.from_dtype(dtype)))


def reader(block: Any) -> Any:
    """An intrinsic that reads the nth block of an array of them, as its named tuple."""
    size = len(block._fields)

    def emit(address: Value, number: Value) -> ir.Value:
        start = Pointer(address, INDEX) + number * size
        return cgutils.pack_array(builder(), [x.ir for x in read_block(block, start.address)])

    return staged(emit, types.NamedUniTuple(types.int64, size, block))


def c_function(name: str, returns: ir.Type = I64) -> Any:
    """A function of the C library or of Python's C API, whose arguments are integers or pointers."""
    return staged(lambda *args: builder().sext(call(name, returns, *(x.ir for x in args)), I64), types.int64)


def indirect_call(function: Value, *args: Value) -> ir.Value:
    """Calls the function at an address, whose arguments and result are words."""
    return builder().call(_pointer(function, ir.FunctionType(I64, [I64] * len(args))), [x.ir for x in args])


def _swap_if(address: Value, old: Value, new: Value) -> ir.Value:
    return builder().extract_value(builder().cmpxchg(_pointer(address), old.ir, new.ir, "seq_cst", "seq_cst"), 1)


def _atomic(op: str) -> Any:
    return staged(lambda address, x: builder().atomic_rmw(op, _pointer(address), x.ir, "seq_cst"), types.int64)


def _publish(address: Value, x: Value) -> None:
    builder().store_atomic(x.ir, _pointer(address), "release", 8)


def _pause() -> None:
    if builder().module.triple.startswith("x86"):
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif builder().module.triple.startswith(("aarch64", "arm64")):
        call("llvm.aarch64.hint", ir.VoidType(), I32(1))


invoke = staged(indirect_call, types.int64)
words = staged(_pointer, types.CPointer(types.int64))
ints = staged(lambda address: _pointer(address, I32), types.CPointer(types.int32))
octets = staged(lambda address: _pointer(address, ir.IntType(8)), types.CPointer(types.uint8))
two_words = staged(lambda: on_stack(INDEX, 2).address.ir, types.int64)
atomic_read = staged(lambda address: builder().load_atomic(_pointer(address), "seq_cst", 8, typ=I64), types.int64)
atomic_add, atomic_swap = _atomic("add"), _atomic("xchg")
publish = staged(_publish)  # visible after all earlier stores, and the thread does not wait for it
atomic_swap_if = staged(_swap_if, types.boolean)
pause = staged(_pause)
yield_core = c_function("yield_core", I32)  # the loader links it to the system's own
