"""The example script, alone and under FSDP2 on two gloo ranks."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import sdm_ops.models  # noqa: F401
from sdm_ops.hybrid.language_model import LanguageModel
from sdm_ops.tools import demo
from sdm_ops.tools.demo.model import save
from sdm_ops.tools.demo.train import CPU_RECIPE

from ..processes import python

pytestmark = pytest.mark.slow
FLAGS = """--length 32 --hidden_size 64 --layers 4 --slots 64 --max_steps 6 --save_steps 3 --use_cpu
--learning_rate 3e-3 --weight_decay 0.1 --logging_steps 1 --report_to none""".split()  # noqa: SIM905


def train(folder, name, ranks, *flags):
    """Returns what `launch_example` saw, and the saved model."""
    out, variables = folder / name, dict(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1)
    flags = [*FLAGS, *flags, "--text", folder / "text.txt", "--tokenizer", folder / "bytes"]
    flags += ["--output_dir", out, "--per_device_train_batch_size", 8 // ranks]
    if ranks == 1:
        python("-m", "tests.models.launch_example", *flags, **variables)
    else:
        variables |= dict(WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, GLOO_SOCKET_IFNAME="lo")
        variables |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=0)
        command = (
            "-m",
            "tests.models.launch_example",
            f"{tempfile.mkdtemp(dir=folder)}/store",
            *flags,
        )
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda i: python(*command, **variables, RANK=i, LOCAL_RANK=i), (0, 1)))
    return json.loads((out / "facts.json").read_text()), AutoModelForCausalLM.from_pretrained(out)


def test_two_ranks_under_fsdp2_train_as_one_does_and_resume(tmp_path):
    (tmp_path / "text.txt").write_bytes(demo.read_text(None).decode()[:9000].encode("utf-8-sig"))
    save(LanguageModel(CPU_RECIPE.architecture), tmp_path / "bytes")
    fsdp = "--fsdp", "--gradient_checkpointing"
    alone, _ = train(tmp_path, "alone", 1)
    sharded, model = train(tmp_path, "sharded", 2, *fsdp)
    checkpoint = "--resume_from_checkpoint", tmp_path / "sharded" / "checkpoint-3"
    resumed, resumed_model = train(tmp_path, "resumed", 2, *fsdp, *checkpoint)
    mixed, _ = train(tmp_path, "mixed", 2, "--fsdp", "--bf16")

    assert sharded["sharded"] and not alone["sharded"]
    for facts in (alone, sharded):
        assert any(name.endswith("memory.memory") for name in facts["decayed"])
        assert not any(name.endswith(("A_log", "dt_bias")) for name in facts["decayed"])
    assert alone["losses"]["6"] < alone["losses"]["1"] - 0.5
    assert sharded["losses"] == pytest.approx(alone["losses"], abs=2e-3)
    assert sharded["losses"] != mixed["losses"] == pytest.approx(alone["losses"], abs=0.1)
    assert resumed["losses"] == sharded["losses"]
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict())
    prompt = AutoTokenizer.from_pretrained(tmp_path / "resumed")("The", return_tensors="pt")
    assert model.generate(**prompt, max_new_tokens=4).shape == (1, 7)
