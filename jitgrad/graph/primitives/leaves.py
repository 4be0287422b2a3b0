"""Primitives with no inputs."""

from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.graph.primitive import Output, Primitive, primitive
from jitgrad.graph.sizes import Size

Primitive("argument")  # of a compiled function
Primitive("variable")  # the value that a Variable has when it is first read
Primitive("data")  # an array that eager code was given
# A float that eager code was given, which may differ from call to call. Equal ones have the same attribute `place`.
Primitive("number")


class Source(Protocol):
    @property
    def array(self) -> np.ndarray: ...


class Table(NamedTuple):
    """An array that belongs to the graph, and never changes."""

    array: np.ndarray


@primitive("captured")
class Captured(Primitive):
    """A plain array that a program reads by reference."""

    def evaluate(self, source: Source) -> np.ndarray:
        return source.array


@primitive("parameter")
class Parameter(Primitive):
    """An input of a body."""

    def evaluate(self) -> NoReturn:
        raise error(TraceError, "an array was kept after the loop, branch or vmap that made it ended")


@primitive("constant")
class Constant(Primitive):
    generated = True

    def output(self, value: np.generic) -> Output:
        return (), value.dtype

    def evaluate(self, value: np.generic) -> np.generic:
        return value


@primitive("iota")
class Iota(Primitive):
    generated = True

    def output(self, length: Size) -> Output:
        return (length,), np.dtype(np.int64)

    def evaluate(self, length: Size) -> np.ndarray:
        return np.arange(length)
