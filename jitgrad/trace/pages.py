"""Memory in huge pages, for arrays that are too small to have such pages of their own.

A network has many weights of a megabyte or so. In pages of 4 KiB, a walk over them spends much of its time translating
addresses, and prefetchers stop at every page. So they are laid one after another in slabs that Linux backs with huge
pages. An array's pages go back to the system when it dies, and a slab's addresses when its last array does.
"""

import contextlib
import mmap
import os
import weakref

import numpy as np

SMALLEST, LARGEST = 128 << 10, 4 << 20  # bytes. From the second on, NumPy asks for huge pages itself
_SLAB_BYTES = 64 << 20
_MOST_KEPT = 31 << 20  # glibc takes no notice of a larger block
_STAGGER = 5 * 64  # so that arrays which are walked together do not meet in the same sets of the caches

_open: list[tuple[mmap.mmap, int, int]] = []  # a slab, the bytes used and the arrays made; a thread takes one out


def _release(slab: mmap.mmap, start: int, length: int) -> None:
    with contextlib.suppress(OSError):  # locked memory stays
        slab.madvise(mmap.MADV_DONTNEED, start, length)


def _new_slab() -> mmap.mmap:
    slab = mmap.mmap(-1, _SLAB_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may lack them
        slab.madvise(mmap.MADV_HUGEPAGE)
    return slab


def keep_freed_pages(size: int) -> None:
    """Has the allocator reuse the memory of results of so many bytes in all, which would fault in anew at each call.

    glibc gives freed memory back to the system beyond twice the largest block that the process has ever freed.
    """
    np.empty(min(size, _MOST_KEPT), np.uint8)


def in_huge_pages(size: int) -> np.ndarray | None:
    """So many bytes, which start on a cache line; or None if NumPy's own memory is as good."""
    is_wanted = hasattr(mmap, "MADV_HUGEPAGE") and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0"
    if not (SMALLEST <= size < LARGEST and is_wanted):
        return None
    length = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    slab, start, count = None, 0, 0
    with contextlib.suppress(IndexError):
        slab, start, count = _open.pop()
    if slab is None or start + length > _SLAB_BYTES:
        try:
            slab, start = _new_slab(), 0
        except OSError:
            return None
    _open.append((slab, start + length, count + 1))
    room = np.frombuffer(slab, np.uint8, size, start + count * _STAGGER % mmap.PAGESIZE)
    weakref.finalize(room, _release, slab, start, length).atexit = False
    return room
