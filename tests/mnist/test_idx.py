import re

import numpy as np
import pytest

from jitgrad.mnist import idx

IMAGES = "train-images-idx3-ubyte"
LABELS = "train-labels-idx1-ubyte"


def refused(file, cause):
    return pytest.raises(idx.DataError, match=f"^{re.escape(str(file))}: .*{cause}")


@pytest.mark.parametrize("subfolder", ["", "{stem}-idx{axes}-ubyte/"])
@pytest.mark.parametrize("name", ["{stem}-idx{axes}-ubyte", "{stem}.idx{axes}-ubyte"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_files_are_found_under_their_usual_names(tmp_path, write_digits, subfolder, name, suffix):
    images, labels = write_digits(12, subfolder + name + suffix)
    digits = idx.load(tmp_path, "train")
    np.testing.assert_array_equal(digits.images, images)
    np.testing.assert_array_equal(digits.labels, labels)


def test_a_folder_with_the_usual_name_does_not_hide_the_file_beside_it(tmp_path, write_digits):
    write_digits(3, "{stem}.idx{axes}-ubyte")
    (tmp_path / IMAGES).mkdir()
    assert len(idx.load(tmp_path, "train").images) == 3


@pytest.mark.parametrize(("written", "renamed"), [("a", "a.gz"), ("a.gz", "a")])
def test_the_content_and_not_the_name_says_whether_a_file_is_gzipped(tmp_path, write_idx, written, renamed):
    write_idx(tmp_path / written, [1, 2, 3])
    assert idx.read((tmp_path / written).rename(tmp_path / renamed), axes=1).tolist() == [1, 2, 3]


def test_a_missing_folder_is_named(tmp_path):
    with refused(tmp_path / "absent", "not a folder"):
        idx.load(tmp_path / "absent", "train")


def test_a_missing_file_is_named(tmp_path, write_digits):
    write_digits(3)
    (tmp_path / LABELS).unlink()
    with refused(tmp_path / LABELS, "missing"):
        idx.load(tmp_path, "train")


def test_a_file_that_cannot_be_opened_is_named(tmp_path):
    with refused(tmp_path, "cannot be read"):
        idx.read(tmp_path, axes=1)


@pytest.mark.parametrize("name", ["images", "images.gz"])
def test_a_file_cut_off_at_any_byte_is_refused(tmp_path, write_idx, name):
    file = tmp_path / name
    write_idx(file, np.arange(24).reshape(2, 3, 4))
    content = file.read_bytes()
    for length in range(len(content)):
        file.write_bytes(content[:length])
        with refused(file, "cut off"):
            idx.read(file, axes=3)


@pytest.mark.parametrize("position", [2, 10, -8], ids=["method", "data", "checksum"])
def test_a_damaged_gzip_file_is_refused(tmp_path, write_idx, position):
    file = tmp_path / "labels.gz"
    write_idx(file, np.arange(10))
    content = bytearray(file.read_bytes())
    content[position] ^= 0b100
    file.write_bytes(content)
    with refused(file, "damaged"):
        idx.read(file, axes=1)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "array", "claimed_shape", "cause"),
    [
        (IMAGES, [0, 1, 2], None, "wrong magic number 0x00000801"),
        (IMAGES, np.zeros((0, 28, 28)), None, "empty"),
        (IMAGES, np.zeros((3, 32, 32)), None, "32 x 32 pixels"),
        (IMAGES, np.zeros((3, 28, 28)), (2**32 - 1,) * 3, "cut off: found 2,352 of"),
        (IMAGES, np.zeros((3, 28, 28)), (2, 28, 28), "more data"),
        (LABELS, [0, 1], None, f"2 labels for the 3 images of {IMAGES}"),
        (LABELS, [0, 10, 2], None, "label 10 at index 1 is outside 0-9"),
    ],
)
def test_wrong_content_is_refused(tmp_path, write_digits, write_idx, suffix, name, array, claimed_shape, cause):
    write_digits(3, "{stem}-idx{axes}-ubyte" + suffix)
    write_idx(tmp_path / (name + suffix), array, claimed_shape)
    with refused(tmp_path / (name + suffix), cause):
        idx.load(tmp_path, "train")
