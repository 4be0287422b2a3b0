"""Lines that also say what was called there, and in which phase of a step.

One line such as `model(x)` may stand for a whole network, so the frames between it and the node are read for the
function and the layer that made the node. Nodes hand their lines on through every rewrite, and these with them.
"""

import functools
import sys
from dataclasses import replace
from typing import Any

from jitgrad.errors import IN_LIBRARY, PACKAGE, Line
from jitgrad.graph.body import substituted
from jitgrad.graph.node import Graph, Node, ancestors
from jitgrad.memo import Memo

FORWARD, BACKWARD, UPDATE = PHASES = "forward", "backward", "update"

_FUNCTION_FILES = tuple(PACKAGE + name for name in ("nn", "linalg.py", "random.py"))


class Origin(Line):
    op: str = ""  # the function of NumPy or `nn` that was called; in the backward phase, that was differentiated
    layer: Any = None  # the library's Module or optimizer that called it
    phase: str = FORWARD


def origin_of(line: Line | None) -> Origin:
    return line if isinstance(line, Origin) else tuple.__new__(Origin, line or ("", 0))


def in_phase(phase: str, line: Line | None, op: str = "") -> Origin | None:
    """The same place in another phase. `op` stands in for a function that is not known."""
    if line is None:
        return None
    known = vars(line).setdefault("phases", {}) if type(line) is Origin else {}  # many nodes have one origin
    if (phase, op) not in known:
        known[phase, op] = result = tuple.__new__(Origin, line)
        result.op, result.layer, result.phase = getattr(line, "op", "") or op, getattr(line, "layer", None), phase
    return known[phase, op]


def _role(file: str, name: str) -> str:
    """What a function is to a node that is made under it, by its qualified name."""
    if not file.startswith(_FUNCTION_FILES):
        return "optimizer" if name == "Optimizer.apply_gradients" else ""
    if name.endswith(".forward"):
        return "layer"
    return "function" if name.isidentifier() and not name.startswith("_") else ""


# Every traced op walks a dozen frames, so each costs only two look-ups.
_roles = Memo[str, Memo[str, str]](lambda file: Memo(functools.partial(_role, file)))


def origin(known: dict[Any, Origin], op: str = "") -> Origin:
    """The user's line, with the outermost function and the innermost layer that are running under it.

    `op` is the function that is being called. Nodes of one origin share one object, which `known` keeps.
    """
    frame, phase, owning = sys._getframe(2), FORWARD, None
    while IN_LIBRARY[frame.f_globals.get("__name__")] and frame.f_back:
        code = frame.f_code
        if role := _roles[code.co_filename][code.co_qualname]:
            if role == "function":
                op = code.co_name
            elif role == "optimizer":
                owning, phase = frame, UPDATE
            else:
                owning = owning or frame
        frame = frame.f_back
    layer, code = owning and owning.f_locals.get("self"), frame.f_code
    if (key := (code.co_filename, code.co_firstlineno, frame.f_lasti, op, id(layer), phase)) not in known:
        known[key] = found = tuple.__new__(Origin, (code.co_filename, frame.f_lineno))
        found.op, found.layer, found.phase = op, layer, phase
    return known[key]


def with_updates_marked(graph: Graph) -> Graph:
    """In a graph with a gradient, what only the Variables need is the update, whoever wrote it."""
    if not (graph.writes and graph.losses):
        return graph
    nodes = ancestors(graph.writes.values())
    gradients = [x for x in nodes if getattr(x.line, "phase", None) == BACKWARD]
    others = {*ancestors([*graph.results, *graph.checks, *graph.losses, *gradients])}
    updates = {x for x in nodes if x.inputs and x not in others and getattr(x.line, "phase", None) == FORWARD}
    found: dict[Node, Node] = {}
    for x in nodes if updates else ():
        if x in others or not x.inputs:
            found[x] = x
        substituted([x], found, (lambda line: in_phase(UPDATE, line)) if x in updates else None)
    return replace(graph, writes={variable: found.get(x, x) for variable, x in graph.writes.items()})
