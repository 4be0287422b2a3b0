"""Transformer layers, and stacks of them. Inputs and masks are as for `MultiheadAttention`."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgrad.errors import error
from jitgrad.nn import init
from jitgrad.nn.activations import gelu, relu
from jitgrad.nn.arguments import cast_like, require_size
from jitgrad.nn.containers import ModuleList
from jitgrad.nn.dropout import Dropout
from jitgrad.nn.linear import Linear
from jitgrad.nn.module import Module
from jitgrad.nn.multihead import MultiheadAttention
from jitgrad.nn.normalisation_layers import LayerNorm
from jitgrad.nn.parameter import floating_dtype
from jitgrad.trace.eager import scoped

Function = Callable[[Any], Any]

_ACTIVATIONS: dict[Any, Function] = {"relu": relu, "gelu": gelu}


def _attending(layer: MultiheadAttention, memory: Any, mask: Any, padding: Any, causal: Any) -> Function:
    """Attention to `memory`, or if that is None to the input itself."""

    def attend(x: Any) -> Any:
        keys = x if memory is None else memory
        return layer(x, keys, keys, padding, need_weights=False, attn_mask=mask, is_causal=causal)[0]

    return attend


class _Layer(Module):
    """Residual branches: one for each kind of attention, and then a feed-forward network."""

    _ATTENTIONS: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise error(ValueError, f"activation must be 'relu', 'gelu' or a function, not {activation!r}")
        for name in self._ATTENTIONS:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype))
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        for number in range(1, len(self._ATTENTIONS) + 2):
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def _feed_forward(self, x: Any) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _residual(self, x: Any, branch: Function, norm: Module, dropout: Module) -> Any:
        x = cast_like(x, self.linear1.weight)
        return x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network, each normalised after its sum, or before with `norm_first`."""

    _ATTENTIONS = ("self_attn",)
    self_attn: MultiheadAttention
    norm1: Module
    norm2: Module
    dropout1: Module
    dropout2: Module

    @scoped
    def forward(self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False) -> Any:
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(src, attend, self.norm1, self.dropout1)
        return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """As `TransformerEncoderLayer`, with attention to the encoder's `memory` between its two branches."""

    _ATTENTIONS = ("self_attn", "multihead_attn")
    self_attn: MultiheadAttention
    multihead_attn: MultiheadAttention
    norm1: Module
    norm2: Module
    norm3: Module
    dropout1: Module
    dropout2: Module
    dropout3: Module

    @scoped
    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        if memory is None:
            raise error(TypeError, "memory is None: for a model with no encoder, use TransformerEncoderLayer")
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x = self._residual(tgt, attend, self.norm1, self.dropout1)
        x = self._residual(x, recall, self.norm2, self.dropout2)
        return self._residual(x, self._feed_forward, self.norm3, self.dropout3)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = require_size("num_layers", num_layers)
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(self.num_layers))
        self.norm = norm

    @scoped
    def _through(self, x: Any, *args: Any, **options: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *args, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of a layer, which start with its values; and then `norm`. The last two arguments change nothing."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False) -> Any:
        return self._through(src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=is_causal)


class TransformerDecoder(_Stack):
    """Copies of a layer, which start with its values; and then `norm`. It takes the arguments of its layer."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: Any, memory: Any, *args: Any, **options: Any) -> Any:
        return self._through(tgt, memory, *args, **options)


class Transformer(Module):
    """An encoder and a decoder, each ending in a `LayerNorm`. Every matrix starts Xavier-uniform."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        def stack(custom: Module | None, kind: type, layer: type, count: int) -> Module:
            if custom is not None:
                return custom
            options = dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
            return kind(layer(d_model, nhead, *options, dtype=dtype), count, norm)

        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self.encoder = stack(custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        self.decoder = stack(custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool = False,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal=tgt_is_causal, memory_is_causal=memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: Any = None) -> np.ndarray:
        """A float mask that hides later keys. `is_causal=True` does the same with no array."""
        return np.triu(np.full((require_size("sz", sz),) * 2, -np.inf, floating_dtype(dtype)), 1)
