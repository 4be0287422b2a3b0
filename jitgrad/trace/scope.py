"""The recording in progress on this thread: a stack of scopes, and the trace that they share.

`jit`, or an eager transform outside it, opens a trace and its outermost scope. Whatever is called inside joins that.
The body of a loop, a branch or a `vmap` gets a scope of its own on top.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from jitgrad import limits
from jitgrad.errors import Line, TraceError, error
from jitgrad.graph import build
from jitgrad.graph.node import Node, building, new_node, next_number
from jitgrad.graph.origin import Origin, origin
from jitgrad.graph.sizes import Shape
from jitgrad.trace.captures import Capture

# For one differentiation: each value that a Variable had, and the node that stood for it.
Reads = dict[tuple[Any, Node], Node]


class Trace:
    """A recording of shapes alone, for `jit`. `EagerTrace` has values too."""

    eager = False
    outside: Any = None  # what a trace for `jit` has read and changed outside itself
    symbols: Any = None  # the `Symbols` of its sizes, if some are known only at run time
    layers: Any = None  # in a trace for export, what stands in for some layers: see `stable.standard`
    ragged: Any = None  # its `Ragged` lengths, once one depends on data
    callbacks: Any = None  # the `CallbackLog`, once there is a callback
    checked: Any = None  # under an `np.errstate` that raises, what makes a call of NumPy's with its checks
    repeats_callbacks = False  # whether the node of one may be computed again
    copies_objects = False  # whether some of its `copies` are compared and hashed by identity
    in_gradient_rule = False  # whether a backward function of the user's is being traced
    repeats = ""  # in a body that is traced once and run often, when a random draw would repeat

    def __init__(self) -> None:
        self.variables: dict[Node, Any] = {}  # every value that a Variable has had, and the Variable
        self.created: list[Line] = []  # where Variables were made
        self.consulted: set[Any] = set()  # the Variables whose `trainable` has shaped the recording
        self.statistics: dict[Any, None] = {}  # the running means that it moves, which ranks average
        self.losses: list[Node] = []  # what has been differentiated
        self.captures: dict[int, Capture] = {}  # by the array's id
        self.arrays: list[Any] | None = None  # weak references to every traced array, if a tape opened the trace
        self.effects = 0  # counts what calls do besides making nodes, and which a replay would leave out
        self.escaped: list[Node] = []  # the floats whose values Python has taken, with no gradient
        self.guess: Any = None  # the `Guess` of a trace for `jit`
        self.known: dict[Node, Any] = {}  # the values that have been computed from that
        self.passed: set[Node] = set()  # the checks that have been tried on those values
        self.rolled: list[Any] = []  # the sites of the Python loops and branches that are in the graph
        self.independent: set[Any] = set()  # those of the loops among them that became array code
        self.constructs: list[Any] = []  # those that are being traced, outermost first
        self.is_hopeful = False  # whether it has gone past a check that the call at hand may fail
        self.abandoned: Any = None  # the site that it is to be made again without
        self.unbound: dict[str, Any] = {}  # the variables that one of them could give no value, and its site
        self.widened: dict[Node, Any] = {}  # the floats of theirs that may be Python ints, each with its site
        self.growing: dict[int, Any] = {}  # the lists that those loops append to
        self.overrun: dict[int, Any] = {}  # the iterators that `any` or `all` may have run too far, with the site
        self.copies: dict[int, Any] = {}  # the objects that those loops and branches have built anew, by id
        self.shadows: dict[int, Any] = {}  # the plain arrays that hold traced values, by the id of their memory
        self.births: dict[int, Any] = {}  # and those that it has made, each with its scope
        self.tables: dict[int, Callable[[], None]] = {}  # for each plain table of traced numbers, what settles it
        self.origins: list[tuple[Any, Any]] = []  # lists of arrays that stand for arguments, and of those arguments
        self.borrowed: list[Any] | None = None  # those arrays and their views, if there are any
        self.depth = 0  # how many of the user's functions jitgrad has called, and is waiting for
        self.links: dict[int, list[Callable[[], None]]] = {}  # what to do before an object changes, by its id
        self.touched: dict[Any, Any] = {}  # the places that eager code has changed, and where each list may differ from
        self.seeded: dict[int, Any] = {}  # the generators of random numbers that the traced code has seeded, by id
        self._origins: dict[Any, Origin] = {}
        self.operations = 0

    def node(self, op: str, inputs: Any, shape: Shape, dtype: np.dtype, attributes: Any, line: Line | None) -> Node:
        """Makes a node outside any `call`."""
        return building.make(op, inputs, shape, dtype, attributes, line or origin(self._origins))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], original: Any = None) -> Any:
        """Runs a function of jitgrad's own, which stands for the user's call of `original`. Its nodes share a line."""
        recorder, line = building.recorder, building.line
        if recorder is None:
            return function(*args, **kwargs)
        self.operations += 1
        if self.operations > limits.MOST_OPERATIONS and not self.eager:
            advice = "a Python loop is traced step by step, so write it with jg.scan or on whole arrays"
            raise error(TraceError, f"the trace has more than {limits.MOST_OPERATIONS:,} operations: {advice}")
        building.recorder, building.line = None, line or origin(self._origins, original.__name__ if original else "")
        try:
            return function(*args, **kwargs)
        finally:
            building.recorder, building.line = recorder, line

    def now(self) -> int:
        return next_number()

    def leave_history(self) -> None:
        """Precedes nodes that no later trace can use."""

    def number(self, x: Any) -> Node | None:
        """A leaf for a float that may differ from call to call, or None if it is to be a constant."""
        return None

    def captured(self, array: np.ndarray, dtype: np.dtype) -> Node:
        """The node for a plain array, as it is at this moment."""
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return build.transpose(self.captured(array.T, dtype), tuple(reversed(range(array.ndim))))
        if id(array) not in self.captures or self.captures[id(array)].detach_if_changed():
            self.captures[id(array)] = capture = Capture(array)
            capture.node = Node("captured", (), array.shape, dtype, {"source": capture})
        return self.captures[id(array)].node

    def initial(self, variable: Any) -> Node:
        """The node for the value that a Variable has in memory."""
        return Node("variable", (), variable.shape, variable.dtype, {"variable": variable})

    def close(self) -> None:
        for capture in self.captures.values():
            capture.detach_if_changed()
            capture.snapshot = None
        self.guess, self.known, self.outside = None, {}, None


class Scope:
    """The state of one function or body while it is traced."""

    site: Any = None  # the Python loop or branch that it is the body of
    journal: Any = None  # what has been changed in place, where that can be undone
    conditional = True  # whether it may not run when the scope around it does

    def __init__(self, trace: Trace, parent: "Scope | None" = None) -> None:
        self.trace, self.parent = trace, parent
        self.eager = trace.eager and parent is None  # whether its arrays have values
        self.open = True  # whether they can still be used
        self.start = trace.now() if parent else -1  # its own nodes have greater numbers
        self.state: dict[Any, Node] = {}  # each Variable's value at this point of the program
        self.entries: dict[Any, Node] = {}  # and in a body, its value on entry
        self.made: dict[int, Any] = {}  # the Python objects that were made in it, if it has a journal
        self.writes: dict[Any, Node] = {}
        self.checks: list[Node] = []
        self.watchers: list[Reads] = [{}] if parent else []  # in a body, the first has the body's own reads


class _Active(threading.local):
    scope: Scope | None = None
    # What `gradient_override_map` has put in force, called as `overrides(op, function, args, kwargs)` in place of
    # an op. Equal maps are one object, so a trace can guard it by identity.
    overrides: Any = None
    shadowed: tuple[Any, ...] = ()  # what was in force outside each such block
    as_written = False  # whether formulas get no stable rewrite
    transposing = False  # whether the backward pass in progress is made only to be transposed, for forward mode
    nans: Any = None  # the `Watch` of `debug_nans`


active = _Active()

ENDED = Scope(Trace())  # of the arrays that have outlived a tape's block, and are only values


class setting:
    """A block in which attributes of a thread's state have other values."""

    def __init__(self, owner: Any, **values: Any) -> None:
        self._owner, self._values = owner, values

    def __enter__(self, *failure: object) -> None:
        for name, value in self._values.items():
            self._values[name] = getattr(self._owner, name)
            setattr(self._owner, name, value)

    __exit__ = __enter__


def overriding(overrides: Any) -> setting:
    """A block with other gradient overrides in force, or with none."""
    return setting(active, overrides=overrides)


def as_written() -> setting:
    """A block whose formulas get no stable rewrite."""
    return setting(active, as_written=True)


class entered:
    """A block in which an outermost scope records, or none does."""

    def __init__(self, scope: Scope | None) -> None:
        make = scope.trace.ragged.padding if scope and scope.trace.ragged else new_node
        self._state: Any = scope, scope and scope.trace.node, None, make

    def __enter__(self, *failure: object) -> None:
        inner, self._state = self._state, (active.scope, building.recorder, building.line, building.make)
        active.scope, building.recorder, building.line, building.make = inner

    __exit__ = __enter__


@contextmanager
def nested() -> Iterator[Scope]:
    """A scope for a body, which is traced once on shapes alone, however often it will run."""
    outer = current()
    active.scope = scope = Scope(outer.trace, outer)
    try:
        yield scope
    finally:
        active.scope, scope.open = outer, False


@contextmanager
def watching() -> Iterator[Reads]:
    """Collects the reads of Variables in the block, each as a node that a gradient can be taken for."""
    watchers = current().watchers
    watchers.append({})
    try:
        yield watchers[-1]
    finally:
        watchers.pop()


def now() -> int:
    """A number above that of every node made so far, and below that of every later one."""
    return current().trace.now()


def current() -> Scope:
    """The innermost scope, for code that only runs in one."""
    assert active.scope is not None
    return active.scope


def replayed(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of nodes. Eager code that has come this way before gets the same result with no work."""
    return current().trace.call(function, args, {})
