"""Tensor parallelism: each rank takes some of each mixer's heads and of each block's width.

A block that the ranks cannot divide evenly stays whole on each.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_reduce

from ...delta.layer import Sizes
from ...gemm.inputs import BLOCK
from ...gemm.layer import FP8Linear
from ...hybrid.decoder import SwiGLU
from ...hybrid.kinds.attention import Attention
from ...hybrid.kinds.delta import LinearAttention
from ...hybrid.kinds.memory import Memory


class Part(NamedTuple):
    """What one rank takes of a stored tensor."""

    dim: int
    spans: Sequence[tuple[int, int]]  # each is a start and a length
    is_zero: bool = False  # for a bias that the sum over the ranks must hold once

    def of(self, whole: Tensor) -> Tensor:
        part = torch.cat([whole.narrow(self.dim, *span) for span in self.spans], self.dim)
        return part.zero_() if self.is_zero else part


def _sum_over_ranks(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """With a hook, a block is not given the residual to add, so the sum does not repeat that."""
    return tensor_model_parallel_all_reduce(output)


class Shards:
    def __init__(self, ranks: int, rank: int) -> None:
        self.ranks, self.rank = ranks, rank
        self._parts: dict[tuple[nn.Module, str], Part] = {}

    def local(self, heads: int) -> int:
        return heads if heads % self.ranks else heads // self.ranks

    def local_sizes(self, sizes: Sizes) -> Sizes:
        if sizes.key_heads % self.ranks:
            return sizes
        return Sizes(sizes.key_heads // self.ranks, sizes.value_heads // self.ranks, *sizes[2:])

    def _own(self, size: int, start: int = 0) -> tuple[int, int]:
        return start + self.rank * size // self.ranks, size // self.ranks

    def _take(self, module: nn.Module, name: str, part: Part) -> None:
        if (whole := getattr(module, name, None)) is not None:
            taken = part.of(whole.detach())
            setattr(module, name, nn.Parameter(taken) if isinstance(whole, nn.Parameter) else taken)
            self._parts[module, name] = part

    def _take_outputs(self, layer: nn.Linear, *spans: tuple[int, int]) -> None:
        for name in ("weight", "bias"):
            self._take(layer, name, Part(0, spans or [self._own(layer.out_features)]))
        layer.out_features = len(layer.weight)

    def _take_inputs(self, block: nn.Module, layer: nn.Linear) -> None:
        """`layer` is the last of the block."""
        self._take(layer, "weight", Part(1, [self._own(layer.in_features)]))
        self._take(layer, "bias", Part(0, [(0, layer.out_features)], is_zero=self.rank > 0))
        layer.in_features = layer.weight.shape[1]
        block.register_forward_hook(_sum_over_ranks)

    def _divide_attention(self, block: Attention) -> None:
        """Where there are fewer key heads than ranks, several ranks have the same one."""
        heads, kv_heads, size = block.heads, block.kv_heads, block.head_dim
        if heads % self.ranks or (kv_heads % self.ranks and self.ranks % kv_heads):
            return
        block.heads, block.kv_heads = heads // self.ranks, max(kv_heads // self.ranks, 1)
        first_key = heads + self.rank * kv_heads // self.ranks
        keys, values = (
            (x * size, block.kv_heads * size) for x in (first_key, first_key + kv_heads)
        )
        self._take_outputs(block.qkv_proj, self._own(heads * size), keys, values)
        self._take_inputs(block, block.o_proj)

    def _divide_memory(self, block: Memory) -> None:
        config = block.config
        if config.num_heads % self.ranks:
            return
        for name in ("A_log", "dt_bias", "memory"):
            if (whole := getattr(block, name)) is not None:
                self._take(block, name, Part(0, [self._own(len(whole))]))
        for child in block.children():
            if isinstance(child, nn.Linear) and child is not block.Wo:
                self._take_outputs(child)
            elif isinstance(child, nn.BatchNorm1d):
                for name in ("weight", "bias", "running_mean", "running_var"):
                    self._take(child, name, Part(0, [self._own(child.num_features)]))
                child.num_features //= self.ranks
        self._take_inputs(block, block.Wo)
        dim, heads = config.dim // self.ranks, config.num_heads // self.ranks
        block.config = dataclasses.replace(config, dim=dim, num_heads=heads)
        block.shards = self.ranks

    def _divide_linear_attention(self, block: LinearAttention) -> None:
        if (sizes := self.local_sizes(block.sizes)) == block.sizes:
            return
        widths = [*block.sizes.channels, *block.sizes.projected[1:]]
        spans = list(map(self._own, widths, itertools.accumulate(widths, initial=0)))
        self._take_outputs(block.in_proj, *spans)
        self._take(block, "conv_weight", Part(0, spans[:3]))
        for name in ("A_log", "dt_bias"):
            self._take(block, name, Part(0, [self._own(block.sizes.value_heads)]))
        self._take_inputs(block, block.out_proj)
        block.sizes = sizes

    def _divide_feed_forward(self, block: SwiGLU) -> None:
        """In FP8, a rank takes whole blocks of scales, so that the weights round as they would."""
        width = block.down_proj.in_features
        if width % (self.ranks * (BLOCK if isinstance(block.down_proj, FP8Linear) else 1)):
            return
        self._take_outputs(block.gate_up_proj, self._own(width), self._own(width, start=width))
        self._take_inputs(block, block.down_proj)

    def divide(self, model: nn.Module) -> dict[str, Part]:
        """Shrinks the model to this rank's part. Returns that of each tensor that has changed."""
        for block in model.modules() if self.ranks > 1 else ():
            if isinstance(block, Attention):
                self._divide_attention(block)
            elif isinstance(block, Memory):
                self._divide_memory(block)
            elif isinstance(block, LinearAttention):
                self._divide_linear_attention(block)
            elif isinstance(block, SwiGLU):
                self._divide_feed_forward(block)
        names = {module: name for name, module in model.named_modules()}
        return {f"{names[module]}.{name}": part for (module, name), part in self._parts.items()}
