"""Exports a model for each kind of call, and knows the sizes for which each export holds.

The first export of a kind is for its sizes alone. In later ones, each axis that has had two lengths is left free.
PyTorch then notes what the model's Python assumed of those lengths, and a call that breaks that is exported again.
"""

import contextlib
import copy
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from jitgrad.errors import TraceError, error
from jitgrad.graph.symbolic import hint
from jitgrad.pytorch import records
from jitgrad.pytorch.steps import Graph
from jitgrad.pytorch.tensors import blank, numpy_dtype
from jitgrad.pytorch.translation import translate
from jitgrad.pytorch.watching import refusal, watching
from jitgrad.trace.nests import Structure
from jitgrad.trace.variable import Variable

_TRACED = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
_exporting = threading.RLock()  # PyTorch's export changes global state


class Template(NamedTuple):
    """A nest without its arrays."""

    structure: Structure
    others: tuple[Any, ...]  # the leaves, with an Ellipsis in the place of each array

    def filled(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return self.structure.unflatten([next(remaining) if x is ... else x for x in self.others])


def split(nest: Any, is_array: Callable[[Any], bool]) -> tuple[list[Any], Template]:
    leaves, structure = records.flatten(nest)
    return list(filter(is_array, leaves)), Template(structure, tuple(... if is_array(x) else x for x in leaves))


class Export(NamedTuple):
    graph: Graph
    output: Template
    admits: Callable[[list[Any]], bool]  # given the length of every axis of the arguments


def _write_back(buffers: list[tuple[dict[str, Any], str, Any]]) -> None:
    """The export drops an assignment to a buffer, so each becomes a write to the tensor that was there."""
    assigned = [(own, name, old) for own, name, old in buffers if own.get(name) is not old]
    values = [new if (new := own.get(name)) is None else new.detach().clone() for own, name, _ in assigned]
    for (own, name, old), new in zip(assigned, values):
        if old is not None and new is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
            own[name] = old.copy_(new)


class _Flat(torch.nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(self, model: torch.nn.Module, call: Template, report: Callable[[Template], None]) -> None:
        super().__init__()
        self.model, self.filled, self.report = model, call.filled, report

    def forward(self, tensors: list[torch.Tensor]) -> list[Any]:
        args, kwargs = records.restored(self.filled(tensors))
        buffers = [(part._buffers, *pair) for part in self.model.modules() for pair in part._buffers.items()]
        with watching(self.model):
            outputs, template = split(self.model(*args, **kwargs), lambda x: isinstance(x, _TRACED))
            outputs = [x.clone() if torch.is_tensor(x) else x for x in outputs]  # which may be a buffer's old value
            _write_back(buffers)
        self.report(template)
        return outputs


def _export(model: torch.nn.Module, call: Template, arrays: list[Any], free: list[bool]) -> Export:
    tensors, is_free = [blank(tuple(map(hint, x.shape)), x.dtype) for x in arrays], iter(free)
    outputs: list[Template] = []
    axes = [[Dim.AUTO if next(is_free) and n > 1 else Dim.STATIC for n in x.shape] for x in tensors]
    try:
        with warnings.catch_warnings():  # PyTorch warns of what its own recurrent layers do
            warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
            program = torch.export.export(_Flat(model, call, outputs.append), (tensors,), dynamic_shapes=(axes,))
    except (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException) as failure:
        message = "torch.export cannot follow code that depends on the values of a tensor: for `if`, use torch.where"
        raise refusal(message, traceback.extract_tb(failure.__traceback__)) from None
    values = [x.meta.get("val") for x in program.graph.nodes]
    mode = torch._guards.detect_fake_mode([x for x in values if isinstance(x, torch.Tensor)])
    graph = translate(program, mode)
    inputs = values[len(program.graph_signature.input_specs) - len(tensors) :][: len(tensors)]
    lengths, shapes = [n for x in inputs for n in x.shape], mode.shape_env
    conditions = shapes.produce_guards_expression(lengths, ignore_static=False) or "True"
    free = [type(n) is not int for n in lengths]

    def admits(sizes: list[Any]) -> bool:
        # PyTorch takes for granted that a free length is neither 0 nor 1.
        return all(n > 1 for n, is_free in zip(sizes, free) if is_free) and shapes.evaluate_guards_expression(
            conditions, sizes
        )

    return Export(graph, outputs[-1], admits)


def _most_general(model: Callable[[], torch.nn.Module], call: Template, arrays: list[Any], free: list[bool]) -> Export:
    """Some of PyTorch's ops take only fixed lengths. A failure that has another cause comes again with those."""
    if any(free):
        with contextlib.suppress(Exception):
            return _export(model(), call, arrays, free)
    return _export(model(), call, arrays, [False] * len(free))


def _key(x: Any) -> tuple[Any, Any]:
    return type(x), x if isinstance(x, Hashable) else repr(x)


class Source:
    """A private copy of a PyTorch module, whose weights are blank, and its exports. Copies of a Module share one."""

    def __init__(self, skeleton: torch.nn.Module) -> None:
        self.skeleton = skeleton
        self._exports: dict[Hashable, list[Export]] = {}
        self._sizes: dict[Hashable, list[int]] = {}  # those first met, for each rank of the arguments
        self._modes: dict[bool, dict[str, bool]] = {}

    def __deepcopy__(self, memo: Any) -> "Source":
        return self

    def __reduce__(self) -> Any:
        return Source, (self.skeleton,)

    def modes_after(self, mode: bool) -> dict[str, bool]:
        """The mode of each part after `train(mode)`, if the module has a `train` of its own."""
        if mode not in self._modes and type(self.skeleton).train is not torch.nn.Module.train:
            trial = copied(self.skeleton)
            trial.train(mode)  # which may change the weights too
            self._modes[mode] = {name: x.training for name, x in trial.named_modules()}
        return self._modes.get(mode, {})

    def _model(self, modes: dict[str, bool], variables: dict[str, Variable]) -> torch.nn.Module:
        """A new copy, since a forward pass may leave hooks and caches behind."""
        model = copied(self.skeleton, {name: x.dtype for name, x in variables.items()})
        for name, part in model.named_modules():
            part.training = modes[name]
        return model

    def export(
        self, call: Template, arrays: list[Any], modes: dict[str, bool], variables: dict[str, Variable]
    ) -> Export:
        """One that holds for this call, with the parts in these modes and the Variables in their present dtypes."""
        kind = call.structure, *map(_key, call.others), *((x.ndim, x.dtype) for x in arrays)
        key = kind, *modes.values(), *(x.dtype for x in variables.values())
        sizes = [n for x in arrays for n in x.shape]
        with _exporting:
            exports = self._exports.setdefault(key, [])
            if found := next((x for x in reversed(exports) if x.admits(sizes)), None):
                return found
            first = self._sizes.setdefault(kind, list(map(hint, sizes)))
            first[:] = [n if n == hint(size) else -1 for n, size in zip(first, sizes)]
            with torch.inference_mode(False), torch.enable_grad():
                exports.append(
                    _most_general(lambda: self._model(modes, variables), call, arrays, [n < 0 for n in first])
                )
            # Asking makes the export's conditions those of the trace, whose sizes may be symbols.
            if not exports[-1].admits(sizes):
                raise error(TraceError, f"the export does not hold for the sizes {sizes}, for which it was made")
            return exports[-1]


def copied(module: torch.nn.Module, dtypes: dict[str, Any] | None = None) -> torch.nn.Module:
    """A deep copy, whose parameters and buffers are blank. `dtypes` gives theirs by name."""

    def replaced(name: str, x: torch.Tensor) -> torch.Tensor:
        return blank(x.shape, dtypes[name] if dtypes else numpy_dtype(x.dtype))

    attributes = (x for part in module.modules() for x in vars(part).values() if isinstance(x, torch.Tensor))
    memo: dict[int, Any] = {id(x): x.detach().cpu().clone() for x in attributes}
    memo |= {id(x): replaced(name, x) for name, x in module.named_buffers()}
    memo |= {id(x): torch.nn.Parameter(replaced(name, x), x.requires_grad) for name, x in module.named_parameters()}
    return copy.deepcopy(module, memo)
