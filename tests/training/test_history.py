import io
import sys

import numpy as np
import pytest

import jitgrad as jg


def test_a_figure_that_an_epoch_lacks_is_nan():
    history = jg.History()
    history.record({"loss": 2.0, "early": 1.0})
    history.record({"loss": 1.0, "late": 3.0})
    np.testing.assert_equal(history, {"loss": [2, 1], "early": [1, np.nan], "late": [np.nan, 3]})


def test_the_plot_has_a_panel_for_each_figure_under_its_own_name():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    figure = jg.History({"loss": [3, 2], r"$\x$": [0, 1], "val_loss": [4, 5]}).plot()
    figure.savefig(io.BytesIO())
    pyplot.close(figure)
    assert [panel.get_ylabel() for panel in figure.axes] == ["loss", r"$\x$"]
    assert [line.get_xydata().tolist() for line in figure.axes[0].lines] == [[[1, 3], [2, 2]], [[1, 4], [2, 5]]]


def test_a_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        jg.History().plot()
