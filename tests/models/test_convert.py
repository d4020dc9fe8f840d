"""`add_memory`, against the stock models that it converts."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from sdm_ops.models import add_memory
from sdm_ops.transformers import use_fp8_linear

from .tiny import MEMORY, tokens

SIZES = dict(
    vocab_size=50, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, pad_token_id=0, bos_token_id=1, eos_token_id=None,
)  # fmt: skip
LLAMA3 = dict(
    rope_type="llama3", rope_theta=100.0, factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=16,
)  # fmt: skip
WINDOWED = dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)
SOURCES = [
    ("llama", dict(rope_parameters=LLAMA3, tie_word_embeddings=True)),
    ("llama", dict(attention_bias=True, mlp_bias=True, head_dim=24)),
    ("mistral", dict(sliding_window=5, attention_bias=True)),  # which has no bias all the same
    ("phi3", dict(sliding_window=5)),
    ("qwen2", dict(sliding_window=5)),
    ("qwen2", WINDOWED),
    ("qwen3", WINDOWED | dict(head_dim=32, tie_word_embeddings=True)),
]


def stock(model_type="llama", **fields):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | fields)
    model = AutoModelForCausalLM.from_config(config).eval()
    for x in model.parameters():
        x.data += 0.1 * torch.randn_like(x)
    return model


@pytest.mark.parametrize(("model_type", "fields"), SOURCES)
def test_it_has_the_logits_and_tokens_of_its_source(tmp_path, model_type, fields):
    source, ids = stock(model_type, **fields), tokens(2, 20)
    source.generation_config.update(max_new_tokens=6, repetition_penalty=1.5)
    before = copy.deepcopy(source.state_dict())
    (hybrid := add_memory(source, [0, 2], MEMORY)).save_pretrained(tmp_path)
    for model in (hybrid, AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(model(ids).logits, source(ids).logits, atol=2e-5, rtol=0)
        assert torch.equal(model.generate(ids), source.generate(ids))
        is_tied = model.lm_head.weight is model.model.embed_tokens.weight
        assert is_tied == fields.get("tie_word_embeddings", False)
    for x in hybrid.parameters():
        x.data.zero_()
    torch.testing.assert_close(source.state_dict(), before, atol=0, rtol=0)


def test_a_window_holds_for_every_layer_and_the_dtype_stays():
    source, ids = stock("qwen2", **WINDOWED), tokens(2, 20)
    narrow = stock("qwen2", **WINDOWED | dict(sliding_window=3, max_window_layers=0))
    narrow.load_state_dict(source.state_dict())
    got = add_memory(source, [1], MEMORY, sliding_window=3)(ids).logits
    torch.testing.assert_close(got, narrow(ids).logits, atol=2e-5, rtol=0)
    assert {x.dtype for x in add_memory(source.bfloat16(), [1]).parameters()} == {torch.bfloat16}


def quantised():
    use_fp8_linear(model := stock())
    return model


@pytest.mark.parametrize(
    ("make", "fields", "name"),
    [
        (lambda: stock("gemma2"), {}, "Gemma2ForCausalLM"),
        (lambda: stock().model, {}, "LlamaModel"),
        (lambda: stock(hidden_act="gelu"), {}, "hidden_act"),
        (lambda: stock(attention_dropout=0.1), {}, "attention_dropout"),
        (lambda: stock(rope_parameters=dict(rope_type="dynamic", factor=2.0)), {}, "dynamic"),
        (lambda: stock(sliding_window=3), {}, "sliding_window"),
        (lambda: stock("phi3", partial_rotary_factor=0.5), {}, "partial_rotary_factor"),
        (lambda: stock("phi3", resid_pdrop=0.1), {}, "resid_pdrop"),
        (lambda: stock().to("meta"), {}, "offloaded"),
        (quantised, {}, "FP8Linear"),
        (stock, dict(hidden_size=32), "hidden_size"),
        (stock, dict(tie_word_embeddings=True), "tie_word_embeddings"),
        (stock, dict(slots=64), "slots"),
        (stock, dict(memory_layers=[3]), "memory_layers"),
    ],
)
def test_what_it_cannot_reproduce_is_refused_by_name(make, fields, name):
    with pytest.raises(ValueError, match=name):
        add_memory(make(), **dict(memory_layers=[1]) | fields)


@pytest.mark.parametrize("way", ["only the memories", "LoRA", "LoRA and whole memories"])
def test_the_memories_learn_from_the_first_steps(way):
    source, ids = stock(), tokens(4, 24)
    model = hybrid = add_memory(source, [1], MEMORY).train()
    if way == "only the memories":
        for name, x in model.named_parameters():
            x.requires_grad = ".memory." in name
    else:
        peft = pytest.importorskip("peft")
        whole = dict(target_modules=["qkv_proj"], modules_to_save=["memory"])
        model = peft.get_peft_model(model, peft.LoraConfig(**({} if way == "LoRA" else whole)))
    learned = {name: x for name, x in model.named_parameters() if x.requires_grad}
    optimizer, losses = torch.optim.Adam(learned.values(), 1e-2), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.02
    assert [name for name, x in learned.items() if not x.grad.any()] == []

    with_memory = model.eval()(ids).logits
    generated = model.generate(ids[:, :5], max_new_tokens=3)
    assert torch.equal(generated, model.generate(ids[:, :5], max_new_tokens=3, use_cache=False))
    hybrid.model.layers[1].memory.register_forward_hook(lambda module, inputs, y: 0 * y)
    assert (model(ids).logits - with_memory).abs().max() > 1e-3
