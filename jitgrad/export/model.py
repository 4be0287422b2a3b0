"""The whole model: its inputs and outputs, the test of their sizes, and the choice between variants."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from jitgrad.errors import TraceError, error
from jitgrad.export import files
from jitgrad.export.block import Block, Namespace, declared
from jitgrad.export.sizes import admitted
from jitgrad.export.translation import Translation
from jitgrad.export.variants import Axes, Tracer, Variant, scope, searched
from jitgrad.graph.build import INDEX, real_dtype
from jitgrad.graph.sizes import Shape
from jitgrad.graph.symbolic import Symbolic

OPSET, IR_VERSION = 20, 9


def _axes(dynamic_axes: Mapping[str, Mapping[int, str]], inputs: Sequence[tuple[str, np.ndarray]]) -> Axes:
    """An argument's name stands for all the arrays in it."""
    form = 'dynamic_axes must name axes as {"x": {0: "batch"}} does'
    if not isinstance(dynamic_axes, Mapping) or not all(isinstance(x, Mapping) for x in dynamic_axes.values()):
        raise error(TypeError, f"{form}, not as {dynamic_axes!r}")
    axes: dict[str, list[tuple[int, int]]] = {}
    for key, names in dynamic_axes.items():
        found = [(i, x.shape) for i, (name, x) in enumerate(inputs) if f"{name}.".startswith(f"{key}.")]
        if not found:
            raise error(ValueError, f"dynamic_axes names {key!r}, but the inputs are {[name for name, _ in inputs]}")
        for i, shape in found:
            for axis, name in names.items():
                if type(axis) is not int or not isinstance(name, str):
                    raise error(TypeError, f"{form}, not as {dict(names)!r}")
                if not -len(shape) <= axis < len(shape) or not shape[axis]:
                    raise error(ValueError, f"{inputs[i][0]} has shape {shape}, so its axis {axis} cannot be free")
                axes.setdefault(name, []).append((i, axis % len(shape)))
    for name, places in axes.items():
        if len(lengths := {inputs[i][1].shape[axis] for i, axis in places}) > 1:
            raise error(ValueError, f"the axes named {name!r} have different lengths: {sorted(lengths)}")
    if len(places := [x for each in axes.values() for x in each]) > len(set(places)):
        raise error(ValueError, "dynamic_axes names one axis twice")
    return axes


def _chosen(variants: Sequence[Variant], inputs: Sequence[str], translation: Translation) -> list[str]:
    first, *others = variants
    if not others:
        return translation.run(first.traced.graph, inputs)
    like = [([None] * len(x.shape), x.dtype) for x in first.traced.graph.results]
    sides = [functools.partial(_chosen, x, inputs) for x in ([first], others)]
    return translation.branches(translation.computed(admitted(first.classes)), sides, like)


def _graph(
    name: str, inputs: Sequence[tuple[str, np.ndarray]], axes: Axes, variants: Sequence[Variant]
) -> tuple[onnx.GraphProto, dict[str, np.ndarray]]:
    op, first = Block(Namespace()), variants[0]
    names, outputs = ([op.names.new(x) for x, _ in each] for each in (inputs, first.traced.outputs))
    shapes: list[list[Any]] = [[*x.shape, *[2] * (x.dtype.kind == "c")] for _, x in inputs]
    lengths = {}
    for label, places in axes.items():
        lengths[label] = [op("Gather", op("Shape", names[i]), INDEX.type(axis)) for i, axis in places]
        for i, axis in places:
            shapes[i][axis] = label
    translation = Translation(op, [x[0] for x in lengths.values()], first.traced.name_of, {})
    for label, (length, *others) in lengths.items():
        for other in others:
            translation.require(op("Not", op("Equal", length, other)), f"the inputs differ in their {label} axis")
    if axes:
        is_refused = translation.computed(~admitted(x for variant in variants for x in variant.classes))
        translation.require(is_refused, f"{name} was not exported for this {' and '.join(axes)}")
    for output, value in zip(outputs, _chosen(variants, names, translation)):
        op.add("Identity", [translation.after_checks(value)], [output])
    labels = {id(x): label for x, label in zip(first.classes[0].symbols, axes)}
    results = [
        declared(output, [labels.get(id(n)) if type(n) is Symbolic else n for n in shape], x.dtype)
        for output, shape, x in zip(outputs, first.shapes, first.traced.graph.results)
    ]
    arguments = [declared(x, shape, real_dtype(y.dtype)) for x, shape, (_, y) in zip(names, shapes, inputs)]
    graph, needed = op.graph(name, arguments, results)
    return graph, {key: x for key, x in op.names.arrays.items() if key in needed}


def export(
    path: str | os.PathLike[str],
    name: str,
    tracer: Tracer,
    inputs: Sequence[tuple[str, np.ndarray]],
    dynamic_axes: Mapping[str, Mapping[int, str]] | None,
) -> None:
    """Writes the model of a function, given the names and the examples of its inputs."""
    target = files.checked(path)
    shapes: list[Shape] = [x.shape for _, x in inputs]
    search = searched(tracer, shapes, None if dynamic_axes is None else _axes(dynamic_axes, inputs))
    if not search.variants[0].traced.outputs:
        raise error(TraceError, f"a model needs an output, but {name} returns no array or number")
    with scope():
        graph, arrays = _graph(name, inputs, search.axes, search.variants)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="jitgrad")
    files.write(target, model, arrays)
