"""The names that a user knows things by: a function's arguments, what its guards watch, Modules and Variables."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.backends.interface import Dynamic, Static
from jitgrad.trace.guards import Guard
from jitgrad.trace.holder import Holder
from jitgrad.trace.nests import Structure
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable


def users_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The loss of an optimizer's step, and the `forward` of a Module."""
    if isinstance(function, functools.partial) and getattr(function.func, "__qualname__", "") == "Optimizer._step":
        function = function.args[0]
    return getattr(function, "forward", function) if isinstance(function, Holder) else function


def function_name(function: Callable[..., Any]) -> str:
    """The name of the user's function, under any wrappers."""
    function = users_function(function)
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return f"{type(function.__self__).__name__}.{name}" if isinstance(function, types.MethodType) else name


def argument_name(function: Callable[..., Any], path: Sequence[Any]) -> str:
    """`path` leads into `(args, kwargs)`."""
    by_keyword, first, *keys = path
    positional: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # a builtin may have no signature
        parameters = inspect.signature(users_function(function)).parameters.values()
        positional = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    name = first if by_keyword else positional[first] if first < len(positional) else f"args[{first}]"
    return name + "".join(f"[{key!r}]" for key in keys)


def _has_children(module: Any) -> bool:
    return next(module.children(), None) is not None


class Members:
    """Names the Variables, Modules and arrays among some named objects, and all that those hold."""

    def __init__(self, named: Iterable[tuple[str, Any]]) -> None:
        self._names: dict[int, str] = {}
        self.optimizer_state: set[Variable] = set()
        self._named = named = list(named)  # so that no other object takes an id
        self._add_modules({id(x): (name, x) for name, x in reversed(named) if isinstance(x, Holder)}.values())
        self._add((name, x) for name, x in named if name and isinstance(x, Variable | np.ndarray))
        for optimizer in {id(x): x for _, x in named if hasattr(type(x), "_named_state")}.values():
            for role, variable, parameter in optimizer._named_state():
                owner = type(optimizer).__name__ if parameter is None else self.of(parameter, "a Variable")
                self._add([(f"{role} of {owner}", variable)])
                self.optimizer_state.add(variable)

    def _add(self, named: Iterable[tuple[str, object]]) -> None:
        for name, value in named:
            self._names.setdefault(id(value), name)

    def _add_modules(self, modules: Iterable[tuple[str, Any]]) -> None:
        """One model's names are its `state_dict` keys. Several are told apart by what the code calls them."""
        modules = list(modules)
        inner = {id(child) for _, x in modules for child in x.children()}
        roots = [(name, x) for name, x in modules if id(x) not in inner] or modules[:1]
        for name, root in roots:
            name = name or type(root).__name__
            prefix = f"{name}." if len(roots) > 1 else ""
            self._add([(name, root)])
            self._add((f"{name}.{key}" if key[:1].isdigit() else prefix + key, x) for key, x in root.named_modules())
            self._add((prefix + key, x) for key, x in (*root.named_parameters(), *root.named_buffers()))

    def of(self, value: object, default: str = "") -> str:
        """The name of an object, or `default`."""
        return self._names.get(id(value), default)

    def layer(self, layer: object, op: str = "") -> str:
        """As in `encoder.0 (Linear)`. Of a layer that is made of others, the op says more than the class does."""
        name, kind = self.of(layer), type(layer).__name__
        if op and isinstance(layer, Holder) and _has_children(layer):
            return f"{name or kind} ({op})"
        return f"{name} ({kind})" if name not in ("", kind) else kind


class Names:
    """The names around one trace. Each is worked out when it is asked for."""

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Structure,
        parameters: Sequence[Dynamic | Static],
        guards: Sequence[Guard],
        cells: Mapping[int, str],
        inputs: Sequence[Guard] = (),
    ) -> None:
        self.function, self.structure, self.parameters = function, structure, parameters
        self.guards, self._cells, self._inputs = guards, cells, inputs

    def leaf(self, number: int) -> str:
        """The name of a leaf of the arguments."""
        return argument_name(self.function, self._paths[number])

    @functools.cached_property
    def _paths(self) -> list[tuple[Any, ...]]:
        return self.structure.paths()

    @functools.cached_property
    def arguments(self) -> list[str]:
        """Of the leaves that are run-time values."""
        given = [self.leaf(i) for i, x in enumerate(self.parameters) if isinstance(x, Dynamic)]
        return given + list(map(self.guard, self._inputs))

    @functools.cached_property
    def _static(self) -> list[tuple[str, object]]:
        return [(self.leaf(i), x.value) for i, x in enumerate(self.parameters) if isinstance(x, Static)]

    @functools.cached_property
    def _holders(self) -> dict[int, Guard | str]:
        """For each object, the first guard that found it, or else the argument that it is."""
        found: dict[int, Guard | str] = {id(x.expected): x for x in reversed(self.guards)}
        return found | {id(value): name for name, value in self._static}

    def _path(self, value: object, depth: int) -> str:
        holder = self._holders.get(id(value), "") if depth else ""
        return holder if isinstance(holder, str) else self.guard(holder, depth - 1)

    def guard(self, guard: Guard, depth: int = 8) -> str:
        """The expression that a guard watches, such as `config.rates[0]`."""
        if guard.owner is active:
            return "gradient_override_map"
        if guard.kind in ("bytes", "layout", "test") and isinstance(guard.owner, np.ndarray):
            views = (x.owner for x in self.guards if x.kind == "layout" and x.owner.base is guard.owner)
            return self._path(guard.owner, depth) or self._path(next(views, guard), depth) or "an array"
        if isinstance(guard.owner, types.CellType):
            return self._cells.get(id(guard.owner), "a closure's variable")
        if guard.kind == "item" and isinstance(guard.owner, dict) and "__builtins__" in guard.owner:
            return guard.key
        owner = self._path(guard.owner, depth) or getattr(guard.owner, "__name__", type(guard.owner).__name__)
        if guard.kind == "length":
            return f"len({owner})"
        if guard.kind in ("elements", "test"):
            return owner if guard.kind == "test" or guard.key is None else f"the attributes of a {guard.key}"
        return f"{owner}.{guard.key}" if guard.kind != "item" else f"{owner}[{guard.key!r}]"

    @functools.cached_property
    def members(self) -> Members:
        """The names of the Modules, Variables and arrays that the trace can reach."""
        kinds = Holder | Variable | np.ndarray
        held = [(self.guard(x), x.expected) for x in self.guards if isinstance(x.expected, kinds)]
        return Members([*self._static, *held, *(("", x.owner) for x in self.guards)])
