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
from .kinds import KINDS, kind_of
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


def _add_block(block: Any, norm: nn.Module, x: Tensor, fuses: bool, **options: Any) -> Tensor:
    """`x + block(norm(x))`. A hook or a wrapper must see the block's own input and output."""
    if fuses and is_untouched(block):
        return block(x, norm=norm, residual=x, **options)
    return x + block(norm(x), **options)


class HybridLayer(nn.Module):
    """A mixer of one of the kinds, and then the feed-forward block, each on a normalised input."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        hidden, eps = architecture.hidden_size, architecture.rms_norm_eps
        kind = kind_of(architecture, index)
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        for other in KINDS:
            setattr(self, other.attribute, kind(architecture) if other is kind else None)
        self.mixer_name = kind.attribute
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.mlp = SwiGLU(architecture)

    @property
    def mixer(self) -> Any:
        return getattr(self, self.mixer_name)

    def forward(self, x: Tensor, batch: Batch, state: Any = None) -> Tensor:
        serves = batch.documents is None
        x = _add_block(self.mixer, self.input_layernorm, x, serves, batch=batch, state=state)
        infers = not torch.is_grad_enabled()
        return _add_block(self.mlp, self.post_attention_layernorm, x, infers)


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
            layer.mixer.follow(architecture, index)

    def new_states(self) -> list[State]:
        return [layer.mixer.new_state() for layer in self.layers]

    def run_layers(
        self,
        x: Tensor,
        batch: Batch,
        states: Sequence[Any] | None = None,
        call_layer: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """From the embeddings `[B, T, hidden_size]` to the input of the final norm.

        `call_layer(layer, x, batch, state)` may checkpoint a layer, or run a compiled one.
        """
        for index, layer in enumerate(self.layers):
            given = x, batch, None if states is None else states[index]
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
