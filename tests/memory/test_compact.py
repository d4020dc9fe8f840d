"""Compact pools, against dense ones."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from sdm_ops import MemoryConfig, RowStatus, SparseDeltaMemory
from sdm_ops.memory.inputs import Tokens
from sdm_ops.tools.examples import EXAMPLES, Draw

from ..compare import assert_close, assert_same_bits

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
ROWS, H, S, W, R = 4, 2, 36, 3, 4


def new_layer(device, dtype=F32, D=8, **options):
    torch.manual_seed(0)
    config = MemoryConfig(H * D, H, S, W, R, A_init_range=(0.1, 1.0), **options)
    return SparseDeltaMemory(config).to(device, dtype)


def new_tokens(layer, B, T, seed=0):
    bank = layer._bank()
    sizes = dict(B=B, T=T, H=H, S=S, D=bank.shape[-1], W=W, R=R, dtype=bank.dtype)
    drawn = EXAMPLES["memory_step"].make(Draw(bank.device, seed), **sizes)
    return Tokens._make(drawn[name] for name in Tokens._fields)


def assert_nothing_leaks(pool):
    x = pool.tensors
    held = x.places[x.places != -1]
    every_place = torch.cat([held, x.free_places[: int(x.free_count)]]).sort().values
    assert every_place.tolist() == list(range(pool.capacity))
    assert pool.used.tolist() == (x.places >= 0).sum((1, 2)).tolist()


class TwoPools(RuleBasedStateMachine):
    """A compact pool that is often too small, and a dense one that is given what that served."""

    def __init__(self, backend, dtype, pool_dtype):
        super().__init__()
        self.layer, self.on_kernels = new_layer(backend.device, dtype), backend.kernels
        self.pool = self.layer.new_pool(ROWS, pool_dtype, capacity=3 * H * S // 2)
        self.pool.tensors.heap.fill_(torch.nan)
        self.dense = self.layer.new_pool(ROWS, pool_dtype)
        self.written = [set() for _ in range(ROWS)]
        self.unusable = set()
        self.calls = 0

    def tensor(self, values):
        return torch.tensor(values, device=self.dense.device, dtype=torch.int32)

    def free(self):
        return self.pool.capacity - sum(map(len, self.written))

    def is_refused(self, call, growth):
        """The CPU refuses a whole call, and must then have changed nothing."""
        if self.on_kernels or growth <= self.free():
            return False
        with pytest.raises(ValueError, match=f"capacity of {self.pool.capacity} slots"):
            call()
        return True

    @rule(
        rows=st.permutations([-1, *range(ROWS)]),
        lengths=st.lists(st.sampled_from([0, 1, 1, 2, 5, 20]), min_size=1, max_size=3),
        kept=st.none() | st.floats(0, 1),
        only_writes=st.booleans(),
    )
    def step(self, rows, lengths, kept, only_writes):
        self.calls += 1
        rows, ends = rows[: len(lengths)], torch.tensor([0, *lengths]).cumsum(0).tolist()
        commit = lengths if kept is None else [round(kept * length) for length in lengths]
        tokens = new_tokens(self.layer, 1, ends[-1] + 1, self.calls)  # the last is padding
        ragged = self.tensor(ends), None if kept is None else self.tensor(commit), max(lengths)
        run = self.layer.write_rows if only_writes else self.layer.step_rows
        new = {}
        for row, first, count, length in zip(rows, ends, commit, lengths, strict=False):
            if row >= 0 and length:
                slots = tokens.k_idx[0, first : first + count].cpu() + S * torch.arange(H)[:, None]
                new[row] = set(slots.flatten().tolist()) - self.written[row]

        def call():
            return run(self.pool, self.tensor(rows), tokens, *ragged)

        if self.is_refused(call, sum(map(len, new.values()))):
            return
        got, status = call(), self.pool.status.tolist()
        refused = {row for row in new if status[row] != RowStatus.READY}
        for row in new.keys() - refused:
            self.written[row] |= new[row]
        assert refused >= self.unusable & new.keys()
        for row in refused - self.unusable:
            assert status[row] == RowStatus.NO_ROOM and len(new[row]) > self.free()
        served = self.tensor([ROWS if row in refused else row for row in rows])  # NaN, on kernels
        expected = run(self.dense, served, tokens, *ragged)
        if not only_writes:
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)

    @rule(rows=st.lists(st.integers(-1, ROWS - 1), max_size=3))
    def reset(self, rows):
        for pool in (self.pool, self.dense):
            self.layer.reset_rows(pool, self.tensor(rows))
        for row in set(rows) - {-1}:
            self.written[row] = set()
            self.unusable.discard(row)

    @rule(
        sources=st.lists(st.integers(-1, ROWS - 1), min_size=1, max_size=ROWS),
        order=st.permutations(range(ROWS)),
    )
    def fork(self, sources, order):
        targets = order[: len(sources)]
        pairs = {t: s for s, t in zip(sources, targets, strict=True) if s not in (-1, t)}
        growth = {t: len(self.written[s]) - len(self.written[t]) for t, s in pairs.items()}
        given = self.tensor(sources), self.tensor(targets)
        if self.is_refused(lambda: self.layer.copy_rows(self.pool, *given), sum(growth.values())):
            return
        self.layer.copy_rows(self.pool, *given)
        left, refused = self.free() - sum(min(more, 0) for more in growth.values()), set()
        for target, more in growth.items():
            if more > left:
                refused.add(target)
            else:
                left -= max(more, 0)
        pairs = {target: source for target, source in pairs.items() if target not in refused}
        self.layer.copy_rows(self.dense, list(pairs.values()), list(pairs))
        origins = [pairs.get(row, row) for row in range(ROWS)]
        self.written = [self.written[origin].copy() for origin in origins]
        self.unusable = refused | {r for r, origin in enumerate(origins) if origin in self.unusable}

    @rule(more=st.integers(0, 9))
    def grow(self, more):
        self.pool.grow(self.pool.capacity + more)

    @invariant()
    def agree(self):
        assert_nothing_leaks(self.pool)
        assert self.pool.used.tolist() == list(map(len, self.written))
        assert_same_bits(self.pool.to_dense(), self.dense)
        is_unusable = self.pool.status >= RowStatus.NOT_COPIED
        assert set(is_unusable.nonzero().flatten().tolist()) == self.unusable


@pytest.mark.parametrize("dtypes", [(BF16, F32), (F32, F32)], ids=["short chunks", "long chunks"])
def test_any_sequence_of_calls_gives_the_dense_bits_and_leaks_nothing(backend, dtypes):
    is_emulated = backend.kernels and backend.device == "cpu"
    examples = settings.default.max_examples // (12 if is_emulated else 2)
    options = settings(max_examples=examples, stateful_step_count=20)
    run_state_machine_as_test(lambda: TwoPools(backend, *dtypes), settings=options)


@given(
    st.sampled_from([(BF16, BF16), (BF16, F16), (F16, F32), (F32, F32)]),
    st.sampled_from([5, 8, 72]),
    st.sampled_from([1, 3, 17, 150]),
    st.booleans(),
)
def test_a_batch_gives_the_dense_result_in_any_dtype_and_width(backend, dtypes, D, T, learned):
    layer = new_layer(backend.device, dtypes[0], D, backprop_on_memory=learned)
    dense, pool = layer.new_pool(3, dtypes[1]), layer.new_pool(3, dtypes[1], capacity=2 * H * S)
    rows = torch.tensor([2, -1, 0], device=backend.device)
    for x in torch.randn(2, 3, T, H * D).to(layer.Wo.bias):
        assert_same_bits(layer.step(x, pool, rows), layer.step(x, dense, rows))
    assert_same_bits(pool.to_dense(), dense)
    assert_nothing_leaks(pool)


@pytest.mark.parametrize("T", [2, 20])
def test_the_requests_that_fit_are_served_and_the_others_succeed_later(kernels, T):
    layer = new_layer(kernels.device)
    tokens, rows = new_tokens(layer, 2, T), torch.arange(2, device=kernels.device)
    tokens.k_idx[1] = tokens.k_idx[1, :1]  # so it writes only H * W slots
    expected = layer.step_rows(layer.new_pool(2), rows, tokens)
    pool = layer.new_pool(2, capacity=H * W)
    got = layer.step_rows(pool, rows, tokens)
    assert got[0].isnan().all() and torch.equal(got[1], expected[1])
    assert pool.status.tolist() == [RowStatus.NO_ROOM, RowStatus.READY]
    assert pool.used.tolist() == [0, H * W]
    pool.grow(2 * H * S)
    assert torch.equal(layer.step_rows(pool, rows, tokens)[0], expected[0])
    assert not pool.status.any()


@pytest.mark.parametrize("T", [2, 20])
def test_bad_index_values_leave_the_allocator_whole(kernels, T):
    layer = new_layer(kernels.device)
    tokens, pool = new_tokens(layer, 4, T), layer.new_pool(3, capacity=3 * H * S)
    tokens.k_idx[0, 0, 0, 0], tokens.q_idx[0, 1, 1, 0] = S, -5
    tokens.k_idx[1, 0, 0, 1] = tokens.k_idx[1, 0, 0, 0]
    got = layer.step_rows(pool, torch.tensor([0, 1, 1, 3], device=kernels.device), tokens)
    assert got[0, :2].isnan().any(-1).tolist() == [[True, False], [False, True]]
    assert got[3].isnan().all()
    assert_nothing_leaks(pool)
    layer.copy_rows(pool, [0, 1, 7], [2, 2, 0])
    assert_nothing_leaks(pool)


def journal_of(layer, T):
    """With a dense pool after two requests of T tokens."""
    device = layer.Wo.bias.device
    journal, dense = layer.new_journal(2, T), layer.new_pool(2)
    slots, rows = torch.arange(2 * T, device=device), torch.arange(2, device=device)
    layer.step(torch.randn(2, T, H * 8).to(device), dense, rows, journal=journal, slots=slots)
    return journal, rows[:, None], dense


def test_restoring_replaces_what_rows_hold_or_says_why_not(backend):
    layer = new_layer(backend.device)
    journal, table, dense = journal_of(layer, 20)
    exact = int((dense != layer._bank()).any(-1).sum())
    pool = layer.new_pool(2, capacity=exact)
    for rows in ([1, 0], [0, 1]):
        layer.restore_rows(pool, rows, journal, table, [20, 20])
        assert_close(pool.to_dense()[rows], dense)
    small = layer.new_pool(2, capacity=exact - 1)
    if not backend.kernels:
        with pytest.raises(ValueError, match="capacity"):
            layer.restore_rows(small, [0, 1], journal, table, [20, 20])
        assert not small.used.any()
        return
    layer.restore_rows(small, [0, 1], journal, table, [20, 20])
    layer.restore_rows(pool, [0, 1], journal, table, [20, 21])
    for each, status in ((small, RowStatus.NOT_RESTORED), (pool, RowStatus.BAD_PREFIX)):
        assert each.status.tolist() == [RowStatus.READY, status]
        y = layer.step_rows(each, table[:, 0], new_tokens(layer, 2, 1), commit=0 * table[:, 0])
        assert y[0].isfinite().all() and y[1].isnan().all() and each.to_dense()[1].isnan().all()
        assert_nothing_leaks(each)


def test_unwritten_slots_follow_the_layer_and_take_no_room(device):
    layer = new_layer(device)
    pool, rows = layer.new_pool(1, capacity=H * S), torch.tensor([0], device=device)
    assert pool.nbytes == H * S * (8 * 4 + 4 + 4) + 3 * 4
    layer.memory.data.mul_(3)
    x = torch.randn(1, 5, H * 8, device=device)
    assert_same_bits(layer.step(x, pool, rows), layer.step(x, layer.new_pool(1), rows))
    for other in (copy.deepcopy(pool), pickle.loads(pickle.dumps(pool))):
        assert_same_bits(other.to_dense(), pool.to_dense())
    for bad in (-1, 2**31, 1.5):
        with pytest.raises(ValueError, match="capacity to be an integer from 0 to"):
            layer.new_pool(1, capacity=bad)


def every_call(layer, pool, x, rows, journal, table):
    layer.restore_rows(pool, rows, journal, table, 3 + rows, 8)
    layer.copy_rows(pool, rows, rows + 2)
    tokens, _ = layer.project_in(x)
    layer.write_rows(pool, rows + 2, tokens, commit=rows)
    layer.reset_rows(pool, rows)
    return layer.step(x, pool, 2 * rows)


@pytest.mark.parametrize("captured", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_every_call_compiles_whole_and_replays_in_a_graph(device, captured):
    torch._dynamo.reset()
    layer, rows = new_layer(device), torch.arange(2, device=device)
    given = torch.randn(2, 2, H * 8, device=device), rows, *journal_of(layer, 4)[:2]
    pool, dense = layer.new_pool(4, capacity=4 * H * S), layer.new_pool(4)
    compiled, heap = torch.compile(every_call, fullgraph=True), pool.tensors.heap
    got = compiled(layer, pool, *given)
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = compiled(layer, pool, *given)
        given[0].normal_()
        graph.replay()
    assert_close(got, every_call(layer, dense, *given))
    assert_close(pool.to_dense(), dense)
    assert pool.tensors.heap is heap
    assert_nothing_leaks(pool)


@pytest.mark.gpu
@pytest.mark.parametrize("T", [1, 4, 300])
def test_many_blocks_that_race_for_the_last_places(T):
    with torch.device("cuda"):
        layer = SparseDeltaMemory(MemoryConfig(1024, 16, 4096)).bfloat16()
        x, rows = torch.randn(3, 200, T, 1024).bfloat16(), torch.arange(200)
    dense, pool = layer.new_pool(200), layer.new_pool(200, capacity=200 * min(1500 * T, 40000))
    for each in x:
        got, served = layer.step(each, pool, rows), pool.status == RowStatus.READY
        expected = layer.step(each, dense, rows.where(served, -1))
        assert torch.equal(got[served], expected[served]) and got[~served].isnan().all()
        layer.copy_rows(pool, rows, rows.roll(1))
        dense = dense.roll(-1, 0)
    assert not served.all()
    assert torch.equal(pool.to_dense(), dense)
    assert_nothing_leaks(pool)
