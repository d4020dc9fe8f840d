"""The cases for getting a flagship request's bank back, beside computing it by a prefill."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...memory.inputs import Tokens
from ...memory.ops import memory_step, memory_write
from .case import Case, Workload, relative_error
from .memory_inputs import Sizes, make_banks, make_tokens
from .memory_layer import flagship_layer

PEER = None
BASELINES = ("memory_step",)
COLUMNS = ("us", "peak_mib", "error")
_PAGE_SIZE = 16

# From a pool of two rows and the tokens, to a call that leaves their bank in row 0.
_Means = Callable[[Tensor, Tokens[Tensor]], Callable[[], None]]


def _row(number: int) -> Tensor:
    return torch.tensor([number], device="cuda")


def _write(pool: Tensor, x: Tokens[Tensor]) -> Callable[[], None]:
    return partial(memory_write, pool, _row(0), x.k_idx, x.k, x.v, x.beta, x.g)


def _restore(pool: Tensor, x: Tokens[Tensor]) -> Callable[[], None]:
    layer, T = flagship_layer(), x.v.shape[1]
    layer.reset_rows(pool, [1])
    journal = layer.new_journal(T // _PAGE_SIZE, _PAGE_SIZE)
    table = torch.randperm(len(journal), device="cuda")[None]
    slots = table.mT * _PAGE_SIZE + torch.arange(_PAGE_SIZE, device="cuda")
    layer.append_journal(journal, slots, x)
    return partial(layer.restore_rows, pool, _row(0), journal, table, _row(T))


def _copy(pool: Tensor, x: Tokens[Tensor]) -> Callable[[], None]:
    return partial(flagship_layer().copy_rows, pool, _row(1), _row(0))


def _workload(means: _Means, slots: str = "uniform") -> Workload:
    sizes = Sizes(slots=slots)
    pool, x = make_banks(sizes).repeat(2, 1, 1, 1), make_tokens(sizes)
    call, prefill = means(pool, x), partial(memory_step, pool, _row(1), *x)

    def errors() -> dict[str, float]:
        prefill()
        call()
        return {"bank": relative_error(pool[0], pool[1])}

    return Workload([call], errors, 7e-3, baselines={"memory_step": [prefill]})


CASES = {
    "memory_write": Case(partial(_workload, _write)),
    "memory_write text": Case(partial(_workload, _write, "text")),
    "restore_rows text": Case(partial(_workload, _restore, "text")),
    "copy_rows": Case(partial(_workload, _copy, "text")),
}
