"""The demo and the benchmark."""

import itertools
import json
import re

import pytest
import torch

from sdm_ops import FP8Linear, bench, demo
from sdm_ops.bench.case import Case, Workload
from sdm_ops.cli import main
from sdm_ops.demo.generate import Decoder
from sdm_ops.demo.model import CONTEXT, Model
from sdm_ops.demo.train import CPU_RECIPE, GPU_RECIPE, autocast, train

TEXT = "Grüße aus dem Speicher: the quick brown fox jumps over the lazy dog.\n" * 150


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([str(a) for a in arguments])
    return capsys.readouterr().err


def test_demo_learns_a_file_and_continues_it(tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    assert main(["demo", str(path), "--steps", "120"]) == 0
    out, err = capsys.readouterr()
    assert float(re.search(r"Held-out loss: ([\d.]+)", out)[1]) < 0.2
    # Sampling makes slips, so this counts the short runs of the sample that are the file's.
    sample = out[-400:]
    assert sum(sample[i : i + 5] in TEXT for i in range(395)) > 200 and "step 120/120" in err
    assert ("No GPU found" in out) != torch.cuda.is_available()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, encoding, newline):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding=encoding, newline=newline)
    assert demo.read_text(path) == TEXT.encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "characters in .*, got 0"),
        (b"x" * 20001, "characters in .*, got more"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("plain " * 999).encode("utf-16-le"), "not UTF-8"),
        (TEXT.encode("cp1252"), "not UTF-8"),
    ],
    ids=["missing", "empty", "too long", "utf-16", "utf-16 with no mark", "cp1252"],
)
def test_demo_names_what_is_wrong_with_a_file(tmp_path, capsys, monkeypatch, content, cause):
    monkeypatch.setattr(demo, "MAX_CHARACTERS", 20000)
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    assert re.search(cause, refusal(capsys, "demo", tmp_path / "text.txt"))


def manual(device):
    return torch.frombuffer(bytearray(demo.read_text(None)), dtype=torch.uint8).to(device)


def test_generation_follows_the_training_forward(device):
    torch.manual_seed(0)
    model, prompt = Model(CPU_RECIPE.config, 2).to(device), manual(device)[:40]
    decoder = Decoder(model, prompt.device, temperature=0, captured=device == "cuda")
    decoder.start(prompt)
    sample = prompt.new_tensor(list(decoder.take(30))).long()
    with autocast(prompt.device):
        logits = model(torch.cat([prompt, sample[:-1]])[None])[0, 40 - CONTEXT :]
    shortfall = logits.amax(-1) - logits.gather(-1, sample[:, None])[:, 0]
    assert shortfall.max() <= (0.05 if device == "cuda" else 1e-5)


def test_loss_curve_agrees_with_the_reference_ops(kernels, monkeypatch):
    on_gpu = kernels.device == "cuda"
    recipe = (
        GPU_RECIPE._replace(layers=2, length=160, steps=30)
        if on_gpu
        else CPU_RECIPE._replace(batch=2, steps=6)
    )

    def curve():
        torch.manual_seed(0)
        model = Model(recipe.config, recipe.layers).to(kernels.device)
        return torch.stack(list(train(model, manual(kernels.device), recipe, compiled=False)))

    got = curve()
    with monkeypatch.context() as patch:
        patch.setattr("sdm_ops.runtime.checks.uses_kernels", lambda tensor: False)
        expected = curve()
    print(
        "losses",
        got[-1].item(),
        expected[-1].item(),
        "largest gap",
        (got - expected).abs().max().item(),
    )
    assert got[-1] < got[0]
    torch.testing.assert_close(got, expected, rtol=0.02 if on_gpu else 1e-4, atol=0)


def test_the_demo_model_learns_as_well_with_fp8_layers(device):
    recipe = (
        GPU_RECIPE._replace(layers=2, length=160, steps=150)
        if device == "cuda"
        else CPU_RECIPE._replace(layers=1, batch=8, steps=60)
    )

    def loss(fp8):
        torch.manual_seed(0)
        model = Model(recipe.config, recipe.layers).to(device)
        for block, i in itertools.product(model.blocks, (1, 3) if fp8 else ()):
            layer = FP8Linear(*block.mlp[i].weight.shape[::-1], device="meta")
            layer.weight, layer.bias, block.mlp[i] = block.mlp[i].weight, block.mlp[i].bias, layer
        losses = list(train(model, manual(device), recipe, compiled=False))
        assert losses[-1] < 0.7 * losses[0]
        return float(torch.stack(losses[-30:]).mean())

    got, expected = loss(True), loss(False)
    print("loss with FP8", got, "without", expected)
    assert got == pytest.approx(expected, rel=0.02)


def test_bench_refuses_before_it_measures(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "train flagship" in refusal(capsys, "bench", "--case", "nothing")
    assert "directory that exists" in refusal(capsys, "bench", "--json", tmp_path / "no" / "x")
    assert "needs a CUDA GPU" in refusal(capsys, "bench", "memory")


def test_bench_does_not_time_a_wrong_result():
    wrong = Case(lambda: Workload([pytest.fail], lambda: {"y": float("nan")}, 1e-2, 1), 1.0)
    assert "WRONG" in bench.format_row({"case": "wrong", **bench._measure(wrong, None)})


@pytest.mark.gpu
def test_bench_writes_json(tmp_path, capsys):
    assert (
        main(["bench", "memory", "--case", "step B16", "--json", str(tmp_path / "out.json")]) == 0
    )
    (row,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    # Other tests may share the card, so the times themselves prove nothing.
    assert row["correct"] and row["ceiling_share"] > 0 and row["baselines_us"]["PyTorch"] > 0
    assert "step B16" in capsys.readouterr().out
