"""The hybrid's layers. Each use supplies a `Mixer`, by which tokens reach each other."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..gemm.layer import FP8Linear, quantize_weight
from ..memory.layer import SparseDeltaMemory
from .architecture import Architecture
from .linear import apply_linear


class Mixer(Protocol):
    """Knows which sequence each token belongs to, and holds whatever a layer keeps of the past."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rotation: "Rotation", /) -> Tensor:
        """RoPE, and causal attention in the model's window, on `[B, T, heads, head_dim]`."""

    def remember(self, memory: SparseDeltaMemory, x: Tensor, norm: nn.RMSNorm, /) -> Tensor:
        """`x + memory(norm(x))`, on `[B, T, hidden_size]`."""


class Rotation(NamedTuple):
    """Rotary position embedding (RoPE) over a head's two halves. Both are `[B, T, 1, half]`."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, architecture: Architecture) -> "Rotation":
        half = architecture.head_dim // 2
        exponents = torch.arange(half, device=positions.device, dtype=torch.float32) / half
        angles = positions[..., None, None] * architecture.rope_theta**-exponents
        return cls(angles.cos(), angles.sin())

    def apply(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        rotated = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return torch.cat(rotated, -1).to(x.dtype)


class Attention(nn.Module):
    """Grouped-query attention (GQA)."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.heads, self.kv_heads = (
            architecture.num_attention_heads,
            architecture.num_key_value_heads,
        )
        self.head_dim = architecture.head_dim
        hidden, bias = architecture.hidden_size, architecture.attention_bias
        self.qkv_proj = nn.Linear(hidden, (self.heads + 2 * self.kv_heads) * self.head_dim, bias)
        self.o_proj = nn.Linear(self.heads * self.head_dim, hidden, bias)

    def forward(self, x: Tensor, norm: nn.RMSNorm, rotation: Rotation, mixer: Mixer) -> Tensor:
        """`x + attention(norm(x))`"""
        by_head = apply_linear(self.qkv_proj, x, norm=norm).unflatten(-1, (-1, self.head_dim))
        q, k, v = by_head.split([self.heads, self.kv_heads, self.kv_heads], -2)
        return apply_linear(self.o_proj, mixer.attend(q, k, v, rotation).flatten(-2), residual=x)


class SwiGLU(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        linear = FP8Linear if architecture.fp8 else nn.Linear
        hidden, width = architecture.hidden_size, architecture.intermediate_size
        self.gate_up_proj = linear(hidden, 2 * width, architecture.mlp_bias)
        self.down_proj = linear(width, hidden, architecture.mlp_bias)

    def forward(self, x: Tensor, norm: nn.RMSNorm) -> Tensor:
        """`x + feed_forward(norm(x))`"""
        gate, up = apply_linear(self.gate_up_proj, x, norm=norm).chunk(2, -1)
        return apply_linear(self.down_proj, gate, up=up, residual=x)

    def freeze(self) -> None:
        """FP8 layers then keep only their quantised weights."""
        for name, layer in self.named_children():
            if isinstance(layer, FP8Linear) and layer.weight_scale_inv is None:
                setattr(
                    self, name, layer.from_quantized(*quantize_weight(layer.weight), layer.bias)
                )


class HybridLayer(nn.Module):
    """Attention or a memory, and then the feed-forward layer, each on a normalised residual."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        hidden, eps = architecture.hidden_size, architecture.rms_norm_eps
        has_memory = index in architecture.memory_layers
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        self.self_attn = None if has_memory else Attention(architecture)
        self.memory = SparseDeltaMemory(architecture.memory_config()) if has_memory else None
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.mlp = SwiGLU(architecture)

    def forward(self, x: Tensor, rotation: Rotation, mixer: Mixer) -> Tensor:
        if self.memory is not None:
            x = mixer.remember(self.memory, x, self.input_layernorm)
        elif self.self_attn is not None:
            x = self.self_attn(x, self.input_layernorm, rotation, mixer)
        return self.mlp(x, self.post_attention_layernorm)


class Decoder(nn.Module):
    """All of the model but its output layer."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.embed_tokens = nn.Embedding(architecture.vocab_size, architecture.hidden_size)
        indices = range(architecture.num_hidden_layers)
        self.layers: Any = nn.ModuleList(HybridLayer(architecture, i) for i in indices)
        self.norm = nn.RMSNorm(architecture.hidden_size, architecture.rms_norm_eps)

    def forward(self, x: Tensor, rotation: Rotation, mixers: Iterable[Mixer]) -> Tensor:
        """From embeddings `[B, T, hidden_size]`, with one mixer for each layer."""
        for layer, mixer in zip(self.layers, mixers, strict=True):
            x = layer(x, rotation, mixer)
        return self.norm(x)


def without_weight_decay(model: nn.Module) -> set[str]:
    """The names of the memories' decay parameters."""
    return {
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if isinstance(module, SparseDeltaMemory)
        for name in module.no_weight_decay()
    }
