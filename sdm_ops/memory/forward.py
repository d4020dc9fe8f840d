"""The forward sweep of the chunked form. For each chunk, from its starting bank M:

u  = X (v - k M)        gather, then solve
y  = q M + B u          the second term for all chunks at the end
M' = decay M + beta k u
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..runtime.cuda import Macro, packed, warps
from .inputs import Requests, Tokens
from .plan import Plan, locate
from .product import Triangle, multiplier, product
from .tiles import vector_width


def narrower(
    plan: Plan, dtype: torch.dtype, width: int, peaks: Tensor, out: Tensor, units: Tensor
) -> Callable[[int, Tensor], None]:
    """A call that scales and converts `x [B, T, H, width]`, from chunk n on, into `out`."""
    narrow = plan.kernel("narrow", "narrow", Value=dtype, Work=plan.work)
    launch, chunks = warps(plan.streams * out.shape[1], early=True), out.shape[1] // plan.shape.C
    rest = packed(peaks, out, units)
    return lambda n, x: narrow(launch, plan.shape, n, chunks, width, plan.tokens, x, *rest)


def by_token(x: Tensor, H: int) -> Tensor:
    """Views [streams, T, ...] as [B, T, H, ...]."""
    return x.unflatten(0, (-1, H)).transpose(1, 2)


def updater(
    plan: Plan, banks: Tensor, versions: Tensor | None, units: Tensor, vec: int
) -> Callable[[int, Tensor], None]:
    """A call that applies the writes of chunk n, given its residuals u, to the columns given."""
    width, (sums, decays, share) = banks.shape[-1], plan.condensed(banks.shape[-1], vec)
    types: dict[str, Macro] = {"Bank": banks.dtype, "Work": plan.work, "VEC": vec}
    condense = plan.kernel("condense", "condense_updates", **types)
    update = plan.kernel("update", "update", **types)
    tasks = warps(plan.streams * plan.tasks * -(-width // (32 * vec)), early=True)
    lists, rest = packed(plan.updates, plan.update_stretches), packed(units, sums, decays)
    steps = packed(plan.tokens, plan.updates, plan.cuts, plan.update_counts, plan.latest)
    steps += packed(banks, versions)

    def apply(n: int, u: Tensor) -> None:
        helpers = warps(plan.streams * share, early=True)
        condense(helpers, plan.shape, n, width, share, *lists, u, *rest)
        update(tasks, plan.shape, n, width, *steps, u, *rest, lists[1])

    return apply


def sweep(plan: Plan, banks: Tensor, v: Tensor, y: Tensor, in_place: bool) -> tuple[Tensor, Tensor]:
    """Fills `y`. Returns the residuals u [streams, N, C, D] and their units [streams, N]."""
    H, T, S, D, C, N = plan.shape
    u, units, peaks = plan.new(C, D, dtype=plan.work), plan.floats(), plan.floats()
    rhs = v.new_empty(plan.streams, C, D, dtype=torch.float32)
    operand = torch.empty_like(rhs, dtype=plan.work)
    versions = None if plan.latest is None else banks.new_empty(plan.streams, S, D)
    # A slab of 256 bytes for each of 65,536 slots stays in L2.
    lanes = 16
    vec = vector_width(banks, lanes)
    gather = plan.kernel("gather", "gather", Bank=banks.dtype, Value=v.dtype, VEC=vec, LANES=lanes)
    launch = warps(plan.streams * -(-D // (lanes * vec)) * C, early=True)
    rest = packed(plan.terms, banks, versions, v, y, rhs, peaks)
    narrow, left = narrower(plan, rhs.dtype, D, peaks, operand, units), by_token(rhs, H)
    update = updater(plan, banks, versions, units, vector_width(banks))
    solve = multiplier(u[:, 0], plan.X[:, 0], operand, Triangle.LOWER_A)
    for n, (residuals, X) in enumerate(zip(u.unbind(1), plan.X.unbind(1), strict=True)):
        gather(launch, plan.shape, n, plan.tokens, *rest)
        narrow(n, left)
        solve(residuals, X, operand)
        if in_place or n + 1 < N:
            update(n, residuals)

    operands = [t.unflatten(0, (-1, H)) for t in (plan.B, u, plan.b_units * units)]
    for first, count, rows in ((0, T // C, C), (T // C, 1, T % C)):
        if count * rows:
            out = y[:, first * C : first * C + count * rows].unflatten(1, (count, rows))
            B, residuals, scales = (t[:, :, first : first + count] for t in operands)
            product(out.permute(0, 3, 1, 2, 4), B, residuals, Triangle.LOWER_A, scales, add=True)
    return u, units


def scan(
    banks: Tensor, x: Tokens, cu_seqlens: Tensor | None, y: Tensor, in_place: bool
) -> tuple[Tensor, Tensor]:
    """Fills `y`. Returns all that the backward needs: u [B, H, T, D] and its units [B, H, T]."""
    B, T, H, D = x.v.shape
    plan = Plan(x, locate(x, Requests(cu_seqlens)), banks.shape[2], in_place=in_place)
    u, units = sweep(plan, banks, x.v, y, in_place)
    units = units[..., None].expand(-1, -1, plan.shape.C).reshape(B, H, -1)
    return u.view(B, H, -1, D)[:, :, :T].contiguous(), units[:, :, :T].contiguous()
