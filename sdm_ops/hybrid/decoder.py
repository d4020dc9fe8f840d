"""The layers of a hybrid, and the one loop over them that training and every server run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..common.fusing import fusable, is_untouched
from ..delta.layer import GatedDeltaNet
from ..gemm.layer import FP8Linear, quantize_weight
from ..memory.layer import SparseDeltaMemory
from .architecture import Architecture
from .batch import Batch
from .kinds import KINDS, kinds_of
from .kinds.kind import State
from .linear import apply_linear


@fusable
class SwiGLU(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        linear = FP8Linear if architecture.fp8 else nn.Linear
        hidden, width = architecture.hidden_size, architecture.intermediate_size
        self.gate_up_proj = linear(hidden, 2 * width, architecture.mlp_bias)
        self.down_proj = linear(width, hidden, architecture.mlp_bias)

    def forward(
        self, x: Tensor, *, norm: nn.RMSNorm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + feed_forward(norm(x))`"""
        gate, up = apply_linear(self.gate_up_proj, x, norm=norm).chunk(2, -1)
        return apply_linear(self.down_proj, gate, up=up, residual=residual)

    def freeze(self) -> None:
        """FP8 layers then keep only their quantised weights."""
        for name, layer in self.named_children():
            if isinstance(layer, FP8Linear) and layer.weight_scale_inv is None:
                frozen = layer.from_quantized(*quantize_weight(layer.weight), layer.bias)
                setattr(self, name, frozen)


def _add_blocks(
    calls: Sequence[tuple[Any, dict[str, Any]]], norm: nn.Module, x: Tensor, fuses: bool
) -> Tensor:
    """`x` plus `block(norm(x), **options)` for each call.

    A hook or a wrapper must see a block's own input and output, so such a block is not fused.
    """
    total, normed = x, None
    for block, options in calls:
        if fuses and is_untouched(block):
            total = block(x, norm=norm, residual=total, **options)
        else:
            normed = norm(x) if normed is None else normed
            total = total + block(normed, **options)
    return total


class HybridLayer(nn.Module):
    """One mixer or two side by side, and then the feed-forward block, on normalised inputs."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        hidden, eps = architecture.hidden_size, architecture.rms_norm_eps
        kinds = kinds_of(architecture, index)
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        for kind in KINDS:
            setattr(self, kind.attribute, kind(architecture) if kind in kinds else None)
        self.mixer_names = [kind.attribute for kind in kinds]
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.mlp = SwiGLU(architecture)

    def mixers(self) -> list[Any]:
        return [getattr(self, name) for name in self.mixer_names]

    def forward(self, x: Tensor, batch: Batch, *states: Any) -> Tensor:
        """It takes a state for each mixer, or none."""
        calls = [
            (mixer, {"batch": batch, "state": states[i] if states else None})
            for i, mixer in enumerate(self.mixers())
        ]
        x = _add_blocks(calls, self.input_layernorm, x, fuses=batch.documents is None)
        infers = not torch.is_grad_enabled()
        return _add_blocks([(self.mlp, {})], self.post_attention_layernorm, x, fuses=infers)


class Decoder(nn.Module):
    """All of the model but its output layer. transformers' model inherits it too."""

    architecture: Architecture

    def build(self, architecture: Architecture) -> None:
        self.embed_tokens = nn.Embedding(architecture.vocab_size, architecture.hidden_size)
        indices = range(architecture.num_hidden_layers)
        self.layers: Any = nn.ModuleList(HybridLayer(architecture, i) for i in indices)
        self.norm = nn.RMSNorm(architecture.hidden_size, architecture.rms_norm_eps)
        self.follow(architecture)

    def follow(self, architecture: Architecture) -> None:
        """Takes up the fields that need no new modules, such as the windows."""
        self.architecture = architecture
        for index, layer in enumerate(self.layers):
            for mixer in layer.mixers():
                mixer.follow(architecture, index)

    def mixers(self) -> list[Any]:
        """Of all the layers. Each list of states is in this order."""
        return [mixer for layer in self.layers for mixer in layer.mixers()]

    def new_states(self) -> list[State]:
        return [mixer.new_state() for mixer in self.mixers()]

    def run_layers(
        self,
        x: Tensor,
        batch: Batch,
        states: Sequence[Any] | None = None,
        call_layer: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """From the embeddings `[B, T, hidden_size]` to the input of the final norm.

        `call_layer(layer, x, batch, *states)` may checkpoint a layer, or run a compiled one.
        """
        end = 0
        for layer in self.layers:
            first, end = end, end + len(layer.mixer_names)
            given = x, batch, *([] if states is None else [states[i] for i in range(first, end)])
            x = layer(*given) if call_layer is None else call_layer(layer, *given)
        return x


def without_weight_decay(model: nn.Module) -> set[str]:
    """The names of the recurrent layers' decay parameters."""
    return {
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if isinstance(module, SparseDeltaMemory | GatedDeltaNet)
        for name in module.no_weight_decay()
    }
