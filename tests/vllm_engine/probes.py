"""Tries parts of the plug-in without an engine: `python -m tests.vllm_engine.probes FOLDER`."""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from sdm_ops.vllm import plugin as vllm_plugin

FOLDER = Path(sys.argv[1])


def config_of(name, **options):
    common = dict(skip_tokenizer_init=True, dtype="float32", enforce_eager=True, max_model_len=64)
    arguments = EngineArgs(str(FOLDER / name), **common | options, gpu_memory_utilization=0.5)
    with mock.patch.object(type(current_platform), "get_device_total_memory", return_value=2**34):
        return arguments.create_engine_config()


def hybrid(prefix="", **options):
    one_rank = SimpleNamespace(world_size=1, rank_in_group=0)
    with (
        set_current_vllm_config(config := config_of("small", max_num_seqs=2, **options)),
        mock.patch.object(part("hybrid"), "get_tp_group", return_value=one_rank),
    ):
        return part("hybrid").HybridForVllm(vllm_config=config, prefix=prefix)


def load(name):
    hybrid().load_weights(load_file(FOLDER / name).items())


def head_dtype():
    model = hybrid(dtype="bfloat16", hf_overrides=dict(head_dtype="float32")).bfloat16()
    return str(model.compute_logits(torch.ones(1, 64, dtype=torch.bfloat16)).dtype)


def experts_method(**checkpoint):
    """Which method a Mixtral's experts get. vLLM's own need its kernels, so they are stand-ins."""
    fp8 = part("fp8")
    stored = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    config = fp8.BlockScaledConfig.from_config(stored | checkpoint)
    with (
        mock.patch.object(fp8, "UnquantizedFusedMoEMethod", return_value="unquantised"),
        mock.patch.object(fp8.Fp8Config, "get_quant_method", return_value="vLLM's own"),
    ):
        layer = mock.Mock(spec=fp8.RoutedExperts, moe_config=None)
        return config.get_quant_method(layer, "model.layers.1.block_sparse_moe.experts")


def metadata_takes_a_field():
    """As vLLM's chunked local attention adds one, for Llama 4."""
    attention = part("attention")
    given = SimpleNamespace(**dict.fromkeys(attention._FIELDS, 7))
    built = attention.PassThroughBuilder.build(None, 0, given)
    built.another = 1
    return built.num_reqs + built.another


def batch_invariant(start):
    with mock.patch.object(envs, "VLLM_BATCH_INVARIANT", True):
        start()


def sinks_and_scales(causal):
    """The largest error, on values that e4m3 holds exactly once they are scaled."""
    from sdm_ops.vllm.parts.attention import PagedImpl

    q, sinks = torch.randn(5, 2, 8), torch.tensor([1.0, -1.0])
    k, v = (torch.randn(5, 1, 8).to(torch.float8_e4m3fn).float() * scale for scale in (0.5, 4096))
    layer = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(4096.0))
    impl = PagedImpl(2, 8, 0.3, 1, kv_cache_dtype="fp8", sinks=sinks)
    cache = torch.zeros(2, 1, 16, 16, dtype=torch.uint8)
    impl.do_kv_cache_update(layer, k, v, cache, torch.arange(16, 21))
    batch = SimpleNamespace(
        num_actual_tokens=5, num_reqs=1, max_query_len=5, causal=causal, seq_lens=torch.tensor([5]),
        block_table_tensor=torch.tensor([[1]]), query_start_loc=torch.tensor([0, 5]),
    )  # fmt: skip
    got = impl.forward(layer, q, k, v, cache, batch, torch.empty_like(q))
    scores = 0.3 * q.transpose(0, 1) @ k[:, 0].T + torch.ones(5, 5).tril(0 if causal else 5).log()
    weights = torch.cat([scores, sinks.view(2, 1, 1).expand(2, 5, 1)], -1).softmax(-1)
    return float((got - (weights[..., :5] @ v[:, 0]).transpose(0, 1)).abs().max() / 4096)


def lone_prompt(*snapshots):
    """How far its fixed pieces are from the usual ones, in the readings and in the banks."""
    from sdm_ops.vllm.ledger import PoolSize

    model, cpu = hybrid(), torch.device("cpu")
    model.load_weights(load_file(FOLDER / "small" / "model.safetensors").items())
    prompt = part("pieces").Prompt(0, 0, 21, [part("messages").Snapshot(x, 1) for x in snapshots])
    layer, results = model.shared.layers[0], []
    tokens, _ = layer.mixer.project_in(torch.randn(1, 32, 64))
    fixed = part("lone_prompt").LonePrompt(16, cpu).pieces(prompt, 32)
    for pieces in (fixed, part("pieces").cut_prompts([prompt], 32, cpu)):
        model.shared.allocate(PoolSize(2, 4096, 0, 0), cpu)
        y = torch.full_like(tokens.v, torch.nan)
        for piece in pieces:
            layer._prefill(y, tokens, piece)
        results.append(torch.cat([y.flatten(), layer.pool.to_dense(layer.mixer._bank()).flatten()]))
    return float((results[0] - results[1]).abs().max() / y.abs().max())


def on_another_release():
    with mock.patch("importlib.metadata.version", return_value="0.99.0"):
        with mock.patch.object(vllm_plugin, "_register_hybrid", side_effect=ImportError):
            vllm_plugin.register()  # which must not stop vLLM from starting
        importlib.reload(sys.modules["sdm_ops.vllm.parts"])


def part(name):
    return importlib.import_module(f"sdm_ops.vllm.parts.{name}")


def with_drafts(method):
    config = config_of("small")
    config.speculative_config = SimpleNamespace(method=method, enable_adaptive_verification=False)
    return config


OTHER_BLOCKS = dict(quant_method="fp8", weight_block_size=[1, 64])
PROBES = {
    "own scheduler": lambda: config_of("small", scheduler_cls="their.Scheduler"),
    "pipeline parallel": lambda: config_of("small", pipeline_parallel_size=2),
    "drafts": lambda: part("limits").verify_and_update(with_drafts("eagle")),
    "as a draft": lambda: hybrid(prefix="draft_model"),
    "bank bytes": lambda: config_of("small", additional_config=dict(sdm_bank_bytes="1G")),
    "no bank fits": lambda: config_of("huge"),
    "capped": lambda: config_of("large", max_num_seqs=256).scheduler_config.max_num_seqs,
    **{name: lambda name=name: load(name) for name in ("missing", "misshapen", "extra")},
    "other blocks": lambda: part("fp8").BlockScaledConfig.from_config(OTHER_BLOCKS),
    "alibi": lambda: part("attention").PagedImpl(2, 8, 1.0, alibi_slopes=[1.0, 2.0]),
    "sinks and scales": lambda: max(
        map(sinks_and_scales, (True, *torch.tensor([[True], [False]])))
    ),
    "lone prompt": lambda: [lone_prompt(), *map(lone_prompt, (5, 16, 21))],
    "wide experts": lambda: experts_method(modules_to_not_convert=["model.layers.1.mlp.experts"]),
    "4-bit experts": lambda: experts_method(store_dtype="mxfp4"),
    "metadata": metadata_takes_a_field,
    "16 bits as fp8": lambda: isinstance(part("on_load").OnLoadConfig(), part("fp8").Fp8Config),
    "head dtype": head_dtype,
    "e5m2": lambda: hybrid(kv_cache_dtype="fp8_e5m2"),
    "offloading": lambda: config_of("small", offload_group_size=2),
    "invariant hybrid": lambda: batch_invariant(lambda: config_of("small")),
    "invariant fp8": lambda: batch_invariant(part("on_load").OnLoadConfig),
    "other release": on_another_release,
}

if __name__ == "__main__":
    load_general_plugins()
    heavy = ("sdm_ops.vllm.parts.", "sdm_ops.models", "sdm_ops.tools", "cuda.core")
    outcomes = {"imported": [name for name in sys.modules if name.startswith(heavy)]}
    for name, probe in PROBES.items():
        try:
            outcomes[name] = probe()
        except Exception as error:
            outcomes[name] = str(error)
    (FOLDER / "outcomes.json").write_text(json.dumps(outcomes, default=lambda _: "no refusal"))
