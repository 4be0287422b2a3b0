"""One trace of a function for `jit`: its graph, and the guards under which the graph stands for the function."""

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitgrad import interop, limits
from jitgrad.backends.interface import Dynamic, Made, Output, Static
from jitgrad.compiled import inputs
from jitgrad.compiled.arguments import Arguments
from jitgrad.compiled.effects import Effects, changed, give_values, require_no_traced, show_output
from jitgrad.compiled.families import Parameters
from jitgrad.compiled.inputs import Input
from jitgrad.compiled.signatures import is_dynamic
from jitgrad.compiled.writes import Writes
from jitgrad.errors import Refusals, TraceError, error
from jitgrad.follow import followed, output, reads, text
from jitgrad.follow.constructs import Fallbacks, blamed
from jitgrad.follow.made import reachable
from jitgrad.follow.outside import Carried, Outside, guard_of, place_key
from jitgrad.follow.shadows import Shadow
from jitgrad.follow.walk import Depth
from jitgrad.graph.build import INDEX
from jitgrad.graph.node import Graph, Node
from jitgrad.graph.origin import with_updates_marked
from jitgrad.graph.padding import is_ragged_node
from jitgrad.graph.symbolic import Symbolic, Symbols
from jitgrad.interop.arguments import call as marking
from jitgrad.trace import ragged
from jitgrad.trace.array import Array, as_array, lift
from jitgrad.trace.assumptions import EVERYWHERE, Guess, Retrace, Site
from jitgrad.trace.guards import Guard, is_same
from jitgrad.trace.inputs import flatten
from jitgrad.trace.journal import Attribute, Contents, Place, undo
from jitgrad.trace.nests import LEAF, Structure, flatten_containers
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import Scope, Trace, active, entered
from jitgrad.trace.variable import Variable

_NEVER = Guard("length", (), None, 1)


@dataclass
class Recording:
    """What tracing found out. A backend has no part in it.

    With effects, the output is a tuple of the `Effects`, the function's own output, and the results that they need.
    """

    graph: Graph
    output: Output
    guards: list[Guard]
    cell_names: dict[int, str]
    effects: Effects | None
    inputs: list[Input]  # the graph's last arguments
    spoiled: dict[Hashable, Guard]  # by place, the guards that its own effects break
    reason: str | Guard | None  # why the next call has to be traced too


@dataclass
class _Run:
    scope: Scope
    outside: Outside
    graph: Graph
    output: Output
    effects: Effects
    inputs: list[Input]
    changes: list[tuple[Place, Any, Any]]  # of the places that it also read, with their old and new values


def _stand_in(parameter: Dynamic | Static) -> Any:
    if isinstance(parameter, Static):
        return parameter.value
    node = Node("argument", (), parameter.shape, parameter.dtype)
    return Array(node, weak=parameter.kind in (float, complex), shared=True)


class Call(NamedTuple):
    """The call at hand."""

    structure: Structure
    parameters: Parameters
    arguments: Sequence[Any]  # the values of the dynamic parameters
    leaves: Sequence[Any]
    symbols: Symbols | None = None  # those in its parameters
    layers: Any = None  # for an export: see `stable.standard`


class _Tracing:
    """The attempts at one trace. Each that fails finds a site to run as plain Python, or a place to carry.

    Each starts from the beginning. So once those that failed add up to a whole trace's limit, every site runs so.
    """

    def __init__(
        self, function: Callable[..., Any], call: Call, plain: set[Site], spoiled: Collection[Hashable]
    ) -> None:
        self._function, self._call, self._spoiled = function, call, spoiled
        self._sites, self._fallbacks = plain, Fallbacks(set(plain))
        self._abandoned = 0  # operations
        self._carried: set[Hashable] = set()  # the places that are both read and changed
        self._inputs: dict[Hashable, Place] | None = {}  # those that the program takes. None if it can take none
        self._changing: dict[int, tuple[np.ndarray, np.dtype]] = {}  # the outside arrays that are read and written

    def run(self) -> _Run:
        while True:
            scope = Scope(Trace())
            scope.journal = {}
            scope.trace.outside = outside = Outside(scope, self._carried)
            try:
                run = self._attempt(scope, outside)
                if self._is_settled(run):
                    return run
            except (Retrace, Exception) as failure:
                if not self._recovers(failure, scope.trace):
                    if not self._call.symbols:  # or else it is traced again without them
                        with entered(scope):
                            show_output(outside)
                            give_values(failure, outside)
                    raise
            finally:
                outside.close()
                undo(scope)
                scope.trace.outside = None

    def _recovers(self, failure: BaseException, trace: Trace) -> bool:
        site = failure.site if isinstance(failure, Retrace) else blamed(trace, failure)
        if isinstance(site, Carried):
            self._carried.add(place_key(site.place))
        elif site is not None and EVERYWHERE not in self._fallbacks.plain:
            self._abandoned += trace.operations
            self._fallbacks.add(EVERYWHERE if self._abandoned > limits.MOST_OPERATIONS else site, trace)
        elif self._inputs:  # the function may need their values
            self._inputs, self._fallbacks = None, Fallbacks(set(self._sites))
        else:
            return False
        return True

    def _is_settled(self, run: _Run) -> bool:
        """A plain value that is stored once may only fill a cache, so it is carried when it changes a second time."""
        guarded = {id(x.owner) for x in run.outside.guards() if x.kind in ("bytes", "test")}
        shadows = {id(x): run.scope.trace.shadows[id(x)] for x in run.effects.writes.bases}
        if changing := (guarded & shadows.keys()) - self._changing.keys():  # so the program has to read them
            self._changing |= {key: (shadows[key].base(), shadows[key].dtype) for key in changing}
            return False
        if self._inputs is None:
            return True
        count = len(self._inputs)
        for place, old, new in run.changes:
            key = place_key(place)
            is_moving = key in self._spoiled or key in run.outside.counters or inputs.holds_traced(new)
            if is_moving and type(new) is not bool and inputs.is_state(old, new):
                self._inputs.setdefault(key, place)
        return len(self._inputs) == count

    def _attempt(self, scope: Scope, outside: Outside) -> _Run:
        call, trace, carried = self._call, scope.trace, list(map(Input, (self._inputs or {}).values()))
        with entered(scope), Refusals():
            trace.borrowed, trace.symbols, trace.layers = [], call.symbols, call.layers
            leaves = list(map(_stand_in, call.parameters))
            trace.origins.append((leaves, call.leaves))
            for base, dtype in self._changing.values():
                Shadow(outside.reach(base), dtype).is_in_force = True
            values = dict(zip((leaf.node for leaf in leaves if isinstance(leaf, Array)), call.arguments))
            trace.guess = Guess(lambda x: np.asarray(values[x]), self._fallbacks.plain, id(sys._getframe()))
            copies = [x for each in carried for x in _carry(outside, each, values)]
            outside.reach((self._function, *(x.value for x in call.parameters if isinstance(x, Static))))
            outside.reach(tuple(active.overrides.rules.values()) if active.overrides else None)
            output.start(outside)
            args, kwargs = interop.unmarked(call.structure, leaves)
            given = Arguments(args, kwargs, outside)
            result = followed(self._function)(*args, **kwargs)
            if trace.abandoned or trace.constructs:  # code that is not followed has caught an exception
                raise Retrace(trace.abandoned or trace.constructs[-1].site)
            if any(Contents(x).key in scope.journal for x in copies):
                raise error(TraceError, "the function changes a container that it also replaces")
            reads.walk(result, Depth.NESTS)
            outputs, structure = flatten(result)
            sizes = [type(x) is Symbolic and x.__class__ is int for x in outputs]
            outputs = [
                Array(as_array(x)._read()) if isinstance(x, Operand | Symbolic) or is_dynamic(x) else x
                for x in map(text.made_now, outputs)
            ]
            for x in outputs:
                require_no_traced(None if isinstance(x, Array) else x, outside, "returns")
            returned = [_returned(x, is_size) for x, is_size in zip(outputs, sizes)]
            for variable in trace.consulted:
                outside.read(Attribute(variable, "trainable"))
            outside.close()
            effects = Effects(outside, Writes(outside, leaves), given)
            results = [x for _, nodes in returned for x in nodes] + effects.nodes
            graph = Graph(list(values), results, scope.writes, scope.checks, trace.losses)
            changes = [x for x in changed(outside) if outside.was_read(place_key(x[0])) and not is_same(*x[1:])]
            trace.close()
            nest = Output(structure, [leaf for leaf, _ in returned])
            graph = with_updates_marked(graph)
            graph = trace.callbacks.finished(graph, trace.repeats_callbacks) if trace.callbacks else graph
            return _Run(scope, outside, graph, _with(effects, nest), effects, carried, changes)


def _as_int(results: tuple[Any, ...]) -> int:
    return int(results[0])


def _trimmed(results: tuple[Any, ...]) -> np.ndarray:
    return np.asarray(results[0])[tuple(map(slice, map(int, results[1:])))].copy()


def _returned(x: Any, is_size: bool) -> tuple[Static | Made | None, list[Node]]:
    """A leaf of the output, and the results that it takes."""
    if not isinstance(x, Array):
        return Static(x), []
    if is_ragged_node(x.node):
        return Made(_trimmed, 1 + x.ndim), [ragged.padded(x).node, *(lift(n, INDEX) for n in x.shape)]
    return Made(_as_int, 1) if is_size else None, [x.node]


def _carry(outside: Outside, carried: Input, values: dict[Node, Any]) -> list[Any]:
    """Puts new arguments in a place. Returns the containers that are copies of those which it had."""
    leaves = []
    for value, is_weak in zip(carried.read() or (), carried.is_weak()):
        leaves.append(Array(Node("argument", (), *inputs.parameter(value)[1:]), is_weak, shared=True))
        values[leaves[-1].node] = value
    outside.carry(carried.place, nest := carried.structure.unflatten(leaves))
    return [x for x in reachable(nest, outside) if isinstance(x, list | dict)]


def _with(effects: Effects, nest: Output) -> Output:
    if not effects:
        return nest
    results = flatten_containers(tuple(effects.nodes))[1]
    structure = Structure(tuple, range(3), [LEAF, nest.structure, results], 1 + len(nest.leaves) + results.num_leaves)
    return Output(structure, [Static(effects), *nest.leaves, *[None] * results.num_leaves])


def _keeps_variables(run: _Run) -> bool:
    """Whether the function itself stores a Variable that it has made, as a layer may on its first call."""
    return any(isinstance(x, Variable) for x in reachable(run.effects.handed, run.outside))


def record(function: Callable[..., Any], call: Call, plain: set[Site], spoiled: Collection[Hashable]) -> Recording:
    """Traces a call, and leaves everything outside as it was.

    The `plain` sites run as plain Python. `spoiled` is that of the last trace for the same arguments.
    """
    tracing = _Tracing(function, call, plain, spoiled)
    run = tracing.run()
    if run.scope.trace.created and not _keeps_variables(run):  # an optimizer makes its state on first use
        run = tracing.run()
        if run.scope.trace.created:
            message = "this Variable is made anew on every call: make it outside the function"
            raise error(TraceError, message, run.scope.trace.created[0])
    if call.symbols:
        call.symbols.require_all()
    outside, effects = run.outside, run.effects
    guards = [Guard("field", active, "overrides", active.overrides), *outside.guards()]
    carried = {place_key(x.place) for x in run.inputs}
    spoiling = {place_key(x): guard_of(x, old) for x, old, _ in run.changes if place_key(x) not in carried}
    for message, line, is_error in outside.unrepeatable:
        if is_error and not spoiling:  # otherwise it may be filling a cache
            raise error(TraceError, message, line)
    unseen = next((x for x in guards if x.kind != "test" and not x.holds()), None)
    reason = next((x[0] for x in outside.unrepeatable), unseen)
    guards += [_NEVER] if reason else []
    guards += [Guard("field", assumption, "labels", True) for assumption in marking.assumptions]
    if effects.handed:
        guards.append(Guard("field", effects, "is_spent", False))
        reason = reason or f"the function stores a new {type(effects.handed[0]).__name__}"
    reason = reason or next(iter(spoiling.values()), None)
    return Recording(run.graph, run.output, guards, outside.cell_names, effects or None, run.inputs, spoiling, reason)
