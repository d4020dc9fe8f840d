import contextlib
import os
from typing import NamedTuple
from unittest import mock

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
    max_examples=12 if HAS_GPU else 4,  # the emulator runs g++ for most examples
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
def portable(kernels):
    """The kernels as they run on the card with the fewest features and the least shared memory."""
    from sdm_ops.runtime import cuda

    from .emulator import SMALLEST

    card = SMALLEST._replace(sms=cuda.card(torch.empty(0, device=kernels.device).device).sms)
    with mock.patch.object(cuda, "card", lambda device: card):
        yield kernels


@pytest.fixture
def plain():
    """The CPU ops."""
    with _poisoned_memory():
        yield Backend("cpu", kernels=False)


@pytest.fixture(params=["plain", "kernels"])
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["kernels", "portable"])
def gpu_path(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["plain", "kernels", "portable"])
def path(request):
    """`backend`, for the ops that have a path of their own on Hopper."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def device():
    """The best device that the ops run on as they are."""
    return "cuda" if HAS_GPU else "cpu"
