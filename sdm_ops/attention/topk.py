"""Plans attention over chosen keys: each query becomes a request, whose pages hold one key each."""

import math
from typing import NamedTuple

import torch

from ..runtime.builder import PlanBuilder
from ..runtime.checks import error_message
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.spec import TensorSpec
from .inputs import Attention, Chosen
from .prefill import plan_attention

_MAX_PLACES = 2**31 - 1


class KeyPlaces(NamedTuple):
    """As in csrc/attention/list_keys.cu. A key's place is page and offset, times these steps."""

    pages: int
    page_size: int
    page_step: int
    offset_step: int

    @classmethod
    def of(cls, cache: TensorSpec) -> tuple["KeyPlaces", int]:
        """Also returns the stride from one place to the next."""
        (pages, page_size), strides = cache.shape[:2], cache.strides
        followed = strides[0] * (pages > 1), strides[1] * (page_size > 1)
        unit = math.gcd(*followed)
        return cls(pages, page_size, *(stride // max(unit, 1) for stride in followed)), unit

    def total(self) -> int:
        last = (self.pages - 1) * self.page_step + (self.page_size - 1) * self.offset_step
        return last + 1 if self.pages else 0


def _one_key_a_page(cache: TensorSpec, places: KeyPlaces, unit: int) -> TensorSpec:
    return cache.as_strided((places.total(), 1, *cache.shape[2:]), (unit, 0, *cache.strides[2:]))


def plan_topk(plan: PlanBuilder, out: TensorSpec, lse: TensorSpec, x: Chosen[TensorSpec]) -> None:
    (places, k_unit), (v_places, v_unit) = KeyPlaces.of(x.k_cache), KeyPlaces.of(x.v_cache)
    if v_places != places or places.total() > _MAX_PLACES:
        expected = f"to lay out their pages alike, in at most {_MAX_PLACES} equal steps"
        strides = f"strides {x.k_cache.strides} and {x.v_cache.strides}"
        raise ValueError(error_message("topk_attention", "k_cache and v_cache", expected, strides))

    tokens, width = x.slots.shape
    table = plan.empty((tokens, max(width, 1)), torch.int32)
    lengths = plan.empty((tokens,), torch.int32)
    kernel = cuda_kernel(
        "attention/list_keys.cu", "list_keys", threads=512, pdl=True, Slot=x.slots.dtype
    )
    plan.launch(
        kernel(tokens, table=table, lengths=lengths, slots=x.slots, width=width, places=places)
    )
    caches = _one_key_a_page(x.k_cache, places, k_unit), _one_key_a_page(x.v_cache, places, v_unit)
    requests = Attention(
        x.q, *caches, table, lengths, scale=x.scale, sinks=x.sinks, k_scale=x.k_scale,
        v_scale=x.v_scale,
    )  # fmt: skip
    plan_attention(plan, out, lse, requests)
