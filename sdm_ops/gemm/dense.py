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
    groups, rows = G, min(M, x.expected_rows or M)
    if x.mode in (Mode.OFFSETS, Mode.ROW_GROUPS):
        groups = max(1, min(G, M))
        rows = ceil_div(M, groups)
    k_blocks = ceil_div(K, BLOCK * G if x.mode is Mode.WGRAD else BLOCK)
    return tiles.Workload(x.mode, groups, rows, N, k_blocks)


def _plan_hopper(
    plan: PlanBuilder,
    out: TensorSpec,
    x: Product[TensorSpec],
    problem: Problem,
    tile: tiles.Tile,
    rows: int,
) -> None:
    tiles_across = ceil_div(problem.N, tile.block_n)
    tiles_down = ceil_div(problem.M, tile.block_m * tile.multicast) * out.shape[0]
    if x.mode is Mode.OFFSETS:
        tiles_down += problem.G  # each group may end in a part of a tile
    blocks = min(tiles_down * tiles_across, tiles.resident_clusters(plan.card, tile)) * tile.cluster
    weights_per_load = tile.block_n // tile.multicast

    gemm = cuda_kernel(
        "gemm/gemm.cu",
        "fp8_gemm",
        threads=160 * tile.consumers + 64,  # each consumer has a store warp, besides two producers
        pdl=True,
        cluster=tile.cluster,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        MULTICAST=tile.multicast,
        SPLIT_K=tile.split_k,
        SWAP_AB=tile.swap_ab,
        SHARED_BUDGET=plan.card.shared_bytes,
        MODE=x.mode,
        HAS_BIAS=x.bias is not None,
        ACCUMULATE=x.accumulate,
        Out=out.dtype,
        Bias=dtype_or(x.bias, out.dtype),
        GroupIndex=dtype_or(x.grouping, torch.int32),
    )
    launch = gemm(
        blocks,
        out=out,
        a=tensor_map(x.a, tile.block_m),
        b=tensor_map(x.b, weights_per_load),
        a_scale=x.a_scale,
        b_scale=x.b_scale,
        bias=x.bias,
        grouping=x.grouping,
        problem=problem,
        prefetched_k_blocks=_PREFETCHED_BYTES // (blocks * weights_per_load * BLOCK),
        evict_weights_first=rows <= tile.block_m and tile.multicast == 1,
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
    x = Product(x.mode, a, batched(x.a_scale), b, batched(x.b_scale), *x[5:])
    groups = out.shape[0] if x.mode is Mode.WGRAD else b.shape[0]
    problem = Problem(a.shape[1], out.shape[2], a.shape[2], groups)
    work = _workload(x, problem)
    if plan.card.is_hopper:
        tile = tile or tiles.choose_tile(plan.card, work, out.itemsize)
        _plan_hopper(plan, out, x, problem, tile, work.rows)
    else:
        portable.plan_product(plan, out, x, groups, work.rows)
