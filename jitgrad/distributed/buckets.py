"""Sums arrays over the ranks from inside a step, a contiguous bucket at a time.

Each all-reduce is a `host` routine: the step comes back to Python, where mpi4py knows the ABI of whichever MPI is
installed. Every call hands a token to the next, so all ranks make them in one order, however their programs differ.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.node import Node
from jitgrad.graph.primitives.routines import HostFunction
from jitgrad.trace.array import Array, lift
from jitgrad.training.process_group import ProcessGroup

Handshake = Callable[[np.ndarray], None]  # the agreement that comes before the first bucket, given the first token


def host_call(
    name: str, run: Callable[..., None], due: Node, inputs: list[Node], like: list[Node], urgent: bool = False
) -> list[Node]:
    """The outputs that `run` fills, which have the shapes and dtypes of `like`."""
    outputs = tuple((x.shape, x.dtype) for x in like)
    node = build.routine("host", [due, *inputs], outputs, function=HostFunction(name, run, outputs, urgent))
    return [Array(x).node for x in build.items(node)]  # an Array gives its nodes the user's line


def _assign_buckets(arrays: Sequence[Any], limit: int) -> list[list[int]]:
    """The numbers of the arrays in each bucket, with the buckets in the order that they fill.

    Packing is a copy, which pays only for arrays that are small beside the limit.
    """
    buckets: list[list[int]] = []
    filling: dict[np.dtype, tuple[list[int], int]] = {}
    for i, array in enumerate(arrays):
        nbytes = array.size * array.dtype.itemsize
        members, room = filling.get(array.dtype, ([], 0))
        if nbytes > limit // 8:
            buckets.append([i])
        elif nbytes:
            if nbytes > room:
                buckets.append(members := [])
                room = limit
            members.append(i)
            filling[array.dtype] = members, room - nbytes
    return sorted(buckets, key=max)


def _reduce_bucket(
    world: ProcessGroup, handshake: Handshake | None, token: Any, bucket: Any, passed: Any, total: Any
) -> None:
    if handshake:
        handshake(token)
    world.all_reduce(bucket, total)
    passed[...] = token


class _AsyncAllReduce:
    """An all-reduce in two halves. It works on a copy, since a step that fails in between gives up its memory."""

    def __init__(self, world: ProcessGroup, handshake: Handshake | None, like: Node) -> None:
        self._world, self._handshake, self._total = world, handshake, np.empty(like.shape, like.dtype)

    def start(self, token: np.ndarray, bucket: np.ndarray, passed: np.ndarray) -> None:
        if self._handshake:
            self._world.wait()
        self._total[...], passed[...], own = bucket, token, token.copy()
        self._world.submit(
            functools.partial(_reduce_bucket, self._world, self._handshake, own, self._total, own, self._total)
        )

    def finish(self, token: np.ndarray, passed: np.ndarray, total: np.ndarray) -> None:
        self._world.wait()
        passed[...], total[...] = token, self._total


def all_reduce(
    world: ProcessGroup, arrays: Sequence[Any], due: Any, token: Any, handshake: Handshake, limit: int, overlap: bool
) -> list[Any]:
    """The sum of each traced array over the ranks. Unless the scalar `due` is true, nothing is sent, and the results
    may hold anything."""
    buckets, condition, passed = _assign_buckets(arrays, limit), lift(due), lift(token)

    def call(name: str, run: Callable[..., None], inputs: list[Node], like: list[Node]) -> list[Node]:
        nonlocal passed
        passed, *results = host_call(name, run, condition, [passed, *inputs], [passed, *like], overlap and not like)
        return results

    packed = [lift(np.concatenate([arrays[i].reshape(-1) for i in members])) for members in buckets]
    handshakes = itertools.chain([handshake], itertools.repeat(None))
    totals: list[Node] = []
    if overlap:
        exchanges = [_AsyncAllReduce(world, first, bucket) for bucket, first in zip(packed, handshakes)]
        for exchange, bucket in zip(exchanges, packed):
            call("start_all_reduce", exchange.start, [bucket], [])
        for exchange, bucket in zip(exchanges, packed):
            totals += call("finish_all_reduce", exchange.finish, [], [bucket])
    else:
        for bucket, first in zip(packed, handshakes):
            totals += call("all_reduce", functools.partial(_reduce_bucket, world, first), [bucket], [bucket])
    results = list(arrays)
    for members, total in zip(buckets, totals):
        edges = itertools.accumulate((arrays[i].size for i in members), initial=0)
        for i, (start, stop) in zip(members, itertools.pairwise(edges)):
            results[i] = Array(total)[start:stop].reshape(arrays[i].shape)
    return results
