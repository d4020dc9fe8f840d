"""The model with a cache, against its forward without one."""

import copy
import itertools

import pytest
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from sdm_ops.models import SDMHybridCache

from ..compare import relative_error
from .tiny import MEMORY, cache_of, of_every_kind, tiny, tokens

close = torch.testing.assert_close
MASK = torch.tensor([[0] * 5 + [1] * 4, [1] * 9, [0] * 8 + [1]])


@pytest.mark.parametrize(
    ("memory_layers", "placement"),
    [([], "replace"), ([1], "replace"), ([0, 1, 2], "replace"), ([0, 3], "beside")],
    ids=str,
)
@pytest.mark.parametrize("window", [None, 5])
def test_pieces_through_a_cache_give_the_whole_forward(plain, memory_layers, placement, window):
    memories = dict(memory_layers=memory_layers, memory_placement=placement)
    model, ids = of_every_kind(**memories, sliding_window=window), tokens(3, 30)
    mask, cache, got = tokens(3, 30, seed=1) > 10, SDMHybridCache(), []
    for begin, end in ((0, 3), (3, 4), (4, 23), (23, 24), (24, 30)):
        got.append(model(ids[:, begin:end], mask[:, :end], past_key_values=cache).logits)
    close(torch.cat(got, 1)[mask], model(ids, mask).logits[mask])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_cache_on_the_gpu_follows_float64(dtype):
    # Every slot is selected, or a rounding could select another.
    model = of_every_kind(
        dtype, memory=MEMORY | dict(num_writes=64, num_reads=64), pool_dtype="float16"
    )
    ids, mask, cache = tokens(3, 60), tokens(3, 60, seed=1) > 10, SDMHybridCache()
    expected = copy.deepcopy(model).double()(ids, mask).logits[mask]
    model, ids, mask = model.cuda(), ids.cuda(), mask.cuda()
    pieces = [(0, 50), *((i, i + 1) for i in range(50, 60))]
    got = [model(ids[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in pieces]
    assert relative_error(torch.cat(got, 1)[mask].cpu(), expected) < 0.03


def test_a_model_of_gated_delta_nets_alone_generates(plain):
    layers = dict(num_hidden_layers=2, layer_types=["linear_attention"] * 2, memory_layers=[])
    model, options = of_every_kind(**layers), dict(attention_mask=MASK, max_new_tokens=6)
    got, expected = (model.generate(tokens(3, 9), use_cache=x, **options) for x in (True, False))
    assert torch.equal(got, expected) and len(got[:, 9:].unique()) > 5


def test_a_forward_without_a_cache_can_be_continued():
    model, ids = of_every_kind(), tokens(2, 12)
    first = model(ids[:, :8])
    assert first.logits.requires_grad
    (cache := cache_of(first)).batch_repeat_interleave(2)
    ids = ids.repeat_interleave(2, 0)
    close(model(ids[:, 8:], past_key_values=cache).logits, model(ids).logits[:, 8:])


@pytest.mark.parametrize(
    "options",
    [{}, dict(do_sample=True, num_return_sequences=2), dict(num_beams=3, num_return_sequences=2)],
    ids=["greedy", "sampling", "beams"],
)
def test_generate_gives_what_it_gives_without_a_cache(options):
    model, ids, found = of_every_kind(), tokens(3, 9), []
    for use_cache in (True, False):
        torch.manual_seed(1)
        found.append(
            model.generate(
                ids, attention_mask=MASK, max_new_tokens=10, use_cache=use_cache, **options
            )
        )
    assert torch.equal(*found) and len(found[0][:, 9:].unique()) > 5


def test_a_padded_batch_generates_what_each_prompt_does_alone():
    model, ids = tiny(), tokens(3, 9)
    together = model.generate(ids, attention_mask=MASK, max_new_tokens=8)
    for row, live, got in zip(ids, MASK == 1, together, strict=True):
        assert torch.equal(model.generate(row[live][None], max_new_tokens=8)[0, -8:], got[-8:])


def test_a_conversation_goes_on_from_a_copy_of_its_cache():
    model, cache = of_every_kind(), SDMHybridCache()
    first = model.generate(tokens(1, 9), max_new_tokens=4, past_key_values=cache)
    longer = torch.cat([first, tokens(1, 5, seed=1)], 1)
    expected = model.generate(longer, max_new_tokens=6)
    for kept in (copy.deepcopy(cache), cache):
        assert torch.equal(model.generate(longer, max_new_tokens=6, past_key_values=kept), expected)


def test_it_generates_from_embeddings_and_under_autocast():
    model, ids = of_every_kind(torch.float32), tokens(1, 9)
    embeddings = model.get_input_embeddings()(ids)
    with torch.autocast("cpu", torch.bfloat16):
        got = model.generate(inputs_embeds=embeddings, max_new_tokens=4)
        assert torch.equal(got, model.generate(ids, max_new_tokens=4)[:, 9:])


@pytest.mark.parametrize(
    ("dtype", "asked", "expected"),
    [
        (torch.bfloat16, None, torch.float32),
        (torch.bfloat16, "float16", torch.float16),
        (torch.float16, "bfloat16", torch.bfloat16),
        (torch.float32, "bfloat16", torch.bfloat16),
    ],
)
@torch.no_grad()
def test_the_pool_has_the_dtype_that_is_asked_for(dtype, asked, expected):
    model = tiny(dtype, pool_dtype=asked, memory=MEMORY | dict(num_writes=64, num_reads=64))
    got = model(tokens(1, 9), past_key_values=(cache := SDMHybridCache())).logits
    assert cache.states[1].pool.dtype == expected
    assert relative_error(got, model(tokens(1, 9)).logits) < 0.03


@torch.no_grad()
def test_a_cache_frees_the_keys_that_leave_each_layers_window():
    model = tiny(layer_types=["sliding_attention", "sliding_attention", "full_attention"])
    ids, mask, cache, got = tokens(2, 200), tokens(2, 200, seed=1) > 10, SDMHybridCache(), []
    for begin, end in itertools.pairwise([0, 150, *range(151, 201)]):
        got.append(model(ids[:, begin:end], mask[:, :end], past_key_values=cache).logits)
    close(torch.cat(got, 1)[mask], model(ids, mask).logits[mask])
    assert len(cache.states[0].caches[0]) <= 2 * 8 and len(cache.states[2].caches[0]) >= 2 * 200


def test_a_cache_is_its_own_and_outlives_inference_mode():
    model, x = of_every_kind(), torch.randn(1, 7, 64, dtype=torch.float64)
    with torch.inference_mode():
        cache = cache_of(model(inputs_embeds=(buffer := x[:, :6].clone())))
        buffer.normal_()
    got = model(inputs_embeds=x[:, 6:], past_key_values=cache).logits
    close(got, model(inputs_embeds=x).logits[:, 6:])


def test_a_backward_through_a_cache_raises_unless_only_the_head_trains():
    model, ids = tiny(), tokens(1, 6)
    with pytest.raises(RuntimeError, match="given a cache has no autograd formula"):
        model(ids, past_key_values=SDMHybridCache()).logits.sum().backward()
    model.model.requires_grad_(False)
    losses = (model(ids, past_key_values=x).logits.sum() for x in (SDMHybridCache(), None))
    close(*(torch.autograd.grad(loss, model.lm_head.weight) for loss in losses))


def test_a_cache_that_a_failed_forward_has_half_written_is_refused():
    model, cache = tiny(), SDMHybridCache()
    with model.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError):
            model(tokens(1, 3), past_key_values=cache)
    with pytest.raises(ValueError, match="failed while writing"):
        model(tokens(1, 3), past_key_values=cache)


@pytest.mark.gpu
def test_a_hybrid_with_many_narrow_heads_trains_and_generates():
    """Sixteen heads and four factors, which is the best shape of the layer's paper."""
    memory = dict(num_heads=16, slots_per_head=16**4, product_key_factor_dims=[16] * 4)
    fields = dict(hidden_size=1024, head_dim=64, memory=memory, initializer_range=0.02)
    model = tiny(torch.float32, **fields, num_hidden_layers=2).cuda().train()
    ids, optimizer = tokens(1, 40).repeat(2, 25).cuda(), torch.optim.AdamW(model.parameters(), 5e-4)
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
    assert loss < 0.1 and all(x.grad.any() for x in model.model.layers[1].memory.parameters())
    got = model.eval().bfloat16().generate(ids[:, :600], max_new_tokens=40, do_sample=False)
    assert torch.equal(got, ids[:, :640])


@pytest.mark.parametrize("window", [None, 5])
def test_a_crop_takes_back_drafts_of_several_forwards(plain, window):
    model, ids, wrong = of_every_kind(sliding_window=window), tokens(3, 40), tokens(3, 40, seed=2)
    mask, cache = tokens(3, 40, seed=1) > 10, SDMHybridCache()
    expected = model(ids, mask).logits
    cache.activate_past_recording()
    for begin, right, end in ((0, 9, 12), (9, 9, 11), (9, 12, 30), (12, 14, 14), (14, 33, 40)):
        given = torch.cat([ids[:, :right], wrong[:, right:end]], 1)
        cuts = [begin, (begin + end) // 2, end]
        got = [
            model(given[:, a:b], mask[:, :b], past_key_values=cache).logits
            for a, b in itertools.pairwise(cuts)
        ]
        live = mask[:, begin:right]
        close(torch.cat(got, 1)[:, : right - begin][live], expected[:, begin:right][live])
        cache.crop(right - end)
        cache.batch_select_indices(torch.arange(3))
    cache.is_recording = False
    got = model(ids[:, 33:], mask, past_key_values=cache).logits
    close(got[mask[:, 33:]], expected[:, 33:][mask[:, 33:]])


@pytest.mark.parametrize("helper", ["prompt lookup", "a hybrid", "itself", "a Llama"])
def test_assisted_generation_gives_the_greedy_tokens(plain, helper):
    model, prompt = of_every_kind(), tokens(1, 4).repeat(1, 3)
    llama = LlamaConfig(vocab_size=50, hidden_size=32, num_hidden_layers=1, eos_token_id=None)
    assistant = {
        "a hybrid": lambda: tiny(memory_layers=[0]),
        "itself": lambda: copy.deepcopy(model),
        "a Llama": lambda: LlamaForCausalLM(llama),
    }.get(helper, lambda: None)()
    options = dict(assistant_model=assistant) if assistant else dict(prompt_lookup_num_tokens=3)
    if assistant:
        assistant.generation_config.assistant_confidence_threshold = 0.0
        assistant.generation_config.num_assistant_tokens = 4
    got = model.generate(prompt, max_new_tokens=25, return_dict_in_generate=True, **options)
    expected = model.generate(prompt, max_new_tokens=30)
    assert torch.equal(got.sequences, expected[:, :-5])
    cached = dict(past_key_values=cache_of(got), attention_mask=torch.ones_like(got.sequences))
    resumed = model.generate(got.sequences, max_new_tokens=5, **cached)
    assert torch.equal(resumed, expected) and cache_of(got).states[1].drafts is None


def test_an_assistant_goes_on_after_a_generated_token_that_is_also_the_padding():
    model, assistant, prompt = of_every_kind(), tiny(memory_layers=[0]), tokens(1, 3)
    expected = model.generate(prompt, max_new_tokens=20)
    padding = next(x for x in expected[0, 5:-5].tolist() if x not in prompt)
    model.generation_config.pad_token_id = assistant.generation_config.pad_token_id = padding
    got = model.generate(prompt, max_new_tokens=20, assistant_model=assistant)
    assert torch.equal(got, expected)


@torch.no_grad()
def test_a_cache_holds_about_what_its_rows_have_written(device):
    model = tiny(torch.float32, memory=MEMORY | dict(slots_per_head=128**2)).to(device)
    ids, cache = tokens(2, 1).repeat(1, 2000).to(device), SDMHybridCache()
    model(ids, past_key_values=cache)
    pool = cache.states[1].pool
    assert pool.capacity < 1000  # where its tokens made 32,000 writes
    first_capacity, more = pool.capacity, tokens(2, 150).to(device)
    got = torch.cat([model(x, past_key_values=cache).logits for x in more.split(1, 1)], 1)
    assert first_capacity < pool.used.sum() <= pool.capacity < 2 * pool.used.sum()
    assert got.isfinite().all()


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_refuses_right_padding(use_cache):
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    with pytest.raises(ValueError, match="padded on the left"):
        tiny().generate(tokens(2, 3), attention_mask=mask, max_new_tokens=1, use_cache=use_cache)


def test_what_a_cache_cannot_do_is_refused_and_loses_nothing():
    model, ids, cache = tiny(), tokens(1, 9), SDMHybridCache()
    model(ids[:, :4], past_key_values=cache)
    with pytest.raises(ValueError, match="SDMHybridCache, got DynamicCache"):
        model(ids, past_key_values=DynamicCache())
    with pytest.raises(ValueError, match="packed"):
        model(ids, position_ids=torch.arange(9)[None] % 5, past_key_values=cache)
    with pytest.raises(ValueError, match="position_ids of one document"):
        model(ids[:, :1], position_ids=torch.tensor([[0]]), past_key_values=cache)
    with pytest.raises(ValueError, match="attention_mask of one document"):
        model(ids[:, :1], torch.tensor([[1, 1, 1, 1, 2]]), past_key_values=cache)
    with pytest.raises(ValueError, match="a batch of 1, got 2"):
        model(tokens(2, 1), past_key_values=cache)
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="eval mode"):
        model.train()(ids, past_key_values=cache)
    close(model.eval()(ids[:, 4:], past_key_values=cache).logits, model(ids).logits[:, 4:])
