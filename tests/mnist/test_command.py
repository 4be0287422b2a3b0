import os
import re

import numpy as np
import pytest
from isolation import outcome, python

import jitgrad as jg
from jitgrad.__main__ import main
from jitgrad.mnist import idx, training

FULL_SET = os.environ.get("JITGRAD_MNIST")
needs_full_set = pytest.mark.skipif(not FULL_SET, reason="set JITGRAD_MNIST to a folder with all of MNIST")


@pytest.fixture
def accuracy(capsys):
    def run(*options):
        assert main(["mnist", *map(str, options)]) == 0
        return float(re.search(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)[1])

    return run


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_softmax_matches_pytorch_on_the_packaged_subset(accuracy, backend):
    assert accuracy("--backend", backend) == pytest.approx(89.1, abs=0.25)


def test_the_mlp_learns_the_packaged_subset(accuracy):
    assert accuracy("--model", "mlp") > 90


def test_the_cnn_learns_the_packaged_subset(accuracy):
    assert accuracy("--model", "cnn") > 95


@pytest.mark.parametrize("count", [1, 7])
def test_the_cnn_takes_a_set_smaller_than_a_batch(accuracy, tmp_path, write_digits, count):
    write_digits(count)
    assert accuracy("--model", "cnn", "--backend", "numpy", "--data", tmp_path) > 0


@needs_full_set
def test_softmax_matches_pytorch_on_the_full_set(accuracy):
    assert accuracy("--data", FULL_SET) == pytest.approx(91.74, abs=0.1)


@needs_full_set
def test_the_mlp_passes_97_percent_on_the_full_set(accuracy):
    assert accuracy("--model", "mlp", "--data", FULL_SET) > 97


@pytest.mark.parametrize("model", training.RECIPES)
@pytest.mark.parametrize("count", [1, 7, 130])
def test_a_set_need_not_fill_its_batches(accuracy, tmp_path, write_digits, model, count):
    write_digits(count)
    assert accuracy("--model", model, "--backend", "numpy", "--data", tmp_path) == 100


def test_batches_follow_file_order_and_wrap_round(write_digits):
    images, labels = write_digits(133)
    x, y = map(np.concatenate, zip(*training.batches(idx.Digits(images.astype(np.uint8), labels), 5)))
    assert x.dtype == np.float32
    np.testing.assert_array_equal(x, np.resize(images / 255, (500, 784)))
    np.testing.assert_array_equal(y, np.resize(labels, 500))


def test_the_module_reports_its_data_compilation_progress_and_results():
    status, output, errors = outcome(python("-m", "jitgrad", "mnist", "--backend", "numpy"))
    assert status == 0 and "1000/1000" in errors
    assert re.search(r"(?s)packaged subset.*compiling.*first step.*test accuracy.*steps a second: \d", output)


def test_a_bad_file_gets_one_line_before_any_training(capsys, tmp_path, write_digits):
    write_digits(3)
    file = tmp_path / "t10k-labels-idx1-ubyte"
    file.write_bytes(file.read_bytes()[:-1])
    assert main(["mnist", "--data", str(tmp_path)]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert re.fullmatch(f"jitgrad: error: {re.escape(str(file))}: cut off.*\n", output.err)


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (jg.BackendError("no GPU.\nUse cpu."), 1, "jitgrad: error: no GPU. Use cpu.\n"),
        (KeyboardInterrupt(), 130, "jitgrad: interrupted\n"),
    ],
)
def test_an_unusable_backend_or_ctrl_c_gets_one_line(capsys, monkeypatch, error, status, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(training, "run", fail)
    assert main(["mnist"]) == status
    assert capsys.readouterr().err == message
