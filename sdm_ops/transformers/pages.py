"""How a `PagedCache` hands its keys and values to attention without copying them."""

import dataclasses

import torch
from torch import Tensor

from ..runtime.torch_internals import LazyTensor


@dataclasses.dataclass
class Reach:
    """How far back a layer of the cache is read. Its attention tells it, since no config does."""

    span: int | None = 0  # the widest window so far. 0 is not yet known, and None is unlimited.
    freed: int = 0  # the columns before this one are gone

    def note(self, span: int | None, first_query: int) -> None:
        if self.freed and (span is None or first_query - span + 1 < self.freed):
            raise ValueError(
                "PagedCache: it has freed keys that left the sliding window, and they are needed "
                "again. The window has grown, or the cache was cropped too far."
            )
        self.span = None if span is None or self.span is None else max(span, self.span)


class Pages(LazyTensor):
    """Stands for the keys or values `[B, Hkv, length, D]`. Our attention reads the pages in place.

    Any other use gathers them, as a model with a latent cache does to expand it.
    """

    pool: Tensor  # [pages, 1, Hkv, D]
    table: Tensor  # [B, length]
    reach: Reach

    def __new__(cls, pool: Tensor, table: Tensor, reach: Reach) -> "Pages":
        (B, length), (_, _, heads, size) = table.shape, pool.shape
        pages = cls.of_shape((B, heads, length, size), like=pool)
        pages.pool, pages.table, pages.reach = pool, table, reach
        return pages

    def compute(self) -> Tensor:
        return self.pool[self.table, 0].transpose(1, 2).contiguous()


def pools_and_table(
    key: Tensor, value: Tensor, query_count: int, span: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of `Pages`, or else of a copy. The queries see `span` columns each."""
    B, _, length, _ = key.shape
    if isinstance(key, Pages) and isinstance(value, Pages) and key.table is value.table:
        key.reach.note(span, length - query_count)
        return key.pool, value.pool, key.table
    k_pool, v_pool = (x.transpose(1, 2).flatten(0, 1)[:, None].contiguous() for x in (key, value))
    table = torch.arange(B * length, device=key.device, dtype=torch.int32)
    return k_pool, v_pool, table.view(B, length)
