"""The plans that an executor has made, by the descriptions of their calls."""

import collections
import threading
from collections.abc import Hashable

from .overlap import OverlapTest
from .plan import Plan

# A step takes about 2 KB, and a plan has from two steps to thousands.
MAX_STEPS = 2**15

PlannedCall = tuple[Plan, list[OverlapTest]]


class PlanCache:
    """Past MAX_STEPS it drops the oldest plans, all but one. Looking up takes no lock."""

    def __init__(self) -> None:
        self._plans: collections.OrderedDict[Hashable, PlannedCall] = collections.OrderedDict()
        self._lock = threading.Lock()
        self.steps = 0
        self.get = self._plans.get

    def __len__(self) -> int:
        return len(self._plans)

    def add(self, description: Hashable, planned: PlannedCall) -> None:
        with self._lock:
            if self._plans.setdefault(description, planned) is planned:
                self.steps += len(planned[0].steps) + 1
            while self.steps > MAX_STEPS and len(self._plans) > 1:
                _, (oldest, _) = self._plans.popitem(last=False)
                self.steps -= len(oldest.steps) + 1

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()
            self.steps = 0
