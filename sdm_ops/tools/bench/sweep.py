"""The cases from one query token to 512, of one request over a long cache."""

from functools import partial

from .case import Case
from .prefill import Prompts, prefill

PEER = None
BASELINES = ("cuDNN", "flash")
COLUMNS = ("us", "ceiling_share", "peak_mib", "error")

# Closer together where the kernel changes, and where a query tile or a wave of them is just begun.
QUERIES = (1, 4, 8, 16, 17, 32, 33, 64, 65, 96, 128, 129, 160, 200, 256, 257, 320, 384, 448, 512)
CASES = {
    f"Q{Q}": Case(partial(prefill, Prompts((32, 8), [Q], [16384]), BASELINES)) for Q in QUERIES
}
