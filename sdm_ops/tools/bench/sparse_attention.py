"""The cases for causal block-sparse attention in bfloat16, against compiled FlexAttention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ...blocksparse.functions import blocksparse_attention
from ...blocksparse.layout import BlockLayout
from ...runtime.torch_internals import flex_backward_tiles
from .blocksparse import local_and_strided
from .case import Case, Workload, cold_sets, normal, relative_error

PEER = None
BASELINES = ("FlexAttention",)
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")
_BATCH, _HEADS, _SIZE = 2, 16, 128

# FlexAttention's tiles must divide a block, and its own choice is 128, with warps to suit.
_TILES = "BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"
_OPTIONS_FOR_64: Any = dict.fromkeys(_TILES, 64) | {
    "num_warps": 4,
    "fwd_num_stages": 3,
    "bwd_num_stages": 2,
}


def _random(side: int) -> Tensor:
    """Its own block and about 15 earlier ones, which differ from row to row and head to head."""
    rows = torch.arange(side, device="cuda")[:, None]
    chosen = torch.rand(_HEADS, side, side, device="cuda") < 15 / (rows + 1)
    return chosen.tril() | torch.eye(side, dtype=torch.bool, device="cuda")


def _flex(mask: Tensor, block: int) -> Callable[..., Any]:
    """Only the diagonal blocks need its mask."""

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks.int().argsort(dim=-1, descending=True, stable=True)
        return blocks.sum(-1)[None].int(), order[None].int()

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return query >= key

    blocks = BlockMask.from_kv_blocks(*listed(mask.triu()), *listed(mask.tril(-1)), block, sees)
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(
        compiled, block_mask=blocks, kernel_options=_OPTIONS_FOR_64 if block == 64 else None
    )


def _attention(T: int, block: int, trains: bool, mask_of: Callable[[int], Tensor]) -> Workload:
    mask = mask_of(T // block)
    layout = BlockLayout(mask, block)
    sets = cold_sets(lambda: tuple(normal(_BATCH, _HEADS, T, _SIZE) for _ in range(3 + trains)))

    def run(attend: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_(trains) for x in inputs[:3]]
        out = attend(*leaves)
        return out.detach(), *(torch.autograd.grad(out, leaves, inputs[3]) if trains else ())

    attends = (
        (lambda q, k, v: blocksparse_attention(q, k, v, layout, causal=True)[0]),
        _flex(mask, block),
    )
    calls, baseline = ([partial(run, attend, *inputs) for inputs in sets] for attend in attends)

    with flex_backward_tiles(block):
        baseline[0]()

    def errors() -> dict[str, float]:
        names = "out", "dq", "dk", "dv"
        return dict(zip(names, map(relative_error, calls[0](), baseline[0]()), strict=False))

    # The backward needs five products where the forward has two. Ours does seven.
    products = 2 * _BATCH * layout.nnz * block**2 * _SIZE * (7 if trains else 2)
    least_bytes = (12 if trains else 4) * sets[0][0].nbytes
    operations = torch.bfloat16, products
    return Workload(
        calls, errors, 1e-2, least_bytes, {"FlexAttention": baseline}, operations=operations
    )


def _building(side: int) -> Workload:
    mask = _random(side)
    build = partial(BlockLayout, mask, 64, 20 * _HEADS * side)

    def errors() -> dict[str, float]:
        got, expected = (x.index[: 3 * int(mask.sum())] for x in (build(), BlockLayout(mask, 64)))
        return {"places": relative_error(got, expected)}

    return Workload([build], errors, 0.0, mask.nbytes)


_MODES = {"forward": False, "train": True}
CASES = {
    **{
        f"{mode} T{T} block{block}": Case(partial(_attention, T, block, trains, local_and_strided))
        for block in (128, 64)
        for mode, trains in _MODES.items()
        for T in (4096, 16384)
    },
    **{
        f"{mode} T16384 block64 random": Case(partial(_attention, 16384, 64, trains, _random))
        for mode, trains in _MODES.items()
    },
    "building a layout T16384 block64": Case(partial(_building, 256)),
}
