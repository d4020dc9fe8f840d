"""What the plug-in refuses, what it leaves alone, and what no small model reaches in the engine."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from ..models.tiny import MEMORY, tiny
from ..processes import python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, variables):
    """Of `probes.py`, which runs them all in one process since vLLM is slow to import."""
    folder = tmp_path_factory.mktemp("probes")
    tiny(torch.float32).save_pretrained(folder / "small")
    config = tiny().config
    config.architectures = ["SDMHybridForCausalLM"]
    for name, slots in (("large", 2**20), ("huge", 2**30)):
        config.memory = MEMORY | dict(slots_per_head=slots)
        config.save_pretrained(folder / name)
    weights, name = load_file(folder / "small" / "model.safetensors"), "model.layers.1.memory.A_log"
    save_file({key: x for key, x in weights.items() if key != name}, folder / "missing")
    save_file(weights | {name: torch.zeros(3)}, folder / "misshapen")
    save_file(weights | {"other": torch.zeros(3)}, folder / "extra")
    log = python("-m", "tests.vllm_engine.probes", folder, **variables)
    return json.loads((folder / "outcomes.json").read_text()) | {"log": log}


def test_registering_imports_nothing_that_is_not_chosen(outcomes):
    assert outcomes["imported"] == []


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ("own scheduler", "does not support --scheduler-cls"),
        ("pipeline parallel", "[Pp]ipeline.parallel"),
        ("drafts", "does not support the speculative method eagle"),
        ("as a draft", "cannot be the draft model"),
        ("bank bytes", "sdm_bank_bytes to be a positive integer"),
        ("no bank fits", r"one request's state may take 272\.00 GiB"),
        ("missing", "checkpoint with model.layers.1.memory.A_log, got one without"),
        ("misshapen", r"A_log of shape \[2\], got \[3\]"),
        ("extra", "only the weights that its config implies, got other"),
        ("other blocks", r"weight_block_size among .* got \[1, 64\]"),
        ("e5m2", "--kv-cache-dtype among .* got fp8_e5m2"),
        ("offloading", "does not support --offload-group-size"),
        ("invariant hybrid", "hybrid model does not support VLLM_BATCH_INVARIANT"),
        ("invariant fp8", "sdm_fp8 does not support VLLM_BATCH_INVARIANT"),
        ("alibi", "without ALiBi"),
        ("other release", "expected vLLM 0.35.* got 0.99.0"),
    ],
)
def test_a_refusal_names_its_cause(outcomes, probe, message):
    assert re.search(message, outcomes[probe])


def test_the_running_requests_are_capped_to_the_maps_that_fit(outcomes):
    """Of 16 GiB, half is usable, and the weights and activations take 3.25. A map takes 8 MiB."""
    assert outcomes["capped"] == 75
    assert "max_num_seqs is 75, not 256, since no more rows fit" in outcomes["log"]


def test_experts_that_are_not_stored_in_e4m3_are_not_taken_for_it(outcomes):
    assert (outcomes["wide experts"], outcomes["4-bit experts"]) == ("unquantised", "vLLM's own")


def test_vllm_can_extend_our_metadata_and_takes_no_16_bit_checkpoint_for_fp8(outcomes):
    assert (outcomes["metadata"], outcomes["16 bits as fp8"]) == (8, False)


def test_the_logits_have_the_dtype_that_is_asked_for(outcomes):
    assert outcomes["head dtype"] == "torch.float32"


def test_sinks_scales_and_each_requests_causality_reach_the_op(outcomes):
    assert outcomes["sinks and scales"] < 1e-5


def test_a_lone_prompts_fixed_pieces_give_the_result_of_the_usual_ones(outcomes):
    assert outcomes["lone prompt"] == pytest.approx([0] * 4, abs=1e-6)
