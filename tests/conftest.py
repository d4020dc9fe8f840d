import contextlib
import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would compile kernel after kernel
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=150)
settings.load_profile("quick")


class Backend(NamedTuple):
    device: str
    kernels: bool


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@contextlib.contextmanager
def _poisoned_memory():
    """Makes torch.empty fill floats with NaN and integers with their largest value."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def kernels():
    """The kernels: on the GPU if there is one, and otherwise emulated."""
    from .emulator import kernels_on_cpu

    with _poisoned_memory(), contextlib.nullcontext() if HAS_GPU else kernels_on_cpu():
        yield Backend("cuda" if HAS_GPU else "cpu", kernels=True)


@pytest.fixture
def plain():
    """The CPU ops."""
    with _poisoned_memory():
        yield Backend("cpu", kernels=False)


@pytest.fixture(params=["plain", "kernels"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def device():
    """The best device that the ops run on as they are."""
    return "cuda" if HAS_GPU else "cpu"
