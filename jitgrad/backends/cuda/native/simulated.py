"""The words of `intrinsics` for Numba's simulator, whose threads are Python's and whose memory is the host's."""

import ctypes
import sys
import threading
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from jitgrad.backends.cuda.native.names import DTYPES
from jitgrad.graph.elementwise import ELEMENTWISE

_lanes: dict[int, Any] = {}


def _thread() -> Any:
    return threading.current_thread()


def _thread_number() -> int:
    np.seterr(all="ignore")  # every thread asks first, and idle ones then compute on zeros
    return _thread().threadIdx.x


def _cell(address: int, dtype: Any) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * np.dtype(dtype).itemsize).from_address(int(address)), dtype)


def _load(dtype: str, address: int, live: bool) -> Any:
    return _cell(address, dtype)[0] if live else np.dtype(dtype).type(0)


def _store(address: int, value: Any, live: bool) -> None:
    if live:
        _cell(address, np.asarray(value).dtype)[0] = value


def _shared_array(length: int, dtype: np.dtype, alignment: int = 0) -> np.ndarray:
    """One array for each block and each line that asks."""
    return vars(_thread()._manager).setdefault(f"shared{sys._getframe(1).f_lineno}", np.empty(length, dtype))


def _shuffle(value: Any, distance: int) -> Any:
    """Through the block's barrier, which is stricter than a warp's."""
    number = _thread().threadIdx.x
    _lanes[number] = value
    _thread().syncthreads()
    other = _lanes[number ^ distance]
    _thread().syncthreads()
    return other


WORDS: dict[str, Any] = {
    **{name: np.dtype(name) for name in DTYPES},
    **{f"as_{name}": lambda x, name=name: np.asarray(x).astype(name)[()] for name in DTYPES},
    **{f"load_{name}": partial(_load, name) for name in DTYPES},
    **{row.expression.split("(")[0]: row.function for row in ELEMENTWISE.values() if "(" in row.expression},
    "where": lambda condition, a, b: a if condition else b,
    "fma": lambda a, b, c: a * b + c,
    "unfused_product": np.multiply,
    "store": _store,
    "shuffle": _shuffle,
    "from_cluster": None,  # the simulated device has no clusters
    "copy_four": lambda target, source, index: np.copyto(target, source[index : index + 4]),
    "opaque": int,
    "word_at": lambda address: _load("int64", address, address != 0),
    "unsigned_quotient": np.floor_divide,
    "thread_number": _thread_number,
    "block_number": lambda: _thread().blockIdx.x,
    "block_size": lambda: _thread()._manager._block_dim[0],
    "cuda": SimpleNamespace(
        syncthreads=lambda: _thread().syncthreads(),
        threadfence_system=lambda: None,
        shared=SimpleNamespace(array=_shared_array),
        local=SimpleNamespace(array=np.empty),
    ),
    "device_function": lambda function: function,
}
