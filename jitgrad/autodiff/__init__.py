"""Reverse-mode differentiation: it extends a graph with backward nodes, from a registry of rules."""

# Importing these fills the registry of rules.
from jitgrad.autodiff import control_rules, linalg, named_rules  # noqa: F401
