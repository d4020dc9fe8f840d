"""How much a request's state takes, and how many requests vLLM then runs at once.

`python -m sdm_ops.tools.bench.capacity FILE`, on a GPU. What a model writes depends on what it has
learnt, so this first trains one briefly, on the Python source of PyTorch and the standard library.
"""

import dataclasses
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...hybrid.architecture import Architecture
from ...hybrid.kinds.memory import Banks
from ...hybrid.language_model import LanguageModel
from ...models import SDMHybridCache, SDMHybridConfig, SDMHybridForCausalLM
from ..demo.train import Recipe, random_windows, train
from .corpus import read_corpus
from .memory_layer import HEADS16

_WINDOW = 128
# The layers of the 1.5B model in the memory's paper, with a smaller vocabulary.
ARCHITECTURE = Architecture(
    vocab_size=32768,
    hidden_size=HEADS16.dim,
    intermediate_size=5120,
    num_hidden_layers=21,
    num_attention_heads=15,
    num_key_value_heads=15,
    head_dim=128,
    sliding_window=_WINDOW,
    memory_layers=list(range(3, 21, 4)),
    memory={name: x for name, x in dataclasses.asdict(HEADS16).items() if name != "dim"},
)
RECIPE = Recipe(ARCHITECTURE, batch=4, length=2048, steps=400, learning_rate=6e-4)
PROMPT, LENGTHS = 8192, [2**n for n in range(8, 18)]
_MAX_PROMPTS, _NEW_TOKENS = 600, 1024
_ROOM = 0.92 * 81559 * 2**20  # vLLM's default share of an 80 GB H100, on any card that has as much
_STEADY_STEPS = 30  # with no admission, after which the engine counts as full
_GROUPED_HEADS = 3  # of keys, in the transformer that the chart compares


def sizes() -> dict[str, int]:
    """In bytes, by arithmetic: parts of one request's state, with float32 banks and 16-bit keys."""
    model, layers = ARCHITECTURE, len(ARCHITECTURE.memory_layers)
    slots = layers * HEADS16.num_heads * HEADS16.slots_per_head
    key_and_value = 2 * model.head_dim * 2
    keys = (model.num_hidden_layers - layers) * model.num_key_value_heads * _WINDOW
    return {
        "full banks": slots * (HEADS16.dim // HEADS16.num_heads * 4 + 4),
        "maps": slots * 4,
        "windows": keys * key_and_value,
        "a transformer's token": model.num_hidden_layers * _GROUPED_HEADS * key_and_value,
    }


def _for_serving(model: LanguageModel) -> SDMHybridForCausalLM:
    fields = dataclasses.asdict(ARCHITECTURE) | dict(max_position_embeddings=LENGTHS[-1])
    with torch.device("meta"):
        served = SDMHybridForCausalLM(SDMHybridConfig(**fields))
    weights = {name: x.bfloat16() for name, x in model.state_dict().items()}
    served.load_state_dict(weights, assign=True)
    return served.eval()


@torch.no_grad()
def written_shares(model: SDMHybridForCausalLM, tokens: Tensor) -> dict[int, float]:
    """The share of all its banks' slots that one request holds, by its length."""
    cache, shares = SDMHybridCache(), {}
    for length in LENGTHS:
        for part in tokens[None, cache.get_seq_length() : length].split(PROMPT, 1):
            model(part, past_key_values=cache, logits_to_keep=1)
        pools = [state.pool for state in cache.states if isinstance(state, Banks)]
        shares[length] = statistics.mean(int(x.used) / x.shape[:3].numel() for x in pools)
    return shares


def prepare(folder: Path) -> dict[str, Any]:
    """Saves the model before and after training, and held-out prompts."""
    torch.manual_seed(0)
    corpus = read_corpus(ARCHITECTURE.vocab_size).cuda()
    held_out = min(_MAX_PROMPTS, len(corpus) // 2 // PROMPT) * PROMPT
    text, noise = (
        corpus[-held_out:],
        torch.randint_like(corpus[-held_out:], ARCHITECTURE.vocab_size),
    )
    with torch.device("cuda"):
        model = LanguageModel(ARCHITECTURE)
    record: dict[str, Any] = {}

    def keep(name: str, tokens: Tensor) -> None:
        (served := _for_serving(model)).save_pretrained(folder / name)
        torch.save(tokens.view(-1, PROMPT).cpu(), folder / name / "prompts.pt")
        record[name] = {"written": written_shares(served, tokens)}

    keep("random", noise)
    losses = list(train(model, partial(random_windows, corpus[:-held_out], RECIPE), RECIPE))
    keep("trained", text)
    record["trained"]["loss"] = float(torch.stack(losses[-20:]).mean())
    return record


def _fill(llm: Any, prompts: list[list[int]]) -> dict[str, float]:
    """Offers more requests than fit, and looks once no more are admitted."""
    from vllm import SamplingParams

    engine, scheduler = llm.llm_engine, llm.llm_engine.engine_core.engine_core.scheduler
    sampling = SamplingParams(max_tokens=_NEW_TOKENS, ignore_eos=True, seed=0)
    names = [f"request {i}" for i in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
    most = steady = 0
    while steady < _STEADY_STEPS:
        decoding = len(engine.step())
        most, steady = max(most, decoding), 0 if decoding > most else steady + 1
    ledger, running = scheduler.ledger, scheduler.running
    slots = statistics.mean(ledger.requests[x.request_id].used for x in running)
    groups = scheduler.kv_cache_config.kv_cache_groups
    blocks = [scheduler.kv_cache_manager.get_blocks(x.request_id).blocks for x in running]
    page_bytes = statistics.mean(
        sum(
            group.page_size_bytes * sum(not x.is_null for x in of_group)
            for group, of_group in pairs
        )
        for pairs in (zip(groups, each, strict=True) for each in blocks)
    )
    found = {
        "offered": len(prompts),
        "running": most,
        "written": slots / ledger.size.slots_per_row,
        "page_bytes": page_bytes,
        "banks in use": len(running) * slots / ledger.size.capacity,
    }
    engine.abort_request(names)
    llm.reset_prefix_cache(reset_running_requests=True)
    return found


def serve(folder: Path, pool_dtype: str) -> dict[str, dict[str, float]]:
    """One engine, on each set of weights in turn."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its scheduler can be read
    from vllm import LLM
    from vllm.platforms import current_platform

    options: Any = dict(skip_tokenizer_init=True, max_model_len=PROMPT + _NEW_TOKENS)
    options["gpu_memory_utilization"] = _ROOM / current_platform.get_device_total_memory()
    llm = LLM(str(folder / "trained"), hf_overrides=dict(pool_dtype=pool_dtype), **options)
    results = {}
    for name in ("trained", "random"):
        llm.collective_rpc("reload_weights", kwargs=dict(weights_path=str(folder / name)))
        results[name] = _fill(llm, torch.load(folder / name / "prompts.pt").tolist())
    return results


def _in_a_new_process(function: Any, *arguments: Any) -> Any:
    """So that each stage has the whole card."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main(path: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        record = _in_a_new_process(prepare, Path(temporary))
        for dtype in ("float32", "bfloat16"):
            for name, found in _in_a_new_process(serve, Path(temporary), dtype).items():
                record[name][dtype] = found
    record = {"card": torch.cuda.get_device_name(), "sizes": sizes(), **record}
    path.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
