import pytest

from sdm_ops.memory.planners import regimes, tiles

from ..conftest import HAS_GPU


@pytest.fixture(autouse=True)
def few_tiles(request, monkeypatch):
    """Triton's interpreter takes as long for a small tile as for a large one."""
    if not HAS_GPU and not request.node.get_closest_marker("real_tiles"):
        monkeypatch.setattr(tiles, "matmul_tile", lambda *_: (128, 128, 1))


@pytest.fixture
def only_long_chunks(monkeypatch):
    """Whatever the shape, and with no repeat of a backward over short ones."""
    monkeypatch.setattr(regimes, "can_take_short_chunks", lambda *_: False)
