"""`vjp`, `jvp`, and the matrices of derivatives."""

__all__: list[str] = []
