"""Makes the ranks' state alike, and takes it to and from one checkpoint."""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jitgrad import saving
from jitgrad.errors import error
from jitgrad.graph.node import describe
from jitgrad.optim import stored
from jitgrad.optim.optimizer import Optimizer
from jitgrad.trace.inputs import host_array, is_array
from jitgrad.trace.nests import flatten_containers
from jitgrad.trace.variable import Variable
from jitgrad.training.process_group import ProcessGroup

OTHERS = "other_ranks"  # in a checkpoint: for each rank after the first, the values in which it differs


def checksum(value: Any) -> int:
    """Of one leaf of a nest, by which ranks compare it."""
    if not is_array(value):
        return zlib.crc32(repr(value).encode())
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else host_array(value)
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum(array.shape))


def shapes_of(variables: Iterable[Variable]) -> list[str]:
    """Claims, for `ProcessGroup.agree`."""
    return [f"has {describe(x.shape, x.dtype)} as Variable {i}" for i, x in enumerate(variables)]


def differing_variables(world: ProcessGroup, variables: Iterable[Variable]) -> list[Variable]:
    """Those whose values are not the same on all ranks."""
    variables = list(dict.fromkeys(variables))
    found = world.gather([checksum(x.numpy()) for x in variables], "is comparing its model", *shapes_of(variables))
    return [variable for variable, *checksums in zip(variables, *found) if len(set(checksums)) > 1]


def broadcast_variables(world: ProcessGroup, variables: Iterable[Variable]) -> list[Variable]:
    """`ProcessGroup.broadcast_variables` for several ranks."""
    differing = differing_variables(world, variables)
    for variable in differing:
        variable.assign(world.run_on_root(variable.numpy, "is broadcasting a Variable"))
    return differing


def require_same_order(world: ProcessGroup, optimizer: Optimizer) -> None:
    """Ranks pair their Variables by place, and a Module that is built from a set has another order on each."""
    first, *others = world.gather(optimizer._state.names(), "is comparing its parameters' names")
    for rank, names in enumerate(others, 1):
        if names != first and sorted(names) == sorted(first):
            own, other = next(pair for pair in zip(first, names) if pair[0] != pair[1])
            found = f"the ranks differ: rank 0 lists {own!r} where rank {rank} lists {other!r}"
            raise error(RuntimeError, f"{found}: build the model in one order on all")


def optimizers_differ(world: ProcessGroup, optimizer: Optimizer) -> bool:
    """Each rank accumulates gradients of its own, and may know other names, so those do not count."""
    saved = stored.decoded(optimizer.state_dict())
    state = stored.encoded(saved._replace(entries=[x._replace(name="") for x in saved.entries]))
    own = {key: checksum(x) for key, x in state.items() if not key.endswith(".accumulated_gradient")}
    return any(other != own for other in world.gather(own, "is comparing its optimizer"))


def _by_path(values: Any) -> tuple[dict[str, Any], Any]:
    leaves, structure = flatten_containers(values)
    return dict(zip(map(repr, structure.paths()), leaves)), structure


def write(world: ProcessGroup, path: str | os.PathLike[str], state: Any) -> None:
    """`ProcessGroup.save` for several ranks."""
    if isinstance(state, Mapping):
        state = saving.snapshot(state)
        leaves = _by_path(state)[0]
        checksums = {name: checksum(x) for name, x in leaves.items()}
        first = world.run_on_root(lambda: checksums, "is saving", *(f"has a value at {name}" for name in leaves))
        own = {name: x for name, x in leaves.items() if checksums[name] != first[name]}
        if any(others := world.gather(own, "is saving")[1:]):
            state[OTHERS] = others
    world.run_on_root(lambda: saving.save(path, state), "is saving")


def read(world: ProcessGroup, path: str | os.PathLike[str], into: Any = None) -> Any:
    """This rank's values. Those of rank 0 serve all, if another number of ranks wrote the file."""
    values = world.run_on_root(lambda: saving.read(path, into), "is loading")
    others = values.pop(OTHERS, []) if isinstance(values, dict) else []
    if world.rank == 0 or len(others) != world.size - 1:
        return values
    leaves, structure = _by_path(values)
    return structure.unflatten((leaves | others[world.rank - 1]).values())
