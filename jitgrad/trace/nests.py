"""Nests: values in tuples, lists, dicts, deques and records, which are dataclasses, namespaces and `UserDict`s.
A SciPy sparse matrix is a nest too, with its stored values as the one leaf.

A nest is taken apart into its leaves and a `Structure` that puts them together again. The walk is plain Python, since a
library in C++ that calls back into Python aborts the process if the interpreter stops a daemon thread inside it.
"""

import collections
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from jitgrad.errors import TraceError, error
from jitgrad.memo import Memo
from jitgrad.trace.libraries import load_forms

SEQUENCE, MAPPING, RECORD, SPARSE = "sequence", "mapping", "record", "sparse"


class Sparse(NamedTuple):
    """Takes a sparse matrix apart into its pattern and its stored values, and makes one from those."""

    split: Callable[[Any], tuple[Any, Any]]
    join: Callable[[Any, Any], Any]


SPARSE_KINDS: dict[type, Sparse] = {}  # which the forms of `scipy.sparse` fill


def _category(kind: Any) -> str | None:
    """The sort of container that a type is, if it is one. None is an empty sequence."""
    has_fields = issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_sequence_fields"))
    if has_fields or kind in (tuple, list, collections.deque, types.NoneType):
        return SEQUENCE
    if kind in (dict, collections.OrderedDict, collections.defaultdict):
        return MAPPING
    if str(kind.__module__).startswith("scipy.sparse."):
        load_forms(kind.__module__)
    if kind in SPARSE_KINDS:
        return SPARSE
    is_record = hasattr(kind, "__dataclass_fields__") or kind is types.SimpleNamespace
    return RECORD if is_record or issubclass(kind, collections.UserDict) else None


CATEGORIES = Memo(_category, most=512)


def is_record(value: Any) -> bool:
    return CATEGORIES[type(value)] is RECORD


class _Alignments:
    """Stands for the tokens' places in the text, which each `BatchEncoding` of a tokenizer has anew.

    As a leaf they would select a trace for every batch. Code that uses them is refused, and so gets the object itself.
    """

    def _refuse(self, *args: Any) -> NoReturn:
        raise error(TraceError, "a BatchEncoding that was traced has only its arrays: ask the original about the text")

    __getitem__ = __iter__ = __len__ = _refuse


_ALIGNMENTS = _Alignments()


def _has_alignments(record: Any) -> bool:
    return isinstance(record, collections.UserDict) and vars(record).get("_encodings") is not None


def members(value: Any) -> dict[Any, Any]:
    """What a container holds, by key, position or name, in its own order."""
    if not is_record(value):
        return value if isinstance(value, dict) else dict(enumerate(() if value is None else value))
    if _has_alignments(value):
        return vars(value) | {"_encodings": _ALIGNMENTS}
    declared = [x.name for x in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {name: getattr(value, name) for name in declared if hasattr(value, name)} | getattr(value, "__dict__", {})


class Structure:
    """A nest without its leaves. `keys` and `children` are in the order of the leaves."""

    order: Sequence[Any] | None = None  # a dict's own, if `keys` are in another
    # A defaultdict's factory, a deque's greatest length, a sparse matrix's pattern, or whether `vars` lists a record.
    setting: Any = None
    spelling: str | None = None  # tells apart equal keys, such as 1, 1.0 and True

    def __init__(self, kind: Any, keys: Sequence[Any], children: Sequence["Structure"], num_leaves: int) -> None:
        self.kind, self.keys, self.children, self.num_leaves = kind, keys, children, num_leaves

    def _identity(self) -> tuple[Any, ...]:
        return self.kind, self.keys, self.setting, self.spelling, *self.children

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.kind, self.keys, *self.children))

    def __repr__(self) -> str:
        if self.kind in (None, types.NoneType):
            return "None" if self.kind else "*"
        if CATEGORIES[self.kind] is SPARSE:
            return f"<{self.setting}>"
        if self.kind in (tuple, list, dict):
            return repr(self.container(list(self.children)))
        return f"{self.kind.__name__}({dict(zip(self.keys, self.children))})"

    def is_leaf(self) -> bool:
        return self.kind is None

    def paths(self) -> list[tuple[Any, ...]]:
        """The keys that lead to each leaf."""
        if self.kind is None:
            return [()]
        return [(key, *path) for key, child in zip(self.keys, self.children) for path in child.paths()]

    def container(self, values: list[Any]) -> Any:
        """The outermost container, around these values. No `__init__` of the user's is run: it may check or convert
        values, and a gradient need pass no such check."""
        kind = self.kind
        if kind is tuple or kind is list:
            return kind(values)
        if CATEGORIES[kind] is MAPPING:
            items = dict(zip(self.keys, values))
            items = dict.fromkeys(self.order) | items if self.order else items
            return kind(self.setting, items) if kind is collections.defaultdict else kind(items)
        if CATEGORIES[kind] is SPARSE:
            return SPARSE_KINDS[kind].join(self.setting, *values)
        if CATEGORIES[kind] is RECORD:
            record = kind.__new__(kind)
            for name, value in zip(self.keys, values):
                object.__setattr__(record, name, value)
            return record
        if issubclass(kind, tuple):
            return tuple.__new__(kind, values) if hasattr(kind, "_fields") else kind(values)
        return kind(values, self.setting) if kind is collections.deque else None

    def _filled(self, leaves: Iterator[Any]) -> Any:
        values = []
        for child in self.children:
            values.append(next(leaves) if child.kind is None else child._filled(leaves))
        return tuple(values) if self.kind is tuple else self.container(values)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The nest with these leaves."""
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"the structure {self} has {self.num_leaves} leaves, not {len(leaves)}")
        return leaves[0] if self.kind is None else self._filled(iter(leaves))

    def flatten_up_to(self, nest: Any) -> list[Any]:
        """What a nest has in the place of each leaf. Its dicts may be of any kind and order."""
        if self.kind is None:
            return [nest]
        kind: Any = type(nest)
        if CATEGORIES[kind] is SPARSE:
            leaves: list[Any] = []
            if take_apart(nest, leaves, is_record, False) != self:
                raise ValueError(f"this {kind.__name__} does not have the pattern of {self}")
            return leaves
        fits = kind is self.kind or CATEGORIES[kind] is CATEGORIES[self.kind] is MAPPING
        if not fits or (found := members(nest)).keys() != set(self.keys):
            raise ValueError(f"this {kind.__name__} does not have the structure {self}")
        return [x for key, child in zip(self.keys, self.children) for x in child.flatten_up_to(found[key])]


LEAF = Structure(None, (), (), 1)


def _by_type(key: Any) -> tuple[str, Any]:
    return f"{type(key).__module__}.{type(key).__qualname__}", key


def _sorted(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    for rank in (None, _by_type):
        try:
            return tuple(sorted(keys, key=rank))
        except TypeError:
            continue
    return keys


def flatten_containers(nest: Any) -> tuple[list[Any], Structure]:
    """Opens every list, even one of numbers, and no record or sparse matrix."""
    leaves: list[Any] = []
    return leaves, take_apart(nest, leaves, lambda x: type(x) is not list, False)


def take_apart(nest: Any, leaves: list[Any], is_leaf: Callable[[Any], bool], in_order: bool) -> Structure:
    """Appends the leaves, and returns the structure. `is_leaf` is asked of lists, records and sparse matrices.

    A dict's leaves come by sorted key, so that those of two nests line up whatever order each was written in. With
    `in_order` they come in the dict's own order, and structures are equal only if no function could tell them apart.
    """
    kind: Any = type(nest)
    sort = CATEGORIES[kind]
    if sort is None or ((kind is list or sort is RECORD or sort is SPARSE) and is_leaf(nest)):
        leaves.append(nest)
        return LEAF
    if sort is SPARSE:
        pattern, values = SPARSE_KINDS[kind].split(nest)
        leaves.append(values)
        structure = Structure(pattern.kind, ("data",), [LEAF], 1)
        structure.setting = pattern
        return structure
    children: list[Structure] = []
    start = len(leaves)
    if sort is SEQUENCE:
        values = () if nest is None else nest
        structure = Structure(kind, range(len(values)), children, 0)
    else:
        values = nest if sort is MAPPING else members(nest)
        structure = Structure(kind, order := tuple(values), children, 0)
        if in_order:
            structure.spelling = repr(order)
            if sort is RECORD:
                structure.setting = tuple(getattr(nest, "__dict__", ())) == order and not _has_alignments(nest)
        elif len(order) > 1 and (kind is dict or kind is collections.defaultdict) and (keys := _sorted(order)) != order:
            structure.keys, structure.order = keys, order
        values = map(values.__getitem__, structure.keys)
    if kind is collections.defaultdict or kind is collections.deque:
        structure.setting = nest.default_factory if sort is MAPPING else nest.maxlen
    for value in values:
        if CATEGORIES[type(value)] is None:  # most values are leaves, which are not worth a call
            leaves.append(value)
            children.append(LEAF)
        else:
            children.append(take_apart(value, leaves, is_leaf, in_order))
    structure.num_leaves = len(leaves) - start
    return structure
