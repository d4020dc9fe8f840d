"""The CUDA driver, through cuda-python."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .torch_internals import current_device

_import_lock = threading.Lock()


@functools.cache
def bindings() -> Any:
    """Imported on first use, since it is slow to import."""
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
def cuda_core() -> Any:
    """`cuda.core`, likewise. It replaces itself on import, so threads must take turns."""
    with _import_lock:
        importlib.import_module("cuda.core.utils")
        return importlib.import_module("cuda.core")


def unwrap(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    status, *values = result
    if status:
        raise RuntimeError(f"sdm_ops: CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def _primary_context(index: int) -> Any:
    driver = bindings()
    return unwrap(driver.cuDevicePrimaryCtxRetain(unwrap(driver.cuDeviceGet(index))))


def is_current(index: int) -> bool:
    """Whether PyTorch's device is that one, and so is the thread's context, perhaps a green one."""
    status, device = bindings().cuCtxGetDevice()
    return not status and int(device) == index == current_device()


@contextlib.contextmanager
def context_of(index: int) -> Iterator[None]:
    """A new thread has no context, and the caller's current device may be another one."""
    with torch.cuda.device(index):
        if is_current(index):
            yield
            return
        unwrap(bindings().cuCtxPushCurrent(_primary_context(index)))
        try:
            yield
        finally:
            bindings().cuCtxPopCurrent()
