import pytest

from sdm_ops.memory import tiles

from ..conftest import HAS_GPU


@pytest.fixture(autouse=True)
def few_tiles(request, monkeypatch):
    """Triton's interpreter takes as long for a small tile as for a large one."""
    if not HAS_GPU and not request.node.get_closest_marker("real_tiles"):
        monkeypatch.setattr(tiles, "matmul_tile", lambda *_: (128, 128, 1))
