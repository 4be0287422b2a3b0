"""Backends run a Program. Each is a module with a `TUNING`, an `as_argument` function, an `Executable` class, and a
`Workspace` class for what the executables of one function share."""

import functools
import importlib
import threading
from typing import Any

from jitgrad import system
from jitgrad.backends import toolchain
from jitgrad.backends.interrupts import interrupt_deferred
from jitgrad.errors import error

NAMES = ("cpu", "cuda", "numpy")

# Held while code is imported or compiled. A fork waits for it, or the child would inherit Python's and Numba's locks.
preparing = threading.RLock()
system.at_fork(before=preparing.acquire, after_in_parent=preparing.release, after_in_child=preparing.release)


def require_known(name: str) -> None:
    """Raises unless a backend has this name."""
    if name not in NAMES:
        raise error(ValueError, f"unknown backend {name!r}: choose from {', '.join(NAMES)}")


@functools.cache
def load(name: str) -> Any:
    """Imports a backend on first use, as each brings libraries that the others do not need."""
    with preparing, interrupt_deferred(), toolchain.importable():
        return importlib.import_module(f"jitgrad.backends.{name}")
