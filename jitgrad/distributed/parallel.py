"""The wrapper that makes an optimizer train with the other ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitgrad.distributed import collectives, state
from jitgrad.distributed.averaging import Averaging
from jitgrad.distributed.startup import current
from jitgrad.errors import error
from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.ranges import require_count
from jitgrad.saving.state import require_untraced


class DataParallel:
    """Makes `optimizer` average its gradients over the ranks of an MPI job. With no job, it trains as before.

    It has all the optimizer's methods and attributes. Every rank must make it, and take the same steps. The ranks
    start from rank 0's Variables and optimizer state, and each gets a random stream of its own.

    Small gradients are sent together, in buckets of up to `bucket_bytes`. With `overlap`, a thread sends each bucket
    while the backward pass goes on, which needs a core to spare.
    """

    optimizer: Optimizer

    def __init__(self, optimizer: Optimizer, *, bucket_bytes: int = 4 << 20, overlap: bool = False) -> None:
        require_untraced("DataParallel cannot be called")
        if isinstance(optimizer, DataParallel) or isinstance(getattr(optimizer, "reduce_gradients", None), Averaging):
            raise error(ValueError, "this optimizer is already wrapped in DataParallel")
        if not isinstance(optimizer, Optimizer):
            raise error(TypeError, f"DataParallel wraps an optimizer, not {type(optimizer).__name__}")
        if not optimizer._state.lists(optimizer.variables or ()):
            raise error(ValueError, "a set has another order on each rank: give the optimizer its variables in a list")
        averaging = Averaging(optimizer, require_count("bucket_bytes", bucket_bytes), bool(overlap))
        world = current()
        if world.size > 1:
            state.require_same_order(world, optimizer)
            world.broadcast_variables(optimizer.variables or ())
            if state.optimizers_differ(world, optimizer):
                collectives.broadcast(optimizer)
            world.split_streams()
        optimizer.reduce_gradients = averaging
        vars(self)["optimizer"] = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer" or name.startswith("__"):  # a copy is asked for these before it has its state
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "reduce_gradients":  # the user's hook follows the average, and never replaces it
            averaging: Any = self.optimizer.reduce_gradients
            averaging.then = value
        else:
            setattr(self.optimizer, name, value)

    def __repr__(self) -> str:
        return f"DataParallel({self.optimizer!r})"

    def state_dict(self) -> dict[str, np.ndarray]:
        """The optimizer's own, so it loads with or without the wrapper."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the optimizer's state on this rank. Call it on all."""
        self.optimizer.load_state_dict(state_dict)
