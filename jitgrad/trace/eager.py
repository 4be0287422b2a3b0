"""Eager code: a trace that has the values of its leaves, and computes others when they are asked for.

It records the nodes that `jit` would. The user's Python runs every time, but a call that the history has seen at the
same place is replayed: so are a backward pass, and the plan that computes the values.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import Line, Refusals, user_line
from jitgrad.errors.tracebacks import trim
from jitgrad.graph.evaluate import Value, computed
from jitgrad.graph.node import Node, building, new_node, next_number
from jitgrad.graph.sizes import Shape
from jitgrad.trace.array import Array, require, shadowing
from jitgrad.trace.captures import Capture
from jitgrad.trace.evaluation import Evaluation
from jitgrad.trace.frames import with_room_if_long
from jitgrad.trace.history import BY_VALUE, BYTES_A_NODE, NoKey, Position, Site, history, key_of
from jitgrad.trace.inputs import DTYPES, flatten
from jitgrad.trace.mutation import remaker
from jitgrad.trace.operand import FUNCTIONS, Function, Operand, is_weak
from jitgrad.trace.scope import ENDED, Scope, Trace, active, current, entered, setting
from jitgrad.trace.storage import Loan

Remake = Callable[[list[Operand]], Any]  # a call's result, from the arrays among its arguments

_COPIED_BYTES = 64 << 10  # a larger array is first compared with the copy from its last use
_FLOATS = frozenset({float, np.float32, np.float64})
# A float is data to a ufunc, and an option to any other function, except to these. An exponent decides the nodes.
_OTHERWISE = frozenset({np.power, np.asarray, np.where, np.clip, np.full, np.full_like, operator.setitem})
_SEQUENCES, _NODES = (tuple, list), frozenset({Node})
_FLOAT_DTYPES = frozenset(map(np.dtype, "fdFD"))


def _remaker(result: Any, given: list[Operand], memories: dict[Any, Any]) -> Remake:
    if type(result) is Array:
        return remaker(result, given, memories)
    if not isinstance(result, tuple | list):
        key_of(result)
        return lambda given: result
    parts, make = [_remaker(x, given, memories) for x in result], getattr(result, "_make", type(result))
    return lambda given: make([part(given) for part in parts])


class EagerTrace(Trace):
    eager = True

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Node, Value] = {}
        self.rules: list[Callable[..., Any]] = []  # the backward functions of custom gradients
        self.search: Any = None  # what `debug_nans` has found out about the nodes
        self._position: Position | None = history.start()  # None once it has left the history
        self._leaves: list[Node] = []  # of the call being recorded: its plain arguments, and then its own tables
        self._numbers: dict[float, int] = {}  # each float that has become a leaf, and its place among them
        self._size = 0

    def _step(self, key: Hashable, make: Callable[..., Any], *args: Any) -> Any:
        """What `make(*args)` gave when the history first came this way."""
        if (position := self._position) is None or building.recorder is None:  # within a call, which is one step
            return make(*args)
        if active.nans or not ((step := position.get(key)) or position.is_worth_recording(key)):
            self._position = None
            return make(*args)
        if step is None:
            return self._extend(position, key, None, make(*args), 1)
        found, self._position, _ = step
        return found

    def _extend(self, position: Position, key: Hashable, site: Site | None, found: Any, size: int) -> Any:
        self._position, self._size = Position(position.forks + bool(position)), self._size + size
        position[key] = found, self._position, site
        history.size, history.longest = history.size + size, max(history.longest, self._size)
        return found

    def now(self) -> int:
        return self._step("now", next_number)

    def node(self, op: str, inputs: Any, shape: Shape, dtype: np.dtype, attributes: Any, line: Line | None) -> Node:
        if (position := self._position) is not None and not active.nans:
            key: Hashable = op, inputs, shape, dtype, line, key_of(attributes, False) if attributes else None
            step, key, site = position.find(key)
            if step:
                found, self._position, _ = step
                return found
            if position.is_worth_recording(key):
                node = new_node(op, inputs, shape, dtype, attributes, line or user_line())
                return self._extend(position, key, site, node, 1)
        self._position = None
        return super().node(op, inputs, shape, dtype, attributes, line)

    def leave_history(self) -> None:
        self._position, self.effects = None, self.effects + 1

    def number(self, x: Any) -> Node | None:
        value = _leaf_value(x, ENDED, True) if building.recorder and self._position is not None else None
        return None if value is None else self._number(x, value)

    def _number(self, x: Any, value: Value) -> Node:
        """Rewrites ask of it what they would of a constant."""
        return self._leaf("number", value, place=self._numbers.setdefault(x, len(self._numbers)), positive=x > 0)

    def _leaf(self, op: str, value: np.ndarray, **attributes: Any) -> Node:
        key = op, value.shape, value.dtype, op == "number" and tuple(attributes.values())
        node = self._step(key, new_node, op, (), value.shape, value.dtype, attributes, None)
        self.values[node] = value
        if building.recorder is None and self._position is not None:
            self._leaves.append(node)
        return node

    def captured(self, array: np.ndarray, dtype: np.dtype) -> Node:
        """It takes a copy, as the caller may overwrite the array before the backward pass."""
        if array.nbytes <= _COPIED_BYTES or array.dtype != dtype:
            return self._leaf("data", array.astype(dtype))
        if id(array) not in self.captures or self.captures[id(array)].has_changed():
            self.captures[id(array)] = capture = Capture(array)
            capture.node = self._leaf("data", array if capture.snapshot is None else capture.snapshot)
        return self.captures[id(array)].node

    def initial(self, variable: Any) -> Node:
        self.effects += 1
        if not active.nans:
            return self._leaf("variable", variable._storage.lent())
        return self._leaf("variable", variable._storage.read(), variable=variable)

    def _add_to_key(self, args: Any, key: list[Any], given: list[Any], plain: list[Value], numbers: bool) -> None:
        """Traced arguments also go to `given`. Those that are to become leaves have their values go to `plain`."""
        scope: Any = active.scope
        for x in args:
            kind = type(x)
            if kind is Array and x.scope is scope:
                key += x.node, x.weak, x.shared, x.aliases and x.aliases.step
                given.append(x)
            elif kind in BY_VALUE or kind is int:
                key += kind, x
            elif kind is np.ndarray and x.nbytes <= _COPIED_BYTES and x.dtype in _FLOAT_DTYPES and not self.shadows:
                key += kind, x.shape, x.dtype, False
                plain.append(x.__copy__() if x.ndim else x[()])
            elif isinstance(x, _SEQUENCES):
                key += kind, len(x)
                if _NODES.issuperset(map(type, x)):
                    key += x
                else:
                    self._add_to_key(x, key, given, plain, False)
            elif (value := _leaf_value(x, scope, numbers)) is None:
                if isinstance(x, Operand):
                    key += kind, x._read(), type(x) is Array and (x.weak, x.shared, x.aliases and x.aliases.step)
                    given.append(x)
                else:
                    key.append(key_of(x))
            elif kind in _FLOATS:
                key += kind, self._numbers.setdefault(x, len(self._numbers)), x > 0
                plain.append(value)
            elif value.nbytes > _COPIED_BYTES:
                key += kind, self.captured(value, value.dtype)
            else:
                key += kind, value.shape, value.dtype, kind is Array and x.weak
                plain.append(value.copy("K") if value.ndim else value[()])

    def _with_leaves(self, args: Any, numbers: bool) -> list[Any]:
        found = list(args)
        for i, x in enumerate(found):
            if isinstance(x, _SEQUENCES):
                found[i] = getattr(type(x), "_make", type(x))(self._with_leaves(x, False))
            elif (value := _leaf_value(x, current(), numbers)) is not None:
                if type(x) in _FLOATS:
                    found[i] = Array(self._number(x, value), type(x) is float)
                else:
                    found[i] = Array(self.captured(value, value.dtype), is_weak(x), shared=True)
        return found

    def _with_all_leaves(self, args: Any, kwargs: Any, numbers: bool) -> tuple[list[Any], dict[str, Any]]:
        return self._with_leaves(args, numbers), dict(self._with_leaves(kwargs.items(), False)) if kwargs else {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], original: Any = None) -> Any:
        if building.recorder is None:
            if self._position is None:
                return function(*args, **kwargs)
            return self._watched(function, args, kwargs, building.line)
        if self._position is None or active.nans:  # whose nodes say more of where they came from
            return self._unrecorded(function, args, kwargs, original)
        numbers = (type(original) is np.ufunc) != (original in _OTHERWISE)
        key = [function, building.line, active.as_written, active.transposing, active.overrides]
        given: list[Operand] = []
        plain: list[Value] = []
        try:
            self._add_to_key(args, key, given, plain, numbers)
            if kwargs:
                self._add_to_key(kwargs.items(), key, given, plain, False)
        except NoKey:
            return function(*args, **kwargs)
        if (position := self._position) is None:  # reading a Variable is a step too
            return self._unrecorded(function, args, kwargs, original)
        step, whole, site = position.find(tuple(key))
        if step:
            (remake, leaves, tables, checks), self._position, _ = step
            if leaves:
                plain += tables
                for node in reversed(leaves):
                    self.values[node] = plain.pop()
            for node in checks:
                require(node)
            return remake(given)
        line = building.line or user_line()
        if (function, line) in history.impure:  # it runs every time, and its parts are the steps
            with setting(building, line=line):
                return self._watched(function, *self._with_all_leaves(args, kwargs, numbers), line)
        if not position.is_worth_recording(whole):
            return self._unrecorded(function, args, kwargs, original)
        extend = functools.partial(self._extend, position, whole, site)
        return self._recorded(function, args, kwargs, line, given, numbers, extend)

    def _unrecorded(self, function: Any, args: Any, kwargs: Any, original: Any) -> Any:
        """Runs a call as `jit` would. The history has nothing on what follows."""
        self._position, checks, recorder, line = None, current().checks, building.recorder, building.line
        earlier = len(checks)
        try:
            if active.nans:
                result = Trace.call(self, function, args, kwargs, original)
            else:  # nothing will ask for more of a node's origin than its line
                building.recorder, building.line = None, line or user_line()
                result = function(*args, **kwargs)
        finally:
            building.recorder, building.line = recorder, line
            made, checks[earlier:] = checks[earlier:], ()
        for node in made:
            require(node)
        return result

    def _watched(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], line: Line | None) -> Any:
        """Runs a call, and notes whether it has an effect."""
        effects = self.effects
        result = function(*args, **kwargs)
        (history.impure.discard if effects == self.effects else history.impure.add)((function, line))
        return result

    def _recorded(
        self, function: Any, args: Any, kwargs: Any, line: Line, given: list[Any], numbers: bool, extend: Any
    ) -> Any:
        """Runs a call that is new at this place, and makes it a step unless it has an effect."""
        scope, recorder, outer = current(), building.recorder, building.line
        effects, start, earlier = self.effects, next_number(), len(scope.checks)
        building.recorder, building.line, self._leaves = None, line, []
        try:
            args, kwargs = self._with_all_leaves(args, kwargs, numbers)
            count = len(self._leaves)
            result = self._watched(function, args, kwargs, line)
        finally:
            building.recorder, building.line, self._position = recorder, outer, Position()
            checks, scope.checks[earlier:] = scope.checks[earlier:], []
        if effects == self.effects:
            try:
                remake, tables = _remaker(result, given, {}), [self.values[x] for x in self._leaves[count:]]
            except NoKey:
                history.impure.add((function, line))
            else:
                size = next_number() - start + sum([x.nbytes for x in tables]) // BYTES_A_NODE
                extend((remake, self._leaves, tables, checks), size)
        for node in checks:
            require(node)
        return result

    def evaluate(self, roots: Sequence[Node], keep: bool = True) -> Sequence[Value]:
        """The values of some nodes. Unless they are to be kept, each value on the way is freed after its last use."""
        self.effects += 1
        if active.scope is None or active.scope.trace is not self:
            return Evaluation(roots, keep, self.values)(self.values)
        key, position = (keep, *roots), self._position
        evaluation = self._step(key, Evaluation, roots, keep, self.values)
        if position and not self.values.keys() >= evaluation.inputs:  # two tapes took turns on the same path
            position[key] = (evaluation := Evaluation(roots, keep, self.values)), self._position, None
        return evaluation(self.values)

    def rewinder(self) -> Callable[[], None]:
        """A function that puts the trace back as it is now, so that many gradients of one recording start alike."""
        state = {name: getattr(self, name).copy() for name in ("values", "captures", "rules", "variables", "_numbers")}
        self._position = Position() if self._position is None else self._position
        return functools.partial(vars(self).update, state, _position=self._position)


def _leaf_value(x: Any, scope: Scope, numbers: bool) -> Value | None:
    """The value of an argument that may differ from call to call with no need for new nodes.

    With `numbers` a float is one, unless it is a constant that rewrites look for, such as 1 or 0.5. In a body there
    are no values, so integer arrays, which may decide a shape, stay plain.
    """
    kind = type(x)
    if kind in _FLOATS:
        return (
            (np.float64(x) if kind is float else x)
            if numbers and math.isfinite(x) and (abs(x) > 16 or 2 * x != int(2 * x))
            else None
        )
    if kind is not np.ndarray:
        return x.value if kind is Array and x.scope is ENDED else None
    if scope.trace.shadows and shadowing(x) is not x:
        raise NoKey
    return x if x.dtype in (DTYPES if scope.eager else _FLOAT_DTYPES) else None


def eager_trace() -> EagerTrace:
    """The trace in progress, for code that knows it to be eager."""
    trace = current().trace
    assert isinstance(trace, EagerTrace)
    return trace


def plain_values(nodes: Sequence[Node]) -> list[Value]:
    """Values that belong to the caller."""
    if active.nans:
        active.nans.check(active.scope, nodes)
    trace, taken, found = eager_trace(), set(), []
    for node, value in zip(map(computed, nodes), trace.evaluate(nodes, keep=False)):
        is_new = value.base is None and node.inputs and node.op != "item" and node not in trace.values
        found.append(value[()] if not value.ndim else value if is_new and id(value) not in taken else value.copy())
        taken.add(id(value))
    return found


def settled(nest: Any) -> Any:
    """The nest with plain values for its traced arrays."""
    leaves, structure = flatten(nest)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Array)]
    for i, value in zip(places, plain_values([leaves[i]._read() for i in places])):
        leaves[i] = value
    return structure.unflatten(leaves)


def settled_with_kept(nest: Any) -> Any:
    """`settled`, for code that may have stored traced arrays too. `jitgrad.follow` implements it."""
    return FUNCTIONS[settled_with_kept](nest)


def scoped(function: Function) -> Function:
    """Makes `function` join the scope that calls it, or else run in an eager one and return plain arrays."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            if active.scope:
                return function(*args, **kwargs)
            with entered(Scope(trace := EagerTrace())), Refusals():
                result = with_room_if_long(function, args, kwargs)
                result = settled_with_kept(result) if trace.touched else settled(result)
                trace.origins, trace.borrowed = [], None  # their arrays refer back to it, and would keep its values
                if Loan in map(type, trace.values.values()):  # the garbage collector would return them late
                    trace.values, current().open = {}, False
                return result
        except Exception as failure:
            trim(failure)
            raise

    return run  # type: ignore[return-value]


def recorded(function: Function) -> Function:
    """As `scoped`, for a function that runs no code of the user's but what it is passed, so that it can be replayed."""

    @scoped
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        trace = current().trace
        return trace.call(function, args, kwargs, function) if trace.eager else function(*args, **kwargs)

    return run  # type: ignore[return-value]
