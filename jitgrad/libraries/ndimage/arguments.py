"""The options that all of `scipy.ndimage` shares."""

from typing import Any

import numpy as np

from jitgrad.errors import TraceError, error
from jitgrad.follow.access import store_item
from jitgrad.libraries.forms import expect
from jitgrad.trace.array import as_array
from jitgrad.trace.operand import Operand

# Each mode, as `np.pad` names it.
PADDINGS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
PADDINGS |= {"grid-mirror": "symmetric", "grid-wrap": "wrap", "grid-constant": "constant"}


def padding(mode: str) -> str:
    if mode not in PADDINGS:
        raise error(RuntimeError, f"{mode!r} is not a boundary mode")
    return PADDINGS[mode]


def image(x: Any, output: Any) -> Any:
    """The input, in a dtype that is wide enough for the output."""
    x = as_array(x)
    dtype = np.dtype(x.dtype if output is None else output.dtype if _is_array(output) else output)
    if dtype.kind not in "fc":
        raise error(TraceError, f"scipy.ndimage would round its result to {dtype}: convert the input to floats")
    return x.astype(np.result_type(x.dtype if x.dtype.kind in "fc" else np.float64, dtype))


def _is_array(output: Any) -> bool:
    return isinstance(output, np.ndarray | Operand)


def delivered(result: Any, output: Any) -> Any:
    """`output` is an array to fill, a dtype or None."""
    if not _is_array(output):
        return result.astype(result.dtype if output is None else output)
    expect(output.shape == result.shape, f"an output of shape {output.shape} cannot take shape {result.shape}")
    store_item(output, ..., result)
    return output


def each_axis(option: Any, count: int) -> list[Any]:
    """An option that is given once, or for each axis."""
    options = list(option) if isinstance(option, list | tuple) or np.ndim(option) > 0 else [option] * count
    if len(options) != count:
        raise error(RuntimeError, f"an option has {len(options)} values for {count} axes")
    return options


def reach(taps: int, origin: int) -> tuple[int, int]:
    """How many places a filter reads before the one that it writes, and after it."""
    before = taps // 2 + origin
    expect(0 <= before < taps, f"a filter of length {taps} cannot have its origin at {origin}")
    return before, taps - 1 - before
