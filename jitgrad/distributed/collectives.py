"""What a user can ask of the ranks."""

import os
import weakref
from typing import Any

from jitgrad import saving
from jitgrad.distributed.startup import current
from jitgrad.distributed.state import read
from jitgrad.optim.ranges import require_count
from jitgrad.saving.state import require_untraced
from jitgrad.trace.variable import Variable
from jitgrad.training.model import variables_of

# By id, the Variables that `load` gave each rank's own value, which the first step must not replace with rank 0's.
resumed: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()


def rank() -> int:
    """This process's number, from 0. The first call of anything in `jitgrad.distributed` waits for all the ranks."""
    return current().rank


def size() -> int:
    """The number of ranks, which is 1 without `mpiexec`."""
    return current().size


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, in order of rank. All must call it. `np.mean(gather(loss))` is the same on each."""
    require_untraced("gather cannot be called")
    return current().gather(value, "is in gather")


def share(count: int, least: int = 1) -> tuple[slice, float]:
    """This rank's slice of a batch of `count` rows, and the weight by which to multiply its mean loss.

    Averaged over the ranks, the weighted gradients are those of the whole batch. If the rows are too few to give each
    rank `least`, the ranks left over get rank 0's rows with a weight of zero, since every rank must take every step.
    """
    return current().share(require_count("count", count), require_count("least", least))


def broadcast(state: Any) -> None:
    """Gives a Module, an optimizer, a Variable or a nest of them the values that it has on rank 0. All must call it."""
    require_untraced("broadcast cannot be called")
    world = current()
    if world.size > 1:
        saving.restore(state, world.run_on_root(lambda: saving.snapshot(state), "is in broadcast"), "rank 0")


def save(path: str | os.PathLike[str], state: Any) -> None:
    """As `jg.save`, but all ranks call it, and rank 0 writes the one file.

    If `state` is a dict, the file also holds whatever the other ranks have differently, such as their random streams.
    """
    require_untraced("save cannot be called")
    current().save(path, state)


def load(path: str | os.PathLike[str], into: Any = None) -> Any:
    """As `jg.load`, but all ranks call it, and only rank 0 needs the file. Each gets the values that it saved."""
    require_untraced("load cannot be called")
    world = current()
    values = read(world, path, into)
    if into is not None:
        saving.restore(into, values, str(path))
        resumed.update({id(x): x for x in variables_of(into) if not x.trainable})
        world.split_streams()
    return values
