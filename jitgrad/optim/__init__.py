"""Optimizers, with PyTorch's formulas and defaults. Each is a few lines of array code, which the compiler fuses."""

from jitgrad.optim.optimizer import Optimizer
from jitgrad.optim.rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]
