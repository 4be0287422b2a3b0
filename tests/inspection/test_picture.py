import re
import runpy
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from oracles import normal

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.inspection import picture

X = normal(4, 5, 3, dtype=np.float32)


@pytest.fixture
def texts():
    """Renders a picture, and gives the lines of text in it."""
    pytest.importorskip("graphviz")
    if not shutil.which("dot"):
        pytest.skip("Graphviz's dot is not installed")
    return lambda x: [y.text or "" for y in ElementTree.fromstring(x._repr_svg_()).findall(".//{*}text")]


def recurrent_step():
    model = nn.ModuleDict({"reader": nn.GRU(3, 4, batch_first=True), "head": nn.Linear(4, 2)})
    return optim.SGD(model, 0.1).minimize(lambda rows: model["head"](model["reader"](rows)[0][:, -1]).var())


def test_each_kernel_is_a_box_on_the_side_of_its_pass():
    program = recurrent_step().program(X)
    forward, backward = program.draw().dot.split("cluster_side1")
    assert "forward: head (Linear)" in forward and "takes rows" in forward and "updates" not in forward
    assert "backward: reader (GRU)" in backward and "update: SGD" in backward and "updates head.weight" in backward
    assert forward.count("scan of 5 steps") == backward.count("scan of 5 steps") == 1
    boxes = {*re.findall(r"^k(\d+) \[label", forward + backward, re.MULTILINE)}
    assert boxes >= {str(x.number) for x in program.outline.summaries if x.writes and not x.moves}
    assert boxes >= {*re.findall(r"\bk(\d+)", backward)}


def test_a_picture_is_saved_in_the_format_of_its_name(texts, tmp_path):
    drawn = recurrent_step().draw(X)
    assert "forward: head (Linear)" in texts(drawn)
    for name, start in {"a.png": b"\x89PNG", "b.SVG": b"<?xml", "c.dot": b"digraph"}.items():
        drawn.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(ValueError, match="must end in a format"):
        drawn.save(tmp_path / "a.picture")
    assert len([*tmp_path.iterdir()]) == 3


@pytest.mark.parametrize("text", [r'"<b>&amp;]]>\N\G\\', "'é 語 {|}\\"])
def test_the_users_text_stays_text(texts, tmp_path, text):
    path = tmp_path / f"{text}.py"
    path.write_text(f"f = lambda x: x[{text!r}] * 2\ng = lambda x: -x # {text}\x07\n", encoding="utf-8")
    space = runpy.run_path(str(path))
    space["f"].__name__ = text
    shown = "".join(texts(jg.jit(space["f"]).draw({text: 1.0})) + texts(jg.jit(space["g"]).draw(1.0)))
    shown = "".join(shown.split())
    for part in (f"{text}.py:1", f"takes x[{text!r}]", f"-x # {text}"):
        assert "".join(part.split()) in shown


def test_a_large_program_is_drawn_in_parts(monkeypatch):
    def chain(x):
        for _ in range(30):
            x = np.tanh(x @ x)
        return x

    monkeypatch.setattr(picture, "MOST_KERNELS", 20)
    program = jg.jit(chain).program(normal(4, 4))
    assert "instructions 0 up to 20 of 30" in program.draw().dot
    assert re.findall(r"^k(\d+) \[label", program.draw(27).dot, re.MULTILINE) == ["27", "28", "29"]
    assert "uses &#35;26" in program.draw(27).dot


def test_what_is_missing_is_named_and_the_source_needs_neither(tmp_path, monkeypatch):
    drawn = jg.jit(np.exp).draw(1.0)
    monkeypatch.setenv("PATH", "")
    with pytest.raises((RuntimeError, ImportError), match=r"`dot` program|`graph` extra"):
        drawn.save(tmp_path / "a.svg")
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(ImportError, match="`graph` extra"):
        drawn.save(tmp_path / "a.svg")
    drawn.save(tmp_path / "a.dot")
    assert [x.name for x in tmp_path.iterdir()] == ["a.dot"]
