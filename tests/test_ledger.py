"""The vLLM scheduler's account of the banks, against workers that write any amount, late."""

import collections

from hypothesis import given, settings
from hypothesis import strategies as st

from sdm_ops.vllm.ledger import Ledger, PoolSize

FULL, PER_TOKEN = 100, 7


class Workers:
    """They run each step when it is scheduled. Its report reaches the ledger later."""

    def __init__(self, size, random):
        self.size, self.random = size, random
        self.used, self.reports = [0] * size.rows, collections.deque()

    def set(self, row, slots):
        self.used[row] = slots
        assert sum(self.used) <= self.size.capacity

    def write(self, row, tokens):
        new = self.random.choice([0, 1, PER_TOKEN, PER_TOKEN]) * tokens
        self.set(row, min(self.used[row] + new, FULL))

    def run(self, ledger, tokens, cuts):
        for name, count in tokens.items():
            ledger.schedule(name, count)
        changes, in_step = ledger.finish_step()
        for source, row in changes:
            assert source is None or self.used[row] == 0
            self.set(row, 0 if source is None else self.used[source])
        for name, count in tokens.items():
            row, (before, snapshot) = ledger.requests[name].row, cuts.get(name, (0, None))
            self.write(row, before)
            if snapshot is not None:
                self.set(snapshot, self.used[row])
            self.write(row, count - before)
        self.reports.append((in_step, self.used.copy()))


@given(
    st.integers(1, 6),
    st.integers(FULL, 4 * FULL),
    st.integers(0, 2),
    st.randoms(use_true_random=True),
)
@settings(max_examples=200)
def test_every_step_fits_some_request_always_runs_and_nothing_leaks(rows, capacity, lag, random):
    size = PoolSize(rows, capacity, FULL, PER_TOKEN)
    ledger, workers = Ledger(size, headroom=1), Workers(size, random)
    for step in range(60):
        tokens = {}
        for name in list(ledger.requests):
            count = random.randint(1, 3)
            while name in ledger.requests and not ledger.can_extend(name, count):
                assert len(ledger.requests) > 1
                ledger.release(list(ledger.requests)[-1])
            if name in ledger.requests:
                ledger.extend(name, count)
                tokens[name] = count
        for name in ((step, i) for i in range(random.randint(0, 2))):
            length, prefix = random.randint(1, 20), random.choice([None, *ledger.snapshots])
            if ledger.can_admit(length, prefix):
                ledger.admit(name, length, prefix)
                tokens[name] = random.randint(1, length)
            assert ledger.requests
        cuts = {}
        for name in [name for name in tokens if random.random() < 0.3]:
            before = random.randint(1, tokens[name])
            cuts[name] = before, ledger.take_snapshot(name, before, (name, step))
        workers.run(ledger, tokens, cuts)
        holders = [*ledger.requests.values(), *ledger.snapshots.values()]
        assert len({x.row for x in holders}) == len(holders)
        assert all(workers.used[x.row] <= x.bound for x in holders)
        while len(workers.reports) > lag:
            ledger.settle(*workers.reports.popleft())
        assert lag or all(x.granted or x.bound == workers.used[x.row] for x in holders)
        for name in [name for name in ledger.requests if random.random() < 0.15]:
            ledger.release(name)

    for name in list(ledger.requests):
        ledger.release(name)
    ledger.drop_snapshots()
    workers.run(ledger, {}, {})
    assert not any(workers.used) and ledger._free == capacity and len(ledger._free_rows) == rows
