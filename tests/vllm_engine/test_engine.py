"""vLLM's real engine, on the CPU ops, against transformers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sdm_ops.models
from sdm_ops.gemm.reference import dequantize
from sdm_ops.tools import demo
from sdm_ops.transformers import use_fp8_linear

from ..integrations.toy_models import EXPERT_MODELS, stock_qwen
from ..models.quick_start import run_quick_start
from ..models.tiny import LINEAR, tiny
from ..processes import ROOT, python

pytestmark = pytest.mark.slow
SMALL = dict(
    dtype="float32", enforce_eager=True, block_size=16, max_model_len=128, max_num_seqs=4,
    max_num_batched_tokens=96, kv_cache_memory_bytes=2**28, gpu_memory_utilization=0.1,
    prefix_cache_retention_interval=None, compilation_config=dict(custom_ops=["none"]),
    kernel_config=dict(enable_jit_warmup=False),
)  # fmt: skip
NGRAMS = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=2, prompt_lookup_min=1)
TOY = dict(
    vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2, head_dim=64,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=128,
)  # fmt: skip


@pytest.fixture
def smollm():
    try:
        return snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")


def standard_rounds(text, crowded_tokens=8):
    """`text` is tokens. Blocks are of 16, and a step takes 96 tokens."""
    long, shared, other = text[:110], text[200:232], text[300:332]
    return {
        "chunks": dict(prompts=[long], new_tokens=2),
        "hit": dict(prompts=[long[:100] + text[170:175]], new_tokens=4),
        "hit that leaves one token": dict(prompts=[long[:97]], new_tokens=4),
        "batch": dict(prompts=[text[110:180], text[120:121], text[130:160]], new_tokens=6),
        "hit on a prompt that came with it": dict(
            prompts=[shared + [7] * 3, shared + [9] * 5], new_tokens=4
        ),
        "hit where prompts part": dict(
            prompts=[other + text[i : i + 20] for i in (0, 20, 40)], new_tokens=2
        ),
        "pre-emption": dict(
            prompts=[text[i : i + 45] for i in range(400, 600, 50)], new_tokens=crowded_tokens
        ),
    }


def run_engine(tmp_path, variables, rounds, reloads=None, **options):
    job, result = tmp_path / "job.json", tmp_path / "result.json"
    job.write_text(
        json.dumps(dict(rounds=rounds, reloads=reloads, options=SMALL | options), default=str)
    )
    log = python("-m", "tests.vllm_engine.rounds", job, result, **variables)
    return json.loads(result.read_text()), log


@torch.no_grad()
def assert_follows(model, rounds, results, tolerance=2e-3):
    """Each token has the model's log-probability, and is its first choice unless it is sampled."""
    for name, given in rounds.items():
        found = zip(
            given["prompts"], results[name]["tokens"], results[name]["logprobs"], strict=True
        )
        for prompt, tokens, logprobs in found:
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -given["new_tokens"] :]
            expected = logits.float().log_softmax(-1)
            chosen = expected[range(len(tokens)), tokens]
            if "temperature" not in given:
                assert (chosen >= expected.amax(-1) - tolerance).all(), name
            assert (chosen - torch.tensor(logprobs)).abs().max() <= tolerance, name


def assert_every_hit(results, has_banks=True):
    """Banks have a snapshot where two prompts part only once the second has run."""
    cached = [found["cached"] for name, found in results.items() if name.startswith("hit")]
    assert cached == [[96], [96], [0, 32], [0, 0 if has_banks else 32, 32]]


def test_a_hybrid_gives_the_tokens_of_transformers(tmp_path, variables, hybrid):
    """With drafts from n-grams."""
    rounds = standard_rounds(list(demo.read_text(None)))
    options = dict(model=hybrid, speculative_config=NGRAMS)
    results, log = run_engine(tmp_path, variables, rounds, **options)
    assert_follows(AutoModelForCausalLM.from_pretrained(hybrid), rounds, results)
    assert_every_hit(results)
    assert min(results["drafts"]) > 0 and "sdm_ops: max_num_seqs is 4." in log


def hybrid_with_every_option(**fields):
    memory = dict(num_heads=2, slots_per_head=64, num_writes=4, num_reads=8, query_batchnorm=True)
    memory |= dict(key_weighted_decay=True, output_gate=True, normalize_readings=True)
    fields = dict(
        vocab_size=256, num_hidden_layers=5, memory_layers=[0, 2], tie_word_embeddings=True,
        layer_types=["full_attention"] * 2 + ["sliding_attention"] * 2 + ["linear_attention"],
        qk_norm=True, **LINEAR,
        rope_parameters=dict(rope_type="linear", factor=2.0), attention_bias=True, mlp_bias=True,
        memory=memory | fields.pop("memory", {}),
    ) | fields  # fmt: skip
    model = tiny(torch.float32, **fields)
    for name, x in model.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            x.add_(0.1 * torch.randn_like(x))
    return model


def test_a_compiled_hybrid_whose_banks_run_short(tmp_path, variables):
    """It starts from dummy weights. The banks hold little more than one request that fills them."""
    memory = dict(slots_per_head=24**2, num_writes=48)
    model = hybrid_with_every_option(memory=memory, memory_layers=[0, 4], memory_placement="beside")
    model.save_pretrained(tmp_path)
    rounds = standard_rounds(list(demo.read_text(None)), crowded_tokens=30)
    rounds["pre-emption"]["prompts"] = torch.randint(256, (4, 3)).tolist()
    options = dict(model=tmp_path, skip_tokenizer_init=True, enforce_eager=False)
    options |= dict(enable_prompt_embeds=True)  # so that it is traced for embeddings, and not ids
    options |= dict(
        load_format="dummy", reloads=tmp_path, additional_config=dict(sdm_bank_bytes=385_000)
    )
    results, _ = run_engine(tmp_path, variables | dict(VLLM_CPU_CI_ENV=1), rounds, **options)
    assert_follows(model, rounds, results)
    assert results["pre-emption"]["preemptions"] > 0


def test_an_fp8_hybrid_on_two_ranks_with_a_draft_model_and_new_weights(tmp_path, variables):
    fields = dict(num_key_value_heads=1, fp8=True, intermediate_size=256, memory_placement="beside")
    hybrid_with_every_option(**fields, initializer_range=0.02).save_pretrained(tmp_path)
    (model := hybrid_with_every_option(**fields)).save_pretrained(tmp_path / "new")
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOY)).save_pretrained(
        tmp_path / "draft"
    )
    drafts = dict(method="draft_model", model=tmp_path / "draft", num_speculative_tokens=2)
    rounds = standard_rounds(list(demo.read_text(None)))
    rounds = {name: rounds[name] for name in ("chunks", "hit", "batch")}
    options = dict(model=tmp_path, skip_tokenizer_init=True, speculative_config=drafts)
    variables = variables | dict(
        VLLM_ALLOW_INSECURE_SERIALIZATION=1, VLLM_CPU_OMP_THREADS_BIND="nobind"
    )
    results, _ = run_engine(
        tmp_path, variables, rounds, tmp_path / "new", tensor_parallel_size=2, **options
    )
    assert_follows(model, rounds, results, 0.05)  # a rounding may move a value to the next e4m3
    assert results["drafts"][1] > 0 and results["hit"]["cached"][0] > 0


def test_a_hybrid_with_gated_delta_nets_and_no_memory(tmp_path, variables):
    layers = ["linear_attention", "sliding_attention", "linear_attention"]
    model = tiny(torch.float32, vocab_size=256, layer_types=layers, memory_layers=[], **LINEAR)
    model.save_pretrained(tmp_path)
    rounds = standard_rounds(list(demo.read_text(None)))
    options = dict(model=tmp_path, skip_tokenizer_init=True, speculative_config=NGRAMS)
    results, _ = run_engine(tmp_path, variables, rounds, reloads=tmp_path, **options)
    assert_follows(model, rounds, results)
    assert_every_hit(results)
    assert results["drafts"][1] > 0


def check_qwen(tmp_path, variables, model, tolerance=2e-3, **options):
    """The prompts have few distinct tokens, so that n-grams recur and some drafts are accepted."""
    rounds = standard_rounds([x % 16 for x in demo.read_text(None)], crowded_tokens=40)
    options |= dict(model=tmp_path, skip_tokenizer_init=True, speculative_config=NGRAMS)
    options |= dict(enable_prefix_caching=True, max_num_batched_tokens=128, max_model_len=256)
    results, log = run_engine(tmp_path, variables | dict(SDM_OPS_GATED_DELTA=1), rounds, **options)
    assert_follows(model, rounds, results, tolerance)
    assert "the gated delta layers run on our ops" in log
    assert min(results["drafts"]) > 0 and results["hit"]["cached"][0] > 0


def test_qwen3_5_on_our_gated_delta_rule(tmp_path, variables):
    (model := stock_qwen("qwen3_5_text")).save_pretrained(tmp_path)
    check_qwen(tmp_path, variables, model)


def test_qwen3_next_on_our_gated_delta_rule(tmp_path, variables):
    """vLLM's own experts do not run on this CPU, so they are ours too."""
    sizes = dict(hidden_size=128, moe_intermediate_size=128, num_experts=2)
    save_with_fp8_experts(model := stock_qwen("qwen3_next", **sizes), tmp_path)
    check_qwen(tmp_path, variables, model, 0.05, quantization="sdm_fp8", dtype="bfloat16")


def test_real_weights_give_the_tokens_of_transformers(tmp_path, variables, smollm):
    text = AutoTokenizer.from_pretrained(smollm)(demo.read_text(None)[:9000].decode()).input_ids
    rounds = standard_rounds(text)
    results, _ = run_engine(tmp_path, variables, rounds, model=smollm, num_gpu_blocks_override=13)
    assert_follows(
        AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32), rounds, results
    )
    assert_every_hit(results, has_banks=False)
    assert results["pre-emption"]["preemptions"] > 0


def test_windows_and_softcaps(tmp_path, variables):
    options = dict(sliding_window=20, attn_logit_softcapping=1.0, query_pre_attn_scalar=4)
    config = transformers.Gemma2Config(**TOY, **options, initializer_range=0.1)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path)
    rounds = standard_rounds(list(demo.read_text(None)))
    results, _ = run_engine(tmp_path, variables, rounds, model=tmp_path, skip_tokenizer_init=True)
    assert_follows(model, rounds, results)


@pytest.mark.parametrize(
    "fields",
    [{}, dict(intermediate_size=192, num_key_value_heads=1)],
    ids=["whole blocks", "joined matrices that share a block"],
)
def test_a_checkpoint_that_we_saved_in_fp8_with_an_fp8_cache(tmp_path, variables, fields):
    config = transformers.LlamaConfig(**TOY | fields)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight_name, weight in model.named_parameters():  # so that a misplaced scale shows
        if weight_name.endswith((".up_proj.weight", ".v_proj.weight")):
            weight.data *= 2
    assert len(use_fp8_linear(model)) == 14
    model.eval().save_pretrained(tmp_path)
    rounds = standard_rounds(list(demo.read_text(None)))
    options = dict(quantization="sdm_fp8", kv_cache_dtype="fp8", dtype="bfloat16", reloads=tmp_path)
    variables = variables | dict(VLLM_RELOAD_MODE="direct")
    results, _ = run_engine(
        tmp_path, variables, rounds, model=tmp_path, skip_tokenizer_init=True, **options
    )
    assert_follows(model, rounds, results, 0.05)  # its cache is not rounded


@torch.no_grad()
def save_with_fp8_experts(model, folder):
    """As published checkpoints are. The model keeps the values that were stored."""
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.copy_(dequantize(*sdm_ops.fp8_quantize(weight, 128, pow2=True), weight.dtype))
    wide = [name for name, x in model.named_modules() if hasattr(x, "weight")]
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors")
    for key in [key for key in stored if ".experts." in key]:
        stored[key], stored[f"{key}_scale_inv"] = sdm_ops.fp8_quantize(stored[key], 128, pow2=True)
    save_file(stored, folder / "model.safetensors")
    model.config.quantization_config = transformers.FineGrainedFP8Config(
        modules_to_not_convert=wide
    )
    model.config.save_pretrained(folder)


# As its published configs have them. It also has a shared expert, and scales the routed ones.
DEEPSEEK = dict(topk_method="noaux_tc", scoring_func="sigmoid", first_k_dense_replace=0)


@pytest.mark.parametrize(("kind", "fields"), [("qwen3_moe", {}), ("deepseek_v3", DEEPSEEK)])
def test_a_block_scaled_mixture_of_experts(tmp_path, variables, kind, fields):
    config = EXPERT_MODELS[kind](num_hidden_layers=1, **fields)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    save_with_fp8_experts(model, tmp_path)
    rounds = {"batch": standard_rounds(list(demo.read_text(None)))["batch"]}
    options = dict(quantization="sdm_fp8", dtype="bfloat16", skip_tokenizer_init=True)
    results, log = run_engine(tmp_path, variables, rounds, model=tmp_path, **options)
    assert "stays vLLM's own" not in log and len(results["FP8 weights"]) == 2
    assert_follows(model, rounds, results, 0.05)


def save_dense_deepseek(folder, dtype):
    fields = dict(max_position_embeddings=512, first_k_dense_replace=2, initializer_range=0.1)
    config = EXPERT_MODELS["deepseek_v3"](**DEEPSEEK | fields)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder)
    return model.float()


def test_latent_attention_gives_the_tokens_of_transformers(tmp_path, variables):
    """Steps of over 128 tokens expand the keys, and the others use the latent cache as it is."""
    model, text = save_dense_deepseek(tmp_path, torch.float32), list(demo.read_text(None))
    rounds = {
        "chunks": dict(prompts=[text[:450]], new_tokens=3),
        "batch": dict(
            prompts=[text[500:505], text[:64] + text[600:730], text[800:960]], new_tokens=6
        ),
    }
    options = dict(max_model_len=512, max_num_batched_tokens=300, speculative_config=NGRAMS)
    options |= dict(model=tmp_path, skip_tokenizer_init=True)
    results, log = run_engine(tmp_path, variables, rounds, **options)
    assert_follows(model, rounds, results)
    assert results["batch"]["cached"] == [0, 64, 0] and "SDM_OPS MLA prefill" in log


def test_a_16_bit_mixture_of_experts_is_quantised_as_it_loads(tmp_path, variables):
    """The router has a size that FP8 could take, and the dense layer's width is one it cannot."""
    fields = dict(num_experts=16, mlp_only_layers=[1], intermediate_size=68, attention_bias=True)
    config = EXPERT_MODELS["qwen3_moe"](**fields)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path)
    rounds = {"batch": standard_rounds(list(demo.read_text(None)))["batch"]}
    options = dict(quantization="sdm_fp8", dtype="bfloat16", skip_tokenizer_init=True)
    results, _ = run_engine(tmp_path, variables, rounds, model=tmp_path, **options)
    names = sorted(name.removesuffix(".weight").split(".")[-1] for name in results["FP8 weights"])
    assert names == ["o_proj", "o_proj", "qkv_proj", "qkv_proj", "w13_weight", "w2_weight"]
    model.set_experts_implementation("sdm_ops")
    assert len(use_fp8_linear(model)) == 8
    assert_follows(model, rounds, results, 0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def complete(server, port, prompt):
    body = json.dumps(dict(prompt=prompt, max_tokens=8, temperature=0)).encode()
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        try:
            with direct.open(urllib.request.Request(url, body, headers), timeout=120) as response:
                return json.load(response)["choices"][0]["text"]
        except urllib.error.HTTPError:
            raise
        except OSError:
            assert server.poll() is None, "the server has ended"
            time.sleep(1)
    raise TimeoutError("the server did not start")


@pytest.fixture
def converted(smollm, tmp_path):
    source = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    hybrid = sdm_ops.models.add_memory(source, [9, 19, 29], dict(num_heads=4, slots_per_head=1024))
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    for part in (hybrid, tokenizer):
        part.save_pretrained(tmp_path)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
    expected = source.generate(ids, max_new_tokens=12)
    assert torch.equal(hybrid.generate(ids, max_new_tokens=12), expected)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded.generate(ids, max_new_tokens=12), expected)
    return tmp_path


@pytest.fixture
def tuned(tmp_path):
    return run_quick_start(tmp_path)


@pytest.mark.parametrize(
    ("name", "source"),
    [("tuned", "tuned"), ("converted", "smollm")],
    ids=["readme", "real_weights"],
)
def test_vllm_serve_answers_over_http(request, variables, name, source):
    """It gives the tokens that transformers gets from `source`."""
    folder, port, prompt = (
        request.getfixturevalue(name),
        free_port(),
        "The value of a name is bound",
    )
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 128"
    flags += f" --kv-cache-memory-bytes {2**28} --gpu-memory-utilization 0.1 --max-num-seqs 4"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags.split()]
    server = subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, start_new_session=True)
    try:
        got = complete(server, port, prompt)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    source = request.getfixturevalue(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert got == tokenizer.decode(expected, skip_special_tokens=True) != ""
    assert isinstance(model, sdm_ops.models.SDMHybridForCausalLM) == (name == "tuned")
