"""The demo and bench commands."""

import json
import re
import subprocess
import sys
from subprocess import PIPE

import pytest
import torch

import sdm_ops
from sdm_ops.gemm import tiles
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.tools import bench, demo
from sdm_ops.tools.bench import fit_tiles
from sdm_ops.tools.bench.case import Case, Workload
from sdm_ops.tools.cli import main

from .processes import ROOT, python

TEXT = "Grüße aus dem Speicher: the quick brown fox jumps over the lazy dog.\n" * 150


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main([str(a) for a in arguments])
    return capsys.readouterr().err


@pytest.mark.slow
def test_demo_learns_a_file_continues_it_and_is_saved(tmp_path, capsys):
    from transformers import pipeline

    import sdm_ops.models  # noqa: F401

    (path := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    assert main(["demo", str(path), "--steps", "120", "--out", str(tmp_path / "a model")]) == 0
    out, err = capsys.readouterr()
    assert float(re.search(r"Held-out loss: ([\d.]+)", out)[1]) < 0.2
    # Sampling makes slips, so this counts the short runs of the sample that are the file's.
    sample = out.partition("\nSaved in")[0][-400:]
    assert sum(sample[i : i + 5] in TEXT for i in range(395)) > 200 and "120/120" in err
    assert ("No GPU found" in out) != torch.cuda.is_available()
    assert out.endswith(f"vllm serve '{tmp_path}/a model'\n")
    generate = pipeline("text-generation", str(tmp_path / "a model"))
    (result,) = generate(TEXT[:40], max_new_tokens=50, do_sample=False)
    assert len(result["generated_text"]) > 80 and TEXT.startswith(result["generated_text"])


def test_demo_refuses_a_folder_before_it_trains(tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    assert "new, or empty" in refusal(capsys, "demo", "--out", tmp_path)
    assert "File exists" in refusal(capsys, "demo", "--out", tmp_path / "config.json")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs transformers" in refusal(capsys, "demo", "--out", tmp_path / "new")


@pytest.mark.slow
def test_demo_needs_no_transformers():
    code = "import sys; sys.modules['transformers'] = None; from sdm_ops.tools.cli import main"
    assert "vllm serve FOLDER" in python("-c", code + "; main(['demo', '--steps', '1'])")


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


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["host", "gemm"])
def test_a_sustained_bench_times_a_baseline_and_shows_no_recorded_peer(tmp_path, capsys, family):
    case, path = {"host": "append_kv", "gemm": "M1 N7168 K2048"}[family], tmp_path / "out.json"
    assert main(["bench", family, "--case", case, "--sustained", "--json", str(path)]) == 0
    row = json.loads(path.read_text())["cases"][0]
    assert row["speed_up"] == min(row["baselines_us"].values()) / row["us"]
    assert row["peer_us"] is None and "recorded" not in capsys.readouterr().out


def test_fitting_the_cost_model_finds_the_quickest_tiles():
    """The timings are those of another model, whose split-K is five times as dear."""
    card, present = KNOWN_CARDS["sm_90"], tiles.CostModel()
    true = present._replace(reduce_per_area=10, store_per_split=0.5)
    timings = {
        work: {
            tile: true.estimate(card, work, tile)
            for tile in tiles.candidates(work.mode, tiles.tile_height(work), 2)
        }
        for work in fit_tiles.workloads()
    }
    fitted = fit_tiles.fit(present, card, timings)
    assert fit_tiles.loss(fitted, card, timings) < fit_tiles.loss(present, card, timings)


def test_info_gives_versions_and_the_cache(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("SDM_OPS_CACHE_DIR", str(tmp_path))
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert sdm_ops.__version__ in out and torch.__version__.partition("+")[0] in out
    assert re.search(r"NVRTC +\d+\.\d+\.\d+", out) and f"{tmp_path}: 0 kernels" in out
    assert ("gave the right result" if torch.cuda.is_available() else "plain PyTorch") in out


def test_info_says_what_is_wrong(capsys, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SDM_OPS_CACHE_DIR", str(tmp_path / "file"))
    assert main(["info"]) == 1
    assert re.search(
        "PROBLEM: .* is not writable .* set SDM_OPS_CACHE_DIR", capsys.readouterr().out
    )


def test_a_reader_that_leaves_early_causes_no_traceback():
    command = [sys.executable, "-m", "sdm_ops", "inspect", "memory_scan", "--plan", "--T", "65536"]
    with subprocess.Popen(command, cwd=ROOT, stdout=PIPE, stderr=PIPE) as process:
        assert process.stdout.readline().startswith(b"memory_scan on sm_90")
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
