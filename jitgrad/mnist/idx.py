"""Read MNIST from IDX files.

An IDX file is a big-endian header (a magic number that gives the element type and the number of axes, then the size
of each axis) followed by the elements in row-major order.
"""

import gzip
import math
import struct
import zlib
from importlib.resources.abc import Traversable
from typing import IO, NamedTuple

import numpy as np

IMAGE_SHAPE = (28, 28)
CLASSES = 10

_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES_MAGIC = 0x800
_CHUNK_BYTES = 1 << 20


class DataError(Exception):
    """A file or folder cannot be used. The message names it and the cause."""


class Digits(NamedTuple):
    """Images of shape (count, 28, 28) and their labels, both as bytes."""

    images: np.ndarray
    labels: np.ndarray


def load(folder: Traversable, split: str) -> Digits:
    """Read and check the images and labels of `split`, which is "train" or "t10k"."""
    images_file = _find(folder, f"{split}-images", axes=3)
    labels_file = _find(folder, f"{split}-labels", axes=1)
    images, labels = read(images_file, axes=3), read(labels_file, axes=1)
    if images.shape[1:] != IMAGE_SHAPE:
        raise DataError(f"{images_file}: images are {images.shape[1]} x {images.shape[2]} pixels, not 28 x 28")
    if len(labels) != len(images):
        raise DataError(f"{labels_file}: {len(labels):,} labels for the {len(images):,} images of {images_file.name}")
    if labels.max() >= CLASSES:
        raise DataError(f"{labels_file}: label {labels.max()} at index {labels.argmax()} is outside 0-9")
    return Digits(images, labels)


def read(file: Traversable, axes: int) -> np.ndarray:
    """Read a non-empty array of unsigned bytes with `axes` axes from an IDX file, gzipped or not."""
    try:
        with file.open("rb") as stream:
            # The content decides, because some browsers unpack a download and leave its name ending in .gz.
            gzipped = stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            stream.seek(0)
            return _parse(gzip.GzipFile(fileobj=stream) if gzipped else stream, axes)
    except EOFError as error:
        raise DataError(f"{file}: cut off: the gzip stream ends early") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{file}: damaged gzip data: {error}") from error
    except OSError as error:
        raise DataError(f"{file}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise DataError(f"{file}: {error}") from error


def _find(folder: Traversable, stem: str, axes: int) -> Traversable:
    usual = f"{stem}-idx{axes}-ubyte"
    spellings = [usual, f"{stem}.idx{axes}-ubyte"]
    try:
        if not folder.is_dir():
            raise DataError(f"{folder}: not a folder")
        # Some archives and unpackers put each file in a folder of its own name, and torchvision all in MNIST/raw.
        for place in [folder, *(folder / name for name in spellings), folder / "raw", folder / "MNIST" / "raw"]:
            for file in (place / (name + suffix) for name in spellings for suffix in ("", ".gz")):
                if file.is_file():
                    return file
    except OSError as error:
        raise DataError(f"{folder / usual}: cannot be read: {error.strerror}") from error
    raise DataError(f"{folder / usual}: missing (also tried {spellings[1]}, both with .gz, and below MNIST/raw)")


def _parse(stream: IO[bytes] | gzip.GzipFile, axes: int) -> np.ndarray:
    (magic,) = struct.unpack(">I", _take(stream, 4, "the magic number"))
    if magic != (expected := _UNSIGNED_BYTES_MAGIC + axes):
        raise ValueError(f"wrong magic number {magic:#010x}: this IDX file must start with {expected:#010x}")
    shape = struct.unpack(f">{axes}I", _take(stream, 4 * axes, "the header's sizes"))
    if 0 in shape:
        raise ValueError(f"empty: the header's shape is {shape}")
    data = _take(stream, math.prod(shape), f"the header's shape {shape}")
    # Reaching the end is also what makes gzip verify its checksum.
    if stream.read(1):
        raise ValueError(f"damaged: more data than the header's shape {shape} holds")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _take(stream: IO[bytes] | gzip.GzipFile, size: int, purpose: str) -> bytearray:
    # One read(size) allocates all that a damaged header claims; chunks allocate only what the file holds.
    data = bytearray()
    while chunk := stream.read(min(size - len(data), _CHUNK_BYTES)):
        data += chunk
    if len(data) < size:
        raise ValueError(f"cut off: found {len(data):,} of the {size:,} bytes for {purpose}")
    return data
