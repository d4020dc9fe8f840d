"""The FP8 ops in plain PyTorch: what CPU tensors run."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import BLOCK, Mode, Product


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = data.shape[-2:]
    if scale.shape[-2] != rows:
        scale = scale.repeat_interleave(BLOCK, -2)[..., :rows, :]
    return data.to(dtype) * scale.repeat_interleave(BLOCK, -1)[..., :columns]


def quantize(data: Tensor, scale: Tensor, x: Tensor, block_rows: int, pow2: bool) -> None:
    batch, rows, columns = x.shape
    blocks = F.pad(x.float(), (0, -columns % BLOCK, 0, -rows % block_rows))
    blocks = blocks.reshape(batch, scale.shape[1], block_rows, scale.shape[2], BLOCK)
    peak = blocks.abs().amax((2, 4), keepdim=True)
    # A GPU divides by a plain number through its reciprocal, which rounds differently.
    unit = peak.clamp(min=1e-4) / peak.new_full((), 448)
    if pow2:
        unit = ((unit.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    unit = unit.where(peak.isfinite(), torch.nan)
    scale.copy_(unit[:, :, 0, :, 0])
    data.copy_((blocks / unit).flatten(3).flatten(1, 2)[:, :rows, : data.shape[-1]])


def product(out: Tensor, x: Product) -> None:
    work = torch.promote_types(out.dtype, torch.float32)
    a = dequantize(x.a, x.a_scale, work)

    def weights(group: int) -> Tensor:
        return dequantize(x.b[group], x.b_scale[group], work).T

    if not x.accumulate:
        out.zero_()
    index = [] if x.grouping is None else x.grouping.tolist()
    if x.mode == Mode.DENSE:
        out[0] = a[0] @ weights(0) + (0 if x.bias is None else x.bias)
    elif x.mode == Mode.OUTER:
        b, ends = weights(0), [a.shape[-1]] if x.grouping is None else index
        for group, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
            out[group] += a[0, :, begin:end] @ b[begin:end]
    elif x.mode == Mode.MASKED:
        for group, count in enumerate(index):
            out[group, :count] = a[group, :count] @ weights(group)
    elif x.mode == Mode.OFFSETS:
        for group, (begin, end) in enumerate(itertools.pairwise([0, *index])):
            out[0, begin:end] = a[0, begin:end] @ weights(group)
    else:
        for group in {group for group in index if group >= 0}:
            rows = x.grouping == group
            out[0, rows] = (a[0, rows] @ weights(group)).to(out.dtype)
