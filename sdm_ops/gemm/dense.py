"""Plans the FP8 products: dense, grouped, masked and weight-gradient."""

from typing import NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.device import Card
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec, dtype_or
from ..runtime.tma import tensor_map
from . import portable, tiles
from .inputs import BLOCK, Mode, Product, batched

_PREFETCHED_BYTES = 4 * 2**20  # of the weights, into L2 while the previous kernel ends


class Problem(NamedTuple):
    """As in csrc/gemm/scheduler.cuh."""

    M: int
    N: int
    K: int
    G: int


def require_fp8(card: Card) -> None:
    if not card.has_fp8:
        raise NotImplementedError(
            f"sdm_ops: the FP8 ops need a GPU with FP8 tensor cores, from sm_89 on, got {card.arch}"
        )


def _operand(plan: PlanBuilder, x: TensorSpec) -> TensorSpec:
    """TMA takes no stride of 0."""
    is_broadcast = 0 in x.strides and 0 in x.leading_strides()
    return batched(plan.clone(x) if is_broadcast else plan.aligned_rows(x))


def _workload(x: Product[TensorSpec], problem: Problem) -> tiles.Workload:
    M, N, K, G = problem
    mode, groups, rows = x.mode.tiled_as(), G, min(M, x.expected_rows or M)
    if mode in (Mode.OFFSETS, Mode.ROW_GROUPS):
        groups = max(1, min(G, M))
        rows = ceil_div(M, groups)
    k_blocks = ceil_div(K, BLOCK * G if mode is Mode.WGRAD else BLOCK)
    return tiles.Workload(mode, groups, rows, 2 * N if x.gated_scale else N, k_blocks)


def _clusters(
    card: Card, out: TensorSpec, x: Product[TensorSpec], problem: Problem, tile: tiles.Tile
) -> int:
    tiles_across = ceil_div(problem.N, tile.block_n // (2 if x.gated_scale else 1))
    tiles_down = ceil_div(problem.M, tile.block_m * tile.multicast) * out.shape[0]
    if x.mode.tiled_as() is Mode.OFFSETS:
        tiles_down = min(tiles_down + problem.G, problem.M)  # each group may end in part of a tile
    allowed = (x.max_sms or card.sms) // tile.cluster
    return max(1, min(tiles_down * tiles_across, tiles.resident_clusters(card, tile), allowed))


def _plan_hopper(
    plan: PlanBuilder,
    out: TensorSpec,
    x: Product[TensorSpec],
    problem: Problem,
    tile: tiles.Tile,
    rows: int,
) -> None:
    is_gated = x.gated_scale is not None
    blocks = _clusters(plan.card, out, x, problem, tile) * tile.cluster
    weights_per_load = tile.block_n // (2 if is_gated else tile.multicast)
    prefetched_bytes = _PREFETCHED_BYTES if x.mode is Mode.DENSE or x.follows_gated else 0
    dtype = torch.bfloat16 if is_gated else out.dtype

    gemm = cuda_kernel(
        "gemm/gemm.cu",
        "fp8_gemm",
        threads=160 * tile.consumers + 64,  # each consumer has a store warp, besides two producers
        pdl=not x.max_sms,
        cluster=tile.cluster,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        MULTICAST=tile.multicast,
        SPLIT_K=tile.split_k,
        SWAP_AB=tile.swap_ab,
        SHARED_BUDGET=plan.card.shared_bytes,
        CONSTANT_WEIGHTS=x.constant_weights and tile.swap_ab,
        MODE=x.mode,
        HAS_BIAS=x.bias is not None,
        HAS_RESIDUAL=x.residual is not None,
        GATED=is_gated,
        ACCUMULATE=x.accumulate,
        Out=dtype,
        Bias=dtype_or(x.bias, dtype),
        GroupIndex=dtype_or(x.grouping, torch.int32),
    )
    launch = gemm(
        blocks,
        out=None if is_gated else out,
        a=tensor_map(x.a, tile.block_m),
        b=tensor_map(x.b, weights_per_load),
        a_scale=x.a_scale,
        b_scale=x.b_scale,
        bias=x.bias,
        residual=x.residual,
        hidden=out[0] if is_gated else None,
        hidden_scale=x.gated_scale,
        grouping=x.grouping,
        problem=problem,
        prefetched_k_blocks=prefetched_bytes // (blocks * weights_per_load * BLOCK),
        evict_weights_first=rows <= tile.block_m and tile.multicast == 1,
        leaves_sms_free=x.max_sms > 0,
    )
    plan.launch(launch)


def plan_product(
    plan: PlanBuilder, out: TensorSpec, x: Product[TensorSpec], tile: tiles.Tile | None = None
) -> None:
    """On Hopper, `tile` overrides the choice of one."""
    if 0 in out.shape:
        return
    require_fp8(plan.card)
    out, a, b = batched(out), _operand(plan, x.a), _operand(plan, x.b)
    if b.buffer != x.b.buffer:  # a copy, which has just been written
        x = x._replace(constant_weights=False)
    x = Product(x.mode, a, batched(x.a_scale), b, batched(x.b_scale), *x[5:])
    groups = out.shape[0] if x.mode is Mode.WGRAD else b.shape[0]
    problem = Problem(a.shape[1], out.shape[2], a.shape[2], groups)
    work = _workload(x, problem)
    if plan.card.is_hopper:
        if x.gated_scale:
            tile = tile or tiles.gated_tile(work)
        tile = tile or tiles.choose_tile(plan.card, work, out.itemsize)
        if 0 < x.max_sms < tile.cluster:  # otherwise a cap changes no bit
            tile = tiles.Tile(tile.block_m, tile.block_n)
        _plan_hopper(plan, out, x, problem, tile, work.rows)
    else:
        portable.plan_product(plan, out, x, groups, work.rows)
