"""A byte-level language model whose only sequence mixer is sparse delta memory."""

import torch
from torch import Tensor, nn

from ..memory.layer import MemoryConfig, SparseDeltaMemory

CONTEXT = 4  # bytes embedded at each position, so that the first layer's keys name short strings


class Block(nn.Module):
    def __init__(self, config: MemoryConfig) -> None:
        super().__init__()
        dim = config.dim
        self.norm, self.memory = nn.RMSNorm(dim), SparseDeltaMemory(config)
        self.mlp = nn.Sequential(
            nn.RMSNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )

    def forward(self, x: Tensor, pool: Tensor | None, rows: Tensor | None) -> Tensor:
        if pool is None or rows is None:
            x = x + self.memory(self.norm(x))
        else:
            x = x + self.memory.step(self.norm(x), pool, rows)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, config: MemoryConfig, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(CONTEXT * 256, config.dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(config.dim), nn.Linear(config.dim, 256))

    def forward(
        self, data: Tensor, pools: list[Tensor] | None = None, rows: Tensor | None = None
    ) -> Tensor:
        """Logits of the byte after each run of CONTEXT bytes in `data [B, T + CONTEXT - 1]`.

        With `pools`, one for each layer, it continues the requests in `rows`.
        """
        tables = torch.arange(CONTEXT, device=data.device) * 256
        x = self.embed(data.unfold(1, CONTEXT, 1) + tables).mean(2)
        for i, block in enumerate(self.blocks):
            x = block(x, None if pools is None else pools[i], rows)
        return self.head(x).float()

    def memories(self) -> list[SparseDeltaMemory]:
        return [module for module in self.modules() if isinstance(module, SparseDeltaMemory)]
