"""Layers and functions for neural networks. Each is plain array code, and works on NumPy arrays too."""

from jitgrad.nn.activations import log_sigmoid, log_softmax, logsumexp, relu, sigmoid, softmax
from jitgrad.nn.attention import attention
from jitgrad.nn.containers import Identity, ModuleDict, ModuleList, Sequential
from jitgrad.nn.dropout import Dropout, Dropout1d, Dropout2d, dropout, dropout1d, dropout2d
from jitgrad.nn.losses import cross_entropy
from jitgrad.nn.module import Module
from jitgrad.nn.normalisation import batch_norm
from jitgrad.nn.parameter import Buffer, Parameter

__all__ = [
    "Buffer",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Identity",
    "Module",
    "ModuleDict",
    "ModuleList",
    "Parameter",
    "Sequential",
    "attention",
    "batch_norm",
    "cross_entropy",
    "dropout",
    "dropout1d",
    "dropout2d",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "relu",
    "sigmoid",
    "softmax",
]
