"""PyTorch's `data`: a Variable's values, with no gradient through them.

In PyTorch, `w.data` and its views share the memory of `w` until `w.data = x` gives `w` other memory. Here a Variable's
memory never moves, so that assignment gives the earlier `data` a copy of the old values instead.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.autodiff.transforms import stop_gradient
from jitgrad.errors import error
from jitgrad.graph.node import Node, Shape
from jitgrad.trace.array import as_array, check, lift
from jitgrad.trace.inputs import flatten
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable

_VIEWS = {np.reshape, np.ravel, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims}
_LOST = "compiled code cannot keep a `.data` across an assignment to it: for the old values, take `.data.copy()`"


def _is_compiling() -> bool:
    return active.scope is not None and not active.scope.eager


class _Links:
    """The links to one Variable, and the number of assignments to its `data`.

    A compiled function can neither move a link nor see that one has moved. The number makes both an error.
    """

    def __init__(self) -> None:
        self.alive: weakref.WeakSet[_Link] = weakref.WeakSet()

    @functools.cached_property
    def version(self) -> Variable:
        return Variable(0, trainable=False)


_links: dict[int, _Links] = {}  # by id, and not an attribute, which copies and pickles would take along


def _links_of(variable: Variable) -> _Links:
    if id(variable) not in _links:
        _links[id(variable)] = _Links()
        weakref.finalize(variable, _links.pop, id(variable))
    return _links[id(variable)]


class _Link:
    """Where one `data` and its views find their values: in the Variable, or else in a copy of it."""

    def __init__(self, variable: Variable) -> None:
        links = _links_of(variable)
        links.alive.add(self)
        self.source: Any = variable
        self.version = None if _is_compiling() else int(links.version)

    def checked(self) -> Any:
        if self.version is not None:
            changed = _links_of(self.source).version != self.version
            if active.scope:
                check(changed, as_array(0), ValueError, _LOST)
            elif changed:
                raise error(ValueError, _LOST)
        return self.source


class Data(Operand):
    """What `w.data` gives. It reads as an array with no gradient, and a write to it or to a view of it changes `w`."""

    def __init__(self, link: _Link, view: Callable[[Any], Any] | None = None) -> None:
        self._link, self._view = link, view
        self._nodes: list[Node] = []  # the source's and its own, since a write checks that a read gives the same node

    def _viewed(self, whole: Any) -> Any:
        return whole if self._view is None else self._view(whole)

    def _example(self) -> np.ndarray:
        """An array with the layout that NumPy would give this view. Its memory is never read."""
        return self._viewed(np.empty(self._link.source.shape, bool))

    @property
    def shape(self) -> Shape:
        return self._example().shape

    @property
    def dtype(self) -> np.dtype:
        return self._link.source.dtype

    def numel(self) -> int:
        """The number of elements."""
        return self.size

    def numpy(self) -> np.ndarray:
        """A copy of the values."""
        return self._concrete(".numpy()", "keep it as an array")

    def assign(self, value: Any) -> "Data":
        """Overwrites the values."""
        source = self._link.checked()
        if self._view is not None:
            whole = source.copy()
            self._view(whole)[...] = value
            value = whole
        if isinstance(source, Variable):
            source.assign(value)
        else:
            source[...] = value
        return self

    def _read(self) -> Node:
        source = self._link.checked()
        if not self._nodes or self._nodes[0] is not lift(source):
            self._nodes[:] = lift(source), lift(self._viewed(stop_gradient(source)))
        return self._nodes[1]

    def _concrete(self, use: str, advice: str, exact: bool = True) -> np.ndarray:
        return self._viewed(self._link.checked()._concrete(use, advice, exact=False))

    def _replaced(self, value: Any) -> "Data":
        return self.assign(value)

    def _apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A `Data` where NumPy would give a view, and otherwise an array."""
        if not any(isinstance(x, Operand) for x in flatten((args, kwargs))[0]):
            example = self._example()
            if np.may_share_memory(function(example, *args, **kwargs), example):
                return Data(self._link, lambda whole: function(self._viewed(whole), *args, **kwargs))
        return super().__array_function__(function, (), (self, *args), kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in _VIEWS and args and args[0] is self:
            return self._apply(function, *args[1:], **kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._apply(operator.getitem, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._view is not None:
            return super().__setitem__(key, value)
        self._link.checked()[key] = value

    T, mT = property(np.transpose), property(np.matrix_transpose)
    ravel, squeeze, swapaxes = np.ravel, np.squeeze, np.swapaxes

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __reduce__(self) -> Any:
        return self.numpy().__reduce__()

    def __repr__(self) -> str:
        return repr(as_array(self) if active.scope else self.numpy())


class WithData(Variable):
    """A Variable with PyTorch's spellings."""

    @property
    def data(self) -> Data:
        """The values, with no gradient. `p.data *= 2` and `p.data[i] = x` write to `p`.

        `p.data = x` assigns `p`, and leaves an earlier `p.data` with the old values.
        """
        return Data(_Link(self))

    @data.setter
    def data(self, value: Any) -> None:
        if isinstance(value, Data) and value._view is None and value._link.checked() is self:  # ends `p.data *= 2`
            return
        links, compiling = _links_of(self), _is_compiling()
        # A trace can give a copy only to the links that it made itself, and only eager code can to the others.
        moved = [x for x in links.alive if x.version == (None if compiling else int(links.version))]
        old: Any = None
        if moved:
            old = self.data.copy() if compiling else Variable(self.data.numpy(), trainable=False)
        self.assign(value)
        links.version.assign(links.version + 1)
        for link in moved:
            links.alive.remove(link)
            link.source, link.version = old, None

    def numel(self) -> int:
        """The number of elements."""
        return self.size
