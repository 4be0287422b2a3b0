"""The update rules. As in PyTorch, a complex parameter moves as its two parts would if they were real ones."""

import math
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.graph.build import real_dtype
from jitgrad.optim import sparse
from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.ranges import require_positive, require_within
from jitgrad.trace.functions.complex import by_parts
from jitgrad.trace.scope import as_written
from jitgrad.trace.variable import Variable

_NUMBERS = {"momentum", "dampening", "weight_decay", "eps", "alpha", "lr_decay", "initial_accumulator_value"}
_FLAGS = {"nesterov", "amsgrad", "centered", "maximize", "decoupled_weight_decay"}


def _flush_limit(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).tiny) * 2**20


def flushed(average: Any) -> Any:
    """Zeroes what is about to decay into subnormal numbers, which many processors handle very slowly."""
    return by_parts(lambda x: np.where(abs(x) < _flush_limit(x.dtype), 0, x), average)


def _flushed_square(average: Any, eps: float, decay: float = 0) -> Any:
    """An average of squares is flushed only if `eps` hides the root of all that it could have gathered meanwhile."""
    return flushed(average) if _flush_limit(average.dtype) <= (1 - decay) * (1e-5 * eps) ** 2 else average


def _squared(x: Any) -> Any:
    return by_parts(lambda part: part * part, x)


def _normalised(change: Any, square: Any, eps: Any) -> Any:
    return by_parts(lambda x, size: x / (np.sqrt(size) + eps), change, square)


def _filled(decay: float, count: Any) -> Any:
    """`1 - decay**count`: the weight that a running average has gathered since it started from zero."""
    return -np.expm1(count * (math.log(decay) if decay else -math.inf))


class _Standard(Optimizer):
    """What PyTorch's optimizers have in common: checked options, `maximize` and `weight_decay`."""

    maximize: bool
    weight_decay: float

    def _checked(self, name: str, value: Any) -> Any:
        if name == "betas":
            if np.shape(value) != (2,):
                raise error(ValueError, f"betas must be two numbers, not {value!r}")
            return tuple(require_within(f"betas[{i}]", beta, 1) for i, beta in enumerate(value))
        if name in _FLAGS:
            return bool(value)
        return require_within(name, value) if name in _NUMBERS else super()._checked(name, value)

    def _configure(self, **options: Any) -> None:
        for name, value in options.items():
            setattr(self, name, value)
        for group in self.groups if type(self).__module__ == __name__ else ():  # a subclass may yet add options
            self._require_options(group.options)

    def _directed(self, variable: Variable, gradient: Any, penalised: bool = True) -> Any:
        gradient = -gradient if self.maximize else gradient
        return gradient + self.weight_decay * variable if self.weight_decay and penalised else gradient

    def _assign(self, variable: Variable, value: Any) -> None:
        """Weight decay takes the weights of dead units towards the subnormals too."""
        variable.assign(flushed(value) if self.weight_decay else value)


class SGD(_Standard):
    """Stochastic gradient descent, with optional momentum. `common` are the keywords of `Optimizer`."""

    momentum: float
    dampening: float
    nesterov: bool

    def __init__(
        self,
        variables: Any = None,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(variables, lr, **common)
        self._configure(
            momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov, maximize=maximize
        )
        if self.nesterov and (self.dampening or not self.momentum):
            raise error(ValueError, "nesterov=True needs a momentum above zero, and no dampening")

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        gradient = self._directed(variable, gradient)
        if self.momentum:
            velocity, push = self.slot(variable, "momentum_buffer"), gradient
            if self.dampening:  # the gradient that starts the buffer is not damped
                push = np.where((self.count(variable) == 1) & (velocity == 0), push, (1 - self.dampening) * push)
            velocity.assign(flushed(self.momentum * velocity + push))
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        self._assign(variable, variable - lr.astype(variable.dtype) * gradient)


class Adam(_Standard):
    """Adam (Kingma and Ba, 2015). `common` are the keywords of `Optimizer`."""

    betas: tuple[float, float]
    eps: float
    amsgrad: bool
    decoupled_weight_decay: bool

    def __init__(
        self,
        variables: Any = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(variables, lr, **common)
        self._configure(
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        first, second = self.betas
        gradient = self._directed(variable, gradient, penalised=not self.decoupled_weight_decay)
        mean, square = self.slot(variable, "exp_avg"), self.slot(variable, "exp_avg_sq")
        count = self.count(variable)
        mean.assign(flushed(first * mean + (1 - first) * gradient))
        square.assign(_flushed_square(second * square + (1 - second) * _squared(gradient), self.eps, second))
        if self.amsgrad:
            largest = self.slot(variable, "max_exp_avg_sq")
            square = largest.assign(by_parts(np.maximum, largest, square))
        # Both bias corrections go into two scalars, which leaves one division an element.
        with as_written():  # these exponentials cannot overflow
            correction = np.sqrt(_filled(second, count))
            size = (lr * correction / _filled(first, count)).astype(variable.dtype)
        eps = (self.eps * correction).astype(real_dtype(variable.dtype))
        start = variable
        if self.weight_decay and self.decoupled_weight_decay:
            start = variable * (1 - lr * self.weight_decay).astype(variable.dtype)
        self._assign(variable, start - size * _normalised(mean, square, eps))


class AdamW(Adam):
    """Adam with weight decay that bypasses the averages (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        variables: Any = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(variables, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **common)


class SparseAdam(_Standard):
    """Adam on only the rows that were looked up: the others keep their values and their averages.

    `common` are the keywords of `Optimizer`.
    """

    betas: tuple[float, float]
    eps: float

    def __init__(
        self,
        variables: Any = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(variables, lr, **common)
        self._configure(betas=betas, eps=eps, maximize=maximize)

    def _checked(self, name: str, value: Any) -> Any:
        return require_positive(name, value) if name == "eps" else super()._checked(name, value)

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        first, second = self.betas
        part = sparse.looked_up(-gradient if self.maximize else gradient)
        means, squares = self.slot(variable, "exp_avg"), self.slot(variable, "exp_avg_sq")
        mean = flushed(first * part.read(means) + (1 - first) * part.gradient)
        square = second * part.read(squares) + (1 - second) * _squared(part.gradient)
        square, count = _flushed_square(square, self.eps, second), self.count(variable)
        with as_written():  # these exponentials cannot overflow
            size = (lr * np.sqrt(_filled(second, count)) / _filled(first, count)).astype(variable.dtype)
        part.write(variable, part.read(variable) - size * _normalised(mean, square, self.eps))
        part.write(means, mean)
        part.write(squares, square)


class RMSprop(_Standard):
    """Divides the gradient by its running root mean square. `common` are the keywords of `Optimizer`."""

    alpha: float
    eps: float
    momentum: float
    centered: bool

    def __init__(
        self,
        variables: Any = None,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(variables, lr, **common)
        self._configure(
            alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered, maximize=maximize
        )

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        gradient = self._directed(variable, gradient)
        square: Any = self.slot(variable, "square_avg")
        average = self.alpha * square + (1 - self.alpha) * _squared(gradient)
        square.assign(_flushed_square(average, self.eps, self.alpha))
        if self.centered:
            mean = self.slot(variable, "grad_avg")
            mean.assign(flushed(self.alpha * mean + (1 - self.alpha) * gradient))
            # For a steady gradient, rounding can take it below zero.
            square = by_parts(lambda x: np.maximum(x, 0), square - _squared(mean))
        change = _normalised(gradient, square, self.eps)
        if self.momentum:
            velocity = self.slot(variable, "momentum_buffer")
            change = velocity.assign(flushed(self.momentum * velocity + change))
        self._assign(variable, variable - lr.astype(variable.dtype) * change)


class Adagrad(_Standard):
    """Divides the gradient by the root of the sum of all its squares. `common` are the keywords of `Optimizer`."""

    lr_decay: float
    initial_accumulator_value: float
    eps: float

    def __init__(
        self,
        variables: Any = None,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(variables, lr, **common)
        self._configure(
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        gradient = self._directed(variable, gradient)
        ones = 1 + 1j if variable.dtype.kind == "c" else 1
        total = self.slot(variable, "sum", initial=self.initial_accumulator_value * ones)
        part = sparse.quickest(gradient)
        part.write(total, squares := _flushed_square(part.read(total) + _squared(part.gradient), self.eps))
        size = (lr / (1 + (self.count(variable) - 1) * self.lr_decay)).astype(variable.dtype)
        value = part.read(variable) - size * _normalised(part.gradient, squares, self.eps)
        part.write(variable, flushed(value) if self.weight_decay else value)
