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


@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_the_comparison_sees_a_result_that_is_slightly_off_everywhere(factor):
    expected = torch.randn(1000)
    with pytest.raises(AssertionError, match="throughout"):
        assert_close((factor * expected).bfloat16(), expected)
