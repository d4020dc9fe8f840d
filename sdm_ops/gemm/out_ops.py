"""The FP8 products that write into the caller's buffer, as DeepGEMM's do."""

from torch import Tensor

from ..runtime.call import Call
from ..runtime.op import op
from . import inputs, reference
from .dense import plan_product
from .inputs import Mode, Product


def _multiply_into(call: Call, out: Tensor, x: Product[Tensor]) -> None:
    inputs.check_product(call.check, x)
    inputs.check_out(call.check, out, x)
    call.check_values(inputs.check_grouping, x)
    call.fill(reference.product_in_place, plan_product, out, x)


@op(mutates=["out"])
def fp8_gemm_out(
    call: Call,
    out: Tensor,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    max_sms: int = 0,
) -> None:
    """`fp8_gemm`, whose other arguments and errors it has, into `out`.

    Args:
        out: `[M, N]`, bfloat16, float16 or float32. Its last stride is 1, and its rows start at
            multiples of 16 bytes.

    Example:
        >>> out, x, weight = torch.empty(2, 16), torch.ones(2, 128), torch.ones(16, 128)
        >>> fp8_gemm_out(out, *fp8_quantize(x), *fp8_quantize(weight, 128))
        >>> out.round().unique().tolist()
        [128.0]
    """
    _multiply_into(
        call, out, Product(Mode.DENSE, a, a_scale, b, b_scale, None, bias, max_sms=max_sms)
    )


@op(mutates=["out"])
def fp8_gemm_grouped_out(
    call: Call,
    out: Tensor,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    offsets: Tensor | None = None,
    row_groups: Tensor | None = None,
    max_sms: int = 0,
) -> None:
    """`fp8_gemm_grouped`, whose other arguments and errors it has, into `out`.

    Args:
        out: `[M, N]`, as for `fp8_gemm_out`. Its rows of padding become zeros.

    Example:
        >>> a, b = fp8_quantize(torch.ones(2, 16)), fp8_quantize(torch.ones(1, 16, 16), 128)
        >>> fp8_gemm_grouped_out(out := torch.empty(2, 16), *a, *b, torch.tensor([1]))
        >>> out[:, 0].round().tolist()
        [16.0, 0.0]
    """
    mode, grouping = inputs.choose_grouping(call.check, offsets, row_groups)
    _multiply_into(call, out, Product(mode, a, a_scale, b, b_scale, grouping, max_sms=max_sms))


@op(mutates=["out"])
def fp8_gemm_masked_out(
    call: Call,
    out: Tensor,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    counts: Tensor,
    expected_rows: int = 0,
    max_sms: int = 0,
) -> None:
    """`fp8_gemm_masked`, whose other arguments and errors it has, into `out`.

    Args:
        out: `[G, M, N]`, as for `fp8_gemm_out`. Rows that are not live are left as they are.

    Example:
        >>> a, b = fp8_quantize(torch.ones(1, 2, 16)), fp8_quantize(torch.ones(1, 16, 16), 128)
        >>> fp8_gemm_masked_out(out := torch.ones(1, 2, 16), *a, *b, torch.tensor([1]))
        >>> out[0, :, 0].round().tolist()
        [16.0, 1.0]
    """
    x = Product(
        Mode.MASKED, a, a_scale, b, b_scale, counts, expected_rows=expected_rows, max_sms=max_sms
    )
    _multiply_into(call, out, x)
