"""Lines that also say what was called there, and in which phase of a step.

One line such as `model(x)` may stand for a whole network, so the frames between it and the node are read for the
function and the layer that made the node. Nodes hand their lines on through every rewrite, and these with them.
"""

import functools
import sys
from types import CodeType, FrameType
from typing import Any

from jitgrad.errors import PACKAGE, Line, user_line
from jitgrad.graph.node import Graph, ancestors

FORWARD, BACKWARD, UPDATE = PHASES = "forward", "backward", "update"

_FUNCTION_FILES = tuple(PACKAGE + name for name in ("nn", "linalg.py", "random.py", "trace/stable.py"))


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
    result = tuple.__new__(Origin, line)
    result.op, result.layer, result.phase = getattr(line, "op", "") or op, getattr(line, "layer", None), phase
    return result


@functools.lru_cache(maxsize=4096)
def _role(file: str, name: str) -> str:
    if file.startswith(_FUNCTION_FILES):
        return "layer" if name.endswith(".forward") else "function" if name.isidentifier() and name[0] != "_" else ""
    return {"dispatch": "numpy", "Optimizer.apply_gradients": "optimizer"}.get(name, "")


def origin() -> Origin:
    """The user's line, with the outermost function and the innermost layer that are running under it."""
    result = origin_of(user_line())
    frame: FrameType | None = sys._getframe(1)
    dispatching = None
    while frame and frame.f_code.co_filename != result.file:
        code: CodeType = frame.f_code
        role = _role(code.co_filename, code.co_qualname)
        if role == "numpy":
            dispatching = frame
        elif role == "function":
            dispatching, result.op = None, code.co_name
        elif role == "optimizer":
            result.layer, result.phase = frame.f_locals.get("self"), UPDATE
        elif role and result.layer is None:
            result.layer = frame.f_locals.get("self")
        frame = frame.f_back
    if dispatching:
        result.op = dispatching.f_locals["original"].__name__
    return result


def mark_updates(graph: Graph) -> None:
    """In a graph with a gradient, what only the Variables need is the update, whoever wrote it."""
    if not (graph.writes and graph.losses):
        return
    nodes = ancestors(graph.writes.values())
    gradients = [x for x in nodes if getattr(x.line, "phase", None) == BACKWARD]
    others = {*ancestors([*graph.results, *graph.checks, *graph.losses, *gradients])}
    for node in nodes:
        if node.inputs and node not in others and getattr(node.line, "phase", None) == FORWARD:
            node.line = in_phase(UPDATE, node.line)
