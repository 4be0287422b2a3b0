"""Makes the ranks' state alike, and takes it to and from one checkpoint."""

import os
import weakref
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import optree

from jitgrad import saving
from jitgrad.distributed.team import current
from jitgrad.graph.node import describe
from jitgrad.optim.optimizer import Optimizer
from jitgrad.saving.state import require_untraced
from jitgrad.trace.inputs import host_array, is_array
from jitgrad.trace.variable import Variable
from jitgrad.training.model import variables_of
from jitgrad.training.team import Team

OTHERS = "other_ranks"  # in a checkpoint: for each rank after the first, the values in which it differs

# By id, the Variables that `load` gave each rank's own value, which the first step must not replace with rank 0's.
resumed: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()


def checksum(value: Any) -> int:
    """Of one leaf of a nest, by which ranks compare it."""
    if not is_array(value):
        return zlib.crc32(repr(value).encode())
    array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else host_array(value)
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum(array.shape))


def shapes_of(variables: Iterable[Variable]) -> list[str]:
    """Claims, for `Team.agree`."""
    return [f"has {describe(x.shape, x.dtype)} as Variable {i}" for i, x in enumerate(variables)]


def unlike(team: Team, variables: Iterable[Variable]) -> list[Variable]:
    """Those whose values are not the same on all ranks."""
    variables = list(dict.fromkeys(variables))
    found = team.gather([checksum(x.numpy()) for x in variables], "is comparing its model", *shapes_of(variables))
    return [variable for variable, *checksums in zip(variables, *found) if len(set(checksums)) > 1]


def level(team: Team, variables: Iterable[Variable]) -> list[Variable]:
    """`Team.level` for several ranks."""
    differing = unlike(team, variables)
    for variable in differing:
        variable.assign(team.from_first(variable.numpy, "is broadcasting a Variable"))
    return differing


def optimizers_differ(team: Team, optimizer: Optimizer) -> bool:
    """Each rank accumulates gradients of its own, so those do not count."""
    state = optimizer.state_dict()
    own = {key: checksum(x) for key, x in state.items() if not key.endswith(".accumulated_gradient")}
    return any(other != own for other in team.gather(own, "is comparing its optimizer"))


def broadcast(state: Any) -> None:
    """Gives a Module, an optimizer, a Variable or a nest of them the values that it has on rank 0. All must call it."""
    require_untraced("broadcast cannot be called")
    team = current()
    if team.size > 1:
        saving.restore(state, team.from_first(lambda: saving.snapshot(state), "is in broadcast"), "rank 0")


def _by_path(values: Any) -> tuple[dict[str, Any], Any]:
    paths, leaves, structure = optree.tree_flatten_with_path(values)
    return dict(zip(map(repr, paths), leaves)), structure


def write(team: Team, path: str | os.PathLike[str], state: Any) -> None:
    """`Team.save` for several ranks."""
    if isinstance(state, Mapping):
        state = saving.snapshot(state)
        leaves = _by_path(state)[0]
        checksums = {name: checksum(x) for name, x in leaves.items()}
        first = team.from_first(lambda: checksums, "is saving", *(f"has a value at {name}" for name in leaves))
        own = {name: x for name, x in leaves.items() if checksums[name] != first[name]}
        if any(others := team.gather(own, "is saving")[1:]):
            state[OTHERS] = others
    team.from_first(lambda: saving.save(path, state), "is saving")


def read(team: Team, path: str | os.PathLike[str], into: Any = None) -> Any:
    """This rank's values. Those of rank 0 serve all, if another number of ranks wrote the file."""
    values = team.from_first(lambda: saving.read(path, into), "is loading")
    others = values.pop(OTHERS, []) if isinstance(values, dict) else []
    if team.rank == 0 or len(others) != team.size - 1:
        return values
    leaves, structure = _by_path(values)
    return structure.unflatten((leaves | others[team.rank - 1]).values())


def save(path: str | os.PathLike[str], state: Any) -> None:
    """As `jg.save`, but all ranks call it, and rank 0 writes the one file.

    If `state` is a dict, the file also holds whatever the other ranks have differently, such as their random streams.
    """
    require_untraced("save cannot be called")
    current().save(path, state)


def load(path: str | os.PathLike[str], into: Any = None) -> Any:
    """As `jg.load`, but all ranks call it, and only rank 0 needs the file. Each gets the values that it saved."""
    require_untraced("load cannot be called")
    team = current()
    values = read(team, path, into)
    if into is not None:
        saving.restore(into, values, str(path))
        resumed.update({id(x): x for x in variables_of(into) if not x.trainable})
        team.split_streams()
    return values
