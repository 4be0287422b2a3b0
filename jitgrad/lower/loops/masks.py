"""Masks that a scan carries, but which need no data and soon stop changing, as those of a stencil's gradient do."""

import numpy as np

from jitgrad.graph import build, masks
from jitgrad.graph.evaluate import Plan, evaluate
from jitgrad.graph.node import Node
from jitgrad.graph.symbolic import has_symbols
from jitgrad.lower.loops.scans import Scan

_MOST_STEPS = 4  # that are taken here, to see whether the masks settle


def _known(scan: Scan) -> dict[Node, None]:
    """The bools of the body that follow from static masks alone, in order."""
    leaves = {x for x in scan.following if masks.is_static(scan.first[x])}
    leaves |= {x for x, outer in scan.fixed.items() if masks.is_static(outer)}
    while True:
        known: dict[Node, None] = {}
        for x in scan.nodes:
            follows = all(y in known for y in x.inputs) if x.inputs else x in leaves or x.op == "constant"
            if follows and x.dtype == build.BOOL and not x.primitive.several and not has_symbols(x.shape):
                known[x] = None
        if not (changing := {x for x in leaves if x in scan.following and scan.following[x] not in known}):
            return known
        leaves -= changing


def _node(value: np.ndarray) -> Node:
    return build.broadcast(masks.static(value) or masks.uniform(True, value.ndim), value.shape)


def settle_masks(scan: Scan) -> None:
    """Puts in the value of each such mask that is the same at every step, and the last values of the carries."""
    if not any(x.dtype == build.BOOL and x.shape for x in scan.following):
        return
    known = _known(scan)
    carries, fixed = [x for x in scan.following if x in known], [x for x in scan.fixed if x in known]
    read = [*scan.stacks.values(), *(y for x in scan.nodes if x not in known for y in x.inputs)]
    read = [x for x in dict.fromkeys(read) if x in known and x.op != "constant"]
    plan = Plan([*map(scan.following.__getitem__, carries), *read], {*carries, *fixed})
    plan.inputs = [*carries, *fixed]
    state, given = ([evaluate((scan.first | scan.fixed)[x]) for x in each] for each in (carries, fixed))
    steady: dict[Node, np.ndarray] = {}
    for step in range(_MOST_STEPS if carries and scan.length > _MOST_STEPS else 0):
        before, values = state, list(map(np.asarray, plan.run(*state, *given)))
        state, pairs = values[: len(carries)], zip(read, values[len(carries) :])
        steady = {x: value for x, value in pairs if not step or np.array_equal(steady.get(x, ()), value)}
        if all(map(np.array_equal, before, state)):
            last = dict(zip(carries, state))
            scan.resolve({key: _node(last[x]) for key, x in scan.finals.items() if x in last})
            scan.replace({x: scan.inside(_node(value)) for x, value in steady.items()})
            scan.simplify()
            return scan.prune()
