import ctypes
import platform
import re
import sys

import numpy as np
import pytest
import scipy.special
from isolation import isolated
from oracles import assert_same, normal
from systems import linux_only

import jitgrad as jg
from jitgrad.backends import cache
from jitgrad.backends.cpu import loader, target
from jitgrad.backends.cpu.native import compiler


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JITGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jitgrad.system.usable_cores", lambda: [0, 1])
    monkeypatch.setattr(loader, "core_quota", lambda: 2)


def test_a_second_process_caches_the_runner_and_is_not_started_again(monkeypatch):
    monkeypatch.setattr(loader, "_loaded", {})
    assert loader.planned(lambda: "a plan") == "a plan"
    assert len(cache.entries()) == len(loader._RUNNER)
    monkeypatch.setattr(loader, "_helper", pytest.fail)
    loader.planned(list)


def test_many_missing_kernels_are_compiled_by_another_process_too(monkeypatch):
    def finished(recipes, original=loader._helper):
        helper = original(recipes)
        assert helper.wait() == 0
        return helper

    def function(x):
        return np.cumsum(np.cumsum(x * 3 + x // 5) ^ x)

    jg.jit(np.negative)(1.0)
    monkeypatch.setattr(loader, "_loaded", {x: y for x, y in loader._loaded.items() if x in loader._RUNNER})
    monkeypatch.setattr(loader, "_KERNELS_PER_HELPER", 2)
    monkeypatch.setattr(loader, "_helper", finished)
    monkeypatch.setattr(loader, "_compile", pytest.fail)
    np.testing.assert_array_equal(jg.jit(function)(np.arange(300)), function(np.arange(300)))


@pytest.mark.parametrize("executable", ["/usr/bin/an-application", "/missing/python3", "", None])
def test_nothing_but_python_is_started(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert loader._helper([]) is None


def test_sizes_stay_free_in_a_program_whose_kernels_were_missing(monkeypatch):
    jg.jit(np.negative)(1.0)
    scaled = jg.jit(lambda x: x.sum() * len(x))
    monkeypatch.setattr(cache, "awaits", lambda key: "fused" in key)
    for length in range(20, 24):
        monkeypatch.setattr(loader, "_loaded", {x: y for x, y in loader._loaded.items() if x in loader._RUNNER})
        assert scaled(np.ones(length)) == length**2


def run_as_on_a_mac():
    """Calls pass their arguments as on Linux, so only the format and the underscore before each name differ."""
    triple = {"x86_64": "x86_64", "aarch64": "arm64"}[platform.machine()] + "-apple-darwin23.0.0"
    machine, needed = target.machine(triple, *target.current()[1:3]), set()

    def compiled(recipe):
        module = compiler.module(target.current(), "kernel", *recipe)
        module.triple, module.data_layout = triple, str(machine.target_data)
        needed.update(x.name for x in module.functions if x.is_declaration)
        needed.update(re.findall(r"memcpy|memset|memmove", str(module)))
        image = machine.emit_object(module)
        assert image.startswith(b"\xcf\xfa\xed\xfe")
        return image

    def linked(image, externals, original=loader.Code):
        library = ctypes.CDLL(None)
        found = {x: ctypes.cast(library[x], ctypes.c_void_p).value for x in needed if hasattr(library, x)}
        return original(image, {f"_{name}": address for name, address in (found | externals).items()})

    loader.SYMBOL, loader._compile, loader.Code, cache._private_folder = "_kernel", compiled, linked, lambda: None

    def function(x):
        return scipy.special.j0(np.tanh(x @ x / 300)).sum(1)

    x = normal(300, 300)
    assert_same(jg.jit(function)(x), function(x), 1e-10)
    assert ("worker",) in loader._loaded


@linux_only
@pytest.mark.slow
def test_kernels_in_the_format_of_macos_link_and_run():
    isolated(run_as_on_a_mac, JITGRAD_NUM_THREADS=2)
