"""What a function that is not followed may do besides compute, which a program would not do again."""

import builtins
import contextlib
import copy
import enum
import functools
import inspect
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jitgrad.errors import Line, TraceError, error, user_line
from jitgrad.follow.constructs import require_plain
from jitgrad.follow.outside import Outside
from jitgrad.follow.twins import is_library, is_users
from jitgrad.follow.walk import Walk, is_generator
from jitgrad.trace.guards import VALUES
from jitgrad.trace.journal import Place, note
from jitgrad.trace.nests import flatten_containers
from jitgrad.trace.operand import holds_operand
from jitgrad.trace.scope import current, setting


class Kind(enum.Enum):
    """The value of each says why a program cannot stand for it."""

    PURE = ""
    DRAW = "drew random numbers, which would repeat {when}: use jg.random, or pass them in"
    CLOCK = "read the clock, which a compiled call would not do again: pass the time in as an argument"
    SYSTEM = "calls {name}, which a compiled call would not do again: call it outside the function"
    UNKNOWN = "calls {name}, which cannot be followed"  # it is asked again on every call


_KINDS = {
    **dict.fromkeys(("secrets", "uuid"), Kind.DRAW),
    **dict.fromkeys(
        ("os", "posix", "nt", "pathlib", "shutil", "tempfile", "subprocess", "socket", "_socket"), Kind.SYSTEM
    ),
    **dict.fromkeys(
        ("sqlite3", "_sqlite3", "urllib", "http", "queue", "_queue", "select", "signal", "mmap"), Kind.SYSTEM
    ),
    **dict.fromkeys(("gzip", "bz2", "lzma", "zipfile", "tarfile", "shelve"), Kind.SYSTEM),
    **dict.fromkeys(("concurrent", "multiprocessing", "asyncio", "ctypes", "matplotlib", "logging"), Kind.UNKNOWN),
    **dict.fromkeys(("glob", "genericpath", "_contextvars", "resource", "pprint", "traceback"), Kind.UNKNOWN),
}
_IMPURE = {("threading", "start"), ("warnings", "warn"), ("_warnings", "warn")}  # in packages that are otherwise pure
_IMPURE |= {(package, name) for package in ("posixpath", "ntpath") for name in ("expandvars", "expanduser", "abspath")}
_OF_PATHS = {"fspath", "joinpath", "with_name", "with_suffix", "as_posix", "Path", "PurePath", "__truediv__"}
_OF_PATHS |= {"cpu_count"}
_ASKING = {"getenv", "getpid", "getcwd", "listdir", "exists", "is_file", "read_text", "read_bytes", "get", "getLogger"}
_LOADING = ("load", "read_", "genfromtxt", "fromfile", "memmap", "mmread")
_SAVING = ("save", "tofile", "to_csv", "to_pickle", "to_parquet", "to_excel", "to_hdf", "mmwrite")
_TORCH_DRAWS = ("rand", "normal", "bernoulli", "multinomial", "poisson", "dropout", "uniform_", "manual_seed", "gumbel")
_DRAWING = {"rvs", "sample", "rsample", "random", "random_array", "rand", "resample"}
_SEEDS = ("seed", "rng", "random_state", "generator")
_BUILTINS = {id(print): Kind.UNKNOWN, id(open): Kind.SYSTEM, id(input): Kind.SYSTEM}
# A branch or a loop that calls into these can be traced into the graph, unless `undoable` finds a change in place.
_UNDOABLE = {
    *("builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections"),
    *("copy", "numpy", "scipy", "jitgrad", "types", "typing", "numbers", "statistics", "dataclasses", "mpmath"),
    "_bisect",
}
CHANGING_METHODS = {
    *("append", "appendleft", "extend", "extendleft", "insert", "remove", "pop", "popleft", "popitem", "clear", "sort"),
    *("reverse", "rotate", "add", "discard", "update", "setdefault", "move_to_end", "__setitem__", "__delitem__"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
    *("__iadd__", "__isub__", "__imul__", "__iand__", "__ior__", "__ixor__"),
}


def _owner(function: Any) -> Any:
    owner = getattr(function, "__self__", None)
    return None if isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule" else owner


def _module(function: Any) -> str:
    owner = _owner(function)
    kind = owner if isinstance(owner, type) else type(owner)
    source = function if owner is None or hasattr(function, "__func__") else kind
    return str(getattr(source, "__module__", None) or getattr(source, "__objclass__", type(source)).__module__)


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


@functools.lru_cache(maxsize=1024)
def _kind_by_name(module: str, name: str) -> Kind:
    package, space = module.partition(".")[0], getattr(sys.modules.get(module), "__dict__", {})
    if package == "time" or (package in ("datetime", "_datetime", "pandas") and name in ("now", "today", "utcnow")):
        return Kind.SYSTEM if name == "sleep" else Kind.CLOCK
    if not is_library(space | {"__name__": module}):
        return Kind.PURE if str(space.get("__file__") or ".py").endswith((".py", ".pyc")) else Kind.UNKNOWN
    if package in _KINDS:
        if name in _OF_PATHS:
            return Kind.PURE
        is_asking = name in _ASKING or name.startswith(("_path_", "_isdir"))  # where `os.path` is written in C
        return Kind.DRAW if name == "urandom" else Kind.UNKNOWN if is_asking else _KINDS[package]
    if package in ("numpy", "scipy", "pandas", "torch"):
        if name.startswith(_LOADING) or name.startswith(_SAVING):
            return Kind.UNKNOWN if name.startswith(_LOADING) else Kind.SYSTEM
        if (
            name in _DRAWING
            or module.startswith("numpy.random")
            or (package == "torch" and name.startswith(_TORCH_DRAWS))
        ):
            return Kind.DRAW
    return Kind.UNKNOWN if (package, name) in _IMPURE else Kind.PURE


def kind_of(function: Any) -> Kind:
    """As far as the function itself tells."""
    if id(function) in _BUILTINS:
        return _BUILTINS[id(function)]
    if is_users(getattr(function, "__func__", function)):
        return Kind.PURE  # it is watched as it runs
    if is_generator(function if isinstance(function, type) else type(_owner(function))):
        return Kind.DRAW
    return _kind_by_name(_module(function), _name(function))


def is_ours(function: Any) -> bool:
    """A transform goes by the name and module of the function that it follows."""
    home = function.__globals__.get("__name__") if type(function) is types.FunctionType else type(function).__module__
    return str(home).partition(".")[0] == "jitgrad"


def _may_change_operands(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a library's call is apt to write to what it is given, or to run the user's code with no hooks."""
    owner, name, package = _owner(function), _name(function), _module(function).partition(".")[0]
    if isinstance(owner, bytearray | memoryview) or (owner is not None and name in CHANGING_METHODS):
        return True
    if name.startswith("insort") or type(function).__name__ == "fortran":
        return True
    is_written = any(x is True and key.startswith("overwrite") for key, x in kwargs.items())
    if isinstance(kwargs.get("output"), np.ndarray) or (is_written and not holds_operand(args)):
        return True
    calls_back = any(map(is_users, (*args, *kwargs.values())))
    return calls_back and package in ("_bisect", "_operator", "scipy")


def undoable(function: Any, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Makes the `call` of an opaque function in a side or a rolled body, which has to leave no mark.

    A method is taken to have changed its object if it returns nothing, or if it has replaced a public attribute.
    """
    if is_ours(function) or (isinstance(function, type) and issubclass(function, BaseException)):
        return call()
    owner, name = _owner(function), _name(function)
    is_known = _module(function).partition(".")[0] in _UNDOABLE and function is not builtins.__import__
    is_pure = is_known and _kind_of_call(function, args, kwargs) is Kind.PURE
    if not is_pure or _may_change_operands(function, args, kwargs):
        require_plain(f"A call of {name}")
    attributes = getattr(owner, "__dict__", {})
    before, result = {key: x for key, x in attributes.items() if not key.startswith("_")}, call()
    is_procedure = result is None and owner is not None and name != "get" and not name.startswith("_")
    if is_procedure or any(attributes.get(key) is not x for key, x in before.items()):
        require_plain(f"A call of {name}")
    return result


def refuse(kind: Kind, name: str, line: Line | None = None) -> None:
    """Under `jit` the verdict waits for the end of the trace, since the function may do this on its first call only."""
    trace = current().trace
    message = "the function " + kind.value.format(name=name, when=trace.repeats or "on every call")
    if trace.repeats and kind is Kind.DRAW:
        raise error(TraceError, message, line)
    if trace.outside:
        trace.outside.unrepeatable.append((message, line or user_line(), kind is not Kind.UNKNOWN))


def refusing_draws(body: Callable[..., Any], when: str) -> Callable[..., Any]:
    """For the body of a loop or a `vmap`, which is traced once, however often it runs."""

    def watched(*args: Any) -> Any:
        with setting(current().trace, repeats=when, seeded={}):
            return body(*args)

    return watched


class _State(Place):
    """That of a generator which can be seeded again."""

    def get(self) -> Any:
        return self.owner.getstate() if isinstance(self.owner, random.Random) else self.owner.get_state(legacy=False)

    def set(self, value: Any) -> None:
        (self.owner.setstate if isinstance(self.owner, random.Random) else self.owner.set_state)(value)


@functools.lru_cache(maxsize=1024)
def _seed_parameters(function: Any) -> dict[str, int]:
    with contextlib.suppress(TypeError, ValueError):  # a builtin may have no signature
        return {x: i for i, x in enumerate(inspect.signature(function).parameters) if x in _SEEDS}
    return {}


def _is_seeded(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call that involves random numbers gives the same ones whenever it is traced."""
    trace, owner, name = current().trace, _owner(function), _name(function)
    if name == "seed" and _module(function).startswith("numpy.random") and owner is None:
        owner = np.random.mtrand._rand
    given = [x for x in (*args, *kwargs.values()) if x is not None]
    if any(is_generator(type(x)) and id(x) not in trace.seeded for x in given) or function is random.SystemRandom:
        return False
    if is_generator(type(owner)):
        if name in ("seed", "manual_seed") and given and isinstance(owner, random.Random | np.random.RandomState):
            if trace.outside and id(owner) not in trace.seeded:
                note(_State(trace.outside.reach(owner), "state"))
            trace.seeded[id(owner)] = owner
        return id(owner) in trace.seeded
    if _module(function).startswith(("numpy.random", "random")):
        return bool(given)
    is_default = isinstance(function, type) and _module(function).startswith("torch")
    return is_default or any(kwargs.get(x) is not None for x in _SEEDS) or any(is_generator(type(x)) for x in given)


def _may_draw(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a library's function takes a seed, and is not given one."""
    inner = getattr(function, "__func__", function)
    if not isinstance(inner, type | types.FunctionType) or not _module(function).startswith(("scipy", "pandas")):
        return False
    places, count = _seed_parameters(inner), len(args) + (inner is not function)
    return bool(places) and all(i >= count for i in places.values()) and all(kwargs.get(x) is None for x in _SEEDS)


def _kind_of_call(function: Any, args: Any, kwargs: dict[str, Any]) -> Kind:
    kind = kind_of(function)
    if kind is not Kind.PURE or not _module(function).startswith(("scipy", "pandas", "torch", "copy")):
        return kind
    if any(is_generator(type(x)) for x in (*args, *kwargs.values())):
        return Kind.DRAW
    return Kind.UNKNOWN if _may_draw(function, args, kwargs) else kind


def as_data(value: Any) -> Any:
    """A form that compares by value, or None unless the value is made of numbers, strings and plain arrays."""
    leaves, structure = flatten_containers(value)
    if not all(isinstance(x, VALUES) or type(x) is np.ndarray or hasattr(x, "__fspath__") for x in leaves):
        return None
    return structure, [(x.shape, x.dtype, x.tobytes()) if type(x) is np.ndarray else repr(x) for x in leaves]


def _asked(outside: Outside, function: Any, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Calls an unknown function. If it takes and gives data, every later call asks it again, and compares."""
    owner, name, given = _owner(function), _name(function), as_data((args, kwargs))
    is_asking = name in _ASKING
    if owner is not None and not is_asking and not is_library(vars(sys.modules.get(_module(function), builtins))):
        refuse(Kind.SYSTEM if outside.has(owner) else Kind.UNKNOWN, name)  # to call it twice may lose what it gives
        return call()
    kept, result = given and copy.deepcopy((args, kwargs)), call()
    expected = as_data(result)
    is_question = is_asking or (owner is None and result is not None and expected)
    if not (given and is_question and given == as_data((args, kwargs))):
        refuse(Kind.UNKNOWN, name)
    elif expected is None:
        outside.test(function, id(kept), lambda: function(*kept[0], **kept[1]) is result)
        outside.reach(result)
    else:
        outside.test(function, id(kept), lambda: _gives(function, kept, expected))
    return result


def _gives(function: Any, given: Any, expected: Any) -> bool:
    try:
        return bool(as_data(function(*given[0], **given[1])) == expected)
    except Exception:  # the next trace raises it, at the user's line
        return False


def checked(function: Any, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Makes the `call` of a function that is not followed, and sees that its result is not frozen unawares."""
    trace, kind = current().trace, _kind_of_call(function, args, kwargs)
    if kind is Kind.DRAW and _is_seeded(function, args, kwargs):
        result = call()
        trace.seeded.update({id(x): x for x in (result if type(result) is list else [result]) if is_generator(type(x))})
        return result
    if kind is Kind.UNKNOWN and trace.outside:
        return _asked(trace.outside, function, args, kwargs, call)
    if kind is not Kind.PURE:
        refuse(kind, _name(function))
    return call()


def _states(generators: Iterable[Any]) -> bytes:
    torch = sys.modules.get("torch")
    shared = np.random.get_state(legacy=False), random.getstate(), torch and torch.get_rng_state().numpy().tobytes()
    return pickle.dumps((shared, [x for x in generators if not isinstance(x, random.SystemRandom)]))


def _notice(found: dict[tuple[Kind, str], Line], frame: Any, event: str, builtin: Any) -> None:
    """A profile function, which sees the calls that code with no hooks makes."""
    module, name = str(frame.f_globals.get("__name__")), _name(builtin) if event == "c_call" else frame.f_code.co_name
    if event == "c_call" and module == "random":
        if name != "urandom" and (name != "seed" or frame.f_locals.get("a") is not None):
            return
        # NumPy takes entropy even for some generators that it then seeds.
        kind, name = Kind.DRAW if current().trace.repeats else Kind.UNKNOWN, "a new generator"
        while frame.f_back and is_library(frame.f_globals):
            frame = frame.f_back
    elif event == "c_call" and not is_library(frame.f_globals) and not is_generator(type(_owner(builtin))):
        kind = kind_of(builtin)
    elif event == "call" and frame.f_back and not is_library(frame.f_back.f_globals) and module != "random":
        kind, frame = _kind_by_name(module, name), frame.f_back
    else:
        return
    if kind is not Kind.PURE:
        found.setdefault((kind, name), Line(frame.f_code.co_filename, frame.f_lineno))


@contextlib.contextmanager
def watching(walk: Walk) -> Iterator[None]:
    """A block that runs code of the user's with no hooks, all of which the walk has been through."""
    generators = [x for x in walk.generators if id(x) not in current().trace.seeded]
    before, earlier, found = _states(generators), sys.getprofile(), dict[tuple[Kind, str], Line]()
    is_suspect = "random" in walk.names or any(kind_of(x) is not Kind.PURE for x in walk.callables)
    if is_suspect and earlier is None:
        sys.setprofile(functools.partial(_notice, found))
    try:
        yield
    finally:
        if is_suspect and earlier is None:
            sys.setprofile(None)
    if is_suspect and earlier is not None and getattr(earlier, "func", None) is not _notice:
        refuse(Kind.UNKNOWN, "code with no source under a profiler")
    if walk.iterators:
        refuse(Kind.UNKNOWN, "code that may advance an iterator")
    for (kind, name), line in found.items():
        refuse(kind, name, line)
    if _states(generators) != before:  # which another thread may have done
        is_sure = generators or "random" in walk.names or threading.active_count() == 1
        refuse(Kind.DRAW if is_sure else Kind.UNKNOWN, "code that may draw random numbers")
