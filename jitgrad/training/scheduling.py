"""The schedulers that `fit` steps after each epoch."""

from typing import Any

from jitgrad.errors import error
from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.schedulers import ReduceLROnPlateau, Scheduler
from jitgrad.training.history import History, latest
from jitgrad.training.stopping import EarlyStopping


def schedulers_of(given: Any, optimizer: Optimizer) -> list[Any]:
    """A list of none, one or several, each checked to be for this optimizer."""
    schedulers = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for scheduler in schedulers:
        if not isinstance(scheduler, Scheduler):
            kinds = "optim.ByEpoch(optimizer, schedule) or optim.ReduceLROnPlateau(optimizer)"
            raise error(TypeError, f"scheduler must be {kinds}, not {type(scheduler).__name__}")
        if scheduler.optimizer.groups is not optimizer.groups:
            raise error(ValueError, "the scheduler is for another optimizer than the one that fit was given")
    return schedulers


def require_goal(schedulers: list[Any], stopping: EarlyStopping, is_given: bool) -> None:
    """Raises unless a `monitor` or `mode` that `is_given` has a use, and all that follow the figure agree on it."""
    modes = {x.mode for x in schedulers if isinstance(x, ReduceLROnPlateau)}
    if is_given and not (modes or stopping.patience):
        raise error(ValueError, "monitor and mode are for early stopping or ReduceLROnPlateau: give patience too")
    for mode in modes - {stopping.mode}:
        found = f"ReduceLROnPlateau has mode={mode!r}, but fit monitors {stopping.monitor} with mode={stopping.mode!r}"
        raise error(ValueError, f"{found}: give them the same mode")


def step_schedulers(schedulers: list[Any], history: History, monitor: str) -> None:
    """Sets the rates for the next epoch."""
    for scheduler in schedulers:
        scheduler.step(*[latest(history, monitor)] if isinstance(scheduler, ReduceLROnPlateau) else [])
