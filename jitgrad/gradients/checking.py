"""Checks of gradients against finite differences."""

__all__: list[str] = []
