"""What `debug_nans` does: looks at what leaves a recording or a compiled call, and reports the first cause of harm."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jitgrad.errors import error, user_line
from jitgrad.graph.node import Graph, Node, ancestors, describe
from jitgrad.graph.origin import BACKWARD, FORWARD, origin_of
from jitgrad.inspection.blame import CLEAN, Cause, Search
from jitgrad.inspection.names import Members, Names
from jitgrad.inspection.state import saved
from jitgrad.inspection.units import printable
from jitgrad.trace import stream
from jitgrad.trace.eager import EagerTrace
from jitgrad.trace.scope import Scope
from jitgrad.trace.variable import Variable

Arrays = Sequence[ArrayLike]  # NumPy's or a device's


def _holder(node: Node, members: Members, arguments: dict[Node, str]) -> str:
    if node.op == "argument":
        return f"the argument `{arguments[node]}`"
    if node.op in ("data", "number"):
        return "an argument, or another array from outside"
    kind = "Variable" if node.op == "variable" else "captured array"
    name = members.of(node.attributes.get("variable") if node.op == "variable" else node.attributes["source"].array)
    return f"the {kind} `{name}`" if name else f"a {kind}"


def _explained(cause: Cause, element: int, members: Members, arguments: dict[Node, str]) -> FloatingPointError:
    node, value, origin = cause.node, cause.values[element], origin_of(cause.node.line)
    what = "NaN" if np.isnan(value) else "an infinity"
    index = [int(i) for i in np.unravel_index(cause.places[element], cause.shape)]
    place = f" at {index} of {describe(cause.shape, value.dtype)}" if index else ""
    if not node.inputs and node.op != "constant":
        held = f"{what} was already in {_holder(node, members, arguments)}: {value}{place}"
        return error(FloatingPointError, printable(held), None if node.op == "argument" else node.line)
    primitive = "cast" if node.op == "copy" else node.op
    op = origin.op or primitive
    subject = f"the gradient of {op}" if origin.phase == BACKWARD else op
    layer = "" if origin.layer is None else f" in {members.layer(origin.layer)}"
    phase = f"{origin.phase} pass" if origin.phase in (FORWARD, BACKWARD) else origin.phase
    operands = ", ".join(str(x[element]) for x in cause.operands)
    sum_ = f"{primitive}({operands}) = {value}" if node.primitive.elementwise else f"{primitive} gave {value}"
    loops = "".join(f"\n  in step {step} of the {kind} at {line}" for kind, step, line in cause.loops)
    message = f"{subject}{layer} made {what} in the {phase}: {sum_}{place}"
    failure = error(FloatingPointError, printable(message), node.line)
    failure.args = (failure.args[0] + loops,)
    return failure


def _visible() -> Iterator[tuple[str, object]]:
    """What the user's code can name just now. Eager code has no guards that would tell."""
    file, frame = user_line().file, sys._getframe()
    while frame.f_back and frame.f_code.co_filename != file:
        frame = frame.f_back
    yield from frame.f_locals.items()
    yield from frame.f_globals.items()


def _first(search: Search, faults: list[int]) -> tuple[Cause, int] | None:
    return search.cause(min(faults)) if min(faults, default=CLEAN) < CLEAN else None


class Watch:
    """Is `active.nans` inside the block."""

    def check(self, scope: Scope, roots: Sequence[Node], variable: Variable | None = None) -> None:
        """For eager code. If it raises, the Variables that this recording has assigned are as they were."""
        if not (scope.eager and isinstance(trace := scope.trace, EagerTrace)):
            return
        search = trace.search = trace.search or Search()
        search.values = trace.values
        if found := _first(search, [search.fault(x, variable) for x in search.evaluate(roots, keep=True)]):
            for assigned, value in search.undo.items():
                assigned._storage.write(value)
                scope.state.pop(assigned, None)
            search.undo.clear()
            raise _explained(*found, Members(_visible()), {})
        if variable is not None and variable not in search.undo:
            search.undo[variable] = variable._storage.read()

    def check_tape(self, scope: Scope, alive: Sequence[Node]) -> None:
        """At the end of a tape's block: the arrays that are still alive, and that no other was computed from."""
        used = {*ancestors(x for node in alive for x in node.inputs)}
        self.check(scope, [x for x in alive if x not in used and x.op != "identity" and x.inputs])
        assert isinstance(scope.trace, EagerTrace)
        scope.trace.search.undo.clear()

    def run(self, graph: Graph, names: Names, run: Callable[..., Arrays], arguments: Arrays) -> Arrays:
        """A compiled call. The graph is searched first, and then the program runs, so results are what they are
        outside the block."""
        with stream.turn() if stream.COUNTER in graph.writes else contextlib.nullcontext():
            finite = self._search(graph, names, arguments)
            restore, results = saved(graph.writes), run(*arguments)
            outputs = [*map(np.asarray, results), *(x._storage.read() for x in graph.writes)]
            if any(fine and not np.isfinite(x).all() for fine, x in zip(finite, outputs)):
                restore()
                message = "the compiled program made NaN or an infinity where NumPy, with other rounding, made none"
                raise error(FloatingPointError, f"{message}: look for a value at the very edge of an op's domain")
        return results

    def _search(self, graph: Graph, names: Names, arguments: Arrays) -> list[bool]:
        """Raises, or tells which of the results and the writes are finite."""
        search, outputs = Search(), [*graph.results, *graph.writes.values()]
        search.known.update((x, search.leaf(x, value)) for x, value in zip(graph.arguments, arguments))
        losses = graph.losses
        values = search.evaluate([*outputs, *losses, *graph.checks], keep=False)
        variables = [*[None] * len(graph.results), *graph.writes, *[None] * len(losses)]
        if found := _first(search, list(map(search.fault, values, variables))):
            raise _explained(*found, names.members, dict(zip(graph.arguments, names.arguments)))
        return [bool(np.isfinite(x.array).all()) for x in values[: len(outputs)]]
