"""Measures a runner's memory, keeps it within its bounds, and asks the supervisor for more.

The kernel enforces the bound through RLIMIT_DATA, so that one allocation of any size fails before it is touched. That
counts only private writable mappings, and so neither CUDA's reserved addresses nor shared memory. CUDA and TensorRT
may not survive a refusal, so they start without the limit, and it is set beside them only for onnxruntime's sake.
"""

import contextlib
import itertools
import mmap
import os
import queue
import resource
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from edged.board.memory import read_memory
from edged.limits.policy import MIB, floor_for
from edged.limits.serving import SLACK, Claim
from edged.runtime.allocations import OverBudget
from edged.schema.runner import MemoryAnswer, MemoryBounds, MemoryUsed, NeedMemory, RunnerMessage

# Smaller changes are not worth accounting for.
_NOTABLE = MIB
# Seconds beyond a claim's own for the supervisor's answer to arrive.
_ANSWER_GRACE = 2.0
# An allowance that lifts RLIMIT_DATA.
UNLIMITED = 1 << 50
# Beside a GPU the limit always leaves this much, since CUDA loads kernels and starts threads as it first needs them.
_GPU_SLACK = 128 * MIB


class Usage(NamedTuple):
    resident: int
    anonymous: int
    # What RLIMIT_DATA counts, and the main thread's stack.
    data: int


class Tenant(Protocol):
    """A model, as far as the runner's memory is concerned."""

    # The host memory that its runs have added since its caches were last given back.
    grown: int

    @property
    def held(self) -> int: ...

    @property
    def has_sessions(self) -> bool:
        """Whether onnxruntime runs any of it. Nothing else allocates for a request without asking first."""

    @property
    def activity(self) -> tuple[bool, float]:
        """Of several models, the one for which this is greatest is the likeliest to have allocated just now."""


class RunnerMemory:
    def __init__(self, notify: Callable[[RunnerMessage], None], tenants: Callable[[], Iterable[Tenant]]) -> None:
        self._notify, self._tenants = notify, tenants
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._bounds = MemoryBounds(None, floor_for(read_memory(), None))
        self._inherited = resource.getrlimit(resource.RLIMIT_DATA)
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._answers: dict[int, queue.SimpleQueue[str | None]] = {}
        # The addresses that may be mapped just now beyond the room that is left, such as for an opening.
        self._allowances: list[int] = []
        self._reported = 0
        self._seen: object = None
        # For each model that is being loaded, the claim that has opened it.
        self._loading: dict[str, int] = {}
        # What the process holds with no model; and its anonymous memory, as far as it has been accounted for.
        self._base, self._accounted, _ = self.usage()
        self._has_used_gpu = False

    def usage(self) -> Usage:
        _, resident, shared, _, _, data, _ = map(int, os.pread(self._statm, 256, 0).split())
        return Usage(resident * mmap.PAGESIZE, (resident - shared) * mmap.PAGESIZE, data * mmap.PAGESIZE)

    def used(self) -> int:
        """Not a sum, as some drivers show GPU memory in the resident size and others do not."""
        resident = self.usage().resident
        return max(resident, min(self._base, resident) + sum(tenant.held for tenant in self._tenants()))

    def room(self) -> int:
        """Negative once a bound has been passed."""
        ceiling, board = self._bounds.ceiling, read_memory().available - self._bounds.floor
        return board if ceiling is None else min(board, ceiling - self.used())

    def allowed(self) -> int:
        return max(self.room(), SLACK)

    def enforce(self) -> None:
        """Moves RLIMIT_DATA to what there is room for now."""
        with self._lock:
            slack = SLACK
            if self._has_used_gpu:
                slack = _GPU_SLACK if any(tenant.has_sessions for tenant in self._tenants()) else UNLIMITED
            limit = self.usage().data + max(self.allowed() + sum(self._allowances), slack)
            soft, hard = self._inherited
            resource.setrlimit(resource.RLIMIT_DATA, (limit if soft < 0 else min(limit, soft), hard))

    def set_bounds(self, bounds: MemoryBounds) -> None:
        self._bounds = bounds
        self.enforce()

    def account(self, finished: Tenant | None = None) -> None:
        """Charges what has been allocated or freed since the last call to the model that most likely did it."""
        if self._allowances or abs(self.usage().anonymous - self._accounted) < _NOTABLE:
            return
        with self._lock:
            earlier, self._accounted = self._accounted, self.usage().anonymous
            tenant = max(self._tenants(), key=lambda each: each.activity, default=None)
            if finished and not (tenant and tenant.activity[0]):
                tenant = finished
            if tenant:
                tenant.grown = max(tenant.grown + self._accounted - earlier, 0)
        self.report()

    def watch(self) -> None:
        """Follows changes that nothing announces. It costs an idle runner one look at the board's memory."""
        activities = [tenant.activity for tenant in self._tenants()]
        seen = read_memory().available // SLACK, activities
        if seen != self._seen or any(is_running for is_running, _ in activities):
            self._seen = seen
            self.account()
            self.report()

    def report(self, settled: int = 0) -> None:
        self.enforce()
        if abs((used := self.used()) - self._reported) >= _NOTABLE or settled:
            self._reported = used
            self._notify(MemoryUsed(used, settled))

    @contextlib.contextmanager
    def freeing(self) -> Iterator[None]:
        """Surrounds a model's release of memory that it takes off its own account."""
        self.account()
        before = self.usage().anonymous
        try:
            yield
        finally:
            self.settle(min(self.usage().anonymous - before, 0))
            self.report()

    def settle(self, anonymous: int) -> None:
        """Takes note that a model has put this change on its own account."""
        with self._lock:
            self._accounted += anonymous

    def add_gpu_libraries(self, resident: int) -> None:
        """What the first opening on the GPU took beyond its model is CUDA's, and stays."""
        self._base += 0 if self._has_used_gpu else max(resident, 0)
        self._has_used_gpu = True

    @contextlib.contextmanager
    def allowing(self, allowance: int) -> Iterator[None]:
        """Shifts RLIMIT_DATA for a while. Libraries, stacks and mapped files take far more addresses than memory."""
        self.account()
        self._allowances.append(allowance)
        try:
            self.enforce()
            yield
        finally:
            self._allowances.remove(allowance)
            self.enforce()

    @contextlib.contextmanager
    def claiming(self, claim: Claim, seconds: float, *, is_load: bool, holds_memory: bool) -> Iterator[None]:
        """Has the supervisor make room, which stays promised until the block ends. Raises OverBudget if it cannot."""
        if self._bounds.ceiling is None and claim.want <= max(self.room() // 4, SLACK):
            yield
            return
        number = next(self._ids)
        answer = self._answers[number] = queue.SimpleQueue()
        try:
            self._notify(NeedMemory(number, self.used(), *claim, seconds, is_load, holds_memory))
            try:
                refusal = answer.get(timeout=seconds + _ANSWER_GRACE)
            except queue.Empty:
                refusal = f"no room was made for {claim.name!r} within {seconds:.3g} s"
            if refusal:
                raise OverBudget(refusal)
            self.enforce()
            yield
            if is_load:
                self._loading[claim.name] = number
        finally:
            del self._answers[number]
            if self._loading.get(claim.name) != number:
                self.report(number)

    def end_load(self, name: str) -> None:
        """Only now can the model be evicted, so until now other claims were to wait for it."""
        self.report(self._loading.pop(name, 0))

    def take_answer(self, answer: MemoryAnswer) -> None:
        if waiting := self._answers.get(answer.id):
            waiting.put(answer.refusal)
        else:
            self.report(answer.id)
