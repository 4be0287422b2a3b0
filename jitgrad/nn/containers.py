"""Modules that hold others by position or by name. The children are attributes, named as in PyTorch's keys."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from jitgrad.errors import error
from jitgrad.nn.module import Module, module_in


def _require_module(value: Any) -> Module:
    if module_in(value) is None:
        advice = ": call the class to make one" if isinstance(value, type) else ""
        raise error(
            TypeError, f"a container holds Modules, not {getattr(value, '__name__', type(value).__name__)}{advice}"
        )
    return value


class _Container(Module):
    def _named(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if module_in(x) is not None}

    def __len__(self) -> int:
        return len(self._named())

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and module_in(vars(self).get(name)) is not None:
            _require_module(value)  # anything else would be passed over
        super().__setattr__(name, value)


class _Sequence(_Container):
    def _name(self, index: int) -> str:
        names = list(self._named())
        if not -len(names) <= operator.index(index) < len(names):
            raise error(IndexError, f"index {index} is out of range for {len(names)} modules")
        return names[index]

    def _renumber(self, modules: list[Module]) -> None:
        for name in self._named():
            delattr(self, name)
        self.extend(modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._named().values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name(index))
        items = list(self._named().items())[index]
        return Sequential(dict(items)) if isinstance(self, Sequential) else ModuleList(x for _, x in items)

    def __setitem__(self, index: int, module: Module) -> None:
        setattr(self, self._name(index), _require_module(module))

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._renumber(modules)

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def extend(self, modules: Iterable[Module]) -> Self:
        """Adds Modules at the end."""
        number = len(self)
        for module in list(map(_require_module, modules)):
            while str(number) in vars(self):  # a slice keeps its names
                number += 1
            self.add_module(str(number), module)
        return self

    def append(self, module: Module) -> Self:
        """Adds a Module at the end."""
        return self.extend([module])

    def insert(self, index: int, module: Module) -> Self:
        """Adds a Module before `index`, and numbers them all again."""
        modules = list(self)
        modules.insert(index, _require_module(module))
        self._renumber(modules)
        return self

    def pop(self, index: int = -1) -> Any:
        """Removes and returns a Module, and numbers the rest again."""
        module = self[index]
        del self[index]
        return module


class ModuleList(_Sequence):
    """A list of Modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class Sequential(_Sequence):
    """Calls its Modules in order, each on the last one's result. One dict in their place gives them names."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, _require_module(module))
        else:
            self.extend(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleDict(_Container):
    """A dict of Modules, which are also its attributes."""

    def __init__(self, modules: Any = None) -> None:
        self.update(() if modules is None else modules)

    def __iter__(self) -> Iterator[str]:
        return iter(self._named())

    def __contains__(self, key: str) -> bool:
        return module_in(vars(self).get(key)) is not None

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return getattr(self, key)

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, _require_module(module))

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def keys(self) -> Iterable[str]:
        """The names."""
        return self._named().keys()

    def values(self) -> Iterable[Any]:
        """The Modules."""
        return self._named().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """Each name with its Module."""
        return self._named().items()

    def update(self, modules: Any) -> None:
        """Adds Modules from a dict, or from pairs."""
        for key, module in dict(modules).items():
            self[key] = module

    def pop(self, key: str) -> Any:
        """Removes and returns a Module."""
        module = self[key]
        delattr(self, key)
        return module


class Identity(Module):
    """Returns its input. It takes and ignores any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x
