"""The executor: it runs a plan, by allocating its buffers, filling its holes and launching."""

import concurrent.futures
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import tma
from .cache import Binary
from .cuda_kernel import cuda_kernel
from .device import Card, card_of
from .driver import bindings, context_of, is_current, unwrap
from .plan import Allocate, Kernel, Launch, Plan, TorchStep
from .plan_cache import PlanCache
from .spec import TensorSpec
from .torch_internals import current_raw_stream, empty_on_current_gpu, no_autocast

_COMPILER_THREADS = 8
_MAX_CLUSTER = 8  # blocks


def materialise(argument: Any, tensors: list[Any]) -> Any:
    """Replaces each `TensorSpec` by that view of its buffer."""
    if type(argument) is TensorSpec:
        view = tensors[argument.buffer]
        if argument.offset or view.shape != argument.shape or view.stride() != argument.strides:
            offset = view.storage_offset() + argument.offset // argument.itemsize
            view = view.as_strided(argument.shape, argument.strides, offset)
        return view if view.dtype == argument.dtype else view.view(argument.dtype)
    if type(argument) in (tuple, list):
        return type(argument)([materialise(item, tensors) for item in argument])
    return argument


class Executor:
    """Runs plans on one device. A subclass says how a kernel is launched."""

    def __init__(self, device: torch.device, card: Card) -> None:
        self.device = device
        self.card = card
        self.plans = PlanCache()
        self.allocate: Callable[..., Tensor] = self.empty_strided

    def prepare(self, plan: Plan) -> None:
        """Called once for each new plan, before it first runs."""

    def launch(self, launch: Launch, tensors: list[Any], addresses: list[Any]) -> None:
        raise NotImplementedError

    def run(self, plan: Plan, tensors: list[Any], addresses: list[Any]) -> Any:
        """Returns the op's result. It extends the lists of the call's tensors and addresses."""
        steps, allocations, outputs = plan
        unallocated = [None] * allocations
        tensors += unallocated
        addresses += unallocated
        step: Any
        for step in steps:
            kind = type(step)
            if kind is Launch:
                self.launch(step, tensors, addresses)
            elif kind is Allocate:
                buffer, shape, strides, dtype = step
                tensors[buffer] = tensor = self.allocate(shape, strides, dtype)
                addresses[buffer] = tensor.data_ptr()
            elif kind is TorchStep:
                with no_autocast():
                    step.function(*materialise(step.arguments, tensors))
            else:
                tensors[step.buffer] = None
        if type(outputs) is int:
            return tensors[outputs]
        return outputs and type(outputs)(map(tensors.__getitem__, outputs))

    def empty_strided(self, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)


class ArgumentBuffer:
    """Room for one kernel's arguments, with the pointer to each that a launch takes."""

    def __init__(self, launch: Launch) -> None:
        self._memory = (ctypes.c_uint64 * (len(launch.packed) // 8))()
        self.bytes = memoryview(self._memory).cast("B")
        self.words = self.bytes.cast("Q")
        starts = [ctypes.addressof(self._memory) + offset for offset, _ in launch.kernel.layout]
        self._pointers = (ctypes.c_void_p * len(starts))(*starts)
        self.pointers = ctypes.addressof(self._pointers)

    def fill(self, launch: Launch, addresses: list[int], encode_map: Any = tma.encode) -> None:
        self.bytes[:] = launch.packed
        words = self.words
        for word, buffer, offset in launch.holes.values():
            words[word] = addresses[buffer] + offset
        if not launch.tensor_maps:
            return
        for start, (tensor, tiling) in launch.tensor_maps.items():
            encoded = encode_map(tiling, addresses[tensor.buffer] + tensor.offset)
            self.bytes[start : start + tma.TENSOR_MAP_BYTES] = encoded


@functools.cache
def _compiled(kernel: Kernel, card: Card) -> Binary:
    return kernel.compile(card)


def _check_layout(kernel: Kernel, function: Any) -> None:
    """Holds the parameters that we pack to those that the compiler made."""
    sizes: list[int] = []
    while not (info := bindings().cuKernelGetParamInfo(function, len(sizes)))[0]:
        sizes.append(info[2])
    if sizes != (packed := [size for _, size in kernel.layout]):
        raise TypeError(f"sdm_ops: kernel {kernel.name} takes {sizes} bytes, got {packed}")


@functools.cache
def load_kernel(kernel: Kernel, index: int) -> tuple[Any, int]:
    """A handle that any context of the device can launch, and the shared memory it asks for."""
    driver, card = bindings(), card_of(index)
    binary = _compiled(kernel, card)
    library = unwrap(driver.cuLibraryLoadData(binary.cubin, [], [], 0, [], [], 0))
    function = unwrap(driver.cuLibraryGetKernel(library, kernel.name.encode()))
    _check_layout(kernel, function)

    device, attribute = unwrap(driver.cuDeviceGet(index)), driver.CUfunction_attribute
    static = attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    most_dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    left = card.shared_bytes - unwrap(driver.cuKernelGetAttribute(static, function, device))
    unwrap(driver.cuKernelSetAttribute(most_dynamic, left, function, device))
    return driver.CUfunction(int(function)), binary.shared_bytes


def launch_config(threads: int, cluster: int, pdl: bool) -> Any:
    """All of a launch's configuration but its blocks, shared memory and stream."""
    driver = bindings()
    ids, attributes = driver.CUlaunchAttributeID, []
    if pdl:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if cluster > 1:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = attribute.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX = threads
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _with_resident_clusters(index: int) -> Card:
    """A cluster lies within one group of SMs, and only the driver knows how large those are."""
    driver, card = bindings(), card_of(index)
    if not card.is_hopper:
        return card
    counts = []
    with context_of(index):
        function, _ = load_kernel(cuda_kernel("common/empty.cu", "empty"), index)
        for size in range(2, _MAX_CLUSTER + 1):
            config = launch_config(32, size, pdl=False)
            config.gridDimX, config.sharedMemBytes = size, card.shared_bytes
            counts.append(unwrap(driver.cuOccupancyMaxActiveClusters(function, config)))
    return card._replace(resident_clusters=(card.sms, *counts))


class _ThreadState(threading.local):
    """The driver reads arguments with the GIL released, so each thread fills buffers of its own."""

    def __init__(self) -> None:
        self.launchers: dict[Kernel, tuple[Any, int, Any, ArgumentBuffer]] = {}


class GpuExecutor(Executor):
    """Launches on PyTorch's current stream. With a `card`, it plans as if for that one."""

    def __init__(self, index: int, card: Card | None = None) -> None:
        super().__init__(torch.device("cuda", index), card or _with_resident_clusters(index))
        self.allocate = empty_on_current_gpu
        self._index = index
        self._launch_kernel = bindings().cuLaunchKernelEx
        self._loaded: set[Kernel] = set()
        self._thread = _ThreadState()

    def prepare(self, plan: Plan) -> None:
        """Compiles the plan's new kernels side by side."""
        kernels = {step.kernel for step in plan.steps if type(step) is Launch} - self._loaded
        if not kernels:
            return
        # The pool refuses work once the main thread has ended. The loop below then compiles.
        with (
            contextlib.suppress(RuntimeError),
            concurrent.futures.ThreadPoolExecutor(_COMPILER_THREADS) as pool,
        ):
            for kernel in kernels:
                pool.submit(_compiled, kernel, card_of(self._index))
        with context_of(self._index):
            for kernel in kernels:
                load_kernel(kernel, self._index)
        self._loaded |= kernels

    def run(self, plan: Plan, tensors: list[Any], addresses: list[Any]) -> Any:
        if is_current(self._index):
            return Executor.run(self, plan, tensors, addresses)
        with context_of(self._index):
            return Executor.run(self, plan, tensors, addresses)

    def launch(self, launch: Launch, tensors: list[Any], addresses: list[Any]) -> None:
        launcher = self._thread.launchers.get(launch.kernel) or self._new_launcher(launch)
        function, shared_bytes, config, arguments = launcher
        arguments.fill(launch, addresses)
        config.gridDimX = launch.blocks
        config.sharedMemBytes = shared_bytes + launch.shared_bytes
        config.hStream = current_raw_stream(self._index)
        result = self._launch_kernel(config, function, arguments.pointers, 0)
        if result[0]:
            unwrap(result)

    def _new_launcher(self, launch: Launch) -> tuple[Any, int, Any, ArgumentBuffer]:
        kernel = launch.kernel
        pdl = kernel.pdl and card_of(self._index).has_pdl
        config = launch_config(kernel.threads, kernel.cluster, pdl)
        launcher = (*load_kernel(kernel, self._index), config, ArgumentBuffer(launch))
        self._thread.launchers[kernel] = launcher
        return launcher
