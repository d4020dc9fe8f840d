"""Which executor runs a tensor's ops. With none, they run their references in plain PyTorch."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .launch import Executor, GpuExecutor

_Choice = Callable[[torch.device], Executor | None]

_override: _Choice | None = None
_gpu_executor = functools.cache(GpuExecutor)


def executor_for(tensor: Tensor) -> Executor | None:
    if _override is not None:
        return _override(tensor.device)
    return _gpu_executor(tensor.get_device()) if tensor.is_cuda else None


def uses_kernels(device: torch.device) -> bool:
    """This touches no GPU, so it suits fake tensors too."""
    return device.type == "cuda" if _override is None else _override(device) is not None


@contextlib.contextmanager
def running_on(choose: _Choice) -> Iterator[None]:
    """Makes every thread take its executors from `choose`. Autograd has threads of its own."""
    global _override
    before, _override = _override, choose
    try:
        yield
    finally:
        _override = before


def reference_ops() -> contextlib.AbstractContextManager[None]:
    """Runs the references on CUDA tensors too, to check the kernels by them."""
    return running_on(lambda device: None)
