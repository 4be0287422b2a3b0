import gzip
import struct

import numpy as np
import pytest


@pytest.fixture
def write_idx():
    def write(path, array, shape=None):
        """Write `array` as an IDX file whose header claims `shape`; a .gz name is gzipped."""
        array = np.asarray(array, np.uint8)
        content = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *(shape or array.shape)) + array.tobytes()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)

    return write


@pytest.fixture
def write_digits(tmp_path, write_idx):
    def write(count, name="{stem}-idx{axes}-ubyte"):
        """Fill `tmp_path` with a set that is easy to learn: label k lights row k of the image."""
        labels = np.arange(count) % 10
        images = np.zeros((count, 28, 28))
        images[np.arange(count), labels] = 255
        for split in ("train", "t10k"):
            for kind, array in (("images", images), ("labels", labels)):
                write_idx(tmp_path / name.format(stem=f"{split}-{kind}", axes=array.ndim), array)
        return images, labels

    return write
