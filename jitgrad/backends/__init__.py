"""Backends run a Program. Each is a module with a `TUNING`, an `as_argument` function, an `Executable` class, and a
`Workspace` class for what the executables of one function share."""

import importlib
from typing import Any

from jitgrad.errors import error

NAMES = ("cpu", "cuda", "numpy")


def require_known(name: str) -> None:
    if name not in NAMES:
        raise error(ValueError, f"unknown backend {name!r}: choose from {', '.join(NAMES)}")


def load(name: str) -> Any:
    """Imports a backend on first use, as each brings libraries that the others do not need."""
    return importlib.import_module(f"jitgrad.backends.{name}")
