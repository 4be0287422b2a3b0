"""The `reduce_gradients` of an optimizer that trains with other ranks."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.distributed import buckets, collectives, state, streams
from jitgrad.distributed.startup import current
from jitgrad.errors import error
from jitgrad.nn.parameter import Buffer, Parameter
from jitgrad.optim.clipping import Pairs
from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.stored import storable
from jitgrad.trace import scope
from jitgrad.trace.array import as_array
from jitgrad.trace.variable import Variable
from jitgrad.training.process_group import ProcessGroup


class Averaging:
    """Averages the gradients, and any running statistics of batch norm, and then applies the user's own hook."""

    def __init__(self, optimizer: Optimizer, bucket_bytes: int, overlap: bool) -> None:
        self.bucket_bytes, self.overlap = bucket_bytes, overlap
        self.then: Callable[[Pairs], Pairs] | None = optimizer.reduce_gradients
        self._optimizer = optimizer
        self._broadcast: set[Variable] = set()
        self._updates = Variable(0.0, trainable=False)  # a rank whose step failed after the all-reduce falls behind

    @property
    def world(self) -> ProcessGroup:
        """The ranks that the optimizer trains with."""
        return current()

    def __call__(self, pairs: Pairs) -> Pairs:
        if self.world.size > 1:
            pairs = self._averaged(self.world, pairs)
        return pairs if self.then is None else self.then(pairs)

    def around_update(self) -> contextlib.AbstractContextManager[None]:
        """What the optimizer accumulates, reduces and updates in."""
        if self.world.size == 1:
            return contextlib.nullcontext()
        return streams.shared(self.world, self._due(arriving=1))

    def _due(self, arriving: int) -> Any:
        """Whether this step updates, if so many of its batches have yet to be counted."""
        batches = self._optimizer.accumulate
        return self._optimizer._state.pending + arriving >= batches if batches > 1 else as_array(np.True_)

    def _broadcast_new(self, world: ProcessGroup, trained: list[Variable]) -> None:
        """Only a trace shows the whole model, so what it meets for the first time is broadcast now.

        Ranks trace again at different times, as for a short batch, and then this sends nothing.
        """
        recording = scope.current()
        layers = [x for x in recording.state if isinstance(x, Parameter | Buffer)]
        new = [x for x in dict.fromkeys([*trained, *layers, *recording.trace.statistics]) if x not in self._broadcast]
        if not new:
            return
        with scope.entered(None):  # Variables have the values that the step will start from
            if not recording.eager:
                world.broadcast_variables([x for x in new if id(x) not in collectives.resumed])
            elif state.differing_variables(world, [x for x in trained if x not in self._broadcast]):
                advice = "call jitgrad.distributed.broadcast(model) before the first step"
                raise error(RuntimeError, f"the ranks computed these gradients from different weights: {advice}")
            if state.optimizers_differ(world, self._optimizer):
                advice = "load it on all ranks, or call jitgrad.distributed.broadcast(optimizer)"
                raise error(RuntimeError, f"the optimizer's state differs between the ranks: {advice}")
            if not recording.eager:  # eagerly, all are on rank 0's stream just now
                world.split_streams()
        self._broadcast.update(new)

    def _averaged(self, world: ProcessGroup, pairs: Pairs) -> Pairs:
        optimizer = self._optimizer
        self._broadcast_new(world, [variable for _, variable in pairs])
        statistics = list(scope.current().trace.statistics)
        variables = [*(variable for _, variable in pairs), *statistics]
        options = [(name, getattr(optimizer, name)) for name in ("accumulate", "clip_norm", "clip_value")]
        options += [*storable(optimizer._options()).items(), ("bucket_bytes", self.bucket_bytes)]
        claims = [*state.shapes_of(variables), *(f"has {name}={value!r}" for name, value in options)]

        def handshake(token: np.ndarray) -> None:
            updates, *rates = token.tolist()
            world.agree(["is taking a step", *claims, f"has made {updates:.0f} updates", f"has the rates {rates}"])

        token = np.stack([as_array(self._updates), *(as_array(group.rate) for group in optimizer.groups)])
        waits, due = optimizer.accumulate > 1, self._due(arriving=0)
        # The backward pass ends with the first layer, so its gradient goes last.
        arrays = [*(gradient for gradient, _ in pairs), *map(as_array, statistics)][::-1]
        totals = buckets.all_reduce(world, arrays, due, token, handshake, self.bucket_bytes, self.overlap)[::-1]
        means = [(np.where(due, x, 0) if waits else x) * (1 / world.size) for x in totals]
        for variable, mean in zip(statistics, means[len(pairs) :]):
            variable.assign(mean)
        self._updates += 1
        return [(mean, variable) for mean, (_, variable) in zip(means, pairs)]
