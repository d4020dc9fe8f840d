"""The hybrid language model: three sliding-window attention layers to each memory layer."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdm_ops import (
    FP8Linear,
    MemoryConfig,
    SparseDeltaMemory,
    append_kv,
    fp8_quantize,
    paged_attention,
)

PAGE = 16  # keys in a page of the cache
State = tuple[Tensor, ...]  # what one layer holds for all requests


@dataclasses.dataclass
class Config:
    memory: MemoryConfig  # whose `dim` is the model's
    layers: int
    heads: int
    window: int  # the keys that a token sees, its own included
    hidden: int
    vocabulary: int = 256


class Batch(NamedTuple):
    """Where B requests of T new tokens stand. All layers share it."""

    rows: Tensor  # [B], in the memory pools; -1 for padding
    page_table: Tensor  # [B, pages]
    seq_lens: Tensor  # [B], the new tokens included; 0 for padding
    cu_seqlens: Tensor  # [B + 1]
    slots: Tensor  # [B * T], in the caches; -1 for padding
    positions: Tensor  # [B, T]


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary position embedding of `x [B, T, heads, D]`."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 1e4 ** (-torch.arange(half, device=x.device) / half)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        dim, self.heads, self.window = config.memory.dim, config.heads, config.window
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)

    def _project(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qk, v = self.qkv(x).unflatten(-1, (3 * self.heads, -1)).split(2 * self.heads, -2)
        q, k = _rotate(qk, positions).chunk(2, -2)
        return q, k, v

    def forward(self, x: Tensor) -> Tensor:
        positions = torch.arange(x.shape[1], device=x.device)
        age = positions[:, None] - positions
        q, k, v = (t.transpose(1, 2) for t in self._project(x, positions))
        y = F.scaled_dot_product_attention(q, k, v, (age >= 0) & (age < self.window))
        return self.out(y.transpose(1, 2).flatten(2))

    def step(self, x: Tensor, state: State, batch: Batch) -> Tensor:
        k_cache, v_cache = state
        q, k, v = (t.flatten(0, 1) for t in self._project(x, batch.positions))
        append_kv(k_cache, v_cache, k, v, batch.slots)
        y, _ = paged_attention(
            *(q, k_cache, v_cache, batch.page_table, batch.seq_lens),
            cu_seqlens_q=batch.cu_seqlens,
            max_seqlen_q=x.shape[1],
            window_left=self.window - 1,
        )
        return self.out(y.view_as(x))


class Block(nn.Module):
    def __init__(self, config: Config, mixer: Attention | SparseDeltaMemory, fp8: bool) -> None:
        super().__init__()
        dim, linear = config.memory.dim, FP8Linear if fp8 else nn.Linear
        self.mixer_norm, self.mixer, self.norm = nn.RMSNorm(dim), mixer, nn.RMSNorm(dim)
        self.up = linear(dim, 2 * config.hidden, bias=False)
        self.down = linear(config.hidden, dim, bias=False)

    def _feed_forward(self, x: Tensor) -> Tensor:
        gate, y = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * y)

    def forward(self, x: Tensor) -> Tensor:
        return self._feed_forward(x + self.mixer(self.mixer_norm(x)))

    def step(self, x: Tensor, state: State, batch: Batch) -> Tensor:
        if isinstance(self.mixer, Attention):
            y = self.mixer.step(self.mixer_norm(x), state, batch)
        else:
            y = self.mixer.step(self.mixer_norm(x), state[0], batch.rows)
        return self._feed_forward(x + y)


class Model(nn.Module):
    """With `fp8`, the feed-forward layers multiply in FP8."""

    def __init__(self, config: Config, fp8: bool) -> None:
        super().__init__()
        self.config, dim = config, config.memory.dim
        self.embed = nn.Embedding(config.vocabulary, dim)
        self.blocks = nn.Sequential()
        for i in range(config.layers):
            mixer = SparseDeltaMemory(config.memory) if i % 4 == 3 else Attention(config)
            self.blocks.append(Block(config, mixer, fp8))
        self.head = nn.Sequential(nn.RMSNorm(dim), nn.Linear(dim, config.vocabulary, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        """For training: the logits that follow each of `tokens [B, T]`."""
        return self.head(self.blocks(self.embed(tokens))).float()

    def step(
        self, tokens: Tensor, states: list[State], batch: Batch, layer: Callable[..., Tensor]
    ) -> Tensor:
        """For serving: the logits that follow the last token. `layer` is `Block.step`, perhaps
        compiled: layers of one kind then share their code, so compiling takes seconds."""
        x = self.embed(tokens)
        for block, state in zip(self.blocks, states, strict=True):
            x = layer(block, x, state, batch)
        return self.head(x[:, -1]).float()

    def new_states(self, rows: int, pages: int) -> list[State]:
        """A pool of `rows` banks for each memory layer, and two caches of `pages` for the rest."""
        config, weight = self.config, self.embed.weight
        shape = (pages, PAGE, config.heads, config.memory.dim // config.heads)
        return [
            (block.mixer.new_pool(rows),)
            if isinstance(block.mixer, SparseDeltaMemory)
            else (weight.new_empty(shape), weight.new_empty(shape))
            for block in self.blocks
        ]

    def reset_row(self, states: list[State], row: int) -> None:
        """Makes ready for a new request. The caches need nothing: old keys are never read."""
        for block, state in zip(self.blocks, states, strict=True):
            if isinstance(block.mixer, SparseDeltaMemory):
                block.mixer.reset_rows(state[0], [row])

    def freeze(self, dtype: torch.dtype) -> "Model":
        """Ends training: FP8 layers keep only FP8 weights, and the rest become `dtype`."""
        for block in self.blocks:
            for name, layer in block.named_children():
                if isinstance(layer, FP8Linear):
                    setattr(
                        block,
                        name,
                        layer.from_quantized(*fp8_quantize(layer.weight, 128, min_amax=0.0)),
                    )
        return self.to(dtype).requires_grad_(False).eval()
