"""Asks a saved model the prompts of task.py. Only this part of the command needs transformers."""

import inspect
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ...memory.layer import SparseDeltaMemory
from ...models import SDMHybridForCausalLM
from .task import Prompt, Task


def load(folder: Path) -> tuple[Any, Task]:
    """It runs no code from the folder."""
    if not (folder / "config.json").is_file():
        raise ValueError(f"expected a saved model, but {folder} has no config.json")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    if len(set(encode("The code is 1234."))) < 2:
        raise ValueError(f"expected a tokenizer in {folder}: save the model's there too")
    start = [x for x in tokenizer("The").input_ids[:1] if x == tokenizer.bos_token_id]
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
    for memory in _memories(model).values():
        memory.track_statistics = True
    return model.to(device).eval(), Task(encode, start)


def _memories(model: Any) -> dict[int, SparseDeltaMemory]:
    """By the index of their layer."""
    layers = model.model.layers if isinstance(model, SDMHybridForCausalLM) else []
    return {i: layer.memory for i, layer in enumerate(layers) if layer.memory is not None}


@torch.no_grad()
def _right_answers(model: Any, prompt: Prompt) -> list[bool]:
    """An answer is right if each of its tokens is the model's first choice."""
    tokens = torch.tensor([prompt.tokens], device=model.device)
    count = len(prompt.tokens) - prompt.answers[0].start + 1
    can_spare = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": count} if can_spare else {}
    chosen = model(tokens, use_cache=False, **options).logits[0, -count:-1].argmax(-1).tolist()
    predicted = prompt.tokens[: -len(chosen)] + chosen
    return [predicted[answer] == prompt.tokens[answer] for answer in prompt.answers]


def measure(model: Any, prompts: list[Prompt], progress: Any) -> dict[str, Any]:
    """`recall` is None if a prompt is longer than the model's config allows."""
    longest = max(len(prompt.tokens) for prompt in prompts)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and 0 < limit < longest:
        progress.update(len(prompts))
        return dict(tokens=longest, questions=0, recall=None, written={})
    right: list[bool] = []
    written: dict[int, list[float]] = {}
    for prompt in prompts:
        right += _right_answers(model, prompt)
        for index, memory in _memories(model).items():
            assert memory.statistics is not None
            written.setdefault(index, []).append(memory.statistics.slots_written.mean().item())
        progress.update()
    means = {f"layer {index}": fmean(shares) for index, shares in written.items()}
    return dict(tokens=longest, questions=len(right), recall=fmean(right), written=means)
