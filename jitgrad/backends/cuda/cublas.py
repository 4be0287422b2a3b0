"""The few cuBLAS calls that we need. Its default math mode keeps full float32 precision."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_void_p

import numpy as np
from cuda import pathfinder

from jitgrad.backends.cuda.launch import LibraryFactoring, LibraryProduct, LibrarySolve, LibraryWork
from jitgrad.errors import BackendError

WORKSPACE_BYTES = 4 << 20
LOWER = 0  # its own lower triangle, of a matrix ordered by columns

_lock = threading.Lock()


@functools.cache
def library(name: str) -> ctypes.CDLL:
    """One of NVIDIA's libraries, loaded on first use."""
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError as failure:
        raise BackendError(f"NVIDIA's {name} library cannot be loaded: install jitgrad's `cuda` extra") from failure


def call(owner: str, name: str, *args: object) -> None:
    """Calls a function of the library `owner`, and raises if its status is not zero."""
    if status := getattr(library(owner), name)(*args):
        raise BackendError(f"{name} failed with status {status}")


_call = functools.partial(call, "cublas")


def letter(dtype: np.dtype) -> str:
    """How the names of functions spell a precision."""
    return "S" if dtype.itemsize == 4 else "D"


def _scale(value: float, dtype: np.dtype) -> object:
    return ctypes.byref(ctypes.c_float(value) if dtype.itemsize == 4 else ctypes.c_double(value))


@functools.cache
def _handle() -> c_void_p:
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    return handle


def _multiply(product: LibraryProduct) -> None:
    """cuBLAS orders by columns, so it is asked for `b.T @ a.T`."""
    a, b, c, batch, rows, columns, depth, dtype = product
    right, left, result = ((c_void_p(x.address), c_int64(x.pitch), c_int64(x.batch_stride)) for x in (b, a, c))
    _call(
        f"cublas{letter(dtype)}gemmStridedBatched_64",
        *(_handle(), b.transposed, a.transposed, c_int64(columns), c_int64(rows), c_int64(depth)),
        *(_scale(1, dtype), *right, *left, _scale(0, dtype), *result, c_int64(batch)),
    )


def _solve(work: LibrarySolve) -> None:
    """cuBLAS sees every matrix transposed, which swaps the triangles, and left with right."""
    a, b, rows, columns, dtype, lower, transposed, unit, right = work
    name, n = f"cublas{letter(dtype)}trs", c_int64(columns if right else rows)
    head = _handle(), not right, lower, transposed, unit, c_int64(columns), c_int64(rows), _scale(1, dtype)
    if a.table:
        _call(f"{name}mBatched_64", *head, c_void_p(a.table), n, c_void_p(b.table), c_int64(columns), c_int64(a.length))
        return
    for triangle, side in zip(map(c_void_p, a.addresses), map(c_void_p, b.addresses)):
        if rows * columns == n.value:
            _call(f"{name}v_v2_64", _handle(), lower, transposed == right, unit, n, triangle, n, side, c_int64(1))
        else:
            _call(f"{name}m_v2_64", *head, triangle, n, side, c_int64(columns))


def _factorise(work: LibraryFactoring) -> None:
    _, stack, n, dtype, status, pivots = work
    matrices = c_void_p(stack.table), n, c_void_p(pivots), c_void_p(status), stack.length
    _call(f"cublas{letter(dtype)}getrfBatched", _handle(), n, *matrices)


def provides(work: object) -> bool:
    """Whether this library does the work. cuSOLVER has every factorisation but a batched LU."""
    if isinstance(work, LibraryFactoring):
        return work.name == "lu" and work.matrices.table != 0
    return isinstance(work, LibraryProduct | LibrarySolve)


def _start(work: LibraryWork) -> None:
    if isinstance(work, LibraryProduct):
        _multiply(work)
    elif isinstance(work, LibrarySolve):
        _solve(work)
    else:
        _factorise(work)


@contextmanager
def on_stream(stream: int, workspace: int) -> Iterator[Callable[[LibraryWork], None]]:
    """Holds the handle, and yields a function that starts work on the stream."""
    with _lock:
        _call("cublasSetStream_v2", _handle(), c_void_p(stream))  # this resets the workspace, so it comes first
        _call("cublasSetWorkspace_v2", _handle(), c_void_p(workspace), ctypes.c_size_t(WORKSPACE_BYTES))
        yield _start
