"""What the layers below `nn` know of a Module: it is one object that holds named Variables."""

from collections.abc import Iterable, Iterator
from typing import Any

from jitgrad.trace.inputs import flatten
from jitgrad.trace.scope import active


class Holder:
    """An object that stands for its trainable parameters wherever a nest is differentiated."""

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """Each parameter once, with its name."""
        raise NotImplementedError

    def _guarded(self) -> Iterable[str]:
        """The attributes that a trace may depend on, though no code names them."""
        raise NotImplementedError


def _trainable(holder: Holder) -> dict[str, Any]:
    parameters = dict(holder.named_parameters())
    if active.scope:
        active.scope.trace.consulted.update(parameters.values())
    return {name: x for name, x in parameters.items() if x.trainable}


def with_parameters(nest: Any) -> Any:
    """The nest, with each Module replaced by a dict of its trainable parameters."""
    leaves, structure = flatten(nest)
    if not any(isinstance(leaf, Holder) for leaf in leaves):
        return nest
    return structure.unflatten([_trainable(leaf) if isinstance(leaf, Holder) else leaf for leaf in leaves])
