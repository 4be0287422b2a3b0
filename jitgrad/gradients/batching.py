"""`vmap`."""

__all__: list[str] = []
