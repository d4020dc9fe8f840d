"""Grouped-query attention, over all earlier tokens or over a sliding window."""

from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...attention.growing import resized
from ...attention.ops import append_kv, append_kv_rotary, paged_attention
from ...attention.varlen.ops import varlen_attention
from ...common.fusing import fusable
from ..architecture import Architecture
from ..batch import Batch
from ..carry import Carry
from ..linear import apply_linear
from .kind import Room


class AttentionState(Protocol):
    """The keys and values of earlier tokens. vLLM keeps them in a class of its own."""

    def attend(self, layer: "Attention", q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """Applies RoPE, stores the new tokens and attends, on `[1, T, heads, head_dim]`."""


@fusable
class Attention(nn.Module):
    attribute: ClassVar[str] = "self_attn"
    takes_carry: ClassVar[bool] = True
    window: int | None

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.heads = architecture.num_attention_heads
        self.kv_heads = architecture.num_key_value_heads
        self.head_dim = architecture.head_dim
        hidden, bias = architecture.hidden_size, architecture.attention_bias
        self.qkv_proj = nn.Linear(hidden, (self.heads + 2 * self.kv_heads) * self.head_dim, bias)
        self.o_proj = nn.Linear(self.heads * self.head_dim, hidden, bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(self.head_dim, architecture.rms_norm_eps) if architecture.qk_norm else None
            for _ in "qk"
        )

    @staticmethod
    def claims(architecture: Architecture, index: int) -> bool:
        return True

    def follow(self, architecture: Architecture, index: int) -> None:
        self.window = architecture.window_of(index)

    def new_state(self) -> "KeysAndValues":
        return KeysAndValues()

    def forward(
        self,
        x: Tensor,
        *,
        batch: Batch,
        state: AttentionState | Carry | None = None,
        norm: nn.RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        by_head = apply_linear(self.qkv_proj, x, norm=norm).unflatten(-1, (-1, self.head_dim))
        q, k, v = by_head.split([self.heads, self.kv_heads, self.kv_heads], -2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        if isinstance(state, Carry):
            out = self._go_on(batch.rotation.apply(q), batch.rotation.apply(k), v, state)
        elif batch.documents is not None:
            q, k = batch.rotation.apply(q), batch.rotation.apply(k)
            out, _ = varlen_attention(
                q, k, v, batch.documents.cu_seqlens, window_left=(self.window or 0) - 1
            )
            if isinstance(state, KeysAndValues):
                state.store(self, k.detach(), v.detach(), batch)
        else:
            assert state is not None
            out = state.attend(self, q, k, v, batch)
        return apply_linear(self.o_proj, out.flatten(-2), residual=residual)

    def _go_on(self, q: Tensor, k: Tensor, v: Tensor, carry: Carry) -> Tensor:
        """It carries the keys and values that later tokens can see. Their queries are zeros."""
        reach = None if self.window is None else self.window - 1
        held, offsets = carry.longest if reach is None else min(carry.longest, reach), None
        if held:
            k, v = (
                torch.cat([carry.continued(earlier[:, -held:], 0).to(x.dtype), x], 1)
                for earlier, x in zip(carry.before, (k, v), strict=True)
            )
            q = F.pad(q, (0, 0, 0, 0, held, 0))
        B, T = k.shape[:2]
        first_kept = 0 if reach is None else max(T - reach, 0)
        carry.keep(k[:, first_kept:].clone(), v[:, first_kept:].clone())
        if held:
            # What a row holds of an earlier document becomes a document of its own.
            rows = torch.arange(B, device=k.device) * T
            starts = rows + (held - carry.lengths).clamp(min=0)
            offsets = F.pad(torch.stack([rows, starts], 1).flatten(), (0, 1), value=B * T)
            q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        out, _ = varlen_attention(q, k, v, offsets, window_left=-1 if reach is None else reach)
        return out.view(B, T, *out.shape[2:])[:, held:]


class KeysAndValues:
    """Two paged caches, each `[pages, page_size, kv_heads, head_dim]`."""

    takes_drafts: ClassVar[bool] = True  # the page table forgets them

    def __init__(self) -> None:
        self.caches: list[Tensor] = []

    def allocate(self, layer: Attention, room: Room) -> None:
        """A GPU's attention has no float32, so a float32 model's caches are bfloat16 there."""
        like, shape = room.like, (room.pages, room.page_size, layer.kv_heads, layer.head_dim)
        dtype = torch.bfloat16 if like.is_cuda and like.itemsize > 2 else like.dtype
        self.caches = [like.new_empty(shape, dtype=dtype) for _ in "kv"]

    def make_room(self, counts: list[int]) -> bool:
        """A server's pages are fixed."""
        return False

    def reset_rows(self, layer: Attention, rows: list[int]) -> None:
        """An earlier request's keys are never read."""

    def select_rows(self, indices: Tensor) -> None:
        """Only the page table has rows."""

    def _follow_paging(self, layer: Attention, like: Tensor, batch: Batch) -> Tensor:
        """Returns the slots of the new tokens."""
        assert batch.requests is not None
        paging = batch.requests.paging[layer.window]
        if not self.caches:
            self.allocate(layer, Room(batch.requests.row_count, 0, 1, like))
        for i, cache in enumerate(self.caches):
            if (ready := resized(cache, paging.resize)) is not cache:
                self.caches[i] = ready
        return paging.slots

    def _append(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        k_cache, v_cache = self.caches
        k, v = (x.flatten(0, 1).to(k_cache.dtype) for x in (k, v))
        append_kv(k_cache, v_cache, k, v, slots)

    def store(self, layer: Attention, k: Tensor, v: Tensor, batch: Batch) -> None:
        """For the training path, whose keys are rotated already."""
        self._append(k, v, self._follow_paging(layer, v, batch))

    def attend(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        requests, rotation = batch.requests, batch.rotation
        assert requests is not None
        slots = self._follow_paging(layer, v, batch)
        k_cache, v_cache = self.caches
        # The kernel that rotates and stores at once needs one dtype, and halves in multiples of 8.
        if k_cache.dtype == q.dtype and layer.head_dim % 16 == 0:
            cos, sin = (x[0, :, 0] for x in rotation)
            rotated = append_kv_rotary(k_cache, v_cache, q[0], k[0], v[0], slots, cos, sin)
        else:
            self._append(rotation.apply(k), v, slots)
            rotated = rotation.apply(q)[0].to(k_cache.dtype)
        out, _ = paged_attention(
            rotated, k_cache, v_cache, requests.paging[layer.window].page_table, requests.seq_lens,
            cu_seqlens_q=requests.cu_seqlens, max_seqlen_q=requests.max_seqlen,
            window_left=(layer.window or 0) - 1,
        )  # fmt: skip
        return out[None] if out.dtype == q.dtype else out[None].to(q.dtype)
