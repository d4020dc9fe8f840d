"""vLLM's engine on a GPU, compiled and with graphs, against transformers in float32."""

import copy
import dataclasses
import functools

import pytest
import torch
import transformers

from sdm_ops.hybrid.language_model import LanguageModel
from sdm_ops.tools import demo
from sdm_ops.tools.demo import model as demo_model
from sdm_ops.tools.demo.train import GPU_RECIPE, random_windows, train

from ..integrations.toy_models import stock_qwen
from ..models.tiny import LINEAR
from . import on_cpu
from .test_engine import (
    NGRAMS,
    TOY,
    assert_follows,
    check_qwen,
    run_engine,
    save_dense_deepseek,
    standard_rounds,
)

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
TEXT = list(demo.read_text(None))
TOLERANCE = 0.15  # of a log-probability, in bfloat16


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its window is too short to stand in for the memories."""
    torch.manual_seed(0)
    layers = ["sliding_attention"] * GPU_RECIPE.architecture.num_hidden_layers
    layers[2] = "linear_attention"
    fields = dict(memory_layers=[1, 3], sliding_window=2, layer_types=layers, **LINEAR)
    recipe = GPU_RECIPE._replace(steps=200, length=128)
    model = LanguageModel(dataclasses.replace(recipe.architecture, **fields)).cuda()
    list(train(model, functools.partial(random_windows, torch.tensor(TEXT).cuda(), recipe), recipe))
    demo_model.save(model.bfloat16().cpu(), folder := tmp_path_factory.mktemp("trained"))
    return folder


@torch.no_grad()
def assert_as_close_as_bfloat16(model, prompts, result):
    """Rounding changes which slots a few of thousands of sampled tokens choose, in any engine. So
    the measure is the error that transformers itself has in bfloat16, on the same tokens."""
    tokens = torch.tensor(result["tokens"], device="cuda")
    ids = torch.cat([torch.tensor(prompts, device="cuda"), tokens[:, :-1]], 1)

    def log_probabilities(dtype):
        logits = copy.deepcopy(model).to("cuda", dtype)(ids, use_cache=False).logits
        every = logits[:, -tokens.shape[1] :].float().log_softmax(-1)
        return every.gather(-1, tokens[..., None])[..., 0].cpu()

    expected = log_probabilities(torch.float32)
    ours = (torch.tensor(result["logprobs"]) - expected).abs()
    theirs = (log_probabilities(torch.bfloat16) - expected).abs()
    assert ours.mean(1).max() <= 2 * theirs.mean(1).max()  # of the worst request
    assert ours.max() <= 2 * theirs.max()


@pytest.mark.parametrize("drafts", [None, "n-grams", "a model"])
def test_tokens_and_log_probabilities_are_those_of_transformers(tmp_path, trained, drafts):
    """The banks hold two requests that write every slot. Without drafts, it sleeps and reloads."""
    options = dict(model=trained, dtype="bfloat16", enforce_eager=False)
    options |= dict(additional_config=dict(sdm_bank_bytes=5 * 2**20), max_num_seqs=16)
    if drafts is None:
        options |= dict(enable_sleep_mode=True, load_format="dummy", reloads=trained)
    elif drafts == "n-grams":
        options |= dict(speculative_config=NGRAMS)
    else:
        config = transformers.LlamaConfig(**TOY)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
        given = dict(method="draft_model", model=tmp_path, num_speculative_tokens=2)
        options |= dict(speculative_config=given | dict(attention_backend="CUSTOM"))
    rounds = standard_rounds(TEXT, crowded_tokens=80)
    rounds["alone"] = dict(prompts=[TEXT[700:775]], new_tokens=4)
    rounds["hit on it"] = dict(prompts=[TEXT[700:770] + TEXT[900:930]], new_tokens=4)
    # Greedy text soon repeats itself, and then writes no new slots.
    short = [TEXT[i : i + 3] for i in range(0, 2400, 50)]
    rounds["crowd"] = dict(prompts=short, new_tokens=120, temperature=1.0)
    results, _ = run_engine(tmp_path, on_cpu.LOCAL, rounds, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(trained, dtype=torch.float32)
    greedy = {name: given for name, given in rounds.items() if name != "crowd"}
    assert_follows(model, greedy, results, TOLERANCE)
    assert_as_close_as_bfloat16(model, short, results["crowd"])
    assert results["hit"]["cached"] == results["hit that leaves one token"]["cached"] == [96]
    assert sum(results[name]["preemptions"] for name in rounds) > 0
    assert set(results["lone"]) == {0, 1}  # whole graphs, both with a snapshot and without
    assert drafts is None or results["drafts"][1] > 0
    assert drafts != "n-grams" or results["drafts"][0] > 0

    for layer in model.model.layers:  # the tolerance would not hide a wrong state
        if layer.memory is not None:
            layer.memory.b_proj.bias.data.fill_(-30)
    with pytest.raises(AssertionError):
        assert_follows(model, greedy, results, 3 * TOLERANCE)
    with pytest.raises(AssertionError):
        assert_as_close_as_bfloat16(model, short, results["crowd"])


def test_qwen3_5_on_our_gated_delta_rule(tmp_path):
    (model := stock_qwen("qwen3_5_text").bfloat16()).save_pretrained(tmp_path)
    options = dict(dtype="bfloat16", enforce_eager=False, attention_backend="CUSTOM")
    check_qwen(tmp_path, on_cpu.LOCAL, model.float(), 0.02, **options)


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_latent_attention(tmp_path, cache):
    model = save_dense_deepseek(tmp_path, torch.bfloat16)
    rounds = {"batch": dict(prompts=[TEXT[:5], TEXT[600:760], TEXT[800:870]], new_tokens=12)}
    options = dict(model=tmp_path, skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=False)
    options |= dict(max_model_len=256, max_num_batched_tokens=256, kv_cache_dtype=cache)
    results, log = run_engine(tmp_path, on_cpu.LOCAL, rounds, attention_backend="CUSTOM", **options)
    assert_follows(model, rounds, results, 0.5 if cache == "fp8" else TOLERANCE)
    assert "SDM_OPS MLA prefill" in log
