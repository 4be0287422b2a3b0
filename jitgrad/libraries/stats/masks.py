"""The distributions pick elements with a mask only to compute on each, and to put the results back under that mask.

So their twins compute on all the elements, and then choose.
"""

from typing import Any

import numpy as np

from jitgrad.follow import hooks
from jitgrad.follow.access import Target, store_item
from jitgrad.libraries.following import OWN_HOOKS, array, callee, with_hooks
from jitgrad.trace.operand import Operand

_ELEMENTWISE = ("_continuous_distns", "_discrete_distns", "_distn_infrastructure", "_multivariate.multinomial_gen")


def broadcast(*values: Any) -> list[Any]:
    arrays = list(map(array, values))
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return [x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays]


def _is_mask_of(x: Any, key: Any) -> bool:
    """Whether a key is a mask for the leading axes of an array."""
    arrays = (np.ndarray, np.generic, Operand)
    return isinstance(x, arrays) and isinstance(key, arrays) and key.dtype == bool and key.shape == x.shape[: key.ndim]


def _item_or_all(x: Any, key: Any) -> Any:
    """A mask picks every element, so that no shape depends on data. The store under it drops those not wanted."""
    return hooks.callee(np.array)(x) if _is_mask_of(x, key) else hooks.item(x, key)


def _store_where(x: Any, mask: Any, values: Any, *rest: Any) -> None:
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
            return _store_where(self.owner, mask, *value, *rest)  # type: ignore[attr-defined]
        super().__setitem__(key, *value)


def _extract(condition: Any, arr: Any) -> Any:
    return broadcast(condition, arr)[1]


def _place(arr: Any, mask: Any, vals: Any) -> None:
    _store_where(arr, array(mask).astype(bool).reshape(arr.shape), array(vals).reshape(()) if not arr.shape else vals)


_FORMS = {id(np.extract): _extract, id(np.place): _place, id(np.putmask): _place}
OWN_HOOKS[tuple(f"scipy.stats.{name}" for name in _ELEMENTWISE)] = with_hooks(
    item=_item_or_all, target=_MaskedTarget, callee=lambda function: _FORMS.get(id(function)) or callee(function)
)
