"""Tensor maps, by which Hopper's TMA loads tiles."""

import ctypes
import functools
from typing import NamedTuple

from .driver import bindings, unwrap
from .spec import MAX_ALIGNMENT, TensorSpec

TENSOR_MAP_BYTES = 128
_SWIZZLE_BYTES = 128


class Tiling(NamedTuple):
    """All of a tensor map but its address. Sizes and strides start with the innermost."""

    sizes: tuple[int, int, int]
    byte_strides: tuple[int, int, int]
    box_rows: int
    l2_promotion: int


class TensorMapSpec(NamedTuple):
    tensor: TensorSpec
    tiling: Tiling

    def __repr__(self) -> str:
        return f"tiles of {self.tiling.box_rows} rows of {self.tensor}"


def tensor_map(x: TensorSpec, box_rows: int, l2_promotion: int = 256) -> TensorMapSpec | None:
    """Loads `x [batch, rows, columns]` as SwizzledTiles. Its rows must be aligned to 16 bytes.

    A miss in L2 fetches `l2_promotion` bytes: 128, or 256 where the next tile is soon to follow.
    """
    if 0 in x.shape:
        return None
    (batch, rows, columns), itemsize = x.shape, x.itemsize
    # The driver checks even a stride that is never followed.
    row_stride = x.strides[1] * itemsize if rows > 1 else MAX_ALIGNMENT
    batch_stride = x.strides[0] * itemsize if batch > 1 else MAX_ALIGNMENT
    sizes, strides = (columns, rows, batch), (itemsize, row_stride, batch_stride)
    return TensorMapSpec(x, Tiling(sizes, strides, box_rows, l2_promotion))


# Addresses recur, since weights stay put and PyTorch's allocator reuses its blocks. cuda.core's
# tensor maps are made from a DLPack view of a live tensor, which a plan does not have.
@functools.lru_cache(4096)
def encode(tiling: Tiling, address: int) -> bytes:
    driver = bindings()
    itemsize = tiling.byte_strides[0]
    box = (_SWIZZLE_BYTES // itemsize, tiling.box_rows, 1)
    promotion = f"CU_TENSOR_MAP_L2_PROMOTION_L2_{tiling.l2_promotion}B"
    encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
        len(box),
        address,
        [driver.cuuint64_t(size) for size in tiling.sizes],
        [driver.cuuint64_t(stride) for stride in tiling.byte_strides[1:]],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1)] * len(box),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        getattr(driver.CUtensorMapL2promotion, promotion),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(unwrap(encoded).getPtr(), TENSOR_MAP_BYTES)
