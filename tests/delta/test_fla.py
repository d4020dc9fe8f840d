"""Our scan as a back end of flash-linear-attention."""

import pytest
import torch
import torch.nn.functional as F

from ..compare import assert_close
from . import oracle

pytest.importorskip("sdm_ops.fla", exc_type=ImportError)
chunk = pytest.importorskip("fla.ops.gated_delta_rule.chunk")


@pytest.fixture
def rule(monkeypatch):
    """Its own kernels need a GPU, so they give a marker here."""
    monkeypatch.setattr(chunk.ChunkGatedDeltaRuleFunction, "apply", lambda *_: "its own")
    return chunk.chunk_gated_delta_rule


def test_it_takes_the_options_that_its_layer_passes(rule):
    x, state = oracle.make_tokens(1, 9, 1, 2, 16, 32, oracle.F32), torch.randn(2, 2, 16, 32)
    A_log, dt_bias = torch.randn(2, 2)
    y, final = rule(
        *x.values(), 0.5, state.mT, True, use_qk_l2norm_in_kernel=True, state_v_first=True,
        use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias, use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True, cu_seqlens=torch.tensor([0, 4, 9]), chunk_size=32, cp_context=None,
    )  # fmt: skip
    x |= dict(g=-A_log.exp() * F.softplus(x["g"] + dt_bias), beta=2 * x["beta"].sigmoid())
    exact = {name: t.double() for name, t in x.items()}
    expected = oracle.scan(exact, state.double(), [0, 4, 9], scale=0.5, normalize_qk=True)
    assert_close(y, expected[0])
    assert_close(final, expected[1].mT)


def test_it_declines_what_we_lack(rule, monkeypatch):
    x = oracle.make_tokens(1, 9, 1, 2, 16, 32)
    assert rule(**x)[1] is None
    with torch.no_grad():
        assert rule(**x, return_intermediate_states=True) == "its own"
    assert rule(**x, some_later_option=0.0) == "its own"
    assert rule(**oracle.make_tokens(1, 9, 1, 2, 24, 32)) == "its own"
    monkeypatch.setenv("FLA_SDM_OPS", "0")
    assert rule(**x) == "its own"
