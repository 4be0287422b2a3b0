"""Loads kernels from the disk cache into a private LLVM engine, and has Numba compile those that are missing."""

import functools
import importlib.metadata
import itertools
import sys
import weakref
from typing import Any

import llvmlite.binding as llvm

from jitgrad.backends import cache, preparing
from jitgrad.backends.cpu import target

SYMBOL = "jitgrad_kernel"

_loaded: "weakref.WeakValueDictionary[tuple[str, ...], Code]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Code:
    """A native function. Its memory is freed with this object."""

    def __init__(self, image: bytes) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(SYMBOL)
        self._library = builder.link(_engine(), f"kernel{next(_numbers)}")
        self.address: int = self._library[SYMBOL]


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    # JITLink keeps a kernel's code and constants together. The older linker may put them out of each other's reach.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@functools.cache
def _toolchain() -> str:
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    helpers = cache.source_digest("backends/cpu/**/*.py", "backends/attention.py", "backends/passes.py", "graph/*.py")
    return repr((versions, helpers, sys.implementation.cache_tag, sys.abiflags, target.current()))


def _compile(recipe: tuple[str, ...]) -> bytes:
    from jitgrad.backends.cpu.native import compiler

    module = compiler.module(target.current(), SYMBOL, *recipe)
    return target.machine(*target.current()[:3]).emit_object(module)


def load(*recipe: str) -> Code:
    """The function that a recipe names: `entry`, `worker`, `band`, `matmul` and a dtype, or `fused` and its source."""
    with preparing:
        code = _loaded.get(recipe)
        if code is None:
            code = _loaded[recipe] = Code(cache.cached(_toolchain() + repr(recipe), lambda: _compile(recipe)))
        return code
