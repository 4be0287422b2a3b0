"""Python's rules for reading an attribute, with each step guarded and the user's code followed."""

import functools
import types
from typing import Any

from jitgrad.follow import reads
from jitgrad.follow.calls import callee, inherited, library_form, special
from jitgrad.follow.outside import Outside, outside
from jitgrad.follow.twins import is_followed_class
from jitgrad.trace.journal import MISSING, Attribute

_SIMPLE = (types.FunctionType, staticmethod, classmethod, types.MethodDescriptorType, types.WrapperDescriptorType)


def _stored(found: Outside | None, owner: Any, name: str) -> Any:
    place = Attribute(owner, name)
    return found.read(place) if found and found.has(owner) else place.get()


def _dispatched(method: functools.singledispatchmethod, instance: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    chosen = reads.reached(type(instance), method.dispatcher.dispatch(callee(type)(first)))
    return callee(chosen.__get__(instance, type(instance)))(first, *args, **kwargs)


def _bound(found: Outside | None, value: Any, instance: Any, kind: type, name: str) -> Any:
    """What a class's attribute gives for an instance, or for None."""
    sort = type(value)
    if sort is property and instance is not None and value.fget:
        return callee(found.reach(value.fget) if found else value.fget)(instance)
    if sort is functools.cached_property and instance is not None:
        result = callee(found.reach(value.func) if found else value.func)(instance)
        Attribute(instance, name).write(result)
        return result
    if sort is functools.singledispatchmethod and instance is not None:
        return functools.partial(_dispatched, value, instance)
    if method := special(value, "__get__"):
        return method(instance, kind)
    if not hasattr(sort, "__get__"):
        return value
    if found and sort in (staticmethod, classmethod):
        found.reach(value.__func__)
    elif found and sort is types.MemberDescriptorType and instance is not None:
        _stored(found, instance, name)
    elif found and name == "__dict__" and found.has(instance) and not isinstance(instance, type):
        found.field(instance, name, instance.__dict__)
    elif found and sort not in _SIMPLE and not isinstance(instance, tuple) and not name.startswith("__"):
        reads.walk([value, instance] if callable(value) else instance)
    return sort.__get__(value, instance, kind)


def _of_instance(found: Outside | None, owner: Any, name: str) -> Any:
    kind = type(owner)
    shared = inherited(kind, name)
    if not hasattr(type(shared), "__set__") and not hasattr(type(shared), "__delete__"):
        own = inherited(owner, name) if isinstance(owner, type) else MISSING
        if own is not MISSING:
            return _bound(found, own, None, owner, name)
        if hasattr(kind, "__dict__") and kind.__dictoffset__ and (own := _stored(found, owner, name)) is not MISSING:
            return own
    if shared is MISSING:
        return (type if isinstance(owner, type) else object).__getattribute__(owner, name)  # Python's own error
    return _bound(found, shared, owner, kind, name)


def _of_users(found: Outside | None, owner: Any, name: str) -> Any:
    try:
        method: Any = type(owner).__getattribute__
        if type(method) is types.FunctionType:
            return callee(inherited(type(owner), "__getattribute__"))(owner, name)
        if method.__objclass__.__module__ != "builtins":  # such as a `threading.local`
            return _of_library(found, owner, name)
        return _of_instance(found, owner, name)
    except AttributeError:
        if (fallback := inherited(type(owner), "__getattr__")) is MISSING:
            raise
    return callee(fallback)(owner, name)


def _of_library(found: Outside | None, owner: Any, name: str) -> Any:
    """What such an object computes may come from any of its data."""
    kind = type(owner)
    if not (found and found.has(owner)) or isinstance(owner, tuple | type):
        return getattr(owner, name)
    shared = inherited(kind, name)
    if name == "__dict__":
        return found.field(owner, name, owner.__dict__)
    may_hold = hasattr(owner, "__dict__") and not hasattr(type(shared), "__set__")
    is_held = may_hold and found.read(Attribute(owner, name)) is not MISSING
    is_absent = may_hold and shared is MISSING and not hasattr(kind, "__getattr__")
    if not (is_held or is_absent or type(shared) in _SIMPLE or name.startswith("__")):
        reads.walk(owner)
    return getattr(owner, name)


def attribute(owner: Any, name: str) -> Any:
    """`getattr(owner, name)`, for anything but an array."""
    kind, found = type(owner), outside()
    if kind is super and owner.__self_class__ and name != "__class__":
        instance, start = owner.__self__, owner.__self_class__
        if (value := inherited(start, name, owner.__thisclass__)) is not MISSING:
            return _bound(found, value, None if instance is start else instance, start, name)
    elif is_followed_class(kind) or (isinstance(owner, type) and is_followed_class(owner)):
        return _of_users(found, owner, name)
    elif (form := library_form(owner, "attribute")) and (value := form(name)) is not NotImplemented:
        return value
    elif kind is types.ModuleType and found and name != "__dict__":
        if found.read(Attribute(owner, name)) is MISSING and (missing := vars(owner).get("__getattr__")):
            return _lazily(found, owner, name, missing)
    elif found:
        return _of_library(found, found.reach(owner) if kind is types.ModuleType else owner, name)
    return getattr(owner, name)


def _lazily(found: Outside, module: Any, name: str, missing: Any) -> Any:
    """A module's `__getattr__` may import a submodule, which is an attribute from then on."""
    if (followed := callee(found.reach(missing))) is not None and type(followed) is types.FunctionType:
        return followed(name)
    value = found.reach(getattr(module, name))
    found.forget(Attribute(module, name))
    found.read(Attribute(module, name))
    return value
