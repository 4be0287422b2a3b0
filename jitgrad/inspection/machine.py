"""What `jitgrad info` reports."""

import importlib.metadata
import os
import platform

from jitgrad import system
from jitgrad.backends import cache
from jitgrad.backends.cpu import pool, target
from jitgrad.backends.cuda import device
from jitgrad.errors import BackendError
from jitgrad.inspection.units import plural
from jitgrad.limits import readable

_PACKAGES = ("jitgrad", "numpy", "scipy", "numba", "llvmlite", "numba-cuda", "graphviz")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    cpu = target.current()
    return f"{cpu.cpu} ({cpu.triple}), {cpu.registers} vector registers of {8 * cpu.vector_bytes} bits"


def _gpu() -> str:
    try:
        return device.shared().driver.description
    except BackendError as failure:
        return f"none: {failure}"


def _cache_folder() -> str:
    folder = cache.folder()
    is_shared = folder.is_dir() and not system.is_private(folder)
    return f"{folder}{', unused since others can write to it' * is_shared}"


def _usage(sizes: list[int]) -> str:
    return f"{readable(sum(sizes))} in {plural(len(sizes), 'kernel')}"


def report(clear_cache: bool) -> None:
    """Prints the versions, the hardware and the cache's size; or empties the cache."""
    if clear_cache:
        print(f"Removed {_usage(cache.clear())} from {cache.folder()}")
        return
    setting = ", from JITGRAD_NUM_THREADS" if os.environ.get("JITGRAD_NUM_THREADS") else ""
    sizes = [status.st_size for _, status in cache.entries()]
    facts = {name: _version(name) for name in _PACKAGES} | {
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "CPU target": _processor(),
        "threads": f"{pool.shared.limit}{setting}",
        "GPU": _gpu(),
        "cache folder": _cache_folder(),
        "cache size": f"{_usage(sizes)}, of at most {readable(cache.LIMIT_BYTES)}",
    }
    for name, fact in facts.items():
        print(f"{name:<14}{fact}")
