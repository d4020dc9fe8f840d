"""The demo's model, its training and its server."""

import dataclasses
import functools

import pytest
import torch

from sdm_ops.hybrid.language_model import LanguageModel
from sdm_ops.runtime.backend import reference_ops
from sdm_ops.tools import demo
from sdm_ops.tools.demo.server import Request, Server, greedy
from sdm_ops.tools.demo.train import CPU_RECIPE, GPU_RECIPE, random_windows, train

from .models.tiny import LINEAR

# Prompts and lengths: one token, several chunks, and far enough to go round a ring of pages.
LENGTHS = [(1, 4), (45, 52), (9, 50), (8, 9), (20, 31), (3, 12)]


def manual(device):
    return torch.frombuffer(bytearray(demo.read_text(None)), dtype=torch.uint8).to(device)


def frozen(device, dtype, **fields):
    torch.compiler.reset()  # or the servers together would pass its limit on recompiling
    torch.manual_seed(0)
    architecture = dataclasses.replace(CPU_RECIPE.architecture, **fields)
    return LanguageModel(architecture).to(device).freeze(dtype)


def serve(model, lengths=LENGTHS, **options):
    """Each request's tokens, and the logits that it was given."""
    text = list(demo.read_text(None))
    requests = [Request(text[99 * i :][:n], length) for i, (n, length) in enumerate(lengths)]
    server, seen = Server(model, 3, 64, chunk=8, **options), {id(r): [] for r in requests}

    def follow_the_text(logits):
        for request, row in zip(server.sampled, logits.clone(), strict=True):
            seen[id(request)].append(row)
        return torch.tensor([text[sum(r.tokens)] for r in server.sampled], device=logits.device)

    assert len(list(server.serve(requests, follow_the_text))) == len(requests)
    assert [len(r.tokens) for r in requests] == [length for _, length in lengths]
    return [(r.tokens, torch.stack(seen[id(r)])) for r in requests]


def assert_follows_training(model, served, tolerance):
    for tokens, got in served:
        expected = model(torch.tensor([tokens[:-1]], device=got.device))[0, -len(got) :]
        assert ((got - expected).norm(dim=-1) < tolerance * expected.norm(dim=-1)).all()


@pytest.mark.parametrize(("window", "placement"), [(16, "beside"), (None, "replace")])
def test_requests_that_join_and_leave_follow_the_training_forward(plain, window, placement):
    model = frozen("cpu", torch.float64, sliding_window=window, memory_placement=placement)
    assert_follows_training(model, serve(model), 1e-6)


def test_gated_delta_nets_are_served_too(device):
    layers = dict(num_hidden_layers=2, layer_types=["linear_attention"] * 2, memory_layers=[])
    model, on_gpu = frozen(device, torch.float32, **layers, **LINEAR), device == "cuda"
    assert_follows_training(model, serve(model, captured=on_gpu, compiled=on_gpu), 1e-3)


def test_a_long_prompt_stalls_no_decode(plain):
    server = Server(frozen("cpu", torch.float32), 2, 64, chunk=8)
    server.join(decoding := Request([1], 9))
    server.join(prompt := Request([2] * 30, 31))
    for step in range(1, 4):
        server.step()
        assert (len(decoding.tokens), prompt.computed) == (1 + step, 8 * step)
    assert server.step() == [prompt]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_captured_steps_give_the_bits_of_eager_ones_and_follow_training(compiled):
    # Every slot is selected, or a rounding could select another and move the logits a long way.
    memory = CPU_RECIPE.architecture.memory | dict(num_writes=64, num_reads=64)
    fp8 = torch.cuda.get_device_capability() >= (8, 9)
    model = frozen("cuda", torch.bfloat16, fp8=fp8, memory=memory)
    served = serve(model, captured=True, compiled=compiled)
    for (_, got), (_, expected) in zip(served, serve(model, compiled=compiled), strict=True):
        assert torch.equal(got, expected)
    assert_follows_training(model, served, 0.05)


def test_one_traced_step_serves_each_kind_of_layer(plain, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, options, **named: compile_with(f, backend=backend, **named)
    )
    torch.compiler.reset()
    model = frozen("cpu", torch.float32, fp8=True)
    lengths = [(1, 3), (2, 5), (3, 8), (20, 24), (5, 9), (1, 12)]
    for got, expected in zip(
        serve(model, lengths, compiled=True), serve(model, lengths), strict=True
    ):
        torch.testing.assert_close(got, expected)
    of_layers = [graph for graph in graphs if "fused_linear" in graph.code]
    assert 2 <= len(of_layers) <= 6 and len(graphs) <= 9


@pytest.mark.parametrize(
    ("tokens", "length"), [([], 5), ([1], 1), ([1], 65), ([256], 5), ([-1], 5)]
)
def test_a_bad_request_is_refused_and_takes_no_row(tokens, length):
    server = Server(frozen("cpu", torch.float32), 1, 64)
    with pytest.raises(ValueError, match="expected"):
        server.join(Request(tokens, length))
    assert [len(r.tokens) for r in server.serve([Request([1], 3)], greedy)] == [3]


def losses(recipe, device, fp8=False):
    torch.manual_seed(0)
    model = LanguageModel(dataclasses.replace(recipe.architecture, fp8=fp8)).to(device)
    draw = functools.partial(random_windows, manual(device), recipe)
    return torch.stack(list(train(model, draw, recipe)))


def test_loss_curve_agrees_with_the_reference_ops(kernels):
    on_gpu = kernels.device == "cuda"
    recipe = GPU_RECIPE._replace(length=160, steps=30)
    recipe = recipe if on_gpu else CPU_RECIPE._replace(batch=1, steps=6)
    got = losses(recipe, kernels.device)
    assert got[-1] < got[0]
    with reference_ops():
        expected = losses(recipe, kernels.device)
    torch.testing.assert_close(got, expected, rtol=0.02 if on_gpu else 1e-4, atol=0)


def test_the_model_learns_as_well_with_fp8_layers(device):
    recipe = GPU_RECIPE._replace(length=160, steps=150)
    if device == "cpu":
        small = dataclasses.replace(CPU_RECIPE.architecture, num_hidden_layers=1, memory_layers=[])
        recipe = CPU_RECIPE._replace(architecture=small, batch=8, steps=60)
    got, expected = losses(recipe, device, fp8=True), losses(recipe, device)
    print("loss with FP8", got[-30:].mean(), "without", expected[-30:].mean())
    assert got[-1] < 0.7 * got[0]
    torch.testing.assert_close(got[-30:].mean(), expected[-30:].mean(), rtol=0.02, atol=0)


def test_a_full_server_refuses_a_request():
    server = Server(frozen("cpu", torch.float32), 1, 64)
    server.join(Request([1], 2))
    with pytest.raises(RuntimeError, match="free row"):
        server.join(Request([2], 2))
    assert [r.tokens[0] for r in server.step()] == [1]


def test_a_step_that_raises_loses_no_request(plain, monkeypatch):
    model = frozen("cpu", torch.float64)
    server = Server(model, 1, 64, chunk=8)
    server.join(Request([1, 2, 3], 5))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model.model.embed_tokens, "forward", lambda *_: 1 / 0)
        server.step()
    (served,) = server.serve([])
    (expected,) = Server(model, 1, 64, chunk=8).serve([Request([1, 2, 3], 5)])
    assert served.tokens == expected.tokens
