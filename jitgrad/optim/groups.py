"""Parameter groups: which variables an optimizer has, and the rate and options of each."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Set
from typing import Any, NamedTuple

from jitgrad.errors import error
from jitgrad.optim.ranges import require_within
from jitgrad.trace.array import Array, lift
from jitgrad.trace.holder import Holder
from jitgrad.trace.inputs import flatten, is_array
from jitgrad.trace.operand import Operand
from jitgrad.trace.scope import active
from jitgrad.trace.variable import Variable


class Group(NamedTuple):
    """Variables that share a base rate and options."""

    variables: tuple[Variable, ...]
    rate: Variable
    options: dict[str, Any]  # those that differ from the optimizer's own attributes


def variables_in(nest: Any, prefix: str | None = "") -> Iterator[tuple[Variable, str | None]]:
    """Each Variable with its name, as far as dicts and Modules give it one.

    The name is None for the members of a set, which have another place in every run.
    """
    if isinstance(nest, Variable):
        yield nest, None if prefix is None else prefix + getattr(nest, "_name", "")
    elif isinstance(nest, Holder):
        yield from variables_in([variable for _, variable in nest.named_parameters()], prefix)
    elif type(nest) is tuple and len(nest) == 2 and isinstance(nest[0], str):  # from named_parameters(), or a dict
        if isinstance(nest[1], Variable) and prefix is not None:
            yield nest[1], prefix + nest[0]
        else:
            yield from variables_in(nest[1], None if prefix is None else f"{prefix}{nest[0]}.")
    elif isinstance(nest, list | tuple):
        for item in nest:
            yield from variables_in(item, prefix)
    elif not (flat := flatten(nest))[1].is_leaf():
        keys = (".".join(key for key in path if isinstance(key, str)) for path in flat[1].paths())
        yield from variables_in(list(zip(keys, flat[0])), prefix)
    elif isinstance(nest, Iterable) and not (isinstance(nest, str) or is_array(nest)):
        yield from variables_in(list(nest), None if isinstance(nest, Set) else prefix)
    else:
        raise error(TypeError, f"an optimizer needs jg.Variable objects, not {type(nest).__name__}")


def is_group(value: Any) -> bool:
    """Whether `value` is a parameter group, and not a nest of Variables that has a key "params"."""
    if not (isinstance(value, Mapping) and "params" in value):
        return False
    others = flatten([x for key, x in value.items() if key != "params"])[0]
    return not any(isinstance(x, Variable | Holder) for x in others)


def read_rate(rate: Variable) -> Any:
    """A float, or while recording a traced number that widens no dtype."""
    return Array(lift(rate), weak=True) if active.scope else float(rate)


def checked_rate(value: Any) -> Any:
    """A rate to assign. A traced one is taken as it is."""
    return value if isinstance(value, Operand) else require_within("lr", value)


class GroupView(MutableMapping[str, Any]):
    """A group as PyTorch shows it: a dict of "params", "lr" and every option, in which an assignment takes effect."""

    def __init__(self, optimizer: Any, group: Group) -> None:
        self.optimizer, self.group = optimizer, group

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return self.group.variables
        if key == "lr":
            return read_rate(self.group.rate)
        if key in self.group.options or not self.optimizer._is_option(key):
            return self.group.options[key]
        return getattr(self.optimizer, key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise error(TypeError, "a group's variables are fixed: use add_param_group, or set `trainable`")
        if key == "lr":
            self.group.rate.assign(checked_rate(value))
        else:
            self.optimizer._require_options([key])
            self.group.options[key] = self.optimizer._checked(key, value)

    def __delitem__(self, key: str) -> None:
        del self.group.options[key]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(["params", "lr", *self.optimizer._options(), *self.group.options]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr({**self, "params": f"{len(self.group.variables)} Variables"})
