"""GatedDeltaNet against its formulas in float64, and its serving against its training."""

import copy

import pytest
import torch
import torch.nn.functional as F

from sdm_ops import GatedDeltaNet
from sdm_ops.delta.gates import _delta_gates, gates
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.tools.inspect.plans import plans_of

from ..compare import assert_close, assert_same_bits, relative_error
from . import oracle


def new_layer(device="cpu"):
    layer = GatedDeltaNet(24, 1, 2, 16, 48, conv_width=3)
    layer.norm.weight.data.uniform_(0.5, 1.5)
    return layer.to(device)


def by_formulas(layer, x):
    """On one sequence."""
    inputs, gate, a, b = layer.in_proj(x).split([128, 96, 2, 2], -1)
    mixed, _ = oracle.conv(x.new_zeros(2, 128), inputs, layer.conv_weight, None, silu=True)
    q, k, v = mixed[:, None, :16], mixed[:, None, 16:32], mixed[:, 32:].view(-1, 2, 48)
    g = -layer.A_log.exp() * F.softplus(a + layer.dt_bias)
    y, _ = oracle.rule(x.new_zeros(2, 16, 48), q, k, v, g, b.sigmoid(), normalize_qk=True)
    return layer.out_proj(F.rms_norm(y, [48], layer.norm.weight, 1e-6).flatten(1) * F.silu(gate))


def test_packed_training_follows_the_formulas(backend):
    layer, x, dy = new_layer(backend.device), *torch.randn(2, 1, 60, 24)
    exact = copy.deepcopy(layer).cpu().double()
    parts = [by_formulas(exact, part) for part in x[0, :55].double().split([40, 15])]
    expected = F.pad(torch.cat(parts), (0, 0, 0, 5))[None]
    x[:, 55:] = torch.nan
    y = layer(x.to(backend.device), oracle.indices([0, 40, 55], backend.device))
    assert_close(y, expected)
    wanted = torch.autograd.grad(expected, [*exact.parameters()], dy.double())
    found = torch.autograd.grad(y, [*layer.parameters()], dy.to(backend.device))
    assert max(map(relative_error, found, wanted)) < 1e-4


def test_a_state_carries_values_and_gradients_from_call_to_call(plain):
    layer, x = new_layer().double(), torch.randn(2, 9, 24).double().requires_grad_()
    state, parts = None, []
    for part in x.split([1, 5, 3], 1):
        y, state = layer(part, state=state, return_state=True)
        parts.append(y)
    got, expected = torch.cat(parts, 1), layer(x)
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(y[:, -1].sum(), x)[0] for y in (got, expected)))


def test_steps_drafts_forks_and_resets_follow_training(backend):
    device = backend.device
    layer, x = new_layer(device), torch.randn(1, 30, 24, device=device)
    expected, pool, nan = layer(x), layer.new_pool(3), torch.full_like(x, torch.nan)

    def step(x, *lists):
        return layer.step(x, pool, *(oracle.indices(each, device) for each in lists))

    prompt = step(torch.cat([nan[:, :3], x[:, :24], nan[:, :2]], 1), [-1, 1], [0, 3, 27], [0, 20])
    assert_close(prompt, F.pad(expected[:, :24], (0, 0, 3, 2)))
    layer.copy_rows(pool, *oracle.indices([[0, 1, -1], [-1, 2, 1]], device))
    for t in range(20, 23):
        assert_close(step(x[:, [t]].repeat(2, 1, 1), [2, 1]), expected[:, [t]].repeat(2, 1, 1))
    layer.reset_rows(pool, [-1, 2])
    assert_close(step(x[:, :5], [2]), expected[:, :5])
    assert_close(step(x[:, 23:], [1]), expected[:, 23:])


def test_a_list_of_padding_changes_no_row():
    pool, padding = new_layer().new_pool(2), torch.tensor([-1, -1])
    before = [x.normal_().clone() for x in pool]
    GatedDeltaNet.reset_rows(pool, padding)
    GatedDeltaNet.reset_rows(pool, [])
    GatedDeltaNet.copy_rows(pool, torch.tensor([1, -1]), torch.tensor([-1, 0]))
    assert all(map(torch.equal, pool, before))


def test_slow_decays_keep_their_precision(backend):
    a, zeros = torch.linspace(-40, 40, 200)[:, None], torch.zeros(1)
    got = _delta_gates(*(x.to(backend.device) for x in (a, a, zeros, zeros)))
    for found, expected in zip(got, gates(a.double(), a.double(), zeros, zeros), strict=True):
        torch.testing.assert_close(found.cpu().double(), expected, rtol=2e-5, atol=0)


def test_a_decode_step_takes_four_launches_besides_its_projections():
    with torch.device("meta"):
        layer, x, rows = GatedDeltaNet(2048).bfloat16(), torch.empty(8, 1, 2048), torch.arange(8)
    plans = plans_of(
        lambda: layer.step(x.bfloat16(), layer.new_pool(8), rows), KNOWN_CARDS["sm_90"]
    )
    assert [len(list(plan.launches())) for _, plan in plans] == [1, 1, 1, 1]


def test_it_compiles_whole_and_follows_autocast(device):
    layer, x = new_layer(device), torch.randn(2, 20, 24, device=device)
    pool, rows, expected = layer.new_pool(2), torch.arange(2, device=device), layer(x)
    assert_close(torch.compile(layer, fullgraph=True)(x), expected)
    assert_close(torch.compile(layer.step, fullgraph=True)(x, pool, rows), expected)
    assert_close(pool.matrices, layer(x, return_state=True)[1].matrices)
    with torch.autocast(device, torch.bfloat16):
        for y in (layer(x), layer.step(x, layer.new_pool(2), rows)):
            assert y.dtype == torch.bfloat16 and relative_error(y, expected) < 0.02


def test_bad_arguments_are_named_and_write_nothing():
    with pytest.raises(ValueError, match="expected key_size to be a multiple of 16"):
        GatedDeltaNet(24, key_size=24)
    layer, x = new_layer(), torch.randn(1, 4, 24)
    pool = layer.new_pool(1)
    with pytest.raises(ValueError, match="no state with cu_seqlens"):
        layer(x, torch.tensor([0, 4]), return_state=True)
    with pytest.raises(ValueError, match="expected pool of shape"):
        layer.step(x, pool._replace(matrices=pool.matrices.mT), torch.tensor([0]))
    with pytest.raises(ValueError, match=r"expected targets\[0\] below 1, got 1"):
        layer.copy_rows(pool, [0], [1])
    with pytest.raises(ValueError, match="max_seqlen"):
        layer.step(x, pool, torch.tensor([0]), torch.tensor([0, 4]), max_seqlen=2)
    assert_same_bits(pool.inputs, torch.zeros(1, 2, 128))
