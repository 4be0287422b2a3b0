"""What an optimizer remembers from one step to the next."""

import collections
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.node import Shape, describe
from jitgrad.trace.scope import entered
from jitgrad.trace.variable import Variable


def _kept(value: Any) -> Variable:
    return Variable(value, trainable=False)


def _made_once(value: Any) -> Variable:
    """State that its first use makes. A trace need not run again to see that later uses find it."""
    with entered(None):
        return _kept(value)


def _stored(variable: Variable) -> np.ndarray:
    """The value that the next step starts from. Unlike `numpy()`, it can be read while that step is traced."""
    return variable._storage.read()


def _checksum(variable: Variable) -> int:
    return zlib.crc32(_stored(variable).reshape(-1).view(np.uint8).data)


class Counters:
    """A count for each variable. Variables that have always advanced together share one, and so all work done on it.

    A compiled step is right only for the sharing that it was traced with. It guards `revision`, whose one item is
    replaced when the sharing changes.
    """

    def __init__(self, revision: list[object], revise_on_growth: bool) -> None:
        self._revision, self._revise_on_growth = revision, revise_on_growth
        self._counters: dict[Variable, Variable] = {}
        self._sharers: collections.Counter[Variable] = collections.Counter()
        self._due: dict[Variable, None] = {}

    def get(self, variable: Variable) -> Variable | None:
        """The variable's counter, if it has one."""
        return self._counters.get(variable)

    def value(self, variable: Variable) -> int:
        """The count that the next step starts from."""
        return int(_stored(self._counters[variable])) if variable in self._counters else 0

    def _sharing(self, variables: Iterable[Variable]) -> dict[Variable | None, list[Variable]]:
        found = collections.defaultdict(list)
        for variable in variables:
            found[self._counters.get(variable)].append(variable)
        return found

    def _separate(self, variables: list[Variable], value: int) -> Variable:
        """Gives variables that share a counter, or have none, a new one."""
        old = self._counters.get(variables[0])
        new = (_made_once if old is None and not self._revise_on_growth else _kept)(float(value))
        if old is not None:
            self._sharers[old] -= len(variables)
        if old is not None or self._revise_on_growth:
            self._revision[0] = object()
        self._counters.update(dict.fromkeys(variables, new))
        self._sharers[new] = len(variables)
        return new

    def _exclusive(self, counter: Variable | None, variables: list[Variable]) -> Variable:
        if counter is None or self._sharers[counter] > len(variables):
            return self._separate(variables, self.value(variables[0]))
        return counter

    def advance(self, variables: Iterable[Variable]) -> None:
        """Adds one for these variables, which part from any others that shared their counter."""
        for counter, sharers in self._sharing(variables).items():
            own = self._exclusive(counter, sharers)
            own += 1

    def advance_on_demand(self, variables: Iterable[Variable]) -> None:
        """Has the next `advanced` advance these variables, so that a rule that never asks pays nothing."""
        self._due = dict.fromkeys(variables)

    def advanced(self, variable: Variable) -> Variable:
        """The variable's counter, after any advance that is due."""
        if variable in self._due:
            self.advance(self._due)
            self._due = {}
        if variable not in self._counters:
            raise error(ValueError, "count(variable) is for use inside update, with the variable being updated")
        return self._counters[variable]

    def restore(self, counts: Mapping[Variable, int]) -> None:
        """Sets the counts, keeping the sharing wherever they allow it."""
        for counter, sharers in self._sharing(counts).items():
            by_count = collections.defaultdict(list)
            for variable in sharers:
                by_count[counts[variable]].append(variable)
            for count, equal in by_count.items():
                if counter is not None and self._sharers[counter] == len(equal):
                    counter.assign(count)
                elif counter is not None or count:
                    self._separate(equal, count)


class Entry(NamedTuple):
    """A copy of the state of one variable."""

    number: int
    shape: Shape
    dtype: np.dtype
    checksum: int | None  # of the variable's value, if its place in a list does not identify it
    slots: dict[str, np.ndarray]
    updates: int
    arrivals: int
    name: str = ""  # of a listed variable, if a Module or a dict gave it one


class State:
    """Slots and counts. The variables are those listed, followed by any others in the order that steps met them."""

    def __init__(self, revision: list[object]) -> None:
        self.updates = Counters(revision, revise_on_growth=False)
        self.arrivals = Counters(revision, revise_on_growth=True)  # of gradients since the last update
        self.position = _kept(0)  # in the schedule
        self.pending = _kept(0)  # the number of batches accumulated since the last update
        self.norm = _kept(np.nan)
        self._revision = revision
        self._listed: dict[Variable, str] = {}  # with their names
        self._met: dict[Variable, None] = {}
        self._slots: dict[Variable, dict[str, Variable]] = collections.defaultdict(dict)
        self._initial: dict[Variable, Any] = {}  # the first value of each slot
        self._waiting: list[Entry] = []  # loaded for variables that no step has met yet

    def variables(self) -> list[Variable]:
        """All of them, in the order that numbers their entries."""
        return [*self._listed, *self._met]

    def names(self) -> list[str]:
        """Of the listed variables."""
        return list(self._listed.values())

    def lists(self, variables: Iterable[Variable]) -> bool:
        """Whether all of these are known by their place in a list."""
        return set(variables) <= self._listed.keys()

    def enlist(self, named: Iterable[tuple[Variable, str]]) -> None:
        """Adds variables that are known by their names, or else by their place in the list."""
        for variable, name in named:
            self._listed[variable] = min(name, self._listed.get(variable, name))
        self._met = {x: None for x in self._met if x not in self._listed}

    def meet(self, variables: Iterable[Variable]) -> None:
        """Takes note of the variables that a step updates, and hands them the state that was loaded for them."""
        new = [x for x in variables if x not in self._listed and x not in self._met]
        if new and self._waiting:
            entries, waiting = _by_value(new, self._waiting)
            if not (entries or self._met or self._listed):
                raise _unmatched()
            self._require_fit(entries)
            _require_certain(new, entries, waiting)
            self._install(entries)
            self._waiting = waiting
            new = [*entries, *new]
        self._met.update(dict.fromkeys(new))

    def slot(self, variable: Variable, name: str, like: Any, initial: Any) -> Variable:
        """The variable's slot of this name, which is made on first use."""
        slots = self._slots[variable]
        if name not in slots:
            slots[name] = _made_once(np.full(like.shape, initial, like.dtype))
        self._initial[slots[name]] = initial
        return slots[name]

    def named(self) -> Iterator[tuple[str, Variable, Variable | None]]:
        """Each Variable of the state, after its role and before the variable that it serves."""
        yield from ((name, getattr(self, name), None) for name in ("position", "pending", "norm"))
        for x in self.variables():
            yield from ((name, slot, x) for name, slot in self._slots.get(x, {}).items())
            yield from (("count", y, None) for y in (self.updates.get(x), self.arrivals.get(x)) if y is not None)

    def entries(self) -> list[Entry]:
        """Copies of the state of every variable, with any that is loaded and not yet handed out."""
        found = [
            Entry(
                number,
                x.shape,
                x.dtype,
                None if x in self._listed else _checksum(x),
                {name: slot.numpy() for name, slot in self._slots[x].items()},
                self.updates.value(x),
                self.arrivals.value(x),
                self._listed.get(x, ""),
            )
            for number, x in enumerate(self.variables())
        ]
        return found + [
            entry._replace(number=number, slots={name: x.copy() for name, x in entry.slots.items()})
            for number, entry in enumerate(self._waiting, len(found))
        ]

    def restore(self, saved: list[Entry]) -> None:
        """Replaces all slots and counts, in place, or raises and changes nothing."""
        listed = [entry for entry in saved if entry.checksum is None]
        others = [entry for entry in saved if entry.checksum is not None]
        if self._listed and not listed:  # saved by an optimizer that was given no list
            entries, waiting = _by_value(self.variables(), others)
            if waiting:
                raise _unmatched()
        elif len(listed) == len(self._listed):
            entries, waiting = _matched(list(self._met), others)
            entries = dict(zip(self._listed, _by_name(self.names(), listed))) | entries
        else:
            raise error(ValueError, f"the state lists {len(listed)} variables, and this optimizer {len(self._listed)}")
        self._require_fit(entries)
        blank = {x: Entry(0, x.shape, x.dtype, None, {}, 0, 0) for x in self.variables()}
        self._install(blank | entries)
        met = dict.fromkeys(x for x in (*entries, *self._met) if x in self._met)
        if any(a is not b for a, b in zip(met, self._met)):  # the order decides the last bit of the global norm
            self._met, self._revision[0] = met, object()
        self._waiting = waiting

    def _require_fit(self, entries: dict[Variable, Entry]) -> None:
        for variable, entry in entries.items():
            slots = self._slots[variable]
            pairs: list[tuple[str, Any, Any]] = [(next(iter(entry.slots), "*"), entry, variable)]
            pairs += [(name, value, slots[name]) for name, value in entry.slots.items() if name in slots]
            for name, saved, own in pairs:
                if (saved.shape, saved.dtype) != (own.shape, own.dtype):
                    both = f"{describe(saved.shape, saved.dtype)}, but here it is {describe(own.shape, own.dtype)}"
                    raise error(ValueError, f"'state.{entry.number}.{name}' was saved for shape {both}")

    def _install(self, entries: dict[Variable, Entry]) -> None:
        for variable, entry in entries.items():
            slots = self._slots[variable]
            for name, slot in list(slots.items()):
                if name in entry.slots or slot in self._initial:
                    slot.assign(entry.slots[name] if name in entry.slots else self._initial[slot])
                else:  # it comes from an earlier load, and no step has used it
                    del slots[name]
            slots.update({name: _kept(value) for name, value in entry.slots.items() if name not in slots})
        self.updates.restore({variable: entry.updates for variable, entry in entries.items()})
        self.arrivals.restore({variable: entry.arrivals for variable, entry in entries.items()})


_ADVICE = "give the optimizer its variables when saving and loading"


def _same_state(a: Entry, b: Entry) -> bool:
    same_counts = (a.updates, a.arrivals, a.slots.keys()) == (b.updates, b.arrivals, b.slots.keys())
    return same_counts and all(np.array_equal(x, b.slots[name], equal_nan=True) for name, x in a.slots.items())


def _require_certain(new: list[Variable], found: dict[Variable, Entry], left: list[Entry]) -> None:
    """State may rightly be left over, for a layer that is frozen now or that another step trains."""
    for x in new:
        rivals = [entry for entry in left if entry.shape == x.shape]
        if x not in found and rivals:
            doubt = "is new or has changed since the save"
        elif any(entry.checksum == found[x].checksum and not _same_state(entry, found[x]) for entry in rivals):
            doubt = "had the same value as another"
        else:
            continue
        raise error(
            ValueError, f"loaded state is matched by value, and a Variable of shape {x.shape} {doubt}: {_ADVICE}"
        )


def _unmatched() -> ValueError:
    advice = f"load the model's state first, or {_ADVICE}"
    return error(ValueError, f"the optimizer's state was saved for Variables of other values or shapes: {advice}")


def _by_name(names: list[str], saved: list[Entry]) -> list[Entry]:
    """The entries in the order of the names. Equal names keep their order, and so do entries with other names."""
    saved_names = [entry.name for entry in saved]
    if sorted(names) == sorted(saved_names):
        candidates: dict[str, collections.deque[Entry]] = collections.defaultdict(collections.deque)
        for entry in saved:
            candidates[entry.name].append(entry)
        return [candidates[name].popleft() for name in names]
    shared = set(names) & set(saved_names) - {""}
    for here, there in zip(*([x for x in dict.fromkeys(side) if x in shared] for side in (names, saved_names))):
        if here != there:
            found = f"the state has other names than this optimizer's Variables, and has {there!r} before {here!r}"
            raise error(ValueError, f"{found}: list the Variables in the order that they were saved in")
    return saved


def _by_value(variables: list[Variable], saved: list[Entry]) -> tuple[dict[Variable, Entry], list[Entry]]:
    """The entry of each variable that has one, in the saved order, and the entries left over.

    A resumed run may meet its variables in another order, as when a layer was unfrozen on the way, so those that were
    not listed are known by their values.
    """
    candidates: dict[Any, collections.deque[Variable]] = collections.defaultdict(collections.deque)
    for variable in variables if saved else ():
        candidates[variable.shape, _checksum(variable)].append(variable)
    found, left = {}, []
    for entry in saved:
        if equal := candidates[entry.shape, entry.checksum]:
            found[equal.popleft()] = entry
        else:
            left.append(entry)
    return found, left


def _matched(variables: list[Variable], saved: list[Entry]) -> tuple[dict[Variable, Entry], list[Entry]]:
    """As `_by_value`. The model may be loaded next, so the order decides if it is complete and contradicts no value."""
    found, left = _by_value(variables, saved)
    if not left or len(found) == len(variables):
        return found, left
    in_order = dict(zip(variables, saved))
    if len(variables) != len(saved) or any(in_order[variable] is not entry for variable, entry in found.items()):
        raise _unmatched()
    return in_order, []
