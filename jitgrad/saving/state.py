"""Reads the values out of a nest of stateful objects, and puts them back, all or none."""

import copy
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.nn.module import Module
from jitgrad.optim.optimizer import Optimizer
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable

Place = tuple[Any, ...]  # the keys that lead to a part of a nest


def spelled(place: Place) -> str:
    """A place as Python writes it."""
    return "state" + "".join(f"[{key!r}]" for key in place)


def _has(value: Any, method: str) -> bool:
    """Unlike `hasattr`, this is not misled by a dict that offers its items as attributes."""
    return callable(getattr(type(value), method, None) or getattr(value, "__dict__", {}).get(method))


def require_untraced(action: str) -> None:
    """Raises inside a recording, where Variables have no values to read or replace."""
    if active.scope:
        raise error(TraceError, f"{action} inside jit, grad or a tape: do it outside")


def snapshot(nest: Any) -> Any:
    """The nest with each Variable as an array, and each object that has `state_dict()` as that."""
    require_untraced("state cannot be saved")
    if isinstance(nest, Variable):
        return nest.numpy()
    if _has(nest, "state_dict"):
        return snapshot(nest.state_dict())
    if isinstance(nest, Mapping):
        return {key: snapshot(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(map(snapshot, nest))
    return nest


def keys_of(nest: Any) -> Container[Any]:
    """The keys under which a nest takes its values."""
    if isinstance(nest, Module):
        return nest._state()
    if _has(nest, "state_dict"):
        return set(nest.state_dict())
    return nest if isinstance(nest, Mapping) else ()


def _targets(nest: Any, values: Any, place: Place, source: str) -> Iterator[tuple[Any, Any, Place]]:
    """Each stateful object of the nest, with its saved value and its place."""
    if isinstance(nest, Variable) or _has(nest, "load_state_dict"):
        yield nest, values, place
    elif isinstance(nest, Mapping):
        for key, part in nest.items():
            if not isinstance(values, dict) or key not in values:
                raise error(ValueError, f"{source} has no {spelled((*place, key))}")
            yield from _targets(part, values[key], (*place, key), source)
    elif isinstance(nest, list | tuple) and not _is_plain(nest):
        if not isinstance(values, list | tuple) or len(values) != len(nest):
            raise error(ValueError, f"in {source}, {spelled(place)} is not a sequence of {len(nest)} items")
        for i, (part, value) in enumerate(zip(nest, values)):
            yield from _targets(part, value, (*place, i), source)
    elif not _is_plain(nest):
        advice = "use Variables or objects with load_state_dict(), and take other values from the result"
        raise error(TypeError, f"cannot load into {spelled(place)}, of type {type(nest).__name__}: {advice}")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.generic)


def _is_checkable(target: Any) -> bool:
    """Whether all that could make it refuse its value is known before anything changes."""
    method = None if isinstance(target, Variable) else getattr(target.load_state_dict, "__func__", target)
    return method is None or method is Module.load_state_dict


def _assignments(target: Any, value: Any) -> dict[Variable, Any]:
    """Raises if the value does not fit. An object that is not checkable has none."""
    if not isinstance(target, Variable):
        if isinstance(value, np.ndarray):
            raise error(TypeError, "expected a state_dict, but an array was saved")
        return target._checked_state(value)[0] if _is_checkable(target) else {}
    if np.shape(value) != target.shape:
        raise error(ValueError, f"the saved shape is {np.shape(value)}, but the Variable's is {target.shape}")
    return {target: target._assignable(value.astype(np.float32) if getattr(value, "dtype", 0) == np.float16 else value)}


def _assign(target: Any, value: Any) -> None:
    _assign_all(_assignments(target, value))
    if not _is_checkable(target):
        target.load_state_dict(value)


def _assign_all(assignments: dict[Variable, Any]) -> None:
    """An interrupt is raised only once all are made, as no old value is kept."""
    try:
        for variable, value in assignments.items():
            variable.assign(value)
    except KeyboardInterrupt:
        _assign_all(assignments)
        raise


def restore(nest: Any, values: Any, source: str) -> None:
    """Gives the nest's objects their parts of `values`. If one refuses, all get back what they had."""
    require_untraced("state cannot be loaded")
    # An optimizer that was given no Variables knows them by their values, so those come first.
    targets = sorted(_targets(nest, values, (), source), key=lambda x: not isinstance(x[0], Variable | Module))
    if not targets:
        raise error(TypeError, "there is nothing to load into: give Variables or objects with load_state_dict()")
    earlier: list[tuple[Any, Any]] = []
    assignments: dict[Variable, Any] = {}
    # Weights alone are checked first, and so need no copy to go back to.
    is_checkable = all(_is_checkable(target) for target, _, _ in targets)
    try:
        for target, value, place in targets:
            where = spelled(place)
            if is_checkable:
                assignments |= _assignments(target, value)
                continue
            held = snapshot(target)
            # Another library's state_dict may share memory with its object.
            earlier.append((target, held if isinstance(target, Variable | Module | Optimizer) else copy.deepcopy(held)))
            _assign(target, value)
    except BaseException as failure:
        for target, value in reversed(earlier):
            _assign(target, value)
        failure.add_note(f"while loading {where} from {source}; nothing was changed")
        raise
    _assign_all(assignments)
