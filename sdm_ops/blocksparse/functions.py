"""The block-sparse ops as users call them, with a `BlockLayout`."""

from torch import Tensor

from . import attention_ops, ops
from .layout import BlockLayout


def _check_layout(op: str, layout: BlockLayout) -> None:
    if not isinstance(layout, BlockLayout):
        raise TypeError(f"{op}: expected layout to be a BlockLayout, got {type(layout).__name__}")


def blocksparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    scale: float | None = None,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    """Softmax attention over the layout's stored blocks, with GQA. It never stores the scores.

    Both results are differentiable in `q`, `k` and `v`, with the same bits on every run.

    Args:
        q: `[Z, Hq, M, D]`, bfloat16, float16 or float32. `D` is a multiple of 8, up to 256.
        k: `[Z, Hkv, N, D]`, of the same dtype. `Hq` is a multiple of `Hkv`.
        v: Like `k`.
        layout: Of `Hq` matrices, or of one for all heads. `M` and `N` end in its last blocks.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        causal: Makes entries right of the diagonal count as absent.

    Returns:
        `out`, like `q`, and the float32 log-sum-exp `lse [Z, Hq, M]`. A row that sees nothing gives
        zeros and `-inf`.

    Raises:
        ValueError: For a wrong shape, device or `scale`.
        TypeError: For a wrong dtype.

    Example:
        >>> layout = BlockLayout(torch.eye(2, dtype=torch.bool)[None], 16)
        >>> q, v = torch.zeros(1, 1, 20, 8), torch.arange(20.0)[:, None].expand(1, 1, 20, 8)
        >>> blocksparse_attention(q, q, v, layout)[0][0, 0, 15:17, 0].tolist()
        [7.5, 17.5]
    """
    _check_layout("blocksparse_attention", layout)
    return attention_ops.blocksparse_attention(q, k, v, layout.index, layout.sizes, scale, causal)


def blocksparse_sdd(a: Tensor, b: Tensor, layout: BlockLayout) -> Tensor:
    """Sparse = dense x dense (SDDMM): the stored blocks of `a @ b`. It is differentiable.

    Args:
        a: `[Z, H, M, K]`, bfloat16, float16 or float32. `K` is free.
        b: `[Z, H, K, N]`, of the same dtype.
        layout: Of `H` matrices of `M` x `N`.

    Returns:
        `[Z, nnz, block, block]`, in the order of `mask.nonzero()`.

    Raises:
        ValueError: For a wrong shape or device.
        TypeError: For a wrong dtype.

    Example:
        >>> layout = BlockLayout(torch.eye(2, dtype=torch.bool)[None], 16)
        >>> blocksparse_sdd(torch.ones(1, 1, 32, 8), torch.ones(1, 1, 8, 32), layout).shape
        torch.Size([1, 2, 16, 16])
    """
    _check_layout("blocksparse_sdd", layout)
    return ops.blocksparse_sdd(a, b, layout.index, layout.sizes)


def blocksparse_dsd(
    values: Tensor, b: Tensor, layout: BlockLayout, transpose: bool = False
) -> Tensor:
    """Dense = sparse x dense (SpMM). It is differentiable.

    Args:
        values: `[Z, nnz, block, block]`, bfloat16, float16 or float32.
        b: `[Z, H, K, N]`, of the same dtype. `N` is free.
        layout: Of `H` matrices of `M` x `K`, or with `transpose` of `K` x `M`.
        transpose: Whether to transpose the sparse matrix.

    Returns:
        `[Z, H, M, N]`.

    Raises:
        ValueError: For a wrong shape or device.
        TypeError: For a wrong dtype.

    Example:
        >>> layout = BlockLayout(torch.eye(2, dtype=torch.bool)[None], 16)
        >>> blocksparse_dsd(torch.ones(1, 2, 16, 16), torch.ones(1, 1, 32, 8), layout).unique()
        tensor([16.])
    """
    _check_layout("blocksparse_dsd", layout)
    return ops.blocksparse_dsd(values, b, layout.index, layout.sizes, transpose)


def blocksparse_dds(
    a: Tensor, values: Tensor, layout: BlockLayout, transpose: bool = False
) -> Tensor:
    """Dense = dense x sparse. It is differentiable.

    Args:
        a: `[Z, H, M, K]`, bfloat16, float16 or float32. `M` is free.
        values: `[Z, nnz, block, block]`, of the same dtype.
        layout: Of `H` matrices of `K` x `N`, or with `transpose` of `N` x `K`.
        transpose: Whether to transpose the sparse matrix.

    Returns:
        `[Z, H, M, N]`.

    Raises:
        ValueError: For a wrong shape or device.
        TypeError: For a wrong dtype.

    Example:
        >>> layout = BlockLayout(torch.eye(2, dtype=torch.bool)[None], 16)
        >>> blocksparse_dds(torch.ones(1, 1, 8, 32), torch.ones(1, 2, 16, 16), layout).unique()
        tensor([16.])
    """
    _check_layout("blocksparse_dds", layout)
    return ops.blocksparse_dds(a, values, layout.index, layout.sizes, transpose)


def blocksparse_softmax(
    values: Tensor, layout: BlockLayout, scale: float = 1.0, causal: bool = False
) -> Tensor:
    """The softmax of `scale * values` along each row, over the stored entries. Differentiable.

    Args:
        values: `[Z, nnz, block, block]`, bfloat16, float16 or float32.
        layout: That of `values`.
        scale: A finite number.
        causal: Makes entries right of the diagonal count as absent.

    Returns:
        A tensor like `values`. Absent entries are zeros, as is a row with nothing to see.

    Raises:
        ValueError: For a wrong shape, device or `scale`.
        TypeError: For a wrong dtype.

    Example:
        >>> layout = BlockLayout(torch.ones(1, 1, 2, dtype=torch.bool), 16)
        >>> blocksparse_softmax(torch.zeros(1, 2, 16, 16), layout).unique().item() == 1 / 32
        True
    """
    _check_layout("blocksparse_softmax", layout)
    return ops.blocksparse_softmax(values, layout.index, layout.sizes, scale, causal)
