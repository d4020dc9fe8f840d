"""`SDMHybridConfig`. vLLM reads it at every start, so it imports none of transformers' models."""

import dataclasses
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.configuration_utils import PreTrainedConfig

from .architecture import Architecture, bad_field


@strict
class SDMHybridConfig(PreTrainedConfig):
    """The shape of a hybrid of grouped-query attention and sparse delta memory.

    The fields that Mistral's or Llama's config has mean the same here. `hidden_act` must be "silu",
    `attention_dropout` 0 and the RoPE type "default".

    Args:
        sliding_window: The keys that a token sees, its own included. `None` is full attention.
        memory_layers: The indices of the layers that have a memory in place of attention. The
            default is every fourth.
        memory: The fields of `MemoryConfig`, but for `dim`, which is `hidden_size`.
        fp8: Whether the feed-forward layers multiply in FP8. Checkpoints keep their wide weights.
        pool_dtype: That of the banks while serving: "bfloat16", "float16" or "float32". The model's
            dtype is the default, and is also taken where it is the wider.

    Raises:
        ValueError: For a field out of range, which the message names.

    Example:
        >>> SDMHybridConfig(num_hidden_layers=8, memory={"slots_per_head": 4096}).memory_layers
        [3, 7]
    """

    model_type = "sdm_hybrid"
    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012

    vocab_size: int = 32000
    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    sliding_window: int | None = 1024
    memory_layers: list[int] | tuple[int, ...] | range | None = None
    memory: dict | None = None
    fp8: bool = False
    pool_dtype: str | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 32768
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    tie_word_embeddings: bool = False
    rope_parameters: dict | None = None
    attention_bias: bool = False
    attention_dropout: float | int = 0.0
    mlp_bias: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if self.head_dim is None:
            self.head_dim = self.hidden_size // max(self.num_attention_heads, 1)
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.memory_layers is None:
            self.memory_layers = range(3, self.num_hidden_layers, 4)
        self.memory_layers = list(self.memory_layers)
        self.memory = dict(self.memory or {})
        super().__post_init__(**kwargs)
        self.architecture()

    def architecture(self) -> Architecture:
        """Checks the fields as they now stand."""
        rope = self.rope_parameters or {}
        if self.hidden_act != "silu":
            raise bad_field("hidden_act", "to be 'silu'", self.hidden_act)
        if self.attention_dropout:
            raise bad_field("attention_dropout", "to be 0", self.attention_dropout)
        if rope.get("rope_type") != "default" or rope.get("partial_rotary_factor", 1) != 1:
            raise bad_field("rope_parameters", "of the default type, over whole heads", rope)
        names = {field.name for field in dataclasses.fields(Architecture)} - {"rope_theta"}
        fields = {name: getattr(self, name) for name in names}
        return Architecture(**fields, rope_theta=rope["rope_theta"])
