"""Lets a short program find out by the clock whether threads help it.

That turns on how far apart the cores are, which no model of costs can know, and which changes under a virtual machine.
Results are the same either way. So now and then a few calls run the other way, and the quicker way stays.
"""

from jitgrad.backends.cpu.blocks import ALONE, BEST, CALLS_LEFT, INTERVAL, OTHER_BEST, SHORTEST_INTERVAL
from jitgrad.backends.cpu.native.intrinsics import native, words

TRIAL_CALLS, COUNTED_CALLS = 5, 3  # the first calls of a trial move its data between the caches
LONGEST_INTERVAL = 1024  # calls; more if a trial is slow, so that trials take under 1% of the time


@native
def note_call(autotuner: int, spent: int) -> None:
    """Takes the nanoseconds of a call, and decides the way of the next."""
    state = words(autotuner)
    state[CALLS_LEFT] -= 1
    state[BEST] = max(min(state[BEST], spent) if state[CALLS_LEFT] < COUNTED_CALLS - 1 else spent, 1)
    if state[CALLS_LEFT] > 0:
        return
    if not state[OTHER_BEST]:
        state[OTHER_BEST], state[ALONE], state[CALLS_LEFT] = state[BEST], 1 - state[ALONE], TRIAL_CALLS
        return
    if state[BEST] < state[OTHER_BEST]:
        state[INTERVAL] = SHORTEST_INTERVAL  # it may have won by a passing disturbance
    else:
        state[ALONE] = 1 - state[ALONE]
        state[INTERVAL] = min(4 * state[INTERVAL], LONGEST_INTERVAL * state[BEST] // state[OTHER_BEST])
    state[CALLS_LEFT], state[OTHER_BEST] = state[INTERVAL], 0
