"""Attention against its definition in plain NumPy, PyTorch, and finite differences."""

import tracemalloc

import numpy as np
import pytest
from derivatives import assert_two_orders_match
from oracles import assert_same, fetched, normal, raises_here, torch_vjp

import jitgrad as jg
from jitgrad import nn, random


def reference(q, k, v, dout, mask=None, causal=False, scale=None, gains=1):
    """The output and the gradients of q, k, v and the scores, in float64. `gains` multiply the weights."""
    q, k, v, dout = (x.astype(np.float64) for x in (q, k, v, dout))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    scores = np.where(np.tri(*scores.shape[-2:], dtype=bool) | (not causal), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    slopes = dout @ v.mT * gains
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    return (weights * gains) @ v, slopes @ k * scale, slopes.mT @ q * scale, (weights * gains).mT @ dout, slopes


def summed_to(x, like):
    x = x.sum(tuple(range(x.ndim - like.ndim)))
    return x.sum(tuple(i for i, n in enumerate(like.shape) if n == 1), keepdims=True).astype(like.dtype)


def arrays(batch, queries, keys, features, values, dtype=np.float64):
    sides = (queries, features), (keys, features), (keys, values), (queries, values)
    return [normal(*batch, *side, dtype=dtype, seed=i) for i, side in enumerate(sides)]


def with_gradients(view=lambda x: x, **options):
    def function(q, k, v, dout, mask=None):
        out, pull = jg.vjp(lambda *x: nn.attention(*map(view, x), mask, **options), q, k, v)
        return out, *pull(dout)

    return function


def assert_matches(transform, q, k, v, dout, mask=None, **options):
    out, *gradients, _ = reference(q, k, v, dout, mask, **options)
    expected = out.astype(q.dtype), *map(summed_to, gradients, (q, k, v))
    found = transform(with_gradients(**options))(q, k, v, dout, mask)
    assert_same(found, expected, 200 * np.finfo(q.dtype).eps)


SIZES = [
    ((2, 3), 64, 64, 16, 16),
    ((), 2, 1, 1, 1),
    ((3,), 1, 9, 4, 5),
    ((2,), 5, 70, 3, 19),
    ((1, 2), 131, 37, 33, 7),
    ((), 69, 69, 80, 64),
    ((1,), 600, 581, 8, 8),
    ((), 70, 67, 1100, 900),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("causal", [False, True])
def test_values_and_gradients_follow_the_definition(transform, causal, dtype):
    for sizes in SIZES:
        assert_matches(transform, *arrays(*sizes, dtype), causal=causal)


def masks(queries, keys):
    distance = np.arange(queries)[:, None] - np.arange(keys)
    speckled = normal(2, 1, queries, keys) > 0
    speckled[:, :, 3] = False
    padding = np.arange(keys) < np.array([0, 70])[:, None, None, None]
    bias = np.where(distance > 20, -np.inf, normal(2, queries, keys))
    return [speckled, abs(distance - 70) < 9, padding, distance[:, :1] % 3 > 0, np.array(True), bias, normal(keys)]


@pytest.mark.parametrize(("dtype", "causal"), [(np.float32, False), (np.float32, True), (np.float64, True)])
def test_masks_hide_scores_and_a_query_that_sees_nothing_gives_zeros(transform, dtype, causal):
    for mask in masks(150, 141):
        mask = mask if mask.dtype == bool else mask.astype(dtype)
        assert_matches(transform, *arrays((2, 2), 150, 141, 5, 6, dtype), mask, causal=causal, scale=-0.7)


def test_masks_may_be_views_or_made_in_the_function(transform):
    q, k, v, dout = arrays((2,), 70, 70, 4, 4, np.float32)
    speckled = normal(70, 70) > 0

    def function(q, k, v, mask):
        made = [mask.T, mask[::-1, ::-1], np.ones_like(mask), np.arange(70, like=q) < 9, 0.5]
        return [nn.attention(q, k, v, mask) for mask in made]

    made = [speckled.T, speckled[::-1, ::-1], None, np.arange(70) < 9, None]
    expected = [reference(q, k, v, dout, mask)[0].astype(np.float32) for mask in made]
    assert_same(transform(function)(q, k, v, speckled), expected, 1e-5)


def test_a_row_of_huge_negative_biases_keeps_weights_that_sum_to_one(transform):
    q, k, v, dout = arrays((), 4, 80, 4, 3, np.float32)
    for bias in (-1e30, np.finfo(np.float32).min):
        out, _, _, dv = transform(with_gradients())(q, k, v, dout, np.full((4, 80), bias, np.float32))
        assert_same((out, dv), (np.tile(v.mean(0), (4, 1)), np.tile(dout.sum(0) / 80, (80, 1))))


def test_large_scores_do_not_overflow_and_nan_stays_in_its_row(transform):
    q, k, v, dout = arrays((), 20, 90, 4, 4)
    assert_same(transform(with_gradients())(q * 300, k, v, dout), reference(q * 300, k, v, dout)[:4], 1e-9)
    q[7, 0] = np.nan
    assert np.isnan(fetched(transform(nn.attention)(q, k, v))).any(1).tolist() == [i == 7 for i in range(20)]


def test_heads_and_batches_broadcast(transform):
    q, k, v, dout = arrays((2, 2, 3), 9, 11, 4, 5)
    assert_matches(transform, q, k[:, :, :1], v[0, 0], dout, causal=True)


@pytest.mark.parametrize(
    "view", [lambda x: x.swapaxes(1, 2), lambda x: x.mT, lambda x: x[::-1, :, ::-1, ::-1]], ids=["heads", "T", "flip"]
)
def test_inputs_may_have_any_strides(transform, view):
    q, k, v, dout = arrays((2, 19), 19, 19, 19, 19, np.float32)
    out, *gradients, _ = (x.astype(np.float32) for x in reference(view(q), view(k), view(v), dout, causal=True))
    assert_same(transform(with_gradients(view, causal=True))(q, k, v, dout), (out, *map(view, gradients)), 1e-5)


def test_heads_are_split_and_joined_without_copies():
    def block(x, w):
        q, k, v = (y.reshape(2, 9, 3, 4).swapaxes(1, 2) for y in np.split(x, 3, -1))
        return nn.attention(q, k, v).swapaxes(1, 2).reshape(2, 9, 12) @ w

    assert len(jg.jit(block, "numpy").program(normal(2, 9, 36), normal(12, 5)).instructions) == 2


@pytest.mark.parametrize("sizes", [((0,), 3, 3, 2, 2), ((), 0, 3, 2, 2), ((), 3, 0, 2, 2), ((), 3, 4, 0, 2)])
def test_empty_axes_give_what_the_definition_does(transform, sizes):
    assert_matches(transform, *arrays(*sizes), scale=1.0)


@pytest.mark.parametrize("shape", [(2, 300, 21), (300, 21), (2, 1, 21), (300, 1)])
def test_a_float_mask_has_a_gradient(transform, shape):
    (q, k, v, dout), bias = arrays((2,), 300, 21, 3, 3), normal(*shape)
    found = transform(jg.grad(lambda bias: (nn.attention(q, k, v, bias, True) * dout).sum()))(bias)
    assert_same(found, summed_to(reference(q, k, v, dout, bias, True)[4], bias), 1e-12)


def test_the_scale_may_be_learned(transform):
    q, k, v, dout = arrays((), 5, 6, 3, 3)
    found = transform(jg.grad(lambda scale: (nn.attention(q, k, v, scale=scale) * dout).sum()))(0.3)
    assert_same(found, (reference(q, k, v, dout, scale=0.3)[4] * (q @ k.T)).sum())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dropout_is_the_same_in_both_passes_and_on_every_backend(transform, dtype):
    q, k, v, dout = arrays((2,), 70, 90, 4, 5, dtype)
    random.seed(3)
    kept = nn.attention(q, k, np.eye(90, dtype=dtype), dropout_p=0.25) != 0
    random.seed(3)
    function = transform(with_gradients(causal=True, dropout_p=0.25))
    expected = tuple(x.astype(dtype) for x in reference(q, k, v, dout, causal=True, gains=kept / 0.75)[:4])
    assert_same(function(q, k, v, dout), expected, 200 * np.finfo(dtype).eps)
    assert not np.allclose(fetched(function(q, k, v, dout))[0], expected[0])


def test_dropped_weights_are_independent():
    random.seed(0)
    zeros = np.zeros((2, 400, 1))
    signs = np.where(nn.attention(zeros, zeros, np.eye(400), dropout_p=0.5) != 0, 1.0, -1.0)
    pairs = signs[:, 1:] * signs[:, :-1]
    for product in (
        signs,
        signs[0] * signs[1],
        signs * signs.mT - np.eye(400),
        pairs,
        pairs[..., 1:] * pairs[..., :-1],
    ):
        assert abs(product.mean()) < 0.01
    assert np.std((signs @ signs.mT)[:, ~np.eye(400, dtype=bool)]) == pytest.approx(20, rel=0.02)


def test_the_probability_may_be_known_only_at_run_time(transform):
    q, k, v, dout = arrays((), 5, 6, 3, 3)
    function = transform(lambda p: nn.attention(q, k, v, dropout_p=p))
    assert_same([function(0.0), function(1.0)], [reference(q, k, v, dout)[0], np.zeros((5, 3))])
    with pytest.raises(ValueError, match="from 0 to 1"):
        fetched(function(1.5))


def test_second_derivatives_match_finite_differences(transform):
    def loss(x):
        q, k, v, bias = x
        return (nn.attention(q, k, v, np.where(np.arange(4)[:, None] == 2, -np.inf, bias), causal=True) ** 3).sum()

    assert_two_orders_match(loss, normal(4, 2, 4, 4), transform)


def test_forward_mode_vmap_checkpoint_and_scan_pass_through(transform):
    q, k, v, dout = arrays((3, 2), 6, 6, 4, 4)
    mask = normal(3, 6, 6) > -1

    def function(q, k, v, dout, mask):
        def loss(q, v, dout, mask):
            return (nn.attention(q.swapaxes(0, 1).copy().swapaxes(0, 1), k[0], v, mask) * dout).sum()

        def looped(q):
            return jg.scan(lambda total, x: (total + loss(*x), ()), 0.0, (q, v, dout, mask))[0]

        slope = jg.jvp(lambda q: nn.attention(q, k[0], v, mask[:, None]), (q,), (v,))[1]
        return (
            jg.vmap(jg.grad(loss))(q, v, dout, mask),
            jg.grad(lambda q: jg.vmap(jg.checkpoint(loss))(q, v, dout, mask).sum())(q),
            jg.grad(looped)(q),
            (slope * dout).sum(),
        )

    dq = reference(q, k[0], v, dout, mask[:, None])[1]
    assert_same(transform(function)(q, k, v, dout, mask), (dq, dq, dq, (dq * v).sum()), 1e-12)


def everything(x, bias):
    return nn.attention(x, x, x, bias, causal=True, dropout_p=0.1).sum()


def test_compiled_memory_is_linear_in_the_sequence():
    function = jg.jit(jg.grad(everything, (0, 1)), "numpy")
    short, long = (function.program(np.ones((2, n, 4)), np.ones(n)).arena_bytes for n in (1024, 8192))
    assert long < 9 * short


def test_eager_memory_is_linear_in_the_sequence():
    peaks = []
    for n in (384, 1536):
        tracemalloc.start()
        jg.grad(everything, (0, 1))(np.ones((n, 4)), np.ones(n))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 6 * peaks[0]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": normal(7, 9) > -1, "scale": 0.2}])
def test_it_matches_pytorch(torch, options):
    q, k, v, dout = arrays((2, 3), 7, 9, 4, 5)
    theirs = {name: torch.tensor(x) if name == "attn_mask" else x for name, x in options.items()}
    attend = torch.nn.functional.scaled_dot_product_attention
    out, _, *gradients = torch_vjp(lambda *x: attend(*x, **theirs), q, k, v, seed=dout)
    ours = with_gradients(causal="is_causal" in options, scale=options.get("scale"))
    assert_same(ours(q, k, v, dout, options.get("attn_mask")), (out, *gradients))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"q": normal(4)}, ValueError, r"a time axis and a feature axis, but has q of shape \(4,\)"),
        ({"k": normal(2, 5, 3)}, ValueError, r"same features.*k of \(2, 5, 3\)"),
        ({"v": normal(2, 6, 4)}, ValueError, r"time in k and v.*v of \(2, 6, 4\)"),
        ({"v": normal(3, 5, 4)}, ValueError, "do not broadcast"),
        ({"mask": np.ones((5, 3), bool)}, ValueError, r"mask of shape \(5, 3\).*\(2, 3, 5\)"),
        ({"mask": np.ones((2, 1, 1, 5), bool)}, ValueError, "mask of shape"),
        ({"mask": np.ones((3, 5), int)}, TypeError, "bool.*not int64"),
        ({"causal": np.ones((3, 5), bool)}, TypeError, "causal must be True or False"),
        ({"scale": np.ones(2)}, ValueError, "scale must be one number"),
        ({"dropout_p": 1.5}, ValueError, "from 0 to 1, not 1.5"),
    ],
)
def test_bad_input_is_named(changes, kind, message):
    with raises_here(kind, message):
        nn.attention(**{"q": normal(2, 3, 4), "k": normal(2, 5, 4), "v": normal(2, 5, 4)} | changes)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.slow
def test_padding_may_hold_anything(transform, queries, added):
    q, k, v, dout = arrays((2,), queries, 70, 3, 19)
    seen = np.arange(70) < np.array([9, 66])[:, None, None]
    mask, function = np.where(seen, 0, -np.inf) if added else seen, transform(with_gradients())
    found = function(q, np.where(seen.mT, k, np.inf), np.where(seen.mT, v, np.nan), dout, mask)
    assert_same(found, reference(q, k, v, dout, mask)[:4])


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    ("queries", "groups", "mask_shape", "causal"),
    [
        (5, 2, None, True),
        (1, 3, (2, 6, 1, 7), False),
        (5, 2, (2, 1, 5, 7), False),
        (5, 1, (5, 7), False),
        (5, 6, (6, 5, 7), False),
    ],
)
def test_grouped_queries_match_pytorch(torch, transform, queries, groups, mask_shape, causal):
    q, k, v = normal(2, 6, queries, 4), normal(2, groups, 7, 4), normal(2, groups, 7, 3)
    mask = mask_shape and normal(*mask_shape)

    def theirs(*x):
        bias = None if mask is None else torch.tensor(mask)
        return torch.nn.functional.scaled_dot_product_attention(*x, bias, is_causal=causal, enable_gqa=True)

    out, dout, *gradients = torch_vjp(theirs, q, k, v)
    found = transform(with_gradients(causal=causal, enable_gqa=True))(q, k, v, dout, mask)
    assert_same(found, (out, *gradients), 1e-12)


def test_heads_that_do_not_form_groups_are_refused():
    q, k = normal(6, 5, 4), normal(2, 5, 4)
    with raises_here(ValueError, r"a multiple of them in q, but has q of shape \(6, 5, 4\), k of \(4, 5, 4\)"):
        nn.attention(q, q[:4], q[:4], enable_gqa=True)
    with raises_here(ValueError, "needs one head, or the 6 of q"):
        nn.attention(q, k, k, normal(2, 5, 5), enable_gqa=True)
    with raises_here(ValueError, "for grouped queries, pass enable_gqa=True"):
        nn.attention(q, k, k)
