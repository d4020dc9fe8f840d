"""How the attention kernels divide their work: pure functions of the shapes and the card."""

import functools
from typing import NamedTuple

from ..common import accumulation
from ..runtime.device import Card
from ..runtime.sizes import ceil_div, next_power_of_two, round_up

# Decoding.

MAX_BLOCK_ROWS = 128
_MIN_ROWS = 8  # the tensor cores' narrow side
_TILE_BYTES = 64 * 128  # a SwizzledTile of 64 keys
_MIN_STRETCH_BITS = 8
_DOUBLING_BITS = 4

# Of loads, for an SM. More only makes them wait on each other.
_BYTES_IN_FLIGHT = 96 * 1024

# A thread's registers for accumulators. With one consumer two blocks should fit on an SM. mma.sync
# also takes its operands through registers.
_SOLE_CONSUMER_REGISTERS = 80
_WGMMA_REGISTERS = 160
_MMA_SYNC_REGISTERS = 96

# Bounds on the small members of SharedStorage, which the kernel asserts.
_BYTES_FOR_EACH_ROW = 168
_BARRIER_BYTES = 256


class DecodeConfig(NamedTuple):
    """Part of the Config of csrc/attention/decode/decode.cu."""

    ROWS: int
    CONSUMERS: int
    WGMMA: bool
    STAGES: int
    BLOCKS_PER_SM: int
    SHARED_BUDGET: int
    K_BLOCKS: int
    V_BLOCKS: int
    MLA: bool


def _accumulator_registers(rows: int, v_blocks: int) -> int:
    """Of all of a block's consumers: for the output, the scores and the softmax."""
    return rows * (v_blocks + 2) // 2


@functools.cache
def decode_config(
    card: Card, wanted_rows: int, D: int, Dv: int, itemsize: int, mla: bool, few_requests: bool
) -> DecodeConfig:
    """Takes as many of a KV head's `wanted_rows` in one pass over its keys as will fit.

    With `few_requests` each is split into many parts, so it pays to have fewer blocks.
    """
    k_blocks, v_blocks = ceil_div(D, 64), ceil_div(Dv, 64)
    wgmma = card.is_hopper and itemsize == 2
    stage_bytes = ceil_div(max(k_blocks, v_blocks) * itemsize, 2) * _TILE_BYTES
    stages_per_tile = 1 if mla else 2
    rows = max(_MIN_ROWS, next_power_of_two(wanted_rows))
    while True:
        consumers = 1 if _accumulator_registers(rows, v_blocks) <= _SOLE_CONSUMER_REGISTERS else 2
        registers = _accumulator_registers(rows, round_up(v_blocks, consumers))
        registers_fit = registers <= consumers * (
            _WGMMA_REGISTERS if wgmma else _MMA_SYNC_REGISTERS
        )

        other_bytes = round_up(rows * (128 * k_blocks + _BYTES_FOR_EACH_ROW) + _BARRIER_BYTES, 1024)
        two_fit = other_bytes + 2 * stages_per_tile * stage_bytes <= card.shared_bytes_each(2)
        blocks = 2 if consumers == 1 and two_fit and not (wgmma and few_requests) else 1
        budget = card.shared_bytes_each(blocks)
        useful_stages = max(stages_per_tile + 1, _BYTES_IN_FLIGHT // blocks // stage_bytes)
        stages = min(useful_stages, (budget - other_bytes) // stage_bytes)

        if registers_fit and stages >= (2 if rows > 16 else 1):
            return DecodeConfig(
                rows // consumers, consumers, wgmma, stages, blocks, budget, k_blocks, v_blocks, mla
            )
        rows //= 2


def choose_workers(most: int, requests: int) -> int:
    """Gives up a few workers if requests of like length then need fewer splits, each a merge."""
    for workers in range(most, most - most // 16 - 1, -1):
        if max(workers, requests) % max(1, min(workers, requests)) == 0:
            return workers
    return most


def invariant_stretches(keys: int) -> int:
    """How many this many keys have with `batch_invariant`, as in attention/stretches.cuh."""
    last = max(keys - 1, 0)
    bits = max(last.bit_length() - 1 - _DOUBLING_BITS, _MIN_STRETCH_BITS)
    bits = min(bits, accumulation.MAX_STRETCH_BITS)
    return ((bits - _MIN_STRETCH_BITS) << _DOUBLING_BITS) + (last >> bits) + 1


# Prefill.

MAX_DECODE_ROWS = 64  # of a request and KV head. Up to here the decode kernel is as quick.
MAX_USUAL_HEAD = 256  # a prefill kernel sums no more columns of V at once, but for MLA on Hopper
_MAX_PREFILL_KEY_SIZE = 512  # but for MLA
_MIN_ROW_USE = 0.9
_INVARIANT_TILE_KEYS = 64  # as in decoding

# The portable kernel's rows, keys and buffers of K and V, from the best to the smallest.
_PORTABLE_TILES = (128, 64, 3), (128, 64, 2), (128, 32, 2), (64, 32, 2), (32, 16, 2)
# Three products stand for each of float32, and on over 32 rows their operands all pass through
# shared memory.
_PORTABLE_FLOAT_TILES = (32, 32, 2), (32, 16, 2), (16, 16, 2), (16, 16, 1)
_PORTABLE_OTHER_BYTES = 1024
_MAX_PORTABLE_QUERY_BYTES = 2**16


class PrefillConfig(NamedTuple):
    """Part of the Config of csrc/attention/prefill/prefill.cu."""

    CONSUMERS: int
    TILE_KEYS: int
    K_BLOCKS: int
    V_BLOCKS: int
    WHOLE_BLOCKS: bool
    MLA: bool

    def rows(self) -> int:
        return 64 if self.MLA else 64 * self.CONSUMERS

    def stretch_floats(self) -> int:
        """Of a block, as in common/attention/stretches.cuh."""
        own_blocks = ceil_div(self.V_BLOCKS, self.CONSUMERS) if self.MLA else self.V_BLOCKS
        return (32 * own_blocks + 2) * 128 * self.CONSUMERS

    def blocks_per_sm(self) -> int:
        return 1

    def columns(self) -> int:
        """Of V, for one launch."""
        return 64 * self.V_BLOCKS


class PortableConfig(NamedTuple):
    """Of the kernel in portable.py."""

    ROWS: int
    TILE_KEYS: int
    BLOCK_D: int
    BLOCK_DV: int
    warps: int
    stages: int
    resident: int  # blocks on an SM

    def rows(self) -> int:
        return self.ROWS

    def stretch_floats(self) -> int:
        return self.ROWS * self.BLOCK_DV

    def blocks_per_sm(self) -> int:
        return self.resident

    def columns(self) -> int:
        return self.BLOCK_DV


def prefill_config(D: int, Dv: int, mla: bool, invariant: bool = False) -> PrefillConfig | None:
    """The largest tiles that registers and two stages of shared memory have room for.

    Without MLA, they are for MAX_USUAL_HEAD columns of V at most.
    """
    is_wide_latent = mla and Dv > MAX_USUAL_HEAD
    Dv = Dv if is_wide_latent else min(Dv, MAX_USUAL_HEAD)
    k_blocks, v_blocks, whole_blocks = ceil_div(D, 64), ceil_div(Dv, 64), D % 64 == Dv % 64 == 0
    if is_wide_latent:
        return PrefillConfig(2, 64, k_blocks, v_blocks, whole_blocks, True)
    if D > _MAX_PREFILL_KEY_SIZE:
        return None
    consumers = 3 if k_blocks == v_blocks == 1 and not invariant else 2
    if invariant:
        tile_keys = _INVARIANT_TILE_KEYS
    elif D > MAX_USUAL_HEAD:
        tile_keys = 32
    else:
        tile_keys = 128 if k_blocks <= 3 and v_blocks <= 2 else 80
    return PrefillConfig(consumers, tile_keys, k_blocks, v_blocks, whole_blocks, False)


@functools.cache
def portable_config(card: Card, D: int, Dv: int, itemsize: int) -> PortableConfig:
    """The best tile that the card's shared memory has room for, or else the smallest."""
    is_half = itemsize == 2
    columns = min(Dv, MAX_USUAL_HEAD if is_half else MAX_USUAL_HEAD // 2)
    block_d, block_dv = (max(16, next_power_of_two(size)) for size in (D, columns))
    for rows, keys, buffers in _PORTABLE_TILES if is_half else _PORTABLE_FLOAT_TILES:
        query_bytes = rows * block_d * (2 if is_half else 8)  # float32 is kept as two terms
        needed = query_bytes + itemsize * buffers * keys * (block_d + block_dv)
        needed += _PORTABLE_OTHER_BYTES
        if needed <= card.shared_bytes and query_bytes <= _MAX_PORTABLE_QUERY_BYTES:
            break
    # With small heads, four warps have registers enough, and two blocks overlap.
    is_small = max(block_d, block_dv) <= 64 and needed <= card.shared_bytes_each(2)
    warps, resident = (4, 2) if is_small else (max(rows // 16, 4), 1)
    # Triton divides its stages between the look-up of the pages and the load of their rows.
    return PortableConfig(rows, keys, block_d, block_dv, warps, 2 * buffers - 1, resident)


def heads_per_block(group: int, rows: int) -> int:
    """The most of a GQA group for which a tile of whole tokens wastes few of its rows."""
    for blocks in range(ceil_div(group, rows), group):
        heads = ceil_div(group, blocks)
        if rows // heads * group >= _MIN_ROW_USE * rows * ceil_div(group, heads):
            return heads
    return 1
