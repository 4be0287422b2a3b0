"""The networks in PyTorch's best form: channels-last convolutions, and its own attention and LSTM."""

import torch
from torch.nn import functional

from benchmarks.workloads import NORM_EPSILON, Convolutional, Dense, Recurrent, Transformer, Workload

ACTIVATIONS = {"relu": torch.relu, "tanh": torch.tanh}


def start_layers(workload: Workload, device: str):
    layers = [[torch.tensor(array, device=device) for array in layer] for layer in workload.layers()]
    match workload:
        case Dense():
            # Weights are (outputs, inputs), as in PyTorch's own layers.
            for layer in layers:
                layer[0] = layer[0].T.contiguous()
        case Convolutional():
            for layer in layers[:-1]:
                layer[0] = layer[0].to(memory_format=torch.channels_last)
        case Recurrent():
            # The module keeps its parameters in the one block of memory that cuDNN wants.
            module = torch.nn.LSTM(workload.inputs, workload.hidden, device=device, dtype=layers[0][0].dtype)
            layers[0] = [parameter.detach().copy_(start) for parameter, start in zip(module.parameters(), layers[0])]
    return layers


def dense(workload: Dense, layers, x):
    for weight, bias, *norm in layers[:-1]:
        x = functional.linear(x, weight, bias)
        if norm:
            x = functional.batch_norm(x, None, None, *norm, training=True, eps=NORM_EPSILON)
        x = ACTIVATIONS[workload.activation](x)
    return functional.linear(x, *layers[-1])


def convolutional(workload: Convolutional, layers, x):
    for weight, bias in layers[:-1]:
        x = functional.conv2d(x, weight, bias, padding=workload.kernel // 2)
        x = functional.max_pool2d(x.relu_(), workload.pool)
    return functional.linear(x.flatten(1), *layers[-1])


def layer_norm(x, scale, bias):
    return functional.layer_norm(x, scale.shape, scale, bias, NORM_EPSILON)


def transformer(workload: Transformer, layers, tokens):
    (embedding, positions), *blocks, last_norm, head = layers
    x = functional.embedding(tokens, embedding) + positions[: tokens.shape[1]]
    for block in blocks:
        first_norm, joint, projection, second_norm, up, down = zip(block[::2], block[1::2])
        parts = functional.linear(layer_norm(x, *first_norm), *joint).chunk(3, dim=-1)
        q, k, v = (part.view(*tokens.shape, workload.heads, -1).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + functional.linear(attended.transpose(1, 2).reshape(x.shape), *projection)
        hidden = functional.gelu(functional.linear(layer_norm(x, *second_norm), *up), approximate="tanh")
        x = x + functional.linear(hidden, *down)
    return functional.linear(layer_norm(x, *last_norm), *head)


def recurrent(workload: Recurrent, layers, xs):
    cell, head = layers
    zeros = xs.new_zeros(1, xs.shape[1], workload.hidden)
    # This is the call that `torch.nn.LSTM` makes.
    _, h, _ = torch.lstm(
        xs, (zeros, zeros), cell, True, num_layers=1, dropout=0.0, train=True, bidirectional=False, batch_first=False
    )
    return functional.linear(h[0], *head)


def cross_entropy(logits, labels):
    if labels.ndim > 1:
        logits, labels = logits.flatten(0, -2), labels.flatten()
    return functional.cross_entropy(logits, labels)


NETWORKS = {Dense: dense, Convolutional: convolutional, Transformer: transformer, Recurrent: recurrent}
LOSSES = {"cross_entropy": cross_entropy, "squared_error": functional.mse_loss}


def loss_function(workload: Workload):
    network, criterion = NETWORKS[type(workload)], LOSSES[workload.loss]
    return lambda layers, x, y: criterion(network(workload, layers, x), y)
