"""Plans the chunked form on the portable kernels."""

from typing import Any

from ....runtime.sizes import ceil_div, next_power_of_two
from ....runtime.spec import TensorSpec
from ...inputs import Ends, Prepared, Tokens
from ..finish import new_shares, plan_finish
from ..spans import blocks_for
from ..stages import Stages, Trail
from .chunk import CHUNK_TOKENS
from .gradients import portable_delta_gradients
from .prepare import portable_delta_prepare
from .sweep import portable_delta_sweep

_SLAB = 32  # columns of V that a program takes at once
_BLOCKS_PER_SM = 64


def _strided(x: TensorSpec | None, dims: int = 3) -> Any:
    return x and (x, x.strides[:dims])


def _states(x: TensorSpec | None) -> Any:
    return _strided(x, 4)


def _trail(trail: Trail) -> tuple[Any, Any, Any]:
    values, between, outer = trail
    return _strided(values), _strided(between, 5), _states(outer)


class PortableStages(Stages):
    CHUNK, PART = CHUNK_TOKENS, 64

    def _launch(self, kernel: Any, jobs: int, warps: int = 4, **arguments: Any) -> None:
        x, programs = self.x, blocks_for(jobs, self.plan.card, _BLOCKS_PER_SM)
        shared = dict(q=_strided(x.q), k=_strided(x.k), weights=_strided(self.prepared.weights))
        sizes = dict(counts=self.lists.counts, group=self.Hv // self.Hk, K=self.K)
        self.plan.launch(kernel(programs, warps=warps, stages=1, **shared, **sizes, **arguments))

    def _block_k(self) -> int:
        return min(next_power_of_two(self.K), self.PART)

    def _of_chunks(self) -> dict[str, Any]:
        gates = dict(g=_strided(self.x.g), beta=_strided(self.x.beta), scale=self.scaling.scale)
        return dict(gates, chunks=self.lists.chunks, BLOCK_K=self._block_k())

    def laid_out(self, prepared: Prepared[TensorSpec]) -> Prepared[TensorSpec]:
        """By token and then head, like the other tensors."""
        return Prepared._make(x.permute(0, 2, 1, 3) for x in prepared)

    def stored(self, states: TensorSpec) -> TensorSpec:
        return states

    def _prepare(self) -> None:
        self._launch(
            portable_delta_prepare, self.lists.chunks.shape[0] * self.Hv, heads=self.Hv,
            NORMALIZE=self.scaling.normalize, **self._of_chunks(),
            triangles=_strided(self.prepared.triangles),
        )  # fmt: skip

    def _sweep(
        self, source: TensorSpec | None, target: TensorSpec | None, values: TensorSpec,
        y: TensorSpec | None, trail: Trail | None, backward: bool,
    ) -> None:  # fmt: skip
        out, between = _trail(trail)[:2] if trail else (_strided(y), None)
        block_k = next_power_of_two(self.K)
        slab = _SLAB // 2 if block_k * values.itemsize > 512 else _SLAB
        self._launch(
            portable_delta_sweep, self.lists.sequences.shape[0] * self.Hv * ceil_div(self.V, slab),
            warps=8 if block_k * values.itemsize > 256 else 4, out=out, between=between,
            source=_states(source), target=_states(target), values=_strided(values),
            sequences=self.lists.sequences, heads=self.Hv, V=self.V, BLOCK_K=block_k, BLOCK_V=slab,
            BACKWARD=backward, READS=y is not None, triangles=_strided(self.prepared.triangles),
        )  # fmt: skip

    def prepare_and_sweep(self, ends: Ends[TensorSpec], y: TensorSpec | None) -> None:
        self._prepare()
        self._sweep(ends.initial, ends.final, self.x.v, y, None, backward=False)

    def leave_trails(
        self, forward: Trail, backward: Trail, initial: TensorSpec | None,
        d_ends: Ends[TensorSpec], dy: TensorSpec,
    ) -> None:  # fmt: skip
        self._sweep(initial, None, self.x.v, None, forward, backward=False)
        self._sweep(d_ends.final, d_ends.initial, dy, None, backward, backward=True)

    def gradients(
        self, out: Tokens[TensorSpec], dy: TensorSpec, forward: Trail, backward: Trail
    ) -> None:
        parts = ceil_div(self.K, self._block_k())
        shares = new_shares(self.plan, out, parts)
        self._launch(
            portable_delta_gradients, self.lists.chunks.shape[0] * self.Hk * parts, warps=8,
            dq=_strided(shares.q), dk=_strided(shares.k), dg=_strided(shares.g[0]),
            d_beta=_strided(shares.beta[0]), part_stride=shares.g.strides[0], dy=_strided(dy),
            forward=_trail(forward), backward=_trail(backward), key_heads=self.Hk, V=self.V,
            BLOCK_V=_SLAB, **self._of_chunks(),
        )  # fmt: skip
        plan_finish(self.plan, out, shares, self.x, self.scaling)
