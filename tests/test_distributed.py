"""DDP, FSDP2, distributed checkpoints and DTensors, on two gloo processes."""

import json
import subprocess
import sys

import pytest

from .processes import ROOT


@pytest.mark.slow
def test_two_ranks_give_what_one_process_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", "tests.two_ranks"]
    ranks = [subprocess.Popen([*command, rank, tmp_path], cwd=ROOT) for rank in "01"]
    try:
        assert [process.wait(600) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    for rank in "01":
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        faults = [f"{name}, on rank {rank}: {fault}" for name, fault in outcomes.items() if fault]
        assert outcomes and not faults, "\n".join(faults)
