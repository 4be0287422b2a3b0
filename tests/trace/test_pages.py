import mmap
from pathlib import Path

import numpy as np
import pytest

from jitgrad.trace import pages
from jitgrad.trace.storage import ALIGNMENT, aligned_empty

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="only Linux has transparent huge pages")


def filled(count, size):
    arrays = [aligned_empty((size + i,), np.dtype(np.uint8), is_filled=True) for i in range(count)]
    for i, x in enumerate(arrays):
        x[...] = i + 1
    return arrays


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_an_array_outlives_its_neighbours_and_a_view_its_array():
    views = [x[1:] for x in filled(70, pages.SMALLEST + 4050)[::2]]
    for i, x in enumerate(views):
        assert (x == 2 * i + 1).all() and x.ctypes.data % ALIGNMENT == 1


def test_a_survivor_does_not_hold_the_memory_of_the_others():
    arrays = filled(30, 3 << 20)
    full = resident_bytes()
    survivors = arrays[::10]
    del arrays
    assert full - resident_bytes() > 70 << 20
    assert [x[-1] for x in survivors] == [1, 11, 21]
