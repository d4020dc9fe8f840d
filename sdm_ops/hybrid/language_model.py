"""The whole model without transformers. Its state dict is that of `SDMHybridForCausalLM`."""

from typing import Self

import torch
from torch import Tensor, nn

from ..common.linear import mark_weights_constant
from .architecture import Architecture
from .layers import Decoder, Rotation
from .training import TrainingMixer


class LanguageModel(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.model = Decoder(architecture)
        self.lm_head = nn.Linear(architecture.hidden_size, architecture.vocab_size, bias=False)
        if architecture.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, tokens: Tensor) -> Tensor:
        """For training: the logits that follow each of `tokens [B, T]`."""
        x = self.model.embed_tokens(tokens)
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        mixer = TrainingMixer.of_rows(x, self.architecture.sliding_window)
        rotation = Rotation.at(positions, self.architecture)
        return self.lm_head(self.model(x, rotation, [mixer] * len(self.model.layers))).float()

    def freeze_weights(self) -> None:
        """FP8 layers keep only FP8 weights. A decode step may now read any weight early."""
        for layer in self.model.layers:
            layer.mlp.freeze()
        mark_weights_constant(self)

    def freeze(self, dtype: torch.dtype) -> Self:
        """Ends training. The weights that do not stay in FP8 become `dtype`."""
        self.freeze_weights()
        return self.to(dtype).requires_grad_(False).eval()
