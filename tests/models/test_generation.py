"""The model with a cache, against its forward without one."""

import copy

import pytest
import torch
from transformers import DynamicCache

from sdm_ops.models import SDMHybridCache

from ..compare import relative_error
from .tiny import MEMORY, cache_of, tiny, tokens

close = torch.testing.assert_close
MASK = torch.tensor([[0] * 5 + [1] * 4, [1] * 9, [0] * 8 + [1]])


@pytest.mark.parametrize("memory_layers", [[], [1], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("window", [None, 5])
def test_pieces_through_a_cache_give_the_whole_forward(plain, memory_layers, window):
    model, ids = tiny(memory_layers=memory_layers, sliding_window=window), tokens(3, 30)
    mask, cache, got = tokens(3, 30, seed=1) > 10, SDMHybridCache(), []
    for begin, end in ((0, 3), (3, 4), (4, 23), (23, 24), (24, 30)):
        got.append(model(ids[:, begin:end], mask[:, :end], past_key_values=cache).logits)
    close(torch.cat(got, 1)[mask], model(ids, mask).logits[mask])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_cache_on_the_gpu_follows_float64(dtype):
    # Every slot is selected, or a rounding could select another.
    model = tiny(dtype, memory=MEMORY | dict(num_writes=64, num_reads=64), pool_dtype="float16")
    ids, mask, cache = tokens(3, 60), tokens(3, 60, seed=1) > 10, SDMHybridCache()
    expected = copy.deepcopy(model).double()(ids, mask).logits[mask]
    model, ids, mask = model.cuda(), ids.cuda(), mask.cuda()
    pieces = [(0, 50), *((i, i + 1) for i in range(50, 60))]
    got = [model(ids[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in pieces]
    assert relative_error(torch.cat(got, 1)[mask].cpu(), expected) < 0.03


def test_a_forward_without_a_cache_can_be_continued():
    model, ids = tiny(), tokens(2, 12)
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
    model, ids, found = tiny(), tokens(3, 9), []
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
    model, cache = tiny(), SDMHybridCache()
    first = model.generate(tokens(1, 9), max_new_tokens=4, past_key_values=cache)
    longer = torch.cat([first, tokens(1, 5, seed=1)], 1)
    expected = model.generate(longer, max_new_tokens=6)
    for kept in (copy.deepcopy(cache), cache):
        assert torch.equal(model.generate(longer, max_new_tokens=6, past_key_values=kept), expected)


def test_it_generates_from_embeddings_and_under_autocast():
    model, ids = tiny(torch.float32), tokens(1, 9)
    embeddings = model.get_input_embeddings()(ids)
    with torch.autocast("cpu", torch.bfloat16):
        got = model.generate(inputs_embeds=embeddings, max_new_tokens=4)
        assert torch.equal(got, model.generate(ids, max_new_tokens=4)[:, 9:])


@pytest.mark.parametrize(
    ("dtype", "asked", "expected"),
    [
        (torch.bfloat16, None, torch.bfloat16),
        (torch.bfloat16, "float16", torch.float16),
        (torch.float16, "float32", torch.float32),
        (torch.float32, "bfloat16", torch.float32),
    ],
)
def test_the_pool_has_the_dtype_that_is_asked_for_unless_it_is_narrower(dtype, asked, expected):
    tiny(dtype, pool_dtype=asked)(tokens(1, 3), past_key_values=(cache := SDMHybridCache()))
    assert cache._states[1][0].dtype == expected


def test_what_a_cache_cannot_do_is_refused_and_loses_nothing():
    model, ids, cache = tiny(), tokens(1, 9), SDMHybridCache()
    model(ids[:, :4], past_key_values=cache)
    with pytest.raises(ValueError, match="SDMHybridCache, got DynamicCache"):
        model(ids, past_key_values=DynamicCache())
    with pytest.raises(ValueError, match="packed"):
        model(ids, position_ids=torch.arange(9)[None] % 5, past_key_values=cache)
    with pytest.raises(ValueError, match="a batch of 1, got 2"):
        model(tokens(2, 1), past_key_values=cache)
    with pytest.raises(ValueError, match="cannot crop"):
        cache.crop(-1)
    with pytest.raises(ValueError, match=r"stateful|cannot crop"):
        model.generate(ids, prompt_lookup_num_tokens=2, max_new_tokens=3)
    with pytest.raises(ValueError, match="eval mode"):
        model.train()(ids, past_key_values=cache)
    close(model.eval()(ids[:, 4:], past_key_values=cache).logits, model(ids).logits[:, 4:])
