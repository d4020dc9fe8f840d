"""The cases for the demo's server: whole steps of a 1.4B model, the host's part too."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from ...hybrid.architecture import Architecture
from ...hybrid.language_model import LanguageModel
from ..demo.server import Request, Server, greedy
from .case import Case, Workload, relative_error
from .memory_layer import FLAGSHIP
from .timing import eagerly

PEER = None
BASELINES = ()
COLUMNS = ("us", "ceiling_share", "peak_mib", "error", "tokens_per_s")
_WINDOW = 1024
ARCHITECTURE = Architecture(
    vocab_size=32000,
    hidden_size=FLAGSHIP.dim,
    intermediate_size=5632,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=16,
    head_dim=128,
    sliding_window=_WINDOW,
    memory_layers=list(range(3, 24, 4)),
    memory={name: x for name, x in dataclasses.asdict(FLAGSHIP).items() if name != "dim"},
    fp8=True,
    pool_dtype="bfloat16",
)
_LENGTH, _CHECKED_STEPS = 2048, 8


def _model() -> LanguageModel:
    with torch.device("cuda"):
        return LanguageModel(ARCHITECTURE).freeze(torch.bfloat16)


def _step_bytes(model: LanguageModel, B: int) -> int:
    """The weights, and for each request its windows of keys and values and its rows of banks."""
    looked_up = ("embed_tokens.weight", "memory.memory")
    weights = sum(
        t.nbytes for name, t in model.state_dict().items() if not name.endswith(looked_up)
    )
    memory_rows = 2 * FLAGSHIP.num_writes + FLAGSHIP.num_reads
    rows = sum(memory_rows if layer.memory else 2 * _WINDOW for layer in model.model.layers)
    return weights + B * rows * FLAGSHIP.dim * 2


def _start(
    model: LanguageModel, prompts: Tensor, captured: bool, compiled: bool
) -> tuple[Server, Tensor]:
    """A server a few steps past the prompts, and the logits that it has given."""
    B, T = prompts.shape
    server, seen = Server(model, B, T + _LENGTH, captured, compiled, chunk=B * T), []

    def record(logits: Tensor) -> Tensor:
        seen.append(logits.clone())
        return greedy(logits)

    for prompt in prompts.tolist():
        server.join(Request(prompt, T + _LENGTH))
    for _ in range(_CHECKED_STEPS):
        server.step(record)
    return server, torch.stack(seen)


def _checked_server(prompts: Tensor, captured: bool, compiled: bool) -> tuple[Server, Workload]:
    """Checks that graphs change no bit. No other reference will do: with random weights, a
    rounding changes which slots are selected, and six memory layers amplify that."""
    torch.compiler.reset()  # or the cases together would pass its limit on recompiling
    model = _model()
    expected = _start(model, prompts, not captured, compiled)[1]
    server, got = _start(model, prompts, captured, compiled)
    return server, Workload([], {"logits": relative_error(got, expected)}.copy, 0.0, timer=eagerly)


def _decode(B: int, captured: bool = False, compiled: bool = False) -> Workload:
    prompts = torch.randint(ARCHITECTURE.vocab_size, (B, _WINDOW))
    server, work = _checked_server(prompts, captured, compiled)
    least_bytes = _step_bytes(server.model, B)
    return work._replace(calls=[server.step], least_bytes=least_bytes, only_reads=True, tokens=B)


def _prefill(T: int) -> Workload:
    """From a prompt's arrival to its first token, with the reset of its banks."""
    prompts = torch.randint(ARCHITECTURE.vocab_size, (1, T))
    server, work = _checked_server(prompts, captured=True, compiled=True)
    server.free += server.running
    server.running, server.ahead = {}, None
    prompt = prompts[0].tolist()
    matrices = (x for x in server.model.model.layers.modules() if isinstance(x, torch.nn.Linear))
    operations = sum(2 * T * x.weight.numel() for x in matrices)
    return work._replace(
        calls=[lambda: list(server.serve([Request(prompt.copy(), T + 1)]))],
        operations=(torch.float8_e4m3fn, operations),
        tokens=T,
    )


_MODES = {"eager": (), "captured": (True,), "compiled and captured": (True, True)}
CASES = {
    **{
        f"1.4B B{B} {mode}": Case(partial(_decode, B, *flags))
        for B in (1, 16)
        for mode, flags in _MODES.items()
    },
    **{f"1.4B prefill {T}": Case(partial(_prefill, T)) for T in (1024, 8192)},
}
