"""`GradientTape` and `gradients`: derivatives of what has already been computed, with no function to wrap.

A tape joins the recording in progress, or else starts an eager one. When that one's block ends, each array that is
still alive trades its node for its value. The graph then belongs to the tape alone, and goes when the tape
does, so a list of losses holds numbers only. `gradient` gives the arrays their nodes back while it runs.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np

from jitgrad.autodiff.linear import filled
from jitgrad.autodiff.transforms import as_source, as_sources, require_floating, scalar_loss, source_gradients
from jitgrad.errors import Line, Refusals, TraceError, error
from jitgrad.errors.tracebacks import trimmed
from jitgrad.follow.blocks import Block
from jitgrad.graph import build
from jitgrad.graph.node import Node, describe, new_node
from jitgrad.trace.array import Array, lift
from jitgrad.trace.assumptions import EVERYWHERE, give_up
from jitgrad.trace.eager import EagerTrace, plain_values
from jitgrad.trace.holder import with_parameters
from jitgrad.trace.inputs import flatten, subscripts
from jitgrad.trace.scope import ENDED, Reads, Scope, active, current, entered, now
from jitgrad.trace.sparse_gradient import SparseGradient, handed_out
from jitgrad.trace.variable import Variable


class _TapeTrace(EagerTrace):
    """The trace of an outermost tape, whose arrays outlive its block."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: list[weakref.ref[Array]] = []
        self.suspended: list[tuple[weakref.ref[Array], Node, Any, bool]] = []  # what each of them was in the block


class _Resumed:
    """A block in which an outermost tape records. With `rewinding`, what is recorded is forgotten after it."""

    def __init__(self, scope: Scope, rewinding: bool) -> None:
        assert isinstance(scope.trace, _TapeTrace)
        self._scope, self._trace, self._entered, self._refusals = scope, scope.trace, entered(scope), Refusals()
        self._rewind = scope.trace.rewinder() if rewinding else None
        self._known: dict[Node, np.ndarray] = {}

    def __enter__(self) -> None:
        scope, trace, known = self._scope, self._trace, self._known
        for reference, node, aliases, shared in trace.suspended:
            if (x := reference()) is not None:
                x.scope, x.node, x.aliases, x.shared, known[node] = scope, node, aliases, shared, x.value
                trace.arrays.append(reference)
        scope.state.clear()  # Variables may have changed since
        self._entered.__enter__()
        self._refusals.__enter__()

    def __exit__(self, kind: type[BaseException] | None = None, *rest: object) -> None:
        try:
            self._suspend()
        except BaseException as failure:
            kind = type(failure)
            raise
        finally:
            self._entered.__exit__()
            if self._rewind:
                self._rewind()
            self._refusals.__exit__(kind)

    def _suspend(self) -> None:
        trace, known = self._trace, self._known
        scope = self._scope  # an array of a body that has ended may only be waiting for the garbage collector
        alive = [(reference, x) for reference in trace.arrays if (x := reference()) is not None and x.scope is scope]
        trace.arrays.clear()
        if not self._rewind:
            trace.suspended = [(reference, x.node, x.aliases, x.shared) for reference, x in alive]
        if new := [x.node for _, x in alive if x.node not in known]:
            known.update(zip(new, map(np.asarray, trace.evaluate(new))))
        for _, x in alive:
            node = x.node
            stand_in = node.memo.get(_stand_in) or node.memo.setdefault(_stand_in, _stand_in(node))
            x.node, x.scope, x.value, x.aliases, x.shared = stand_in, ENDED, known[node], None, True


def _stand_in(node: Node) -> Node:
    """The node of an array that is only a value. No graph ever holds it."""
    return new_node("data", (), node.shape, node.dtype, {}, Line(*node.line or ("", 0)))


def _seed(target: Array, given: Any) -> Node | None:
    if given is None:
        scalar_loss(target)
        return build.constant(1, target.dtype, target.shape) if target.shape else None
    require_floating(target, "the target")
    seed = lift(given, target.dtype)
    if seed.shape != target.shape:
        raise error(ValueError, f"output_gradients has shape {seed.shape}, but the target has {target.shape}")
    return seed


def _gradients(
    y: Node,
    seed: Node | None,
    sources: Any,
    node_of: Callable[[Any], Node | None],
    advice: str,
    reads: Reads,
    oldest: int = 0,
    is_leaving: bool = False,
) -> Any:
    """`node_of` gives the node that stands for a source that is not a Variable, if there is one."""
    leaves, structure = flatten(sources := list(sources) if isinstance(sources, Iterator) else sources)
    if not {*map(type, leaves)} <= {Array}:
        leaves, structure = flatten(with_parameters(sources))
    nodes: list[Any] = [x if isinstance(x, Variable) else node_of(x) for x in leaves]
    for i, node in enumerate(nodes):
        if node is None or node.dtype.kind not in "fc":
            name = "source" + subscripts(structure.paths()[i])
            if node is not None:
                require_floating(leaves[i], name)
            raise error(ValueError, advice.format(f"{name} ({_described(leaves[i])})"))
    if current().trace.rolled and any(_is_from_control(x) for x in nodes if isinstance(x, Node)):
        give_up(EVERYWHERE, "a value from inside a loop or branch on traced values has no gradient of its own")
    found = filled(source_gradients(y, seed, nodes, reads, oldest), nodes)
    if not is_leaving:
        return structure.unflatten(map(Array, found))
    handed = [handed_out(Array(x), y) if isinstance(y, Variable) else None for x, y in zip(found, nodes)]
    values = iter(plain_values([x for x, y in zip(found, handed) if type(y) is not SparseGradient]))
    return structure.unflatten([x if type(x) is SparseGradient else next(values) for x in handed])


def _is_from_control(node: Node) -> bool:
    """Whether a value has come out of a loop or branch, inside which its uses are not uses of this node."""
    source = build.viewed(node)
    return source.op == "item" and source.inputs[0].primitive.control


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
        self._watched: dict[int, tuple[Array, Node]] = {}  # by id, with the node that each had then
        self._start, self._end = -1, math.inf  # the numbers of the nodes that it has recorded

    def __enter__(self) -> Self:
        if self._block is not None:
            raise error(RuntimeError, "this tape is already recording: nest a new one")
        if self._scope is None and not self._spent:
            self._scope = active.scope or Scope(_TapeTrace())
        block = self._joined()
        block.__enter__()
        self._start = now() if self._start < 0 else self._start
        current().watchers.append(self._reads)
        self._block, self._end = block, math.inf
        self._followed = Block(sys._getframe(1))
        return self

    def __exit__(self, kind: Any = None, failure: BaseException | None = None, traceback: Any = None) -> bool:
        return vars(self).pop("_followed").end(failure, self._close)

    def _close(self, failure: BaseException | None) -> None:
        assert self._block is not None
        block, scope, self._block = self._block, self._scope, None
        if scope is None or active.scope is not scope:
            message = (
                "this tape's block outlasted that of the tape around it, as when two tasks await inside their tapes"
            )
            raise error(TraceError, f"{message}: a thread has one recording, so await or yield outside the block")
        self._end = now()
        scope.watchers[:] = [reads for reads in scope.watchers if reads is not self._reads]
        try:
            block.__exit__(None if failure is None else type(failure), failure, None)
        finally:
            self._release()
        if active.nans and isinstance(scope.trace, _TapeTrace) and active.scope is None and failure is None:
            active.nans.check_tape(scope, [node for _, node, *_ in scope.trace.suspended])

    def _joined(self, rewinding: bool = False) -> AbstractContextManager[None]:
        if self._spent:
            raise error(RuntimeError, "this tape has given its one gradient: make it with persistent=True")
        if self._scope is None:
            raise error(RuntimeError, "this tape has recorded nothing: compute inside `with tape:` first")
        if self._scope is active.scope:
            return nullcontext()
        if active.scope is None and isinstance(self._scope.trace, _TapeTrace) and self._scope.eager:
            return _Resumed(self._scope, rewinding)
        advice = "put its `with` block and its .gradient() inside the same function or outer tape"
        raise error(TraceError, f"this tape belongs to another recording: {advice}")

    def _release(self) -> None:
        if self._spent and self._block is None:
            self._scope, self._reads, self._watched = None, {}, {}

    def watch(self, x: Any) -> Any:
        """Returns `x`, an array or a nest, in a form whose uses are recorded: write `x = tape.watch(x)`."""
        if self._block is None:
            raise error(RuntimeError, "tape.watch() belongs inside the tape's `with` block")
        if type(x) is np.ndarray and x.dtype.kind == "f":  # a step watches each of its parameters
            source = current().trace.call(as_source, (x,), {}, np.asarray)
            self._watched[id(source)] = source, source.node
            return source
        leaves, structure = flatten(x)
        sources = as_sources(leaves, lambda _: "a watched value")
        for leaf, source in zip(leaves, sources):
            if isinstance(source, Array):
                self._watched[id(source)] = source, source.node
            if isinstance(leaf, Array) and leaf.scope is source.scope:  # its own uses are recorded already
                self._watched.setdefault(id(leaf), (leaf, leaf.node))
        return structure.unflatten(sources)

    def _node_of(self, x: Any) -> Node | None:
        if not isinstance(x, Array) or x.scope is not self._scope:
            return None
        if id(x) in self._watched:
            return self._watched[id(x)][1]
        return x.node if self._start <= x.node.number < self._end else None

    @trimmed
    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the scalar `target` for `sources`, in their structure; zeros for one that it ignores.

        A source is a Variable, a Module, a watched array or an array computed in the block. With `output_gradients`,
        the target may have any shape, and the result is the gradient of `sum(target * output_gradients)`.
        """
        outermost = active.scope is None
        with self._joined(rewinding=self.persistent):
            if not self._node_of(target):
                advice = "compute it inside the block, from Variables or the results of tape.watch"
                raise error(ValueError, f"the tape did not record the target ({_described(target)}): {advice}")
            seed = _seed(target, output_gradients)
            advice = "the tape never watched {}: write x = tape.watch(x) in the block, and compute from the result"
            found = _gradients(target.node, seed, sources, self._node_of, advice, self._reads, self._start, outermost)
        self._spent = not self.persistent
        self._release()
        return found


def gradients(y: Any, xs: Any, output_gradients: Any = None) -> Any:
    """Inside a traced function: the gradient of the scalar `y` for `xs`, a nest of traced arrays and Variables.

    It adds the backward nodes for the paths from `xs` to `y`, and only those. `output_gradients` is as for a tape.
    """
    if active.scope is None:
        raise error(TraceError, "jg.gradients works inside a traced function: outside, use jg.grad or a GradientTape")

    def node_of(x: Any) -> Node | None:
        return lift(x) if isinstance(x, Array) and x.scope is not ENDED else None

    target = Array(lift(y))
    reads = {(variable, node): node for node, variable in current().trace.variables.items()}
    advice = "{} is not traced: pass it as an argument of the function, or make it a Variable"
    return _gradients(target.node, _seed(target, output_gradients), xs, node_of, advice, reads)
