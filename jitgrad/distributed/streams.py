"""Random numbers on several ranks: a stream of its own for each, and rank 0's for all during an update."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jitgrad import random
from jitgrad.distributed.buckets import host_call
from jitgrad.graph.threefry import on_integers
from jitgrad.trace import stream
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.scope import current
from jitgrad.training.process_group import ProcessGroup

_SPLIT = -(1 << 62)  # no draw or forked child has this number
_DRAWING = "is drawing random numbers for an update"


def split(world: ProcessGroup) -> None:
    """Gives streams of their own to ranks that have the same one, as after `seed(0)` on each."""
    key, counter = stream.position()
    if key in world.gather(key, "is comparing its random stream")[: world.rank]:
        random.seed(on_integers(key, _SPLIT + counter) % (1 << 64), stream=world.rank)


@contextlib.contextmanager
def _shared_eagerly(world: ProcessGroup) -> Iterator[None]:
    key, counter = stream.position()
    first = world.gather((key, counter), _DRAWING)[0]
    stream.move_to(*first)
    try:
        yield
    finally:
        stream.move_to(key, counter + stream.position()[1] - first[1])


@contextlib.contextmanager
def _shared_in_trace(world: ProcessGroup, due: Any) -> Iterator[None]:
    """If the block draws nothing, the exchange is dead code."""

    def exchange(own: np.ndarray, first: np.ndarray) -> None:
        world.agree([_DRAWING])
        world.all_reduce(own * (world.rank == 0), first)

    scope, key, counter = current(), stream.KEY, stream.COUNTER
    own = np.stack([as_array(key), as_array(counter)])
    before = [(table, x, table.get(x)) for table in (scope.state, scope.writes) for x in (key, counter)]
    first = Array(host_call("share_random_stream", exchange, lift(due), [lift(own)], [lift(own)])[0])
    scope.state[key], scope.state[counter] = lift(first[0]), (start := lift(first[1]))
    try:
        yield
    finally:
        end = scope.state[counter]
        for table, variable, node in before:
            table.pop(variable, None)
            table.update({} if node is None else {variable: node})
    if end is not start:
        counter.assign(counter + (Array(end) - Array(start)))


def shared(world: ProcessGroup, due: Any) -> contextlib.AbstractContextManager[None]:
    """In the block all ranks draw rank 0's numbers, so an optimizer that adds noise keeps them alike."""
    return _shared_eagerly(world) if current().eager else _shared_in_trace(world, due)
