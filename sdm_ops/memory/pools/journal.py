"""A paged journal: the record that it keeps of each token, and appending to it."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.builder import PlanBuilder
from ...runtime.checks import Checker, is_known
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.dtypes import E4M3, HALVES, INDICES
from ...runtime.sizes import dense_strides, round_up
from ...runtime.spec import MAX_ALIGNMENT, TensorSpec
from ...runtime.value_checks import check_entries
from ..inputs import Writes, check_writes

# A page is only bytes, so these are all the dtypes that servers give their caches.
PAGE_DTYPES = (*HALVES, torch.float32, E4M3, torch.float8_e5m2, torch.uint8, torch.int8, *INDICES)
MAX_PAGE_SIZE = 2**30
MAX_APPENDED = 2**30  # tokens times heads


class Field(NamedTuple):
    start: int  # in bytes
    shape: tuple[int, ...]
    dtype: torch.dtype

    def of_tensor(self, journal: Tensor) -> Tensor:
        """The view `[pages, page_size, *shape]`."""
        size = math.prod(self.shape) * self.dtype.itemsize
        raw = journal.view(torch.uint8)[..., self.start : self.start + size]
        return raw.view(self.dtype).unflatten(-1, self.shape)

    def of_spec(self, journal: TensorSpec) -> TensorSpec:
        """The same for a kernel, which takes only its address and strides."""
        leading = (s * journal.itemsize // self.dtype.itemsize for s in journal.strides[:2])
        return dataclasses.replace(
            journal,
            shape=(*journal.shape[:2], *self.shape),
            strides=(*leading, *dense_strides(self.shape)),
            dtype=self.dtype,
            offset=journal.offset + self.start,
        )


class Record(NamedTuple):
    """The fields of `Writes`, in that order, each from a multiple of 16 bytes."""

    fields: list[Field]
    bytes: int

    @classmethod
    def of(cls, H: int, D: int, W: int, decay_per_write: bool, values: torch.dtype) -> "Record":
        wide = torch.promote_types(values, torch.float32)
        shapes = ((H, W), (H, W), (H, D), (H,), (H, W) if decay_per_write else (H,))
        fields, end = [], 0
        for shape, dtype in zip(shapes, (torch.int32, wide, values, wide, wide), strict=True):
            fields.append(Field(end, shape, dtype))
            end += round_up(math.prod(shape) * dtype.itemsize, MAX_ALIGNMENT)
        return cls(fields, end)

    @classmethod
    def for_writes(cls, x: Writes[Any]) -> "Record":
        _, _, H, D = x.v.shape
        return cls.of(H, D, x.k.shape[-1], x.g.dim() == 4, x.v.dtype)


def check_journal(check: Checker, journal: Tensor, record: Record) -> None:
    check.tensor("journal", journal, ("pages", "page_size", "width"), PAGE_DTYPES)
    check.within("page_size", check.sizes["page_size"], 1, MAX_PAGE_SIZE)
    if is_known((given := journal.shape[-1] * journal.itemsize) < record.bytes):
        raise check.error("journal", f"with {record.bytes} bytes for each token", given)
    check.aligned("journal", journal, MAX_ALIGNMENT // journal.itemsize)


def check_append(check: Checker, journal: Tensor, slots: Tensor, x: Writes[Tensor]) -> None:
    check_writes(check, x)
    check_journal(check, journal, Record.for_writes(x))
    check.writable("journal", journal)
    check.sizes["B * T"] = tokens = check.sizes["B"] * check.sizes["T"]
    check.tensor("slots", slots, ("B * T",), INDICES)
    check.within("B * T * H", tokens * check.sizes["H"], 0, MAX_APPENDED)


def check_slots(op: str, journal: Tensor, slots: Tensor) -> None:
    capacity = journal.shape[0] * journal.shape[1]
    check_entries(op, "slots", slots, slots >= capacity, f"below {capacity}")


def append(journal: Tensor, slots: Tensor, x: Writes[Tensor]) -> None:
    """The reference."""
    live, page_size = slots >= 0, journal.shape[1]
    places = slots[live] // page_size, slots[live] % page_size
    x = x._replace(k_idx=x.k_idx.where(x.k_idx == x.k_idx.int(), -1))
    for field, given in zip(Record.for_writes(x).fields, x, strict=True):
        field.of_tensor(journal)[places] = given.flatten(0, 1)[live].to(field.dtype)


def plan_append(
    plan: PlanBuilder, journal: TensorSpec, slots: TensorSpec, x: Writes[TensorSpec]
) -> None:
    (B, T, H, D), W = x.v.shape, x.k.shape[-1]
    fields = zip(Writes._fields, Record.for_writes(x).fields, strict=True)
    kernel = cuda_kernel(
        "memory/append_journal.cu",
        "append_journal",
        threads=256,
        pdl=True,
        WriteSlot=x.k_idx.dtype,
        Key=x.k.dtype,
        Value=x.v.dtype,
        Beta=x.beta.dtype,
        Gate=x.g.dtype,
        Slot=slots.dtype,
    )
    launch = kernel(
        B * T * H,
        **{f"to_{name}": field.of_spec(journal) for name, field in fields},
        slots=slots,
        **x._replace(g=x.as_tokens().g_per_write())._asdict(),
        T=T,
        H=H,
        D=D,
        W=W,
        G=W if x.g.dim() == 4 else 1,
        page_size=journal.shape[1],
        capacity=journal.shape[0] * journal.shape[1],
    )
    plan.launch(launch)
