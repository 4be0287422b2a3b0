"""What in the process around Numba bears on the code that it makes."""

import builtins
import contextlib
import functools
import importlib.util
import os
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Any other setting is taken to change code, as one that Numba adds later may.
_HARMLESS = re.compile("THREAD|CACHE|COLOR|WARNING|ERROR|CUDASIM|DISABLE_JIT")


def settings() -> str:
    """Numba's settings from the environment and from its file. Reading them does not import it."""
    found = sorted(x for x in os.environ.items() if x[0].startswith("NUMBA_") and not _HARMLESS.search(x[0]))
    with contextlib.suppress(OSError):
        found.append(("file", Path(".numba_config.yaml").read_text(errors="replace")))
    return repr(found)


@functools.cache
def _configuration(settings: str) -> dict[str, str]:
    """What Numba's configuration is under these settings, which are the present ones, if no code assigns to it."""
    spec: Any = importlib.util.find_spec("numba.core.config")
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
    names = (name for name in vars(fresh) if name.isupper() and not _HARMLESS.search(name))
    return {name: repr(getattr(fresh, name)) for name in names if "CUDA" not in name}  # numba-cuda assigns its own


def follows_settings() -> bool:
    """Whether Numba is configured as `settings` says. A program may have assigned to `numba.config` as well."""
    from numba import config

    return all(repr(getattr(config, name)) == value for name, value in _configuration(settings()).items())


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:
            setattr(owner, name, original)


_programs_print: Any = print


def _print(*args: Any, **options: Any) -> None:
    _programs_print(*args, **options)


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """A block in which Numba can be imported. It looks `print` up by its name, which a replacement seldom has."""
    global _programs_print
    if isinstance(print, types.BuiltinFunctionType) or print is _print:
        yield
        return
    _programs_print = print
    with _replaced(builtins, "print", _print):
        yield


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A block in which Numba compiles. NUMBA_DISABLE_JIT is for stepping through Python, and kernels have none."""
    with importable():
        from numba import config

        config.reload_config()
        with _replaced(config, "DISABLE_JIT", 0):
            yield
