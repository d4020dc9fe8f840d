"""vLLM's scheduler, which also gives each request a row of the banks and room for its writes.

A request that finds no room waits, or pre-empts another, just as it does for pages. A prefix can be
reused only where the banks have a snapshot: see docs/vllm.md.
"""

import bisect
import collections
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from ..ledger import Ledger
from .budget import pool_size
from .messages import ORDERS, Orders, Snapshot

_HEADROOM_STEPS = 4  # of decoding, so that an admission does not at once cause a pre-emption
_REMEMBERED_BLOCKS = 2**18


class _SeenPrefixes:
    """The hashes of recent prompts' blocks, to find where a new prompt parts from them."""

    def __init__(self) -> None:
        self.newer: set[bytes] = set()
        self.older: set[bytes] = set()

    def add(self, hashes: list[bytes]) -> None:
        if len(self.newer) > _REMEMBERED_BLOCKS:
            self.newer, self.older = set(), self.newer
        self.newer.update(hashes)

    def shared_blocks(self, hashes: list[bytes]) -> int:
        return bisect.bisect(
            hashes, False, key=lambda x: x not in self.newer and x not in self.older
        )


class _SchedulesBanks(Scheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.decode_tokens = 1 + self.num_spec_tokens
        self.ledger = Ledger(pool_size(self.vllm_config), _HEADROOM_STEPS * self.decode_tokens)
        self.unsettled: collections.deque[Any] = collections.deque()  # one for each step in flight
        self.joined: dict[str, int] = {}
        self.seen = _SeenPrefixes()
        # By request, the lengths at which it is still to leave a snapshot, and their prefixes.
        self.wanted: dict[str, dict[int, bytes]] = {}
        self.allocate_pages = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self._allocate

    # Prefixes.

    def _prefix(self, request: Any, length: int) -> bytes:
        return request.block_hashes[length // self.hash_block_size - 1]

    def _boundaries(self, request: Any, limit: int) -> range:
        """The lengths at which a hit can end, from the longest."""
        limit = min(limit, len(request.block_hashes) * self.hash_block_size)
        return range(limit - limit % self.block_size, 0, -self.block_size)

    def _get_local_prefix_cache_hit(self, request: Any, limit: int | None = None) -> Any:
        """The longest prefix that has both its pages and a snapshot."""
        limit = request.get_max_cache_hit_length(limit)
        blocks, hit = self.kv_cache_manager.empty_kv_cache_blocks, 0
        for length in self._boundaries(request, limit):
            if self._prefix(request, length) in self.ledger.snapshots:
                found = super()._get_local_prefix_cache_hit(request, length)
                if found[1] == length:
                    blocks, hit = found[:2]
                    break
        shared = self.seen.shared_blocks(request.block_hashes) * self.hash_block_size
        junction = next(iter(self._boundaries(request, min(shared, limit))), 0)
        return blocks, hit, junction if junction > hit else 0, False

    def _awaits_a_snapshot(self, request: Any, hit: int) -> bool:
        """Whether a running request is about to leave one for a longer prefix of this one."""
        lengths = self._boundaries(request, request.get_max_cache_hit_length())
        return any(
            length > hit and length in lengths and self._prefix(request, length) == prefix
            for wanted in self.wanted.values()
            for length, prefix in wanted.items()
        )

    def _want_snapshots(self, request: Any, hit: int) -> None:
        """At the end of the prompt, where it parts from earlier ones, and at each interval."""
        lengths = self._boundaries(request, request.num_prompt_tokens - 1)
        interval = self.cache_config.prefix_cache_retention_interval
        periodic = [length for length in lengths if length % interval == 0] if interval else []
        chosen = sorted({*lengths[:1], request.shared_prefix_boundary, *periodic})
        if wanted := {x: self._prefix(request, x) for x in chosen if x > hit}:
            self.wanted[request.request_id] = wanted
        self.seen.add(request.block_hashes)

    def _take_snapshots(self, name: str, computed: int, tokens: int) -> list[Snapshot]:
        """A step of few tokens may replay a full graph, which cannot stop for a snapshot."""
        wanted, taken = self.wanted[name], []
        for length in [x for x in wanted if x <= computed + tokens]:
            prefix, row = wanted.pop(length), None
            if tokens > self.decode_tokens:
                row = self.ledger.take_snapshot(name, length - computed, prefix)
            if row is not None:
                taken.append(Snapshot(length - computed, row))
        if not wanted:
            del self.wanted[name]
        return taken

    def reset_prefix_cache(self, *arguments: Any, **options: Any) -> bool:
        if is_reset := super().reset_prefix_cache(*arguments, **options):
            self.ledger.drop_snapshots()
            self.wanted.clear()
        return is_reset

    # Room.

    def _allocate(self, request: Any, tokens: int, **options: Any) -> Any:
        """`allocate_slots`, which gives None if either the banks or the pages have no room."""
        name, ledger = request.request_id, self.ledger
        if name in ledger.requests:
            if not ledger.can_extend(name, tokens):
                return None
            if (blocks := self.allocate_pages(request, tokens, **options)) is not None:
                ledger.extend(name, tokens)
            return blocks

        hit = options.get("num_new_computed_tokens", 0)
        start = max(request.num_tokens - hit, tokens), self._prefix(request, hit) if hit else None
        if self._awaits_a_snapshot(request, hit) or not ledger.can_admit(*start):
            return None
        if (blocks := self.allocate_pages(request, tokens, **options)) is not None:
            self.joined[name] = ledger.admit(name, *start)
            if self.kv_cache_manager.enable_caching:
                self._want_snapshots(request, hit)
        return blocks

    def _free_request_blocks(self, request: Any) -> None:
        super()._free_request_blocks(request)
        self.ledger.release(request.request_id)
        self.wanted.pop(request.request_id, None)

    def _handle_stopped_request(self, request: Any) -> bool:
        """A streaming session goes back over its last tokens, which its banks cannot do."""
        if not (is_finished := super()._handle_stopped_request(request)):
            self._free_request_blocks(request)
            request.num_computed_tokens = 0
        return is_finished

    # Steps.

    def _update_after_schedule(self, output: Any) -> None:
        if scheduled := output.num_scheduled_tokens:
            snapshots = {
                name: self._take_snapshots(name, self.requests[name].num_computed_tokens, tokens)
                for name, tokens in scheduled.items()
                if name in self.wanted
            }
            for name, tokens in scheduled.items():
                self.ledger.schedule(name, tokens)
            changes, in_step = self.ledger.finish_step()
            self.unsettled.append(in_step)
            setattr(output, ORDERS, Orders(changes, self.joined, snapshots))
            self.joined = {}
        super()._update_after_schedule(output)

    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        if scheduled.num_scheduled_tokens:
            self.ledger.settle(self.unsettled.popleft(), output.used)
        return super().update_from_output(scheduled, output)


class _SchedulesBanksAhead(_SchedulesBanks, AsyncScheduler):
    """For asynchronous scheduling."""


def new_scheduler(*, vllm_config: Any, **options: Any) -> Scheduler:
    """Stands for a class, since vLLM settles which one it needs after a model has had its say."""
    kind = (
        _SchedulesBanksAhead if vllm_config.scheduler_config.async_scheduling else _SchedulesBanks
    )
    return kind(vllm_config=vllm_config, **options)
