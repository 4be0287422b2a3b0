"""The words that describe a Fourier transform to its kernels."""

from typing import NamedTuple


class Job(NamedTuple):
    """They go on with the slot and byte offset of each input and output."""

    inputs: int
    outputs: int
    given: int  # elements of each sequence in the inputs
    kept: int  # and in the outputs
    width: int  # the distance between them
    lines: int  # sequences in each matrix, or in all if they are rows
    group: int  # vectors of sequences
    groups: int  # in each matrix
    pitch: int  # the bytes of scratch memory for one vector of sequences
    clears: int  # whether the inputs leave some of that to be zeros
    entries: int  # the address of each input element's byte offset there
    exits: int  # and of each output element's
    passes: int
    pass_count: int


class Pass(NamedTuple):
    code: int
    start: int  # the range of elements that it works on
    stop: int
    span: int  # the length of the transforms that it joins
    twiddles: int
    places: int = 0  # for a pass between real and complex transforms, the address of each frequency's position
