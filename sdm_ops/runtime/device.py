"""What a plan may know of a GPU."""

import functools
from typing import Any, NamedTuple

import torch

_RESERVED_SHARED_BYTES = 1024  # by the system, for each block


class Card(NamedTuple):
    """All that the choice of a kernel may depend on, besides the arguments."""

    capability: int  # 90 for compute capability 9.0
    sms: int
    shared_bytes: int  # the most for one block
    # For 1, 2, ... blocks, how many such clusters run at once if each block fills an SM. It is the
    # driver's answer, and empty without one.
    resident_clusters: tuple[int, ...] = ()

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90

    @property
    def arch(self) -> str:
        return "sm_90a" if self.is_hopper else f"sm_{self.capability}"

    def shared_bytes_each(self, blocks: int) -> int:
        """For each of this many blocks on one SM."""
        return (self.shared_bytes + _RESERVED_SHARED_BYTES) // blocks - _RESERVED_SHARED_BYTES


# The architectures that we claim, each with the SMs of a large card.
KNOWN_CARDS = {
    "sm_80": Card(80, 108, 163 * 1024),  # A100
    "sm_86": Card(86, 84, 99 * 1024),  # A40
    "sm_89": Card(89, 142, 99 * 1024),  # L40S
    "sm_90": Card(90, 132, 227 * 1024),  # H100
    "sm_100": Card(100, 148, 227 * 1024),  # B200
    "sm_103": Card(103, 148, 227 * 1024),  # B300
    "sm_120": Card(120, 170, 99 * 1024),  # RTX 5090
    "sm_121": Card(121, 48, 99 * 1024),  # GB10
}


@functools.cache
def card_of(index: int) -> Card:
    found: Any = torch.cuda.get_device_properties(index)
    if found.major < 8:
        raise RuntimeError(f"sdm_ops needs compute capability 8.0 or later, got {found.name}")
    capability = 10 * found.major + found.minor
    return Card(capability, found.multi_processor_count, found.shared_memory_per_block_optin)
