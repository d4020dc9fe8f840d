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
_TEAMS_PER_SM = 3  # as in csrc/delta/hopper/prepare.cu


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

    def _prepare(self, free_sms: int | None) -> None:
        """With `free_sms`, it keeps to that many, and the sweep runs beside it."""
        plan, x, jobs = self.plan, self.x, self.lists.chunks.shape[0] * self.Hk
        teams, blocks = 1, blocks_for(jobs, plan.card, 64)
        if free_sms is not None:
            teams, blocks = _TEAMS_PER_SM, min(ceil_div(jobs, _TEAMS_PER_SM), free_sms)
        kernel = cuda_kernel(
            "delta/hopper/prepare.cu", "gated_delta_prepare", threads=teams * _WARPGROUP,
            Element=x.v.dtype, Gate=x.g.dtype, Beta=x.beta.dtype, K=self.K,
            SIDE_BY_SIDE=free_sms is not None,
        )  # fmt: skip
        arguments = dict(prepared=self.prepared, x=x, lists=self.lists, scaling=self.scaling)
        plan.launch(kernel(blocks, **arguments, **self._heads()))

    def _share_out(self, sms: int) -> tuple[int, dict[str, Any]]:
        """A sweep's blocks and settings. A block takes two slabs, unless that leaves SMs idle."""
        card, states, slabs = self.plan.card, self.sequences * self.Hv, ceil_div(self.V, _TILE)
        consumers = 2 if slabs > 1 and self.K <= 2 * _TILE and states * slabs > sms else 1
        settings = dict(
            threads=(consumers + 1) * _WARPGROUP, Element=self.x.v.dtype, K=self.K, V=self.V,
            CONSUMERS=consumers, SHARED_BUDGET=card.shared_bytes,
        )  # fmt: skip
        return blocks_for(states * ceil_div(slabs, consumers), card, 8), settings

    def _sweep_inputs(self, **others: TensorSpec) -> dict[str, Any]:
        tokens = dict(q=self.x.q, k=self.x.k, v=self.x.v, **others)
        maps = {f"{name}_map": _tiles_of(x) for name, x in tokens.items()}
        shared = dict(prepared=self.prepared, lists=self.lists, **self._heads())
        return dict(tokens, **maps, by_tma=None not in maps.values(), **shared)

    def prepare_and_sweep(self, ends: Ends[TensorSpec], y: TensorSpec | None) -> None:
        """If the sweep leaves half of the SMs idle, those prepare the chunks just ahead of it."""
        sms = self.plan.card.sms
        blocks, settings = self._share_out(sms)
        side_by_side = blocks <= sms // 2
        self._prepare(sms - blocks if side_by_side else None)
        kernel = cuda_kernel(
            "delta/hopper/sweep.cu", "gated_delta_sweep", pdl=side_by_side, **settings,
            Source=dtype_or(ends.initial, torch.float32),
            Target=dtype_or(ends.final, torch.float32), READS=y is not None,
            SIDE_BY_SIDE=side_by_side,
        )  # fmt: skip
        inputs = self._sweep_inputs()
        self.plan.launch(kernel(blocks, y=y, source=ends.initial, target=ends.final, **inputs))

    def leave_trails(
        self, forward: Trail, backward: Trail, initial: TensorSpec | None,
        d_ends: Ends[TensorSpec], dy: TensorSpec,
    ) -> None:  # fmt: skip
        blocks, settings = self._share_out(self.plan.card.sms // 2)
        kernel = cuda_kernel(
            "delta/hopper/trails.cu", "gated_delta_trails", **settings,
            State=dtype_or(initial, torch.float32),
            FinalGradient=dtype_or(d_ends.final, torch.float32),
        )  # fmt: skip
        states = dict(initial=initial, d_initial=d_ends.initial, d_final=d_ends.final)
        inputs = self._sweep_inputs(dy=dy)
        self.plan.launch(kernel(2 * blocks, forward=forward, backward=backward, **states, **inputs))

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
