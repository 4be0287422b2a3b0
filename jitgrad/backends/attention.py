"""What the native backends share of attention: where its matrices lie, and their sizes."""

from typing import NamedTuple

from jitgrad.graph.attention import OUTPUTS
from jitgrad.graph.node import Shape
from jitgrad.lower.program import Access, Routine


class Sizes(NamedTuple):
    """Of one head."""

    queries: int
    keys: int
    features: int  # of a query or a key
    values: int  # the features of a value


def sizes_of(routine: Routine) -> tuple[Shape, Sizes]:
    """The batch, and the sizes of one head."""
    q, _, v = routine.shapes[:3]
    return q[:-2], Sizes(q[-2], v[-2], q[-1], v[-1])


def matrices_of(routine: Routine) -> dict[str, Access]:
    """The inputs and then the outputs by name, with strides for the batch, the rows and the columns."""
    found = dict(zip(routine.options["operands"], routine.inputs))
    for name, access in zip(OUTPUTS[routine.name], routine.outputs):
        if routine.options["interleaved"] and name != "statistics":
            *outer, row, head, column = access.strides
            access = access._replace(strides=(*outer, head, row, column))
        found[name] = access
    return found


def dtypes_of(routine: Routine) -> dict[str, str]:
    """The name of each matrix's dtype."""
    return {name: access.buffer.dtype.name for name, access in matrices_of(routine).items() if access.buffer}
