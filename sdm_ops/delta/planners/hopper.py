"""Plans the chunked form on Hopper's tensor cores, for 16-bit tokens."""

from typing import Any

import torch

from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec, dtype_or
from ...runtime.tma import TensorMapSpec, tensor_map
from ..inputs import Ends, Prepared, Tokens
from .finish import new_shares, plan_finish
from .spans import blocks_for
from .stages import Shares, Stages, Trail

# As in csrc/delta/hopper/chunk.cuh.
_TILE, _PIECE, _TRIANGLES, _WEIGHTS = 64, 8, 3, 8
_WARPGROUP = 128
_NO_TRAIL: Any = Trail._make([None] * 3)


def _tiles_of(x: TensorSpec) -> TensorMapSpec | None:
    """TMA sees all the heads of a token as one row, so each must be a whole number of tiles."""
    (B, T, H, size), strides = x.shape, x.strides
    if size % _TILE or (H > 1 and strides[2] != size) or 0 in x.leading_strides():
        return None
    return tensor_map(x.as_strided((B, T, H * size), (*strides[:2], 1)), _TILE)


class HopperStages(Stages):
    CHUNK, PART = _TILE, 2 * _TILE

    def _heads(self) -> dict[str, int]:
        return dict(key_heads=self.Hk, group=self.Hv // self.Hk)

    def laid_out(self, prepared: Prepared[TensorSpec]) -> Prepared[TensorSpec]:
        return Prepared(
            prepared.triangles.view(self.B, self.Hv, _TRIANGLES * _TILE // _PIECE, self.T, _PIECE),
            prepared.weights.view(self.B, self.Hv, _WEIGHTS, self.T),
        )

    def stored(self, states: TensorSpec) -> TensorSpec:
        """Transposed, and in pieces."""
        return states.unflatten(2, (self.K // _PIECE, _PIECE)).mT

    def prepare(self) -> None:
        plan, x = self.plan, self.x
        types = dict(Element=x.v.dtype, Gate=x.g.dtype, Beta=x.beta.dtype)
        kernel = cuda_kernel("delta/hopper/prepare.cu", "gated_delta_prepare", K=self.K, **types)
        blocks = blocks_for(self.lists.chunks.shape[0] * self.Hk, plan.card, 64)
        arguments = dict(prepared=self.prepared, x=x, lists=self.lists, scaling=self.scaling)
        plan.launch(kernel(blocks, **arguments, **self._heads()))

    def _sweep(
        self, name: str, source: TensorSpec | None, target: TensorSpec | None,
        values: TensorSpec, settings: dict[str, Any], **arguments: Any,
    ) -> None:  # fmt: skip
        """A block takes two slabs of a state, unless that would leave SMs idle."""
        card, states = self.plan.card, self.lists.sequences.shape[0] * self.Hv
        slabs = ceil_div(self.V, _TILE)
        consumers = 2 if slabs > 1 and self.K <= 2 * _TILE and states * slabs > card.sms else 1
        kernel = cuda_kernel(
            f"delta/hopper/{name}.cu", f"gated_delta_{name}", threads=(consumers + 1) * _WARPGROUP,
            Element=self.x.v.dtype, Source=dtype_or(source, torch.float32),
            Target=dtype_or(target, torch.float32), K=self.K, V=self.V, CONSUMERS=consumers,
            SHARED_BUDGET=card.shared_bytes, **settings,
        )  # fmt: skip
        blocks = blocks_for(states * ceil_div(slabs, consumers), card, 8)
        tokens = dict(q=self.x.q, k=self.x.k, values=values)
        maps = {f"{name}_map": _tiles_of(x) for name, x in tokens.items()}
        arguments |= dict(tokens, **maps, by_tma=None not in maps.values(), **self._heads())
        arguments |= dict(source=source, target=target, prepared=self.prepared, lists=self.lists)
        self.plan.launch(kernel(blocks, **arguments))

    def sweep(self, ends: Ends[TensorSpec], y: TensorSpec | None, trail: Trail | None) -> None:
        settings, trail = dict(READS=y is not None), trail or _NO_TRAIL
        self._sweep("sweep", ends.initial, ends.final, self.x.v, settings, y=y, trail=trail)

    def sweep_back(self, d_ends: Ends[TensorSpec], dy: TensorSpec, trail: Trail) -> None:
        self._sweep("sweep_back", d_ends.final, d_ends.initial, dy, {}, trail=trail)

    def gradients(
        self, out: Tokens[TensorSpec], dy: TensorSpec, forward: Trail, backward: Trail
    ) -> None:
        """With K in one part, the kernel finishes the gradients itself."""
        plan, parts = self.plan, ceil_div(self.K, self.PART)
        shares = Shares(out.q, out.k, out.g[None], out.beta[None])
        if parts > 1:
            shares = new_shares(plan, out, parts)
        kernel = cuda_kernel(
            "delta/hopper/gradients.cu", "gated_delta_gradients", threads=3 * _WARPGROUP,
            Element=dy.dtype, Share=shares.q.dtype, Gate=shares.g.dtype, Beta=shares.beta.dtype,
            K=self.K, V=self.V,
        )  # fmt: skip
        blocks = blocks_for(self.lists.chunks.shape[0] * self.Hk * parts, plan.card, 1)
        plan.launch(
            kernel(
                blocks, out=shares, q=self.x.q, k=self.x.k, dy=dy, forward=forward,
                backward=backward, prepared=self.prepared, lists=self.lists, scaling=self.scaling,
                **self._heads(),
            )
        )  # fmt: skip
        if parts > 1:
            plan_finish(plan, out, shares, self.x, self.scaling)
