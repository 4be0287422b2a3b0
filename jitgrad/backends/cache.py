"""The disk cache of machine code.

An entry is named by a hash of all that went into it, so it cannot be stale. It carries a checksum and appears by
rename, so a damaged or half-written one is never used. The cache is only a saving: without a private, writable folder
everything is compiled afresh.
"""

import contextlib
import hashlib
import importlib.resources
import itertools
import os
import re
import stat
from collections.abc import Callable, Container, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

import platformdirs

from jitgrad import system
from jitgrad.backends import toolchain
from jitgrad.backends.interrupts import interrupt_deferred

LIMIT_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
_WRITES_BETWEEN_TRIMS = 1000
_DRAFT = "jitgrad-draft-"
_OURS = re.compile(f"[0-9a-f]{{64}}|{_DRAFT}.*")
_writes = itertools.count()
_digests: dict[str, str] = {}
_changed: list[str] = []


def folder() -> Path:
    """Where entries are kept. It need not exist."""
    root = os.environ.get("JITGRAD_CACHE_DIR") or platformdirs.user_cache_dir("jitgrad")
    return Path(os.path.expanduser(root)) / "kernels"


def _private_folder() -> Path | None:
    """The folder, if nobody else could have put code in it."""
    path = folder()
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        return path if system.is_private(path) else None
    except OSError:
        return None


def _files(place: Traversable, skipped: Container[str]) -> Iterator[Traversable]:
    """Python's files in a folder of the package, which may lie in a zip file or have been compiled in advance."""
    for item in sorted(place.iterdir(), key=lambda item: item.name):
        if item.name.endswith((".py", ".pyc")):
            yield item
        elif item.is_dir() and item.name not in skipped:
            yield from _files(item, skipped)


def _digest(backend: str) -> str:
    package, skipped = importlib.resources.files("jitgrad"), {"__pycache__", "cpu", "cuda"} - {backend}
    try:
        files = [*_files(package / "backends", skipped), *_files(package / "graph", skipped)]
        files += [x for x in _files(package / "lower", skipped) if x.name.startswith("layout.")]
    except OSError:
        files = []
    # A frozen program may have no files to tell its version by. It then shares no entry.
    return hashlib.sha256(b"".join(x.read_bytes() for x in files) or os.urandom(16)).hexdigest()


def source_digest(backend: str) -> str:
    """A hash of the package's own files that a backend's kernels are made from, as they were when first asked for."""
    if backend not in _digests:
        _digests[backend] = _digest(backend)
    return _digests[backend]


def _edited() -> bool:
    """Whether those files have changed under this process, which may then have compiled either version."""
    if not _changed:
        _changed.extend(backend for backend, digest in list(_digests.items()) if _digest(backend) != digest)
    return bool(_changed)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def entries() -> list[tuple[Path, os.stat_result]]:
    """The files that the cache wrote. Whatever else lies in its folder is neither counted nor removed."""
    found = []
    for path in folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            if _OURS.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                found.append((path, status))
    return found


def clear() -> list[int]:
    """Removes every entry, and returns their sizes."""
    found = entries()
    for path, _ in found:
        path.unlink(missing_ok=True)
    return [status.st_size for _, status in found]


def _trim() -> None:
    """Removes the oldest entries beyond the limit."""
    total = 0
    for path, status in sorted(entries(), key=lambda entry: -entry[1].st_mtime):
        total += status.st_size
        if total > LIMIT_BYTES:
            path.unlink(missing_ok=True)


def _store(entry: Path, contents: bytes) -> None:
    draft = entry.with_name(_DRAFT + os.urandom(8).hex())  # on Windows `mkstemp` tries a forbidden folder for hours
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(contents)
        os.replace(draft, entry)
    finally:
        draft.unlink(missing_ok=True)
    if next(_writes) % _WRITES_BETWEEN_TRIMS == 0:
        _trim()


def _stored(path: Path, name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = (path / name).read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(name, stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    return None


def _name(key: str) -> str:
    return hashlib.sha256((key + toolchain.settings()).encode()).hexdigest()


def awaits(key: str) -> bool:
    """Whether the cache lacks this code, and would take it."""
    path = _private_folder()
    return path is not None and os.access(path, os.W_OK) and _stored(path, _name(key)) is None


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The code stored under `key`, built and stored first if need be."""
    path, name = _private_folder(), _name(key)
    if path and (code := _stored(path, name)) is not None:
        return code
    # Numba would swallow an interrupt in some places, and in others be left half imported.
    with interrupt_deferred(), toolchain.compiling():
        code = build()
        with contextlib.suppress(OSError):
            if path and not _edited() and toolchain.follows_settings():
                _store(path / name, _checksum(name, code) + code)
    return code
