"""Writing a model, and the second file of a large one."""

import errno
from pathlib import Path

import numpy as np
import pytest
from exported import onnxruntime
from oracles import normal

import jitgrad as jg
from jitgrad import nn

X = normal(2, 200, dtype=np.float32)


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr("jitgrad.export.files.MOST_BYTES", 10_000)


def network():
    return nn.Sequential(nn.Linear(200, 301), nn.Linear(301, 7))


def test_a_large_model_keeps_one_file_of_weights_beside_it(export, tmp_path, small_limit):
    (tmp_path / "model.onnx.data").write_text("another program's")
    for _ in range(2):
        export(network(), X).assert_matches(X)
        assert len(list(tmp_path.glob("model.onnx.*.data"))) == 1
    assert (tmp_path / "model.onnx").stat().st_size < 10_000
    export(np.sin, X)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]


def test_a_write_that_fails_leaves_the_old_model_with_its_weights(export, tmp_path, small_limit, monkeypatch):
    def fill_disk(path, data):
        path.write_text("a part")
        raise OSError(errno.ENOSPC, "no space")

    (expected,), files = export(network(), X)(X), set(tmp_path.iterdir())
    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    with pytest.raises(OSError, match="no space"):
        export(network(), X)
    assert set(tmp_path.iterdir()) == files
    assert np.array_equal(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})[0], expected)


def test_a_missing_folder_is_refused_before_any_trace(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        jg.jit(lambda x: 1 / 0).to_onnx(tmp_path / "missing" / "model.onnx", X)
