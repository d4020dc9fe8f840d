"""The state of a hybrid's gated delta nets inside vLLM: one pool, with some rows for each layer."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

from ...delta.layer import Projected
from ...delta.state import DeltaState
from ...hybrid.batch import Batch
from ...hybrid.kinds.delta import LinearAttention
from ..ledger import PoolSize
from .limits import DELTA_OP
from .pieces import Piece, to_device
from .rows import RecurrentLayer, SharedRows


class _SharedMatrices:
    def __init__(self, layers: list[Any], size: PoolSize, device: torch.device) -> None:
        whole = layers[0].mixer.new_pool(len(layers) * size.rows)
        self.by_layer = [x.unflatten(0, (len(layers), size.rows)) for x in whole]
        self.nbytes, self.device = sum(x.nbytes for x in whole), device
        for layer, *parts in zip(layers, *self.by_layer, strict=True):
            layer.pool = DeltaState(*parts)

    def clear(self) -> None:
        for x in self.by_layer:
            x.zero_()

    def reset(self, rows: list[int]) -> None:
        indices = to_device([rows], self.device)[0].long()
        for x in self.by_layer:
            x.index_fill_(1, indices, 0)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """A row at a time, since a gathered copy of many would not fit beside the pool."""
        for source, target in zip(sources, targets, strict=True):
            for x in self.by_layer:
                x[:, target] = x[:, source]

    def used(self) -> Tensor:
        return torch.zeros(self.by_layer[0].shape[1], dtype=torch.int64, device=self.device)


class LayerMatrices(RecurrentLayer):
    pool_class = _SharedMatrices

    def __init__(self, config: Any, net: LinearAttention, shared: SharedRows, name: str) -> None:
        super().__init__(config, net, shared, name)
        g, beta = torch.empty(2, 1, shared.draft_tokens, len(net.A_log), dtype=torch.float32)
        inputs = net.conv_weight.new_empty(1, shared.draft_tokens, len(net.conv_weight))
        self.drafts = Projected(inputs, g, beta)

    def advance(self, layer: LinearAttention, tokens: Projected, batch: Batch) -> Tensor:
        y = tokens.inputs.new_empty(*tokens.g.shape, layer.sizes.value_size)
        getattr(torch.ops.vllm, DELTA_OP)(y, *tokens, self.name)
        return y

    def hold(self, tokens: Projected, piece: Piece) -> None:
        for held, x in zip(self.drafts, tokens, strict=True):
            held[:, piece.tokens] = x

    def accept(self, piece: Piece, commit: Tensor) -> None:
        tokens = Projected._make(x[:, piece.tokens] for x in self.drafts)
        self.mixer.step_rows(
            self.pool, piece.rows, tokens, piece.cu_seqlens, commit, piece.max_seqlen
        )


@eager_break_during_capture
def _delta(y: Tensor, inputs: Tensor, g: Tensor, beta: Tensor, name: str) -> None:
    """Opaque to torch.compile, as vLLM's attention is."""
    get_forward_context().no_compile_layers[name].run(y, Projected(inputs, g, beta))


direct_register_custom_op(DELTA_OP, _delta, ["y"], fake_impl=lambda *_: None)
