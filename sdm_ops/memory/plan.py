"""All of the chunked form that depends on neither the bank nor the values.

csrc/memory/plan.cuh declares the records, which are held here as tensors of 32-bit words.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.cuda import Kernel, Launch, Macro, kernel, warps
from ..runtime.sizes import ceil_div
from .inputs import Requests, Tokens
from .product import Triangle, product
from .tiles import BLOCK, chunk_size, entry_macros, input_macros, work_dtype

_TASK = 128  # as in plan.cuh
_CONDENSERS = 4096  # warps, which mostly find nothing to do
_SORT_THREADS = 512  # as in sort.cu
_SORT_WORDS = 24 * 1024  # of shared memory: two blocks fit on Hopper, and one on every card


class Shape(NamedTuple):
    H: int
    T: int
    S: int
    D: int
    C: int  # tokens in a chunk
    N: int  # chunks in a stream


def locate(x: Tokens, requests: Requests, pool_rows: int = 0, trim: bool = False) -> Tensor:
    """Each token's bank and the extent of its sequence. `trim` drops uncommitted tokens."""
    B, T = x.v.shape[:2]
    indices = {"Row": requests.rows, "Offset": requests.cu_seqlens, "Count": requests.commit}
    types = {name: torch.int32 if t is None else t.dtype for name, t in indices.items()}
    sequences = B if requests.cu_seqlens is None else len(requests.cu_seqlens) - 1
    places = x.v.new_empty(B, T, 4, dtype=torch.int32)
    kernel("memory/locate.cu", "locate", **types)(
        Launch(-(-B * T // 256), 256),
        *(places, *indices.values(), sequences, T, B * T, pool_rows, requests.pad_row, trim),
    )
    return places


class Plan:
    """Plans the tokens in `window`, or all, for a sweep that updates the bank `in_place` or leaves
    it alone and writes versions of its rows. A `backward` sweep keeps every version."""

    def __init__(
        self,
        x: Tokens,
        places: Tensor,
        S: int,
        window: range | None = None,
        in_place: bool = False,
        backward: bool = False,
    ) -> None:
        B, T, H, D = x.v.shape
        window = window or range(T)
        C = chunk_size(len(window), S, x.k.shape[-1], D)
        self.shape = Shape(H, len(window), S, D, C, -(-len(window) // C))
        self.streams, self.chunks = B * H, B * H * self.shape.N
        self.macros = entry_macros(x)
        self.writes_padded = self.macros["WRITES"]
        self.E = self.writes_padded + self.macros["READS"]
        self.tasks = C * self.E // _TASK
        self.work, self.device = work_dtype(x.v), x.v.device
        # The versions that each chunk may add; 0 where the next one takes their place.
        self.history = min(S, C * self.E) if backward else 0

        invert = kernel("memory/invert.cu", "invert_diagonal", Work=self.work)
        self.stages = {
            "admit": self.kernel("admit", "admit", **input_macros(x)),
            "sort": self.kernel("sort", "sort"),
            "trace": self.kernel("trace", "trace"),
            "pairs": self.kernel("pairs", "pairs", Work=self.work),
            "invert": invert.ahead(self.device),
        }
        slots, weights, bounds = self._admit(x, places, window.start)
        positions = self._sort(slots)
        reaches = self._trace(weights, versioned=not in_place and self.shape.N > 1)
        self._pair(bounds, slots, weights, positions, reaches)
        self._invert()

    def kernel(self, file: str, name: str, **macros: Macro) -> Kernel:
        """Kernels that are all asked for before any is called compile side by side."""
        return kernel(f"memory/{file}.cu", name, **self.macros, **macros).ahead(self.device)

    def new(self, *sizes: int, dtype: torch.dtype = torch.int32) -> Tensor:
        """An uninitialised tensor of [streams, N, *sizes]."""
        return torch.empty(self.streams, self.shape.N, *sizes, dtype=dtype, device=self.device)

    def floats(self, *sizes: int) -> Tensor:
        """Zeros of [streams, N, *sizes]."""
        return self.new(*sizes, dtype=torch.float32).zero_()

    def condensed(self, width: int, vec: int) -> tuple[Tensor | None, Tensor | None, int]:
        """Room for the sums and decays of one chunk's stretches, and a stream's warps for them.

        In a short chunk no run is long enough to be worth the launch.
        """
        if self.shape.C < 1024:
            return None, None, 0
        decays = self.b_units.new_empty(self.streams, self.shape.C * self.E // 32)
        sums = decays.new_empty(*decays.shape, ceil_div(width, 32 * vec) * 32 * vec)
        return sums, decays, 4 * ceil_div(_CONDENSERS, 4 * self.streams)

    def _admit(self, x: Tokens, places: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        C, (k_idx, k, _, beta, g, q_idx, q) = self.shape.C, x.with_g_per_write()
        self.tokens = self.new(C, 5)
        slots, weights, bounds = self.new(C, self.E), self.new(C, self.E, 2), self.floats(2)
        self.stages["admit"](
            warps(self.chunks * C),
            *(self.shape, k.shape[-1], q.shape[-1], first, k_idx, k, beta, g, q_idx, q),
            *(places, places.shape[1], self.tokens, slots, weights, bounds),
        )
        return slots, weights, bounds

    def _sort(self, slots: Tensor) -> Tensor:
        S, entries = self.shape.S, self.shape.C * self.E
        # Narrow spans keep the output of the running blocks in L2, but each reads all the entries.
        span = -(-min(S, max(4096, S // 16), 16384) // _SORT_THREADS) * _SORT_THREADS
        room, positions = min(entries, _SORT_WORDS - span), self.new(entries)
        self.sorted, self.cuts = self.new(entries, 2), self.new(self.tasks + 1)
        self.stages["sort"](
            Launch(self.chunks * -(-S // span), _SORT_THREADS, 4 * (span + 32 + room)),
            *(self.shape, span, room, slots, self.sorted, positions, self.cuts),
        )
        return positions

    def _trace(self, weights: Tensor, versioned: bool) -> Tensor:
        C, S = self.shape.C, self.shape.S
        self.writes, self.updates, reaches = (self.new(C * self.E, 4) for _ in range(3))
        self.update_counts = self.new(self.tasks)
        self.latest = self.new(S).fill_(-1) if versioned else None
        groups = C * self.E // 32
        self.update_stretches = self.new(1 + 2 * groups).zero_()
        self.marks = self.spans = self.mark_stretches = None
        if self.history:
            self.marks, self.spans = self.new(C * self.E, 4), self.new(C * self.E, 4)
            self.mark_stretches = torch.zeros_like(self.update_stretches)
        self.stages["trace"](
            warps(self.chunks * self.tasks),
            *(self.shape, self.tokens, weights, self.sorted, self.cuts, self.writes, reaches),
            *(self.updates, self.update_counts, self.latest, self.history),
            *(self.marks, self.spans, self.update_stretches, self.mark_stretches),
        )
        if versioned:
            self.kernel("trace", "inherit")(
                Launch(-(-self.streams * S // 256), 256),
                *(self.shape, self.tokens, self.latest, self.streams * S),
            )
        return reaches

    def _pair(self, bounds: Tensor, *entries: Tensor) -> None:
        C = self.shape.C
        self.terms = self.new(C, self.writes_padded if self.history else self.E, 2)
        self.b_units = self.new(dtype=torch.float32)
        self.X, self.B = self.new(C, C, dtype=self.work), self.new(C, C, dtype=self.work)
        self.stages["pairs"](
            warps(self.chunks * C * 2)._replace(shared_bytes=4 * C * 4),
            *(self.shape, self.tokens, *entries, self.writes, self.latest, self.spans, bounds),
            *(self.terms, self.X, self.B, self.b_units),
        )

    def _invert(self) -> None:
        """Turns A into X = (I + A)^-1 in place, doubling the inverted diagonal blocks."""
        C = self.shape.C
        self.stages["invert"](
            Launch(self.chunks * C // BLOCK, BLOCK, BLOCK * BLOCK * self.work.itemsize), self.X, C
        )
        half = BLOCK
        while half < C:
            sizes = (self.chunks, C // (2 * half), half, half)
            strides = (C * C, 2 * half * (C + 1), C, 1)
            x11, spare, x21, x22 = (
                self.X.as_strided(sizes, strides, half * corner) for corner in (0, 1, C, C + 1)
            )
            product(spare, x21, x11, Triangle.LOWER_B)
            product(x21, x22, spare, Triangle.LOWER_A, sign=-1.0)
            half *= 2
