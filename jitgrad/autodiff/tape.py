"""`GradientTape` and `gradients`: derivatives of what has already been computed, with no function to wrap.

A tape joins the recording in progress, or else starts an eager one. When that one's block ends, each array that is
still alive trades its node for the node's value. The graph then belongs to the tape alone, and goes when the tape
does, so a list of losses holds numbers only. `gradient` gives the arrays their nodes back while it runs.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np

from jitgrad.autodiff.transforms import require_floating, scalar_loss, source_gradients
from jitgrad.errors import TraceError, error
from jitgrad.errors.tracebacks import trimmed
from jitgrad.graph import build
from jitgrad.graph.evaluate import evaluate_all
from jitgrad.graph.node import Node, ancestors, describe
from jitgrad.interop import like
from jitgrad.trace.array import Array, lift, settled_nest
from jitgrad.trace.holder import Holder, with_parameters
from jitgrad.trace.inputs import flatten, subscripts
from jitgrad.trace.loans import Loans
from jitgrad.trace.operand import is_weak
from jitgrad.trace.scope import ENDED, Reads, Scope, active, current, now
from jitgrad.trace.variable import Variable


@contextmanager
def _resumed(scope: Scope) -> Iterator[None]:
    assert scope.arrays is not None
    values: dict[Node, Node] = {}  # what stands for each node while the scope is suspended
    for reference, node, aliases, shared in scope.suspended:
        if (x := reference()) is not None:
            values[node] = x.node
            x.scope, x.node, x.aliases, x.shared = scope, node, aliases, shared
            scope.arrays.append(reference)
    scope.state.clear()  # Variables may have changed since
    active.scope, loans = scope, scope.loans
    try:
        yield
    finally:
        active.scope = None
        alive = [(reference, x) for reference in scope.arrays if (x := reference()) is not None]
        scope.arrays.clear()
        scope.suspended = [(reference, x.node, x.aliases, x.shared) for reference, x in alive]
        evaluate_all([x.node for _, x in alive])
        for _, x in alive:
            if (node := x.node) not in values:
                value = loans.owned(node.value) if loans else node.value
                values[node] = Node("data", (), node.shape, node.dtype, {}, node.line, value)
            x.scope, x.node, x.aliases, x.shared = ENDED, values[node], None, True
        if loans:
            loans.verify()


def _seed(target: Array, given: Any) -> Node:
    if given is None:
        return build.constant(1, scalar_loss(target).dtype)
    require_floating(target, "the target")
    seed = lift(given, target.dtype)
    if seed.shape != target.shape:
        raise error(ValueError, f"output_gradients has shape {seed.shape}, but the target has {target.shape}")
    return seed


def _listed(sources: Any) -> Any:
    """An iterator, such as `model.parameters()`, stands for a list."""
    return list(sources) if isinstance(sources, Iterator) else sources


def _nodes(sources: Any, node_of: Callable[[Any, str], Node]) -> dict[Any, Node | None]:
    """The node that stands for each source. `node_of(source, name)` gives it for one that is not a Variable."""
    leaves, structure = flatten(with_parameters(sources))
    nodes = {}
    for path, x in zip(structure.paths(), leaves):
        name = "source" + subscripts(path)
        node = None if isinstance(x, Variable) else node_of(x, name)
        require_floating(x, name)
        nodes[x] = node
    return nodes


@contextmanager
def _through(target: Node, sources: Collection[Node | None]) -> Iterator[None]:
    """Sends the gradient through the formula as it was written, wherever a stable rewrite went around a source."""
    detours = {node: x for node, x in current().rewrites.items() if not x.around.isdisjoint(sources)}
    for node, rewrite in detours.items():
        node.inputs = node.inputs[0], rewrite.written
    try:
        if detours:  # a copy of a node cannot be redirected
            direct, everything = {*ancestors([target], lambda x: x.op != "bundle")}, {*ancestors([target])}
            for node, rewrite in detours.items():
                if node not in direct and (rewrite.in_body or node in everything):
                    message = "a stable rewrite inside a loop, a vmap or a checkpoint went around a source"
                    advice = "write p = tape.watch(p) before it is used, or take it as the argument of jg.grad"
                    raise error(TraceError, f"{message}: {advice}\n  made at {node.line}")
        yield
    finally:
        for node in detours:
            node.inputs = node.inputs[0], node.inputs[0]


def _arranged(found: dict[Any, Array], sources: Any) -> Any:
    leaves, structure = flatten(with_parameters(sources))
    return structure.unflatten([Array(found[x].node) if x in found else Array(build.zeros(x)) for x in leaves])


def _described(x: Any) -> str:
    return describe(x.shape, x.dtype) if hasattr(x, "dtype") and hasattr(x, "shape") else type(x).__name__


class GradientTape:
    """Records what the code in a `with` block computes from Variables and watched arrays, to differentiate it.

    Outside `jit` the arrays have values, so Python's `if` and `while` work, and after the block they convert as
    NumPy's do. Tapes nest. Only a `persistent` one gives more than one gradient.
    """

    def __init__(self, persistent: bool = False) -> None:
        self.persistent = persistent
        self._scope: Scope | None = None
        self._block: AbstractContextManager[None] | None = None
        self._spent = False
        self._reads: Reads = {}
        self._watched: dict[Array, Node] = {}
        self._start, self._end = 0, math.inf  # the numbers of the nodes that it has recorded

    def __enter__(self) -> Self:
        if self._block is not None:
            raise error(RuntimeError, "this tape is already recording: nest a new one")
        if self._scope is None and not self._spent:
            self._scope = active.scope or Scope(eager=True, arrays=[], loans=None if self.persistent else Loans())
            self._start = now()
        block = self._joined()
        block.__enter__()
        current().watchers.append(self._reads)
        self._block, self._end = block, math.inf
        return self

    def __exit__(self, *failure: object) -> None:
        assert self._block is not None
        block, self._block, self._end = self._block, None, now()
        watchers = current().watchers
        watchers[:] = [reads for reads in watchers if reads is not self._reads]
        scope = current()
        block.__exit__(None, None, None)
        self._release()
        if active.nans and active.scope is None and not any(failure):
            active.nans.check_tape(scope, [node for _, node, *_ in scope.suspended])

    def _joined(self) -> AbstractContextManager[None]:
        if self._spent:
            raise error(RuntimeError, "this tape has given its one gradient: make it with persistent=True")
        if self._scope is None:
            raise error(RuntimeError, "this tape has recorded nothing: compute inside `with tape:` first")
        if self._scope is active.scope:
            return nullcontext()
        if active.scope is None and self._scope.arrays is not None:
            return _resumed(self._scope)
        advice = "put its `with` block and its .gradient() inside the same function or outer tape"
        raise error(TraceError, f"this tape belongs to another recording: {advice}")

    def _release(self) -> None:
        if self._spent and self._block is None:
            self._scope, self._reads, self._watched = None, {}, {}

    def watch(self, x: Any) -> Any:
        """Returns `x`, an array or a nest, in a form whose uses are recorded: write `x = tape.watch(x)`."""
        if self._block is None:
            raise error(RuntimeError, "tape.watch() belongs inside the tape's `with` block")
        if type(x) is np.ndarray:
            return self._watch(x)
        leaves, structure = flatten(x)
        return structure.unflatten([y if isinstance(y, Variable | Holder) else self._watch(y) for y in leaves])

    def _watch(self, x: Any) -> Array:
        result = like(x, Array(build.marker("identity", lift(x)), weak=is_weak(x), shared=True))
        require_floating(result, "a watched value")
        self._watched[result] = result.node
        if isinstance(x, Array) and x.scope is result.scope:  # its own uses are recorded already
            self._watched.setdefault(x, x.node)
        return result

    def _recorded(self, x: Any) -> bool:
        if not isinstance(x, Array) or x.scope is not self._scope:
            return False
        return x in self._watched or self._start <= x.node.number < self._end

    def _node_of(self, x: Any, name: str) -> Node:
        if not self._recorded(x):
            advice = "write x = tape.watch(x) in the block, and compute from the result"
            raise error(ValueError, f"the tape never watched {name} ({_described(x)}): {advice}")
        return self._watched.get(x, x.node)

    @trimmed
    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the scalar `target` for `sources`, in their structure; zeros for one that it ignores.

        A source is a Variable, a Module, a watched array or an array computed in the block. With `output_gradients`,
        the target may have any shape, and the result is the gradient of `sum(target * output_gradients)`.
        """
        sources = _listed(sources)
        outermost = active.scope is None
        with self._joined():
            nodes = _nodes(sources, self._node_of)
            if not self._recorded(target):
                advice = "compute it inside the block, from Variables or the results of tape.watch"
                raise error(ValueError, f"the tape did not record the target ({_described(target)}): {advice}")
            seeds = [(target.node, _seed(target, output_gradients))]
            with _through(target.node, nodes.values()):
                found = _arranged(source_gradients(seeds, nodes, self._reads, self._start, outermost), sources)
            found = settled_nest(found) if outermost else found
        self._spent = not self.persistent
        self._release()
        return found


def gradients(y: Any, xs: Any, output_gradients: Any = None) -> Any:
    """Inside a traced function: the gradient of the scalar `y` for `xs`, a nest of traced arrays and Variables.

    It adds the backward nodes for the paths from `xs` to `y`, and only those. `output_gradients` is as for a tape.
    """
    if active.scope is None:
        raise error(TraceError, "jg.gradients works inside a traced function: outside, use jg.grad or a GradientTape")

    def node_of(x: Any, name: str) -> Node:
        if not isinstance(x, Array) or x.scope is ENDED:
            advice = "pass it as an argument of the function, or make it a Variable"
            raise error(ValueError, f"{name} ({_described(x)}) is not traced: {advice}")
        return lift(x)

    xs = _listed(xs)
    target = Array(lift(y))
    reads = {(variable, node): node for node, variable in current().values.items()}
    seeds = [(target.node, _seed(target, output_gradients))]
    nodes = _nodes(xs, node_of)
    with _through(target.node, nodes.values()):
        return _arranged(source_gradients(seeds, nodes, reads), xs)
