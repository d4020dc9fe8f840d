"""The demo's models, and saving one for transformers and vLLM."""

import dataclasses
from pathlib import Path

import torch

from ...hybrid.architecture import Architecture
from ...hybrid.language_model import LanguageModel

BYTES = 256
MAX_LENGTH = 4096  # that a saved model is served to


def small_hybrid(width: int, window: int, slots: int, entries: int) -> Architecture:
    """Three attention layers, and then a memory, over bytes."""
    memory = dict(num_heads=2, slots_per_head=slots, num_writes=entries, num_reads=entries)
    return Architecture(
        vocab_size=BYTES,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=width // 4,
        sliding_window=window,
        memory_layers=[3],
        memory=memory | dict(normalize_readings=True, output_gate=True),
    )


def save(model: LanguageModel, folder: Path) -> None:
    """With a tokenizer whose tokens are the bytes of UTF-8. It needs transformers."""
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    from ...models import SDMHybridConfig, SDMHybridForCausalLM

    fields = dataclasses.asdict(model.architecture)
    fields |= dict(max_position_embeddings=MAX_LENGTH, bos_token_id=None, eos_token_id=None)
    config = SDMHybridConfig(**fields)
    with torch.device("meta"):
        saved = SDMHybridForCausalLM(config)
    saved.load_state_dict(model.state_dict(), assign=True)
    saved.save_pretrained(folder)

    tokenizer = Tokenizer(BPE({f"<0x{i:02X}>": i for i in range(BYTES)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
