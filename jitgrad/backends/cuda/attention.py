"""Turns attention into launches: one for the output, and one for each gradient, so that no two blocks add to a cell."""

import math

import numpy as np

from jitgrad.backends.attention import dtypes_of, matrices_of, sizes_of
from jitgrad.backends.cuda.launch import Kernel, Launch
from jitgrad.backends.cuda.source import place_of
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.backends.cuda.tuning import BLOCK, power_of_two
from jitgrad.lower.layout import ceiling
from jitgrad.lower.program import Routine, whole

PATCH = 4  # a thread holds a square of this many scores a side
THREADS_ACROSS = {"float32": 16, "float64": 8}  # of a block, which is square; shared memory holds no more
_MOST_COLUMNS = 8  # of the result, in one thread's registers; a wider result takes several blocks

# In the order of the kernel's parameters. `means` has each query's mean slope: `dout` times the output.
MATRICES = ("q", "k", "v", "mask", "query_bits", "key_bits", "rate", "out", "statistics", "dout", "means", "result")


def kernel_of(role: str, dtypes: dict[str, str], features: int, rank: int) -> tuple[Kernel, int]:
    """The kernel that writes the matrices named `role`, and the number of their columns that a block takes.

    Its own source only finds the block's head, among `rank` batch axes, and that head's matrices.
    """
    dtype, across = dtypes["q"], THREADS_ACROSS[dtypes["q"]]
    columns = min(_MOST_COLUMNS, power_of_two(ceiling(features, across)))
    sizes = ["queries", "keys", "features", "values", "causal"]
    parameters = ["scale", *sizes, "tiles", "chunks", *(f"length{axis}" for axis in range(rank))]
    lines = ["rest, chunk = divided(block_number(), chunks)", "rest, tile = divided(rest, tiles)"]
    lines += [f"rest, i{axis} = divided(rest, length{axis})" for axis in reversed(range(rank))]
    for name in MATRICES:
        if name not in dtypes:
            lines.append(f"{name} = tile, tile, tile")  # never read
            continue
        strides = [f"{name}_{axis}" for axis in range(rank + 2)]
        parameters += [f"{name}_base", f"{name}_start", *strides]
        steps = "".join(f" + i{axis} * {stride}" for axis, stride in enumerate(strides[:-2]))
        lines.append(f"{name} = word_at({name}_base) + {name}_start{steps}, {strides[-2]}, {strides[-1]}")
    lines.append(f"walk(tile, chunk, scale, {', '.join([*sizes, *MATRICES])})")
    source = (
        "from jitgrad.backends.cuda.native.attention import walker\n"
        f"walk = walker{role, dtype, dtypes.get('mask'), 'rate' in dtypes, across, columns}\n"
        f"def kernel({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
    )
    return Kernel(source, (dtype, *["int64"] * (len(parameters) - 1)), BLOCK), across * columns


def plan(routine: Routine, planner: Planner) -> None:
    """Adds the routine's tasks."""
    (batch, sizes), matrices, dtypes = sizes_of(routine), matrices_of(routine), dtypes_of(routine)
    dtype, across = np.dtype(dtypes["q"]), THREADS_ACROSS[dtypes["q"]]
    roles = {"out": (sizes.queries, sizes.values, ["statistics"])}
    if "dq" in matrices:
        shape = (*batch, 1, sizes.queries)
        matrices["means"], dtypes["means"] = whole(planner.spare(("means", shape, dtype), shape, dtype)), dtype.name
        roles = {
            "dq": (sizes.queries, sizes.features, ["means"]),
            "dk": (sizes.keys, sizes.features, []),
            "dv": (sizes.keys, sizes.values, []),
        }
    for role, (rows, features, also_written) in roles.items():
        named = matrices | {"result": matrices[role]}
        used = {name: named[name] for name in MATRICES if name in named}
        kernel, width = kernel_of(role, {name: dtypes.get(name, dtype.name) for name in used}, features, len(batch))
        tiles, chunks = ceiling(rows, across * PATCH), ceiling(features, width)
        words = [*sizes, routine.options["causal"], tiles, chunks, *batch]
        for access in used.values():
            words += [*place_of(access, planner.locate), *(stride * access.itemsize for stride in access.strides)]
        arguments = dtype.type(routine.options["scale"]), *map(np.int64, words)
        written = [used[name].buffer for name in ("result", *also_written)]
        read = [access.buffer for access in used.values() if access.buffer not in written]
        planner.add(Launch(kernel, math.prod(batch) * tiles * chunks, across**2, arguments), read, written)
