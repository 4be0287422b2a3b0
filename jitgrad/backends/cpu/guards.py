"""Guards as the rows that the native entry checks on every call.

A call into CPython costs about ten times what reading a word does, so a guard reads the object's own memory where it
can. Up to Python 3.12 a dict has a version that every change advances, and one word then stands for all its guards.
Without one, each entry is looked for where it was, which saves hashing it and searching its owner's classes.
"""

import collections
import ctypes
import gc
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitgrad.backends.cpu import blocks
from jitgrad.backends.cpu.blocks import WORD, GuardRow
from jitgrad.trace.guards import Guard
from jitgrad.trace.journal import MISSING

_FIELDS = object.__basicsize__  # where a cell's contents, a list's length and a dict's length are
_VERSION = _FIELDS + WORD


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


def _offset(probe: Any, value: Any) -> int:
    """Where objects of one type keep a pointer."""
    return next(at for at in range(0, type(probe).__basicsize__, WORD) if _word(id(probe) + at) == id(value))


def _offsets() -> dict[tuple[type, str], int]:
    def probe(x: int = 0, *, y: int = 0) -> None: ...

    found = {
        (types.FunctionType, x): _offset(probe, getattr(probe, x))
        for x in ("__code__", "__defaults__", "__kwdefaults__")
    }
    return found | {(type, "__mro__"): _offset(Guard, Guard.__mro__), (types.CellType, "cell_contents"): _FIELDS}


_OFFSETS = _offsets()
_dict_pointer = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


def _dict_of(guard: Guard) -> tuple[dict[Any, Any], int] | None:
    """The dict that alone decides a guard, and the address of its owner's pointer to it if that can change."""
    owner = guard.owner
    if guard.kind in ("item", "length", "elements"):
        is_plain = type(owner) is dict or (isinstance(owner, dict) and not isinstance(owner, collections.OrderedDict))
        return (owner, 0) if is_plain else None
    if guard.kind != "attribute":
        return None
    if isinstance(owner, type | types.ModuleType):
        return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner), 0
    own, pointer = vars(owner), _dict_pointer(owner)
    is_plain = type(own) is dict and pointer and _word(pointer) == id(own) and not isinstance(owner, threading.local)
    return (own, pointer) if is_plain else None


def _pointer(kept: blocks.Words, value: Any) -> int:
    return 0 if value is MISSING else kept.object(value)


def _pointers(kept: blocks.Words, values: Sequence[Any]) -> int:
    return kept.object(values) + tuple.__basicsize__


def _layout(array: np.ndarray) -> list[GuardRow]:
    """The pointer to the shape comes first, as it may be freed. The strides follow the shape."""
    rank, shape, dtype = (id(array) + _FIELDS + WORD * i for i in (1, 2, 5))
    places = [rank, shape, dtype, *(_word(shape) + WORD * i for i in range(2 * array.ndim))]
    return [GuardRow(blocks.SAME_WORD, x, 0, _word(x)) for x in places]


def _alone(kept: blocks.Words, guard: Guard) -> list[GuardRow]:
    kind, owner, key, expected = guard
    address, is_list = kept.object(owner), type(owner) is list
    kept.object(guard)
    if kind == "bytes":
        if (len(expected), key % WORD) == (WORD, 0):
            return [GuardRow(blocks.SAME_WORD, key, 0, int.from_bytes(expected, sys.byteorder, signed=True))]
        return [GuardRow(blocks.SAME_BYTES, key, len(expected), kept.data(np.frombuffer(expected, np.uint8)))]
    if kind == "layout" and guard.holds():
        return _layout(owner)
    if kind == "length":
        form, place = (blocks.SAME_WORD, address + _FIELDS) if is_list else (blocks.SAME_LENGTH, address)
        return [GuardRow(form, place, 0, expected)]
    if is_list and kind == "elements":
        return [GuardRow(blocks.SAME_ELEMENTS, address, len(expected), _pointers(kept, expected))]
    if is_list and kind == "item":
        return [GuardRow(blocks.SAME_ELEMENT, address, key, _pointer(kept, expected))]
    offset = (
        _FIELDS - WORD if key == "__class__" else _OFFSETS.get((type if isinstance(owner, type) else type(owner), key))
    )
    if kind == "field" and offset:
        return [GuardRow(blocks.SAME_WORD, address + offset, 0, _pointer(kept, expected))]
    if kind == "field" and expected is not MISSING:
        return [GuardRow(blocks.SAME_ATTRIBUTE, address, kept.object(key), id(expected))]
    return [GuardRow(blocks.PASSES, kept.object(lambda: bool(guard.holds())), 0, id(True))]


def _in_dict(kept: blocks.Words, own: dict[Any, Any], guards: Sequence[Guard]) -> list[GuardRow]:
    """The rows of guards that one dict decides."""
    address, room = kept.object(own), kept.data(np.zeros(3, np.int64))
    entries = {key: (position, key) for position, key in enumerate(dict.keys(own))}  # its own key, not an equal one
    rows = []
    for guard in guards:
        kept.object(guard)
        if guard.kind == "length":
            rows.append(GuardRow(blocks.SAME_WORD, address + _FIELDS, 0, guard.expected))
        elif guard.kind == "elements":
            rows.append(
                GuardRow(blocks.SAME_KEYS, address, len(guard.expected), _pointers(kept, guard.expected), 0, room)
            )
        else:
            position, key = entries.get(guard.key, (0, guard.key))
            form = blocks.SAME_ITEM if guard.expected is MISSING else blocks.SAME_ENTRY
            rows.append(GuardRow(form, address, kept.object(key), _pointer(kept, guard.expected), position, room))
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
