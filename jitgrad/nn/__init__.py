"""Functions for neural networks. Each is plain array code, and works on NumPy arrays too."""

from jitgrad.nn.activations import log_sigmoid, log_softmax, logsumexp, relu, sigmoid, softmax
from jitgrad.nn.losses import cross_entropy
from jitgrad.nn.normalisation import batch_norm

__all__ = ["batch_norm", "cross_entropy", "log_sigmoid", "log_softmax", "logsumexp", "relu", "sigmoid", "softmax"]
