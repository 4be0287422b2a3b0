"""`to_onnx`: traces a call at the sizes that `jitgrad.export` asks for, and refuses what a model cannot do."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad import backends
from jitgrad.backends.interface import Dynamic, Static
from jitgrad.compiled.recording import Call, Recording, record
from jitgrad.compiled.signatures import is_dynamic
from jitgrad.errors import PACKAGE, Line, TraceError, error
from jitgrad.export.model import export
from jitgrad.export.variants import Traced
from jitgrad.graph import build
from jitgrad.graph.node import Graph, Node
from jitgrad.graph.sizes import Shape
from jitgrad.graph.symbolic import Symbols, hint
from jitgrad.inspection.names import Names, argument_name, function_name, users_function
from jitgrad.trace import stream
from jitgrad.trace.assumptions import Assumption, is_fixed
from jitgrad.trace.nests import Structure


def _definition(function: Callable[..., Any]) -> Line | None:
    code = getattr(inspect.unwrap(users_function(function)), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code and not code.co_filename.startswith(PACKAGE) else None


def _require_pure(recording: Recording, names: Names) -> None:
    graph = recording.graph
    if host := next((x for x in graph.checks if x.op == "host"), None):
        raise error(TraceError, "an ONNX model cannot call back into Python", host.line)
    if stream.COUNTER in graph.writes:
        advice = "call .eval() on a model with dropout, or pass the numbers in"
        raise error(
            TraceError, f"an ONNX model cannot draw from jg.random: {advice}", graph.writes[stream.COUNTER].line
        )
    for variable, node in graph.writes.items():
        message = f"an ONNX model keeps no state, but this writes to {names.members.of(variable, 'a Variable')}"
        raise error(TraceError, f"{message}: call .eval() on a model, or return the new value", node.line)
    if recording.effects or recording.reason:
        change = "the function prints, or changes an object or an argument (if it only fills a cache, call it first)"
        reason = recording.reason if isinstance(recording.reason, str) else change
        raise error(TraceError, f"an ONNX model only computes results, but {reason}", _definition(names.function))
    for check in graph.checks:
        failure = check.attributes.get("failure")
        if isinstance(failure, Assumption) and failure.site is None and not is_fixed(check):
            message = "an ONNX model cannot hand a value to Python, which needs one here"
            raise error(TraceError, f"{message}: compute on arrays, as with np.where", failure.line)


def _output_name(path: Sequence[Any]) -> str:
    return ".".join(map(str, path if path and isinstance(path[0], str) and path[0] else ("output", *path)))


def _paths(structure: Structure) -> Iterator[tuple[Any, ...]]:
    """As `Structure.paths`, with each dict in its own order."""
    children = dict(zip(structure.keys, structure.children))
    yield from [()] if structure.is_leaf() else ()
    yield from ((key, *path) for key in structure.order or children for path in _paths(children[key]))


def _outputs(recording: Recording) -> list[tuple[str, Node, list[Node]]]:
    """The name and the node of each array or number that is returned, and the lengths of one that is padded."""
    results, (structure, leaves), found = iter(recording.graph.results), recording.output, {}
    for path, leaf in zip(structure.paths(), leaves):
        if not isinstance(leaf, Static):
            found[path] = next(results), [next(results) for _ in range(leaf.result_count - 1 if leaf else 0)]
        elif isinstance(leaf.value, int):
            found[path] = build.constant(leaf.value, np.asarray(leaf.value).dtype), []
    return [(_output_name(path), *found[path]) for path in _paths(structure) if path in found]


def to_onnx(
    function: Callable[..., Any],
    path: str | os.PathLike[str],
    leaves: Sequence[Any],
    structure: Structure,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None,
) -> None:
    """`leaves` and `structure` are those of the examples."""
    arrays = {i: backends.load("numpy").as_argument(x) for i, x in enumerate(leaves) if is_dynamic(x)}

    def trace(shapes: Sequence[Shape], symbols: Symbols | None, layers: Mapping[str, Callable[..., Any]]) -> Traced:
        parameters: list[Dynamic | Static] = list(map(Static, leaves))
        values = []
        for (i, x), shape in zip(arrays.items(), shapes):
            parameters[i], plain = Dynamic(type(leaves[i]), shape, x.dtype), tuple(map(hint, shape))
            values.append(x if x.shape == plain else np.broadcast_to(x.flat[0] if x.size else x.dtype.type(), plain))
        recording = record(function, Call(structure, parameters, values, leaves, symbols, layers), set(), ())
        names = Names(function, structure, parameters, recording.guards, recording.cell_names)
        _require_pure(recording, names)
        outputs = _outputs(recording)
        graph = Graph(recording.graph.arguments, [x for _, x, _ in outputs], {}, recording.graph.checks)
        return Traced(graph, [(name, lengths) for name, _, lengths in outputs], names.members.of)

    paths, inputs = structure.paths(), []
    for i, x in arrays.items():
        argument = re.sub(r"\[(\d+)\]", r".\1", argument_name(function, paths[i][:2]))
        inputs.append((".".join(map(str, (argument, *paths[i][2:]))), x))
    export(path, function_name(function), trace, inputs, dynamic_axes)
