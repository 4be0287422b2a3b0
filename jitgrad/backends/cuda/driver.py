"""The thin layer over the GPU: memory, copies, and graphs of kernels.

All work goes to the legacy default stream. CuPy, PyTorch and Numba use that one unless told otherwise, so their arrays
come and go in the right order at no cost.
"""

import ctypes
import functools
import importlib.metadata
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda import core
from cuda.bindings import driver
from cuda.core.graph import GraphDefinition
from cuda.core.utils import StridedMemoryView

from jitgrad.backends import cache, progress
from jitgrad.backends.cuda import cublas, cusolver
from jitgrad.backends.cuda.launch import STREAM, SYMBOL, Kernel, Launch, LibraryFactoring, Task
from jitgrad.backends.cuda.tuning import LARGEST_CLUSTER
from jitgrad.errors import BackendError

_OLDEST_DRIVER, _OLDEST_CAPABILITY = 13_000, (7, 5)


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise BackendError(f"CUDA failed with {outcome[0].name}")
    return outcome[-1]


class Memory:
    """Device or pinned memory, freed in stream order with this object."""

    __slots__ = ("_buffer", "address")

    def __init__(self, allocate: Callable[[int], Any], nbytes: int, kind: str) -> None:
        try:
            self._buffer = allocate(max(nbytes, 1))
        except Exception as failure:  # cuda.core keeps its error's class private
            if "OUT_OF_MEMORY" not in str(failure):
                raise
            raise MemoryError(f"out of {kind} memory: {nbytes:,} bytes more are needed") from None
        self.address = int(self._buffer.handle)


class Driver:
    """The GPU that is current when it is made."""

    def __init__(self) -> None:
        _checked(driver.cuInit(0))
        if (version := _checked(driver.cuDriverGetVersion())) < _OLDEST_DRIVER:
            found = f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}"
            raise BackendError(f"{found}, and jitgrad needs CUDA 13: update it to release 580 or later")
        self._device = core.Device()
        if tuple(self._device.compute_capability) < _OLDEST_CAPABILITY:
            raise BackendError(f"{self.description} is too old: CUDA 13 compiles for sm_75 and later")
        self._stream = core.LEGACY_DEFAULT_STREAM
        self._thread = threading.local()
        self.number: int = self._device.device_id
        self.has_peers = _checked(driver.cuDeviceGetCount()) > 1
        self.largest_cluster = LARGEST_CLUSTER if self._device.compute_capability.major == 9 else 1
        self.enter()

    @property
    def description(self) -> str:
        return f"{self._device.name} (sm_{self._device.arch})"

    def enter(self) -> None:
        """Makes the device current on this thread."""
        if self.has_peers or not hasattr(self._thread, "entered"):
            self._device.set_current()
            self._thread.entered = True

    def allocate(self, nbytes: int) -> Memory:
        return Memory(functools.partial(self._device.allocate, stream=self._stream), nbytes, "GPU")

    def pin(self, nbytes: int) -> tuple[Memory, np.ndarray]:
        """Zeroed host memory that kernels can reach, and its bytes."""
        memory = Memory(core.LegacyPinnedMemoryResource().allocate, nbytes, "pinned host")
        data: Any = (ctypes.c_char * nbytes).from_address(memory.address)
        data.owner = memory
        array = np.frombuffer(data, np.uint8)
        array[...] = 0
        return memory, array

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """In stream order. Both sides must be left alone until the stream has passed it."""
        _checked(driver.cuMemcpyAsync(target, source, nbytes, STREAM))

    def synchronize(self) -> None:
        _checked(driver.cuStreamSynchronize(STREAM))

    def order(self, first: int, then: int) -> None:
        """Makes later work on one stream wait for the work now on another."""
        self.enter()
        event = self._device.create_event()
        _checked(driver.cuEventRecord(event.handle, first))
        _checked(driver.cuStreamWaitEvent(then, event.handle, 0))

    def device_of(self, address: int) -> int:
        self.enter()
        ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(_checked(driver.cuPointerGetAttribute(ordinal, address)))

    def from_dlpack(self, array: Any) -> Any:
        """A view with `ptr`, `shape`, `strides` in elements and `dtype`, ready for use on our stream."""
        self.enter()
        return StridedMemoryView.from_dlpack(array, STREAM)

    def to_dlpack(self, array: Any, **options: Any) -> Any:
        """A capsule for an array with the CUDA array interface. The caller orders the streams."""
        return StridedMemoryView.from_cuda_array_interface(array, -1).__dlpack__(stream=-1, **options)

    @functools.cached_property
    def _toolchain(self) -> str:
        versions = [importlib.metadata.version(name) for name in ("numba", "numba-cuda", "cuda-bindings")]
        helpers = cache.source_digest("cuda")
        return repr((versions, helpers, self._device.arch, _checked(driver.cuDriverGetVersion())))

    def _compile(self, kernel: Kernel) -> bytes:
        try:
            from jitgrad.backends.cuda.native import compiler
        except (ImportError, AttributeError) as failure:
            raise BackendError(f"numba-cuda cannot be loaded ({failure}): install jitgrad's `cuda` extra") from failure
        capability = self._device.compute_capability.major, self._device.compute_capability.minor
        return compiler.assemble(compiler.ptx(kernel, capability), capability)[0]

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (one driver lives as long as the process)
    def _load(self, kernel: Kernel) -> Any:
        cubin = cache.cached(self._toolchain + repr(kernel), lambda: self._compile(kernel))
        return core.ObjectCode.from_cubin(cubin).get_kernel(SYMBOL)

    def graph(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """A function that launches all the tasks. Calls to cuSOLVER go between graphs, in the order of the stream."""
        pieces: list[Callable[[], int | None]] = []
        start = 0
        for i, (work, _) in enumerate(tasks):
            if isinstance(work, LibraryFactoring) and not cublas.provides(work):
                pieces += [self._graph(tasks[start:i], start)] if start < i else []
                pieces += cusolver.prepare(work, self.allocate)
                start = i + 1
        if not pieces:
            return self._graph(tasks, 0)
        pieces += [self._graph(tasks[start:], start)] if start < len(tasks) else []
        return functools.partial(cusolver.run, pieces)

    def _graph(self, tasks: Sequence[Task], first: int) -> Callable[[], None]:
        """`first` is the number of the first task. Those before it have ended by the time that this graph starts."""
        definition = GraphDefinition()
        nodes: list[Any] = []
        kept: list[Any] = []
        for work, after in progress.compiling(tasks):
            if isinstance(work, Launch):
                kept.append(self._load(work.kernel))
                config = core.LaunchConfig(grid=work.blocks, block=work.threads)
                node = definition.launch(config, kept[-1], *work.arguments)
            else:
                kept.append(self.allocate(cublas.WORKSPACE_BYTES))
                capture = self._device.create_graph_builder()
                with cublas.on_stream(int(capture.stream.handle), kept[-1].address) as start:
                    capture.begin_building()
                    start(work)
                node = definition.embed(capture.end_building().graph_definition)
            node.pred = [nodes[i - first] for i in after if i >= first]
            nodes.append(node)
        launch = functools.partial(definition.instantiate().launch, self._stream)
        vars(launch)["kept"] = kept  # the code and memory that the nodes refer to
        return launch
