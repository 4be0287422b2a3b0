"""The hooks on reads of variables, and what each function that is not followed reads of its arguments."""

import contextlib
import copy
import functools
import gc
import importlib.util
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error, package_of
from jitgrad.follow import purity, shadows
from jitgrad.follow.outside import ATOMS, Outside, outside
from jitgrad.follow.twins import is_followed_class, is_users
from jitgrad.follow.walk import CONTAINERS, Depth, Walk, names_in
from jitgrad.trace.array import Array, lift
from jitgrad.trace.journal import MISSING, Attribute, Cell, Global, Item
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import Scope, active, current


def _ids(*functions: Any) -> frozenset[int]:
    return frozenset(map(id, functions))


# These look at no more of an argument than its type, or only keep it.
_UNREADING = _ids(
    *(isinstance, issubclass, type, id, callable, slice, staticmethod, classmethod, property, functools.partial),
    *(functools.wraps, functools.update_wrapper, types.SimpleNamespace, types.MethodType, contextlib.contextmanager),
    *(np.isscalar, np.iterable, np.result_type),
)
_MEASURING = _ids(np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.zeros_like, np.ones_like, np.empty_like)
# The forms of these read through the hooks.
_HOOKED = _ids(getattr, hasattr, setattr, delattr, len, bool, iter, reversed, zip, enumerate, map, filter, copy.copy)
_HOOKED_MODULES = ("_operator", "operator", "itertools", "_functools", "numba")
_SHALLOW = _ids(list, tuple, dict, set, frozenset, reversed, copy.copy)
# With a traced operand, these take their arrays into the graph as they are.
_LIFTING = _ids(
    *(
        getattr(operator, x)
        for x in ("add", "sub", "mul", "truediv", "matmul", "pow", "floordiv", "mod", "and_", "or_")
    ),
    *(getattr(operator, x) for x in ("iadd", "isub", "imul", "itruediv", "lt", "le", "gt", "ge", "eq", "ne")),
    *(np.dot, np.inner, np.outer, np.einsum, np.tensordot, np.concatenate, np.stack, np.hstack, np.vstack, np.where),
)
# These read nothing if they give a view.
_VIEWING = _ids(
    *(np.asarray, np.asanyarray, np.ascontiguousarray, np.atleast_1d, np.atleast_2d, np.reshape, np.ravel, np.squeeze),
    *(np.transpose, np.swapaxes, np.moveaxis, np.expand_dims, np.broadcast_to, np.flip),
)
_VIEWING_METHODS = frozenset({"reshape", "ravel", "squeeze", "transpose", "swapaxes", "view", "astype"})
_OF_MEMORY = frozenset({"flat", "data", "ctypes", "base", "__array_interface__"})  # attributes that show the values
_CALLERS = ("jitgrad.autodiff", "jitgrad.compiled", "jitgrad.optim.optimizer", "jitgrad.training")
_CALLING_METHODS = ("Module.__call__", "Sequential.forward")
_LARGE = 4096  # bytes


def named(name: str) -> None:
    """Precedes the load of a global or a builtin."""
    if (scope := active.scope) and (found := scope.trace.outside):
        frame = sys._getframe(1)
        if found.read(Global(found.reach(frame.f_globals), name)) is MISSING:
            found.read(Global(found.reach(frame.f_builtins), name))


def enclosed(closure: Callable[[], Any]) -> None:
    """Precedes the load of the one variable that a closure has."""
    if (scope := active.scope) and (found := scope.trace.outside):
        for cell in closure.__closure__ or ():
            if id(cell) in found.objects:
                found.read(Cell(cell))


def imported(module: str, level: int, *names: str) -> None:
    """Follows an import."""
    if found := outside():
        module = importlib.util.resolve_name("." * level + module, sys._getframe(1).f_globals.get("__package__"))
        owner = found.read(Item(found.reach(sys.modules), module))
        for name in names if owner is not MISSING else ():
            found.read(Attribute(owner, name))


def in_frame(function: Any, /, *args: Any) -> Any:
    """Stands for `vars`, `dir`, `eval` or `exec`, in a twin's own frame."""
    found, frame = current().trace.outside, sys._getframe(1)
    if function in (eval, exec):
        code = (
            args[0] if isinstance(args[0], types.CodeType) else compile(args[0].strip(), "<string>", function.__name__)
        )
        space, own = [*args[1:], None, None][:2]
        own = own if own is not None else frame.f_locals if space is None else space
        space = frame.f_globals if space is None else space
        given = [own[name] for name in names_in(code)[0] if own is not space and name in own]
        items(own if own is not space else None)
        with purity.watching(Walk(found, [types.FunctionType(code, space), *given], Depth.NAMED)):
            return function(code, space, own)
    if not args:
        return frame.f_locals if function is vars else sorted(frame.f_locals)
    if function is dir:
        Walk(found, args, Depth.ALL)
    elif hasattr(args[0], "__dict__") and found.has(args[0]) and not isinstance(args[0], type):
        found.field(found.reach(args[0]), "__dict__", args[0].__dict__)
    elif isinstance(args[0], type):
        found.contents(found.reach(gc.get_referents(vars(args[0]))[0]))
    return function(*args)


def walk(value: Any, depth: Depth = Depth.ALL) -> None:
    """Precedes a use of a value by code with no hooks."""
    if type(value) not in ATOMS and (found := outside()):
        Walk(found, [value], depth)


def items(x: Any) -> None:
    """Precedes a use that takes items out of a container or an iterator."""
    if (found := outside()) and id(x) in found.objects:
        if isinstance(x, CONTAINERS):
            found.contents(x)
        elif isinstance(x, Iterator) and not is_followed_class(type(x)):
            raise error(TraceError, "the function advances an iterator, so every call would get one item: pass it in")


def copied(x: Any) -> None:
    """Precedes a shallow copy."""
    if (found := outside()) and found.has(x):
        if is_followed_class(type(x)) and hasattr(x, "__dict__") and not hasattr(x, "__slots__"):
            found.contents(found.field(x, "__dict__", vars(x)))
        elif not isinstance(x, CONTAINERS):
            walk(x)


def length(x: Any) -> None:
    """Precedes `len` or `bool`, of anything whose method for that is not followed."""
    if type(x) not in ATOMS and (found := outside()):
        if isinstance(x, CONTAINERS):
            found.length(x)
        elif not isinstance(x, tuple | np.ndarray) and hasattr(x, "__len__"):
            Walk(found, [x], Depth.ALL)


def item(container: Any, key: Any) -> Item | None:
    """The place of one item of an outside list or dict. Any other key reads all of it."""
    found = outside()
    if found is None or id(container) not in found.objects:
        return None
    if isinstance(container, dict):
        if not any(isinstance(x, Operand) for x in (key if type(key) is tuple else [key])):
            return Item(container, key)
    elif isinstance(container, list) and isinstance(key, int | np.integer):
        if not 0 <= key < len(container):
            found.length(container)
        if -len(container) <= key < len(container):
            return Item(container, int(key) % len(container))
    found.contents(container)
    return None


def read_item(container: Any, key: Any) -> Item | None:
    if place := item(container, key):
        current().trace.outside.read(place)
    return place


def stored(owner: Any, name: str) -> None:
    """Precedes `object.__getattribute__`."""
    if (found := outside()) and found.has(owner):
        for each in (owner, *filter(is_followed_class, type(owner).__mro__)):
            Walk(found, [x for x in [found.read(Attribute(each, name))] if isinstance(x, property)], Depth.NAMED)


def reached(holder: Any, part: Any) -> Any:
    """A part of an object, which is outside if that is."""
    return found.reach(part) if (found := outside()) and found.has(holder) else part


def array_attribute(array: np.ndarray, name: str) -> None:
    if name in _OF_MEMORY or (type(array) is not np.ndarray and name not in ("shape", "ndim", "size", "dtype")):
        walk(array)


def indexed(found: Outside, array: np.ndarray, key: Any, result: Any) -> None:
    """Follows `array[key]`, with a plain key."""
    if not found.has(array) or (isinstance(result, np.ndarray) and found.has(result)):
        return
    if not isinstance(result, np.ndarray) and not array.dtype.hasobject:
        whole = (*key, ...) if type(key) is tuple else (key, ...)
        found.elements(array[whole])
    elif array.nbytes > _LARGE + 8 * getattr(result, "nbytes", array.nbytes):
        found.selection(array, copy.deepcopy(key))
    else:
        found.elements(array)


def _is_traced(x: Any) -> bool:
    return any(map(_is_traced, x)) if type(x) in (list, tuple) else isinstance(shadows.present(x), Operand)


def _is_ours(function: Any) -> bool:
    return package_of(function) == "jitgrad" or any(package_of(x) == "jitgrad" for x in type(function).__mro__)


def _lifted(found: Outside, x: Any) -> Any:
    is_large = type(x) is np.ndarray and x.nbytes > _LARGE and x.dtype.kind in "biufc" and found.has(x)
    return Array(lift(x), shared=True) if is_large else x


def for_layer(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments for a function of `nn`, which would compute on a plain array as NumPy does."""
    found, module = outside(), getattr(function, "__module__", None)
    if found and type(module) is str and module.startswith("jitgrad.nn.") and not _passes_on(function):
        return tuple([_lifted(found, x) for x in args])
    return args


def _passes_on(function: Any) -> bool:
    """Whether a function of jitgrad's only lifts its arrays, or hands them to code that is followed."""
    if not isinstance(function, types.FunctionType | types.MethodType | type):
        return hasattr(function, "forward") or hasattr(function, "_recipe")
    return str(function.__module__).startswith(_CALLERS) or function.__qualname__ in _CALLING_METHODS


def _depth(function: Any, values: list[Any]) -> Depth:
    owner = getattr(function, "__self__", None)
    is_ufunc = isinstance(function, np.ufunc) or isinstance(owner, np.ufunc)
    is_product = getattr(function, "__name__", "") == "dot" and isinstance(owner, np.ndarray | Operand)
    if id(function) in _MEASURING:
        return Depth.NESTS
    if (is_ufunc or is_product or id(function) in _LIFTING) and _is_traced([owner, *values]):
        return Depth.NESTS
    if _is_ours(function):
        return Depth.NESTS if _passes_on(function) else Depth.DATA
    return Depth.ALL


def _is_viewing(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return id(function) in _VIEWING or (type(owner) is np.ndarray and function.__name__ in _VIEWING_METHODS)


def before_form(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Precedes a form from the table, which follows the user's code but may compute on plain data."""
    found = outside()
    if found is None or id(function) in _UNREADING or id(function) in _HOOKED or _is_viewing(function):
        return
    if id(function) in _SHALLOW:
        Walk(found, [x for x in args if isinstance(x, np.ndarray)], Depth.DATA)
    elif not str(getattr(function, "__module__", None) or type(function).__module__).startswith(_HOOKED_MODULES):
        values, owner = [*args, *kwargs.values()], getattr(function, "__self__", None)
        if isinstance(owner, CONTAINERS) or type(function).__module__.startswith("numba"):
            return
        if roots := [x for x in (*values, owner) if type(x) not in ATOMS and not isinstance(x, types.ModuleType)]:
            Walk(found, roots, min(_depth(function, values), Depth.DATA))


def opaque(function: Any, args: Any, kwargs: dict[str, Any], deeply: bool) -> Any:
    """Calls a function with no hooks. Unless `deeply`, it only takes items out of its arguments."""
    trace, values, call = current().trace, [*args, *kwargs.values()], functools.partial(function, *args, **kwargs)
    if type(function) is np.ufunc and ATOMS.issuperset(map(type, values)):
        return call()
    is_sourceless = is_users(getattr(function, "__func__", function))
    found = trace.outside or (Outside(Scope(trace)) if is_sourceless else None)
    if id(function) in _UNREADING or (isinstance(function, type) and hasattr(function, "_make")):
        return call()
    if found is None:
        return purity.checked(function, args, kwargs, call)
    if not deeply or id(function) in _SHALLOW:
        for x in values:
            items(x)
        values = [x for x in values if not isinstance(x, (*CONTAINERS, tuple))] if deeply else []
    if _is_viewing(function):
        source = values.pop(0) if id(function) in _VIEWING and values else getattr(function, "__self__", None)
        Walk(found, values, Depth.ALL)
        if not (isinstance(result := call(), np.ndarray) and type(source) is np.ndarray and found.has(result)):
            Walk(found, [source], Depth.ALL)
        return result
    depth = Depth.NAMED if is_sourceless else _depth(function, values)
    is_plain = type(function) is types.BuiltinFunctionType and isinstance(
        function.__self__, (types.ModuleType, *CONTAINERS)
    )
    walked = Walk(found, values if is_plain or isinstance(function, np.ufunc) else [function, *values], depth)
    if not walked.has_code:
        if walked.iterators and depth is Depth.ALL:
            items(walked.iterators[0])
        return purity.checked(function, args, kwargs, call)
    with purity.watching(walked):
        return purity.checked(function, args, kwargs, call)
