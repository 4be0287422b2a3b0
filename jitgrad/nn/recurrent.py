"""Recurrent layers and their cells. A layer is a `scan` of its cell, so its program does not grow with the steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.autodiff.control import scan
from jitgrad.errors import error
from jitgrad.nn.activations import relu, sigmoid
from jitgrad.nn.arguments import cast_like, require_dropout, require_size
from jitgrad.nn.dropout import dropout
from jitgrad.nn.module import Module
from jitgrad.nn.parameter import draw_initial, filled
from jitgrad.trace.array import as_array, check_range
from jitgrad.trace.eager import scoped
from jitgrad.trace.stable import standard

State = tuple[Any, ...]  # `h`, and for an LSTM also `c`

_NONLINEARITIES: dict[str, Callable[[Any], Any]] = {"tanh": np.tanh, "relu": relu}


class _Recurrent(Module):
    """What layers and cells share. Each set of parameters has a suffix after its names."""

    _gates = 1
    proj_size = 0

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size = require_size("input_size", input_size, 1)
        self.hidden_size = require_size("hidden_size", hidden_size, 1)
        self.bias = bool(bias)

    def _add_parameters(self, suffix: str, inputs: int, dtype: Any) -> None:
        rows = self._gates * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, inputs), "weight_hh": (rows, self._widths()[0])}
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        shapes |= {"weight_hr": (self.proj_size, self.hidden_size)} if self.proj_size else {}
        for name, shape in shapes.items():
            setattr(self, name + suffix, filled(shape, dtype=dtype))

    def reset_parameters(self) -> None:
        """Draws the initial values again."""
        draw_initial(self.parameters(recurse=False), self.hidden_size)

    def _widths(self) -> tuple[int, ...]:
        """Of each part of the state."""
        return (self.hidden_size,)

    def _following(self, from_input: Any, from_state: Any, state: State) -> State:
        """The next state, from the two products with their biases."""
        raise NotImplementedError

    def _step(self, suffix: str, x: Any, state: State) -> State:
        def product(x: Any, side: str) -> Any:
            y = x @ getattr(self, f"weight_{side}{suffix}").T
            return y + getattr(self, f"bias_{side}{suffix}") if self.bias else y

        h, *rest = self._following(product(x, "ih"), product(state[0], "hh"), state)
        return h @ getattr(self, f"weight_hr{suffix}").T if self.proj_size else h, *rest

    def _input(self, x: Any, rank: int, axes: str) -> Any:
        x = cast_like(x, next(weight for name, weight in vars(self).items() if name.startswith("weight_ih")))
        if x.ndim not in (rank - 1, rank) or x.shape[-1] != self.input_size:
            wanted = f"({axes}, {self.input_size}), with or without the batch"
            raise error(ValueError, f"{type(self).__name__} takes an input of shape {wanted}, not {x.shape}")
        return x

    def _initial(self, given: Any, leading: tuple[int, ...], x: Any) -> State:
        shapes, name = [(*leading, width) for width in self._widths()], type(self).__name__
        if given is None:
            return tuple(np.zeros_like(x, shape=shape) for shape in shapes)
        if len(shapes) == 2 and not (isinstance(given, tuple | list) and len(given) == 2):
            raise error(TypeError, f"the state of {name} is a pair (h, c), not {type(given).__name__}")
        state = tuple(cast_like(part, x) for part in (given if len(shapes) == 2 else [given]))
        for letter, part, shape in zip("hc", state, shapes):
            if part.shape != shape:
                raise error(ValueError, f"{name} needs a state {letter} of shape {shape} here, not {part.shape}")
        return state


def _public(state: State) -> Any:
    return state if len(state) == 2 else state[0]


class _Elman(_Recurrent):
    def _choose(self, nonlinearity: str) -> None:
        if nonlinearity not in tuple(_NONLINEARITIES):
            raise error(ValueError, f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}')
        self.nonlinearity = nonlinearity

    def _following(self, from_input: Any, from_state: Any, state: State) -> State:
        return (_NONLINEARITIES[self.nonlinearity](from_input + from_state),)


class _Gated(_Recurrent):
    _gates = 3

    def _following(self, from_input: Any, from_state: Any, state: State) -> State:
        (reset, keep, new), (reset_h, keep_h, new_h) = np.split(from_input, 3, -1), np.split(from_state, 3, -1)
        candidate = np.tanh(new + sigmoid(reset + reset_h) * new_h)
        return (candidate + sigmoid(keep + keep_h) * (state[0] - candidate),)


class _LongShort(_Recurrent):
    _gates = 4

    def _widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _following(self, from_input: Any, from_state: Any, state: State) -> State:
        admit, keep, new, show = np.split(from_input + from_state, 4, -1)
        c = sigmoid(keep) * state[1] + sigmoid(admit) * np.tanh(new)
        return sigmoid(show) * np.tanh(c), c


class _Cell(_Recurrent):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = None) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_parameters("", self.input_size, dtype)
        self.reset_parameters()

    @scoped
    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next state, from an input of `(batch, input_size)` or `(input_size,)`. By default `hx` is zero."""
        x = self._input(input, 2, "batch")
        return _public(self._step("", x, self._initial(hx, x.shape[:-1], x)))


class RNNCell(_Elman, _Cell):
    """One step of `RNN`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh", *, dtype: Any = None
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, bias, dtype=dtype)


class GRUCell(_Gated, _Cell):
    """One step of `GRU`."""


class LSTMCell(_LongShort, _Cell):
    """One step of `LSTM`. Its state is the pair `(h, c)`."""


def _unpadded(lengths: Any, steps: int, batch: tuple[int, ...]) -> Any:
    """Whether each step of each sequence counts, as `(steps, batch, 1)`."""
    lengths = as_array(lengths)
    if lengths.dtype.kind not in "iu":
        raise error(TypeError, f"lengths must be integers, not {lengths.dtype}")
    if lengths.shape != batch:
        raise error(ValueError, f"lengths must have shape {batch}, one for each sequence, not {lengths.shape}")
    lengths = lengths.astype(np.int64)
    check_range(lengths, 1, steps + 1, ValueError, "lengths must be from 1 to the input's {1} steps, not {0}", steps)
    return np.arange(steps, like=lengths)[:, None, None] < lengths.reshape(-1, 1)


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        if isinstance(dropout, bool):  # most likely `bidirectional`, one place early
            raise error(ValueError, f"dropout must be a number from 0 to 1, not {dropout!r}")
        if require_size("proj_size", proj_size) and not isinstance(self, _LongShort):
            raise error(ValueError, f"only an LSTM takes proj_size, not {type(self).__name__}")
        if proj_size >= hidden_size:
            raise error(ValueError, f"proj_size must be less than hidden_size, {hidden_size}, not {proj_size}")
        self.num_layers, self.proj_size = require_size("num_layers", num_layers, 1), int(proj_size)
        self.dropout = float(require_dropout(dropout))
        self.batch_first, self.bidirectional = bool(batch_first), bool(bidirectional)
        for layer in range(self.num_layers):
            for suffix in (suffixes := self._suffixes(layer)):
                self._add_parameters(suffix, self._widths()[0] * len(suffixes) if layer else self.input_size, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def flatten_parameters(self) -> None:
        """Does nothing. It lets PyTorch code run unchanged."""

    def _run(self, suffix: str, first: State, xs: Any, unpadded: Any) -> tuple[State, Any]:
        def step(state: State, row: tuple[Any, Any]) -> tuple[State, Any]:
            x, counts = row
            new = self._step(suffix, x, state)
            if counts is None:
                return new, new[0]
            return tuple(np.where(counts, *pair) for pair in zip(new, state)), np.where(counts, new[0], 0)

        reverse, names = suffix.endswith("_reverse"), ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias]
        cell = self._gates, getattr(self, "nonlinearity", ""), [getattr(self, name + suffix) for name in names]
        found = None if self.proj_size else standard("recurrent", *cell, first, xs, unpadded, reverse)
        return found or scan(step, first, (xs, unpadded), reverse=reverse)

    @scoped
    def forward(self, input: Any, hx: Any = None, *, lengths: Any = None) -> tuple[Any, Any]:
        """The last layer's output at each step, and the last state of each layer and direction.

        With `lengths`, each sequence ends at its own length, and the backward direction starts there. The padding is
        never used, and its outputs are zero.
        """
        x = self._input(input, 3, "batch, steps" if self.batch_first else "steps, batch")
        swapped = self.batch_first and x.ndim == 3
        x = x.swapaxes(0, 1) if swapped else x
        steps, batch, directions = x.shape[0], x.shape[1:-1], 1 + self.bidirectional
        if not steps:
            raise error(ValueError, f"{type(self).__name__} needs at least one step, but the input has none")
        first = self._initial(hx, (self.num_layers * directions, *batch), x)
        x = x if batch else x[:, None]
        unpadded = None if lengths is None else _unpadded(lengths, steps, batch)
        x = x if unpadded is None else np.where(unpadded, x, 0)
        lasts: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training and layer > 0), []
            for suffix in self._suffixes(layer):
                state = tuple(part[len(lasts)].reshape(x.shape[1], part.shape[-1]) for part in first)
                last, output = self._run(suffix, state, x, unpadded)
                lasts.append(last)
                outputs.append(output)
            x = np.concatenate(outputs, -1)
        state = tuple(np.stack(parts).reshape(like.shape) for parts, like in zip(zip(*lasts), first))
        return x.swapaxes(0, 1) if swapped else x if batch else x[:, 0], _public(state)


class RNN(_Elman, _Layers):
    """Layers of `h = tanh(x @ W_ih.T + b_ih + h @ W_hh.T + b_hh)`, or the same with ReLU. Returns `(output, h)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        self._choose(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)


class GRU(_Gated, _Layers):
    """Layers of gated recurrent units, with the gates in the order reset, update, new. Returns `(output, h)`."""


class LSTM(_LongShort, _Layers):
    """Layers of long short-term memory, with the gates in the order input, forget, cell, output.

    Returns `(output, (h, c))`. With `proj_size`, each `h` is projected to that width.
    """
