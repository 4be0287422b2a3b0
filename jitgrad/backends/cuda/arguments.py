"""Takes in arguments: arrays on the GPU where they lie, and all others as clean arrays on the host."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.backends.cuda import device, graph
from jitgrad.backends.cuda.array import Borrowed, DeviceArray
from jitgrad.backends.cuda.launch import STREAM
from jitgrad.errors import error
from jitgrad.graph.node import Shape
from jitgrad.lower.layout import Layout, is_ordered
from jitgrad.lower.program import Access, Buffer, Program, copy_of
from jitgrad.trace.inputs import clean_array, supported

_DLPACK_ON_GPU = (2, 13)  # device memory, and managed memory


@functools.lru_cache(maxsize=64)
def _compactor(shape: Shape, strides: Shape, dtype: np.dtype) -> graph.Graph:
    source, target = Buffer(0, "argument", shape, dtype), Buffer(1, "result", shape, dtype)
    return graph.Graph(Program([source, target], [copy_of(Access(source, 0, strides), target)]))


def _usable(array: Borrowed, strides: Shape | None) -> Any:
    driver, shape = device.shared().driver, array.shape
    if driver.has_peers and 0 not in shape and (number := driver.device_of(array.address)) != driver.number:
        raise error(ValueError, f"an argument is on GPU {number}, but jitgrad runs on GPU {driver.number}")
    if not strides or _is_compact(shape, strides):
        return array
    return _compactor(shape, strides, array.dtype).run(array)[0]


@functools.lru_cache(maxsize=1024)
def _is_compact(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or is_ordered(Layout(0, strides), shape)


_dtype = functools.cache(supported)


def _by_interface(leaf: Any) -> Any:
    interface = leaf.__cuda_array_interface__
    dtype, strides, stream = _dtype(interface["typestr"]), interface.get("strides"), interface.get("stream") or STREAM
    address, size = interface["data"][0], dtype.itemsize
    if interface.get("mask") or (math.gcd(address, *strides) if strides else address) % size:
        raise error(ValueError, "masked or unaligned arrays on the GPU are not supported: pass a copy")
    if stream != STREAM:
        device.shared().driver.order(stream, STREAM)
    array = Borrowed(address, tuple(interface["shape"]), dtype, leaf, stream)
    return _usable(array, strides and tuple(stride // size for stride in strides))


def _stream_of(leaf: Any) -> int:
    """DLPack orders our work after the owner's, but not the owner's later writes after our reads."""
    torch = sys.modules.get("torch")
    if torch and isinstance(leaf, torch.Tensor):
        return torch._C._cuda_getCurrentRawStream(leaf.get_device()) or STREAM
    return STREAM


def _by_dlpack(leaf: Any) -> Any:
    if not (getattr(leaf, "is_cuda", False) or leaf.__dlpack_device__()[0] in _DLPACK_ON_GPU):  # the first is quicker
        return clean_array(leaf)
    view = device.shared().driver.from_dlpack(leaf)
    return _usable(Borrowed(view.ptr, view.shape, _dtype(view.dtype), view, _stream_of(leaf)), view.strides)


_readers: dict[type, Callable[[Any], Any]] = {DeviceArray: DeviceArray.usable, np.ndarray: clean_array}


def _reader(leaf: Any) -> Callable[[Any], Any]:
    """The CUDA array interface is the quicker way, but only its third version says which stream made the array."""
    interface = getattr(leaf, "__cuda_array_interface__", {})
    if "stream" in interface or (interface and not hasattr(leaf, "__dlpack__")):
        return _by_interface
    return _by_dlpack if hasattr(leaf, "__dlpack__") else clean_array


def as_argument(leaf: Any) -> Any:
    """A `DeviceArray`, a `Borrowed` array or a NumPy array, in C order."""
    reader = _readers.get(type(leaf)) or _readers.setdefault(type(leaf), _reader(leaf))
    return reader(leaf)
