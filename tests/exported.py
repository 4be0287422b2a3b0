"""Exports a function, and runs its model in ONNX Runtime."""

import runpy
from pathlib import Path

import numpy as np
import optree
import pytest
from oracles import assert_same

import jitgrad as jg

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def tables_of(file):
    """The globals of another test file, for its tables of cases."""
    return runpy.run_path(str(Path(__file__).parent / file))


def _nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _as_pairs(x):
    x = np.asarray(x)
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


class Exported:
    """A model that has passed the checker. It is called with the arrays among the function's arguments."""

    def __init__(self, path, function, *examples, **options):
        jg.jit(function).to_onnx(path, *examples, **options)
        onnx.checker.check_model(path, full_check=True)
        self.function, self.graph = function, onnx.load(path, load_external_data=False).graph
        self.operators = [x.op_type for x in _nodes(self.graph)]
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        self.inputs = {x.name: x.shape for x in self.session.get_inputs()}
        self.outputs = {x.name: x.shape for x in self.session.get_outputs()}

    def __call__(self, *arrays):
        return self.session.run(None, dict(zip(self.inputs, map(_as_pairs, arrays), strict=True)))

    def assert_matches(self, *args, tolerance=None):
        """The function itself is the oracle. It runs on plain arrays, with no compiler."""
        with np.errstate(all="ignore"):
            expected = [_as_pairs(x) for x in _leaves(self.function(*args)) if not isinstance(x, str)]
        found = self(*(x for x in _leaves(args) if isinstance(x, np.ndarray | np.generic | float)))
        assert len(found) == len(expected)
        for name, a, b in zip(self.outputs, found, expected):
            assert_same(a, b, tolerance or (2e-5 if b.dtype == np.float32 else 1e-12), name)


def _leaves(nest):
    with optree.dict_insertion_ordered(True, namespace="exported"):
        return optree.tree_leaves(nest, namespace="exported")
