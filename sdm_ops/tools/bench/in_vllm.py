"""Times whole requests in vLLM: `python -m sdm_ops.tools.bench.in_vllm ENGINE`, on a GPU.

Weights and prompts are random. Each figure is the median of several rounds, after one to warm up.
"""

import dataclasses
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig
from vllm import LLM, SamplingParams

from ...models import SDMHybridConfig, SDMHybridForCausalLM
from .model import ARCHITECTURE

CONTEXT, BATCH, NEW_TOKENS, ROUNDS = 8192, 16, 128, 3
_SUFFIX = 128  # that a prompt adds to a cached prefix
_VOCABULARY = ARCHITECTURE.vocab_size
_OPTIONS = dict(
    skip_tokenizer_init=True,
    max_model_len=CONTEXT + 2 * NEW_TOKENS,
    max_num_seqs=BATCH,
    max_num_batched_tokens=CONTEXT,
)


def start_hybrid(folder: str, **options: Any) -> LLM:
    """The bench's 1.4B model, on our attention."""
    with torch.device("cuda"):
        model = SDMHybridForCausalLM(SDMHybridConfig(**dataclasses.asdict(ARCHITECTURE)))
    model.to(torch.bfloat16).save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return LLM(folder, **_OPTIONS | options)


def start_llama(backend: str, folder: str, **options: Any) -> LLM:
    """A billion parameters, with 16 query heads and 4 KV heads of 128."""
    sizes = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    heads = dict(num_attention_heads=16, num_key_value_heads=4)
    config = LlamaConfig(**sizes, **heads, max_position_embeddings=2 * CONTEXT, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    return LLM(folder, load_format="dummy", **_OPTIONS | dict(attention_backend=backend) | options)


def _prompts(count: int, length: int) -> list[list[int]]:
    return torch.randint(_VOCABULARY, (count, length)).tolist()


def _seconds(llm: LLM, prompts: list[list[int]], new_tokens: int = 1) -> float:
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    began = time.perf_counter()
    llm.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)
    return time.perf_counter() - began


def _after_a_hit(llm: LLM, length: int) -> float:
    (prompt,), (suffix,) = _prompts(1, length - _SUFFIX + 1), _prompts(1, _SUFFIX)
    _seconds(llm, [prompt])
    return _seconds(llm, [prompt[:-1] + suffix])


def _decode_rate(llm: LLM, count: int) -> float:
    """From the steps in which all the requests decode."""
    engine, sampling = (
        llm.llm_engine,
        SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True),
    )
    for i, prompt in enumerate(_prompts(count, CONTEXT)):
        engine.add_request(f"{time.time()} {i}", {"prompt_token_ids": prompt}, sampling)
    ends = []
    while engine.has_unfinished_requests():
        if len(engine.step()) == count:
            ends.append(time.perf_counter())
    return count * (len(ends) - 1) / (ends[-1] - ends[0])


def measure(llm: LLM) -> dict[str, float]:
    figures: dict[str, Callable[[], float]] = {
        "ms to first token, 1024": lambda: 1e3 * _seconds(llm, _prompts(1, 1024)),
        "ms to first token, 8192": lambda: 1e3 * _seconds(llm, _prompts(1, CONTEXT)),
        "ms to first token, 8192 with a hit": lambda: 1e3 * _after_a_hit(llm, CONTEXT),
        "prefill tokens/s": lambda: BATCH * CONTEXT / _seconds(llm, _prompts(BATCH, CONTEXT)),
        "decode tokens/s, 1": partial(_decode_rate, llm, 1),
        "decode tokens/s, 16": partial(_decode_rate, llm, BATCH),
    }
    return {
        name: statistics.median([figure() for _ in range(1 + ROUNDS)][1:])
        for name, figure in figures.items()
    }


ENGINES: dict[str, Callable[..., LLM]] = {
    "hybrid": start_hybrid,
    "llama": partial(start_llama, "CUSTOM"),
    "llama-triton": partial(start_llama, "TRITON_ATTN"),
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(measure(ENGINES[sys.argv[1]](temporary)), indent=1))
