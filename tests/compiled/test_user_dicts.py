"""A `UserDict`, such as a tokenizer's `BatchEncoding`, is data to a compiled function."""

import collections

import numpy as np
import pytest
from oracles import assert_same, traces_of

import jitgrad as jg
from jitgrad import nn, optim


class Scaled(collections.UserDict):
    def __getitem__(self, key):
        return self.data[key] * self.scale


def test_a_user_dict_keeps_its_class_and_attributes_and_shares_a_trace(backend):
    total = jg.jit(lambda batch: batch["x"].sum() + (lambda x: x[0])(**batch), backend)
    traces = traces_of(total)
    for i in range(4):
        batch = Scaled(x=np.full(3, i + 0.5))
        batch.scale = float(i)
        assert_same(total(batch), 4 * i * (i + 0.5))
    assert len(traces) == 1


def test_a_change_to_a_user_dict_reaches_the_caller():
    take = jg.jit(lambda batch: batch.pop("y") * 2, "numpy")
    for i in range(3):
        batch = collections.UserDict(x=np.ones(2), y=np.full(2, i))
        assert take(batch).tolist() == [2 * i] * 2 and list(batch) == ["x"]


@pytest.fixture
def tokenizer(torch):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate("_abcd")}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")


TEXTS = [["a b c", "d"], ["b", "c c a"], ["d d d", "a b"], ["a a b", "c"]]


@pytest.mark.slow
@pytest.mark.parametrize("tensors", ["np", "pt", None])
def test_the_batches_of_a_tokenizer_share_a_trace(tokenizer, backend, tensors):
    table = nn.Embedding(5, 1)

    def masked(input_ids, attention_mask, **others):
        return (table(input_ids)[..., 0] * np.asarray(attention_mask)).sum()

    def loss(batch):
        return masked(**batch) + table(batch.input_ids).sum() + sum(map(len, dict(batch.items()).values()))

    batches = [tokenizer(x, padding=True, return_tensors=tensors) for x in TEXTS]
    compiled = jg.jit(loss, backend)
    traces = traces_of(compiled)
    assert_same(list(map(compiled, batches)), list(map(loss, batches)), 1e-5)
    assert len(traces) == 1
    history = jg.fit(table, lambda batch: masked(**batch), optim.SGD(lr=0), batches, backend=backend)
    assert history["loss"] == pytest.approx([np.mean([masked(**x) for x in batches])], 1e-5, 1e-6)


@pytest.mark.slow
def test_code_that_asks_a_batch_about_its_text_gets_the_batch_itself(tokenizer):
    words = jg.jit(lambda batch: batch["input_ids"].sum() + batch.word_ids(1).count(None), "numpy")
    assert [words(tokenizer(x, padding=True, return_tensors="np")) for x in TEXTS[:3]] == [12, 9, 16]
