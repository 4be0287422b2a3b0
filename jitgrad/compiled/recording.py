"""One trace of a function for `jit`: its graph, and the guards under which the graph stands for the function."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jitgrad import interop
from jitgrad.backends.interface import Dynamic, Output, Static
from jitgrad.compiled import effects
from jitgrad.compiled.signatures import is_dynamic
from jitgrad.errors import Refusals, TraceError, error
from jitgrad.follow import followed
from jitgrad.follow.constructs import Fallbacks, blamed
from jitgrad.graph.node import Graph, Node
from jitgrad.graph.origin import with_updates_marked
from jitgrad.interop.arguments import call as marking
from jitgrad.trace.array import Array, as_array
from jitgrad.trace.assumptions import EVERYWHERE, SHOWN, Guess, Retrace, Site
from jitgrad.trace.draws import Draws
from jitgrad.trace.guards import Guard, Reach
from jitgrad.trace.inputs import flatten
from jitgrad.trace.journal import undo
from jitgrad.trace.nests import Structure
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import Scope, Trace, active, entered
from jitgrad.trace.variable import Variable

Parameters = Sequence[Dynamic | Static]  # a call's leaves

_NEVER = Guard("length", (), None, 1)


@dataclass
class Recording:
    """What tracing found out. A backend has no part in it."""

    graph: Graph
    output: Output
    guards: list[Guard]
    cell_names: dict[int, str]
    changed: str | None  # the name of outside data that the function both read and changed


@dataclass
class _Run:
    scope: Scope
    graph: Graph
    outputs: list[Any]
    structure: Structure  # of the outputs


def _stand_in(parameter: Dynamic | Static) -> Any:
    if isinstance(parameter, Static):
        return parameter.value
    return Array(Node("argument", (), parameter.shape, parameter.dtype), weak=parameter.kind is float, shared=True)


class Call(NamedTuple):
    """The call at hand."""

    structure: Structure
    parameters: Parameters
    arguments: Sequence[Any]  # the values of the dynamic parameters
    flatten: Any  # what took it apart


def _run(function: Callable[..., Any], call: Call, plain: set[Site]) -> _Run:
    """Traces a call, again and again until no more loops or branches have to run as plain Python."""
    fallbacks = Fallbacks(plain)
    while True:
        scope = Scope(Trace())
        try:
            return _attempt(function, call, plain, scope)
        except (Retrace, Exception) as failure:
            site = failure.site if isinstance(failure, Retrace) else blamed(scope.trace, failure)
            if site is None or EVERYWHERE in plain:
                if SHOWN in plain or isinstance(failure, TraceError) or "Traced(" not in repr(failure.args):
                    raise
                site = SHOWN
            undo(scope)
            fallbacks.add(site, scope.trace)


def _attempt(function: Callable[..., Any], call: Call, plain: set[Site], scope: Scope) -> _Run:
    with entered(scope), Refusals():
        leaves = list(map(_stand_in, call.parameters))
        arguments = [leaf.node for leaf in leaves if isinstance(leaf, Array)]
        values = dict(zip(arguments, call.arguments))
        scope.journal, scope.trace.guess = {}, Guess(lambda x: np.asarray(values[x]), plain, id(sys._getframe()))
        args, kwargs = interop.unmarked(call.structure, leaves)
        given = effects.Arguments(args, kwargs, call.flatten)
        output = followed(function)(*args, **kwargs)
        if scope.trace.abandoned or scope.trace.constructs:  # code that is not followed has caught an exception
            raise Retrace(scope.trace.abandoned or scope.trace.constructs[-1].site)
        given.verify(output)
        outputs, output_structure = flatten(output)
        outputs = [Array(as_array(x)._read()) if isinstance(x, Operand) or is_dynamic(x) else x for x in outputs]
        results = [x.node for x in outputs if isinstance(x, Array)]
        graph = Graph(arguments, results, scope.writes, scope.checks, scope.trace.losses)
        scope.trace.close()
        return _Run(scope, with_updates_marked(graph), outputs, output_structure)


def _guards(start: Reach, end: Reach, consulted: set[Variable]) -> list[Guard]:
    guards = [Guard("attribute", active, "overrides", active.overrides)]
    # A traced array that was left behind cannot be used, and each trace replaces it: to guard it would make two
    # signatures, or two functions of one model, spoil each other's traces.
    guards += [x for x in start.without_logs(end.guards) if not isinstance(x.expected, Array) or x.expected.scope.eager]
    unreached = consulted.difference(guard.owner for guard in guards if isinstance(guard.owner, Variable))
    return guards + [Guard("attribute", variable, "trainable", variable.trainable) for variable in unreached]


def record(function: Callable[..., Any], call: Call, plain: set[Site]) -> Recording:
    """Traces a call, and refuses whatever a program could not do again. The `plain` sites run as plain Python."""
    roots = [function, *(x.value for x in call.parameters if isinstance(x, Static))]
    roots += active.overrides.rules.values() if active.overrides else ()
    once = functools.partial(_run, function, call, set(plain))
    end = Reach(roots)
    for _ in range(2):  # state may be made once, on first use
        start = end
        with Draws(start.generators) as draws:
            run = once()
        end = Reach(roots)
        if not run.scope.trace.created and not effects.keeps_traced(start.guards, end.guards):
            break
    if run.scope.trace.created:
        message = "this Variable is made anew on every call: make it outside the function"
        raise error(TraceError, message, run.scope.trace.created[0])
    draws.verify("on every call", again=once)
    effects.require_no_hidden_arrays(run.outputs, start)
    if start.advanced():
        raise error(TraceError, "the function advanced an iterator, so every call would get one item: pass it in")
    guards, changed = _guards(start, end, run.scope.trace.consulted), effects.changed_data(start)
    guards += [Guard("attribute", assumption, "labels", True) for assumption in marking.assumptions]
    if changed:  # the next call has to run the Python again
        guards.append(_NEVER)
    output = Output(run.structure, [None if isinstance(x, Array) else Static(x) for x in run.outputs])
    return Recording(run.graph, output, guards, end.cell_names, changed)
