"""The fields that define a hybrid model, and their checks."""

import dataclasses
from typing import Any

import torch

from ..attention.inputs import MAX_VALUE_SIZE
from ..delta.layer import Sizes
from ..gemm.inputs import ROW_MULTIPLE
from ..memory.config import MemoryConfig
from ..runtime.checks import error_message
from . import rope

POOL_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")
PLACEMENTS = ("replace", "beside")
# The field for each of a gated delta net's sizes.
DELTA_FIELDS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim",
)  # fmt: skip


def bad_field(name: str, expected: str, got: object) -> ValueError:
    return ValueError(error_message("SDMHybridConfig", name, expected, repr(got)))


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


@dataclasses.dataclass(kw_only=True)
class Architecture:
    """Everything that decides what a model computes. `SDMHybridConfig` inherits these fields.

    A field without a comment means what it means in Llama's config. A field whose type is `Any`
    may be given as None, and is then filled in from the others.
    """

    vocab_size: int = 32000
    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    num_key_value_heads: Any = None
    head_dim: Any = None
    sliding_window: int | None = 1024  # the keys that a token sees, its own included
    layer_types: list[str] | tuple[str, ...] | None = None  # None gives each layer that window
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys
    # The sizes of the "linear_attention" layers, which are gated delta nets, as in Qwen3-Next.
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    memory_layers: Any = None  # the layers with a memory; every fourth
    memory_placement: str = "replace"  # whether it replaces the layer's mixer, or stands "beside"
    memory: Any = None  # a dict of the fields of MemoryConfig, without `dim`
    fp8: bool = False  # whether the feed-forward layers multiply in FP8
    pool_dtype: str | None = None  # of the banks while serving; None is float32
    rms_norm_eps: float = 1e-6
    rope_parameters: Any = None
    max_position_embeddings: int = 32768
    hidden_act: str = "silu"
    attention_bias: bool = False
    attention_dropout: float | int = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        self._fill_in_defaults()
        self.rope_parameters = rope.DEFAULTS | (self.rope_parameters or {})
        self._check_sizes()
        self._check_layers()
        self._check_options()
        self._check_memory()

    def memory_config(self) -> MemoryConfig:
        return MemoryConfig(self.hidden_size, **self.memory)

    def window_of(self, layer: int) -> int | None:
        """None is full attention."""
        is_full = self.layer_types is not None and self.layer_types[layer] == "full_attention"
        return None if is_full else self.sliding_window

    def windows(self) -> list[int | None]:
        """The distinct windows of the layers."""
        linear = self.linear_layers()
        return list(
            {self.window_of(i): i for i in range(self.num_hidden_layers) if i not in linear}
        )

    def delta_sizes(self) -> Sizes:
        return Sizes(**{size: getattr(self, name) for size, name in DELTA_FIELDS.items()})

    def replaced_layers(self) -> list[int]:
        """Those whose only mixer is a memory."""
        return self.memory_layers if self.memory_placement == "replace" else []

    def linear_layers(self) -> list[int]:
        """Those with a gated delta net."""
        listed = [i for i, name in enumerate(self.layer_types or ()) if name == "linear_attention"]
        return [i for i in listed if i not in self.replaced_layers()]

    def attention_layers(self) -> list[int]:
        others = self.replaced_layers() + self.linear_layers()
        return [i for i in range(self.num_hidden_layers) if i not in others]

    def _fill_in_defaults(self) -> None:
        if self.head_dim is None:
            self.head_dim = self.hidden_size // max(self.num_attention_heads, 1)
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.memory_layers is None:
            self.memory_layers = range(3, self.num_hidden_layers, 4)
        if self.layer_types is not None:
            self.layer_types = list(self.layer_types)
        is_sequence = isinstance(self.memory_layers, list | tuple | range)
        self._require("memory_layers", is_sequence, "to be a list")
        self._require("memory", isinstance(self.memory, dict | None), "to be a dict")
        self.memory_layers, self.memory = list(self.memory_layers), dict(self.memory or {})

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise bad_field(name, expected, getattr(self, name))

    def _check_sizes(self) -> None:
        for name in _SIZES:
            self._require(name, _is_count(getattr(self, name)), "to be a positive integer")
        heads = self.num_attention_heads
        divides = heads % self.num_key_value_heads == 0
        self._require("num_key_value_heads", divides, f"to divide num_attention_heads={heads}")
        fits = self.head_dim % 8 == 0 and self.head_dim <= MAX_VALUE_SIZE
        self._require("head_dim", fits, f"to be a multiple of 8, up to {MAX_VALUE_SIZE}")
        for name in ("hidden_size", "intermediate_size") if self.fp8 else ():
            fits = getattr(self, name) % ROW_MULTIPLE == 0
            self._require(name, fits, f"to be a multiple of {ROW_MULTIPLE} with fp8")
        for size, expected in self.delta_sizes().unmet_expectations().items():
            self._require(DELTA_FIELDS[size], False, expected)

    def _check_layers(self) -> None:
        count, window, memories = self.num_hidden_layers, self.sliding_window, self.memory_layers
        self._require("sliding_window", window is None or _is_count(window), "positive or None")
        exist = all(type(i) is int and 0 <= i < count for i in memories)
        expected = f"to be distinct indices from 0 to {count - 1}"
        self._require("memory_layers", exist and len(set(memories)) == len(memories), expected)
        known = self.memory_placement in PLACEMENTS
        self._require("memory_placement", known, f"to be among {PLACEMENTS}")
        if (types := self.layer_types) is not None:
            known = len(types) == count and set(types) <= set(LAYER_TYPES)
            self._require("layer_types", known, f"to list {count} names from {LAYER_TYPES}")
            has_window = window is not None or "sliding_attention" not in types
            self._require("sliding_window", has_window, "for the sliding layers of layer_types")

    def _check_options(self) -> None:
        known = self.pool_dtype in (None, *POOL_DTYPES)
        self._require("pool_dtype", known, f"to be None or among {list(POOL_DTYPES)}")
        self._require("rms_norm_eps", self.rms_norm_eps > 0, "to be positive")
        self._require("hidden_act", self.hidden_act == "silu", "to be 'silu'")
        self._require("attention_dropout", not self.attention_dropout, "to be 0")
        if expected := rope.unmet_expectation(self.rope_parameters):
            raise bad_field("rope_parameters", expected, self.rope_parameters)

    def _check_memory(self) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(MemoryConfig)[1:]}
        for name, value in self.memory.items():
            if name not in defaults:
                raise bad_field("the keys of memory", f"among {list(defaults)}", name)
            kind = type(defaults[name])
            kinds = {float: (float, int), tuple: (tuple, list), type(None): (kind, tuple, list)}
            if type(value) not in kinds.get(kind, (kind,)):
                raise bad_field(f"memory[{name!r}]", f"like its default, {defaults[name]}", value)
        try:
            self.memory_config()
        except ValueError as error:
            raise ValueError(
                f"SDMHybridConfig: in memory, whose dim is hidden_size: {error}"
            ) from None
