"""The peers of small programs, in their best form."""

import os
import shutil
import tempfile

import numpy as np


def jax_with_whole_loops():
    """JAX in float64. With this flag XLA compiles a loop as one function."""
    flag = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def casadi_call(inputs, outputs):
    """A function of C-ordered arrays, which CasADi sees transposed. It is compiled if there is a gcc, and is called
    through buffers, since CasADi's own conversions take longer than a small function."""
    import casadi as ca

    compiling = {"flags": ["-O3", "-march=native"], "directory": tempfile.gettempdir() + os.sep}
    options = {"jit": True, "compiler": "shell", "jit_options": compiling} if shutil.which("gcc") else {}
    function = ca.Function("function", inputs, list(map(ca.densify, outputs)), options)
    buffer, run = function.buffer()
    given = [np.empty(x.shape[::-1]).squeeze() for x in inputs]
    results = [np.empty(y.shape[::-1]).squeeze() for y in outputs]
    for i, array in enumerate(given):
        buffer.set_arg(i, memoryview(array))
    for i, array in enumerate(results):
        buffer.set_res(i, memoryview(array))

    def call(*arrays):
        for place, array in zip(given, arrays):
            place[...] = array
        run()
        return [x.copy() for x in results]

    call.owners = function, buffer
    return call
