"""Guards as the rows that the native entry checks on every call.

A call into CPython costs about ten times what reading a word does, so a guard reads the object's own memory where it
can. Up to Python 3.12 a dict has a version that every change advances, and one word then stands for all its guards.
Without one, each entry is looked for where it was, which saves hashing it and searching its owner's classes.
"""

import ctypes
import gc
import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.blocks import WORD, GuardRow
from jitgrad.trace.guards import Guard

_FIELDS = object.__basicsize__  # where a cell's contents, a list's length and a dict's length are
_VERSION = _FIELDS + WORD
_MISSING = object()


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _dicts_have_versions() -> bool:
    if sys.version_info >= (3, 13):  # attributes may be stored without a word to the dict
        return False
    probe = {0: 0}
    before = _word(id(probe) + _VERSION)
    probe[0] = 1
    return _word(id(probe) + _VERSION) > before


_VERSIONED = _dicts_have_versions()


def _dict_of(guard: Guard) -> tuple[dict[Any, Any], int] | None:
    """The plain dict that alone decides a guard, and the address of its owner's pointer to it if that can change."""
    owner, name = guard.owner, guard.key
    if guard.kind in ("item", "length"):
        return (owner, 0) if type(owner) is dict else None
    if guard.kind != "attribute" or not hasattr(owner, "__dict__"):
        return None
    if isinstance(owner, type):
        own, pointer = gc.get_referents(vars(owner))[0], 0
        if hasattr(type(owner), name) and name != "__call__":
            return None
    elif type(owner).__getattribute__ in (object.__getattribute__, types.ModuleType.__getattribute__):
        find = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))
        own, pointer = vars(owner), find(owner)
        if not pointer or _word(pointer) != id(own) or inspect.getattr_static(owner, name, None) is not guard.expected:
            return None
    else:
        return None
    return (own, pointer) if type(own) is dict and own.get(name, _MISSING) is guard.expected else None


def _alone(kept: blocks.Words, guard: Guard) -> list[GuardRow]:
    if guard.kind == "bytes":
        start, (pieces, length) = kept.data(guard.owner), guard.owner.shape
        if (pieces, length, start % WORD) == (1, WORD, 0):
            return [GuardRow(blocks.SAME_WORD, start, 0, _word(guard.expected.ctypes.data))]
        copy, step = kept.data(guard.expected), guard.owner.strides[0]
        return [GuardRow(blocks.SAME_BYTES, start + i * step, length, copy + i * length) for i in range(pieces)]
    owner, is_list = kept.object(guard.owner), type(guard.owner) is list
    if guard.kind == "length":
        form, place = (blocks.SAME_WORD, owner + _FIELDS) if is_list else (blocks.SAME_LENGTH, owner)
        return [GuardRow(form, place, 0, guard.expected)]
    expected = kept.object(guard.expected)
    if isinstance(guard.owner, types.CellType):
        return [GuardRow(blocks.SAME_WORD, owner + _FIELDS, 0, expected)]
    if is_list:
        return [GuardRow(blocks.SAME_ELEMENT, owner, guard.key, expected)]
    form = blocks.SAME_ATTRIBUTE if guard.kind == "attribute" else blocks.SAME_ITEM
    return [GuardRow(form, owner, kept.object(guard.key), expected)]


def _in_dict(kept: blocks.Words, own: dict[Any, Any], guards: Sequence[Guard]) -> list[GuardRow]:
    """The rows of guards that one dict decides."""
    address, room = kept.object(own), kept.data(np.zeros(3, np.int64))
    entries = {key: (position, key) for position, key in enumerate(own)}  # the dict's own key, not an equal one
    rows = []
    for guard in guards:
        kept.object(guard.owner)
        if guard.kind == "length":
            rows.append(GuardRow(blocks.SAME_WORD, address + _FIELDS, 0, guard.expected))
        else:
            position, key = entries.get(guard.key, (0, guard.key))
            key, expected = kept.object(key), kept.object(guard.expected)
            rows.append(GuardRow(blocks.SAME_ENTRY, address, key, expected, position, room))
    if not _VERSIONED:
        return rows
    version, span = address + _VERSION, len(rows) + 1
    return [GuardRow(blocks.SKIP, version, span, -1), *rows, GuardRow(blocks.NOTE, version, span, 0)]


def guard_rows(kept: blocks.Words, guards: Sequence[Guard]) -> list[GuardRow]:
    """Rows that pass only while all the guards hold. `kept` keeps alive what they point to."""
    rows: list[GuardRow] = []
    groups: dict[int, tuple[dict[Any, Any], list[Guard]]] = {}
    pointers: dict[int, int] = {}
    for guard in guards:
        if found := _dict_of(guard):
            own, pointer = found
            groups.setdefault(id(own), (own, []))[1].append(guard)
            pointers[pointer] = id(own)
        else:
            rows += _alone(kept, guard)
    rows += [GuardRow(blocks.SAME_WORD, pointer, 0, own) for pointer, own in pointers.items() if pointer]
    return rows + [row for group in groups.values() for row in _in_dict(kept, *group)]
