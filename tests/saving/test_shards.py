import json

import numpy as np
import pytest
import safetensors.numpy
from oracles import assert_same, normal, raises_here

import jitgrad as jg
from jitgrad import nn

WEIGHT, BIAS = normal(3, 2, dtype=np.float32), np.float16([1, 2, 3])
FILES = {"weight": "model-1.safetensors", "bias": "model-2.safetensors"}


@pytest.fixture
def index(tmp_path):
    safetensors.numpy.save_file({"weight": WEIGHT}, tmp_path / FILES["weight"])
    safetensors.numpy.save_file({"bias": BIAS}, tmp_path / FILES["bias"])
    return tmp_path / "model.safetensors.index.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_shards_of_an_index_load_as_one_file(index, encoding):
    index.write_text(json.dumps({"metadata": {"total_size": 30}, "weight_map": FILES}, indent=2), encoding)
    model = nn.Linear(2, 3)
    assert_same(jg.load(index, into=model), {"weight": WEIGHT, "bias": BIAS.astype(np.float32)})
    assert_same(model.weight.numpy(), WEIGHT)


@pytest.mark.slow
def test_what_transformers_shards_loads(torch, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=9, n_positions=4, n_embd=8, n_layer=1, n_head=1))
    model.bfloat16().save_pretrained(tmp_path, max_shard_size=600)
    expected = {name: x.float().numpy() for name, x in model.state_dict().items()}
    assert_same(jg.load(tmp_path / "model.safetensors.index.json"), expected)


def test_a_checkpoint_may_have_the_suffix_of_an_index(index):
    jg.save(index, {"epoch": 3})
    assert jg.load(index) == {"epoch": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"weight_map": {', "is damaged, or is not JSON"),
        ({"n_layer": 6}, 'needs a "weight_map"'),
        ({"weight_map": FILES | {"bias": "gone.safetensors"}}, "not beside it: gone.safetensors"),
        ({"weight_map": FILES | {"bias": FILES["weight"]}}, "'bias' in model-1.safetensors, which does not have it"),
        ({"weight_map": FILES | {"bias": "../model-2.safetensors"}}, "outside its folder"),
    ],
)
def test_a_bad_index_is_named_and_changes_nothing(index, content, message):
    index.write_text(content if isinstance(content, str) else json.dumps(content))
    model = nn.Linear(2, 3)
    before = model.state_dict()
    with raises_here(jg.CheckpointError, message):
        jg.load(index, into=model)
    assert_same(model.state_dict(), before)
