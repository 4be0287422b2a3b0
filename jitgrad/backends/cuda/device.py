"""The GPU as the backend shares it: its driver, the order of calls, and failed checks.

A call does not wait, so it cannot raise at once. A failed check halts every later write to a Variable, and the next
read or call raises its error and lifts the halt. Each call has a ticket, so the results of those in between are known
to be void.
"""

import atexit
import functools
import threading
from typing import Any

import numpy as np

from jitgrad.backends.cuda import mailbox
from jitgrad.backends.cuda.native.names import SIMULATED
from jitgrad.errors import BackendError
from jitgrad.graph.node import Failure
from jitgrad.trace.storage import ON_DEVICE, Storage

_SMALL_BYTES, _MOST_IN_FLIGHT = 4096, 128


def _open_driver() -> Any:
    try:
        if SIMULATED:
            from jitgrad.backends.cuda import simulator

            return simulator.Driver()
        from jitgrad.backends.cuda import driver
    except ImportError as failure:
        raise BackendError(f'backend="cuda" needs the `cuda` extra, as in pip install ".[cuda]" ({failure})') from None
    try:
        return driver.Driver()
    except Exception as failure:  # cuda.core keeps its error's class private
        cause = str(failure).partition("\n")[0]
        raise BackendError(f'backend="cuda" found no usable NVIDIA GPU and driver ({cause})') from None


class Device:
    """A process has one, which `shared` returns."""

    def __init__(self) -> None:
        self.driver = _open_driver()
        self.lock = threading.RLock()
        self.tickets = 0
        self._in_flight: list[np.ndarray] = []  # copies that uploads may still be reading
        self.halt = self.zeros(mailbox.WORD)
        self.record, record = self.driver.pin(4 * mailbox.WORD)
        self.failure = record.data.cast("q")
        self._failures: dict[Failure, int] = {}
        self._void: list[tuple[range, Failure, int]] = []
        atexit.register(self._finish)

    def _transfer(self, target: int, source: int, nbytes: int) -> None:
        """CUDA does not promise to be done with pageable memory when the copy's call returns, so this waits."""
        self.driver.enter()
        try:
            self.driver.copy(target, source, nbytes)
        finally:
            self.driver.synchronize()

    def upload(self, address: int, array: np.ndarray) -> None:
        """The array is free again on return. A small one, such as a new learning rate, does not stall the stream."""
        with self.lock:
            if array.nbytes > _SMALL_BYTES or len(self._in_flight) == _MOST_IN_FLIGHT:
                self._transfer(address, array.ctypes.data, array.nbytes)
                self._in_flight.clear()
            else:
                self._in_flight.append(copy := array.copy())
                self.driver.copy(address, copy.ctypes.data, copy.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self._transfer(array.ctypes.data, address, array.nbytes)
        self.raise_failure()

    def zeros(self, nbytes: int) -> Any:
        memory = self.driver.allocate(nbytes)
        self.upload(memory.address, np.zeros(nbytes, np.uint8))
        return memory

    def number_of(self, failure: Failure) -> int:
        with self.lock:
            return self._failures.setdefault(failure, len(self._failures))

    def raise_failure(self, ticket: int = -1) -> None:
        """Raises for a check that is known to have failed, or for a ticket that an earlier one made void."""
        if self.failure[mailbox.FAILED]:
            with self.lock:
                self.driver.enter()
                self.driver.synchronize()
                if self.failure[mailbox.FAILED]:
                    failure, value = list(self._failures)[self.failure[mailbox.FAILURE]], self.failure[mailbox.VALUE]
                    self._void.append((range(self.failure[mailbox.FAILED_TICKET], self.tickets + 1), failure, value))
                    self.upload(self.halt.address, np.zeros(1, np.int64))
                    self.failure[mailbox.FAILED] = 0
                    raise failure.exception(value)
        for tickets, failure, value in self._void:
            if ticket in tickets:
                raise failure.exception(value)

    def _finish(self) -> None:
        """Reports a failure that nothing read."""
        self.driver.synchronize()
        self.raise_failure()


shared = functools.cache(Device)


class VariableCopy:
    """A Variable's memory on the GPU."""

    def __init__(self, storage: Storage) -> None:
        self.memory = shared().driver.allocate(storage.host.nbytes)

    def download(self, host: np.ndarray) -> None:
        shared().download(host, self.memory.address)


def address_of(storage: Storage) -> int:
    """Of a Variable's memory on the GPU, which never moves."""
    if not isinstance(storage.device, VariableCopy):
        storage.device = VariableCopy(storage)
    return storage.device.memory.address


def send(storage: Storage) -> None:
    """Uploads a Variable, unless the GPU has its latest value."""
    if storage.state[0] != ON_DEVICE:
        shared().upload(address_of(storage), storage.writable())
        storage.state[0] = ON_DEVICE
