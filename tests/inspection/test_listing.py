import ast

import numpy as np
import pytest
from oracles import normal

import jitgrad as jg
from jitgrad import nn, optim

X, LABELS = normal(4, 1, 6, 6, dtype=np.float32), np.arange(4)


class Net(nn.Module):
    def __init__(self):
        self.conv, self.head = nn.Conv2d(1, 2, 3), nn.Linear(8, 5)

    def forward(self, x):
        x = nn.max_pool2d(nn.relu(self.conv(x)), 2)
        return self.head(x.reshape(len(x), -1))


def step_of(backend):
    model = Net()
    return optim.Adam(model).minimize(lambda images, labels: nn.cross_entropy(model(images), labels), backend=backend)


def test_a_step_is_listed_in_the_users_terms():
    program = step_of("cpu").program(X, LABELS)
    text = str(program)
    for part in (
        f"arena of {program.arena_bytes:,} bytes",
        "a0: argument float32[4, 1, 6, 6]  images",
        "variable float32[5, 8]  head.weight",
        "matmul [4, 5] over 8  forward: head (Linear)",
        "backward: head (Linear); update: Adam",
        "max_pool2d",
        "optimizer state: 10 Variables",
        ": x = nn.max_pool2d(nn.relu(self.conv(x)), 2)",
    ):
        assert part in text
    assert len(text.splitlines()) < 4 * len(program.instructions) < len(program.details().splitlines())


def test_plain_variables_and_a_written_out_update_are_named():
    weights = [jg.Variable(normal(3, 2))]

    def descend(x):
        (gradient,) = jg.gradients(np.tanh(x @ weights[0]).sum(), weights)
        weights[0] -= 0.1 * gradient

    text = str(jg.jit(descend, "numpy").program(normal(4, 3)))
    assert "float64[3, 2]  weights[0]" in text
    assert "backward: matmul; update: multiply, subtract" in text


def test_two_models_are_told_apart():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    text = str(jg.jit(lambda x: second(first(x)), "numpy").program(normal(4, 2)))
    assert "first.weight" in text and "forward: second (Linear)" in text


def everything(x):
    def step(carry, row):
        return jg.cond(row[0] > 0, np.sin, np.cos, carry + row), None

    total = jg.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, jg.scan(step, x[0], x)[0])
    return np.cumsum(np.exp(x @ x.T)[total.argmax()]), nn.attention(x[None], x[None], x[None]), np.linalg.cholesky(x)


@pytest.mark.parametrize("backend", ["numpy", "cpu", "cuda"])
def test_every_instruction_has_source_with_nothing_compiled_and_no_gpu(backend, monkeypatch):
    monkeypatch.setattr(jg.backends.load(backend), "Executable", None)
    programs = jg.jit(everything, backend).program(normal(3, 3)), step_of(backend).program(X, LABELS)
    sources = [x.source(i) for x in programs for i in range(len(x.instructions))]
    assert all(source.strip() and ast.parse(source) for source in sources)
    assert any("exp" in source and ("def kernel(" in source or backend == "numpy") for source in sources)
    assert "| | " in str(programs[0])
    assert [x.title for x in programs[0].outline.blocks] == [
        "scan of 3 steps",
        "cond: if true",
        "cond: if false",
        "while_loop",
    ]
    with pytest.raises(IndexError, match="no instruction 999"):
        programs[0].source(999)


def test_the_source_that_is_shown_is_what_the_cpu_compiles(monkeypatch):
    from jitgrad.backends.cpu import loader

    function, load, compiled = jg.jit(lambda x: np.tanh(x @ x).sum(1)), loader.load, []
    monkeypatch.setattr(loader, "load", lambda *recipe: compiled.append(recipe) or load(*recipe))
    function.compile(normal(5, 5))
    program, sources = function.program(normal(5, 5)), [x[1] for x in dict.fromkeys(compiled) if x[0] == "fused"]
    assert len(sources) == len(program.instructions)
    assert all(program.source(i).endswith(source) for i, source in enumerate(sources))
