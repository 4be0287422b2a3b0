"""Gradients that the user supplies."""

__all__: list[str] = []
