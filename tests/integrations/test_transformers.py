"""Hugging Face models on our attention, cache and FP8 layers, against stock transformers."""

import copy
import itertools
import pickle

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sdm_ops import FP8Linear
from sdm_ops.transformers import PagedCache, use_fp8_linear

from ..compare import assert_close, relative_error
from ..perplexity import MODEL, perplexity
from .test_every_model import on_our_attention
from .toy_models import build

SMALL = dict(vocab_size=96, hidden_size=64, intermediate_size=96, num_hidden_layers=2)
SMALL |= dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16, initializer_range=0.2)
SMALL |= dict(pad_token_id=0, bos_token_id=None, eos_token_id=None)
FAMILIES = {
    "llama": {},
    "mistral": dict(sliding_window=4),
    "gemma2": dict(sliding_window=4, attn_logit_softcapping=1.5, query_pre_attn_scalar=7),
    "gpt_oss": dict(sliding_window=4, num_local_experts=2, num_experts_per_tok=1),  # has sinks
}
# SmolLM2-135M's, but for the depth and the vocabulary.
SMOL = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)
SMOL |= dict(head_dim=64, initializer_range=0.04)


def pair(family="llama", **options):
    """A random model on stock attention, and on ours."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL | FAMILIES[family] | options)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    (ours := copy.deepcopy(stock)).set_attn_implementation("sdm_ops")
    return stock, ours


def batch(side="left", device="cpu"):
    mask = torch.arange(9) < torch.tensor([[9], [1], [6]])
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(1, 96, (3, 9), generator=torch.Generator().manual_seed(0)) * mask
    return dict(input_ids=ids.to(device), attention_mask=mask.long().to(device))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", [PagedCache, lambda: None], ids=["paged", "stock cache"])
def test_a_padded_batch_generates_the_same_logits(family, cache):
    stock, ours = pair(family)
    options = dict(batch(), max_new_tokens=7, output_logits=True, return_dict_in_generate=True)
    got, expected = ours.generate(**options, past_key_values=cache()), stock.generate(**options)
    assert torch.equal(got.sequences, expected.sequences)
    assert_close(torch.stack(got.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_plain_forward_agrees_on_the_live_tokens(side):
    (stock, ours), given = pair("mistral"), batch(side)
    got, live = ours(**given, use_cache=False).logits, given["attention_mask"].bool()
    assert got.isfinite().all()
    assert_close(got[live], stock(**given).logits[live])


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@pytest.mark.parametrize("cache", [PagedCache, transformers.DynamicCache])
@torch.no_grad()
def test_a_window_counts_padding_in_the_middle_as_stock_does(family, cache):
    (stock, ours), kept, got = pair(family), cache(), []
    ids, mask = torch.randint(1, 96, (3, 60)), torch.rand(3, 60) > 0.3
    for begin, end in itertools.pairwise([0, 20, 21, 22, 35, *range(36, 61)]):
        got.append(ours(ids[:, begin:end], mask[:, :end], past_key_values=kept).logits)
    assert_close(torch.cat(got, 1)[mask], stock(ids, mask).logits[mask])
    if cache is PagedCache:  # which has freed the keys that left the window
        assert len(kept.layers[0].keys) <= 3 * 6
        kept.crop(-30)
        with pytest.raises(ValueError, match="cropped too far"):
            ours(ids[:, 30:31], mask[:, :31], past_key_values=kept)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_a_cache_from_inference_mode_can_be_continued(model_type):
    ours, ids = on_our_attention(stock := build(model_type)), batch()["input_ids"][:1]
    with torch.inference_mode():
        ours(ids[:, :-1], past_key_values=(cache := PagedCache()))
    got = ours.generate(ids, max_new_tokens=4, past_key_values=cache)
    assert torch.equal(got, stock.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize("attention", ["eager", "sdm_ops"])
def test_the_gradient_of_cached_keys_is_refused_and_not_dropped(attention):
    (model := pair()[0].requires_grad_(False)).set_attn_implementation(attention)
    model.model.layers[1].self_attn.k_proj.requires_grad_()
    model.lm_head.requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        model(batch()["input_ids"], past_key_values=PagedCache()).logits.sum().backward()


def test_the_kernels_give_the_logits_of_stock_transformers(kernels):
    stock, ours = (model.to(kernels.device).half() for model in pair(**SMOL))
    given, cache = batch(device=kernels.device), PagedCache()
    ids, mask = given.values()
    stock.set_attn_implementation("sdpa")  # in float64, "eager" gives NaN on a padded batch
    with torch.no_grad():
        expected = stock.double()(**given).logits
        parts = [
            ours(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits
            for a, b in ((0, 7), (7, 8), (8, 9))
        ]
    assert_close(torch.cat(parts, 1)[mask.bool()], expected[mask.bool()])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_at_full_depth_the_logits_are_as_exact_as_those_of_stock_transformers(dtype):
    models = pair(**SMOL, num_hidden_layers=30, vocab_size=49152)
    stock, ours = (model.to("cuda", dtype) for model in models)
    stock.set_attn_implementation("sdpa")
    given = batch(device="cuda")
    options = dict(max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    out = ours.generate(**given, **options, past_key_values=PagedCache())
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 8), value=1)
    whole = dict(attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    with torch.no_grad():
        theirs = stock(out.sequences, **whole).logits[:, -9:-1]
        expected = stock.double()(out.sequences, **whole).logits[:, -9:-1]
    errors = [relative_error(x, expected) for x in (torch.stack(out.logits, 1), theirs)]
    print("relative errors of ours and of stock", dtype, errors)
    assert errors[0] <= 1.25 * errors[1]


@pytest.mark.parametrize("cache", [PagedCache, lambda: None], ids=["paged", "stock cache"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_beams_and_drafts_give_the_same_tokens(family, cache):
    stock, ours = pair(family)
    repeating = torch.tensor([[5, 6, 7] * 4])
    for options in (
        dict(batch(), num_beams=3),
        dict(input_ids=repeating, prompt_lookup_num_tokens=3),
    ):
        got = ours.generate(**options, max_new_tokens=12, past_key_values=cache())
        assert torch.equal(got, stock.generate(**options, max_new_tokens=12))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma3n_text", "qwen3_5_text", "lfm2_moe"])
def test_latent_shared_and_hybrid_caches_take_beams_drafts_and_copies(model_type):
    ours = on_our_attention(stock := build(model_type))
    repeating = torch.tensor([[5, 6, 7] * 4])
    for options in (
        dict(batch(), num_beams=3),
        dict(input_ids=repeating, prompt_lookup_num_tokens=3),
    ):
        try:
            expected = stock.generate(**options, max_new_tokens=6)
        except ValueError:  # it takes no drafts
            continue
        got = ours.generate(**options, max_new_tokens=6, past_key_values=PagedCache())
        assert torch.equal(got, expected)

    with torch.no_grad():
        ours(repeating[:, :-1], past_key_values=(prefix := PagedCache()))
        (cache := pickle.loads(pickle.dumps(prefix))).batch_repeat_interleave(2)
        got = ours(repeating[:, -1:].repeat(2, 1), past_key_values=cache).logits
        assert relative_error(got, stock(repeating).logits[:, -1:].repeat(2, 1, 1)) < 1e-4


@torch.no_grad()
def test_the_cache_serves_stock_attention_too():
    (stock, _), ids, cache = pair(), batch()["input_ids"][:1], PagedCache()
    stock(ids[:, :5], past_key_values=cache)
    assert_close(stock(ids[:, 5:], past_key_values=cache).logits, stock(ids).logits[:, 5:])


@torch.no_grad()
def test_a_prefix_can_be_copied_shared_and_reset():
    (stock, ours), ids, prefix = pair(), batch()["input_ids"][:1], PagedCache()
    ours(ids[:, :5], past_key_values=prefix)
    (cache := copy.deepcopy(prefix)).batch_repeat_interleave(2)
    got, expected = ours(ids[:, 5:].repeat(2, 1), past_key_values=cache), stock(ids).logits
    assert_close(got.logits, expected[:, 5:].repeat(2, 1, 1))
    assert prefix.get_seq_length() == 5
    with pytest.raises(ValueError, match="a batch of 2, got 1"):
        ours(ids, past_key_values=cache)
    cache.reset()
    assert_close(ours(ids, past_key_values=cache).logits, expected)


def logits_and_gradients(model, live, **given):
    logits = model(**given).logits[live]
    loss = (logits * torch.linspace(-1, 1, logits.numel()).view_as(logits).sin()).sum()
    return [logits, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


def assert_trains_alike(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() <= 1e-4 * b.norm() + 1e-5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("padding", ["none", "left", "right", "anywhere"])
def test_a_padded_batch_gives_the_gradients_of_stock(family, padding):
    (stock, ours), given = pair(family), batch(padding)
    if padding == "anywhere":
        given["attention_mask"] = (torch.rand(3, 9) > 0.4).long()
    live = given["attention_mask"].bool()
    if padding == "none":
        live = given.pop("attention_mask") >= 0
    assert_trains_alike(*(logits_and_gradients(x.train(), live, **given) for x in (ours, stock)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens_q", "seq_idx"])
def test_packed_documents_give_the_gradients_of_each_alone(family, marked_by):
    (stock, ours), ids = pair(family), torch.randint(1, 96, (2, 9))
    numbers = torch.tensor([[0] * 7 + [1] * 2, [0] + [1] * 8])
    positions = torch.tensor([[*range(7), 0, 1], [0, *range(8)]])
    marks = dict(cu_seq_lens_q=torch.tensor([0, 7, 9, 10, 18]), seq_idx=numbers)
    given = {marked_by: marks[marked_by]} if marked_by in marks else dict(use_cache=False)
    given |= dict(input_ids=ids, position_ids=positions)
    got, live = logits_and_gradients(ours, ids > 0, **given), ids > 0
    if marked_by in marks:  # which stock attention ignores, so it gets a row for each document
        live = torch.arange(8) < torch.tensor([[7], [2], [1], [8]])
        given = dict(input_ids=torch.zeros(4, 8, dtype=torch.long).masked_scatter(live, ids))
    assert_trains_alike(got, logits_and_gradients(stock, live, **given))


def test_gradients_reach_the_keys_of_a_stock_cache():
    found, ids = [], torch.randint(1, 96, (2, 9))
    for model in pair("gemma2"):
        cache = model(ids[:, :6]).past_key_values
        given = dict(input_ids=ids[:, 6:], past_key_values=cache)
        found.append(logits_and_gradients(model, ids[:, 6:] > 0, **given))
    assert_trains_alike(*found)


def test_a_model_that_chooses_its_keys_runs_on_topk_attention():
    stock = build("deepseek_v32")
    for layer in stock.model.layers:
        layer.self_attn.indexer.index_topk = 3
    (ours := copy.deepcopy(stock)).set_attn_implementation("sdm_ops")
    options = dict(batch(), max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    got, expected = (model.generate(**options, eos_token_id=None).logits for model in (ours, stock))
    assert_close(torch.stack(got), torch.stack(expected))
    with pytest.raises(RuntimeError, match="topk_attention has no autograd formula"):
        ours(**batch()).logits.sum().backward()


def test_what_cannot_be_served_is_refused():
    (_, ours), ids = pair(attention_dropout=0.1), batch()["input_ids"][:1, :4]
    for cause, options in (
        ("static", dict(past_key_values=transformers.StaticCache(ours.config, 16))),
        (
            "cu_seq_lens_q",
            dict(cu_seq_lens_q=torch.tensor([0, 1, 4]), past_key_values=PagedCache()),
        ),
        ("seq_idx", dict(seq_idx=torch.tensor([[0, 1, 1, 1]]), past_key_values=PagedCache())),
        ("2-D attention_mask", dict(attention_mask=torch.zeros(1, 1, 4, 4))),
        (r"attention_mask \[1, 4\], got \[1, 3\]", dict(attention_mask=torch.ones(1, 3))),
    ):
        with pytest.raises(ValueError, match=cause):
            ours(ids, **options)
    with pytest.raises(ValueError, match=r"model\.eval"):
        ours.train()(ids)


@pytest.mark.parametrize("trainable", [False, True])
def test_linear_layers_are_swapped(trainable):
    (stock, _), ids = pair(initializer_range=0.02, attention_bias=True), batch()["input_ids"]
    model, other = copy.deepcopy(stock), pair(attention_bias=True)[0]
    options = dict(skip=["lm_head", "0.mlp.up_proj"], trainable=trainable)
    names = use_fp8_linear(model, **options)
    assert len(names) == 13 and all(type(model.get_submodule(n)) is FP8Linear for n in names)
    assert use_fp8_linear(model, **options) == []
    logits = model(ids).logits
    assert 0 < relative_error(logits, stock(ids).logits) < 0.08

    use_fp8_linear(other, **options)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(ids).logits, logits)
    if trainable:
        logits.square().sum().backward()
        assert all(p.grad.any() for p in model.parameters())


def test_layers_of_other_sizes_are_left():
    assert use_fp8_linear(pair(intermediate_size=40)[0], skip="self_attn.o_proj") == [
        *(f"model.layers.{i}.self_attn.{x}_proj" for i in range(2) for x in "qkv"),
        "lm_head",
    ]


@pytest.mark.slow
def test_real_weights_generate_the_same_tokens_and_survive_fp8():
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    questions = ["What is the capital of France?", "Hi!", "Write a Python function that adds two."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    given = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    assert not given["attention_mask"].all()
    expected = model.generate(**given, max_new_tokens=20, do_sample=False)
    model.set_attn_implementation("sdm_ops")
    got = model.generate(**given, max_new_tokens=20, do_sample=False, past_key_values=PagedCache())
    assert torch.equal(got, expected) and "Paris" in tokenizer.decode(got[0])

    before = perplexity(model, tokenizer, windows=1, length=256)
    assert len(use_fp8_linear(model)) == 210
    assert perplexity(model, tokenizer, windows=1, length=256) == pytest.approx(before, rel=0.05)
