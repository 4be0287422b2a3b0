import numpy as np
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_same, fetched, normal, raises_here

import jitgrad as jg
from jitgrad import nn

LOGITS, TARGETS = 3 * normal(7, 5), 3 * normal(7, 5, seed=1)
TARGETS[0] = LOGITS[0] + [0, 1, -1, 0.5, 2]
LABELS, PADDED = np.array([0, 4, 2, 1, 1, 3, 4]), np.array([0, -100, 2, 1, -100, 3, 4])
SHARES, WEIGHT = nn.softmax(TARGETS), np.array([0.5, 2, 0, 1, 3])
CHANCES = np.concatenate([nn.sigmoid(LOGITS[1:]), [[0, 1, 0.5, 1e-50, 1]]])

# Each loss's class, its options, a prediction and a target.
LOSSES = {
    "labels": ("CrossEntropyLoss", {}, LOGITS, LABELS),
    "one example": ("CrossEntropyLoss", {}, LOGITS[0], np.array(3)),
    "padded labels": ("CrossEntropyLoss", {}, LOGITS, PADDED),
    "only padding": ("CrossEntropyLoss", {}, LOGITS, np.full(7, -100)),
    "an ignored class": ("CrossEntropyLoss", {"ignore_index": 4, "weight": WEIGHT}, LOGITS, LABELS),
    "smoothed labels": ("CrossEntropyLoss", {"label_smoothing": 0.2}, LOGITS, PADDED),
    "every option": ("CrossEntropyLoss", {"label_smoothing": 0.2, "weight": WEIGHT}, LOGITS, PADDED),
    "probabilities": ("CrossEntropyLoss", {}, LOGITS, SHARES),
    "smoothed probabilities": ("CrossEntropyLoss", {"label_smoothing": 0.2, "weight": WEIGHT}, LOGITS, SHARES),
    "classes on axis 1": ("CrossEntropyLoss", {"axis": 1}, normal(2, 5, 3), LABELS[:6].reshape(2, 3)),
    "shares on axis 1": ("CrossEntropyLoss", {"axis": 1, "weight": WEIGHT}, normal(2, 5, 3), normal(2, 5, 3) ** 2),
    "nll": ("NLLLoss", {}, LOGITS, LABELS),
    "weighted nll": ("NLLLoss", {"weight": WEIGHT}, LOGITS, PADDED),
    "logits": ("BCEWithLogitsLoss", {}, LOGITS * [0, 1, 1, 100, -100], SHARES),
    "weighted logits": ("BCEWithLogitsLoss", {"weight": SHARES[:, :1], "pos_weight": WEIGHT}, LOGITS, SHARES),
    "chances": ("BCELoss", {"weight": WEIGHT}, CHANCES, SHARES),
    "divergence": ("KLDivLoss", {}, LOGITS, SHARES),
    "divergence of logarithms": ("KLDivLoss", {"log_target": True}, LOGITS, TARGETS),
    "squared": ("MSELoss", {}, LOGITS, TARGETS),
    "absolute": ("L1Loss", {}, LOGITS, TARGETS),
    "huber": ("HuberLoss", {"delta": 2.0}, LOGITS, TARGETS),
    "smooth": ("SmoothL1Loss", {"beta": 0.5}, LOGITS, TARGETS),
    "not smooth": ("SmoothL1Loss", {"beta": 0.0}, LOGITS, TARGETS),
}


def assert_loss_matches(name, reduction, transform):
    torch = pytest.importorskip("torch")
    kind, options, x, target = LOSSES[name]
    tensors = {k: torch.tensor(y) if isinstance(y, np.ndarray) else y for k, y in options.items() if k != "axis"}
    ours, theirs = (getattr(a, kind)(reduction=reduction, **b) for a, b in ((nn, options), (torch.nn, tensors)))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    soft = target.dtype.kind == "f" and kind != "BCELoss"  # PyTorch's slope for that one's target has no floor
    leaves = torch.tensor(x, requires_grad=True), torch.tensor(target, requires_grad=soft)
    expected = theirs(*leaves)
    weights = normal(*expected.shape, seed=2)
    expected.backward(torch.tensor(weights))

    def run(x, target):
        y, pull = jg.vjp(ours, x, target) if soft else jg.vjp(lambda x: ours(x, target), x)
        return y, *pull(weights)

    tolerance = 1e-7 if kind == "BCELoss" else 1e-12  # PyTorch's floor there is a float32
    assert_same(transform(run)(x, target), (expected.detach(), *(y.grad for y in leaves[: 1 + soft])), tolerance)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_matches_pytorch_in_value_and_gradients(name, reduction):
    assert_loss_matches(name, reduction, lambda f: f)


def test_the_divergence_of_a_batch_ignores_impossible_classes():
    assert_loss_matches("divergence", "batchmean", lambda f: f)
    found = jg.value_and_grad(nn.kl_div)(np.array([[-np.inf, -1]]), np.array([[0.0, 1]]), reduction="batchmean")
    assert_same(found, (1.0, np.array([[0.0, -1]])))


@pytest.mark.parametrize("name", ["every option", "only padding", "weighted nll", "weighted logits", "huber"])
def test_a_compiled_loss_matches_pytorch(name, backend):
    assert_loss_matches(name, "mean", lambda f: jg.jit(f, backend))


@pytest.mark.parametrize("loss", [nn.binary_cross_entropy_with_logits, nn.binary_cross_entropy])
def test_a_binary_loss_can_be_differentiated_twice_in_both_arguments(loss):
    assert_two_orders_match(lambda x: loss(x[0], x[1]), nn.sigmoid(normal(2, 5)), lambda f: f)


def test_a_float64_target_does_not_widen_a_loss():
    for kind, options, x, target in LOSSES.values():
        with np.errstate(all="ignore"):
            assert getattr(nn, kind)(**options)(x.astype(np.float32), target).dtype == np.float32


@pytest.mark.parametrize(("label", "ignored"), [(-1, -100), (5, -1), (-100, None)])
def test_only_the_ignored_label_may_be_out_of_range(label, ignored, transform):
    with raises_here(IndexError, f"label {label} is out of range for 5 classes"):
        fetched(transform(lambda x, y: nn.cross_entropy(x, y, ignore_index=ignored))(LOGITS[:2], np.array([0, label])))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.mse_loss(LOGITS, TARGETS, reduction="average"), "'average'"),
        (lambda: nn.cross_entropy(normal(2, 5, 3), np.zeros((2, 3), int)), "axis=1"),
        (lambda: nn.cross_entropy(LOGITS, LABELS, WEIGHT[:4]), "5 classes"),
        (lambda: nn.cross_entropy(LOGITS, LABELS, label_smoothing=2), "label_smoothing"),
        (lambda: nn.nll_loss(LOGITS, SHARES), "do not go with"),
        (lambda: nn.binary_cross_entropy(LOGITS, SHARES), "sigmoid"),
        (lambda: nn.binary_cross_entropy_with_logits(normal(3), normal(3), pos_weight=normal(3, 1)), "pos_weight"),
        (lambda: nn.huber_loss(LOGITS, TARGETS, delta=0), "delta"),
    ],
)
def test_bad_input_is_an_error_that_names_the_cause(call, message):
    with raises_here(ValueError, message):
        call()
