"""Watches a forward pass while it is exported, for what the graph would silently leave out or cannot hold."""

import contextlib
import inspect
import pickle
import random
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from jitgrad.errors import PACKAGE, Line, TraceError, error
from jitgrad.trace.guards import is_same

_DATA: Any = torch.Tensor.data
_RECURRENT = {torch.lstm: "LSTM", torch.gru: "GRU", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}

torch.library.define(
    "jitgrad::recurrent",
    "(Tensor x, Tensor[] state, Tensor[] weights, bool bias, int layers, float dropout, bool training,"
    " bool bidirectional, bool batch_first, str kind) -> Tensor[]",
)


@torch.library.register_fake("jitgrad::recurrent")
def _recurrent(x: Any, state: Any, weights: Any, *settings: Any) -> list[torch.Tensor]:
    """PyTorch finds the shapes of its own recurrent ops by taking every step, which is slow and fixes the length."""
    width = state[0].shape[-1] * (2 if settings[4] else 1)
    return [x.new_empty(*x.shape[:2], width), *(part.new_empty(part.shape) for part in state)]


def refusal(message: str, frames: traceback.StackSummary | None = None) -> TraceError:
    """An error that names the innermost line of these frames, or of the running ones, that is not PyTorch's."""
    frames = frames or traceback.extract_stack()
    own = [
        x for x in frames if not x.filename.startswith((*torch.__path__, PACKAGE, contextlib.__file__, "<"))
    ] or frames
    return error(TraceError, message, Line(own[-1].filename, own[-1].lineno or 0))


def _running_function() -> str | None:
    """The name of the `autograd.Function` whose forward pass is being run."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.autograd.Function.apply.__func__.__code__:
        frame = frame.f_back
    return frame.f_locals["cls"].__name__ if frame else None


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        self.refusals: list[TraceError] = []  # an operator of a tensor would swallow one, as it does any TypeError
        self._data: list[tuple[Any, Any]] = []  # each tensor whose `.data` was read, and the result
        self._former: list[Any] = []  # results that PyTorch would leave with the old values
        self._draw: Any = None  # the latest single number from `torch.rand`

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_grad_enabled() and (name := _running_function()):
            advice = "write it with plain ops, as in `x + (f(x) - x).detach()`"
            self.refusals.append(refusal(f"the export would lose the backward pass of the Function {name}: {advice}"))
        if function is torch.Tensor.register_hook:
            self.refusals.append(refusal("the export would lose a hook on a gradient: remove it"))
        if function in _RECURRENT and not kwargs and not isinstance(args[3], list | tuple):
            x, state, *rest = args
            state = list(state) if function is torch.lstm else [state]
            return tuple(torch.ops.jitgrad.recurrent(x, state, *rest, _RECURRENT[function]))
        if function is torch.Tensor.lt and args[0] is self._draw and isinstance(args[1], int | float) and args[1] <= 0:
            return False  # LayerDrop branches on such a test even when its rate is zero
        if any(x is data for data in self._former for x in tree_leaves((args, kwargs))):
            self.refusals.append(refusal("a `.data` is kept across an assignment to it: take `.data.clone()`"))
        if function == _DATA.__get__:  # the export sees neither a read of `.data` nor a write to it
            self._data.append((args[0], data := args[0].detach()))
            return data
        if function == _DATA.__set__:
            self._former += [data for owner, data in self._data if owner is args[0]]
            return args[0].detach().copy_(args[1].detach().view_as(args[0]))
        result = function(*args, **(kwargs or {}))
        if function is torch.rand and not result.ndim:
            self._draw = result
        return result


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _attributes(model: torch.nn.Module) -> dict[str, Any]:
    held = {path: vars(part) | part._parameters | part._buffers for path, part in model.named_modules()}
    named = ((f"{path}.{name}".lstrip("."), x) for path, own in held.items() for name, x in own.items())
    return {name: x for name, x in named if isinstance(x, int | float | torch.Tensor | None)}


@contextlib.contextmanager
def watching(model: torch.nn.Module) -> Iterator[None]:
    generators, before = _generators(), _attributes(model)
    with _Calls() as calls:
        yield
    if calls.refusals:
        raise calls.refusals[0]
    if _generators() != generators:
        cause = "the model draws from `random` or `np.random`, and the export would hold one draw for ever"
        raise refusal(f"{cause}: draw with PyTorch, or turn that part off")
    if changed := [name for name, x in _attributes(model).items() if not is_same(before.get(name, x), x)]:
        message = (
            f"the model's forward pass sets {', '.join(changed[:3])}, which the import will not keep between calls"
        )
        warnings.warn(f"{message}: state belongs in a buffer of fixed shape", stacklevel=1)
