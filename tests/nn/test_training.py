"""Ten steps of whole models follow PyTorch's losses. Each model is written once, for either library's `nn`."""

import copy

import numpy as np
import pytest
from oracles import assert_same, normal

import jitgrad as jg
from jitgrad import nn, optim

torch = pytest.importorskip("torch")
F = torch.nn.functional

STEPS, TOLERANCE = 10, 1e-4


def twins(make):
    torch.manual_seed(0)
    ours, theirs = make(nn), make(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def floats(*shape, seed=0):
    return normal(STEPS, *shape, dtype=np.float32, seed=seed)


def integers(high, *shape):
    return np.random.default_rng([high, *shape]).integers(high, size=(STEPS, *shape))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_follows(ours, theirs, *batches):
    found = [np.asarray(ours(*batch)) for batch in zip(*batches)]
    expected = [np.float32(theirs(*map(torch.tensor, batch))) for batch in zip(*batches)]
    assert_same(np.stack(found), np.stack(expected), TOLERANCE)


def assert_same_state(ours, theirs):
    assert_same(ours.state_dict(), dict(theirs.state_dict()), TOLERANCE)


def cnn(nn):
    first = nn.Conv2d(2, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 4, (3, 2), stride=2, groups=2), nn.LeakyReLU(0.1), nn.AdaptiveAvgPool2d((1, 2))
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(8, 3))


def test_a_cnn_follows_pytorch(backend):
    (ours, theirs), options = twins(cnn), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
    step = optim.SGD(ours, **options).minimize(lambda x, y: nn.cross_entropy(ours(x), y), backend=backend)
    reference, images = torch.optim.SGD(theirs.parameters(), **options), floats(5, 2, 11, 13)
    assert_follows(step, lambda x, y: descend(reference, F.cross_entropy(theirs(x), y)), images, integers(3, 5))
    assert_same_state(ours, theirs)
    assert_same(jg.jit(ours.eval(), backend)(images[0]), theirs.eval()(torch.tensor(images[0])).detach(), TOLERANCE)


def transformer(nn):
    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(11, 12), nn.Embedding(7, 12)
            layer = nn.TransformerEncoderLayer(12, 3, 20, 0.0, "gelu", batch_first=True, norm_first=True)
            self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(12), enable_nested_tensor=False)
            self.head = nn.Linear(12, 11, bias=False)
            self.head.weight = self.tokens.weight

        def forward(self, tokens, mask=None):
            x = self.tokens(tokens) + self.places.weight
            return self.head(self.blocks(x, mask, is_causal=True))

    return LanguageModel()


def test_a_transformer_with_tied_weights_follows_pytorch(backend):
    (ours, theirs), options = twins(transformer), {"ignore_index": 0, "label_smoothing": 0.1}
    mask = torch.nn.Transformer.generate_square_subsequent_mask(7)
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.01)

    def their_step(text):
        return descend(reference, F.cross_entropy(theirs(text[:, :-1], mask).mT, text[:, 1:], **options))

    def loss(text):
        return nn.cross_entropy(ours(text[:, :-1]), text[:, 1:], **options)

    assert_follows(optim.AdamW(ours, lr=0.01).minimize(loss, backend=backend), their_step, integers(11, 3, 8))


def test_an_lstm_on_padded_batches_follows_pytorch(backend):
    ours, theirs = twins(lambda nn: nn.ModuleList([nn.LSTM(3, 5, 2, batch_first=True), nn.Linear(5, 2)]))
    reference = torch.optim.Adam(theirs.parameters(), lr=0.02)

    def their_step(x, lengths, y):
        _, (h, _) = theirs[0](torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return descend(reference, F.mse_loss(theirs[1](h[-1]), y))

    def loss(x, lengths, y):
        _, (h, _) = ours[0](x, lengths=lengths)
        return nn.mse_loss(ours[1](h[-1]), y)

    step = optim.Adam(ours, lr=0.02).minimize(loss, backend=backend)
    assert_follows(step, their_step, floats(4, 6, 3), 1 + integers(6, 4), floats(4, 2))
    assert_same_state(ours, theirs)


def gan(nn):
    start = nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Unflatten(1, (2, 2, 2))
    generator = nn.Sequential(*start, nn.ConvTranspose2d(2, 1, 4, 2, 1), nn.Tanh())
    critic = nn.Sequential(nn.Flatten(), nn.Linear(16, 7), nn.LeakyReLU(0.2), nn.Linear(7, 1))
    return nn.ModuleList([generator, critic])


def test_a_gan_with_two_optimizers_in_one_step_follows_pytorch(backend):
    (ours, theirs), options = twins(gan), {"lr": 0.01, "betas": (0.5, 0.999)}

    def losses(generator, critic, criterion, ones):
        def critic_loss(real, noise):
            return criterion(critic(real), ones) + criterion(critic(generator(noise)), 0 * ones)

        return critic_loss, lambda noise: criterion(critic(generator(noise)), ones)

    critic_loss, generator_loss = losses(*ours, nn.BCEWithLogitsLoss(), np.ones((6, 1), np.float32))
    train_critic = optim.Adam(ours[1], **options).minimize(critic_loss)
    train_generator = optim.Adam(ours[0], **options).minimize(generator_loss)
    step = jg.jit(lambda real, noise: np.stack([train_critic(real, noise), train_generator(noise)]), backend)

    first, second = losses(*theirs, torch.nn.BCEWithLogitsLoss(), torch.ones(6, 1))
    for_generator, for_critic = (torch.optim.Adam(part.parameters(), **options) for part in theirs)

    def their_step(real, noise):
        return descend(for_critic, first(real, noise)), descend(for_generator, second(noise))

    assert_follows(step, their_step, floats(6, 1, 4, 4), floats(6, 3))
    assert_same_state(ours, theirs)


def test_a_q_network_with_an_averaged_target_follows_pytorch(backend):
    ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 3)))
    target, their_target = (copy.deepcopy(model).requires_grad_(False) for model in (ours, theirs))
    reference = torch.optim.RMSprop(theirs.parameters(), lr=0.01)

    def loss(state, action, reward, following, done):
        goal = reward + np.where(done, 0, 0.9 * target(following).max(1))
        return nn.smooth_l1_loss(np.take_along_axis(ours(state), action, 1)[:, 0], goal)

    learn = optim.RMSprop(lr=0.01).minimize(loss)

    @jg.jit(backend=backend)
    def step(*batch):
        value = learn(*batch)
        for slow, fast in zip(target.parameters(), ours.parameters()):
            slow += 0.2 * (fast - slow)
        return value

    def their_step(state, action, reward, following, done):
        goal = reward + torch.where(done, 0, 0.9 * their_target(following).amax(1))
        value = descend(reference, F.smooth_l1_loss(theirs(state).gather(1, action)[:, 0], goal))
        for slow, fast in zip(their_target.parameters(), theirs.parameters()):
            slow.lerp_(fast.detach(), 0.2)
        return value

    batches = floats(7, 4), integers(3, 7, 1), floats(7), floats(7, 4, seed=1), integers(4, 7) == 0
    assert_follows(step, their_step, *batches)
    assert_same_state(target, their_target)
