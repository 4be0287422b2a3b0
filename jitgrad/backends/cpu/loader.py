"""Loads kernels from the disk cache into a private LLVM engine, and has Numba compile those that are missing."""

import contextlib
import ctypes
import functools
import gc
import importlib.machinery
import importlib.metadata
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import llvmlite.binding as llvm

from jitgrad import system
from jitgrad.backends import cache, preparing, progress
from jitgrad.backends.cpu import target
from jitgrad.graph.primitive import PRIMITIVES
from jitgrad.limits import core_quota

Recipe = tuple[str, ...]
Plan = TypeVar("Plan")

SYMBOL = "jitgrad_kernel"
_RUNNER = ("run_rows",), ("worker",), ("entry",)  # the recipes that every program needs
_CALLED_AT_ONCE = "run_rows", "worker", "entry", "direct", "sparsity"  # even by a handler that interrupts a plan
_KERNELS_PER_HELPER, _MOST_HELPERS = 24, 3  # a process takes as long to start as a dozen kernels to compile

# Code stays loaded, since LLVM keeps most of the memory of what it unloads, and takes more to load it again.
_loaded: "dict[Recipe, Code]" = {}
_missing: list[dict[Recipe, int]] = []  # for each plan in progress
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


def _key(recipe: Recipe) -> str:
    return _toolchain() + repr(recipe)


def _externals(recipe: Recipe) -> dict[str, int]:
    """The C functions that a kernel calls. Cached code has only their names, as each process has other addresses."""
    special = {name: vars(PRIMITIVES[name])["address"] for name in re.findall(r"external\('(\w+)'", recipe[-1])}
    return {**special, "yield_core": ctypes.cast(system.yield_core, ctypes.c_void_p).value or 0}


def _compile(recipe: Recipe) -> bytes:
    from jitgrad.backends.cpu.native import compiler

    module = compiler.module(target.current(), SYMBOL, *recipe)
    return target.machine(*target.current()[:3]).emit_object(module)


def _image(recipe: Recipe) -> bytes:
    return cache.cached(_key(recipe), lambda: _compile(recipe))


def load(*recipe: str) -> int:
    """The address of what a recipe names, such as `entry`, `matmul` and a dtype, or `fused` and a source."""
    with preparing:
        if recipe not in _loaded:
            if _missing and recipe[0] not in _CALLED_AT_ONCE and (recipe in _missing[-1] or cache.awaits(_key(recipe))):
                return _missing[-1].setdefault(recipe, 0)
            _loaded[recipe] = Code(_image(recipe), _externals(recipe))
        return _loaded[recipe].address


def planned(plan: Callable[[], Plan]) -> Plan:
    """Calls `plan`, which loads kernels and runs none. If the cache lacks some, that call only lists them, and it is
    made again once they have been compiled side by side."""
    with preparing:
        _missing.append(missing := dict[Recipe, int]())
        try:
            found = plan()
        finally:
            _missing.pop()
        with _helped(list(missing)):
            for recipe in progress.compiling(list(missing)):
                _loaded[recipe] = _loaded.get(recipe) or Code(_image(recipe), _externals(recipe))
        return plan() if missing else found


@contextlib.contextmanager
def _helped(recipes: list[Recipe]) -> Iterator[None]:
    """A block that compiles these in order, while other processes put them in the cache from the last one back.

    The runner takes as long as a small model's kernels, so on an empty cache there is always one, for that first.
    """
    runner = list(_RUNNER) if _RUNNER[0] not in _loaded and cache.awaits(_key(_RUNNER[0])) else []
    count = max(bool(runner), min(len(recipes) // _KERNELS_PER_HELPER, _MOST_HELPERS))
    count = count and min(count, int(min(len(system.usable_cores()), core_quota())) - 1)
    shares = [runner * (i == 0) + recipes[::-1][i::count] for i in range(count)]
    helpers = list(filter(None, map(_helper, shares)))
    try:
        yield
        if helpers and runner and cache.awaits(_key(runner[-1])):
            helpers[0].wait()  # if it failed, this process compiles what is missing
    finally:
        for helper in helpers:
            helper.kill()
            helper.wait()


def _helper(recipes: list[Recipe]) -> "subprocess.Popen[bytes] | None":
    if not os.path.basename(sys.executable or "").lower().startswith("python"):  # a frozen or embedding program
        return None
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as loader; loader.fill_cache()"
    with contextlib.suppress(OSError), tempfile.TemporaryFile("w+") as listed:
        json.dump(recipes, listed)
        listed.seek(0)
        command = [sys.executable, "-c", code, *map(str, sys.path)]
        return subprocess.Popen(command, stdin=listed, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return None


def fill_cache() -> None:
    """All that a helper does. The first process may be waiting for it, so it seldom collects and never tidies up."""
    gc.set_threshold(200_000)
    for recipe in json.load(sys.stdin):
        _image(tuple(recipe))
    os._exit(0)
