"""Bad configs get a message that names the field, and good ones survive saving."""

import doctest
import json

import pytest
import torch
from transformers import AutoConfig

from sdm_ops import models
from sdm_ops.models import SDMHybridConfig, SDMHybridForCausalLM

from .tiny import FIELDS, MEMORY


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (dict(vocab_size=0), "vocab_size"),
        (dict(num_attention_heads=0), "num_attention_heads"),
        (dict(num_key_value_heads=3), "num_key_value_heads"),
        (dict(hidden_size=48), "head_dim"),
        (dict(sliding_window=0), "sliding_window"),
        (dict(memory_layers=[3]), "memory_layers"),
        (dict(memory_layers=[1, 1]), "memory_layers"),
        (dict(memory=MEMORY | dict(dim=64)), "keys of memory.*'dim'"),
        (dict(memory=MEMORY | dict(slots=64)), "keys of memory.*'slots'"),
        (dict(memory=MEMORY | dict(num_writes="4")), "num_writes"),
        (dict(memory=MEMORY | dict(slots_per_head=60)), "slots_per_head"),
        (dict(fp8=True, intermediate_size=100), "intermediate_size"),
        (dict(pool_dtype="int8"), "pool_dtype"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(attention_dropout=0.1), "attention_dropout"),
        (dict(rope_parameters=dict(rope_type="linear", factor=2.0)), "rope_parameters"),
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields, named):
    with pytest.raises(ValueError, match=named):
        SDMHybridConfig(**FIELDS | fields)


def test_a_field_of_the_wrong_type_is_named():
    with pytest.raises(Exception, match="hidden_size"):
        SDMHybridConfig(**FIELDS | dict(hidden_size="64"))


@pytest.mark.parametrize("layers", [(0, 2), range(0, 3, 2)], ids=str)
def test_the_memory_layers_may_be_any_sequence(layers):
    config = SDMHybridConfig(**FIELDS | dict(memory_layers=layers))
    assert json.loads(config.to_json_string())["memory_layers"] == [0, 2]


def test_a_field_that_is_changed_later_is_checked_by_the_model():
    config = SDMHybridConfig(**FIELDS)
    config.memory_layers = [7]
    with pytest.raises(ValueError, match="memory_layers"):
        SDMHybridForCausalLM(config)


@pytest.mark.parametrize("window", [None, 9])
def test_a_saved_config_opens_as_it_was(tmp_path, window):
    memory = MEMORY | dict(A_init_range=[0.5, 1], product_key_factor_dims=[4, 16])
    fields = FIELDS | dict(sliding_window=window, memory=memory, rope_theta=500.0)
    SDMHybridConfig(**fields).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "sdm_hybrid"
    opened = AutoConfig.from_pretrained(tmp_path).architecture()
    assert opened == SDMHybridConfig(**fields).architecture()
    assert (opened.rope_theta, opened.sliding_window) == (500, window)


@pytest.mark.parametrize("name", models.__all__)
def test_a_public_name_has_an_example_that_runs(name):
    runner, names = doctest.DocTestRunner(), vars(models) | {"torch": torch}
    text = getattr(models, name).__doc__
    runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    assert runner.tries and not runner.failures
