"""Has Numba compile a kernel behind a C signature, and returns its optimised LLVM module."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import types

from jitgrad.backends.cpu.native import borders, frame, functions, region, scatters, stack
from jitgrad.backends.cpu.native.attention import attention_kernel
from jitgrad.backends.cpu.native.fourier import fourier_kernel
from jitgrad.backends.cpu.native.intrinsics import staged
from jitgrad.backends.cpu.native.matmul import matmul_kernel
from jitgrad.backends.cpu.native.pipeline import lowered
from jitgrad.backends.cpu.native.sparse import sparse_kernel
from jitgrad.backends.cpu.native.winograd import winograd_kernel
from jitgrad.backends.cpu.target import Target, current, machine

# Numba's own C wrapper reports exceptions through Numba's runtime, which cached code must not need. No kernel raises.
_C_ENTRY = """
define i64 @{0}({2}) {{
  %result = alloca i64
  %exception = alloca ptr
  call i32 @"{1}"(ptr %result, ptr %exception, {2})
  %value = load i64, ptr %result
  ret i64 %value
}}
"""


def _fused_kernel(target: Target, source: str) -> Callable[[int, int, int, int], int]:
    namespace: dict[str, Any] = {
        **vars(borders),
        **vars(frame),
        **vars(scatters),
        **vars(stack),
        **functions.tuned(target),
    }
    exec(compile(source, "<jitgrad kernel>", "exec"), namespace)
    body = staged(lambda *addresses: namespace["kernel"](frame.Frame(*addresses)))

    def fused(words: int, slots: int, box: int, scratch: int) -> int:
        body(words, slots, box, scratch)
        return 0

    return fused


def _region_kernel(target: Target, source: str) -> Callable[[int, int, int, int], int]:
    namespace: dict[str, Any] = {**vars(region), **functions.tuned(target)}
    exec(compile(source, "<jitgrad region>", "exec"), namespace)
    body = staged(lambda *addresses: namespace["kernel"](region.Region(*addresses)).ir, types.int64)

    def run(block: int, slots: int, entry: int, scratch: int) -> int:
        return body(block, slots, entry, scratch)

    return run


def _function(target: Target, kind: str, detail: str) -> Callable[..., int]:
    if kind == "fused":
        return _fused_kernel(target, detail)
    if kind == "region":
        return _region_kernel(target, detail)
    if kind == "matmul":
        return matmul_kernel(target, *detail.split())
    if kind == "attention":
        return attention_kernel(target, detail)
    if kind == "fourier":
        return fourier_kernel(target, *detail.split())
    if kind == "winograd":
        return winograd_kernel(target, *detail.split())
    if kind == "routine":
        from jitgrad.backends.cpu.native.routines import routine_kernel

        return routine_kernel(target, *detail.split())
    if kind == "lapack":
        from jitgrad.backends.cpu.native.lapack import lapack

        return lapack
    if kind == "jacobi":
        from jitgrad.backends.cpu.native.jacobi import jacobi

        return jacobi
    if kind == "sparse":
        return sparse_kernel(*detail.split())
    if kind == "sparsity":
        from jitgrad.backends.cpu.native import sparsity

        return getattr(sparsity, detail)
    if kind in ("entry", "direct"):
        from jitgrad.backends.cpu.native import entry

        return getattr(entry, kind)
    from jitgrad.backends.cpu.native import runner

    return getattr(runner, kind)


def module(target: Target, symbol: str, kind: str, detail: str = "") -> Any:
    """The module of a recipe, whose function has the name `symbol`."""
    return module_of(_function(target, kind, detail), symbol)


def module_of(function: Callable[..., int], symbol: str) -> Any:
    """The function, with all that it calls, optimised for the host."""
    descriptor, signature, modules = lowered(function)
    arguments = ", ".join(f"i64 %a{i}" for i in range(len(signature.args)))
    *callees, own = modules
    whole = llvm.parse_assembly(own + _C_ENTRY.format(symbol, descriptor.mangled_name, arguments))
    for callee in callees:
        whole.link_in(llvm.parse_assembly(callee))
    for value in (*whole.functions, *whole.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    whole.get_function(descriptor.mangled_name).add_function_attribute("alwaysinline")  # or it is optimised twice
    whole.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = llvm.create_pass_builder(machine(*current()[:3]), options)
    passes.getModulePassManager().run(whole, passes)
    return whole
