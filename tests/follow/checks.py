"""What the tests of branches and loops ask of a function."""

import numpy as np

import jitgrad as jg

POINTS = [np.array(x) for x in ([0.5, 0.7, 0.3], [-0.5, 0.8, 1.3], [-0.4, -0.7, 0.2], [0.9, -0.2, -1.1])]


def differences(f, x, step=1e-6):
    return np.array([(f(x + step * e) - f(x - step * e)) / (2 * step) for e in np.eye(len(x))])


def assert_as_in_python(f, backend="numpy", points=POINTS, is_one_program=True):
    """Values and gradients. If it `is_one_program`, the first call's trace serves all points, and so does `vmap`."""
    compiled, programs = jg.jit(jg.value_and_grad(f), backend=backend), set()
    for x in points:
        value, gradient = compiled(x)
        np.testing.assert_allclose(value, f(x.copy()), rtol=1e-10, atol=1e-12)
        np.testing.assert_allclose(gradient, differences(f, x), rtol=1e-5, atol=1e-6)
        programs.add(id(compiled.program(x)))
    if is_one_program:
        assert len(programs) == 1
    if is_one_program and backend == "numpy":
        values = jg.jit(jg.vmap(f), backend=backend)(np.stack(points))
        np.testing.assert_allclose(values, [f(x.copy()) for x in points], rtol=1e-10, atol=1e-12)


def collector():
    """A list of functions, and a decorator that adds to it."""
    functions = []
    return functions, lambda f: functions.append(f) or f


def name_of(f):
    return f.__name__
