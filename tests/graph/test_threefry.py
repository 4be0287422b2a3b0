import numpy as np
import pytest

from jitgrad.graph import build
from jitgrad.graph.threefry import CHUNK, on_integers, threefry
from jitgrad.trace.array import Array

# Random123's known answers for threefry2x32 with 20 rounds: key, counter and result, with the first word low.
KNOWN = np.array(
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (0xFFFFFFFF_FFFFFFFF, 0xFFFFFFFF_FFFFFFFF, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
    np.uint64,
).view(np.int64)


def test_the_known_answers_come_out(transform):
    keys, counters, expected = np.tile(KNOWN, (13, 1)).T
    found = transform(lambda a, b: Array(build.elementwise("threefry", a.node, b.node)))(keys, counters)
    assert np.asarray(found).tolist() == expected.tolist()


@pytest.mark.parametrize(("key", "counter", "expected"), KNOWN.tolist())
def test_python_integers_give_the_known_answers(key, counter, expected):
    assert on_integers(key, counter) == expected


def test_chunks_join_up_under_keys_that_broadcast():
    keys, counters = np.array([[3], [-4]]), np.arange(CHUNK + 5)
    found = threefry(keys, counters)
    for i, j in (0, 0), (0, CHUNK + 4), (1, 0), (1, CHUNK - 6), (1, CHUNK + 4):
        assert found[i, j] == on_integers(int(keys[i, 0]), j)


def test_elements_far_apart_do_not_repeat():
    assert len(set(threefry(7, 5 + (np.arange(1000) << 32)).tolist())) == 1000
