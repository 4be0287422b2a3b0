"""Changes to the table of each buffer's address, which the entry and the runner both make."""

from jitgrad.backends.cpu.blocks import Move
from jitgrad.backends.cpu.native.intrinsics import native, reader, words

read_move = reader(Move)


@native
def move_slots(slots: int, moves: int, count: int) -> None:
    for i in range(count):
        move = read_move(moves, i)
        words(slots)[move.slot] = words(slots)[move.source] + move.by
