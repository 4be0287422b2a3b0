"""The graph: immutable nodes, the few primitives that they apply, and what each means in NumPy."""
