"""Losses, as Modules. Weights are buffers, so they are in `state_dict()`."""

from typing import Any

from jitgrad.nn import losses
from jitgrad.nn.module import Module
from jitgrad.nn.parameter import Buffer
from jitgrad.trace.variable import Variable


def _buffer(weight: Any) -> Variable | None:
    return weight if weight is None or isinstance(weight, Variable) else Buffer(weight)


class CrossEntropyLoss(Module):
    """`nn.cross_entropy` as a Module. With no `axis`, classes are on axis 1 or the last, whichever alone fits."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        axis: int | None = None,
    ) -> None:
        self.weight = _buffer(weight)
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.axis = label_smoothing, axis

    def forward(self, x: Any, target: Any) -> Any:
        return losses.cross_entropy(
            x,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            axis=losses.class_axis(x, target) if self.axis is None else self.axis,
        )


class NLLLoss(Module):
    """`nn.nll_loss` as a Module. It finds the classes as `CrossEntropyLoss` does."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int | None = -100, reduction: str = "mean", axis: int | None = None
    ) -> None:
        self.weight = _buffer(weight)
        self.ignore_index, self.reduction, self.axis = ignore_index, reduction, axis

    def forward(self, x: Any, target: Any) -> Any:
        axis = losses.class_axis(x, target) if self.axis is None else self.axis
        return losses.nll_loss(
            x, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction, axis=axis
        )


class BCEWithLogitsLoss(Module):
    """`nn.binary_cross_entropy_with_logits` as a Module."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        self.weight = _buffer(weight)
        self.pos_weight = _buffer(pos_weight)
        self.reduction = reduction

    def forward(self, x: Any, target: Any) -> Any:
        return losses.binary_cross_entropy_with_logits(
            x, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class BCELoss(Module):
    """`nn.binary_cross_entropy` as a Module."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        self.weight = _buffer(weight)
        self.reduction = reduction

    def forward(self, x: Any, target: Any) -> Any:
        return losses.binary_cross_entropy(x, target, self.weight, reduction=self.reduction)


class MSELoss(Module):
    """`nn.mse_loss` as a Module."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, x: Any, target: Any) -> Any:
        return losses.mse_loss(x, target, reduction=self.reduction)


class L1Loss(Module):
    """`nn.l1_loss` as a Module."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, x: Any, target: Any) -> Any:
        return losses.l1_loss(x, target, reduction=self.reduction)


class HuberLoss(Module):
    """`nn.huber_loss` as a Module."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        self.reduction, self.delta = reduction, delta

    def forward(self, x: Any, target: Any) -> Any:
        return losses.huber_loss(x, target, reduction=self.reduction, delta=self.delta)


class SmoothL1Loss(Module):
    """`nn.smooth_l1_loss` as a Module."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        self.reduction, self.beta = reduction, beta

    def forward(self, x: Any, target: Any) -> Any:
        return losses.smooth_l1_loss(x, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(Module):
    """`nn.kl_div` as a Module."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction, self.log_target = reduction, log_target

    def forward(self, x: Any, target: Any) -> Any:
        return losses.kl_div(x, target, reduction=self.reduction, log_target=self.log_target)
