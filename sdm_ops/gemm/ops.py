"""The FP8 quantiser and products. docs/gemm.md is their reference."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.call import Call
from ..runtime.dtypes import E4M3, FLOATS
from ..runtime.op import LIBRARY, OPS, op
from ..runtime.torch_internals import reroute_in_aot_inductor
from . import inputs, reference
from .dense import plan_product
from .inputs import Mode, Product, ScaleRule
from .quantize import plan_quantize


@op()
def fp8_quantize(
    call: Call,
    x: Tensor,
    block_rows: int = 1,
    pow2: bool = False,
    min_amax: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Quantises to e4m3 with block scales, so that `x ~ data * scale`. It has no gradient.

    Args:
        x: `[..., rows, K]`, bfloat16, float16 or float32, with `K` a multiple of 16. A transposed
            view is read in place.
        block_rows: 1 for activations or 128 for weights. A block is that many rows by 128 values.
        pow2: Rounds each scale up to a power of two (UE8M0).
        min_amax: The floor under a block's largest magnitude, `amax`. Values far below it lose
            their digits. With the default of 0, the floor is 2^-117.

    Returns:
        `data`, e4m3 in `x`'s shape, and the float32 `scale [..., ceil(rows / block_rows),
        ceil(K / 128)]`, which is `max(amax, min_amax) / 448`. A block that holds NaN or infinity
        becomes all NaN.

    Raises:
        ValueError: For a wrong shape, `block_rows` or `min_amax`.
        TypeError: For a wrong dtype.
        NotImplementedError: On a GPU before sm_89, as do all the FP8 ops.

    Example:
        >>> data, scale = fp8_quantize(torch.full((2, 256), 896.0))
        >>> data[0, 0].item(), scale.tolist()
        (448.0, [[2.0, 2.0], [2.0, 2.0]])
    """
    rule = ScaleRule(block_rows, pow2, min_amax)
    inputs.check_quantize(call.check, x, rule)
    scale_shape, order = rule.scale_layout(x.shape)
    data = call.empty(x.shape, E4M3)
    scale = call.empty(scale_shape, torch.float32, order)
    call.fill(reference.quantize, plan_quantize, data, scale, x, rule)
    return data, scale


def _multiply(call: Call, x: Product[Tensor], dtype: torch.dtype = torch.bfloat16) -> Tensor:
    inputs.check_product(call.check, x)
    call.check.dtype("out_dtype", dtype, FLOATS)
    call.check_values(inputs.check_grouping, x)
    out = call.empty((*x.a.shape[:-1], x.b.shape[-2]), dtype)
    call.fill(reference.product, plan_product, out, x)
    return out


@op()
def fp8_gemm(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    max_sms: int = 0,
) -> Tensor:
    """The block-scaled product `a @ b.T + bias`. It has no gradient: `fp8_linear` does.

    Args:
        a: `[M, K]`, e4m3. `K` is a multiple of 16.
        a_scale: `[M, ceil(K / 128)]`, float32, in any strides.
        b: `[N, K]`, e4m3. `N` is a multiple of 16.
        b_scale: `[ceil(N / 128), ceil(K / 128)]`, float32.
        bias: `[N]`, of any float dtype.
        out_dtype: bfloat16, float16 or float32.
        max_sms: If positive, it keeps to this many SMs, so that communication can overlap it.

    Returns:
        `[M, N]`.

    Raises:
        ValueError: For a wrong shape or device.
        TypeError: For a wrong dtype.

    Example:
        >>> x, weight = torch.ones(2, 128), torch.ones(16, 128)
        >>> fp8_gemm(*fp8_quantize(x), *fp8_quantize(weight, 128)).unique().tolist()
        [128.0]
    """
    x = Product(Mode.DENSE, a, a_scale, b, b_scale, bias=bias, max_sms=max_sms)
    return _multiply(call, x, out_dtype)


@op()
def fp8_gemm_grouped(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    offsets: Tensor | None = None,
    row_groups: Tensor | None = None,
    max_sms: int = 0,
) -> Tensor:
    """The grouped product of an MoE layer: each row of `a` by its group's weights. No gradient.

    Give either `offsets` or `row_groups`. They stay on the device.

    Args:
        a: `[M, K]`, e4m3, with each group's rows together.
        a_scale: `[M, ceil(K / 128)]`, float32.
        b: `[G, N, K]`, e4m3. `N` and `K` are multiples of 16.
        b_scale: `[G, ceil(N / 128), ceil(K / 128)]`, float32.
        offsets: `[G]`: each group's end row, with no alignment. Later rows are padding.
        row_groups: `[M]`: each row's group, or a negative number for padding. Each run of one
            group starts on a multiple of 128.
        max_sms: If positive, it keeps to this many SMs, so that communication can overlap it.

    Returns:
        `[M, N]` in bfloat16, with zeros for padding.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for a bad index value. On a GPU
            that gives NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> a = fp8_quantize(torch.ones(3, 16))
        >>> b = fp8_quantize(torch.stack([torch.ones(16, 16), torch.full((16, 16), 2.0)]), 128)
        >>> fp8_gemm_grouped(*a, *b, offsets=torch.tensor([1, 2]))[:, 0].tolist()
        [16.0, 32.0, 0.0]
    """
    mode, grouping = inputs.choose_grouping(call.check, offsets, row_groups)
    return _multiply(call, Product(mode, a, a_scale, b, b_scale, grouping, max_sms=max_sms))


@op()
def fp8_gemm_masked(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    counts: Tensor,
    expected_rows: int = 0,
    max_sms: int = 0,
) -> Tensor:
    """The masked grouped product of MoE decoding: `a[g, :counts[g]] @ b[g].T`. No gradient.

    Args:
        a: `[G, M, K]`, e4m3.
        a_scale: `[G, M, ceil(K / 128)]`, float32.
        b: `[G, N, K]`, e4m3. `N` and `K` are multiples of 16.
        b_scale: `[G, ceil(N / 128), ceil(K / 128)]`, float32.
        counts: `[G]`: each group's live rows, on the device.
        expected_rows: A typical count. It only steers the choice of tiles.
        max_sms: If positive, it keeps to this many SMs, so that communication can overlap it.

    Returns:
        `[G, M, N]` in bfloat16. Rows that are not live are unspecified.

    Raises:
        ValueError: For a wrong shape or device, and on the CPU for a bad count. On a GPU that makes
            its group NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> a, b = fp8_quantize(torch.ones(2, 4, 16)), fp8_quantize(torch.ones(2, 16, 16), 128)
        >>> fp8_gemm_masked(*a, *b, torch.tensor([4, 1]))[1, 0, 0].item()
        16.0
    """
    x = Product(
        Mode.MASKED, a, a_scale, b, b_scale, counts, expected_rows=expected_rows, max_sms=max_sms
    )
    return _multiply(call, x)


@op(mutates=["out"])
def fp8_wgrad(
    call: Call,
    out: Tensor,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    offsets: Tensor | None = None,
    max_sms: int = 0,
) -> None:
    """Accumulates a weight gradient in place: `out += a @ b.T`, where `K` runs over the tokens.

    Args:
        out: `[M, N]`, or `[G, M, N]` with `offsets`, in float32. Its last stride is 1, and its rows
            start at multiples of 4 elements.
        a: `[M, K]`, e4m3. `K` is a multiple of 16.
        a_scale: `[M, ceil(K / 128)]`, float32.
        b: `[N, K]`, e4m3. `N` is a multiple of 16.
        b_scale: `[N, ceil(K / 128)]`, float32: one for each row, like `a_scale`.
        offsets: `[G]`: each group's end in `K`, a multiple of 128 or `K` itself.
        max_sms: If positive, it keeps to this many SMs, so that communication can overlap it.

    Raises:
        ValueError: For a wrong shape, stride or device, and on the CPU for a bad offset. On a GPU
            that makes its group NaN.
        TypeError: For a wrong dtype.

    Example:
        >>> out, operand = torch.ones(16, 16), fp8_quantize(torch.full((16, 32), 448.0))
        >>> fp8_wgrad(out, *operand, *operand)
        >>> out[0, 0].item() == 1 + 32 * 448**2
        True
    """
    x = Product(Mode.WGRAD, a, a_scale, b, b_scale, offsets, accumulate=True, max_sms=max_sms)
    inputs.check_wgrad(call.check, out, x)
    call.check_values(inputs.check_grouping, x)
    call.fill(reference.product, plan_product, out, x)


@op(title="fp8_gemm")
def _fp8_gemm_in_package(
    call: Call,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: str,
    max_sms: int = 0,
) -> Tensor:
    """`fp8_gemm` in an AOTInductor package, which cannot load a dtype, or reads it as another."""
    x = Product(Mode.DENSE, a, a_scale, b, b_scale, bias=bias, max_sms=max_sms)
    return _multiply(call, x, getattr(torch, out_dtype))


def gemm_with_named_dtype(*arguments: Any) -> Tensor:
    """Takes `fp8_gemm`'s arguments, and calls the form of it that AOTInductor can load too."""
    *tensors, dtype, max_sms = OPS["fp8_gemm"].with_defaults(arguments)
    return torch.ops.sdm._fp8_gemm_in_package(*tensors, str(dtype).removeprefix("torch."), max_sms)


reroute_in_aot_inductor(OPS["fp8_gemm"].overload, gemm_with_named_dtype, LIBRARY)
