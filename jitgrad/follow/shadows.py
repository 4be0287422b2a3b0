"""Plain arrays that hold traced values.

`y = np.zeros(n)` stays a plain array. When `y[i] = t` stores a traced value, its memory gets a shadow: a traced
array that takes the write. From then on the hooks give, for `y` and for every plain view of that memory, the same
view of the shadow. Memory that outlives the function gets its shadow's values at the end.
"""

import weakref
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error, user_line
from jitgrad.graph.build import real_dtype
from jitgrad.interop import like
from jitgrad.trace.array import Array, carries_gradient, lift, shadowing
from jitgrad.trace.assumptions import give_up
from jitgrad.trace.captures import are_identical
from jitgrad.trace.functions.complex import from_interleaved, interleaved
from jitgrad.trace.inputs import DTYPES
from jitgrad.trace.journal import made
from jitgrad.trace.kinds import FOREIGN, is_subclassed
from jitgrad.trace.mutation import Elements, Memory, lent, memory_of
from jitgrad.trace.operand import implements
from jitgrad.trace.scope import Scope, active, current


def _lender(owner: Any, array: np.ndarray) -> Any:
    """What an object that is no array has its memory from."""
    if type(owner) is np.nditer:
        return next((x for x in owner.operands if np.may_share_memory(x, array)), None)
    lender = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return None if lender is owner else lender  # Cython's array is its own base


def base_of(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory, or else the first to have it from another library."""
    owner: Any = array.base
    while owner is not None:
        array, owner = (owner, owner.base) if isinstance(owner, np.ndarray) else (array, _lender(owner, array))
    return array


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def _layout(array: np.ndarray) -> tuple[Any, ...]:
    return _address(array), array.shape, [stride for stride, length in zip(array.strides, array.shape) if length > 1]


def _axes_by_stride(array: np.ndarray) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _in_memory_order(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else array.transpose(_axes_by_stride(array))


def _by_axes(whole: Any, plain: np.ndarray, view: np.ndarray) -> Any:
    """The view of `whole` that takes each axis of `view` from one of its own."""
    starts = np.unravel_index((_address(view) - _address(plain)) // plain.itemsize, plain.shape)
    key, order = [slice(int(start), int(start) + 1) for start in starts], []
    for length, stride in zip(view.shape, view.strides):
        if length > 1:
            axis = next(i for i, own in enumerate(plain.strides) if own <= abs(stride) and plain.shape[i] > 1)
            start, step = int(starts[axis]), stride // plain.strides[axis]
            key[axis] = slice(start, stop if (stop := start + step * length) >= 0 else None, step)
            order.append(axis)
    return whole[(*key, ...)].transpose(order + [i for i in range(plain.ndim) if i not in order]).reshape(view.shape)


def _by_run(whole: Any, plain: np.ndarray, view: np.ndarray) -> Any:
    """The view of `whole` that is a reshaped run of evenly spaced elements, with its axes in any order."""
    order = _axes_by_stride(view)
    step = min(view.strides, key=abs, default=plain.itemsize) // plain.itemsize
    run = whole.reshape(-1)[(_address(view) - _address(plain)) // plain.itemsize :: step][: view.size]
    return run.reshape([view.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def _by_records(whole: Any, plain: np.ndarray, view: np.ndarray) -> Any:
    """The view of `whole` that is a block at the same place in each of several records."""
    step, start = view.strides[0] // plain.itemsize, (_address(view) - _address(plain)) // plain.itemsize
    first, offset = divmod(start, step)
    records = whole.reshape(-1, step)[first : first + len(view)]
    return records[:, offset : offset + view.size // len(view)].reshape(view.shape)


def note_new(array: np.ndarray) -> None:
    """Notes that the traced code has made an array's memory."""
    scope, base = current(), base_of(array)
    scope.trace.births[id(base)] = weakref.ref(base), scope
    if scope.site is not None:
        made(base)


def birthplace(base: np.ndarray) -> Scope | None:
    """None for memory that is older than the trace, or that code with no hooks has made."""
    reference, scope = current().trace.births.get(id(base), (None, None))
    while scope and not scope.open:
        scope = scope.parent
    return scope if reference and reference() is base else None


class Shadow:
    """A plain array's memory, and the traced array that stands for it.

    Records are seen as a run of numbers, with the dtype of the first field to be used. Other fields stay plain.
    """

    def __init__(self, base: np.ndarray, dtype: np.dtype, whole: Array | None = None) -> None:
        scope, key, self.line = current(), id(base), user_line()
        shadows = scope.trace.shadows
        self.is_in_force = whole is not None  # whether it stands for the array before any write
        self.base = weakref.ref(base, lambda _: shadows.pop(key, None))
        self.dtype = dtype if base.dtype.names else base.dtype
        if whole is None:
            plain, born = self.plain, birthplace(base)
            self._snapshot = plain.copy()
            whole = Array(lift(self._snapshot if scope.trace.eager else plain))
            while scope.parent and scope is not born:
                scope = scope.parent
            whole.scope, memory_of(whole).born, memory_of(whole).in_c_order = scope, scope.start, True
        self.whole = whole
        if key in scope.trace.links:
            scope.trace.links[id(self.memory)] = scope.trace.links[key]
        shadows[key] = self

    @property
    def memory(self) -> Memory:
        return memory_of(self.whole)

    @property
    def plain(self) -> np.ndarray:
        """All of the memory, in the order in which it lies."""
        base = np.asarray(self.base())
        if base.dtype.names and base.flags.c_contiguous and not base.itemsize % self.dtype.itemsize:
            return base.reshape(-1).view(self.dtype)
        return _in_memory_order(base)

    @property
    def has_changed(self) -> bool:
        """Until it has, the plain array is still right, and NumPy can go on computing with that."""
        return self.is_in_force or self.memory.node is not self.memory.first or not self.whole.scope.open

    def refresh(self) -> None:
        """Takes in what code with no hooks has written to the plain array."""
        if not self.has_changed and not are_identical(self._snapshot, plain := self.plain.reshape(self.whole.shape)):
            if current() is not self.whole.scope:
                raise error(TraceError, "a library has written to this array in a loop or branch: move that outside")
            self._snapshot = plain.copy()
            self.memory.first = lift(self._snapshot)
            Elements(self.memory).set(self.memory.first)

    def covers(self, array: np.ndarray) -> bool:
        """Whether it has the values of a view."""
        return not (self.base().dtype.names and array.dtype != self.dtype)  # type: ignore[union-attr]

    def view(self, array: np.ndarray) -> Array:
        self.whole._read()
        plain, array = self.plain.reshape(self.whole.shape), np.asarray(array)  # its `shape` may have been set
        if _layout(array) == _layout(plain) and array.dtype == plain.dtype:
            return self.whole
        whole = self.whole
        if array.dtype.kind == "c" and plain.dtype == real_dtype(array.dtype):
            return from_interleaved(self.view(array[..., None].view(plain.dtype)))
        if plain.dtype.kind == "c" and array.dtype == real_dtype(plain.dtype):
            whole, plain = interleaved(whole), plain[..., None].view(array.dtype)
        for way in (_by_axes, _by_run, _by_records) if array.dtype == plain.dtype else ():
            try:
                fits = _layout(way(plain, plain, array)) == _layout(array)
            except (ValueError, IndexError, StopIteration, ZeroDivisionError):
                continue
            if fits:
                return way(whole, plain, array)
        raise error(TraceError, "this view of an array that holds traced values cannot be followed: take a .copy()")


def shadow_of(array: np.ndarray) -> Shadow:
    base = base_of(array)
    return current().trace.shadows.get(id(base)) or Shadow(base, array.dtype)


def shadowed(x: Array) -> np.ndarray:
    """A new plain array whose shadow is `x`, for what only NumPy's own arrays can do."""
    note_new(base := np.zeros(x.shape, x.dtype))
    Shadow(base, x.dtype, x)
    return base


@implements(lent)
def promoted(array: np.ndarray) -> Array:
    """A traced view of the same memory as a plain array."""
    if not array.size:
        return Array(lift(np.asarray(array)))
    if (shadow := current().trace.shadows.get(id(base_of(array)))) is None:
        return shadow_of(array).view(array)
    shadow.refresh()
    return shadow.view(array)


def write_back() -> None:
    """Gives the plain arrays that outlive eager code the values of their shadows."""
    trace: Any = current().trace
    changed = [(x, base) for x in list(trace.shadows.values()) if x.has_changed and (base := x.base()) is not None]
    usable = [x for x, _ in changed if x.whole.scope.open]
    for shadow, value in zip(usable, trace.evaluate([x.whole.node for x in usable]) if usable else ()):
        store(shadow.base(), value)
    while trace.tables:
        trace.tables.popitem()[1]()


def release() -> None:
    """Ends the shadows of eager code, as it returns to code that has no hooks."""
    trace = current().trace
    for shadow in list(trace.shadows.values()) if trace.arrays is not None else ():
        if shadow.whole.scope.open and carries_gradient(shadow.whole.node):
            message = "the block of this tape cannot be followed, so a plain array cannot keep traced values in it"
            raise error(TraceError, f"{message}: return the array", shadow.line)
    write_back()
    trace.shadows.clear()


def store(base: np.ndarray, value: np.ndarray) -> None:
    """Copies the value of a shadow into its memory."""
    base = np.asarray(base)
    if not base.dtype.names:
        np.copyto(target := _in_memory_order(base), value.reshape(target.shape))
        return
    records = np.ascontiguousarray(value).view(base.dtype).reshape(base.shape)
    for name in base.dtype.names:
        if base.dtype[name].base == value.dtype:
            base[name] = records[name]


def changed_shadow(array: np.ndarray) -> Shadow | None:
    """The shadow that makes a plain array's own values stale, if there is one."""
    shadows, base = current().trace.shadows, base_of(array)
    if id(base) not in shadows and base.base is not None:  # another library may have lent its memory twice
        for other in list(shadows.values()):
            if other.has_changed and np.may_share_memory(other.plain, base):
                raise error(TraceError, "this array shares memory with one that holds traced values: use that one")
    shadow = shadows.get(id(base))
    return shadow if shadow and shadow.has_changed and array.size else None


@implements(shadowing)
def present(x: Any) -> Any:
    """What stands for a value now: for a plain array that holds traced values, its shadow."""
    if isinstance(x, np.ndarray) and (scope := active.scope) and scope.trace.shadows:
        if (shadow := changed_shadow(x)) is None or not shadow.covers(x):
            return x
        if FOREIGN[type(x)] and not is_subclassed(x):
            return like(x, Array(shadow.view(x)._read(), shared=True))
        return shadow.view(x)
    return x


def writable(array: np.ndarray, is_traced: bool) -> Any:
    """What is to take a write to a plain array. One that may have to be undone or repeated goes to a shadow too."""
    scope: Scope | None = active.scope
    if scope is None:
        return array
    if not array.flags.writeable:
        raise error(ValueError, "assignment destination is read-only")
    base = base_of(array)
    shadow = scope.trace.shadows.get(id(base))
    outside = scope.trace.outside
    is_own = birthplace(base) is scope or not (scope.parent or (outside and outside.has(base)))
    is_plain = is_own and not (is_traced or id(base) in scope.trace.links)
    if array.dtype not in DTYPES or hasattr(array, "_mask") or (shadow and not shadow.covers(array)):
        if outside and outside.has(base):
            outside.elements(base)  # a change then has the next call traced again
        if not is_own and scope.site is not None:
            give_up(scope.site, f"a loop or branch on traced values cannot write to this array of {array.dtype}")
        return array
    return array if is_plain and not shadow else promoted(array)
