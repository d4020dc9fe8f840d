"""The memory ops: for each, its schema, its fake and its autograd formula.

docs/memory.md is their reference.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.library import op
from ..runtime.sizes import ceil_div
from . import backward, forward, inputs, project, reference, step, tiles, topk
from .inputs import Requests, Tokens


def _topk_outputs(scores: Tensor, factors: Sequence[int], k: int) -> tuple[Tensor, Tensor]:
    inputs.check_topk(scores, factors, k)
    shape = (*scores.shape[:-1], k)
    return scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int32)


def _topk_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.factors = inputs[1]
    ctx.save_for_backward(output[1])


def _topk_gradients(ctx: Any, d_values: Tensor, _: None) -> tuple[Tensor, None, None]:
    return _product_key_topk_backward(d_values, ctx.saved_tensors[0], ctx.factors), None, None


@op(_topk_outputs, save=_topk_save, gradients=_topk_gradients)
def product_key_topk(scores: Tensor, factors: Sequence[int], k: int) -> tuple[Tensor, Tensor]:
    """The best `k` slots of a product key, as `(values, slots)` in ascending order of slot.

    `scores [..., sum(factors)]` holds a score for each column of each factor. A slot is one column
    of every factor, numbered row-major, and scores their sum. `values` is differentiable.
    """
    values, slots = _topk_outputs(scores, factors, k)
    if not checks.uses_kernels(scores):
        return reference.topk(scores, factors, k)
    topk.topk(scores, tuple(factors), values, slots)
    return values, slots


@op(lambda d_values, _, factors: d_values.new_empty(*d_values.shape[:-1], sum(factors)))
def _product_key_topk_backward(d_values: Tensor, slots: Tensor, factors: Sequence[int]) -> Tensor:
    path = topk if checks.uses_kernels(slots) else reference
    return path.topk_backward(d_values, slots, tuple(factors))


def memory_scan(
    bank: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None = None,
    return_bank: bool = False,
) -> tuple[Tensor, Tensor]:
    """Runs the memory over whole sequences, for training. Returns `(y, final_bank)`.

    `bank` is `[H, S, D]` or `[B, H, S, D]` and is not changed. `k_idx, k` are `[B, T, H, W]`;
    `q_idx, q` are `[B, T, H, R]`; `v, y` are `[B, T, H, D]`; `beta` is `[B, T, H]`; `g` is
    `[B, T, H]` or `[B, T, H, W]`. `cu_seqlens` packs documents into one row, each starting from
    `bank`. `final_bank` is empty without `return_bank`.
    """
    arguments = (bank, k_idx, k, v, beta, g, q_idx, q, cu_seqlens, return_bank)
    return torch.ops.sdm.memory_scan.default(*arguments)


def _scan_outputs(bank: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, (cu_seqlens, return_bank) = Tokens(*arguments[:7]), arguments[7:]
    inputs.check_scan(bank, x, cu_seqlens, return_bank)
    B, T, H, D = x.v.shape
    final = bank.new_empty((B, *bank.shape[-3:]) if return_bank else (0,))
    kept = (B, H, T if checks.uses_kernels(bank) else 0)
    u = x.v.new_empty(*kept, D, dtype=tiles.work_dtype(x.v))
    return x.v.new_empty(x.v.shape), final, u, x.v.new_empty(kept, dtype=torch.float32)


def _by_rows(bank: Tensor) -> Tensor:
    return bank if bank.stride(-1) == 1 else bank.contiguous()


def _scan_save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.return_bank = inputs
    ctx.save_for_backward(*tensors, *output[2:])
    ctx.mark_non_differentiable(*output[2 if ctx.return_bank else 1 :])
    ctx.set_materialize_grads(False)


def _scan_gradients(ctx: Any, dy: Tensor | None, d_final: Tensor | None, *_: Any) -> Any:
    saved = ctx.saved_tensors
    dy = torch.zeros_like(saved[3]) if dy is None else dy
    arguments: Any = (*saved, dy, d_final if ctx.return_bank else None)
    d_bank, dk, dv, d_beta, dg, dq = _memory_scan_backward(*arguments)
    return d_bank, None, dk, dv, d_beta, dg, None, dq, None, None


@op(_scan_outputs, save=_scan_save, gradients=_scan_gradients)
def _memory_scan_forward(
    bank: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None,
    return_bank: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Also returns what the backward needs: the scaled residuals u, and their units."""
    x = Tokens(k_idx, k, v, beta, g, q_idx, q)
    y, final, u, units = _scan_outputs(bank, *x, cu_seqlens, return_bank)
    if checks.checks_values(bank):
        inputs.check_values("memory_scan", bank, x, Requests(cu_seqlens))
    banks = final.copy_(bank) if return_bank else _by_rows(bank).expand(len(v), -1, -1, -1)
    if not checks.uses_kernels(bank):
        y = reference.scan(banks, x, cu_seqlens, in_place=return_bank)
    elif y.numel():
        del u  # only its shape was of use
        u, units = forward.scan(banks, x, cu_seqlens, y, in_place=return_bank)
    return y, final, u, units


@op(lambda bank, *rest: [t.new_empty(t.shape) for t in (bank, *Tokens(*rest[:7]).floats())])
def _memory_scan_backward(
    bank: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None,
    u: Tensor,
    u_units: Tensor,
    dy: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """The gradients of bank, k, v, beta, g and q."""
    x = Tokens(k_idx, k, v, beta, g, q_idx, q)
    if not checks.uses_kernels(bank):
        return reference.scan_backward(bank, x, cu_seqlens, dy, d_final)
    if v.numel():
        return backward.scan_backward(_by_rows(bank), x, cu_seqlens, u, u_units, dy, d_final)
    d_bank, *grads = (t.new_zeros(t.shape) for t in (bank, *x.floats()))
    return [d_bank if d_final is None else d_bank.copy_(d_final.sum_to_size(bank.shape)), *grads]


torch.library.define(
    "sdm::memory_scan",
    torch.library.infer_schema(memory_scan, mutates_args=()),
    tags=[torch.Tag.pt2_compliant_tag],
)


@torch.library.impl("sdm::memory_scan", "CompositeImplicitAutograd")
def _scan_without_saved(*arguments: Any) -> tuple[Tensor, Tensor]:
    # The dispatcher leaves off trailing arguments that have their default.
    return _memory_scan_forward(*arguments, *(None, False)[len(arguments) - 8 :])[:2]


def _step_output(pool: Tensor, rows: Tensor, *arguments: Any) -> Tensor:
    x, options = Tokens(*arguments[:7]), arguments[7:]
    inputs.check_step(pool, x, Requests(*options)._replace(rows=rows))
    return x.v.new_empty(x.v.shape)


@op(_step_output, mutates=["pool"])
def memory_step(
    pool: Tensor,
    rows: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    cu_seqlens: Tensor | None = None,
    commit: Tensor | None = None,
    pad_row: int = -1,
) -> Tensor:
    """Runs the memory for serving, updating `pool [P, H, S, D]` in place. Returns `y`.

    Request `i` owns `pool[rows[i]]`; a negative row, or `pad_row`, is padding. The other tensors
    are as in `memory_scan`: `B` requests of `T` tokens, or one row made ragged by `cu_seqlens`.
    With `commit`, only the first `commit[i]` tokens of request `i` reach the pool.
    """
    x = Tokens(k_idx, k, v, beta, g, q_idx, q)
    requests = Requests(cu_seqlens, commit, pad_row, rows)
    y = _step_output(pool, rows, *x, cu_seqlens, commit, pad_row)
    if checks.checks_values(pool):
        inputs.check_values("memory_step", pool, x, requests)
    if not checks.uses_kernels(pool):
        return reference.step(pool, x, requests)
    if y.numel():
        step.step(pool, x, requests, y)
    return y


@op(inputs.check_reset, mutates=["pool"])
def _memory_reset(pool: Tensor, rows: Tensor, bank: Tensor) -> None:
    """Sets `pool[rows] = bank`, skipping negative rows."""
    inputs.check_reset(pool, rows, bank)
    if checks.checks_values(pool):
        check = checks.Checker("reset_rows", pool.device)
        check.entries("rows", rows, rows >= len(pool), f"below {len(pool)}")
    if checks.uses_kernels(pool):
        step.reset(pool, rows, bank)
    else:
        pool[rows[rows >= 0]] = bank.to(pool.dtype)


def _joined(x: Tensor, weights: Sequence[Tensor], _: Sequence[Tensor]) -> Tensor:
    return x.new_empty(x.shape[0], project.starts(weights)[-1])


@op(_joined)
def _memory_project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """The results of several linear layers on `x [tokens, dim]`, from `project.starts` on."""
    out = _joined(x, weights, biases)
    if checks.uses_kernels(x) and x.dtype in checks.HALVES and len(x) <= project.FEW_TOKENS:
        project.project(out, x, weights, biases)
        return out
    for first, weight, bias in zip(project.starts(weights), weights, biases, strict=False):
        out[:, first + len(weight) : first + ceil_div(len(weight), 32) * 32] = 0
        torch.addmm(bias, x, weight.T, out=out[:, first : first + len(weight)])
    return out
