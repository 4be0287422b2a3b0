"""Arrays on the GPU: the backend's results, and those that other libraries lend it."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jitgrad.backends.cuda import device
from jitgrad.backends.cuda.launch import STREAM
from jitgrad.graph.node import Shape

_DLPACK_CUDA, _DLPACK_HOST = 2, (1, 0)
_DLPACK_FLAGS_OFFSET, _DLPACK_IS_COPIED = 24, 2  # in a DLManagedTensorVersioned
_IN_PLACE = ("fill", "sort", "put", "resize", "partition")  # methods that would change only a copy


def _marked_as_copy(capsule: Any) -> Any:
    """DLPack has the producer say so. A capsule from before version 1.0 has no flags."""
    arguments = ctypes.py_object(capsule), b"dltensor_versioned"
    if ctypes.pythonapi["PyCapsule_IsValid"](*arguments):
        pointer_in = ctypes.pythonapi["PyCapsule_GetPointer"]
        pointer_in.restype = ctypes.c_void_p
        ctypes.c_uint64.from_address(pointer_in(*arguments) + _DLPACK_FLAGS_OFFSET).value |= _DLPACK_IS_COPIED
    return capsule


class Borrowed(NamedTuple):
    """Another library's C-ordered array."""

    address: int
    shape: Shape
    dtype: np.dtype
    owner: Any
    stream: int = STREAM  # on which its owner may change it

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        value = np.empty(self.shape, self.dtype)
        device.shared().download(value, self.address)
        return np.asarray(value, dtype)


class Call(Protocol):
    """The launch that computes an array."""

    ticket: int

    def verify(self) -> None:
        """Waits for the call's checks, if it has any, and raises if one failed."""

    def scalar(self, number: int, dtype: np.dtype) -> Any:
        """A scalar result, or None if the host no longer has it."""


class DeviceArray(NDArrayOperatorsMixin):
    """An array on the GPU, which may still be being computed.

    Reading it (`float`, `np.asarray`, printing, or any NumPy operation) waits for it and copies it to the host. Passed
    to a compiled function, or to another library by DLPack or the CUDA array interface, it stays where it is.
    """

    __slots__ = ("_call", "_memory", "_scalar", "address", "dtype", "shape")

    def __init__(self, call: Call, memory: Any, address: int, shape: Shape, dtype: np.dtype, scalar: int = -1) -> None:
        self._call, self._memory, self._scalar = call, memory, scalar
        self.address, self.shape, self.dtype = address, shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _value(self) -> Any:
        value = self._call.scalar(self._scalar, self.dtype) if self._scalar >= 0 else None
        if value is None:
            value = np.empty(self.shape, self.dtype)
            device.shared().download(value, self.address)
            self._call.verify()
        return value

    def usable(self) -> "DeviceArray":
        """Itself, unless a failed check has made it void."""
        device.shared().raise_failure(self._call.ticket)
        return self

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        return np.asarray(self._value())

    def item(self) -> Any:
        return self._value().item()

    def tolist(self) -> Any:
        return self._value().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        return np.asarray(self._value(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, DeviceArray) for x in (inputs[:1] if method == "at" else kwargs.get("out", ()))):
            raise TypeError(f"np.{ufunc.__name__} cannot write to an array on the GPU: write to its .numpy() copy")
        return getattr(ufunc, method)(*(x._value() if isinstance(x, DeviceArray) else x for x in inputs), **kwargs)

    def _declined(self, other: Any) -> Any:
        """So `total += loss` rebinds the name, as it does for NumPy's scalars."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _declined
    __ilshift__ = __irshift__ = __iand__ = __ixor__ = __ior__ = _declined

    def __getattr__(self, name: str) -> Any:
        """NumPy's methods, such as `argmax`, work on a copy."""
        if name.startswith("_") or name in _IN_PLACE or not hasattr(np.ndarray, name):
            raise AttributeError(f"'DeviceArray' object has no attribute {name!r}")
        return getattr(self.numpy(), name)

    def __float__(self) -> float:
        return float(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __bool__(self) -> bool:
        return bool(self._value())

    def __len__(self) -> int:
        return len(np.empty(self.shape, "V0"))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value())

    def __getitem__(self, key: Any) -> Any:
        return self._value()[key]

    def __format__(self, specification: str) -> str:
        return format(self._value(), specification)

    def __repr__(self) -> str:
        values = np.array2string(self.numpy(), separator=", ", prefix="DeviceArray(")
        return f"DeviceArray({values}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.numpy(),)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._call.verify()
        self._scalar = -1  # the other library may write to it
        data = self.address if self.size else 0, False
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 3, "stream": STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, device.shared().driver.number

    def _duplicate(self) -> "DeviceArray":
        driver, nbytes = device.shared().driver, self.size * self.dtype.itemsize
        driver.enter()
        memory = driver.allocate(nbytes)
        driver.copy(memory.address, self.address, nbytes)
        return DeviceArray(self._call, memory, memory.address, self.shape, self.dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != _DLPACK_HOST:
                raise BufferError(f"an array on the GPU can go to the host, but not to the DLPack device {dl_device}")
            if copy is False:
                raise BufferError("an array on the GPU cannot go to the host without a copy")
            return _marked_as_copy(self.numpy().__dlpack__(max_version=max_version))
        driver, array = device.shared().driver, self._duplicate() if copy else self
        if stream not in (None, -1, 0, STREAM):
            driver.order(STREAM, stream)
        capsule = driver.to_dlpack(array, max_version=max_version)
        return _marked_as_copy(capsule) if copy else capsule
