"""Reverse-mode differentiation: it extends a graph with backward nodes, from a registry of rules."""
