"""Recurrent layers and cells against PyTorch's."""

import numpy as np
import optree
import pytest
from oracles import assert_same, fetched, normal, raises_here

import jitgrad as jg
from jitgrad import nn, optim


def twins(name, **options):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.nn, name)(3, 5, dtype=torch.float64, **options)
    ours = getattr(nn, name)(3, 5, dtype=np.float64, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict(optree.tree_map(torch.tensor, ours.state_dict()))
    return torch, ours, theirs


def score(outputs):
    return sum(((y + 0.3 * i) ** 3).sum() for i, y in enumerate(optree.tree_leaves(outputs)))


def packed_call(torch, layer, x, state, lengths):
    if lengths is None:
        return layer(x, state)
    rnn, first = torch.nn.utils.rnn, layer.batch_first
    output, last = layer(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False), state)
    return rnn.pad_packed_sequence(output, first, total_length=x.shape[first])[0], last


PROJECTED = {"bidirectional": True, "proj_size": 2, "batch_first": True}


@pytest.mark.parametrize(
    ("name", "options", "shape", "states", "lengths"),
    [
        ("LSTM", {}, (4, 2, 3), None, None),
        ("LSTM", PROJECTED, (3, 4, 3), [(2, 3, 2), (2, 3, 5)], [2, 4, 1]),
        ("GRU", {"num_layers": 2}, (4, 2, 3), [(2, 2, 5)], [3, 1]),
        ("GRU", {"bias": False, "batch_first": True}, (4, 3), [(1, 5)], None),
        ("RNN", {"nonlinearity": "relu", "num_layers": 2, "bidirectional": True}, (4, 2, 3), None, None),
        ("RNN", {}, (1, 2, 3), None, None),
        ("LSTMCell", {}, (2, 3), [(2, 5), (2, 5)], None),
        ("GRUCell", {}, (3,), [(5,)], None),
        ("RNNCell", {"bias": False}, (2, 3), None, None),
    ],
)
def test_values_and_gradients_are_pytorchs(transform, name, options, shape, states, lengths):
    torch, ours, theirs = twins(name, **options)
    x, state = normal(*shape), states and tuple(normal(*shape, seed=i) for i, shape in enumerate(states))
    state = state[0] if state and len(state) == 1 else state
    for i, length in enumerate(lengths or ()):
        (x if options.get("batch_first") else x.swapaxes(0, 1))[i, length:] = np.nan

    def loss(layer, x, state):
        outputs = layer(x, state, lengths=lengths) if lengths else layer(x, state)
        return score(outputs), outputs

    found = transform(lambda *args: jg.grad(loss, (0, 1, 2), has_aux=True)(ours, *args))(x, state)
    inputs = optree.tree_map(lambda x: torch.tensor(x, requires_grad=True), (x, state))
    outputs = packed_call(torch, theirs, *inputs, lengths)
    score(outputs).backward()
    gradients = optree.tree_map(lambda x: x.grad.numpy(), (dict(theirs.named_parameters()), *inputs))
    assert_same(found, (gradients, optree.tree_map(lambda y: y.detach().numpy(), outputs)), 1e-10)


def test_ten_training_steps_follow_pytorch(backend):
    torch, ours, theirs = twins("LSTM")
    step = optim.Adam(list(ours.parameters()), lr=0.05).minimize(lambda x: score(ours(x)), backend=backend)
    optimizer = torch.optim.Adam(theirs.parameters(), lr=0.05)
    for x in normal(10, 4, 2, 3):
        optimizer.zero_grad()
        (loss := score(theirs(torch.tensor(x)))).backward()
        optimizer.step()
        assert float(step(x)) == pytest.approx(loss.item(), rel=1e-8)


def test_parameters_start_uniform_and_inputs_take_their_dtype():
    layer = nn.GRU(30, 100)
    for value in layer.state_dict().values():
        assert value.dtype == np.float32 and 0.09 < abs(value).max() <= 0.1 and abs(value.mean()) < 0.02
    assert [y.dtype for y in layer(normal(2, 1, 30), normal(1, 1, 100))] == [np.float32] * 2


def test_dropout_falls_between_layers_in_training_only():
    x, layer, single = normal(4, 2, 3), nn.RNN(3, 5, 2, dropout=1.0), nn.RNN(3, 5, dropout=1.0)
    assert_same(layer(x)[0], layer(-x)[0])
    assert not np.allclose(layer.eval()(x)[0], layer(-x)[0])
    assert_same(single(x), single.eval()(x))


def test_a_sequence_without_a_batch_takes_one_length():
    x, layer = normal(4, 3), nn.GRU(3, 5, bidirectional=True)
    output, h = layer(x, lengths=2)
    assert_same((output[:2], h), layer(x[:2]))


@pytest.mark.parametrize("length", [0, -1, 5])
def test_a_length_out_of_range_is_an_error(transform, length):
    layer = nn.RNN(3, 5)
    with raises_here(ValueError, f"from 1 to the input's 4 steps, not {length}"):
        fetched(transform(lambda x, n: layer(x, lengths=n))(normal(4, 2, 3), np.array([2, length])))


X = np.zeros((4, 2, 3))


@pytest.mark.parametrize(
    ("kind", "message", "call"),
    [
        (ValueError, r"\(steps, batch, 4\).* not \(4, 2, 3\)", lambda: nn.LSTM(4, 5)(X)),
        (ValueError, r"\(batch, 3\)", lambda: nn.LSTMCell(3, 5)(X)),
        (ValueError, "at least one step", lambda: nn.GRU(3, 5)(X[:0])),
        (TypeError, r"a pair \(h, c\)", lambda: nn.LSTM(3, 5)(X, np.zeros((2, 1, 2, 5)))),
        (ValueError, r"state h of shape \(1, 2, 5\)", lambda: nn.GRU(3, 5)(X, np.zeros((1, 1, 5)))),
        (TypeError, "must be integers", lambda: nn.GRU(3, 5)(X, lengths=[1.0, 2.0])),
        (ValueError, r"shape \(2,\)", lambda: nn.GRU(3, 5)(X, lengths=[1])),
        (ValueError, "only an LSTM", lambda: nn.GRU(3, 5, proj_size=2)),
        (ValueError, "less than hidden_size", lambda: nn.LSTM(3, 5, proj_size=5)),
        (ValueError, "num_layers", lambda: nn.LSTM(3, 5, 0)),
        (ValueError, "dropout", lambda: nn.LSTM(3, 5, dropout=2)),
        (ValueError, "nonlinearity", lambda: nn.RNN(3, 5, nonlinearity="gelu")),
    ],
)
def test_misuse_is_an_error_that_names_the_line(kind, message, call):
    with raises_here(kind, message):
        call()
