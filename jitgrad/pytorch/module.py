"""The Module that stands for one of PyTorch's."""

from collections.abc import Iterator
from typing import Any, Self

import torch

from jitgrad.errors import TraceError, error
from jitgrad.graph.symbolic import pin
from jitgrad.nn import Buffer, Module, Parameter
from jitgrad.pytorch.exporting import Export, Source, Template, copied, split
from jitgrad.pytorch.tensors import numpy_dtype, to_numpy
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import scoped
from jitgrad.trace.inputs import is_array
from jitgrad.trace.variable import Variable

_CONTAINERS = torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.ParameterList


def _is_data(x: Any) -> bool:
    return is_array(x) and not isinstance(x, int | float)


class Imported(Module):
    """It has the parts and the Variables of the original. A call runs an export of the whole, and calls no part."""

    def __init__(self, source: Source, casts_inputs: bool) -> None:
        self._source, self._casts_inputs = source, casts_inputs

    def _require_own(self, name: str) -> None:
        if name != "training" and not name.startswith("__") and hasattr(self._source.skeleton, name):
            advice = "change the PyTorch module, and import that"
            raise error(TypeError, f"{name!r} is part of an imported model, which would ignore the change: {advice}")

    def __setattr__(self, name: str, value: Any) -> None:
        is_bookkeeping = name.startswith("_") and not isinstance(vars(self).get(name), Module | Variable)
        if not is_bookkeeping and vars(self).get(name, ...) is not value:
            self._require_own(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._require_own(name)
        super().__delattr__(name)

    def extra_repr(self) -> str:
        original = self._source.skeleton
        return ", ".join(filter(None, (type(original).__name__, original.extra_repr())))

    def train(self, mode: bool = True) -> Self:
        """Parts that PyTorch's `train` leaves in another mode, such as frozen batch norms, are left so here."""
        super().train(mode)
        if modes := self._source.modes_after(mode):
            for name, part in self._walk():
                part.training = modes.get(name, part.training)
        return self

    def _prepared(self, args: Any, kwargs: Any) -> tuple[Export, dict[str, Variable], list[Any]]:
        variables = dict(self._variables(("parameter", "buffer", "transient")))
        arrays, call = split((args, dict(sorted(kwargs.items()))), _is_data)
        arrays = [as_array(to_numpy(x) if type(x) is torch.Tensor else x) for x in arrays]
        dtype = next((x.dtype for x in variables.values() if x.dtype.kind == "f"), None)
        if self._casts_inputs and dtype:
            arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]
        call = Template(call.structure, tuple(map(pin, call.others)))
        parts = dict(self._walk())
        if hooked := next((name for name, part in parts.items() if name and part._forward_hooks), None):
            advice = "have the PyTorch module return what the hook is for, and import that"
            raise error(
                TraceError, f"an imported model does not call its parts, so not the hook on {hooked!r}: {advice}"
            )
        modes = {name: part.training for name, part in parts.items()}
        return self._source.export(call, arrays, modes, variables), variables, arrays

    @scoped
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        export, variables, arrays = self._prepared(args, kwargs)
        return export.output.filled(export.graph.run(variables.__getitem__, arrays))


class ImportedContainer(Imported):
    """One whose parts are also read by position or key."""

    def __iter__(self) -> Iterator[Any]:
        is_keyed = isinstance(self._source.skeleton, torch.nn.ModuleDict)
        return (name if is_keyed else x for name, x in self._members())

    def __len__(self) -> int:
        return len(list(self._members()))

    def __getitem__(self, key: Any) -> Any:
        return dict(self._members())[key] if isinstance(key, str) else list(self)[key]


def _mirror(original: Any, skeleton: Any, casts_inputs: bool, made: dict[int, Any]) -> Imported:
    """`made` has what stands for each module and tensor so far, which keeps the ties."""
    if original._backward_pre_hooks or any(x._backward_hooks for x in (original, *original.parameters(False))):
        raise error(TraceError, f"the export would lose the backward hooks of {type(original).__name__}: remove them")
    kind = ImportedContainer if isinstance(original, _CONTAINERS) else Imported
    made[id(original)] = module = kind(Source(skeleton), casts_inputs)
    module.training = original.training
    for name, x in (*original._parameters.items(), *original._buffers.items(), *original._modules.items()):
        if x is not None and id(x) not in made:
            if name in original._modules:
                _mirror(x, skeleton._modules[name], casts_inputs, made)
            elif name in original._parameters:
                made[id(x)] = Parameter(to_numpy(x), x.requires_grad)
            else:
                made[id(x)] = Buffer(to_numpy(x))
        vars(module)[name] = made.get(id(x))
    module._buffers = {name: name not in original._non_persistent_buffers_set for name in original._buffers}
    return module


def imported(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Imported:
    """See `from_torch`."""
    if not isinstance(module, torch.nn.Module):
        raise error(TypeError, f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise error(TypeError, "torch.export does not take TorchScript: pass the module that it was made from")
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(x) or x.is_meta:
            raise error(ValueError, f"{name!r} has no values yet: load the weights, or call a lazy module once")
    # Floats take the dtype of the weights, as in our own layers, unless the examples show that the model mixes them.
    tensors = [*split((args, kwargs), torch.is_tensor)[0], *module.parameters()]
    casts_inputs = len({numpy_dtype(x.dtype) for x in tensors if x.is_floating_point()}) < 2
    with torch.inference_mode(False):
        skeleton = copied(module)
    result = _mirror(module, skeleton, casts_inputs, {})
    if args or kwargs:
        scoped(lambda: result._prepared(args, kwargs) and None)()
    return result
