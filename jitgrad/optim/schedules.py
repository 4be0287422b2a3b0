"""Learning-rate schedules: array code of the number of updates made so far, which compiles into the step.

The names and arguments are PyTorch's, without the optimizer.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.optim.ranges import require_count, require_positive, require_within
from jitgrad.optim.step_number import at_step


class Schedule:
    """The base of schedules. A subclass defines `__call__`. `a * b` applies `a` and then `b`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Schedule":
        if args and hasattr(args[0], "param_groups"):
            name = cls.__name__
            by_update, by_epoch = f"`optimizer.schedule = {name}(...)`", f"`optim.ByEpoch(optimizer, {name}(...))`"
            raise error(TypeError, f"a schedule takes no optimizer: write {by_update} to count updates, or {by_epoch}")
        return super().__new__(cls)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        """The rate of the update that follows `step` earlier ones, from the base rate `lr`."""
        raise NotImplementedError

    def __mul__(self, other: Callable[..., Any]) -> "Schedule":
        return _Product([self, other])

    def __rmul__(self, other: Callable[..., Any]) -> "Schedule":
        return _Product([other, self])


def as_schedule(schedule: Any) -> Schedule:
    """A Schedule as it is, and a function of the step as a factor."""
    return schedule if isinstance(schedule, Schedule) else LambdaLR(schedule)


class LambdaLR(Schedule):
    """Multiplies the rate by `lr_lambda(step)`, which is compiled into the step."""

    def __init__(self, lr_lambda: Callable[[Any], Any]) -> None:
        if not callable(lr_lambda) or isinstance(lr_lambda, type):
            raise error(TypeError, f"a schedule must be a Schedule or a function of the step, not {lr_lambda!r}")
        self.lr_lambda = lr_lambda

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return lr * at_step(self.lr_lambda, step)


class ConstantLR(Schedule):
    """Multiplies the rate by `factor` for the first `total_iters` updates."""

    def __init__(self, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor, self.total_iters = require_within("factor", factor), require_count("total_iters", total_iters, 0)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return lr * np.where(step < self.total_iters, self.factor, 1.0)


class LinearLR(Schedule):
    """A factor that goes from `start_factor` to `end_factor` in `total_iters` updates, and stays there."""

    def __init__(self, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5) -> None:
        self.start_factor = require_within("start_factor", start_factor)
        self.end_factor = require_within("end_factor", end_factor)
        self.total_iters = require_count("total_iters", total_iters)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        done = np.minimum(step / self.total_iters, 1)
        return lr * (self.start_factor * (1 - done) + self.end_factor * done)


class WarmupLR(Schedule):
    """Rises in equal steps from `lr / warmup_steps` at the first update to `lr` at update number `warmup_steps`."""

    def __init__(self, warmup_steps: int) -> None:
        self.warmup_steps = require_count("warmup_steps", warmup_steps, 0)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return lr * np.minimum((step + 1) / max(self.warmup_steps, 1), 1)


class StepLR(Schedule):
    """Multiplies the rate by `gamma` after every `step_size` updates."""

    def __init__(self, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = require_count("step_size", step_size), require_within("gamma", gamma)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return lr * self.gamma ** (step // self.step_size)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` after every update."""

    def __init__(self, gamma: float) -> None:
        super().__init__(1, gamma)


class MultiStepLR(Schedule):
    """Multiplies the rate by `gamma` as the number of updates reaches each milestone."""

    def __init__(self, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones = tuple(require_count("a milestone", x, 0) for x in milestones)
        self.gamma = require_within("gamma", gamma)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return math.prod((np.where(step < x, 1.0, self.gamma) for x in self.milestones), start=lr)


class PolynomialLR(Schedule):
    """Falls to zero in `total_iters` updates, as the share that is left to the power `power`."""

    def __init__(self, total_iters: int = 5, power: float = 1.0) -> None:
        self.total_iters, self.power = require_count("total_iters", total_iters), require_within("power", power)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return lr * np.maximum(1 - step / self.total_iters, 0) ** self.power


def _cosine(done: Any, start: Any, end: Any) -> Any:
    return end + (start - end) * (1 + np.cos(math.pi * done)) / 2


class CosineAnnealingLR(Schedule):
    """Falls to the rate `eta_min` along half a cosine in `T_max` updates. As in PyTorch, it then rises again."""

    def __init__(self, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = require_count("T_max", T_max), require_within("eta_min", eta_min)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return _cosine(step / self.T_max, lr, self.eta_min)


class CosineAnnealingWarmRestarts(Schedule):
    """Falls to `eta_min` along half a cosine in `T_0` updates, and starts again, each time `T_mult` times as long."""

    def __init__(self, T_0: int, T_mult: int = 1, eta_min: float = 0.0) -> None:
        self.T_0, self.T_mult = require_count("T_0", T_0), require_count("T_mult", T_mult)
        self.eta_min = require_within("eta_min", eta_min)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        if self.T_mult == 1:
            return _cosine(step % self.T_0 / self.T_0, lr, self.eta_min)
        starts = [0]
        while (following := self.T_0 + starts[-1] * self.T_mult) < 2**53:
            starts.append(following)
        start = np.where(np.expand_dims(step, -1) >= np.array(starts), np.array(starts, float), 0).max(-1)
        return _cosine((step - start) / (self.T_0 + start * (self.T_mult - 1)), lr, self.eta_min)


class OneCycleLR(Schedule):
    """Rises from `max_lr / div_factor` to `max_lr`, falls to its start over `final_div_factor`, and stays there.

    The base rate is not used. A schedule sets the rate alone, so `cycle_momentum=False` must be given.
    """

    def __init__(
        self,
        max_lr: float,
        total_steps: int,
        *,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        if cycle_momentum:
            raise error(ValueError, "a schedule sets the rate and not the momentum: pass cycle_momentum=False")
        if anneal_strategy not in ("cos", "linear"):
            raise error(ValueError, f'anneal_strategy must be "cos" or "linear", not {anneal_strategy!r}')
        self.max_lr, self.total_steps = require_within("max_lr", max_lr), require_count("total_steps", total_steps)
        self.pct_start, self.anneal_strategy = require_within("pct_start", pct_start, 1), anneal_strategy
        self.div_factor = require_positive("div_factor", div_factor)
        self.final_div_factor = require_positive("final_div_factor", final_div_factor)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        first, peak = self.max_lr / self.div_factor, self.pct_start * self.total_steps - 1
        # Both phases are the one curve, walked away from the peak.
        rising = step < peak
        done = np.minimum(abs(step - peak) / np.where(rising, peak, self.total_steps - 1 - peak), 1)
        end = np.where(rising, first, first / self.final_div_factor)
        if self.anneal_strategy == "cos":
            return _cosine(done, self.max_lr, end)
        return self.max_lr + (end - self.max_lr) * done


class WarmupCosineLR(WarmupLR):
    """Warms up, falls along half a cosine to the rate `eta_min` after `total_steps` updates in all, and stays there."""

    def __init__(self, warmup_steps: int, total_steps: int, eta_min: float = 0.0) -> None:
        super().__init__(warmup_steps)
        self.total_steps = require_count("total_steps", total_steps, self.warmup_steps + 1)
        self.eta_min = require_within("eta_min", eta_min)

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        done = np.clip((step - self.warmup_steps) / (self.total_steps - self.warmup_steps), 0, 1)
        return _cosine(done, super().__call__(step, lr), self.eta_min)


class SequentialLR(Schedule):
    """Moves on to the next schedule at each milestone. Each counts its updates from zero."""

    def __init__(self, schedulers: Iterable[Callable[..., Any]], milestones: Iterable[int]) -> None:
        self.schedulers = tuple(map(as_schedule, schedulers))
        self.milestones = tuple(require_count("a milestone", x, 0) for x in milestones)
        if len(self.schedulers) != len(self.milestones) + 1:
            given = f"{len(self.schedulers)} and {len(self.milestones)}"
            raise error(ValueError, f"SequentialLR needs one more schedule than milestones, not {given}")
        if any(a > b for a, b in itertools.pairwise(self.milestones)):
            raise error(ValueError, f"milestones must be in rising order, not {list(self.milestones)}")

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        rate = self.schedulers[0](step, lr)
        for start, schedule in zip(self.milestones, self.schedulers[1:]):
            rate = np.where(step < start, rate, schedule(np.maximum(step - start, 0), lr))
        return rate


class _Product(Schedule):
    def __init__(self, schedulers: Iterable[Callable[..., Any]]) -> None:
        self.schedulers = tuple(map(as_schedule, schedulers))

    def __call__(self, step: Any, lr: Any = 1.0) -> Any:
        return functools.reduce(lambda rate, schedule: schedule(step, rate), self.schedulers, lr)


class ChainedScheduler(_Product):
    """Applies several schedules at once: the rate of each is the base rate of the next.

    PyTorch chains each one's change to the last rate instead. Where that gives another curve, this warns.
    """

    def __init__(self, schedulers: Iterable[Callable[..., Any]]) -> None:
        super().__init__(schedulers)
        # In PyTorch these set the rate, whatever the others have made of it.
        setting = LambdaLR, OneCycleLR, CosineAnnealingWarmRestarts
        if len(self.schedulers) > 1 and any(
            getattr(x, "eta_min", 0) or isinstance(x, setting) for x in self.schedulers
        ):
            found = "with eta_min, LambdaLR, OneCycleLR or warm restarts, PyTorch's ChainedScheduler has another curve"
            meaning = "here each schedule's rate is the base rate of the next: if you mean that, write a * b"
            warnings.warn(f"{found}; {meaning}", stacklevel=2)
