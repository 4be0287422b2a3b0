"""What `fit` asks of the processes that train together. `jitgrad.distributed` answers for more than one."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jitgrad import saving
from jitgrad.trace.variable import Variable

Value = TypeVar("Value")


class ProcessGroup:
    """A group of one process. In a larger one, every rank must make the same calls in the same order."""

    rank, size = 0, 1

    def agree(self, claims: Sequence[str]) -> None:
        """Waits for all the ranks, and raises on each unless they make the same claims, such as "is saving"."""

    def gather(self, value: Value, *claims: str) -> list[Value]:
        """Each rank's value, once they agree."""
        return [value]

    def run_on_root(self, function: Callable[[], Value], *claims: str) -> Value:
        """Once the ranks agree, calls `function` on rank 0. All get its result, or its exception."""
        return function()

    def all_reduce(self, array: np.ndarray, total: np.ndarray) -> None:
        """Fills the vector `total`, which may be `array`, with the sum over the ranks. It follows an agreement."""
        total[...] = array

    def submit(self, work: Callable[[], None]) -> None:
        """Runs `work`, which may call `agree` and `all_reduce`, in the background and in turn."""
        work()

    def wait(self) -> None:
        """Returns when all that was submitted is done, or raises what it raised."""

    def share(self, count: int, least: int = 1) -> tuple[slice, float]:
        """This rank's slice of a batch, and the weight of its mean loss."""
        busy = max(1, min(self.size, count // least))
        place = self.rank if self.rank < busy else 0
        start, stop = count * place // busy, count * (place + 1) // busy
        return slice(start, stop), (stop - start) * self.size / count if self.rank < busy else 0.0

    def broadcast_variables(self, variables: Iterable[Variable]) -> list[Variable]:
        """Gives the Variables the values that they have on rank 0, and returns those that differed."""
        return []

    def split_streams(self) -> None:
        """Gives random streams of their own to ranks that have the same one."""

    def save(self, path: str | os.PathLike[str], values: Any) -> None:
        """Writes one checkpoint for all the ranks."""
        saving.save(path, values)

    def load(self, path: str | os.PathLike[str]) -> Any:
        """This rank's values in a checkpoint."""
        return saving.load(path)


SINGLE_PROCESS = ProcessGroup()
