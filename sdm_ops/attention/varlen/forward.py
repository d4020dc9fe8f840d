"""Plans the forward on the prefill kernels, which see the keys as a cache of one long page."""

from ...runtime.builder import PlanBuilder
from ...runtime.spec import TensorSpec
from .. import prefill
from ..inputs import MAX_COUNT, Attention
from ..schedule import Schedule
from .inputs import SelfAttention
from .tiles import in_one_row, list_tiles, most_seen


def plan_forward(
    plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: SelfAttention[TensorSpec]
) -> None:
    q, k, v, out = (in_one_row(plan, tensor) for tensor in (x.q, x.k, x.v, out))
    unlisted = lse[:1, 0, :1]  # stands for the page table and the lengths, which are not read yet
    whole = Attention(
        q, k[None], v[None], unlisted, unlisted[0], scale=x.scale, causal=x.causal,
        window_left=x.window_left, softcap=x.softcap, sinks=x.sinks,
    )  # fmt: skip
    for columns, part, config in prefill.by_columns(plan, out, whole):
        batch, heads = prefill.share_out(plan, part, config)
        tiles = list_tiles(plan, x, batch.tile_tokens, batch.workers)
        prefill.plan_items(
            plan, columns, lse.view(*q.shape[:2]), part._replace(page_table=tiles.page), config,
            batch._replace(page_size=MAX_COUNT), heads, Schedule(tiles.queue, tiles.works),
            most_seen(x),
        )  # fmt: skip
