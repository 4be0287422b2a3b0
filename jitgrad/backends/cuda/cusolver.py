"""Factorisations by cuSOLVER. Some of its calls wait for the GPU or allocate, so none is captured in a graph."""

import ctypes
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from jitgrad.backends.cuda import cublas
from jitgrad.backends.cuda.launch import STREAM, LibraryFactoring
from jitgrad.errors import BackendError

_MOST_EIGH_ELEMENTS = 1 << 24  # in one batched call, whose work memory is many times its matrices'
_MOST_EIGH_MATRICES = 1 << 14

_lock = threading.Lock()
_call = functools.partial(cublas.call, "cusolver")


@functools.cache
def _handle() -> c_void_p:
    handle = c_void_p()
    _call("cusolverDnCreate", byref(handle))
    _call("cusolverDnSetStream", handle, c_void_p(STREAM))
    return handle


@functools.cache
def _parameters() -> c_void_p:
    parameters = c_void_p()
    _call("cusolverDnCreateParams", byref(parameters))
    return parameters


Calls = tuple[str, list[tuple[Any, ...]], list[Any]]  # a function, each call's arguments, and memory to keep


def _triangular(work: LibraryFactoring, allocate: Callable[[int], Any]) -> Calls:
    """Cholesky or LU. cuBLAS has the batched LU."""
    stack, n, is_lu, length = work.matrices, work.side, work.name == "lu", ctypes.c_int()
    name = f"cusolverDn{cublas.letter(work.dtype)}{'getrf' if is_lu else 'potrf'}"
    first = _handle(), n if is_lu else cublas.LOWER, n
    if stack.table:
        return f"{name}Batched", [(*first, c_void_p(stack.table), n, c_void_p(work.status), stack.length)], []
    _call(f"{name}_bufferSize", *first, c_void_p(stack.address), n, byref(length))
    room, calls = allocate(length.value * work.dtype.itemsize), []
    for i, address in enumerate(stack.addresses):
        extra = c_void_p(work.extra + 4 * n * i) if is_lu else length
        calls.append((*first, c_void_p(address), n, c_void_p(room.address), extra, c_void_p(work.status + 4 * i)))
    return name, calls, [room]


def _spectral(work: LibraryFactoring, allocate: Callable[[int], Any]) -> Calls:
    stack, n, kind = work.matrices, ctypes.c_int64(work.side), int(work.dtype.itemsize == 8)  # CUDA_R_32F or _64F
    name, step = "cusolverDnXsyevBatched", max(1, min(_MOST_EIGH_MATRICES, _MOST_EIGH_ELEMENTS // work.side**2))
    shares, device_bytes, host_bytes = [], 0, 0
    for i in range(0, stack.length, step):
        a, values = stack.addresses[i], work.extra + i * work.side * work.dtype.itemsize
        first = _handle(), _parameters(), int(work.name == "eigh"), cublas.LOWER, n
        head = *first, kind, c_void_p(a), n, kind, c_void_p(values), kind
        count, on_device, on_host = ctypes.c_int64(min(step, stack.length - i)), c_size_t(), c_size_t()
        _call(f"{name}_bufferSize", *head, byref(on_device), byref(on_host), count)
        device_bytes, host_bytes = max(device_bytes, on_device.value), max(host_bytes, on_host.value)
        shares.append((head, (c_void_p(work.status + 4 * i), count)))
    room, host = allocate(device_bytes), ctypes.create_string_buffer(host_bytes)
    memory = c_void_p(room.address), c_size_t(device_bytes), host, c_size_t(host_bytes)
    return name, [(*head, *memory, *tail) for head, tail in shares], [room]


def prepare(work: LibraryFactoring, allocate: Callable[[int], Any]) -> list[Callable[[], int]]:
    """The calls that start the work on our stream, for `run`."""
    with _lock:
        name, calls, kept = (_triangular if work.name in ("cholesky", "lu") else _spectral)(work, allocate)
    pieces = [functools.partial(getattr(cublas.library("cusolver"), name), *arguments) for arguments in calls]
    vars(pieces[0])["kept"] = kept
    return list(pieces)


def run(pieces: Sequence[Callable[[], int | None]]) -> None:
    """Makes calls from `prepare` and launches graphs. No Python code runs in between, so no interrupt falls there."""
    with _lock:
        statuses = list(map(operator.call, pieces))
    if any(statuses):
        raise BackendError(f"cuSOLVER failed with status {next(filter(None, statuses))}")
