"""FP8 operands, and their products in float64."""

import torch

E4M3 = torch.float8_e4m3fn


def make_operand(*shape, block_rows=1, seed=0, device="cpu"):
    """Data and scales. The scales differ enough that a wrong one shows."""
    generator, (*lead, rows, K) = torch.Generator(device).manual_seed(seed), shape
    data = torch.randn(shape, generator=generator, device=device) * 100
    scale = torch.rand(
        *lead, -(-rows // block_rows), -(-K // 128), generator=generator, device=device
    )
    return data.clamp(-448, 448).to(E4M3), (scale + 0.2) / 100


def make_exact_operand(*shape, seed=0):
    """Of -448, 0 and 448, which quantise to themselves and which the tensor cores sum exactly.

    Among millions of short sums, their rounding would put a few past `assert_product`'s limit.
    """
    data, scale = make_operand(*shape, seed=seed)
    return (data.float().sign() * 448).to(E4M3), scale


def dequantize(data, scale, block_rows=1):
    rows, columns = (torch.arange(n, device=data.device) for n in data.shape[-2:])
    return data.double() * scale.double()[..., rows[:, None] // block_rows, columns // 128]


def quantize(x, block_rows=1, pow2=False, min_amax=0.0):
    """One block at a time."""
    x = x.detach().float().cpu()
    data = torch.empty_like(x, memory_format=torch.contiguous_format)
    scale = x.new_empty(*x.shape[:-2], -(-x.shape[-2] // block_rows), -(-x.shape[-1] // 128))
    for i in range(scale.shape[-2]):
        for j in range(scale.shape[-1]):
            block = (
                ...,
                slice(i * block_rows, (i + 1) * block_rows),
                slice(j * 128, j * 128 + 128),
            )
            unit = x[block].abs().amax((-2, -1)).clamp(min=max(min_amax, 2**-117)) / 448
            scale[..., i, j] = unit.double().log2().ceil().exp2() if pow2 else unit
            data[block] = x[block] / scale[..., i, j, None, None]
    return data.to(E4M3), scale


def _size_in_the_accumulator(a, b):
    """An instruction adds 32 terms, and cuts each off 13 bits below the largest or the sum so far.

    That sum starts again with each block of 128. This is the root of the squares of both.
    """
    squares = a.square() @ b.square().T
    for first in range(0, a.shape[1], 128):
        for end in range(first + 32, min(first + 128, a.shape[1]), 32):
            squares += (a[:, first:end] @ b[:, first:end].T).square()
    return squares.sqrt()


def assert_product(got, a, b, start=0.0):
    """`got` is `start + a @ b.T` within its rounding and the tensor cores' short accumulator."""
    expected = a @ b.T + start
    rounding = max(torch.finfo(got.dtype).eps / 2, 2**-22)
    limit = rounding * expected.abs() + 2**-9 * _size_in_the_accumulator(a, b) + 1e-7
    wrong = ~((got.to(a.device).double() - expected).abs() <= limit)
    assert got.shape == expected.shape and not wrong.any(), wrong.nonzero()[:5]
