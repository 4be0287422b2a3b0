"""Runs a solver that returns a result object, and takes that apart into arrays."""

import functools
from collections.abc import Callable
from typing import Any

from jitgrad.graph import build
from jitgrad.graph.sizes import Shape
from jitgrad.libraries.solving.closures import FLOAT
from jitgrad.libraries.solving.forms import Arguments, Message, Result, number_of
from jitgrad.libraries.solving.host import COUNT, on_host

_FLAGS = ("success", "converged")
_TEXTS = ("message", "flag")


def _fields(run: Callable[..., Any], names: tuple[str, ...], given: Arguments) -> list[Any]:
    """A method that does not keep some count gives -1 for it."""
    result = run(**given)
    return [number_of(result[name]) if name in _TEXTS else result.get(name, -1) for name in names]


def solved(name: str, run: Callable[..., Any], given: Arguments, shape: Shape, fields: str) -> Result:
    """The fields so named of what `run(**given)` returns. The first is the solution, which has this shape."""
    names = tuple(fields.split())
    outputs = [(shape, FLOAT), *(((), build.BOOL) if x in _FLAGS else COUNT for x in names[1:])]
    values = on_host(name, functools.partial(_fields, run, names), outputs, given)
    return Result(**{key: Message(x) if key in _TEXTS else x for key, x in zip(names, values)})
