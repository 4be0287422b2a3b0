"""One pass over the examples, in batches.

Where it can, the compiled step takes whole arrays and a batch's row numbers, and gathers the rows itself: each thread
then fetches the rows that it goes on to use, and a GPU keeps the data. The step also sums the figures, so nothing
waits for a device before the pass ends. With several ranks, each takes its share of every batch.
Batches that come ready made go to the step as they are.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitgrad import random
from jitgrad.compiled import jit
from jitgrad.errors import error
from jitgrad.follow import followed
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.nests import Structure
from jitgrad.trace.operand import replacing
from jitgrad.trace.variable import Variable
from jitgrad.training.examples import Batches, Examples, is_clean, is_mapped, rows_in
from jitgrad.training.history import VALIDATION
from jitgrad.training.process_group import ProcessGroup

Totals = dict[str, Variable]
Steps = tuple[Iterator[Any], int | None]


class Batching(NamedTuple):
    """How rows become batches."""

    batch_size: int
    shuffle: bool = False
    drop_last: bool = False


def _with_metrics(loss: Callable[..., Any], *batch: Any) -> tuple[Any, dict[str, Any]]:
    """The loss and its dict of metrics, which is empty if `loss` returns none."""
    output = followed(loss)(*batch)
    if not isinstance(output, tuple):
        return output, {}
    if len(output) != 2 or not isinstance(output[1], Mapping):
        raise error(TypeError, 'the loss must return a scalar, or a pair such as (value, {"accuracy": accuracy})')
    for name in output[1]:
        if not isinstance(name, str) or name == "loss" or name.startswith(VALIDATION):
            raise error(ValueError, f'a metric\'s name is a string, not "loss" or "{VALIDATION}...", but is {name!r}')
    return output[0], dict(output[1])


def weighted(loss: Callable[..., Any], weight: Any, *batch: Any) -> tuple[Any, tuple[Any, dict[str, Any]]]:
    """What this rank minimizes, and what it reports. A process that trains alone has the weight 1."""
    value, metrics = _with_metrics(loss, *batch)
    return value * weight, (value, metrics)


def _on_batch(function: Callable[..., Any], totals: Totals, weight: Any, *batch: Any) -> Any:
    rows = rows_in(batch)
    # The loss may write to its batch, which must not reach the user's data. A traced copy costs nothing.
    _, (value, metrics) = function(weight, *replacing(batch, Array, Array.copy))
    for name, figure in {"loss": value, **metrics}.items():
        if name not in totals:
            totals[name] = Variable(np.zeros(2), trainable=False)  # the weighted sum, and the weight
        terms = np.stack([as_array(figure).astype(np.float64).mean(), 1.0]) * rows
        totals[name] += np.where(weight > 0, terms, 0)
    return totals["loss"][0] / totals["loss"][1]


def _on_rows(
    function: Callable[..., Any], totals: Totals, structure: Structure, weight: Any, rows: Any, *arrays: Any
) -> Any:
    return _on_batch(function, totals, weight, *structure.unflatten(x[rows] for x in arrays))


class Pass:
    """Runs `function`, which takes and returns what `weighted` does after its loss, on each batch of an epoch."""

    def __init__(self, function: Callable[..., Any], backend: str, world: ProcessGroup) -> None:
        self.world = world
        self._totals: Totals = {}
        self._on_batch = jit(functools.partial(_on_batch, function, self._totals), backend)

    def steps(self, epoch: int) -> Steps:
        """What takes the steps, yielding the mean loss so far after each; and their number, if that is known."""
        raise NotImplementedError

    def figures(self) -> dict[str, float]:
        """Ends a pass. Gives the mean of the loss and of each metric, in which every example weighs the same."""
        own = {name: total.numpy() for name, total in self._totals.items()}
        for total in self._totals.values():
            total.assign(0)
        ranks = self.world.gather(own, "has ended a pass of fit", f"has the figures {sorted(own)}")
        return {name: float(np.divide(*np.sum([totals[name] for totals in ranks], 0))) for name in own}


class BatchPass(Pass):
    """A pass over batches that come ready made, of which each rank has its own."""

    def __init__(self, function: Callable[..., Any], batches: Batches, backend: str, world: ProcessGroup) -> None:
        super().__init__(function, backend, world)
        self._batches = batches

    def steps(self, epoch: int) -> Steps:
        batches, count = self._batches.of_epoch(epoch)
        return (self._on_batch(1, *batch) for batch in batches), count


class RowPass(Pass):
    """A pass that makes its batches from the rows of arrays."""

    def __init__(
        self, function: Callable[..., Any], examples: Examples, backend: str, world: ProcessGroup, batching: Batching
    ) -> None:
        super().__init__(function, backend, world)
        self._examples, self._backend, self._batching = examples, backend, batching
        self._on_rows = jit(functools.partial(_on_rows, function, self._totals, examples.structure), backend)
        self._used = examples.count - examples.count % batching.batch_size * batching.drop_last
        if not self._used:
            size = batching.batch_size
            raise error(ValueError, f"drop_last leaves no batch of {size} from {examples.count} examples")

    @functools.cached_property
    def _resident(self) -> tuple[Any, ...] | None:
        """The arrays in a form that the step can gather from, if they have one."""
        given = self._examples.arrays
        hosted = [x for x in given if isinstance(x, np.ndarray)]
        if self._backend != "cuda":
            return given if self._backend == "cpu" and all(map(is_clean, hosted)) else None
        if len(hosted) == len(given) and any(is_mapped(x) or not is_clean(x) for x in hosted):
            return None
        with contextlib.suppress(MemoryError):
            arrays = tuple(Variable(x, trainable=False) if isinstance(x, np.ndarray) else x for x in given)
            rows, weight = self._share(range(min(self._batching.batch_size, self._used)))
            self._on_rows.compile(weight, np.asarray(rows), *arrays)  # this allocates, and runs nothing
            return arrays
        return None

    def _share(self, rows: Any) -> tuple[Any, float]:
        """A short last batch goes to fewer ranks, rather than leave one with the single row that batch norm refuses."""
        if self.world.size == 1:
            return rows, 1  # an int is fixed in the trace, and so costs nothing
        own, weight = self.world.share(len(rows), least=2 if self._batching.batch_size >= 2 * self.world.size else 1)
        return rows[own], weight

    def _shuffled(self) -> np.ndarray:
        """Rank 0's order. NumPy shuffles in linear time, where `random.permutation` sorts."""
        seed = self.world.run_on_root(lambda: random.integers(1 << 62, size=2), "is starting an epoch of fit")
        return np.random.default_rng(seed).permutation(self._examples.count)

    def steps(self, epoch: int) -> Steps:
        order = self._shuffled()[: self._used] if self._batching.shuffle else range(self._used)
        return self._in_order(order), math.ceil(self._used / self._batching.batch_size)

    def _in_order(self, order: np.ndarray | range) -> Iterator[Any]:
        size, examples = self._batching.batch_size, self._examples
        resident = None if isinstance(order, range) and self._backend != "cuda" else self._resident
        for start in range(0, len(order), size):
            rows, weight = self._share(order[start : start + size])
            if resident:
                yield self._on_rows(weight, np.asarray(rows), *resident)
            else:
                key = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
                yield self._on_batch(weight, *examples.structure.unflatten([x[key] for x in examples.arrays]))


def pass_over(
    data: Examples | Batches, function: Callable[..., Any], backend: str, world: ProcessGroup, batching: Batching
) -> Pass:
    """The kind of pass that suits the data."""
    if isinstance(data, Batches):
        return BatchPass(function, data, backend, world)
    return RowPass(function, data, backend, world, batching)
