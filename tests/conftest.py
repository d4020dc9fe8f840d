import contextlib
import os
from typing import Any, NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the workers, whose NumPy threads would fight
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# Failures shrink. Runs are seeded, so that each draws the same examples.
settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500)
settings.load_profile("quick")

# Most examples compile a kernel of their own, so tests of kernels draw this share of the profile's.
KERNEL_SHARE = 0.24 if HAS_GPU else 0.1


class Backend(NamedTuple):
    device: str
    executor: Any = None

    @property
    def kernels(self):
        return self.executor is not None


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # so that a failure repeats, whichever tests ran before
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if getattr(test, "is_hypothesis_test", False):
        uses_kernels = any(
            isinstance(x, Backend) and x.kernels for x in pyfuncitem.funcargs.values()
        )
        examples = round(settings.default.max_examples * (KERNEL_SHARE if uses_kernels else 1))
        test._hypothesis_internal_use_settings = settings(max_examples=examples)


@contextlib.contextmanager
def _poisoned_memory():
    """Makes torch.empty fill floats with NaN and integers with their largest value."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def kernels_for(arch=None):
    """Runs the kernels, as planned for `arch` if that is given: on the GPU, or else emulated."""
    from sdm_ops.runtime.backend import running_on
    from sdm_ops.runtime.device import KNOWN_CARDS, card_of
    from sdm_ops.runtime.launch import GpuExecutor

    from .emulator import HOPPER, Emulator

    card = card_of(0) if HAS_GPU else HOPPER
    card = KNOWN_CARDS[arch]._replace(sms=card.sms) if arch else card
    executor = GpuExecutor(0, card) if HAS_GPU else Emulator(card)
    executor.allocate = executor.empty_strided  # which `_poisoned_memory` reaches
    with running_on(lambda device: executor if device == executor.device else None):
        yield Backend(executor.device.type, executor)


@pytest.fixture
def kernels():
    """The kernels: on the GPU if there is one, and otherwise emulated."""
    with _poisoned_memory(), kernels_for() as backend:
        yield backend


@pytest.fixture
def portable():
    """The kernels as they run on the card with the fewest features and the least shared memory."""
    with _poisoned_memory(), kernels_for("sm_89") as backend:
        yield backend


@pytest.fixture
def plain():
    """The CPU ops."""
    with _poisoned_memory():
        yield Backend("cpu")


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
