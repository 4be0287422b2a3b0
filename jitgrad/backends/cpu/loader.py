"""Loads kernels from the disk cache into a private LLVM engine, and has Numba compile those that are missing."""

import contextlib
import ctypes
import functools
import gc
import importlib.machinery
import importlib.metadata
import itertools
import os
import re
import subprocess
import sys
from typing import Any

import llvmlite.binding as llvm

from jitgrad import system
from jitgrad.backends import cache, preparing
from jitgrad.backends.cpu import target
from jitgrad.graph.primitive import PRIMITIVES

SYMBOL = "jitgrad_kernel"
_RUNNER = ("run_rows",), ("worker",), ("entry",)  # the recipes that every program needs

# Code stays loaded, since LLVM keeps most of the memory of what it unloads, and takes more to load it again.
_loaded: "dict[tuple[str, ...], Code]" = {}
_numbers = itertools.count()


class Code:
    """A native function, which is valid as long as this object."""

    def __init__(self, image: bytes, externals: dict[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(SYMBOL)
        for name, address in externals.items():
            builder.import_symbol(name, address)
        self._library = builder.link(_engine(), f"kernel{next(_numbers)}")
        self.address: int = self._library[SYMBOL]


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    return llvm.create_lljit_compiler(use_jit_link=target.has_jit_link(llvm.get_process_triple()), suppress_errors=True)


@functools.cache
def _toolchain() -> str:
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    helpers = cache.source_digest("cpu")
    return repr((versions, helpers, importlib.machinery.EXTENSION_SUFFIXES, target.current()))


def _key(recipe: tuple[str, ...]) -> str:
    return _toolchain() + repr(recipe)


@functools.cache
def _helper_process() -> "subprocess.Popen[bytes] | None":
    """The runner takes as long to compile as a small model's kernels, so a second process caches it meanwhile."""
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")  # not a frozen or embedding program
    if not (is_python and (os.cpu_count() or 1) > 1 and cache.awaits(_key(_RUNNER[0]))):
        return None
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as loader; loader.cache_runner()"
    silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with contextlib.suppress(OSError):
        return subprocess.Popen([sys.executable, "-c", code, *map(str, sys.path)], **silent)
    return None


def cache_runner() -> None:
    """All that the second process does. The first may be waiting for it, so it neither collects nor tidies up."""
    gc.disable()
    for recipe in _RUNNER:
        cache.cached(_key(recipe), functools.partial(_compile, recipe))
    os._exit(0)


def _externals(recipe: tuple[str, ...]) -> dict[str, int]:
    """The C functions that a kernel calls. Cached code has only their names, as each process has other addresses."""
    special = {name: vars(PRIMITIVES[name])["address"] for name in re.findall(r"external\('(\w+)'", recipe[-1])}
    return {**special, "yield_core": ctypes.cast(system.yield_core, ctypes.c_void_p).value or 0}


def _compile(recipe: tuple[str, ...]) -> bytes:
    from jitgrad.backends.cpu.native import compiler

    module = compiler.module(target.current(), SYMBOL, *recipe)
    return target.machine(*target.current()[:3]).emit_object(module)


def load(*recipe: str) -> int:
    """The address of what a recipe names, such as `entry`, `matmul` and a dtype, or `fused` and a source."""
    with preparing:
        if recipe not in _loaded:
            if (helper := _helper_process()) and recipe in _RUNNER:
                helper.wait()  # if it failed, this process compiles what is missing
            _loaded[recipe] = Code(cache.cached(_key(recipe), lambda: _compile(recipe)), _externals(recipe))
        return _loaded[recipe].address
