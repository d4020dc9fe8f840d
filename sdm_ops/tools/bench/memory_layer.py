"""The workloads for the whole memory layer, compiled."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...memory.config import MemoryConfig
from ...memory.inputs import Tokens
from ...memory.layer import SparseDeltaMemory
from ...runtime.backend import reference_ops
from .case import Workload, normal, relative_error
from .memory_inputs import CHECKED_TOKENS, Sizes, checked_part, make_tokens
from .timing import COLD_BYTES

_OPTIONS: dict[str, Any] = dict(output_gate=True, normalize_readings=True)
FLAGSHIP = MemoryConfig(2048, 2, 65536, **_OPTIONS)
HEADS16 = MemoryConfig(1920, 16, 57600, product_key_factor_dims=(15, 16, 16, 15), **_OPTIONS)
HEADS2 = MemoryConfig(1920, 2, 57600, **_OPTIONS)


class _OnRecordedSlots(SparseDeltaMemory):
    """Does all the layer's work, but gives the op a trained model's slots in place of its own."""

    recorded: Tokens[Tensor]

    def _project(self, x: Tensor, *others: Any, **options: Any) -> Any:
        tokens, gate = super()._project(x, *others, **options)
        used = slice(x.shape[0]), slice(x.shape[1])
        slots = dict(k_idx=self.recorded.k_idx[used], q_idx=self.recorded.q_idx[used])
        return tokens._replace(**slots), gate


def flagship_layer() -> SparseDeltaMemory:
    with torch.device("cuda"):
        return SparseDeltaMemory(FLAGSHIP).bfloat16()


def _layer_and_input(config: MemoryConfig, sizes: Sizes) -> tuple[SparseDeltaMemory, Tensor]:
    x = normal(sizes.B, sizes.T, config.dim)
    if sizes.slots == "uniform":
        with torch.device("cuda"):
            return SparseDeltaMemory(config).bfloat16(), x
    with torch.device("cuda"):
        layer = _OnRecordedSlots(config).bfloat16()
    layer.recorded = make_tokens(sizes)
    return layer, x


def _errors(layer: SparseDeltaMemory, compiled: Any, x: Tensor) -> dict[str, float]:
    with torch.no_grad(), reference_ops():
        expected = layer(x[:1, :CHECKED_TOKENS])
    return {"y": relative_error(checked_part(compiled(x)), expected)}


def train(config: MemoryConfig, sizes: Sizes) -> Workload:
    layer, x = _layer_and_input(config, sizes)
    compiled = torch.compile(layer, fullgraph=True, dynamic=False)
    leaves, dy = [x.requires_grad_(), *layer.parameters()], torch.randn_like(x)
    calls = [lambda: torch.autograd.grad(compiled(x), leaves, dy)]
    least_bytes = 2 * sum(t.nbytes for t in (*leaves, dy))
    errors = partial(_errors, layer, compiled, x)
    return Workload(calls, errors, 2e-2, least_bytes, {}, partial(compiled, x))


def forward(config: MemoryConfig, sizes: Sizes) -> Workload:
    layer, x = _layer_and_input(config, sizes)
    compiled = torch.compile(layer.requires_grad_(False), fullgraph=True, dynamic=False)
    least_bytes = sum(t.nbytes for t in (x, x, *layer.parameters()))
    return Workload([partial(compiled, x)], partial(_errors, layer, compiled, x), 2e-2, least_bytes)


def step(B: int) -> Workload:
    layer, rows = flagship_layer(), torch.arange(B, device="cuda")
    pool, step = (
        layer.new_pool(B, torch.bfloat16),
        torch.compile(layer.step, fullgraph=True, dynamic=False),
    )
    row_bytes = B * 3 * 64 * 2048 * 2
    sets = [normal(B, 1, 2048) for _ in range(COLD_BYTES // row_bytes + 1)]

    def errors() -> dict[str, float]:
        with torch.no_grad(), reference_ops():
            expected = layer(sets[0])
        return {"y": relative_error(step(sets[0], pool, rows), expected)}

    return Workload([partial(step, x, pool, rows) for x in sets], errors, 2e-2, row_bytes)
