"""The form of an optimizer's `state_dict`, which every later release must read. docs/optimizers.md lists the keys.

All that is not an array is JSON text in the entry "layout". That also names every other entry with its shape and dtype,
so a state can be checked whole before the optimizer has met a variable or made a slot.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.node import describe
from jitgrad.optim.state import Entry
from jitgrad.trace.inputs import host_array, supported

VERSION = 1


class SavedGroup(NamedTuple):
    """A parameter group, with the number of its variables."""

    size: int
    rate: float
    options: dict[str, Any]


class Saved(NamedTuple):
    """All that a `state_dict` holds."""

    kind: str
    options: dict[str, Any]
    groups: list[SavedGroup]
    entries: list[Entry]
    position: int
    pending: int
    attributes: dict[str, np.ndarray]  # the Variables that a subclass holds itself


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def storable(options: dict[str, Any]) -> dict[str, Any]:
    """The options that are data. A schedule is code, and its absence must not remove one on loading."""
    return {name: x for name, x in options.items() if name != "schedule" and _is_plain(x)}


def _form(array: Any) -> dict[str, Any]:
    return {"shape": array.shape, "dtype": array.dtype.name}


def encoded(saved: Saved) -> dict[str, np.ndarray]:
    """The flat dict of arrays."""
    layout = {
        "version": VERSION,
        "kind": saved.kind,
        "options": saved.options,
        "groups": [{"size": group.size, "options": group.options} for group in saved.groups],
        "variables": [
            {
                **_form(entry),
                **({"name": entry.name} if entry.name else {}),
                "checksum": entry.checksum,
                "slots": {name: _form(x) for name, x in entry.slots.items()},
            }
            for entry in saved.entries
        ],
        "attributes": {name: _form(x) for name, x in saved.attributes.items()},
    }
    return {
        **{f"state.{entry.number}.{name}": x for entry in saved.entries for name, x in entry.slots.items()},
        **{f"param_groups.{i}.lr": np.array(group.rate) for i, group in enumerate(saved.groups)},
        **{f"attributes.{name}": x for name, x in saved.attributes.items()},
        "steps": np.array([entry.updates for entry in saved.entries], np.int64),
        "schedule.position": np.array(saved.position, np.int64),
        "accumulation.batches": np.array(saved.pending, np.int64),
        "accumulation.gradients": np.array([entry.arrivals for entry in saved.entries], np.int64),
        "layout": np.frombuffer(json.dumps(layout, sort_keys=True).encode(), np.uint8).copy(),
    }


class _Unfit(Exception):
    """An entry is not what the layout says."""


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _with_tuples(value) for name, value in options.items()}


def _decoded(left: dict[str, Any]) -> Saved:
    def pop(key: str) -> np.ndarray:
        if key not in left:
            raise _Unfit(f"the optimizer's state is missing the key {key!r}")
        try:
            return host_array(left.pop(key))
        except (TypeError, ValueError):
            raise _Unfit(f"{key!r} is not an array of numbers") from None

    def take(key: str, shape: Any = (), dtype: str = "int64") -> np.ndarray:
        array, expected = pop(key), (tuple(shape), np.dtype(dtype))
        if (array.shape, supported(array.dtype)) != expected:
            found = describe(array.shape, array.dtype)
            raise _Unfit(f"{key!r} has the shape and dtype {found}, not {describe(*expected)}")
        return array.astype(dtype)

    layout = json.loads(pop("layout").tobytes())
    if layout["version"] != VERSION:
        raise _Unfit(f"the optimizer's state has version {layout['version']}: upgrade jitgrad to load it")
    updates, arrivals = (take(key, [len(layout["variables"])]).tolist() for key in ("steps", "accumulation.gradients"))
    entries = []
    for i, x in enumerate(layout["variables"]):
        slots = {name: take(f"state.{i}.{name}", **form) for name, form in x["slots"].items()}
        shape, dtype, name = tuple(x["shape"]), np.dtype(x["dtype"]), str(x.get("name", ""))
        entries.append(Entry(i, shape, dtype, x["checksum"], slots, updates[i], arrivals[i], name))
    groups = [
        SavedGroup(x["size"], float(take(f"param_groups.{i}.lr", dtype="float64")), _options(x["options"]))
        for i, x in enumerate(layout["groups"])
    ]
    attributes = {name: take(f"attributes.{name}", **form) for name, form in layout["attributes"].items()}
    position, pending = int(take("schedule.position")), int(take("accumulation.batches"))
    if left:
        raise _Unfit(f"the optimizer's state has the unexpected key {next(iter(left))!r}")
    return Saved(layout["kind"], _options(layout["options"]), groups, entries, position, pending, attributes)


def decoded(state: Mapping[str, Any]) -> Saved:
    """The contents of a state, in arrays of their own, once every entry has been checked."""
    if not isinstance(state, Mapping):
        raise error(TypeError, f"load_state_dict needs a dict from state_dict(), not {type(state).__name__}")
    try:
        return _decoded(dict(state))
    except _Unfit as unfit:
        raise error(ValueError, str(unfit)) from None
    except (AttributeError, LookupError, TypeError, ValueError) as failure:
        raise error(ValueError, "the entry 'layout' of the optimizer's state is damaged") from failure
