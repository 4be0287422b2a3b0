"""Recomputing values in place of storing them."""

__all__: list[str] = []
