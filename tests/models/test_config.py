"""Bad configs get a message that names the field, and good ones survive saving."""

import doctest
import json

import pytest
import torch
from transformers import AutoConfig

from sdm_ops import models
from sdm_ops.models import SDMHybridConfig, SDMHybridForCausalLM

from .tiny import FIELDS, MEMORY, tiny, tokens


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
        (dict(rope_parameters=dict(rope_type="dynamic", factor=2.0)), "rope_parameters"),
        (dict(rope_parameters=dict(rope_type="linear", factor=2.0, other=1)), "other"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(layer_types=["full_attention"]), "layer_types"),
        (dict(layer_types=["chunked_attention"] * 3), "layer_types"),
        (dict(linear_key_head_dim=24), "linear_key_head_dim"),
        (dict(linear_num_value_heads=24), "linear_num_value_heads"),
        (dict(linear_conv_kernel_dim=5), "linear_conv_kernel_dim"),
        (dict(layer_types=["sliding_attention"] * 3, sliding_window=None), "sliding_window"),
        (dict(attn_logit_softcapping=30.0), "attn_logit_softcapping"),
        (dict(num_local_experts=8), "num_local_experts"),
        (dict(embedding_multiplier=12.0), "embedding_multiplier"),
        (dict(use_sliding_window=False), "use_sliding_window"),
        (dict(memory_layer=[1]), "memory_layer "),
    ],
    ids=str,
)
def test_a_bad_field_is_named(fields, named):
    with pytest.raises(ValueError, match=named):
        SDMHybridConfig(**FIELDS | fields)


def test_a_field_that_changes_nothing_is_kept():
    harmless = dict(resid_pdrop=0.0, logits_scaling=1.0, final_logit_softcapping=None, run="a")
    assert SDMHybridConfig(**FIELDS | harmless).run == "a"


@pytest.mark.parametrize(
    "edit",
    [
        dict(sliding_window=2),
        dict(layer_types=["full_attention"] * 3),
        dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=100.0)),
    ],
    ids=lambda edit: next(iter(edit)),
)
def test_a_model_follows_an_edit_of_its_config(edit):
    model, ids = tiny(), tokens(1, 12)
    before = model(ids).logits
    model.config.update(edit)
    assert torch.equal(model(ids).logits, tiny(**edit)(ids).logits)
    assert not torch.allclose(model(ids).logits, before)


@pytest.mark.parametrize(
    "edit",
    [dict(rms_norm_eps=0.1), dict(fp8=True), dict(memory_layers=[2]), dict(memory={})],
    ids=lambda edit: next(iter(edit)),
)
def test_an_edit_that_needs_other_modules_is_refused(edit, tmp_path):
    (model := tiny()).config.update(edit)
    for use in (lambda: model(tokens(1, 3)), lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match=f"{next(iter(edit))} to stay"):
            use()
    assert not list(tmp_path.iterdir())


def test_the_vocabulary_may_be_resized_and_layers_removed():
    model = tiny()
    model.resize_token_embeddings(60, mean_resizing=False)
    model.model.layers = model.model.layers[1:]
    model.config.update(dict(num_hidden_layers=2, memory_layers=[0]))
    assert model(tokens(1, 3)).logits.shape == (1, 3, 60)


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
    assert (opened.rope_parameters["rope_theta"], opened.sliding_window) == (500, window)


@pytest.mark.parametrize("name", models.__all__)
def test_a_public_name_has_an_example_that_runs(name):
    runner, names = doctest.DocTestRunner(), vars(models) | {"torch": torch}
    text = getattr(models, name).__doc__
    runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    assert runner.tries and not runner.failures
