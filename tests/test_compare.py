"""The comparison that the other tests rely on."""

import pytest
import torch

from .compare import assert_close


def test_the_comparison_sees_one_dead_tile():
    expected = torch.randn(4096, 4096)
    got = expected.bfloat16()
    assert_close(got, expected)
    got[128:256, :128] = 0
    with pytest.raises(AssertionError):
        assert_close(got, expected)
