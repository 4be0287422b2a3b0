"""The words of kernel source that Numba's CUDA target does not supply: raw memory, shuffles and exact arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from jitgrad.backends.cuda.native.names import DTYPES, LIBRARY_FUNCTIONS
from jitgrad.backends.native import functions
from jitgrad.backends.native.vector import I32, INDEX, Value, builder, call, cast, emitting, fma, llvm_type, where

_REGISTERS = {1: "h", 2: "h", 4: "r", 8: "l"}  # PTX's constraint for each size of integer
_PREDICATED = "{{ .reg .pred p; setp.ne.u32 p, $2, 0; {}; }}"


def _dtype(kind: Any) -> np.dtype:
    return np.dtype(bool if kind == types.boolean else types.unliteral(kind).name)


def _type(dtype: np.dtype) -> Any:
    return types.boolean if dtype.kind == "b" else getattr(types, dtype.name)


def _scalar(emit: Callable[..., Any], result: Any) -> Any:
    """An intrinsic on scalars. `result` is a dtype, the position of the argument that gives it, or None for none."""

    def typed(context: Any, *args: Any) -> Any:
        def generate(context: Any, into: ir.IRBuilder, signature: Any, values: Any) -> Any:
            with emitting(into):
                value = emit(*map(Value, cgutils.unpack_tuple(into, values[0]), map(_dtype, args)))
            return None if result is None else value.ir

        returned = types.void if result is None else _type(_dtype(args[result]) if isinstance(result, int) else result)
        return returned(types.StarArgTuple.from_types(args)), generate

    return intrinsic(typed)


def _assembly(text: str, constraints: str, result: ir.Type, *args: Value, ordered: bool = True) -> ir.Value:
    kind = ir.FunctionType(result, [x.ir.type for x in args])
    return builder().asm(kind, text, constraints, [x.ir for x in args], side_effect=ordered)


def _register(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{max(dtype.itemsize, 2)}")


def _bits(x: Value) -> Value:
    return x.view(_register(x.dtype)) if x.dtype.kind == "f" else cast(x, _register(x.dtype))


def _from_bits(bits: Value, dtype: np.dtype) -> Value:
    return bits.view(dtype) if dtype.kind == "f" else cast(bits, dtype)


def _load(dtype: np.dtype, address: Value, live: Value) -> Value:
    """Zero if not live. A predicate, unlike a branch, lets a thread's loads overlap."""
    bits = _register(dtype)
    text = _PREDICATED.format(f"mov.b{8 * bits.itemsize} $0, 0; @p ld.global.u{8 * dtype.itemsize} $0, [$1]")
    value = _assembly(text, f"=&{_REGISTERS[dtype.itemsize]},l,r", llvm_type(bits), address, cast(live, np.uint32))
    return _from_bits(Value(value, bits), dtype)


def _store(address: Value, value: Value, live: Value) -> None:
    text = _PREDICATED.format(f"@p st.global.u{8 * value.dtype.itemsize} [$0], $1")
    _assembly(
        text, f"l,{_REGISTERS[value.dtype.itemsize]},r", ir.VoidType(), address, _bits(value), cast(live, np.uint32)
    )


def _exchange(text: str, x: Value, *others: Value) -> Value:
    """Passes a value of any size through an instruction that moves 32 bits between threads."""

    def move(word: Value) -> Value:
        args = [cast(y, np.uint32) for y in (word, *others)]
        return cast(Value(_assembly(text, "=r" + ",r" * len(args), ir.IntType(32), *args), np.uint32), word.dtype)

    bits = _bits(x)
    return _from_bits(move(bits) if x.dtype.itemsize < 8 else move(bits) | move(bits >> 32) << 32, x.dtype)


# The value of the lane whose number differs by the given bits.
_SHUFFLE = "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;"
# The value that one thread offers in the cluster's block of the given rank.
_FROM_CLUSTER = """{
    .shared .b32 offered; .reg .b32 peer; .reg .pred offers;
    setp.ne.u32 offers, $3, 0; @offers st.shared.b32 [offered], $1;
    barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 peer, offered; mapa.shared::cluster.u32 peer, peer, $2; ld.shared::cluster.b32 $0, [peer];
}"""
# No block may end while another can still read what it offered.
_LEAVE_CLUSTER = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"


@intrinsic
def _copy_four(context: Any, target: Any, source: Any, index: Any) -> Any:
    """Fills an array with four neighbours from another, in one aligned load."""

    def generate(context: Any, into: ir.IRBuilder, signature: Any, values: Any) -> None:
        to, data = (context.make_array(kind)(context, into, x).data for kind, x in zip((target, source), values))
        first = into.bitcast(into.gep(data, [values[2]]), llvm_type(_dtype(source.dtype), 4).as_pointer())
        vector = into.load(first, align=16)
        for i in map(I32, range(4)):
            into.store(into.extract_element(vector, i), into.gep(to, [i]))

    return types.void(target, source, types.int64), generate


def _opaque(x: Value) -> Value:
    """Hides what is known of a number's bits. Constants added to it then stay sums, which fold into addresses."""
    text, constraints = f"mov.b{8 * x.dtype.itemsize} $0, $1;", "={0},{0}".format(_REGISTERS[x.dtype.itemsize])
    return Value(_assembly(text, constraints, x.ir.type, x, ordered=False), x.dtype)


def _unfused_product(a: Value, b: Value) -> Value:
    """An explicit rounding keeps the product out of a fused multiply-add, so `a * a - a * a` is zero as in NumPy."""
    register = "f" if a.dtype.itemsize == 4 else "d"
    text, constraints = f"mul.rn.f{8 * a.dtype.itemsize} $0, $1, $2;", f"={register},{register},{register}"
    return Value(_assembly(text, constraints, a.ir.type, a, b, ordered=False), a.dtype)


def _library(name: str, *args: Value) -> Value:
    x = args[0]
    return Value(call(f"__nv_{name}{'f' * (x.dtype.itemsize == 4)}", x.ir.type, *(arg.ir for arg in args)), x.dtype)


def _special_register(name: str) -> Value:
    return cast(Value(call(f"llvm.nvvm.read.ptx.sreg.{name}.x", ir.IntType(32)), np.uint32), INDEX)


_FUNCTIONS = functions.completed({name: partial(_library, symbol) for name, symbol in LIBRARY_FUNCTIONS.items()})

WORDS: dict[str, Any] = {
    **{name: _type(np.dtype(name)) for name in DTYPES},
    **{f"as_{name}": _scalar(partial(cast, dtype=name), np.dtype(name)) for name in DTYPES},
    **{f"load_{name}": _scalar(partial(_load, np.dtype(name)), np.dtype(name)) for name in DTYPES},
    **{name: _scalar(function, 0) for name, function in _FUNCTIONS.items()},
    "gammaln": _scalar(lambda x: where(x == -np.inf, x, _library("lgamma", x)), 0),  # SciPy keeps that sign
    "where": _scalar(where, 1),
    "fma": _scalar(fma, 0),
    "unfused_product": _scalar(_unfused_product, 0),
    "store": _scalar(_store, None),
    "shuffle": _scalar(partial(_exchange, _SHUFFLE), 0),
    "from_cluster": _scalar(partial(_exchange, _FROM_CLUSTER), 0),
    "leave_cluster": _scalar(partial(_assembly, _LEAVE_CLUSTER, "", ir.VoidType()), None),
    "copy_four": _copy_four,
    "opaque": _scalar(_opaque, 0),
    "word_at": _scalar(lambda address: _load(INDEX, address, address != 0), INDEX),
    "unsigned_quotient": _scalar(lambda a, b: Value(builder().udiv(a.ir, b.ir), INDEX), INDEX),
    "thread_number": _scalar(partial(_special_register, "tid"), INDEX),
    "block_number": _scalar(partial(_special_register, "ctaid"), INDEX),
    "block_size": _scalar(partial(_special_register, "ntid"), INDEX),
    "cuda": cuda,
    "device_function": cuda.jit(device=True, inline="always"),
}
