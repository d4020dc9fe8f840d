"""The memory layer's methods that manage its requests' state: pools and journals."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn

from ..config import MemoryConfig
from ..inputs import Tokens
from ..ops import memory_step, memory_write
from . import compact_ops
from .compact import CompactPool
from .journal import Record
from .ops import _memory_append, _memory_copy, _memory_reset, _memory_restore

_Indices = Tensor | Sequence[int]
Pool = Tensor | CompactPool


def _indices(given: _Indices, like: Pool) -> Tensor:
    if isinstance(given, Tensor):
        return given
    return torch.tensor(given, dtype=torch.int64, device=like.device)


class RequestState(nn.Module):
    """A base of `SparseDeltaMemory`. Given tensors, no method synchronises."""

    config: MemoryConfig

    def _bank(self) -> Tensor:
        """The initial bank, `[H, S, D]`, in the weights' dtype."""
        raise NotImplementedError

    @overload
    def new_pool(self, n: int, dtype: torch.dtype | None = None) -> Tensor: ...

    @overload
    def new_pool(self, n: int, dtype: torch.dtype | None, capacity: int) -> CompactPool: ...

    @torch.no_grad()
    def new_pool(
        self, n: int, dtype: torch.dtype | None = None, capacity: int | None = None
    ) -> Pool:
        """`n` copies of the initial bank, `[n, H, S, D]`, by default in float32.

        With a `capacity`, it is a `CompactPool`, whose rows share room for that many written slots.

        A 16-bit pool takes half the room, but decoding rounds a slot at each write. bfloat16 then
        loses a decay slower than about `g = -2e-3`, float16 one slower than `-2.5e-4`, and float32
        one slower than `-3e-8`.
        """
        bank = self._bank()
        dtype = dtype or torch.promote_types(bank.dtype, torch.float32)
        if capacity is not None:
            return CompactPool.empty((n, *bank.shape), capacity, dtype, bank.device, self._bank)
        return bank.new_empty(n, *bank.shape, dtype=dtype).copy_(bank)

    @torch.no_grad()
    def step_rows(
        self,
        pool: Pool,
        rows: Tensor,
        tokens: Tokens[Tensor],
        cu_seqlens: Tensor | None = None,
        commit: Tensor | None = None,
        max_seqlen: int | None = None,
    ) -> Tensor:
        """`memory_step` on either kind of pool, for the `tokens` of `project_in`."""
        if isinstance(pool, CompactPool):
            state = *pool.tensors, self._bank(), rows
            return compact_ops._compact_step(*state, *tokens, cu_seqlens, commit, max_seqlen)
        return memory_step(pool, rows, *tokens, cu_seqlens, commit, max_seqlen=max_seqlen)

    @torch.no_grad()
    def write_rows(
        self,
        pool: Pool,
        rows: Tensor,
        tokens: Tokens[Tensor],
        cu_seqlens: Tensor | None = None,
        commit: Tensor | None = None,
        max_seqlen: int | None = None,
    ) -> None:
        """The same for `memory_write`. It commits drafts that `step_rows` has verified."""
        k_idx, k, v, beta, g, *_ = tokens
        if isinstance(pool, CompactPool):
            state = *pool.tensors, self._bank(), rows
            compact_ops._compact_write(*state, k_idx, k, v, beta, g, cu_seqlens, commit, max_seqlen)
        else:
            memory_write(pool, rows, k_idx, k, v, beta, g, cu_seqlens, commit, -1, max_seqlen)

    @torch.no_grad()
    def reset_rows(self, pool: Pool, rows: _Indices) -> None:
        """Returns `pool[rows]` to the initial bank, for new requests. Skips negative rows."""
        if isinstance(pool, CompactPool):
            compact_ops._compact_reset(*pool.tensors, _indices(rows, pool))
        else:
            _memory_reset(pool, _indices(rows, pool), self._bank())

    @torch.no_grad()
    def copy_rows(self, pool: Pool, sources: _Indices, targets: _Indices) -> None:
        """Forks requests: `pool[targets] = pool[sources]`, with no copy in between.

        All sources are read before any target is written, so beams may trade rows.

        Args:
            pool: From `new_pool`.
            sources: `[N]`, up to 2,048.
            targets: `[N]`, all different. A pair with a negative row is skipped.

        Raises:
            ValueError: For a wrong shape, and on the CPU for a bad row, or for copies that do not
                fit in a `CompactPool`. A GPU skips such a pair.
        """
        pairs = _indices(sources, pool), _indices(targets, pool)
        if isinstance(pool, CompactPool):
            compact_ops._compact_copy(*pool.tensors, *pairs)
        else:
            _memory_copy(pool, *pairs)

    def _journal_record(self) -> Record:
        config, bank = self.config, self._bank()
        H, _, D = bank.shape
        return Record.of(H, D, config.num_writes, config.key_weighted_decay, bank.dtype)

    @property
    def journal_bytes(self) -> int:
        """What a journal needs for each token: a multiple of 16."""
        return self._journal_record().bytes

    def new_journal(self, pages: int, page_size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """An empty journal, `[pages, page_size, journal_bytes / dtype.itemsize]`.

        Its elements are only bytes, so a server's own pages serve as well, in any dtype.
        """
        width = self.journal_bytes // dtype.itemsize
        return torch.zeros(pages, page_size, width, dtype=dtype, device=self._bank().device)

    @torch.no_grad()
    def append_journal(self, journal: Tensor, slots: Tensor, tokens: Tokens[Tensor]) -> None:
        """Stores tokens' writes, as `append_kv` stores keys. `step` does this if given a journal.

        Args:
            journal: `[pages, page_size, width]`, with rows that start at multiples of 16 bytes.
            slots: `[B * T]` or `[B, T]`: `page * page_size + offset`. A negative one is skipped.
            tokens: From `project_in`.

        Raises:
            ValueError: For a wrong shape or stride, and on the CPU for a slot past the journal. A
                GPU skips that token.
        """
        k_idx, k, v, beta, g, *_ = tokens
        _memory_append(journal, slots.flatten(), k_idx, k, v.to(self._bank().dtype), beta, g)

    @torch.no_grad()
    def restore_rows(
        self,
        pool: Pool,
        rows: _Indices,
        journal: Tensor,
        page_table: Tensor,
        seq_lens: _Indices,
        max_tokens: int | None = None,
    ) -> None:
        """Gives each row the bank that a request had after its first `seq_lens[i]` tokens.

        Args:
            pool: From `new_pool`.
            rows: `[N]`, all different. A negative one is skipped.
            journal: As `step` or `append_journal` filled it.
            page_table: `[N, max_pages]`. Entries past a request's length are not read.
            seq_lens: `[N]`. With 0, the row is only reset.
            max_tokens: A bound on the sum of `seq_lens`, up to 2^24. The time follows it, so keep
                it tight. The default is all that `page_table` has room for.

        Raises:
            ValueError: For a wrong shape or stride, and on the CPU for a bad index value. On a GPU
                a bad page or length, or one that passes `max_tokens`, fills its row with NaN.
        """
        rows, seq_lens, config = _indices(rows, pool), _indices(seq_lens, pool), self.config
        record = config.num_writes, config.key_weighted_decay
        given: Any = rows, self._bank(), journal, page_table, seq_lens, *record, max_tokens
        if isinstance(pool, CompactPool):
            compact_ops._compact_restore(*pool.tensors, *given)
        else:
            _memory_restore(pool, *given)
