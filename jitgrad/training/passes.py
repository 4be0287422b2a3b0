"""One pass over the examples, in batches.

Where it can, the compiled step takes whole arrays and a batch's row numbers, and gathers the rows itself: each thread
then fetches the rows that it goes on to use, and a GPU keeps the data. The step also sums the figures, so nothing
waits for a device before the pass ends. With several ranks, each takes its share of every batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jitgrad.compiled import jit
from jitgrad.errors import error
from jitgrad.follow import followed
from jitgrad.trace.array import as_array
from jitgrad.trace.variable import Variable
from jitgrad.training.examples import is_clean, is_mapped
from jitgrad.training.history import VALIDATION
from jitgrad.training.process_group import ProcessGroup

Totals = dict[str, Variable]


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
    _, (value, metrics) = function(weight, *batch)
    for name, figure in {"loss": value, **metrics}.items():
        if name not in totals:
            totals[name] = Variable(np.zeros(2), trainable=False)  # the weighted sum, and the weight
        terms = np.stack([as_array(figure).astype(np.float64).mean(), 1.0]) * len(batch[0])
        totals[name] += np.where(weight > 0, terms, 0)
    return totals["loss"][0] / totals["loss"][1]


def _on_rows(function: Callable[..., Any], totals: Totals, weight: Any, rows: Any, *arrays: Any) -> Any:
    return _on_batch(function, totals, weight, *(x[rows] for x in arrays))


class Pass:
    """Runs `function`, which takes and returns what `weighted` does after its loss, on batches of the arrays."""

    def __init__(
        self, function: Callable[..., Any], arrays: tuple[Any, ...], batch_size: int, backend: str, world: ProcessGroup
    ) -> None:
        self.count, self.batch_size, self.world = arrays[0].shape[0], batch_size, world
        self._arrays, self._backend = arrays, backend
        self._totals: Totals = {}
        self._on_batch = jit(functools.partial(_on_batch, function, self._totals), backend)
        self._on_rows = jit(functools.partial(_on_rows, function, self._totals), backend)

    @functools.cached_property
    def _resident(self) -> tuple[Any, ...] | None:
        """The arrays in a form that the step can gather from, if they have one."""
        hosted = [x for x in self._arrays if isinstance(x, np.ndarray)]
        if self._backend != "cuda":
            return self._arrays if self._backend == "cpu" and all(map(is_clean, hosted)) else None
        if len(hosted) == len(self._arrays) and any(is_mapped(x) or not is_clean(x) for x in hosted):
            return None
        with contextlib.suppress(MemoryError):
            arrays = tuple(Variable(x, trainable=False) if isinstance(x, np.ndarray) else x for x in self._arrays)
            rows, weight = self._share(range(min(self.batch_size, self.count)))
            self._on_rows.compile(weight, np.asarray(rows), *arrays)  # this allocates, and runs nothing
            return arrays
        return None

    def _share(self, rows: Any) -> tuple[Any, float]:
        """A short last batch goes to fewer ranks, rather than leave one with the single row that batch norm refuses."""
        if self.world.size == 1:
            return rows, 1  # an int is fixed in the trace, and so costs nothing
        own, weight = self.world.share(len(rows), least=2 if self.batch_size >= 2 * self.world.size else 1)
        return rows[own], weight

    def steps(self, order: np.ndarray | range) -> Iterator[Any]:
        """Takes the rows in this order, and yields the mean loss so far after each batch."""
        for total in self._totals.values():
            total.assign(0)
        size, in_order = self.batch_size, isinstance(order, range)
        resident = None if in_order and self._backend != "cuda" else self._resident
        for start in range(0, len(order), size):
            rows, weight = self._share(order[start : start + size])
            if resident:
                yield self._on_rows(weight, np.asarray(rows), *resident)
            else:
                key = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
                yield self._on_batch(weight, *[x[key] for x in self._arrays])

    def figures(self) -> dict[str, float]:
        """The mean of the loss and of each metric over the last pass, in which every example weighs the same."""
        own = {name: total.numpy() for name, total in self._totals.items()}
        ranks = self.world.gather(own, "has ended a pass of fit", f"has the figures {sorted(own)}")
        return {name: float(np.divide(*np.sum([totals[name] for totals in ranks], 0))) for name in own}
