"""A Program on the GPU, with the memory that it works in and the calls that it has in flight."""

import collections
import contextlib
import functools
import itertools
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.backends import interface
from jitgrad.backends.cuda import device, mailbox
from jitgrad.backends.cuda.array import Borrowed, DeviceArray
from jitgrad.backends.cuda.launch import STREAM
from jitgrad.backends.cuda.mailbox import WORD
from jitgrad.backends.cuda.segments import launcher
from jitgrad.backends.cuda.source import Place, fixed_launch
from jitgrad.lower.memory import padded
from jitgrad.lower.program import Buffer, Check, Program

ENTRIES = 128  # calls that may be in flight
STAGING_BYTES = 8 << 20  # of pinned memory for the batches of calls in flight, or else room for two
_POLLS = 20_000  # about a millisecond of them, before the driver is left to wait


class Workspace:
    """The traces of one function share an arena, as all calls run on one stream.

    Graphs hold its address, so a trace that needs more starts a new one, with room to spare if the GPU has it.
    """

    def __init__(self) -> None:
        self._arena, self._nbytes = None, -1

    def arena(self, nbytes: int) -> Any:
        if nbytes > self._nbytes:
            allocate, ample = device.shared().driver.allocate, max(nbytes, 2 * self._nbytes)
            with contextlib.suppress(MemoryError):
                self._arena, self._nbytes = allocate(ample), ample
            if nbytes > self._nbytes:
                self._arena, self._nbytes = allocate(nbytes), nbytes
        return self._arena


class _Places:
    """Finds each buffer on the GPU, and allocates the constants and the spare ones that planning asks for."""

    def __init__(self, arena: Any, moving: dict[Buffer, Place]) -> None:
        self._known, self._allocate = moving, device.shared().driver.allocate
        self._memory = [arena]

    def __call__(self, buffer: Buffer) -> Place:
        if buffer.kind == "temporary":
            return Place(0, self._memory[0].address + buffer.offset)
        if buffer.kind == "variable":
            return Place(0, device.address_of(buffer.origin._storage))
        if buffer not in self._known:
            self._memory.append(self._allocate(buffer.nbytes))
            self._known[buffer] = Place(0, self._memory[-1].address)
            if buffer.constant:
                device.shared().upload(self._memory[-1].address, np.ascontiguousarray(buffer.origin))
        return self._known[buffer]


class _Staging:
    """The way of host arrays to the GPU: through pinned memory, in one copy a call."""

    def __init__(self, gpu: device.Device, buffers: list[Buffer]) -> None:
        *offsets, self.nbytes = itertools.accumulate((padded(buffer.nbytes) for buffer in buffers), initial=0)
        count = max(2, min(ENTRIES, STAGING_BYTES // max(self.nbytes, 1)))
        self.memory = gpu.driver.allocate(self.nbytes)
        self.pinned, data = gpu.driver.pin(count * self.nbytes)
        self.addresses = [self.memory.address + offset for offset in offsets]
        self.views = [
            [np.ndarray(*x.outer, data, i * self.nbytes + offset) for x, offset in zip(buffers, offsets)]
            for i in range(count)
        ]
        self.users = [-1] * count  # the last call that took each turn


class _Call:
    """One launch. It holds the memory of its scalar results, and hands it on when they are gone."""

    __slots__ = ("graph", "number", "scalars", "ticket")

    def __init__(self, graph: "Graph", ticket: int, scalars: Any) -> None:
        self.graph, self.number, self.ticket, self.scalars = graph, graph.calls, ticket, scalars

    def __del__(self) -> None:
        if len(self.graph.unused) < ENTRIES:
            self.graph.unused.append(self.scalars)

    def verify(self) -> None:
        if self.graph.checks:
            self.graph.await_answer(self.number)
        self.graph.gpu.raise_failure(self.ticket)

    def scalar(self, number: int, dtype: np.dtype) -> Any:
        graph = self.graph
        graph.await_answer(self.number)
        graph.gpu.raise_failure(self.ticket)
        value = graph.answers[number][self.number % ENTRIES]
        return value if graph.calls - self.number < ENTRIES else None


class Graph(interface.Executable):
    """`run` returns once the call is launched, and its results wait when they are read."""

    def __init__(self, program: Program, workspace: Workspace | None = None) -> None:
        super().__init__(program)
        self.gpu = gpu = device.shared()
        gpu.driver.enter()
        results = program.of_kind("result")
        scalars = [buffer for buffer in results if not buffer.shape]
        numbers = {buffer: i for i, buffer in enumerate(scalars)}
        captured = [buffer for buffer in program.of_kind("captured") if not buffer.constant]
        self._inputs = program.of_kind("argument") + captured
        self._captured = tuple(np.asarray(buffer.origin) for buffer in captured)
        self._results = [(*x.outer, x.nbytes, numbers.get(x, -1)) for x in results]
        self._storages = [buffer.origin._storage for buffer in program.of_kind("variable")]
        self._flags = [storage.state.data for storage in self._storages]
        self._all_sent = np.ones(len(self._flags), np.int64).tobytes()
        self.calls = 0
        self.checks = any(isinstance(instruction, Check) for instruction in program.instructions)
        self.unused: list[Any] = []
        self._stagings: dict[tuple[int, ...], _Staging] = {}
        self._borrowed: collections.deque[tuple[int, Sequence[Any]]] = collections.deque()

        self.nbytes = 3 * sum(buffer.nbytes for buffer in self._inputs)  # roughly, if they are staged
        moving = self._inputs + [buffer for buffer in results if buffer.shape]
        width = mailbox.FIRST_ADDRESS - mailbox.TICKET + len(moving)
        self._table = gpu.zeros(WORD * (mailbox.TICKET + width))
        answers_at, answered_at = WORD * ENTRIES * width, WORD * ENTRIES * (width + len(scalars))
        self._pinned, data = gpu.driver.pin(answered_at + WORD)
        self._ring, self._entry = data.data, struct.Struct(f"{width}q")
        self._answered = data[answered_at:].data.cast("q")
        self.answers = [
            np.ndarray(ENTRIES, x.dtype, data, answers_at + WORD * i, (WORD * len(scalars),))
            for i, x in enumerate(scalars)
        ]

        table, pinned = self._table.address, self._pinned.address
        places = {x: Place(table + WORD * (mailbox.FIRST_ADDRESS + i), 0) for i, x in enumerate(moving)}
        places |= {x: Place(table + WORD * mailbox.SCALARS, WORD * i) for x, i in numbers.items()}
        self._places = _Places((workspace or Workspace()).arena(program.arena_bytes), places)
        begin = fixed_launch("begin_call", table, pinned, ENTRIES, width)
        answer = fixed_launch("answer_call", table, pinned + answered_at, pinned + answers_at, ENTRIES, len(scalars))
        self._launcher = functools.partial(launcher, program, self._places, table, begin, answer)
        self._launch = self._launcher()

    @functools.cached_property
    def _timed_launch(self) -> tuple[Any, np.ndarray]:
        record = np.zeros((len(self.program.instructions), 2))
        return self._launcher(record), record

    def timed(self, *arguments: Any) -> np.ndarray:
        with self.gpu.lock:
            self.gpu.driver.enter()
            usual, (self._launch, record) = self._launch, self._timed_launch
            record[...] = 0
            try:
                self.run(*arguments)
            finally:
                self._launch = usual
            self.gpu.driver.synchronize()
            self.gpu.raise_failure()
            return record.copy()

    def __del__(self) -> None:
        """Kernels still in flight write to the pinned memory, which is not freed in stream order."""
        if getattr(self, "calls", 0) and not sys.is_finalizing():
            self.await_answer(self.calls - 1)

    def await_answer(self, number: int) -> None:
        answered = self._answered
        for _ in range(_POLLS):
            if answered[0] > number:
                return
        self.gpu.driver.enter()
        self.gpu.driver.synchronize()

    def _stage(self, inputs: Sequence[Any], addresses: list[int]) -> None:
        positions = tuple(i for i, x in enumerate(inputs) if isinstance(x, np.ndarray))
        if positions not in self._stagings:
            self._stagings[positions] = _Staging(self.gpu, [self._inputs[i] for i in positions])
        staging = self._stagings[positions]
        # The first free turn is the likeliest to be in the processor's cache.
        users, answered = staging.users, self._answered[0]
        turn = next((i for i, user in enumerate(users) if user < answered), None)
        if turn is None:
            turn = users.index(min(users))
            self.await_answer(users[turn])
        users[turn] = self.calls
        for i, view, address in zip(positions, staging.views[turn], staging.addresses):
            view[...], addresses[i] = inputs[i], address
        self.gpu.driver.copy(staging.memory.address, staging.pinned.address + turn * staging.nbytes, staging.nbytes)

    def run(self, *arguments: Any) -> list[DeviceArray]:
        gpu = self.gpu
        with gpu.lock:
            gpu.driver.enter()
            if gpu.failure[mailbox.FAILED]:
                gpu.raise_failure()
            if b"".join(self._flags) != self._all_sent:
                for storage in self._storages:
                    device.send(storage)
            inputs, number = arguments + self._captured, self.calls
            addresses = [0 if type(x) is np.ndarray else x.address for x in inputs]
            if 0 in addresses:
                self._stage(inputs, addresses)
            gpu.tickets += 1
            room = self.unused.pop() if self.unused else gpu.driver.allocate(WORD * len(self.answers))
            call, scalars, results = _Call(self, gpu.tickets, room), room.address, []
            for shape, dtype, nbytes, scalar in self._results:
                if scalar < 0:
                    memory = gpu.driver.allocate(nbytes)
                    addresses.append(memory.address)
                    results.append(DeviceArray(call, memory, memory.address, shape, dtype))
                else:
                    results.append(DeviceArray(call, None, scalars + WORD * scalar, shape, dtype, scalar))
            if self._answered[0] <= number - ENTRIES:
                self.await_answer(number - ENTRIES)
            self._entry.pack_into(self._ring, self._entry.size * (number % ENTRIES), call.ticket, scalars, *addresses)
            try:
                self._launch()
                self.calls = number + 1
            except BaseException:  # the call may have been begun, answered, or neither
                gpu.driver.synchronize()
                self.calls = self._answered[0]
                gpu.upload(self._table.address + WORD * mailbox.CALLS, np.array(self.calls))
                raise
            self._lend(number, arguments)
        return results

    def _lend(self, number: int, arguments: Sequence[Any]) -> None:
        """Keeps other libraries from reusing an argument's memory until the call has ended, which the answer to a
        later one shows."""
        borrowed = self._borrowed
        while borrowed and borrowed[0][0] + 1 < self._answered[0]:
            borrowed.popleft()
        borrowed.append((number, [x for x in arguments if type(x) is Borrowed]))
        for x in borrowed[-1][1]:
            if x.stream != STREAM:
                self.gpu.driver.order(STREAM, x.stream)
