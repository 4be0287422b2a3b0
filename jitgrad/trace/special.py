"""SciPy's special functions, without SciPy."""
