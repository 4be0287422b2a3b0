"""A nest as one vector."""

__all__: list[str] = []
