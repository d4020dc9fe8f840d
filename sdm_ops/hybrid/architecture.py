"""The numbers that define a hybrid model, and their checks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..attention.inputs import MAX_VALUE_SIZE
from ..gemm.inputs import ROW_MULTIPLE
from ..memory import inputs as memory_inputs
from ..memory.config import MemoryConfig
from ..runtime.checks import error_message

POOL_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim",
)  # fmt: skip


def bad_field(name: str, expected: str, got: object) -> ValueError:
    return ValueError(error_message("SDMHybridConfig", name, expected, repr(got)))


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The fields are those of `SDMHybridConfig`, which describes them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    sliding_window: int | None
    memory_layers: Sequence[int]
    memory: Mapping[str, Any]
    fp8: bool = False
    pool_dtype: str | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        for name in _SIZES:
            self._require(name, _is_count(getattr(self, name)), "to be a positive integer")
        heads, window, layers = self.num_attention_heads, self.sliding_window, self.memory_layers
        divides = heads % self.num_key_value_heads == 0
        self._require("num_key_value_heads", divides, f"to divide num_attention_heads={heads}")
        fits = self.head_dim % 8 == 0 and self.head_dim <= MAX_VALUE_SIZE
        self._require("head_dim", fits, f"to be a multiple of 8, up to {MAX_VALUE_SIZE}")
        self._require("sliding_window", window is None or _is_count(window), "positive or None")
        exist = all(type(i) is int and 0 <= i < self.num_hidden_layers for i in layers)
        expected = f"to be distinct indices from 0 to {self.num_hidden_layers - 1}"
        self._require("memory_layers", exist and len(set(layers)) == len(layers), expected)
        for name in ("hidden_size", "intermediate_size") if self.fp8 else ():
            fits = getattr(self, name) % ROW_MULTIPLE == 0
            self._require(name, fits, f"to be a multiple of {ROW_MULTIPLE} with fp8")
        known = self.pool_dtype in (None, *POOL_DTYPES)
        self._require("pool_dtype", known, f"to be None or among {list(POOL_DTYPES)}")
        for name in ("rms_norm_eps", "rope_theta"):
            self._require(name, getattr(self, name) > 0, "to be positive")
        self._check_memory()

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise bad_field(name, expected, getattr(self, name))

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

    def memory_config(self) -> MemoryConfig:
        return MemoryConfig(self.hidden_size, **self.memory)

    def pool_dtype_for(self, activations: torch.dtype) -> torch.dtype:
        """`pool_dtype`, unless it would be narrower than the activations."""
        wanted = POOL_DTYPES[self.pool_dtype] if self.pool_dtype else activations
        return wanted if wanted in memory_inputs.POOL_DTYPES[activations] else activations
