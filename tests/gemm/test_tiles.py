"""The choice of a tile follows the clusters that the driver says will fit."""

import pytest
import torch

from sdm_ops.gemm import tiles
from sdm_ops.gemm.inputs import Mode
from sdm_ops.runtime.cuda_kernel import cuda_kernel
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.launch import GpuExecutor
from sdm_ops.tools.examples import EXAMPLES, Draw
from sdm_ops.tools.inspect.plans import plans_of


def card_with(groups):
    """A Hopper card with groups of these many SMs."""
    counts = tuple(sum(sms // size for sms in groups) for size in range(1, 9))
    return KNOWN_CARDS["sm_90"]._replace(sms=sum(groups), resident_clusters=counts)


def test_no_launch_has_more_clusters_than_fit():
    card = card_with([10] * 7 + [8])
    for N in range(64, 2048, 64):
        arguments = EXAMPLES["fp8_gemm"].make(Draw("meta"), M=1, N=N, K=16384)
        ((_, plan),) = plans_of(lambda x=arguments: torch.ops.sdm.fp8_gemm(**x), card)
        (launch,) = plan.launches()
        size = launch.kernel.cluster
        assert launch.blocks <= size * card.resident_clusters[size - 1]


def test_small_groups_of_sms_take_fewer_splits():
    card, work = card_with([10] * 7 + [8]), tiles.Workload(Mode.DENSE, 1, 1, 640, 128)
    assert tiles.choose_tile(card._replace(resident_clusters=()), work, 2).split_k == 6
    assert tiles.choose_tile(card, work, 2).split_k == 3


def test_cards_of_one_type_choose_alike():
    cards = card_with([16] * 6 + [18] * 2), card_with([18] * 7 + [6]), KNOWN_CARDS["sm_90"]
    for N in range(64, 4096, 64):
        work = tiles.Workload(Mode.DENSE, 1, 1, N, 56)
        assert len({tiles.choose_tile(card, work, 2) for card in cards}) == 1


def test_the_kernel_that_the_driver_is_asked_about_compiles():
    assert cuda_kernel("common/empty.cu", "empty").compile(KNOWN_CARDS["sm_90"]).cubin


@pytest.mark.gpu
def test_the_driver_gives_the_clusters():
    card = GpuExecutor(0).card
    assert len(card.resident_clusters) == 8 * card.is_hopper
    for size, count in enumerate(card.resident_clusters, 1):
        assert card.sms / 2 < size * count <= card.sms
