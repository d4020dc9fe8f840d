"""The cases for the demo's server: a whole decode step of a 1.4B model, the host's part too."""

from functools import partial

import torch
from torch import Tensor

from ..demo.model import Attention, Config, Model
from ..demo.server import Request, Server, greedy
from .case import Case, Workload, relative_error
from .memory import FLAGSHIP_LAYER
from .timing import eagerly

PEER = None
BASELINES = ()
COLUMNS = ("us", "ceiling_share", "peak_mib", "error", "tokens_per_s")
CONFIG = Config(FLAGSHIP_LAYER, layers=24, heads=16, window=1024, hidden=5632, vocabulary=32000)
_LENGTH, _CHECKED_STEPS = 2048, 8


def _step_bytes(model: Model, B: int) -> int:
    """The weights, and for each request its windows of keys and values and its rows of banks."""
    memory = model.config.memory
    looked_up = ("embed.weight", ".memory")
    weights = sum(
        t.nbytes for name, t in model.state_dict().items() if not name.endswith(looked_up)
    )
    rows = sum(
        2 * model.config.window
        if isinstance(block.mixer, Attention)
        else 2 * memory.num_writes + memory.num_reads
        for block in model.blocks
    )
    return weights + B * rows * memory.dim * 2


def _start(model: Model, prompts: Tensor, captured: bool, compiled: bool) -> tuple[Server, Tensor]:
    """A server a few steps past the prompts, and the logits of those steps."""
    server, seen = Server(model, len(prompts), _LENGTH, captured, compiled), []

    def record(logits: Tensor) -> Tensor:
        seen.append(logits.clone())
        return greedy(logits)

    for prompt in prompts.tolist():
        server.join(Request(prompt, _LENGTH))
    for _ in range(_CHECKED_STEPS):
        server.step(record)
    return server, torch.stack(seen)


def _decode(B: int, captured: bool = False, compiled: bool = False) -> Workload:
    """Checks that graphs change no bit. No other reference will do: with random weights, a
    rounding changes which slots are selected, and six memory layers amplify that."""
    with torch.device("cuda"):
        model = Model(CONFIG, fp8=True).freeze(torch.bfloat16)
    prompts = torch.randint(CONFIG.vocabulary, (B, CONFIG.window))
    expected = _start(model, prompts, not captured, compiled)[1]
    server, got = _start(model, prompts, captured, compiled)
    errors = {"logits": relative_error(got, expected)}
    work = Workload([server.step], errors.copy, 0.0, _step_bytes(model, B), only_reads=True)
    return work._replace(timer=eagerly, tokens=B)


_MODES = {"eager": (), "captured": (True,), "compiled and captured": (True, True)}
CASES = {
    f"1.4B B{B} {mode}": Case(partial(_decode, B, *flags))
    for B in (1, 16)
    for mode, flags in _MODES.items()
}
