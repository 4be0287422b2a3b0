"""Plain arrays that are not ordinary ndarrays: those of the user's subclasses, records, and `.flat`."""

import operator
from typing import Any

import numpy as np

from jitgrad.follow import access, reads, shadows
from jitgrad.follow.calls import callee, follows, follows_special, holds_traced, on_subclasses, used
from jitgrad.follow.table.type_tests import example
from jitgrad.trace.array import Array
from jitgrad.trace.kinds import is_subclassed
from jitgrad.trace.operand import dispatch, implements


def _as_base(x: Any) -> Any:
    return np.asarray(x) if is_subclassed(x) else x


@implements(on_subclasses)
def _on_subclasses(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The values come from the call on ndarrays. The type and attributes come from NumPy's, on stale values."""
    result = callee(function)(*map(_as_base, args), **kwargs)
    if type(result) is not Array or not result.shape or "out" in kwargs:
        return result
    with np.errstate(all="ignore"):
        model = function(*map(example, args), **{name: example(x) for name, x in kwargs.items()})
    if not is_subclassed(model):
        return result
    if any(isinstance(x, np.ndarray) and np.may_share_memory(model, x) for x in args):
        return model
    instance = shadows.shadowed(result).view(type(model))
    getattr(instance, "__dict__", {}).update(getattr(model, "__dict__", {}))
    return instance


@follows(np.ndarray.__new__, np.ndarray)
def _over_buffer(original: Any, *args: Any, **kwargs: Any) -> Any:
    args = (np.ndarray, *args) if original is np.ndarray else args
    kwargs = dict(zip(("shape", "dtype", "buffer", "offset", "strides", "order"), args[1:])) | kwargs
    if type(kwargs.get("buffer")) is Array:
        kwargs["buffer"] = shadows.shadowed(kwargs["buffer"])
    result = np.ndarray.__new__(args[0], **kwargs)
    if kwargs.get("buffer") is None:
        shadows.note_new(result)
    return result


@follows_special(np.flatiter, "__getitem__")
def _flat_item(flat: np.flatiter, key: Any) -> Any:
    if not holds_traced((flat.base, key)):
        reads.walk([flat.base, key])
        return flat[key]
    return dispatch(np.copy, (shadows.promoted(flat.base).ravel()[used(key)],), {})


@follows_special(np.flatiter, "__setitem__")
def _store_flat(flat: np.flatiter, key: Any, value: Any) -> None:
    x, key, value = shadows.writable(flat.base, holds_traced((key, value))), used(key), used(value)
    if type(x) is not Array:
        flat[key] = value
    elif isinstance(key, slice) or key is Ellipsis or np.ndim(key):
        x.put(access.item(np.arange(x.size), key), value)
    else:
        place = []
        for length in x.shape[:0:-1]:
            key, position = divmod(key, length)
            place.append(position)
        x[key, *place[::-1]] = value


@follows_special(np.flatiter, "__iter__")
def _flat_items(flat: np.flatiter) -> Any:
    return callee(map)(lambda i: _flat_item(flat, i), range(flat.index, len(flat)))


follows_special(np.flatiter, "__array__")(lambda flat: shadows.present(flat.base).ravel())


@follows(np.ndenumerate)
def _enumerated(original: Any, arr: Any) -> Any:
    x = callee(np.asarray)(arr)
    return callee(map)(lambda place: (place, access.item(x, place)), np.ndindex(x.shape))


@follows_special(np.void, "__getitem__")
def _field(record: np.void, key: Any) -> Any:
    name = key if isinstance(key, str) else record.dtype.names[operator.index(key)]  # type: ignore[index]
    return access.item(field, ()) if not (field := np.asarray(record)[name]).shape else field


@follows_special(np.void, "__setitem__")
def _store_field(record: np.void, key: Any, value: Any) -> None:
    name = key if isinstance(key, str) else record.dtype.names[operator.index(key)]  # type: ignore[index]
    access.store_item(np.asarray(record)[name], ..., value)


follows_special(np.void, "__iter__")(lambda record: callee(map)(lambda i: _field(record, i), range(len(record))))
