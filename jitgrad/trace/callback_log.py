"""What makes each callback run once, although the graph may compute its node several times.

The gradient of a loop takes the steps again, and under `vmap` some examples stand in for others. So the callbacks of a
trace are counted in a Variable, which loops carry. A node that comes with a count that it has had gets the same result.
"""

import threading
from collections.abc import Hashable

import numpy as np

from jitgrad.graph import build
from jitgrad.graph.body import copied
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.graph.primitives.routines import HostFunction
from jitgrad.trace.assumptions import Assumption
from jitgrad.trace.scope import current, entered
from jitgrad.trace.variable import Variable


class _Running(threading.local):
    depth = 0  # of the callbacks that this thread is inside


running = _Running()


class CallbackLog:
    """The results of one trace's callbacks, during one call."""

    def __init__(self) -> None:
        with entered(None):
            self.count = Variable(np.int64(0), trainable=False)
        self.results: dict[Hashable, list[np.ndarray]] = {}
        self.is_needed = True  # whether any node may run again

    def _begin(self, count: np.ndarray) -> None:
        self.results.clear()
        count[...] = 0

    def finished(self, graph: Graph, repeats: bool) -> Graph:
        """The graph of a compiled function, which starts each call with an empty log.

        Its assumptions are checked before that, as a call that fails one starts again with another trace.
        """
        self.is_needed = repeats
        graph.writes.pop(self.count, None)
        early = [x for x in graph.checks if isinstance(x.attributes.get("failure"), Assumption) and _is_plain(x)]
        found = copied(early, {})
        outputs = (((), build.INDEX),)
        function = HostFunction("begin callbacks", self._begin, outputs)
        begin = build.routine("host", [build.constant(True, build.BOOL)], outputs, function=function)
        roots, (first,) = [*graph.roots, *graph.losses], build.items(begin)
        copied(
            roots, found := found | {x: first for x in ancestors(roots) if x.attributes.get("variable") is self.count}
        )
        result = graph.map(found.__getitem__)
        result.checks = list(dict.fromkeys([*map(found.__getitem__, early), begin, *result.checks]))
        result.losses = [found[x] for x in graph.losses]
        return result


def _is_plain(check: Node) -> bool:
    """Whether it can go ahead of the other checks."""
    return not any(x.primitive.control or x.op == "host" for x in ancestors([check]))


def callback_log() -> CallbackLog:
    trace = current().trace
    trace.callbacks = trace.callbacks or CallbackLog()
    return trace.callbacks
