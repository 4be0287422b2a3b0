"""The few cuBLAS calls that large products need. Its default math mode keeps full float32 precision."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_int64, c_void_p

from cuda import pathfinder

from jitgrad.backends.cuda.launch import LibraryProduct
from jitgrad.errors import BackendError

WORKSPACE_BYTES = 4 << 20

_lock = threading.Lock()


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        raise BackendError(f"{name} failed with status {status}")


@functools.cache
def _handle() -> c_void_p:
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    return handle


def _multiply(product: LibraryProduct) -> None:
    """cuBLAS orders by columns, so it is asked for `b.T @ a.T`."""
    a, b, c, batch, rows, columns, depth, dtype = product
    letter, real = ("S", ctypes.c_float) if dtype.itemsize == 4 else ("D", ctypes.c_double)
    right, left, result = ((c_void_p(x.address), c_int64(x.pitch), c_int64(x.batch_stride)) for x in (b, a, c))
    _call(
        f"cublas{letter}gemmStridedBatched_64",
        *(_handle(), b.transposed, a.transposed, c_int64(columns), c_int64(rows), c_int64(depth)),
        *(ctypes.byref(real(1)), *right, *left, ctypes.byref(real(0)), *result, c_int64(batch)),
    )


@contextmanager
def on_stream(stream: int, workspace: int) -> Iterator[Callable[[LibraryProduct], None]]:
    with _lock:
        _call("cublasSetStream_v2", _handle(), c_void_p(stream))  # this resets the workspace, so it comes first
        _call("cublasSetWorkspace_v2", _handle(), c_void_p(workspace), ctypes.c_size_t(WORKSPACE_BYTES))
        yield _multiply
