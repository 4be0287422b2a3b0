"""Loops and branches."""

__all__: list[str] = []
