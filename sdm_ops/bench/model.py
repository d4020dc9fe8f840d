"""The cases for the demo's server: a whole decode step of a 1.4B model, the host's part too."""

from functools import partial

import torch
from torch import Tensor

from ..demo.model import Attention, Config, Model
from ..demo.server import Request, Server, greedy
from .case import Case, Workload, relative_error
from .memory import FLAGSHIP_LAYER

PEER = None
BASELINES = ()
CONFIG = Config(FLAGSHIP_LAYER, layers=24, heads=16, window=1024, hidden=5632, vocabulary=32000)
_CHECKED_STEPS = 8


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


def _decode(B: int, captured: bool = False, compiled: bool = False) -> Workload:
    with torch.device("cuda"):
        model = Model(CONFIG, fp8=True).freeze(torch.bfloat16)
    length = 2 * CONFIG.window
    server = Server(model, B, length, captured=captured, compiled=compiled)
    prompts = torch.randint(CONFIG.vocabulary, (B, CONFIG.window)).tolist()
    for prompt in prompts:
        server.join(Request(prompt, length))

    def errors() -> dict[str, float]:
        """Of the first request's logits, against the training forward."""
        got = []

        def record(logits: Tensor) -> Tensor:
            got.append(logits[0].clone())
            return greedy(logits)

        for _ in range(_CHECKED_STEPS):
            server.step(record)
        expected = model(torch.tensor([prompts[0][:-1]], device="cuda"))[0, -_CHECKED_STEPS:]
        return {"logits": relative_error(torch.stack(got), expected)}

    # Two orders of summing soon round differently to FP8, whose noise is about 4% in a layer.
    work = Workload([server.step], errors, 0.1, _step_bytes(model, B), only_reads=True)
    return work._replace(captured=False, tokens=B)


_MODES = {"eager": (), "captured": (True,), "compiled and captured": (True, True)}
CASES = {
    f"1.4B B{B} {mode}": Case(partial(_decode, B, *flags), None)
    for B in (1, 16)
    for mode, flags in _MODES.items()
}
