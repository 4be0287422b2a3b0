"""LAPACK and BLAS, from SciPy, which is imported on first use.

Its functions take every argument by address, and their integers have 32 bits. So a `Call` can describe any of them, as
a list of places in memory, and each backend needs only one way to run them all.
"""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jitgrad import system
from jitgrad.graph.primitive import Output

MOST_ARGUMENTS = 24
LARGEST_INTEGER = 2**31 - 1
INTEGER = np.dtype(np.int32)

_ALIGNMENT = 64
_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_SPIN = "OPENBLAS_THREAD_TIMEOUT"

_importing = threading.RLock()  # a fork waits for it, or the child would inherit Python's own lock on the import
system.at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def library() -> ModuleType:
    """`scipy.linalg`."""
    with _importing:
        # OpenBLAS reads this as it loads. Left alone, its idle threads spin for 2**26 cycles on cores that ours need.
        was_set = _SPIN in os.environ
        os.environ.setdefault(_SPIN, "18")
        try:
            import scipy.linalg.cython_blas
            import scipy.linalg.cython_lapack
        finally:
            if not was_set:
                del os.environ[_SPIN]
    return scipy.linalg


@functools.cache
def address(name: str, dtype: np.dtype) -> int:
    """Of a function such as `potrf` or `trsm`, in the given precision."""
    capsules = library().cython_lapack.__pyx_capi__ | library().cython_blas.__pyx_capi__
    capsule = capsules[_PREFIXES[dtype.name] + name]
    return _capsule_pointer(capsule, _capsule_name(capsule))


@dataclass(frozen=True)
class Given:
    """One matrix of the routine's nth input or output, counting the inputs first."""

    number: int
    copy_of: int | None = None  # the input that an output starts as


@dataclass(frozen=True)
class Scratch:
    """Memory that is not wanted afterwards."""

    nbytes: int
    copy_of: int | None = None  # an input that the function overwrites


@dataclass(frozen=True)
class Workspace:
    """Two arguments: memory of the length that the function asks for, and that length."""

    dtype: np.dtype


Argument = Given | Scratch | Workspace | int | float | str


@dataclass(frozen=True)
class Call:
    """A call for each matrix of a batch. Letters, ints and floats among the arguments stand for themselves."""

    name: str
    dtype: np.dtype
    arguments: tuple[Argument, ...]
    inputs: tuple[Output, ...]  # for one matrix, as are the outputs
    outputs: tuple[Output, ...]
    any_signs: bool = False  # whether a backend may take another method, whose vectors differ in sign

    def __str__(self) -> str:
        return _PREFIXES[self.dtype.name] + self.name

    def cycles(self) -> float:
        """A rough cost for one matrix."""
        return 1000 + max(math.prod(shape) * (100 + 2 * min(shape[-2:])) for shape, _ in self.inputs)


class Place(NamedTuple):
    """Where an argument lies: in an input or an output, or else at an offset in the work memory."""

    operand: int | None
    offset: int = 0
    copy_of: int | None = None


class Layout(NamedTuple):
    places: list[Place]
    literals: bytes  # which the work memory starts with
    nbytes: int

    def memory(self) -> np.ndarray:
        """It is aligned, so that rounding does not depend on where it lies."""
        memory = np.empty(self.nbytes + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :]
        memory[: len(self.literals)] = np.frombuffer(self.literals, np.uint8)
        return memory


def _literal(x: int | float | str, dtype: np.dtype) -> bytes:
    if isinstance(x, int) and x > LARGEST_INTEGER:
        raise ValueError(f"a matrix is too large for LAPACK, which counts up to {LARGEST_INTEGER:,} and needs {x:,}")
    value = x.encode() if isinstance(x, str) else np.array(x, INTEGER if isinstance(x, int) else dtype).tobytes()
    return value.ljust(16, b"\0")


def _function(call: Call) -> Callable[..., None]:
    count = len(call.arguments) + sum(isinstance(x, Workspace) for x in call.arguments)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)(address(call.name, call.dtype))


def _with_workspaces(call: Call) -> list[Given | Scratch | int | float | str]:
    """Asked with lengths of -1, a function touches no matrix, and puts the length that it wants in each workspace."""
    cells: list[list[ctypes.Array]] = []
    for x in call.arguments:
        values = [0, -1] if isinstance(x, Workspace) else [0 if isinstance(x, Given | Scratch) else x]
        cells.append([ctypes.create_string_buffer(_literal(value, call.dtype), 16) for value in values])
    if any(isinstance(x, Workspace) for x in call.arguments):
        _function(call)(*[cell for pair in cells for cell in pair])
    found: list[Given | Scratch | int | float | str] = []
    for x, (cell, *_) in zip(call.arguments, cells):
        if isinstance(x, Workspace):
            wanted = float(np.frombuffer(cell.raw, x.dtype)[0].real)
            if wanted < 1:
                raise ValueError(f"a matrix is too large for LAPACK's {call}")
            length = math.ceil(wanted * (1 + 2**-22))  # a float32 may have been rounded down
            found += Scratch(length * x.dtype.itemsize), length
        else:
            found.append(x)
    return found


@functools.lru_cache(maxsize=256)
def layout(call: Call) -> Layout:
    places, literals, end = [], b"", 16 * MOST_ARGUMENTS
    for x in _with_workspaces(call):
        if isinstance(x, Given):
            places.append(Place(x.number, 0, x.copy_of))
        elif isinstance(x, Scratch):
            places.append(Place(None, end, x.copy_of))
            end += (x.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
        else:
            places.append(Place(None, len(literals)))
            literals += _literal(x, call.dtype)
    return Layout(places, literals, end)


def run(*inputs: np.ndarray, call: Call) -> list[np.ndarray]:
    """The meaning of the routine `lapack`."""
    batch, plan = inputs[0].shape[: inputs[0].ndim - len(call.inputs[0][0])], layout(call)
    count, memory, function = math.prod(batch), plan.memory(), _function(call)
    arrays = [*map(np.ascontiguousarray, inputs), *(np.zeros(batch + shape, dtype) for shape, dtype in call.outputs)]
    starts, steps, work = [x.ctypes.data for x in arrays], [x.nbytes // count for x in arrays], memory.ctypes.data
    for i in range(count):
        addresses = [
            work + x.offset if x.operand is None else starts[x.operand] + i * steps[x.operand] for x in plan.places
        ]
        for target, (_, _, source) in zip(addresses, plan.places):
            if source is not None:
                ctypes.memmove(target, starts[source] + i * steps[source], steps[source])
        function(*addresses)
    return arrays[len(inputs) :]
