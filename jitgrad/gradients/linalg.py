"""The gradient rules of routines."""
