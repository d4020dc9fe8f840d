"""The cases for compact pools, each beside a dense pool of the same dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...memory.config import MemoryConfig
from ...memory.inputs import Tokens
from ...memory.layer import SparseDeltaMemory
from ...memory.pools.state import Pool
from .case import Case, Workload, normal, relative_error
from .memory_inputs import SIZES, make_tokens
from .memory_layer import HEADS2, HEADS16

PEER = None
BASELINES = ("a dense pool",)
COLUMNS = ("us", "peak_mib", "error")
_CONFIGS = {"heads16": HEADS16, "heads2": HEADS2}
_DECODING, _PREFILLING, _LENGTH = 64, 4, 8192
_STEPS = 8  # whose rows together are more than L2 holds
_PAGE_SIZE = 16

# Readies a pool, and gives the calls to time on it.
_Calls = Callable[[Pool], list[Callable[[], Any]]]


def _layer(config: MemoryConfig) -> SparseDeltaMemory:
    with torch.device("cuda"):
        return SparseDeltaMemory(config).bfloat16().requires_grad_(False)


def _rows(count: int) -> Tensor:
    return torch.arange(count, device="cuda")


def _on_both(layer: SparseDeltaMemory, rows: int, dtype: torch.dtype, calls: _Calls) -> Workload:
    """The error is that of the first call's result, or of the last row's bank if it has none."""
    config = layer.config
    dense = layer.new_pool(rows, dtype)
    compact = layer.new_pool(rows, dtype, min(rows, 16) * config.num_heads * config.slots_per_head)
    ours, theirs = calls(compact), calls(dense)

    def errors() -> dict[str, float]:
        got, expected = ours[0](), theirs[0]()
        if got is None:
            got, expected = compact.to_dense()[-1], dense[-1]
        return {"result": relative_error(got, expected)}

    return Workload(ours, errors, 1e-3, baselines={BASELINES[0]: theirs})


def _layer_step(dtype: torch.dtype = torch.bfloat16) -> Workload:
    torch.compiler.reset()
    layer, rows = _layer(HEADS16), _rows(_DECODING)
    step = torch.compile(layer.step, fullgraph=True, dynamic=False)
    sets = normal(_STEPS, _DECODING, 1, HEADS16.dim)
    return _on_both(
        layer, _DECODING, dtype, lambda pool: [partial(step, x.clone(), pool, rows) for x in sets]
    )


def _layer_prefill(dtype: torch.dtype = torch.bfloat16) -> Workload:
    torch.compiler.reset()
    layer, rows, x = _layer(HEADS16), _rows(_PREFILLING), normal(_PREFILLING, _LENGTH, HEADS16.dim)
    step = torch.compile(layer.step, fullgraph=True, dynamic=False)

    def prefill(pool: Pool) -> Tensor:
        layer.reset_rows(pool, rows)
        return step(x, pool, rows)

    return _on_both(layer, _PREFILLING, dtype, lambda pool: [partial(prefill, pool)])


def _recorded(name: str, B: int, T: int) -> tuple[SparseDeltaMemory, Tokens[Tensor]]:
    return _layer(_CONFIGS[name]), make_tokens(SIZES[name]._replace(B=B, T=T))


def _op_step(name: str, dtype: torch.dtype = torch.bfloat16) -> Workload:
    """After a prompt of 1,024 tokens."""
    (layer, x), rows = _recorded(name, _DECODING, 1024 + _STEPS), _rows(_DECODING)
    parts = zip(*(t.split([1024] + [1] * _STEPS, 1) for t in x), strict=True)
    prompt, *steps = [Tokens(*part) for part in parts]

    def calls(pool: Pool) -> list[Callable[[], Any]]:
        layer.write_rows(pool, rows, prompt)
        return [partial(layer.step_rows, pool, rows, step) for step in steps]

    return _on_both(layer, _DECODING, dtype, calls)


def _op_prefill(name: str, dtype: torch.dtype = torch.bfloat16) -> Workload:
    (layer, x), rows = _recorded(name, _PREFILLING, _LENGTH), _rows(_PREFILLING)

    def prefill(pool: Pool) -> Tensor:
        layer.reset_rows(pool, rows)
        return layer.step_rows(pool, rows, x)

    return _on_both(layer, _PREFILLING, dtype, lambda pool: [partial(prefill, pool)])


def _fork(name: str) -> Workload:
    """A prefix hit from a snapshot."""
    (layer, x), (source, target) = _recorded(name, 1, _LENGTH), _rows(2)[:, None]

    def calls(pool: Pool) -> list[Callable[[], Any]]:
        layer.write_rows(pool, source, x)
        return [partial(layer.copy_rows, pool, source, target)]

    return _on_both(layer, 2, torch.bfloat16, calls)


def _restore(name: str) -> Workload:
    """The same from a journal."""
    layer, x = _recorded(name, 1, _LENGTH)
    journal = layer.new_journal(_LENGTH // _PAGE_SIZE, _PAGE_SIZE)
    layer.append_journal(journal, _rows(_LENGTH), x)
    prefix = _rows(1), journal, _rows(len(journal))[None], _rows(1) + _LENGTH
    return _on_both(
        layer, 1, torch.bfloat16, lambda pool: [partial(layer.restore_rows, pool, *prefix)]
    )


CASES = {
    "step": Case(_layer_step),
    "prefill": Case(_layer_prefill),
    "step float32": Case(partial(_layer_step, torch.float32)),
    "prefill float32": Case(partial(_layer_prefill, torch.float32)),
    **{
        f"{call} {name}": Case(partial(make, name))
        for name in _CONFIGS
        for call, make in dict(
            step_rows=_op_step, prefill=_op_prefill, copy_rows=_fork, restore_rows=_restore
        ).items()
    },
}
