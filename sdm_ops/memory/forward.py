"""The forward sweep of the chunked form. For each chunk, from its starting bank M:

u  = X (v - k M)        gather, then solve
y  = q M + B u          the second term for all chunks at the end
M' = decay M + beta k u
"""

import torch
from torch import Tensor

from ..runtime.cuda import Macro, warps
from .inputs import Requests, Tokens
from .plan import Plan, locate
from .product import Triangle, product
from .tiles import vector_width


def narrow(plan: Plan, first: int, x: Tensor, peaks: Tensor, out: Tensor, units: Tensor) -> None:
    """Scales and converts `x [B, T, H, width]`, from chunk `first` on, to `out [streams, T, .]`."""
    chunks = out.shape[1] // plan.shape.C
    plan.kernel("narrow", "narrow", Value=x.dtype, Work=plan.work)(
        warps(plan.streams * out.shape[1], early=True),
        *(plan.shape, first, chunks, x.shape[-1], plan.tokens, x, peaks, out, units),
    )


def by_token(x: Tensor, H: int) -> Tensor:
    """Views [streams, T, ...] as [B, T, H, ...]."""
    return x.unflatten(0, (-1, H)).transpose(1, 2)


def update(
    plan: Plan, n: int, banks: Tensor, versions: Tensor | None, u: Tensor, units: Tensor, vec: int
) -> None:
    """Applies the writes of chunk n, whose residuals are `u`, to the columns given."""
    width = u.shape[-1]
    types: dict[str, Macro] = {"Bank": banks.dtype, "Work": plan.work, "VEC": vec}
    sums, share = plan.condensed(width, vec)
    decays = sums.new_empty(sums.shape[:2])
    plan.kernel("condense", "condense_updates", **types)(
        warps(plan.streams * share, early=True),
        *(plan.shape, n, width, share, plan.updates, plan.update_stretches, u, units, sums, decays),
    )
    plan.kernel("update", "update", **types)(
        warps(plan.streams * plan.tasks * -(-width // (32 * vec)), early=True),
        *(plan.shape, n, width, plan.tokens, plan.updates, plan.cuts, plan.update_counts),
        *(plan.latest, banks, versions, u, units, plan.update_stretches, sums, decays),
    )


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
    for n in range(N):
        gather(
            warps(plan.streams * -(-D // (lanes * vec)) * C, early=True),
            *(plan.shape, n, plan.tokens, plan.terms, banks, versions, v, y, rhs, peaks),
        )
        narrow(plan, n, by_token(rhs, H), peaks, operand, units)
        product(u[:, n], plan.X[:, n], operand, Triangle.LOWER_A)
        if in_place or n + 1 < N:
            update(plan, n, banks, versions, u[:, n], units, vector_width(banks))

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
