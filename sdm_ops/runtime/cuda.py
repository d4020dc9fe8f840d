"""Launches the kernels in csrc/ on PyTorch's current stream."""

import ctypes
import functools
import importlib
import struct
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .nvrtc import cached_cubin, unwrap

Argument = Tensor | int | float | tuple[int, ...] | bytes | None
Macro = torch.dtype | int | str

_COMPILERS = ThreadPoolExecutor(8, "sdm_ops")  # starts its threads when first needed
_C_TYPES: dict[Macro, str] = {
    torch.float32: "float",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.int32: "int",
    torch.int64: "i64",
}


class Card(NamedTuple):
    """What the choice of a kernel may depend on, besides shapes."""

    capability: int
    sms: int
    shared_bytes: int  # the most for one block

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def arch(self) -> str:
        return "sm_90a" if self.is_hopper else f"sm_{self.capability}"

    def shared_for_each(self, blocks: int) -> int:
        """With this many blocks on an SM. The system takes 1 KiB for each."""
        return (self.shared_bytes + 1024) // blocks - 1024


@functools.cache
def _card(index: int) -> Card:
    found: Any = torch.cuda.get_device_properties(index)
    if found.major < 8:
        raise RuntimeError(f"sdm_ops needs compute capability 8.0 or later, got {found.name}")
    capability = 10 * found.major + found.minor
    return Card(capability, found.multi_processor_count, found.shared_memory_per_block_optin)


def card(device: torch.device) -> Card:
    return _card(device.index)


class Launch(NamedTuple):
    """One-dimensional launch geometry: only a grid's x reaches past 65,535."""

    blocks: int
    threads: int
    shared_bytes: int = 0
    early: bool = False  # the kernel calls wait_for_previous_kernel(), so it may start sooner
    cluster: int = 1  # blocks that run together and can reach each other's shared memory


def warps(count: int, early: bool = False) -> Launch:
    """A launch of at least `count` warps, for kernels that find their work by `warp_index()`."""
    return Launch(-(-count // 4), 128, early=early)


def _pack(argument: Argument) -> bytes:
    """The driver copies as many leading bytes as the kernel declares. So a tensor arrives as `T*`
    or `Strided<T, N>`, an int as `int` or `i64`, a float as `float`, and a tuple as a struct of
    `int`."""
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, int):
        return struct.pack("q", argument)
    if isinstance(argument, tuple):
        return struct.pack(f"{len(argument)}i", *argument)
    if isinstance(argument, float):
        return struct.pack("f", argument)
    if argument is None:
        return bytes(128)
    return struct.pack(f"{1 + argument.dim()}q", argument.data_ptr(), *argument.stride())


class _Packed(bytes):
    argument: Argument  # keeps a tensor's memory from being reused


def packed(*arguments: Argument) -> list[Argument]:
    """Spares a loop of launches from packing the same arguments again and again."""
    results = [_Packed(_pack(argument)) for argument in arguments]
    for result, argument in zip(results, arguments, strict=True):
        result.argument = argument
    return list(results)


class Kernel(NamedTuple):
    """Called with a `Launch` and then its arguments. It runs on the device of its first tensor."""

    source: str
    name: str

    def __call__(self, launch: Launch, *arguments: Argument) -> None:
        if launch.blocks:
            device = next(a.device for a in arguments if isinstance(a, Tensor))
            pointers = (ctypes.c_char_p * len(arguments))(*map(_pack, arguments))
            _submit(self.source, self.name, launch, ctypes.addressof(pointers), device)

    def ahead(self, device: torch.device) -> "Kernel":
        """Starts compiling now and not at the first call, so that several compile at once."""
        if device.type == "cuda":
            _compiling(self.source, device.index)
        return self


@functools.cache
def kernel(path: str, name: str, **macros: Macro) -> Kernel:
    """The kernel `name` of csrc/`path`."""
    defines = [
        f"#define {macro} {int(value) if isinstance(value, int) else _C_TYPES.get(value, value)}\n"
        for macro, value in sorted(macros.items())
    ]
    return Kernel(f'{"".join(defines)}#include "{path}"\n', name)


def tensor_map(x: Tensor, height: int) -> bytes | None:
    """Lets the copy engine load `x [batch, rows, columns]` as Panels of `height` rows.

    Rows must start at multiples of 16 bytes.
    """
    if x.numel() == 0:
        return None
    steps = (16 if n == 1 else x.stride(d) * x.itemsize for d, n in enumerate(x.shape[:2]))
    strides = (*steps, x.itemsize)[::-1]
    return _encode_map(x.data_ptr(), x.shape[::-1], strides, height, x.device)


@functools.lru_cache(4096)
def _encode_map(
    pointer: int, sizes: Sequence[int], strides: Sequence[int], height: int, device: torch.device
) -> bytes:
    driver = _driver()
    types = driver.CUtensorMapDataType
    with _Current(device.index):
        encoded = driver.cuTensorMapEncodeTiled(
            getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * strides[0]}"),
            *(3, pointer, *([driver.cuuint64_t(n) for n in x] for x in (sizes, strides[1:]))),
            *([driver.cuuint32_t(n) for n in x] for x in ((128 // strides[0], height, 1), [1] * 3)),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(unwrap(encoded).getPtr(), 128)


@functools.cache
def _driver() -> Any:
    """Imported on first use, since it is slow to import."""
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
class _Current:
    """A new thread has no context, and the caller's current device may be another one."""

    def __init__(self, index: int) -> None:
        driver = _driver()
        self.context = unwrap(driver.cuDevicePrimaryCtxRetain(unwrap(driver.cuDeviceGet(index))))

    def __enter__(self) -> None:
        unwrap(_driver().cuCtxPushCurrent(self.context))

    def __exit__(self, *error: object) -> None:
        _driver().cuCtxPopCurrent()


@functools.cache
def _compiling(source: str, index: int) -> Future[bytes]:
    return _COMPILERS.submit(cached_cubin, source, _card(index).arch)


@functools.cache
def _function(source: str, name: str, index: int) -> Any:
    """Loads a kernel into the current context, allowed all the shared memory that a block has."""
    driver = _driver()
    module = unwrap(driver.cuModuleLoadData(_compiling(source, index).result()))
    function = unwrap(driver.cuModuleGetFunction(module, name.encode()))
    attribute = driver.CUfunction_attribute
    static = unwrap(
        driver.cuFuncGetAttribute(attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
    )
    limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    unwrap(driver.cuFuncSetAttribute(function, limit, _card(index).shared_bytes - static))
    return function


@functools.lru_cache(1024)
def _configuration(launch: Launch, stream: int, index: int) -> Any:
    driver = _driver()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, stream
    early, cluster = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape = cluster.value.clusterDim
    shape.x, shape.y, shape.z = launch.cluster, 1, 1
    is_early = launch.early and _card(index).capability >= 90
    if chosen := [early] * is_early + [cluster] * (launch.cluster > 1):
        config.attrs, config.numAttrs = chosen, len(chosen)
    return config


def _submit(source: str, name: str, launch: Launch, arguments: int, device: torch.device) -> None:
    index = device.index
    config = _configuration(launch, torch._C._cuda_getCurrentRawStream(index), index)
    with _Current(index):
        unwrap(_driver().cuLaunchKernelEx(config, _function(source, name, index), arguments, 0))
