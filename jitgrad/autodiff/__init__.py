"""Reverse-mode differentiation: it extends a graph with backward nodes, by the rules in the primitives' records."""

# Importing these completes the records whose rules trace code.
from jitgrad.autodiff import bundles, control_primitives, linalg, named_rules, signals  # noqa: F401
