"""`Module`: an object whose attributes hold Variables and other Modules.

Nothing is registered: the attributes are searched when asked. So a Module is an ordinary Python object, which
`deepcopy` and pickle copy with its ties, and whose changes the guards of compiled code see as they see any other's.
"""

import inspect
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jitgrad.errors import error
from jitgrad.errors.tracebacks import trim
from jitgrad.follow import followed
from jitgrad.nn.hooks import Hook, RemovableHandle, call_with_hooks
from jitgrad.nn.parameter import Buffer, floating_dtype
from jitgrad.trace.holder import Holder
from jitgrad.trace.inputs import is_array
from jitgrad.trace.storage import Storage
from jitgrad.trace.variable import Variable

_MOST_KEYS_SHOWN = 8


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(state, strict=False)` left alone."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _entries(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def module_in(value: Any) -> "Module | None":
    """The Module that `value` is, or that `jit` or `checkpoint` has wrapped in it."""
    inner = inspect.unwrap(value) if callable(value) and not isinstance(value, Module) else value
    return inner if isinstance(inner, Module) else None


def _found(name: str, value: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The Variables and Modules in an attribute."""
    if isinstance(value, Variable):
        yield name, value
    elif (module := module_in(value)) is not None:
        yield name, module
    elif not callable(value) and id(value) not in within:
        for key, item in _entries(value):
            if not isinstance(item, float | int | str):
                yield from _found(f"{name}.{key}", item, (*within, id(value)))


def _is_vacant(value: Any) -> bool:
    """Whether an attribute may be waiting for a layer."""
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def _substituted(value: Any, new: Mapping[Variable, Variable], within: tuple[int, ...] = ()) -> Any:
    """`value` with other Variables. Lists and dicts change in place."""
    if isinstance(value, Variable):
        return new.get(value, value)
    if id(value) in within:
        return value
    pairs = [(key, item, _substituted(item, new, (*within, id(value)))) for key, item in _entries(value)]
    changes = {key: after for key, before, after in pairs if after is not before}
    if changes and isinstance(value, tuple):
        return getattr(value, "_make", type(value))(after for _, _, after in pairs)
    for key, item in changes.items():
        value[key] = item
    return value


def _once(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in pairs:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


def _label(named: Iterable[tuple[str, Any]]) -> None:
    """Leaves each parameter its name, under which an optimizer that is given only parameters saves their state.

    The longest path wins, which is the outermost Module's, and of a tied parameter's names the same in any order.
    """
    for name, parameter in sorted(named, key=lambda pair: pair[0]):
        if name.count(".") >= getattr(parameter, "_name", "").count("."):
            parameter._name = name


def _listed(keys: list[str]) -> str:
    more = len(keys) - _MOST_KEYS_SHOWN
    return ", ".join(map(repr, keys[:_MOST_KEYS_SHOWN])) + (f" and {more} more" if more > 0 else "")


def _fitted(key: str, given: Any, variable: Variable) -> np.ndarray:
    try:
        value = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as failure:
        raise error(TypeError, f"{key!r} cannot be read as an array: {failure}") from None
    if not np.can_cast(value.dtype, variable.dtype, "same_kind"):
        raise error(TypeError, f"{key!r} has dtype {value.dtype} in the state, but {variable.dtype} in the module")
    if value.shape != variable.shape:
        raise error(ValueError, f"{key!r} has shape {value.shape} in the state, but {variable.shape} in the module")
    return value.astype(variable.dtype, copy=False)


class Module(Holder):
    """The base of layers and models. A subclass sets attributes in `__init__`, and defines `forward`.

    Variables and Modules are found in its attributes, also inside lists, tuples and dicts. A floating-point Variable
    is a parameter, unless it is a `Buffer` or was given to `register_buffer`.
    """

    training = True
    _buffers: Mapping[str, bool] = types.MappingProxyType({})  # whether each registered one is persistent
    _forward_hooks: tuple[Hook, ...] = ()
    _deletions = 0  # only a deletion changes the order of the attributes, which guards cannot otherwise see

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["training"] = True  # guards count the attributes, so a first `eval()` must not add one
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call computes."""
        raise error(NotImplementedError, f"{type(self).__name__} has no `forward` method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._forward_hooks:
                return call_with_hooks(self, args, kwargs)
            return followed(self.forward)(*args, **kwargs)
        except Exception as failure:
            trim(failure)
            raise

    def __setattr__(self, name: str, value: Any) -> None:
        if is_array(value) and not isinstance(value, Variable):
            if isinstance(vars(self).get(name), Variable):
                advice = f"write .{name}.assign(x) to change its value, or give it a new nn.Parameter or nn.Buffer"
                raise error(TypeError, f"{name!r} is a Variable, which an array cannot replace: {advice}")
            value = Buffer(value) if name in self._buffers else value
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._deletions += 1
        if name in self._buffers:
            self._buffers = {key: kept for key, kept in self._buffers.items() if key != name}

    def _add(self, name: str, value: Any, kind: type) -> None:
        if not (value is None or isinstance(value, kind) or isinstance(module_in(value), kind)):
            raise error(TypeError, f"{name!r} must be a {kind.__name__} or None, not {type(value).__name__}")
        if not isinstance(name, str) or not name or "." in name:
            raise error(ValueError, f"a name must be a non-empty string with no dot, not {name!r}")
        if hasattr(type(self), name):
            raise error(ValueError, f"the name {name!r} would hide an attribute of {type(self).__name__}")
        setattr(self, name, value)

    def add_module(self, name: str, module: "Module | None") -> None:
        """Sets an attribute to a Module."""
        self._add(name, module, Module)

    def register_parameter(self, name: str, parameter: Variable | None) -> None:
        """Sets an attribute to a parameter."""
        self._add(name, parameter, Variable)

    def register_buffer(self, name: str, value: Any, persistent: bool = True) -> None:
        """Sets an attribute to state that is not trained. Only a `persistent` buffer is in `state_dict()`."""
        buffer = value if value is None or isinstance(value, Variable) else Buffer(value, persistent)
        self._add(name, buffer, Variable)
        self._buffers = {**self._buffers, name: persistent}
        if buffer is not None:
            buffer.trainable = False

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Has each call end with `hook(module, args, output)`. A result other than None replaces the output."""
        return RemovableHandle(self, Hook(hook, False, bool(with_kwargs)), prepend)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Has each call start with `hook(module, args)`. A result other than None replaces the arguments."""
        return RemovableHandle(self, Hook(hook, True, bool(with_kwargs)), prepend)

    def _members(self) -> Iterator[tuple[str, Any]]:
        for name, value in list(vars(self).items()):
            if name != "_forward_hooks":
                yield from _found(name, value)

    def _guarded(self) -> Iterable[str]:
        """All of a built-in layer. A user's model may keep logs as well, which should not spoil its traces."""
        if type(self).__module__.startswith("jitgrad.nn."):
            return vars(self)
        return [k for k, x in vars(self).items() if k in vars(Module) or _is_vacant(x) or any(_found(k, x))]

    def _walk(self, prefix: str = "", within: tuple[int, ...] = ()) -> Iterator[tuple[str, "Module"]]:
        """Each Module by each path to it. A reference back to an enclosing Module is no path."""
        yield prefix, self
        within = (*within, id(self))
        for name, member in self._members():
            if isinstance(member, Module) and id(member) not in within:
                yield from member._walk(f"{prefix}.{name}" if prefix else name, within)

    def _variables(self, kinds: tuple[str, ...], recurse: bool = True) -> Iterator[tuple[str, Variable]]:
        """The Variables of these kinds by each of their names, in PyTorch's order."""
        for prefix, module in self._walk() if recurse else [("", self)]:
            own = [(name, x) for name, x in module._members() if isinstance(x, Variable)]
            for kind in kinds:
                yield from ((f"{prefix}.{k}" if prefix else k, x) for k, x in own if module._kind(k, x) == kind)

    def _kind(self, name: str, variable: Variable) -> str:
        if name in self._buffers or isinstance(variable, Buffer) or variable.dtype.kind not in "fc":
            return "buffer" if self._buffers.get(name, getattr(variable, "persistent", True)) else "transient"
        return "parameter"

    def named_modules(self) -> Iterator[tuple[str, "Module"]]:
        """This Module and each one below it, once, with its dotted name."""
        _label(self._variables(("parameter",)))
        return _once(self._walk())

    def modules(self) -> Iterator["Module"]:
        """This Module and each one below it, once."""
        return (module for _, module in self.named_modules())

    def _children(self) -> Iterator[tuple[str, "Module"]]:
        return _once((name, x) for name, x in self._members() if isinstance(x, Module) and x is not self)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """Each Module directly below this one, once, with its name."""
        _label(self._variables(("parameter",)))
        return self._children()

    def children(self) -> Iterator["Module"]:
        """Each Module directly below this one, once."""
        return (module for _, module in self.named_children())

    def named_parameters(self, recurse: bool = True) -> Iterator[tuple[str, Variable]]:
        """Each parameter, frozen or not, with its dotted name. A tied one comes once, under its first name."""
        named = list(self._variables(("parameter",), recurse))
        _label(named)
        return _once(named)

    def parameters(self, recurse: bool = True) -> Iterator[Variable]:
        """Each parameter, frozen or not, once."""
        return (x for _, x in self.named_parameters(recurse))

    def named_buffers(self, recurse: bool = True) -> Iterator[tuple[str, Variable]]:
        """Each buffer once, with its dotted name."""
        return _once(self._variables(("buffer", "transient"), recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Variable]:
        """Each buffer once."""
        return (x for _, x in self.named_buffers(recurse))

    def apply(self, function: Callable[["Module"], Any]) -> Self:
        """Calls `function` once on each Module, children before their parent."""
        seen = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for _, child in module._children():
                    visit(child)
                function(module)

        visit(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Puts this Module and those below it in training mode, which dropout and batch norm follow."""
        if not isinstance(mode, bool):
            raise error(TypeError, f"the mode must be True or False, not {type(mode).__name__}")
        if not vars(self).get("_switching"):  # a child may refer back to its parent
            self.training, self._switching = mode, True
            try:
                for _, child in self._children():
                    child.train(mode)
            finally:
                del vars(self)["_switching"]
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Thaws or freezes every parameter. Steps that are already compiled follow."""
        for parameter in self.parameters():
            parameter.trainable = bool(requires_grad)
        return self

    def astype(self, dtype: Any) -> Self:
        """Replaces the floating-point Variables by ones of `dtype`, keeping ties. Make optimizers after this."""
        dtype, new = floating_dtype(dtype), {}
        for old in (*self.parameters(), *self.buffers()):
            if old.dtype.kind == "f" and old.dtype != dtype:
                new[old] = object.__new__(type(old))
                vars(new[old]).update(vars(old), _storage=Storage(old.numpy().astype(dtype)), superseded=False)
                old.superseded = True
        for module in list(self.modules()):
            _substituted(vars(module), new)
        return self

    def to(self, dtype: Any) -> Self:
        """`astype`. There is no device to name: Variables follow the backend that uses them."""
        if isinstance(dtype, str) and dtype.startswith("cuda"):
            raise error(ValueError, 'Variables follow the backend that uses them: pass backend="cuda" when compiling')
        return self if isinstance(dtype, str) and dtype == "cpu" else self.astype(dtype)

    def _state(self) -> dict[str, Variable]:
        state: dict[str, Variable] = {}
        for key, variable in self._variables(("parameter", "buffer")):
            if state.setdefault(key, variable) is not variable:
                raise error(ValueError, f"two Variables have the name {key!r}: rename the key of one")
        return state

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and persistent buffers, under PyTorch's keys. Tied keys share one array."""
        state = self._state()
        copies = {variable: variable.numpy() for variable in set(state.values())}
        return {key: copies[variable] for key, variable in state.items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Assigns the Variables in place: all of them, or after an error, none.

        One of a tied Variable's keys is enough. Without `strict`, missing and unexpected keys are only returned.
        """
        values, left = self._checked_state(state, strict)
        for variable, value in values.items():
            variable.assign(value)
        return left

    def _checked_state(
        self, state: Mapping[str, Any], strict: bool = True
    ) -> tuple[dict[Variable, np.ndarray], IncompatibleKeys]:
        """What `load_state_dict` would assign and return."""
        if not isinstance(state, Mapping):
            raise error(TypeError, f"the state must be a dict of arrays, not {type(state).__name__}")
        own = self._state()
        given = {variable for key, variable in own.items() if key in state}
        left = IncompatibleKeys([k for k in own if own[k] not in given], [k for k in state if k not in own])
        if strict and any(left):
            faults = (f"{kind} keys {_listed(keys)}" for kind, keys in zip(("missing", "unexpected"), left) if keys)
            raise error(ValueError, f"the state does not fit this {type(self).__name__}: {'; '.join(faults)}")
        values: dict[Variable, tuple[str, np.ndarray]] = {}
        for key in filter(state.__contains__, own):
            value = _fitted(key, state[key], own[key])
            first, earlier = values.setdefault(own[key], (key, value))
            if earlier is not value and not np.array_equal(earlier, value, equal_nan=True):
                raise error(ValueError, f"{first!r} and {key!r} are tied in the module, but differ in the state")
        return {variable: value for variable, (_, value) in values.items()}, left

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, the attributes that are named after arguments of `__init__`."""
        settings = {name: vars(self).get(name, ...) for name in inspect.signature(type(self).__init__).parameters}
        if isinstance(settings.get("bias"), Variable | None) and "bias" in settings:
            settings["bias"] = settings["bias"] is not None
        return ", ".join(f"{k}={x!r}" for k, x in settings.items() if isinstance(x, int | float | str | tuple))

    def _described(self, within: tuple[int, ...]) -> str:
        within, settings = (*within, id(self)), self.extra_repr()
        children = [(name, x) for name, x in self._members() if isinstance(x, Module) and id(x) not in within]
        if not children:
            return f"{type(self).__name__}({settings})"
        lines = [settings] if settings else []
        lines += [f"({name}): {x._described(within)}" for name, x in children]
        return "\n".join([f"{type(self).__name__}(", *(textwrap.indent(line, "  ") for line in lines), ")"])

    def __repr__(self) -> str:
        return self._described(())

    def double(self) -> Self:
        """`astype(np.float64)`."""
        return self.astype(np.float64)

    def float(self) -> Self:
        """`astype(np.float32)`."""
        return self.astype(np.float32)
