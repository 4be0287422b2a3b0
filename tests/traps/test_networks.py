"""Layers, losses, optimizers and files, where a plausible wrong answer is close at hand."""

import collections
import json
import shutil
from importlib import resources

import numpy as np
import pytest
import safetensors.numpy
from systems import HOME

import jitgrad as jg
from jitgrad import nn, optim
from jitgrad.__main__ import make_parser
from jitgrad.mnist import idx


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "NLLLoss"])
def test_a_loss_module_takes_the_one_layout_that_fits(torch, name):
    scores, labels = normal(4, 3, 5, 6), np.arange(120).reshape(4, 5, 6) % 3
    expected = getattr(torch.nn, name)()(torch.tensor(scores), torch.tensor(labels)).item()
    assert getattr(nn, name)()(scores, labels) == pytest.approx(expected)
    assert getattr(nn, name)()(np.moveaxis(scores, 1, -1), labels) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["CrossEntropyLoss", "NLLLoss"])
def test_a_loss_module_asks_when_both_layouts_fit(torch, name):
    scores, labels = normal(4, 10, 10), np.arange(40).reshape(4, 10) % 7
    with pytest.raises(ValueError, match="axis=1"):
        getattr(nn, name)()(scores, labels)
    expected = getattr(torch.nn, name)()(torch.tensor(scores), torch.tensor(labels)).item()
    assert getattr(nn, name)(axis=1)(scores, labels) == pytest.approx(expected)
    function = nn.nll_loss if name == "NLLLoss" else nn.cross_entropy
    assert function(scores.swapaxes(1, 2), labels) == pytest.approx(expected)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.cross_entropy])
def test_probabilities_of_more_than_two_axes_need_an_axis(loss):
    with pytest.raises(ValueError, match="axis=1"):
        loss(normal(2, 3, 4, 5), np.full((2, 3, 4, 5), 1 / 3))


def test_batch_norm_refuses_statistics_in_pytorchs_places():
    layer = nn.BatchNorm1d(3, affine=False)
    with pytest.raises(TypeError, match="unlike PyTorch's"):
        nn.batch_norm(normal(4, 3), layer.running_mean, layer.running_var, training=True)


POOLS = [
    ("avg_pool1d", (100,), (30, 1), {}),
    ("avg_pool1d", (103,), (21, 4, 7), {"ceil_mode": True, "count_include_pad": False}),
    ("avg_pool1d", (500,), (20, 23), {}),
    ("avg_pool1d", (401,), (20,), {}),
    ("avg_pool2d", (20, 80), ((3, 19), (2, 3), 1), {"ceil_mode": True}),
    ("max_pool1d", (100,), (31, 1, 5), {}),
    ("max_pool1d", (150,), (18, 3, 2, 4), {"ceil_mode": True}),
    ("max_pool1d", (250,), (25, 10), {"ceil_mode": True}),
    ("max_pool2d", (20, 24), (13, 1, 6), {}),
    ("max_pool2d", (80, 9), ((17, 2), (2, 5), 0, (2, 1)), {}),
    ("adaptive_avg_pool1d", (300,), (101,), {}),
    ("adaptive_avg_pool2d", (7, 5), ((3, 18),), {}),
]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(("name", "space", "args", "options"), POOLS)
def test_long_windows_pool_as_in_pytorch(torch, transform, name, space, args, options):
    x = np.round(normal(2, 3, *space))  # with many ties
    theirs = torch.tensor(x, requires_grad=True)
    expected = getattr(torch.nn.functional, name)(theirs, *args, **options)
    weights = normal(*expected.shape)
    expected.backward(torch.tensor(weights))

    def loss(x):
        y = getattr(nn, name)(x, *args, **options)
        return (y * weights).sum(), y

    gradient, y = transform(jg.grad(loss, has_aux=True))(x)
    np.testing.assert_allclose(y, expected.detach(), atol=1e-12)
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-12)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: nn.adaptive_avg_pool1d(x, 10_001),
        lambda x: nn.adaptive_avg_pool1d(x, 150),
        lambda x: nn.avg_pool1d(x, 3000, 1),
        lambda x: nn.avg_pool1d(x, 250, 100),
        lambda x: nn.max_pool1d(x, 3000, 1),
        lambda x: nn.max_pool1d(x, 3000, 7, dilation=2),
    ],
)
def test_long_windows_cost_little_more_than_their_input(pool):
    x = np.zeros((1, 1, 30_000))
    program = jg.jit(jg.grad(lambda x: (pool(x) ** 2).sum())).program(x)
    assert len(program.instructions) < 120
    assert program.arena_bytes < 30 * x.nbytes


def test_nan_and_infinity_stay_in_their_own_windows():
    x = np.ones((1, 1, 100))
    x[0, 0, [0, 99]] = np.inf, np.nan
    for pool in (nn.avg_pool1d, nn.max_pool1d):
        np.testing.assert_array_equal(pool(x, 20, 1)[0, 0], [np.inf, *[1] * 79, np.nan])
    np.testing.assert_array_equal(nn.adaptive_avg_pool1d(x, 17)[0, 0], [np.inf, *[1] * 15, np.nan])


def incremented(step):
    step += 1
    return step**-0.5


class Halving(optim.Schedule):
    def __call__(self, step, lr=1.0):
        return lr / 2 ** (step // 5)


FACTORS = [
    lambda s: 1 / 2 ** (s // 5),
    lambda s: 10 ** -(s // 100),
    lambda s: 1 / (1 << s // 5),
    lambda s: 1 / (1 + s**8),
    lambda s: s * s * s * s * s * s * s * s / 400**8,
    lambda s: 0.5 ** ((s >= 3) + (s >= 300)),
    lambda s: (s % 7 + (s >> 2) + (s & 3) + divmod(s, 9)[1]) / 100,
    lambda s: ((s > 3) & (s < 330)) * 3 ** (s // 8) / 3**41,
    incremented,
]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("factor", FACTORS)
def test_a_schedule_has_pythons_value(backend, factor):
    w, steps = jg.Variable(0.0), [0, 4, 319, 320, 325, 330]
    optimizer = optim.SGD(w, lr=1.0, schedule=factor)
    step, expected = optimizer.minimize(lambda: -w, backend=backend), [float(factor(s)) for s in steps]
    for position, rate in zip(steps, expected):
        optimizer.schedule_position = position
        assert optimizer.get_last_lr() == pytest.approx([rate], rel=1e-12, abs=0)
        w.assign(0)
        step()
        assert float(w) == pytest.approx(rate, rel=1e-12, abs=0)
    np.testing.assert_allclose(optimizer.schedule(np.array(steps)), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Halving(), 2.0**-65),
        (optim.SequentialLR([optim.ConstantLR(), Halving()], [5]), 2.0**-64),
        (optim.WarmupLR(650) * (lambda s: 1 / 2 ** np.clip(s, None, 64)), 326 / 650 * 2.0**-64),
        (lambda s: 1 / np.where(s < 9, 1, 2 ** np.minimum(s, 70)), 2.0**-70),
        (lambda s: np.asarray([1, 0.5, 0.25, 0.125], like=s)[s // 100], 0.125),
        (lambda s: 10 ** -np.searchsorted([100, 300, 500], s), 0.01),
        (lambda s: jg.cond(s < 9, lambda: 1.0 * s, lambda: 1 / s), 1 / 325),
        (lambda s: np.interp(s, [0, 650], [0, 1]) * s.astype(np.float32), 162.5),
    ],
)
def test_a_schedule_may_use_numpy(transform, schedule, expected):
    optimizer = optim.SGD(jg.Variable(0.0), lr=1.0, schedule=schedule)
    optimizer.schedule_position = 325
    assert float(transform(optimizer.get_last_lr)()[0]) == pytest.approx(expected, rel=1e-12, abs=0)


def test_an_integer_that_a_schedule_cannot_hold_is_an_error():
    optimizer = optim.SGD(jg.Variable(0.0), schedule=lambda s: 3**s % 7)
    optimizer.schedule_position = 100
    with pytest.raises(OverflowError, match="schedule"):
        optimizer.get_last_lr()


def test_a_tiny_base_rate_survives_its_schedule():
    assert optim.SGD(jg.Variable(0.0), lr=1e-32, schedule=optim.WarmupLR(2)).get_last_lr() == [5e-33]


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_a_tiny_eps_sees_tiny_gradients(torch, name):
    gradient = np.array([1e-16, 3e-15, 1], np.float32)
    ours, theirs = jg.Variable(np.zeros(3, np.float32)), torch.zeros(3, requires_grad=True)
    optimizer, reference = getattr(optim, name)(ours, eps=1e-16), getattr(torch.optim, name)([theirs], eps=1e-16)
    theirs.grad = torch.tensor(gradient)
    for _ in range(3):
        optimizer.apply_gradients([(gradient, ours)])
        reference.step()
    np.testing.assert_allclose(ours.numpy(), theirs.detach(), rtol=1e-5)


class Pair(nn.Module):
    def __init__(self, order):
        for name in order:
            setattr(self, name, nn.Linear(3, 3))


def trained(model, optimizer):
    x = normal(4, 3)
    optimizer.apply_gradients(optimizer.compute_gradients(lambda: (model.b(np.tanh(model.a(x))) ** 2).sum()))
    return model.state_dict()


LISTINGS = [
    lambda model: model,
    lambda model: model.parameters(),
    lambda model: [{"params": child.parameters()} for child in model.children()],
    lambda model: model.named_parameters(),
    lambda model: collections.OrderedDict(model.named_children()),
    lambda model: [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)],
]


@pytest.mark.parametrize("listed", LISTINGS)
def test_optimizer_state_follows_the_names(listed):
    first, second = Pair("ab"), Pair("ba")
    optimizer, resumed = optim.Adam(listed(first), lr=0.1), optim.Adam(listed(second), lr=0.1)
    weights = trained(first, optimizer)
    resumed.load_state_dict(optimizer.state_dict())
    second.load_state_dict(weights)
    np.testing.assert_equal(trained(second, resumed), trained(first, optimizer))


def test_state_follows_a_tied_parameter():
    first, second = Pair("ab"), Pair("ba")
    first.b.weight, second.b.weight = first.a.weight, second.a.weight
    optimizer, resumed = optim.Adam(first, lr=0.1), optim.Adam(second, lr=0.1)
    second.load_state_dict(trained(first, optimizer))
    resumed.load_state_dict(optimizer.state_dict())
    np.testing.assert_equal(trained(second, resumed), trained(first, optimizer))


def test_state_with_other_names_in_another_order_is_refused():
    with pytest.raises(ValueError, match=r"'a\.weight' before 'b\.weight'"):
        optim.Adam(Pair("bad")).load_state_dict(optim.Adam(Pair("abc")).state_dict())


def test_state_with_no_names_goes_by_place():
    first, second = Pair("ab"), Pair("ab")
    optimizer, resumed = optim.Adam(first), optim.Adam(second)
    second.load_state_dict(trained(first, optimizer))
    state = optimizer.state_dict()
    layout = json.loads(state["layout"].tobytes())
    for variable in layout["variables"]:
        del variable["name"]
    resumed.load_state_dict(state | {"layout": np.frombuffer(json.dumps(layout).encode(), np.uint8)})
    np.testing.assert_equal(trained(second, resumed), trained(first, optimizer))


def test_metadata_invents_no_tensor(tmp_path):
    path, metadata = tmp_path / "f.safetensors", {"type": "embedding", "head": "embedding"}
    safetensors.numpy.save_file({"embedding": np.ones(2)}, path, metadata)
    assert list(jg.load(path)) == ["embedding"]
    model = nn.Module()
    model.embedding, model.head = nn.Parameter(np.zeros(2)), nn.Parameter(np.zeros(2))
    assert sorted(jg.load(path, into=model)) == ["embedding", "head"]
    assert model.head.numpy().tolist() == [1, 1]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv(HOME, str(home))
    monkeypatch.chdir(tmp_path)
    w = jg.Variable(1.0)
    for epochs in (1, 2):
        options = {"epochs": epochs, "checkpoint": "~/runs/c.safetensors", "backend": "numpy"}
        jg.fit(w, lambda x: (w * x).mean(), optim.SGD(w, lr=1), np.ones(2), **options)
    jg.save("~/w.safetensors", w)
    assert jg.load("~/w.safetensors") == -1
    jg.jit(np.sin).draw(np.ones(2)).save("~/p.dot")
    assert sorted(x.name for x in home.iterdir()) == ["p.dot", "runs", "w.safetensors"]
    assert list(tmp_path.iterdir()) == [home]
    assert make_parser().parse_args(["mnist", "--data=~/digits"]).data == home / "digits"
    jg.save("~no such user", w)
    assert (tmp_path / "~no such user").exists()


def test_mnist_is_found_below_torchvisions_root(tmp_path):
    shutil.copytree(resources.files("jitgrad.mnist") / "data", tmp_path / "MNIST" / "raw")
    for folder in (tmp_path, tmp_path / "MNIST"):
        assert idx.load(folder, "t10k").images.shape[1:] == (28, 28)


def test_escape_characters_in_names_stay_text():
    name = "a\x1b[2J\x9b\r"
    model = nn.ModuleDict({name: nn.Linear(2, 2)})

    def loss(x):
        return model[name](x).sum()

    loss.__name__ = name
    step, x = optim.Adam(model).minimize(loss, backend="numpy"), np.ones((3, 2), np.float32)
    program = step.program(x)
    model[name].bias.assign(np.nan)
    with pytest.raises(FloatingPointError) as caught, jg.debug_nans():
        step(x)
    for text in (str(program), program.details(), str(step.profile(x)), program.draw().dot, str(caught.value)):
        assert text.replace("\n", "").isprintable()
    assert r"a\x1b[2J" in str(program)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pad", {"pad": (1, -2, -1, 3), "mode": "circular"}),
        ("pad", {"pad": (3, -2, -1, 3), "mode": "reflect"}),
        ("interpolate", {"scale_factor": 1.15, "mode": "bilinear"}),
    ],
)
def test_resizing_at_its_edges_is_pytorchs(torch, name, options):
    x = normal(1, 2, 5, 8)
    expected = getattr(torch.nn.functional, name)(torch.tensor(x), **options)
    np.testing.assert_allclose(getattr(nn, name)(x, **options), expected)
