"""Optimizers, with PyTorch's formulas and defaults. Each is a few lines of array code, which the compiler fuses."""

from jitgrad.optim.clipping import clip_grad_norm, clip_grad_value
from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.quasi_newton import lbfgs
from jitgrad.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam, flushed
from jitgrad.optim.schedulers import ByEpoch, ReduceLROnPlateau
from jitgrad.optim.schedules import (
    ChainedScheduler,
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    PolynomialLR,
    Schedule,
    SequentialLR,
    StepLR,
    WarmupCosineLR,
    WarmupLR,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "ByEpoch",
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "Optimizer",
    "PolynomialLR",
    "RMSprop",
    "ReduceLROnPlateau",
    "Schedule",
    "SequentialLR",
    "SparseAdam",
    "StepLR",
    "WarmupCosineLR",
    "WarmupLR",
    "clip_grad_norm",
    "clip_grad_value",
    "flushed",
    "lbfgs",
]
