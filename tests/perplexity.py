"""What FP8 layers do to a real model. Run as `python -m tests.perplexity`."""

import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sdm_ops.tools.demo import read_text
from sdm_ops.transformers import use_fp8_linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def perplexity(model, tokenizer, windows=32, length=1024):
    """On the start of the Python manual."""
    text = read_text(None).decode()[: 8 * windows * length]
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0, : windows * length]
    losses = [model(window, labels=window).loss for window in ids.view(windows, 1, length)]
    return math.exp(sum(losses) / windows)


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    print(f"float32: {perplexity(model, tokenizer):.3f}")
    use_fp8_linear(model, skip=["lm_head", "q_proj", "k_proj", "v_proj", "o_proj"])
    print(f"FP8 feed-forward layers: {perplexity(model, tokenizer):.3f}")
    use_fp8_linear(model)
    print(f"FP8 attention projections too: {perplexity(model, tokenizer):.3f}")
