"""A hybrid small enough for the CPU ops, whose every layer moves the logits."""

import torch

from sdm_ops.models import SDMHybridConfig, SDMHybridForCausalLM

MEMORY = dict(num_heads=2, slots_per_head=64, num_writes=4, num_reads=4, output_gate=True)
FIELDS = dict(
    vocab_size=50, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, sliding_window=5, memory_layers=[1], memory=MEMORY, pad_token_id=0,
    eos_token_id=None, initializer_range=0.1,
)  # fmt: skip


def tiny(dtype=torch.float64, **fields):
    torch.manual_seed(0)
    return SDMHybridForCausalLM(SDMHybridConfig(**FIELDS | fields)).to(dtype).eval()


LINEAR = dict(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16,
    linear_value_head_dim=32,
)  # fmt: skip


def of_every_kind(dtype=torch.float64, **fields):
    """With a gated delta net after the other layers."""
    attention = "sliding_attention" if (FIELDS | fields)["sliding_window"] else "full_attention"
    layers = dict(num_hidden_layers=4, layer_types=[attention] * 3 + ["linear_attention"])
    return tiny(dtype, **LINEAR | layers | fields)


def tokens(*shape, seed=0):
    return torch.randint(1, 50, shape, generator=torch.Generator().manual_seed(seed))


def cache_of(outputs):
    return outputs.cache if "cache" in list(outputs.keys()) else outputs.past_key_values
