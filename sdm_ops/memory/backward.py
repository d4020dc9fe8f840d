"""The backward of the chunked form, from the residuals u alone.

Columns of the bank are independent, so it takes one slab of them at a time: it replays the writes,
keeping each version of a row, and then sweeps the chunks in reverse. Dot products with rows add
up over the slabs. The pairs within a chunk need only dy, dv and u, once, at the end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.cuda import Launch, Macro, packed, warps
from .forward import by_token, narrower, updater
from .inputs import Requests, Tokens
from .plan import Plan, locate
from .product import Triangle, multiplier, product
from .tiles import vector_width


class _Backward:
    def __init__(self, plan: Plan, u: Tensor, u_units: Tensor, dy: Tensor) -> None:
        _, T, _, D, C, N = plan.shape
        self.plan = plan
        self.u = (F.pad(u, (0, 0, 0, N * C - T)) if T % C else u).reshape(plan.streams, N, C, D)
        self.u_units = u_units[..., ::C].reshape(plan.streams, N).contiguous()
        # dv and dy as matrix operands: the gradients that reach the writes and the reads.
        self.incoming = u.new_empty(2, plan.streams, N, C, D)
        self.start_dots, self.end_dots = (
            plan.floats(C * plan.E, 2),
            plan.floats(C, plan.writes_padded),
        )

        peaks, self.dy_units = plan.floats(), plan.floats()
        plan.kernel("narrow", "measure", Value=dy.dtype, Work=plan.work)(
            warps(plan.chunks * C), plan.shape, plan.tokens, dy, peaks
        )
        narrower(plan, dy.dtype, D, peaks, self.incoming[1].flatten(1, 2), self.dy_units)(0, dy)

    def replay(self, banks: Tensor, columns: slice, vec: int) -> Tensor | None:
        """Every version of every row, in these columns."""
        plan, N = self.plan, self.plan.shape.N
        if N == 1:
            return None
        versions = banks.new_empty(plan.streams, (N - 1) * plan.history, banks.shape[-1])
        update = updater(plan, banks, versions, self.u_units, vec)
        for n, u in enumerate(self.u[:, :-1, :, columns].unbind(1)):
            update(n, u)
        return versions

    def sweep(
        self, banks: Tensor, d_banks: Tensor, d_initial: Tensor | None, columns: slice, vec: int
    ) -> Tensor:
        """Takes `d_banks` from the end back to the start, and finds dv. Returns dv's units."""
        plan, H, C = self.plan, self.plan.shape.H, self.plan.shape.C
        banks, u, incoming = (t[..., columns] for t in (banks, self.u, self.incoming))
        width, versions = banks.shape[-1], self.replay(banks, columns, vec)
        rhs, operand = plan.new(C, width, dtype=torch.float32), u.new_empty(plan.streams, C, width)
        product(rhs, plan.B.mT, incoming[1], Triangle.UPPER_A, plan.b_units * self.dy_units)

        peaks, units = plan.floats(), plan.floats()
        types: dict[str, Macro] = {"Bank": banks.dtype, "Work": plan.work, "VEC": vec}
        gather = plan.kernel("gather", "gather_gradient", **types)
        retreat = plan.kernel("retreat", "retreat", **types, PACKED=d_initial is not None)
        condense = plan.kernel("condense", "condense_marks", **types)
        narrow = narrower(plan, rhs.dtype, width, peaks, operand, units)
        solve = multiplier(incoming[0, :, 0], plan.X[:, 0].mT, operand, Triangle.UPPER_A)
        sums, _, share = plan.condensed(width, vec)
        tokens, helpers, tasks = (warps(plan.streams * n, True) for n in (C, share, plan.tasks))
        entries, rows = (
            packed(plan.tokens, plan.sorted, plan.marks),
            packed(plan.latest, banks, versions),
        )
        final, ends, scales = (
            packed(plan.terms, d_banks),
            packed(peaks, self.end_dots),
            packed(units, self.dy_units),
        )
        results = packed(sums, self.start_dots, plan.mark_stretches, d_banks, d_initial, plan.cuts)
        by_chunk = (
            u,
            rhs,
            rhs.unflatten(0, (-1, H)).movedim(1, 3),
            plan.X.mT,
            incoming[0],
            incoming.movedim(2, 1),
        )
        chunks = list(enumerate(zip(*(t.unbind(1) for t in by_chunk), strict=True)))
        for n, (residuals, left, left_by_token, X, dv, both) in reversed(chunks):
            gather(tokens, plan.shape, n, width, *final, residuals, self.u_units, left, *ends)
            narrow(n, left_by_token)
            solve(dv, X, operand)
            arguments = (*entries, *rows, both, *scales, *results)
            condense(helpers, plan.shape, n, width, share, *arguments[:-3])
            retreat(tasks, plan.shape, n, width, *arguments)
        return units

    def finish_dv(self, units: Tensor, slab: int, dv: Tensor) -> Tensor:
        """Fills `dv`, and returns the common unit that replaces `units [slabs, streams, N]`."""
        plan, common = self.plan, units.amax(0)
        plan.kernel("narrow", "widen", Value=dv.dtype, Work=plan.work)(
            warps(plan.chunks * plan.shape.C),
            *(plan.shape, slab, self.incoming, units, common, dv),
        )
        return common

    def entry_gradients(self, x: Tokens, dv_units: Tensor) -> list[Tensor]:
        """The gradients of k, beta, g and q."""
        plan, (H, T, _, _, C, _) = self.plan, self.plan.shape
        d_pairs = self.u.new_empty(2, *self.u.shape[:3], C, dtype=torch.float32)
        scales = torch.stack([-dv_units, self.dy_units]) * self.u_units
        u = self.u.mT.expand(2, -1, -1, -1, -1)
        product(d_pairs, self.incoming, u, Triangle.LOWER_OUT, scales)

        flows, d_weights = plan.new(C * plan.E, 2), plan.floats(C, plan.E)
        d_betas, d_decays = plan.floats(C, plan.writes_padded), plan.floats(C, plan.writes_padded)
        plan.kernel("entry_gradients", "weight_gradients")(
            Launch(plan.chunks * C * plan.E // 128, 128),
            *(plan.shape, plan.tokens, plan.sorted, plan.cuts, plan.marks, plan.spans, plan.writes),
            *(self.start_dots, self.end_dots, d_pairs, flows, d_weights, d_betas),
        )
        plan.kernel("entry_gradients", "decay_gradients")(
            warps(plan.chunks * plan.tasks),
            *(plan.shape, plan.sorted, plan.cuts, plan.marks, flows, d_decays),
        )
        d_weights, d_betas, dg = (
            by_token(t.flatten(1, 2), H)[:, :T] for t in (d_weights, d_betas, d_decays)
        )
        W, R, reads = x.k.shape[-1], x.q.shape[-1], d_weights[..., plan.writes_padded :]
        dg = dg[..., :W] if x.g.dim() == 4 else dg.sum(-1)
        grads = (d_weights[..., :W], d_betas.sum(-1), dg, reads[..., :R])
        likes = (x.k, x.beta, x.g, x.q)
        return [t.new_empty(t.shape).copy_(d) for t, d in zip(likes, grads, strict=True)]


def scan_backward(
    bank: Tensor,
    x: Tokens,
    cu_seqlens: Tensor | None,
    u: Tensor,
    u_units: Tensor,
    dy: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    """The gradients of bank, k, v, beta, g and q."""
    (B, _, H, D), S = x.v.shape, bank.shape[-2]
    banks, vec = bank.expand(B, H, S, D), vector_width(bank)
    plan = Plan(x, locate(x, Requests(cu_seqlens)), S, backward=True)
    backward = _Backward(plan, u, u_units, dy)

    d_bank, units, slab = bank.new_empty(bank.shape), [], 32 * vec
    for columns in (slice(first, first + slab) for first in range(0, D, slab)):
        out = d_bank[..., columns]
        d_banks = bank.new_empty(B, H, S, out.shape[-1])
        d_banks.zero_() if d_final is None else d_banks.copy_(d_final[..., columns])
        d_initial = None if cu_seqlens is None else torch.zeros_like(out, dtype=torch.float32)
        units.append(backward.sweep(banks, d_banks.flatten(0, 1), d_initial, columns, vec))
        if d_initial is not None:
            out.copy_(d_initial)
        elif bank.dim() == 3 and B > 1:
            torch.sum(d_banks, 0, out=out)
        else:
            out.copy_(d_banks.view_as(out))
    del plan.X, plan.B, plan.updates

    dv = x.v.new_empty(x.v.shape)
    dk, d_beta, dg, dq = backward.entry_gradients(
        x, backward.finish_dv(torch.stack(units), slab, dv)
    )
    return [d_bank, dk, dv, d_beta, dg, dq]
