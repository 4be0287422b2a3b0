"""`GradientTape`: gradients of eager code, with no function to wrap."""

__all__: list[str] = []
