"""Follows the Python inside `scipy.stats`, from a call that has a traced value.

Its twins have hooks of their own. These take SciPy's modules to be constant, so they add no guards for names, and they
follow the calls that a user's twin would leave to SciPy.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jitgrad.follow import calls, hooks, reads
from jitgrad.follow.access import Target, store_item
from jitgrad.follow.calls import follows, follows_special, holds_traced, used
from jitgrad.follow.twins import is_followed_class, twin
from jitgrad.follow.walk import Depth
from jitgrad.trace.journal import made
from jitgrad.trace.operand import Function, Operand

# This code picks elements with a mask only to compute on each, and to put the results back under the same mask.
_ELEMENTWISE = ("_continuous_distns", "_discrete_distns", "_distn_infrastructure", "_multivariate.multinomial_gen")

_REPLACEMENTS: dict[int, Callable[..., Any]] = {}


def replaces(*originals: Any) -> Callable[[Function], Function]:
    """Registers what `scipy.stats` calls in place of some functions, as `form(original, *args, **kwargs)`.

    None stands for a function that this version of SciPy lacks.
    """

    def register(form: Function) -> Function:
        _REPLACEMENTS.update({id(x): functools.partial(form, x) for x in originals if x is not None})
        return form

    return register


def _is_of_stats(x: Any) -> bool:
    return str(getattr(x, "__module__", "")).startswith("scipy.stats.")


def as_written(function: Any) -> Callable[..., Any]:
    """The twin of one of SciPy's functions, whether it has a replacement or not."""
    name = f"{function.__module__.removeprefix('scipy.stats.')}.{function.__qualname__}"
    return twin(function, _ELEMENTWISE_HOOKS if name.startswith(_ELEMENTWISE) else _HOOKS) or function


def _construct(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    instance = made(object.__new__(kind))
    callee(kind.__init__)(instance, *args, **kwargs)  # type: ignore[misc]
    return instance


def callee(function: Any) -> Any:
    """What `scipy.stats` calls in place of a function."""
    if replacement := _REPLACEMENTS.get(id(function)):
        return replacement
    if type(function) is types.MethodType and function.__name__.startswith("_parse_args"):
        return function  # SciPy writes these as text, and they only name their arguments
    if type(function) is types.MethodType and _is_of_stats(function.__func__):
        return functools.partial(callee(function.__func__), function.__self__)
    if type(function) is types.FunctionType and _is_of_stats(function):
        return as_written(function)
    if type(function) is type and _is_of_stats(function) and _is_of_stats(function.__init__):  # type: ignore[misc]
        return functools.partial(_construct, function)
    if type(function) is np.vectorize:
        function = np.vectorize(callee(function.pyfunc), function.otypes, excluded=function.excluded)
    return hooks.callee(function)


def attribute(owner: Any, name: str) -> Any:
    if type(owner) is types.ModuleType:
        return getattr(owner, name)
    if _is_of_stats(type(owner)) and not is_followed_class(type(owner)):
        shared = getattr(type(owner), name, None)
        if type(shared) is property:
            return callee(shared.fget)(owner)
        if type(shared) is functools.cached_property:
            return callee(shared.func)(owner)
        if type(shared) is types.FunctionType and name not in vars(owner):
            return getattr(owner, name)
    return hooks.attribute(owner, name)


def _is_mask_of(x: Any, key: Any) -> bool:
    """Whether a key is a mask for the leading axes of an array."""
    arrays = (np.ndarray, np.generic, Operand)
    return isinstance(x, arrays) and isinstance(key, arrays) and key.dtype == bool and key.shape == x.shape[: key.ndim]


def _item_or_all(x: Any, key: Any) -> Any:
    """A mask picks every element, so that no shape depends on data. The store under it drops those not wanted."""
    return hooks.callee(np.array)(x) if _is_mask_of(x, key) else hooks.item(x, key)


def store_where(x: Any, mask: Any, values: Any, *rest: Any) -> None:
    """`x[mask, *rest] = values`, given a value for every element."""
    key = (*[slice(None)] * mask.ndim, *rest, ...)
    old = hooks.item(x, key)
    mask = hooks.item(mask, (..., *[None] * (old.ndim - mask.ndim))) if old.ndim > mask.ndim else mask
    store_item(x, key, hooks.callee(np.where)(mask, values, old))


class _MaskedTarget(Target):
    __slots__ = ()

    def __setitem__(self, key: Any, *value: Any) -> None:
        mask, *rest = key if type(key) is tuple else (key,)
        if _is_mask_of(self.owner, mask):  # type: ignore[attr-defined]
            return store_where(self.owner, mask, *value, *rest)  # type: ignore[attr-defined]
        super().__setitem__(key, *value)


def _hooks(**own: Any) -> types.ModuleType:
    module = types.ModuleType(hooks.__name__)
    vars(module).update(vars(hooks), callee=callee, attribute=attribute, named=lambda name: None, **own)
    return module


_HOOKS, _ELEMENTWISE_HOOKS = _hooks(), _hooks(item=_item_or_all, target=_MaskedTarget)


def _is_traced(x: Any, depth: int = 3) -> bool:
    """Whether a value is traced, or is a distribution with traced parameters."""
    if type(x) in (tuple, dict):
        return any(_is_traced(y, depth) for y in (x.values() if type(x) is dict else x))
    if depth and any(map(_is_of_stats, type(x).__mro__)):
        methods = [y for kind in filter(is_followed_class, type(x).__mro__) for y in vars(kind).values()]
        cells = [z for y in methods if type(y) is types.FunctionType for z in y.__closure__ or ()]
        held = *getattr(x, "__dict__", {}).values(), *(y.cell_contents for y in cells if y != types.CellType())
        return _is_traced(held, depth - 1)
    return holds_traced(x)


def _entered(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_traced((args, kwargs)):
        return NotImplemented
    with np.errstate(all="ignore"):  # plain arrays have elements here that SciPy would have left out
        return used(callee(original)(*args, **kwargs))


def follow(functions: Iterable[Any]) -> None:
    """Has the user's calls of some functions followed, if they have a traced value."""
    follows(*(x for x in functions if x is not None), hooked=True)(_entered)


def follow_methods(kind: type, names: Iterable[str]) -> None:
    """As `follow`, for those of the methods so named that a class defines."""
    names = [name for name in names if type(vars(kind).get(name)) in (types.FunctionType, staticmethod)]
    follow(getattr(kind, name) for name in names)
    if "__call__" in names:
        follows_special(kind, "__call__")(lambda x, /, *args, **kwargs: calls.callee(x.__call__)(*args, **kwargs))


def array(x: Any) -> Any:
    """`np.asarray(x)`. If that is plain its values are guarded, as the caller has no hooks and may compute on it."""
    x = used(hooks.callee(np.asarray)(x))
    reads.walk(x, Depth.DATA)
    return x[()] if type(x) is np.ndarray and not x.shape else x  # a scalar becomes a constant, which can be folded
