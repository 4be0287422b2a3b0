"""Schedulers: objects outside the compiled step that set an optimizer's base rates, usually once an epoch.

They have PyTorch's `step` and `state_dict`. The rates are Variables, so a new one compiles nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.optim.ranges import require_count, require_within
from jitgrad.optim.schedules import as_schedule
from jitgrad.trace.scope import active


class Scheduler:
    """The base of `ByEpoch` and `ReduceLROnPlateau`."""

    _STATE: tuple[str, ...]  # the attributes that change

    def __init__(self, optimizer: Any) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise error(TypeError, f"{type(self).__name__} takes the optimizer first, not {type(optimizer).__name__}")
        self.optimizer, self.last_epoch = optimizer, 0

    def get_last_lr(self) -> list[float]:
        """The base rate of each group."""
        if active.scope:
            raise error(TraceError, "a scheduler runs between steps: call it outside jit, grad and any tape")
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """How far it has come. The rates are in the optimizer's state, and the settings are not stored."""
        return {name: getattr(self, name) for name in self._STATE}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()`, or raises and changes nothing."""
        if not isinstance(state_dict, Mapping) or not state_dict.keys() >= set(self._STATE):
            raise error(ValueError, f"the state of a {type(self).__name__} needs the keys {', '.join(self._STATE)}")
        vars(self).update({name: state_dict[name] for name in self._STATE})


class ByEpoch(Scheduler):
    """Runs a schedule, or a function of the epoch, by calls of `step()` and not by updates.

    `ByEpoch(optimizer, StepLR(30))` is PyTorch's `StepLR(optimizer, 30)`. If something else changes a rate between two
    calls, the rest of the schedule starts from a base rate that is scaled alike.
    """

    _STATE = ("last_epoch", "base_lrs", "last_lrs")

    def __init__(self, optimizer: Any, schedule: Callable[..., Any]) -> None:
        super().__init__(optimizer)
        self.schedule = as_schedule(schedule)
        self.base_lrs: list[float] = []
        self.last_lrs: list[float] = []
        self._move_to(0)

    def _move_to(self, epoch: int) -> None:
        rates = self.get_last_lr()
        known = zip(self.base_lrs, self.last_lrs, rates)
        bases = [base * (rate / last) if last else base for base, last, rate in known]
        bases += rates[len(bases) :]  # of groups that are new
        # Rounding may leave a curve that ends at zero just below it.
        rates = [require_within("a scheduled rate", max(self.schedule(epoch, base), 0.0)) for base in bases]
        self._set(rates)
        self.last_epoch, self.base_lrs, self.last_lrs = epoch, bases, rates

    def step(self) -> None:
        """Sets the rates for the next epoch."""
        self._move_to(self.last_epoch + 1)


class ReduceLROnPlateau(Scheduler):
    """Multiplies the rates by `factor` once a figure has not improved for more than `patience` calls of `step`."""

    _STATE = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter")

    def __init__(
        self,
        optimizer: Any,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(optimizer)
        if mode not in ("min", "max"):
            raise error(ValueError, f'mode must be "min" or "max", not {mode!r}')
        if threshold_mode not in ("rel", "abs"):
            raise error(ValueError, f'threshold_mode must be "rel" or "abs", not {threshold_mode!r}')
        self.mode, self.threshold_mode, self.min_lr = mode, threshold_mode, min_lr
        self.factor, self.threshold = require_within("factor", factor, 1), require_within("threshold", threshold)
        self.patience, self.cooldown = require_count("patience", patience, 0), require_count("cooldown", cooldown, 0)
        self.eps = require_within("eps", eps)
        self.best, self.num_bad_epochs, self.cooldown_counter = math.inf if mode == "min" else -math.inf, 0, 0
        self._lowest_rates()

    def _lowest_rates(self) -> list[float]:
        count = len(self.optimizer.param_groups)
        rates = self.min_lr if isinstance(self.min_lr, Sequence) else [self.min_lr] * count
        if len(rates) != count:
            raise error(ValueError, f"min_lr has {len(rates)} rates for {count} parameter groups")
        return [require_within("min_lr", rate) for rate in rates]

    def _is_better(self, figure: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        target = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return figure < target if self.mode == "min" else figure > target

    def step(self, metrics: Any) -> None:
        """Takes an epoch's figure, such as its validation loss. NaN is no improvement."""
        rates, lowest = self.get_last_lr(), self._lowest_rates()
        if np.ndim(metrics) or not hasattr(metrics, "__float__"):
            raise error(TypeError, f"step takes one number, such as the validation loss, not {metrics!r:.60}")
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_better(figure := float(metrics)):
            self.best, self.num_bad_epochs = figure, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            reduced = [max(rate * self.factor, least) for rate, least in zip(rates, lowest)]
            self._set([new if old - new > self.eps else old for old, new in zip(rates, reduced)])
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
