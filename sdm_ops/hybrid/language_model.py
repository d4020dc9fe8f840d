"""The whole model without transformers. Its state dict is that of `SDMHybridForCausalLM`."""

from typing import Self

import torch
from torch import Tensor, nn

from ..common.fusing import mark_weights_constant
from .architecture import Architecture
from .batch import Batch
from .decoder import Decoder


class LanguageModel(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.model = Decoder()
        self.model.build(architecture)
        self.lm_head = nn.Linear(architecture.hidden_size, architecture.vocab_size, bias=False)
        if architecture.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    @property
    def architecture(self) -> Architecture:
        return self.model.architecture

    def forward(self, tokens: Tensor) -> Tensor:
        """For training: the logits that follow each of `tokens [B, T]`."""
        x = self.model.embed_tokens(tokens)
        x = self.model.run_layers(x, Batch.of_rows(self.architecture, x))
        return self.lm_head(self.model.norm(x)).float()

    def freeze_weights(self) -> None:
        """FP8 layers keep only FP8 weights. A decode step may now read any weight early."""
        for layer in self.model.layers:
            layer.mlp.freeze()
        mark_weights_constant(self)

    def freeze(self, dtype: torch.dtype) -> Self:
        """Ends training. The weights that do not stay in FP8 become `dtype`."""
        self.freeze_weights()
        return self.to(dtype).requires_grad_(False).eval()
