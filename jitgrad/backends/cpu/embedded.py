"""A program as a Numba function, which a user's own `@njit` code calls with no Python in between."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from jitgrad.backends.cpu import loader
from jitgrad.backends.cpu.executable import Executable
from jitgrad.backends.interface import Dynamic, Static
from jitgrad.backends.passes import Writer
from jitgrad.errors import error, user_line
from jitgrad.graph.node import describe
from jitgrad.lower.program import Check, Program, is_host_call

Path = Sequence[Any]  # of a leaf, within the positional arguments

_NATIVE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
# Native code holds only addresses, and the caller's own kernels may outlive every Python reference.
_alive: list[Any] = []


def _output(nest: Any) -> str:
    """The source of a nest whose leaves are source."""
    if isinstance(nest, tuple | list):
        return f"({''.join(f'{_output(item)}, ' for item in nest)})"
    if not isinstance(nest, str | None):
        raise error(TypeError, f"Numba code can take back arrays and tuples of them, not {type(nest).__name__}")
    return str(nest)


def _take_arguments(
    write: Writer, names: dict[str, Any], parameters: Sequence[Dynamic | Static], paths: Sequence[Path]
) -> None:
    slot = 0
    for i, (parameter, path) in enumerate(zip(parameters, paths)):
        if not all(type(key) is int for key in path):
            raise error(TypeError, "Numba code can pass arrays, numbers and tuples of them, but no dicts")
        given = f"argument{path[0]}" + "".join(f"[{key}]" for key in path[1:])
        if isinstance(parameter, Static):
            names[f"expected{i}"], wanted = parameter.value, repr(parameter.value)
            test = f"{given} != expected{i}"
        else:
            names[f"dtype{i}"], wanted = parameter.dtype, describe(parameter.shape, parameter.dtype)
            test = f"x{i}.shape != {parameter.shape or (1,)} or not holds(x{i}, dtype{i})"
            if not parameter.shape and parameter.dtype.kind not in "fc":  # the conversion below may cut or wrap it
                test += f" or x{i}[0] != {given}"
            write(
                f"x{i} = np.ascontiguousarray({given})" if parameter.shape else f"x{i} = np.full(1, {given}, dtype{i})"
            )
            write(f"addresses[{slot}] = x{i}.ctypes.data")
            slot += 1
        names[f"mismatch{i}"] = f"{given} must be {wanted}, as in the example\n  at {user_line()}"
        write(f"if {test}:", f"    raise ValueError(mismatch{i})")


def embedded(
    program: Program, parameters: Sequence[Dynamic | Static], paths: Sequence[Path], count: int, assemble: Any
) -> Any:
    """`count` is the number of positional arguments, and `assemble` makes the output from the results."""
    if any(map(is_host_call, program.instructions)):
        cause = "the function returns to Python, for a callback, one of SciPy's routines or MPI"
        raise error(ValueError, f"{cause}, so Numba code cannot call it")
    executable, direct = Executable(program), loader.load("direct")  # memory of its own: no Python caller can hold it
    (block, runner), results = executable.direct_call(), program.of_kind("result")
    _alive.append(executable)
    names: dict[str, Any] = {"np": np, "run": _NATIVE(direct), "block": block, "runner": runner}
    inputs = [f"x{i}" for i, parameter in enumerate(parameters) if isinstance(parameter, Dynamic)]
    write = Writer()
    with write.block(f"def embedded({', '.join(f'argument{i}' for i in range(count))})"):
        write(f"addresses = np.empty({len(inputs) + len(results) + 1}, np.int64)")
        _take_arguments(write, names, parameters, paths)
        for i, result in enumerate(results):
            names[f"result_dtype{i}"] = result.outer[1]
            write(
                f"y{i} = np.empty({result.outer[0] or (1,)}, result_dtype{i})",
                f"addresses[{result.number}] = y{i}.ctypes.data",
            )
        write(f"status = run(block, runner, addresses.ctypes.data, {len(inputs) + len(results)})")
        write(*(f"keep({name})" for name in (*inputs, "addresses", *(f"y{i}" for i in range(len(results))))))
        write(
            "if status > 0:",
            '    raise RuntimeError("a Variable has moved to the GPU: call to_numba again to bring it back")',
        )
        for row, check in enumerate(program.instructions):
            if isinstance(check, Check):
                before, _, after = check.failure.message.format("{}", *check.failure.sizes).partition("{}")
                names |= {
                    f"kind{row}": check.failure.kind,
                    f"before{row}": before,
                    f"after{row}": f"{after}\n  at {check.failure.line}",
                }
                value = " + str(addresses[0])" * ("{}" in check.failure.message)
                write(f"if status == {~row}:", f"    raise kind{row}(before{row}{value} + after{row})")
        write("if status < 0:", '    raise MemoryError("there is no room to keep the steps of a while loop")')
        write(f"return {_output(assemble([f'y{i}' + '[0]' * (not x.outer[0]) for i, x in enumerate(results)]))}")
    names |= {"keep": _keep, "holds": _holds}
    exec(str(write), names)
    return numba.njit(names["embedded"], nogil=True)


@numba.extending.intrinsic
def _holds(context: Any, array: Any, dtype: Any) -> Any:
    return numba.boolean(array, dtype), lambda target, *_: target.get_constant(
        numba.boolean, array.dtype == dtype.dtype
    )


@numba.extending.intrinsic
def _keep(context: Any, array: Any) -> Any:
    """A use of an array, which keeps Numba from freeing it while only its address is in use."""
    return numba.void(array), lambda *arguments: None
