"""Plans the index on the device: finding its tables, building it, and filling unused blocks."""

from typing import NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import CudaKernel, cuda_kernel
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec
from .index import PADDED_FORMAT, Sizes
from .inputs import Layout

_FILLED_TABLES = "places", "sdd_tasks", "row_entries", "row_tasks", "column_entries", "column_tasks"
_FILLING_BLOCKS_PER_SM = 4


class MaskShape(NamedTuple):
    """As in csrc/blocksparse/build_index.cu."""

    H: int
    rows: int
    columns: int
    capacity: int
    sdd_tasks: int
    row_entries: int
    column_entries: int


def table_specs(plan: PlanBuilder, layout: Layout[TensorSpec], *names: str) -> list[TensorSpec]:
    """Some of the index's tables."""
    flat = plan.contiguous(layout.flat)
    found, start = {}, 0
    for name, shape in layout.sizes.table_shapes().items():
        if name in names:
            found[name] = flat.as_strided(shape, (shape[1], 1), start)
        start += shape[0] * shape[1]
    return [found[name] for name in names]


def plan_build_index(plan: PlanBuilder, index: TensorSpec, mask: TensorSpec, sizes: Sizes) -> None:
    def kernel(name: str, threads: int = 128) -> CudaKernel:
        path = "blocksparse/build_index.cu"
        return cuda_kernel(path, name, threads=threads, pdl=True, BLOCK=sizes.block)

    (H, rows, columns), strips = mask.shape, sizes.row_tasks + sizes.column_tasks
    lengths = sizes.blocks, sizes.sdd_tasks, sizes.row_entries, sizes.column_entries
    row_starts, *filled = table_specs(plan, Layout(index, sizes), "row_starts", *_FILLED_TABLES)
    words = plan.empty((H * rows * ceil_div(columns, 32), 2), torch.int32)
    shared = {
        "shape": MaskShape(H, rows, columns, *lengths),
        "row_starts": row_starts,
        "other_starts": plan.empty((sizes.row_tasks + strips + 3,), torch.int32),
    }
    tables = dict(zip(_FILLED_TABLES, filled, strict=True))
    plan.launch(
        kernel("count_blocks").over_warps(H * rows + strips, mask=mask, words=words, **shared)
    )
    plan.launch(kernel("scan_counts", 1024)(4, **shared))
    plan.launch(kernel("fill_index").over_warps(max(strips, 1), words=words, **shared, **tables))


def plan_fill_unused(plan: PlanBuilder, out: TensorSpec, layout: Layout[TensorSpec]) -> None:
    """After the kernel that fills the rest of the sparse result `out`."""
    if layout.sizes.format != PADDED_FORMAT:
        return
    (row_starts,), (Z, capacity, block, _) = table_specs(plan, layout, "row_starts"), out.shape
    kernel = cuda_kernel(
        "blocksparse/fill_unused.cu",
        "fill_unused",
        threads=256,
        pdl=True,
        Value=out.dtype,
        BLOCK=block,
    )
    blocks = min(Z * capacity, _FILLING_BLOCKS_PER_SM * plan.card.sms)
    plan.launch(kernel(blocks, out=out, stored_blocks=row_starts[-1], Z=Z, capacity=capacity))
