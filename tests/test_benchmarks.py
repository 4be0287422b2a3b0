import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

ODD_SIZES = {
    "cnn": {"batch": 3, "height": 9, "width": 11, "colours": 2, "channels": (3, 5), "kernel": 3, "classes": 4},
    "gpt": {"batch": 3, "blocks": 1, "width": 10, "heads": 2, "expansion": 3, "tokens": 7, "vocabulary": 11},
    "lstm": {"batch": 3, "inputs": 5, "hidden": 7, "steps": 4, "classes": 6},
}


@pytest.fixture
def workloads(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return import_module("benchmarks.workloads").WORKLOADS


@pytest.mark.parametrize("name", ODD_SIZES)
def test_a_network_of_odd_sizes_follows_the_losses_of_pytorch(torch, workloads, name):
    # The module that times PyTorch sets the processor's flush mode, which must not reach other tests.
    peer = import_module("benchmarks.frameworks.torch_networks")
    workload = workloads[name].changed(**ODD_SIZES[name], lr=0.01)
    step = import_module("benchmarks.frameworks.jitgrad_steps").build(workload, "numpy")
    layers = peer.start_layers(workload, "cpu")
    optimizer = torch.optim.Adam([x.requires_grad_() for layer in layers for x in layer], workload.lr)
    for x, y in workload.batches():
        optimizer.zero_grad()
        expected = peer.loss_function(workload)(layers, torch.tensor(x), torch.tensor(y))
        expected.backward()
        optimizer.step()
        assert step(x, y) == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [("gpt", {"heads": 5}, "5 heads"), ("cnn", {"height": 3}, "no pixel"), ("lstm", {"width": 3}, "has no width")],
)
def test_sizes_that_do_not_suit_a_network_are_refused(workloads, name, changes, message):
    with pytest.raises(ValueError, match=message):
        workloads[name].changed(**changes)


def test_the_small_features_agree_with_numpy_and_are_ranked(workloads, monkeypatch, capsys):
    options = ["--only", "jitgrad", "numpy", "--seconds", "0.001"]
    monkeypatch.setattr(sys, "argv", ["features", "sum_small", "scatter_s", *options])
    assert import_module("benchmarks.features").main() == 0
    assert "scatter_small" in capsys.readouterr().out.partition("worst")[2]


def test_each_way_to_pass_arguments_gives_the_gradient(workloads):
    for workload in import_module("benchmarks.arguments").ARGUMENTS.values():
        call = import_module("benchmarks.frameworks.jitgrad_arguments").build(workload, "numpy")
        ((x,), _) = workload.batches()
        gradient, x = (y["weight"] if isinstance(y, dict) else y for y in (call(x), x))
        expected = np.tanh(x) + x / np.cosh(x) ** 2
        np.testing.assert_allclose(gradient, expected / 2 if workload.options else expected)


def test_a_peer_above_the_peak_is_named(workloads):
    report, measure = map(import_module, ("benchmarks.report", "benchmarks.measure"))
    rates = {"jitgrad": 130, "jax": 120, "torch": 70}

    def notes(workload):
        rounds = {name: [measure.Measurement(workload.flops / rate / 1e3, [1.0])] for name, rate in rates.items()}
        return [x.partition(" GFLOP")[0] for x in report.above_peak({"mlp": report.summarize(workload, rounds)}, 100)]

    assert notes(workloads["mlp"]) == ["mlp, jax: 120"]
    assert notes(workloads["mlp"].changed(dtype="float64")) == ["mlp, jax: 120", "mlp, torch: 70"]
