"""The recurrence written as plainly as possible, sharing no code with the package, and inputs."""

import torch

NAMES = ("k_idx", "k", "v", "beta", "g", "q_idx", "q")
FLOATS = ("k", "v", "beta", "g", "q")


def make_tokens(B, T, H, S, D, W, R, dtype=torch.float32, index=torch.int32, seed=0, **options):
    """Options: `skew` makes some slots hot, `decay` is the largest -g, `per_write` widens g."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def select(count):
        scores = normal(B, T, H, S) + options.get("skew", 0) * offsets
        return scores.topk(count).indices.to(index), normal(B, T, H, count).softmax(-1).to(dtype)

    offsets = normal(B, 1, H, S)
    gates = torch.promote_types(dtype, torch.float32)
    g = torch.rand((B, T, H, W) if options.get("per_write") else (B, T, H), generator=generator)
    beta = torch.rand(B, T, H, generator=generator)
    values = (
        normal(B, T, H, D).to(dtype),
        beta.to(gates),
        -options.get("decay", 0.1) * g.to(gates),
    )
    return dict(zip(NAMES, (*select(W), *values, *select(R)), strict=True))


def token_loop(bank, x, b, begin, end):
    """One sequence from `bank [H, S, D]`. Returns its readings [T, H, D] and its final bank."""
    heads = torch.arange(len(bank))[:, None]
    ys = []
    for t in range(begin, end):
        k_idx, k, v, beta, g, q_idx, q = (x[name][b, t] for name in NAMES)
        rows = bank[heads, k_idx] * g.exp().reshape(len(bank), -1, 1)
        delta = beta[:, None] * (v - (k[..., None] * rows).sum(1))
        bank = bank.index_put((heads, k_idx), rows + k[..., None] * delta[:, None])
        ys.append((q[..., None] * bank[heads, q_idx]).sum(1))
    return torch.stack(ys) if ys else x["v"][b, :0], bank


def exact(x):
    return x.detach().cpu().to(torch.float64 if x.is_floating_point() else torch.int64, copy=True)


def scan(bank, x, offsets=None):
    B, T = x["v"].shape[:2]
    y, finals = torch.zeros_like(x["v"]), []
    spans = [(b, 0, T) for b in range(B)]
    if offsets is not None:
        spans = [(0, offsets[i], offsets[i + 1]) for i in range(len(offsets) - 1)]
    for b, begin, end in spans:
        y[b, begin:end], final = token_loop(bank if bank.dim() == 3 else bank[b], x, b, begin, end)
        finals.append(final)
    return y, torch.stack(finals) if finals else bank.new_zeros(0, *bank.shape[-3:])


def step(pool, rows, x, offsets=None, commit=None, pad_row=-1):
    """Returns the readings and the new pool."""
    pool, x = exact(pool), {name: exact(t) for name, t in x.items()}
    y = torch.zeros_like(x["v"])
    for i, row in enumerate(rows):
        b, begin, end = (i, 0, y.shape[1]) if offsets is None else (0, *offsets[i : i + 2])
        if row >= 0 and row != pad_row:
            y[b, begin:end], final = token_loop(pool[row], x, b, begin, end)
            if commit is not None:
                _, final = token_loop(pool[row], x, b, begin, begin + commit[i])
            pool[row] = final
    return y, pool


def toy(T, device, B=1, dtype=torch.float32, g=0.0):
    """A zero bank, and tokens that all write and read slot 1. It reads 1, 1.5, 1.75, ..."""
    slots = torch.ones(B, T, 1, 1, dtype=torch.int32, device=device)
    one = torch.ones(B, T, 1, 1, dtype=dtype, device=device)
    values = (slots, one, 2 * one, 0.5 * one[..., 0], g * one[..., 0], slots.clone(), one.clone())
    return torch.zeros(1, 2, 1, dtype=dtype, device=device), dict(zip(NAMES, values, strict=True))
