"""Runs a loop's body once, for all of its steps.

A value that differs between steps gains a first axis. A carry does not: all the steps read and write the one array, an
operation at a time. That gives what the loop would if each element is still read and written in the same order, apart
from additions. So `v[j] = v[j + 1]` qualifies, and `v[j] = v[j - 1]` does not. Both sides of a branch run, each with a
guard on what it writes and checks.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jitgrad.follow.independent.places import Form, Places, Term, as_slice, form_of
from jitgrad.follow.independent.scatters import Scattered, scatter_in_order
from jitgrad.graph import build
from jitgrad.graph.body import Body, Nodes, bodies_of
from jitgrad.graph.node import Node, building, next_number
from jitgrad.graph.patterns import same
from jitgrad.graph.primitive import Batched, spread
from jitgrad.graph.primitives.markers import drops_masks, over_batch
from jitgrad.graph.primitives.updates import merged
from jitgrad.graph.primitives.views import aligned
from jitgrad.graph.sizes import Size, Span, c_strides
from jitgrad.trace import bodies
from jitgrad.trace.array import require
from jitgrad.trace.scope import replayed, setting

INDEX_OF_LOOP = "index of a loop"  # in the memo of an integer that goes through all of its range

MOST_ELEMENTS = 1 << 22  # of a value for all the steps, unless the loop works on arrays that large itself
_MOST_GUARDED = 500  # operations in the sides of a branch, which the steps that do not take them pay for too
_FEWEST_MASKED = 16  # steps, of a loop whose length is traced


class _Dependent(Exception):
    """The steps may depend on each other, or are better taken in turn."""


class _Version(NamedTuple):
    """A carry, after some of the body's updates."""

    carry: int
    node: Node  # in the carry's own shape
    stored: "tuple[Places, Node, Node] | None" = None  # what the last update wrote where, and the array before it
    summed: "tuple[Places, Node, Node] | None" = None  # the same, if it added every step's values to one window
    scattered: "tuple[Node, list[Scattered]] | None" = None  # an array, and the scatters that make this one of it


class _Assigned(NamedTuple):
    """A variable that some steps assign, and the others leave as it was."""

    carry: int
    flags: Batched
    value: Batched


class _Access(NamedTuple):
    places: Places
    kind: str  # read, write or add
    is_stale: bool = False  # whether it reads a version that has been updated since

    def would_overtake(self, later: "_Access") -> bool:
        """Whether the result may change if all the steps make this access before any makes the `later` one."""
        if self.kind == later.kind != "write":
            return False
        return self.places.follows(later.places) or (later.is_stale and later.places.follows(self.places))


Value = Batched | _Version | _Assigned


def _flag(value: bool) -> Batched:
    return Batched(build.constant(value, build.BOOL), False)


def _unshaped(x: Node, oldest: int = 0) -> Node:
    while x.op == "reshape" and x.number >= oldest:
        x = x.inputs[0]
    return x


def _operands(node: Node) -> Nodes:
    """Its inputs, with a single bool for the test of a `where` that chooses a whole array."""
    is_whole = node.op == "where" and node.inputs[0].op == "broadcast" and not node.inputs[0].inputs[0].shape
    return (*node.inputs[0].inputs, *node.inputs[1:]) if is_whole else node.inputs


def _addends(x: Node, uses: Counter[Node]) -> Iterator[Node]:
    """The nodes that are added to make `x`, and used for nothing else."""
    pending = [x]
    for y in pending:
        if uses[y] == 1:
            yield y
            pending += y.inputs if y.op in ("add", "reshape") else y.inputs[:1] if y.op == "subtract" else ()


def _increments(body: Body) -> set[Node]:
    """The reads and the writes of statements such as `a[i] += x`."""
    uses, found = Counter([*body.results, *(y for x in body.nodes for y in x.inputs)]), set[Node]()
    for x in body.nodes:
        if (
            x.op in ("put", "place")
            and not x.attributes.get("add")
            and (x.dtype.kind in "fc" or x.dtype == build.INDEX)
        ):
            for y in _addends(x.inputs[-1], uses):
                if y.op == ("gather" if x.op == "put" else "slice") and y.attributes.items() <= x.attributes.items():
                    a, b = x.inputs[0], y.inputs[0]
                    if (
                        a.shape == b.shape
                        and _unshaped(a) is _unshaped(b)
                        and all(map(same, y.inputs[1:], x.inputs[1:]))
                    ):
                        found |= {x, y}
                        break
    return found


def _work(body: Body) -> float:
    inner = [x.attributes.get("length", 1) * _work(y) for x in body.nodes for y in bodies_of(x).values()]
    counted = [x for x in body.nodes if x.inputs and x.dtype.kind in "fc" and not x.primitive.view]
    picked = [x.inputs[-1].size for x in counted if x.primitive.update or x.primitive.indexed]
    return sum(
        inner + picked + [x.primitive.cost(x) for x in counted if not (x.primitive.update or x.primitive.indexed)]
    )


def _require_harmless(node: Node, is_guarded: bool) -> None:
    """An inner loop runs for all the steps together, so it must end, and must not fail.

    What a guard discards must stay out of the gradient.
    """
    if node.primitive.routine or (is_guarded and drops_masks(node)):
        raise _Dependent
    for body in bodies_of(node).values():
        if body.checks or node.op not in ("scan", "cond"):
            raise _Dependent
        for x in body.nodes:
            _require_harmless(x, is_guarded)


class _Steps:
    def __init__(self, count: Size, first: Nodes, most: Size) -> None:
        self._count, self._first, self._most, self._start = count, first, most, next_number()
        self.latest = [_Version(i, x) for i, x in enumerate(first)]
        self._accesses: list[list[_Access]] = [[] for _ in first]
        self._totalled: set[int] = set()  # the carries to which all the steps add at one place
        self._checks: list[tuple[Node, Node, Node]] = []  # each with the steps that fail it, and what they report

    def _all(self, x: Value) -> Node:
        if not isinstance(x, Batched):
            raise _Dependent
        return spread(x, self._count)

    def _fits(self, size: Size) -> None:
        if self._count * size > self._most:
            raise _Dependent

    def apply(self, op: str, *inputs: Batched) -> Batched:
        """An elementwise op, whose first input may be one bool for each step."""
        if not any(x.varies for x in inputs):
            return Batched(build.elementwise(op, *(x.node for x in inputs)), False)
        first, *others = map(self._all, inputs)
        return Batched(build.elementwise(op, aligned(first, len(others[-1].shape)) if others else first, *others))

    def _zeroed(self, guard: Batched | None, x: Value, like: Node) -> Node:
        values = Batched(self._all(x))
        return (self.apply("where", guard, values, Batched(build.zeros(like), False)) if guard else values).node

    def _places(self, node: Node, index: Value | None) -> Places:
        """Those that a node reads or writes in its first input."""
        array, part = node.inputs[0], node.inputs[-1] if node.primitive.update else node
        form, strides = Form(0), c_strides(array.shape)
        for axis, (stride, own, length) in enumerate(zip(strides, c_strides(part.shape), part.shape)):
            start, _, step = node.attributes["window"][axis] if "window" in node.attributes else (0, 0, 1)
            if index and axis == node.attributes["axis"]:
                form = form.plus(form_of(self._all(index)), stride)
            else:
                form = form.plus(Form(start, (Term(step, own, length),) * (length > 1)), stride)
        return Places(form, (self._count, *part.shape))

    def _gathered(self, node: Node, array: Node, index: Value | None, places: Places) -> Batched:
        """What a node reads or overwrites, of an array that the steps share."""
        shaped, shape = build.reshape(array, node.inputs[0].shape), places.shape
        if index is None:
            return Batched(build.slice_of(shaped, node.attributes["window"]), False)
        assert isinstance(index, Batched)
        if not index.varies:
            return Batched(build.gather(shaped, index.node, node.attributes["axis"]), False)
        if found := as_slice(places, array.shape):
            return Batched(found.read(array, shape))
        if runs := places.runs():
            return Batched(build.concatenate([self._run(array, run) for run in runs], 0))
        gather = build.gather(node.inputs[0], node.inputs[1], node.attributes["axis"])
        return self._batched(gather, [Batched(shaped, False), index])

    @staticmethod
    def _run(array: Node, places: Places) -> Node:
        if found := as_slice(places, array.shape):
            return found.read(array, places.shape)
        return build.reshape(build.gather(build.reshape(array, (array.size,)), places.vector(), 0), places.shape)

    def _old(self, node: Node, version: _Version, index: Value | None, places: Places) -> Batched:
        if version.stored and version.stored[0].equals(places):
            return Batched(build.reshape(version.stored[1], places.shape))
        return self._gathered(node, version.node, index, places)

    def _updated(self, version: _Version, access: _Access, node: Node, **last: Any) -> _Version:
        if version is not self.latest[version.carry]:
            raise _Dependent
        self._accesses[version.carry].append(access)
        self.latest[version.carry] = _Version(version.carry, build.reshape(node, version.node.shape), **last)
        return self.latest[version.carry]

    def _total(self, values: Node) -> Node:
        return build.reshape(build.reduce("sum", values, (0,)), values.shape[1:])

    def _add(self, node: Node, version: _Version, index: Any, values: Node) -> _Version:
        places, shape = self._places(node, index), node.inputs[0].shape
        values = build.elementwise("negative", values) if node.op == "subtract" else values
        access, (array, statements) = _Access(places, "add"), version.scattered or (version.node, [])
        found = as_slice(places, array.shape) if index and index.varies else None
        if not (index and index.varies):
            self._totalled.add(version.carry)
        scatter = functools.partial(scatter_in_order, has_totals=version.carry in self._totalled)
        if index and index.varies and not found:
            statements = [*statements, Scattered(shape, node.attributes["axis"], index.node, values, places)]
            scattered = (array, statements) if node.dtype.kind in "fc" else None
            return self._updated(version, access, scatter(array, statements), scattered=scattered)
        if index is None and version.summed and version.summed[0].equals(places):
            # Terms that cancel within a step would lose digits if each were summed over the steps by itself.
            _, earlier, array = version.summed
            values = build.elementwise("add", build.reshape(earlier, values.shape), values)
        shaped, summed = build.reshape(array, shape), None if index else (places, values, array)
        if node.primitive.elementwise:
            total = build.elementwise("add", shaped, self._total(values))
        elif index is None:
            total = build.place(shaped, self._total(values), node.attributes["window"], add=True)
        elif found:
            total = found.written(array, values, add=True)
        else:
            total = build.scatter(shaped, index.node, self._total(values), node.attributes["axis"])
        if not statements:
            return self._updated(version, access, total, summed=summed)
        total = build.reshape(total, array.shape)
        return self._updated(version, access, scatter(total, statements), summed=summed, scattered=(total, statements))

    def _put(self, node: Node, version: _Version, index: Value, value: Value, guard: Batched | None) -> _Version:
        places, array, values = self._places(node, index), version.node, self._all(value)
        axis, shape, found = node.attributes["axis"], node.inputs[0].shape, as_slice(places, array.shape)
        # Of one step's values for the same place only the last has a gradient, so they are not what a read would give.
        may_repeat = not found and node.inputs[1].shape[axis] > 1
        if places.follows(places) or (guard and may_repeat):
            raise _Dependent
        if guard:
            values = self.apply("where", guard, Batched(values), self._old(node, version, index, places)).node
        if version.stored and version.stored[0].equals(places):
            array = version.stored[2]
        if found:
            written = found.written(array, values, add=False)
        elif guard and not form_of(self._all(index)).values.within(0, shape[axis] - 1):
            raise _Dependent  # a step that does not write could put an old value back, at an index that is clipped
        else:
            written = build.put(build.reshape(array, shape), merged(self._all(index), axis), merged(values, axis), axis)
        stored = None if may_repeat else (places, values, array)
        return self._updated(version, _Access(places, "write"), written, stored=stored)

    def _on_carry(self, node: Node, inputs: Sequence[Value], guard: Batched | None, is_increment: bool) -> Value:
        version, *others = inputs[::-1] if node.op == "add" and isinstance(inputs[1], _Version) else inputs
        if not isinstance(version, _Version) or not all(isinstance(x, Batched) for x in others) or not node.size:
            raise _Dependent
        index = others[0] if node.primitive.indexed else None
        if node.op == "reshape":
            return version
        if node.op in ("gather", "slice"):
            if is_increment:
                return Batched(build.zeros(node), False)
            places, is_stale = self._places(node, index), version is not self.latest[version.carry]
            self._accesses[version.carry].append(_Access(places, "read", is_stale))
            return self._old(node, version, index, places)
        adds = is_increment or node.op in ("add", "subtract", "scatter") or node.attributes.get("add")
        if adds and node.dtype != build.BOOL:
            self._fits(node.inputs[-1].size)
            return self._add(node, version, index, self._zeroed(guard, others[-1], node.inputs[-1]))
        if node.op == "put" and index:
            self._fits(node.inputs[-1].size)
            return self._put(node, version, index, others[-1], guard)
        raise _Dependent

    def _as_assigned(self, x: Value, like: Node) -> tuple[Batched, Batched]:
        if isinstance(x, _Version):
            if x.node is not self._first[x.carry] or x.node.shape != like.shape:
                raise _Dependent
            return _flag(False), Batched(build.zeros(like), False)
        return (_flag(True), x) if isinstance(x, Batched) else x[1:]

    def chosen(self, condition: Batched, a: Value, b: Value, like: Node) -> Value:
        if a is b:
            return a
        if isinstance(a, Batched) and isinstance(b, Batched):
            self._fits(like.size)
            return self.apply("where", condition, a, b)
        carry, *others = {x.carry for x in (a, b) if not isinstance(x, Batched)}
        if others:
            raise _Dependent
        self._fits(like.size)
        pairs = zip(self._as_assigned(a, like), self._as_assigned(b, like))
        return _Assigned(carry, *(self.apply("where", condition, *pair) for pair in pairs))

    def _branches(self, node: Node, inputs: Sequence[Value], guard: Batched | None) -> list[Value]:
        (condition, *inputs), sides, ends = inputs, list[list[Value]](), list[list[_Version]]()
        if not isinstance(condition, Batched) or sum(map(_work, bodies_of(node).values())) > _MOST_GUARDED:
            raise _Dependent
        entry = list(self.latest)
        for name, own in (("if_true", condition), ("if_false", self.apply("invert", condition))):
            # The other side has left a carry as it was, for the steps that take this one.
            given = [self.latest[x.carry] if isinstance(x, _Version) and x is entry[x.carry] else x for x in inputs]
            sides.append(
                self.run(node.attributes[name], given, self.apply("bitwise_and", guard, own) if guard else own)
            )
            ends.append(list(self.latest))
        return [
            b
            if isinstance(b, _Version) and a is ends[0][b.carry] and b is ends[1][b.carry]
            else self.chosen(condition, a, b, like)
            for a, b, like in zip(*sides, node.attributes["if_true"].results)
        ]

    def _batched(self, node: Node, inputs: Sequence[Batched]) -> Any:
        if not any(x.varies for x in inputs):
            new = Node(node.op, tuple([x.node for x in inputs]), node.shape, node.dtype, node.attributes)
            return [Batched(x, False) for x in build.items(new)] if node.primitive.several else Batched(new, False)
        self._fits(node.size)
        if (found := node.primitive.batch(node, self._count, inputs)) is None:
            raise _Dependent
        return Batched(found) if isinstance(found, Node) else found

    def _inner_loop(self, node: Node, inputs: Sequence[Value]) -> Any:
        body, length = node.attributes["body"], node.attributes["length"]
        used = set(body.nodes if length else body.parameters)
        given = [
            x if y in used else Batched(build.zeros(z), False) for x, y, z in zip(inputs, body.parameters, node.inputs)
        ]
        if not all(isinstance(x, Batched) for x in given):
            raise _Dependent
        outputs = self._batched(node, [x for x in given if isinstance(x, Batched)])
        self._fits(length * max([y.size for y, x in zip(body.results, outputs) if x.varies], default=0))
        return outputs

    def _value(self, node: Node, inputs: list[Any], guard: Batched | None, is_increment: bool) -> Any:
        if node.op == "item":
            return inputs[0][node.attributes["index"]]
        if node.op == "cond":
            return self._branches(node, inputs, guard)
        _require_harmless(node, guard is not None)
        if node.primitive.control:
            return self._inner_loop(node, inputs)
        if node.op == "where" and isinstance(inputs[0], Batched) and not _operands(node)[0].shape:
            return self.chosen(inputs[0], inputs[1], inputs[2], node)
        if not all(isinstance(x, Batched) for x in inputs):
            return self._on_carry(node, inputs, guard, is_increment)
        if node.op == "check":
            failed = self.apply("bitwise_and", guard, inputs[0]) if guard else inputs[0]
            return self._checks.append((node, self._all(failed), self._all(inputs[1])))
        if node.op == "gather" and node.size and inputs[1].varies and not inputs[0].varies:
            self._fits(node.size)
            array = _unshaped(inputs[0].node, self._start)  # a tape may ask for the gradient of an older one
            return self._gathered(node, array, inputs[1], self._places(node, inputs[1]))
        return self._batched(node, inputs)

    def run(self, body: Body, inputs: Sequence[Value], guard: Batched | None) -> list[Value]:
        found: dict[Node, Any] = dict(zip(body.parameters, inputs, strict=True))
        increments = _increments(body)
        for node in body.nodes:
            if node not in found:
                building.line = node.line or building.line
                found[node] = self._value(node, [found[x] for x in _operands(node)], guard, node in increments)
        return [found[y] for y in body.results]

    def _last(self, carry: int, value: Value, guard: Batched | None) -> Node:
        """A carry's value after the loop."""
        accesses, first = self._accesses[carry], self._first[carry]
        if isinstance(value, _Version):
            pairs = itertools.combinations(accesses, 2)
            if value is not self.latest[carry] or any(a.would_overtake(b) for a, b in pairs):
                raise _Dependent
            return value.node
        if accesses or (isinstance(value, _Assigned) and value.carry != carry):
            raise _Dependent
        flags, values = self._as_assigned(value, first)
        if isinstance(value, Batched) and not guard:
            last = build.along((self._count, *first.shape), 0, Span(self._count - 1, 1))
            return build.reshape(build.slice_of(self._all(values), last), first.shape)
        flagged = self._all(self.apply("bitwise_and", guard, flags) if guard else flags)
        step = over_batch("max", build.elementwise("where", flagged, build.iota(self._count), _number(-1)))
        row = build.gather(self._all(values), build.broadcast(step, (1, *first.shape)), 0)
        return build.elementwise(
            "where", build.elementwise("less", step, _number(0)), first, build.reshape(row, first.shape)
        )

    def outputs(self, results: Sequence[Value], guard: Batched | None) -> list[Node]:
        """Of the loop. Its checks join the scope, and each fails only at the first step that fails any."""
        count = len(self._first)
        found = [*(self._last(i, x, guard) for i, x in enumerate(results[:count])), *map(self._all, results[count:])]
        numbers, never = build.iota(self._count), _number(self._count)
        steps = [over_batch("min", build.elementwise("where", failed, numbers, never)) for _, failed, _ in self._checks]
        first = functools.reduce(functools.partial(build.elementwise, "minimum"), steps, _number(self._count - 1))
        for (check, _, values), step in zip(self._checks, steps):
            reported = build.elementwise("where", build.elementwise("equal", numbers, step), values, _number(0))
            require(check.with_inputs((build.elementwise("equal", step, first), over_batch("sum", reported))))
        return found


def _number(value: Size) -> Node:
    return build.constant(value, build.INDEX)


def is_counted(x: Node) -> bool:
    """Whether an integer follows from the indices of loops alone."""
    return all(term.node and INDEX_OF_LOOP in term.node.memo for term in form_of(x).terms)


def _positions(first: int, length: Size | Node, origin: Node | None) -> tuple[Node, Node | None]:
    """The positions to take, and which of them are the loop's own, if its length is traced.

    Such a loop must get about half of them on average, as one does whose bounds are the indices of outer loops.
    """
    if not isinstance(length, Node):
        return build.elementwise("add", build.iota(length - first), _number(first)), None
    own, shift = form_of(length), form_of(origin) if origin else Form(0)
    if own.plus(shift).values.high - shift.values.low > 2 * own.values.high:
        origin, shift = None, Form(0)
    count = own.plus(shift).values.high - shift.values.low
    if not all(map(is_counted, (length, origin or length))) or not _FEWEST_MASKED <= count <= MOST_ELEMENTS:
        raise _Dependent
    positions = build.elementwise("add", build.iota(count), _number(shift.values.low))
    positions = build.elementwise("subtract", positions, origin) if origin else positions
    inside = build.elementwise("less", positions, length)
    if origin or first:
        inside = build.elementwise("bitwise_and", inside, build.elementwise("less_equal", _number(first), positions))
    return positions, inside


def _at_once(shape: bodies.Outline, init: Nodes, first: int, length: Size | Node, origin: Node | None) -> list[Node]:
    positions, inside = _positions(first, length, origin)
    (body,), others = shape.closed()
    steps = _Steps(positions.size, init, max([MOST_ELEMENTS, *(4 * x.size for x in (*init, *others))]))
    guard = Batched(inside) if inside else None
    changing = [x is not y for x, y in zip(body.parameters[: len(init)], body.results)]
    carries = [version if changes else Batched(version.node, False) for version, changes in zip(steps.latest, changing)]
    results = steps.run(body, [*carries, Batched(positions), *(Batched(x, False) for x in others)], guard)
    results[: len(init)] = [y if changes else x for x, y, changes in zip(steps.latest, results, changing)]
    return steps.outputs(results, guard)


def at_once(
    step: bodies.Traced, parameters: Nodes, init: Nodes, first: int, length: Size | Node, origin: Node | None
) -> list[Node] | None:
    """The last carries and the stacked values of a loop from position `first` on, or None if it has to stay a loop.

    The step takes the carries and then its position. Indices are most likely to count from `origin` plus that.
    """
    if step.writes or (not isinstance(length, Node) and length - first < 2):
        return None
    try:
        with setting(building, line=building.line):
            return replayed(_at_once, bodies.outline(parameters, {}, (step, step.results)), init, first, length, origin)
    except _Dependent:
        return None
