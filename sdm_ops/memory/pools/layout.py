"""The tensors of a compact pool, as its ops take them, and what makes them valid."""

import enum
from collections.abc import Sequence
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ...runtime.checks import Checker
from ...runtime.spec import TensorLike
from ..inputs import MAX_SLOTS

UNWRITTEN = -1  # in a map. csrc/memory/compact/places.cuh has it too.
MAX_CAPACITY = 2**31 - 4  # a place, and what marks a first write to it, fit in an int32


class RowStatus(enum.IntEnum):
    """What `CompactPool.status` says of a row. Only a GPU sets any but the first.

    From `NOT_COPIED` on, the row is not what it was asked to become. Its requests then get NaN,
    until it is reset, or a copy or a restore into it succeeds.

    Attributes:
        READY: The row is as it should be.
        NO_ROOM: Its last step did not fit, and wrote nothing.
        NOT_COPIED: `copy_rows` into it did not fit.
        NOT_RESTORED: `restore_rows` into it did not fit.
        BAD_PREFIX: `restore_rows` was given a bad page or length for it.

    Example:
        >>> RowStatus(1).name
        'NO_ROOM'
    """

    READY = 0
    NO_ROOM = 1
    NOT_COPIED = 2
    NOT_RESTORED = 3
    BAD_PREFIX = 4


class Layout(NamedTuple, Generic[TensorLike]):
    """Every place of the heap stands either in one map, or in the stack of free places."""

    heap: TensorLike  # [capacity, D]
    places: TensorLike  # [P, H, S]: each row's map from a slot to its place, or UNWRITTEN
    free_places: TensorLike  # [capacity]: a stack
    free_count: TensorLike  # [1]: its height
    used: TensorLike  # [P]: the places in each map
    status: TensorLike  # [P]: a RowStatus


def check_layout(check: Checker, pool: Layout[Tensor], dtypes: Sequence[torch.dtype]) -> None:
    check.tensor("heap of the pool", pool.heap, ("capacity", "D"), dtypes)
    check.sizes["1"] = 1
    dims = "PHS", ("capacity",), "1", "P", "P"
    for name, tensor, its_dims in zip(Layout._fields[1:], pool[1:], dims, strict=True):
        check.tensor(f"{name} of the pool", tensor, its_dims, [torch.int32])
    check.within("capacity", check.sizes["capacity"], 0, MAX_CAPACITY)
    check.within("H * S, the slots of a row,", check.sizes["H"] * check.sizes["S"], 1, MAX_SLOTS)
    for name, tensor in zip(Layout._fields, pool, strict=True):
        check.contiguous(f"{name} of the pool", tensor)
