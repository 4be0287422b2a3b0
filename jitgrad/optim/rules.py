"""The update rules."""

import math
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.optim.optimizer import Optimizer, require_within
from jitgrad.trace.variable import Variable


def _flushed(average: Any) -> Any:
    """Zeroes what is about to decay into subnormal numbers, which many processors handle very slowly."""
    return np.where(abs(average) < float(np.finfo(average.dtype).tiny) * 2**20, 0, average)


def _filled(decay: float, count: Any) -> Any:
    """`1 - decay**count`: the weight that a running average has gathered since it started from zero."""
    return -np.expm1(count * (math.log(decay) if decay else -math.inf))


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(self, variables: Any = None, lr: float = 1e-3, momentum: float = 0, *, nesterov: bool = False) -> None:
        super().__init__(variables, lr)
        if nesterov and not momentum:
            raise error(ValueError, "nesterov=True needs a momentum above zero")
        self.momentum, self.nesterov = require_within("momentum", momentum), nesterov

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        if self.momentum:
            velocity = self.slot(variable, "momentum_buffer")
            velocity.assign(_flushed(self.momentum * velocity + gradient))
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        variable -= lr.astype(variable.dtype) * gradient


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    def __init__(
        self, variables: Any = None, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(variables, lr)
        self.betas = require_within("betas[0]", betas[0], 1), require_within("betas[1]", betas[1], 1)
        self.eps = require_within("eps", eps)

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        first, second = self.betas
        mean, square = self.slot(variable, "exp_avg"), self.slot(variable, "exp_avg_sq")
        count = self.slot(variable, "step", like=lr)
        count += 1
        mean.assign(_flushed(first * mean + (1 - first) * gradient))
        square.assign(_flushed(second * square + (1 - second) * (gradient * gradient)))
        # Both bias corrections go into two scalars, which leaves one division an element.
        correction = np.sqrt(_filled(second, count))
        size = (lr * correction / _filled(first, count)).astype(variable.dtype)
        eps = (self.eps * correction).astype(variable.dtype)
        variable -= size * (mean / (np.sqrt(square) + eps))
