"""The kernels in csrc/, as planners use them."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from .cache import Binary
from .compile import compile_cuda
from .device import Card
from .plan import Launch
from .signature import C_TYPES, Packing, Signature
from .sizes import ceil_div
from .sources import SOURCES, configured, expand_includes

Setting = torch.dtype | int | str

WARPS_PER_BLOCK = 4  # as in csrc/common/warp.cuh


class CudaKernel:
    """The kernel `name` of csrc/`path`, with these settings. Get one from `cuda_kernel`.

    Calling it with a number of blocks, and with its arguments by name, gives a `Launch`.
    """

    def __init__(
        self,
        path: str,
        name: str,
        *,
        threads: int = 32 * WARPS_PER_BLOCK,
        pdl: bool = False,
        cluster: int = 1,
        **settings: Setting,
    ) -> None:
        self.path = path
        self.name = name
        self.threads = threads
        self.pdl = pdl
        self.cluster = cluster
        self.config: dict[str, Any] = {
            setting: int(value) if isinstance(value, int) else C_TYPES.get(value, value)
            for setting, value in sorted(settings.items())
        }
        self.signature = Signature(path, name, settings)
        self.layout = [(p.offset, p.size) for p in self.signature.parameters.values()]

    def __repr__(self) -> str:
        settings = " ".join(f"{setting}={value}" for setting, value in self.config.items())
        return f"{self.name} ({settings})"

    def source(self, sources: Mapping[str, str] = SOURCES) -> str:
        return configured(expand_includes(self.path, sources), self.config)

    def compile(self, card: Card, for_inspection: bool = False) -> Binary:
        return compile_cuda(repr(self), self.source(), card, for_inspection)

    def __call__(self, blocks: int, shared_bytes: int = 0, /, **arguments: Any) -> Launch:
        return self._launch(blocks, shared_bytes, arguments)

    def over_warps(self, warps: int, shared_bytes: int = 0, /, **arguments: Any) -> Launch:
        """For a kernel that finds its work by `global_warp_id()`."""
        return self._launch(ceil_div(warps, WARPS_PER_BLOCK), shared_bytes, arguments)

    def over_threads(self, threads: int, /, **arguments: Any) -> Launch:
        return self._launch(ceil_div(threads, self.threads), 0, arguments)

    def _launch(self, blocks: int, shared_bytes: int, arguments: dict[str, Any]) -> Launch:
        signature = self.signature
        if len(arguments) != len(signature.parameters):
            raise signature.mismatch(arguments)
        packing = Packing(bytearray(signature.size), {}, {})
        signature.pack(arguments, packing)
        packed = bytes(packing.data)
        return Launch(
            self, blocks, shared_bytes, arguments, packed, packing.holes, packing.tensor_maps
        )


cuda_kernel = functools.cache(CudaKernel)


def relaunch(launch: Launch, **changes: Any) -> Launch:
    """A launch with a few other arguments, which spares a loop from packing the rest again."""
    kernel, blocks, shared_bytes, arguments, packed, holes, tensor_maps = launch
    assert isinstance(kernel, CudaKernel)
    data, holes, tensor_maps = bytearray(packed), holes.copy(), tensor_maps.copy()
    kernel.signature.pack(changes, Packing(data, holes, tensor_maps))
    return Launch(
        kernel, blocks, shared_bytes, arguments | changes, bytes(data), holes, tensor_maps
    )
