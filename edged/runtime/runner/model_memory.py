"""The memory of one model in a runner: what it holds, and how it gets more for an opening or a request."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TypeVar

from edged.board.memory import process_memory, return_free_memory
from edged.limits import serving
from edged.limits.policy import MIB
from edged.limits.serving import SLACK, Claim
from edged.runtime import allocations
from edged.runtime.allocations import NoRoom, OverBudget
from edged.runtime.backend import Backend
from edged.runtime.buffers import AddressRange
from edged.runtime.runner.memory import UNLIMITED, RunnerMemory
from edged.schema.runner import Holding, LoadModel
from edged.schema.status import MemoryParts

T = TypeVar("T")

_MAX_RETRIES = 3
# The least that an open model is taken to hold, and the most that a session may add to twice its weights.
_MIN_BYTES = MIB // 4
_SESSION_BYTES = 64 * MIB
# The addresses that an opening on the CPU may map beside its weights.
CPU_ALLOWANCE = (256 + 16 * (os.cpu_count() or 1)) * MIB
# A model that is in use stays in memory for this many times as long as it took to open, and at least this long.
_KEPT_OPENINGS = 4
_KEPT_SECONDS = 0.25
# A run that is this many times shorter than the longest is taken to need far less memory.
_LONG_RUN_RATIO = 8


@dataclass
class Footprint:
    """What a backend holds once it is open. It starts as an estimate from the files, and each opening corrects it."""

    files: int
    engines: int
    on_gpu: bool
    weights: int = 0
    # TensorRT's scratch memory.
    activations: int = 0
    # What opening takes only for a moment: both libraries read the weights, and then make a copy of their own.
    passing: int = 0

    def __post_init__(self) -> None:
        self.weights, self.passing = max(self.files, 0 if self.engines else _MIN_BYTES), self.files + self.engines

    @classmethod
    def of_fallback(cls, command: LoadModel) -> "Footprint":
        return cls(_model_bytes(command.model_file), 0, command.provider != "cpu")

    @classmethod
    def of_plan(cls, command: LoadModel) -> "Footprint":
        segments = command.plan.segments if command.plan else []
        models = sum(_model_bytes(each.model_file) for each in segments if each.model_file and not each.engine_file)
        return cls(models, sum(_file_bytes(each.engine_file) for each in segments if each.engine_file), on_gpu=True)


def _model_bytes(file: str) -> int:
    return _file_bytes(file) + _file_bytes(f"{file}.data")


def _file_bytes(file: str) -> int:
    with contextlib.suppress(OSError):  # Opening says what is wrong with it.
        return Path(file).stat().st_size
    return 0


class ModelMemory:
    """`use` gives the start of the run in progress, or 0, and the time of the last use."""

    def __init__(self, runner: RunnerMemory, use: Callable[[], tuple[float, float]]) -> None:
        self.grown = 0
        self.is_closing = False
        # The memory that the model's connections share with their clients.
        self.shared: set[AddressRange] = set()
        self._runner, self._use = runner, use
        # At the last check: the start of the run in progress, `grown`, and the runner's room.
        self._checked = 0.0, 0, 0
        self._open: dict[Backend, Footprint] = {}
        self._kept_until = 0.0
        # During a load: the backends from before it.
        self._before_load: set[Backend] | None = None
        self._state, self._state_lock = 0, threading.Lock()
        # The least that requests have added between an opening and a closing, which the next are likely to take too.
        self._first_run = 0
        # Since when there has been a cache, for how long it is kept, and the time and size of the last trim.
        self._cached_since, self._patience, self._last_trim = 0.0, serving.PEAK_SECONDS, (0.0, 0)
        # The part of `grown` that a trim could not free: onnxruntime keeps the first block of an arena for good.
        self._stuck = 0
        # The seconds of the longest run since the opening, and when the last run of that order ended.
        self._longest_run = self._last_long_run = 0.0

    @property
    def parts(self) -> MemoryParts:
        if not (backends := self._open.copy()):
            return MemoryParts(state=self._state)
        return MemoryParts(
            weights=sum(each.weights for each in backends.values()),
            engines=sum(each.engines for each in backends.values()),
            activations=self.grown + sum(each.activations for each in backends.values()),
            buffers=sum(each.size for each in self.shared.copy()) + sum(backend.buffer_bytes for backend in backends),
            state=self._state,
        )

    @property
    def held(self) -> int:
        return self.parts.total

    @property
    def has_sessions(self) -> bool:
        return any(each.files for each in self._open.copy().values())

    @property
    def cached(self) -> int:
        return max(self.grown - self._stuck, 0) + sum(backend.buffer_bytes for backend in self._open.copy())

    @property
    def activity(self) -> tuple[bool, float]:
        running_since, last_used = self._use()
        return (True, -running_since) if running_since else (False, last_used)

    def holding(self, command: LoadModel, idle_shared: int) -> Holding:
        running_since, last_used = self._use()
        cached = self.cached + idle_shared
        return Holding(command.priority, self.parts, cached, last_used, running_since, self._kept_until)

    def add_state(self, on_host: int, on_device: int) -> None:
        """Takes note of a change in what its sequences hold."""
        with self._state_lock:
            self._state += on_host + on_device
        self._runner.settle(on_host)

    def is_overrunning(self) -> bool:
        """Whether one run goes on growing past the bounds, as it can on the GPU or in addresses reserved earlier."""
        since, grown, room = self._checked
        self._checked = self._use()[0], self.grown, self._runner.room()
        on_gpu = any(each.on_gpu for each in self._open.copy().values())
        growth = max(self.grown - grown, room - self._checked[2] if on_gpu else 0)
        return since == self._checked[0] and self._checked[2] < -SLACK and growth > SLACK

    def room_for_answer(self, size: int, command: LoadModel, seconds: float) -> contextlib.AbstractContextManager[None]:
        if size <= SLACK or allocations.fits(size):
            return contextlib.nullcontext()
        claim = Claim(command.name, command.priority, size, size)
        return self._runner.claiming(claim, seconds, is_load=False, holds_memory=True)

    def open(
        self, opener: Callable[[], Backend], size: Footprint, command: LoadModel, seconds: float, *, is_load: bool
    ) -> Backend:
        """Opens a backend once there is room for it."""
        need, holds_memory = size.weights + size.engines + size.activations, bool(self._open) and not is_load
        for attempt in itertools.count():
            claim = Claim(command.name, command.priority, need, need + max(size.passing, self._first_run))
            try:
                with self._runner.claiming(claim, seconds, is_load=is_load, holds_memory=holds_memory):
                    return self._open_measured(opener, size)
            except NoRoom as error:
                if attempt == _MAX_RETRIES:
                    raise OverBudget(f"{command.name!r} has no room to open: {error}") from None
                need += error.size or need
        raise AssertionError("the attempts never run out")

    def _open_measured(self, opener: Callable[[], Backend], size: Footprint) -> Backend:
        runner = self._runner
        with runner.allowing(UNLIMITED if size.on_gpu else CPU_ALLOWANCE + 2 * size.files):
            start, before = monotonic(), runner.usage()
            backend = opener()
            return_free_memory()
            after = runner.usage()
            grown = max(after.anonymous - before.anonymous, 0)
            if size.on_gpu:
                size.activations = backend.scratch_bytes
                runner.add_gpu_libraries(after.resident - before.resident - size.weights - size.engines)
            else:
                # More than that is another model's, which has run meanwhile.
                grown = min(grown, 2 * size.files + _SESSION_BYTES)
                size.weights = max(size.files, grown, _MIN_BYTES)
                size.passing = min(grown, max(process_memory().get("VmHWM", 0) - after.resident, 0))
            runner.settle(grown)
            self._open[backend] = size
        now = monotonic()
        self._kept_until = now + max(_KEPT_OPENINGS * (now - start), _KEPT_SECONDS)
        return backend

    @contextlib.contextmanager
    def closing(self, backends: list[Backend]) -> Iterator[None]:
        """Their memory stays on the model's account until it is really free."""
        with self._runner.freeing():
            self.is_closing = bool(backends)
            try:
                yield
            finally:
                return_free_memory()
                for backend in backends:
                    self._open.pop(backend, None)
                    self._first_run = min(self.grown, self._first_run or self.grown)
                    self.grown = self._stuck = 0
                    self._cached_since = self._longest_run = 0.0
                self.is_closing = False

    def ran(self, seconds: float, now: float) -> None:
        self._longest_run = max(self._longest_run, seconds)
        if seconds * _LONG_RUN_RATIO > self._longest_run:
            self._last_long_run = now
        self._runner.account(self)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """A new backend has its first run beside the model's requests, so `trim` must leave it alone meanwhile."""
        self._before_load = set(self._open.copy())
        try:
            yield
        finally:
            self._before_load = None

    def trim(self) -> None:
        """Gives back what runs have added. Call it between two requests."""
        with self._runner.freeing():
            self._last_trim, self._cached_since = (monotonic(), self.cached), 0.0
            before = self._runner.usage().anonymous
            backends, earlier = set(self._open.copy()), self._before_load
            for backend in backends if earlier is None else backends & earlier:
                backend.trim()
            return_free_memory()
            self.grown = self._stuck = max(self.grown - max(before - self._runner.usage().anonymous, 0), 0)

    def take_stuck_peak(self, now: float) -> bool:
        """Says, once, that only a new session can give a peak back. Recent runs were too short to have needed it."""
        if self._stuck < 2 * SLACK or self._use()[0] or now - self._last_long_run < serving.PEAK_SECONDS:
            return False
        self._stuck = 0
        return True

    def has_stale_peak(self, now: float) -> bool:
        if (cached := self.cached) < 2 * SLACK:
            self._cached_since = 0.0
            return False
        trimmed_at, trimmed = self._last_trim
        if not self._cached_since:
            self._cached_since = now
            self._patience = serving.peak_patience(self._patience, cached, trimmed, now - trimmed_at)
        is_steady = now - self._use()[1] < serving.PEAK_SECONDS and cached < 2 * trimmed
        return now - self._cached_since > (self._patience if is_steady else serving.PEAK_SECONDS)

    def retry(
        self, run: Callable[[], T], error: NoRoom, command: LoadModel, deadline: float, reopen: Callable[[], None]
    ) -> T:
        """Repeats a run that had no room, for as long as more can be made."""
        runner, had = self._runner, 0
        for attempt in itertools.count():
            runner.account()
            held = self.held
            self.trim()
            # What the trim could not free is still in the arena, so no other model need leave for it.
            want = max(error.size + held - self.held, 2 * had, 2 * SLACK)
            # What a failed run took says nothing about the next request.
            self._last_trim = 0.0, 0
            if attempt == _MAX_RETRIES or monotonic() > deadline:
                break
            claim = Claim(command.name, command.priority, error.size, want + want // 8)
            with runner.claiming(claim, deadline - monotonic(), is_load=False, holds_memory=True):
                if (room := runner.allowed()) < had + SLACK:
                    break
                had = room
                if error.capped:
                    reopen()
                # An arena takes the largest block that fits, and may then have no room for the block's index, which
                # is a 32nd of it. That failure names no size, and a slightly different bound avoids it.
                for shift in (0, room // 24, -room // 24):
                    try:
                        with runner.allowing(shift) if shift else contextlib.nullcontext():
                            return run()
                    except NoRoom as again:
                        error = again.detached()
                    if error.size:
                        break
                    self.trim()
        raise OverBudget(
            f"the request needs more memory than runtime.memory_limit and build.min_available leave for "
            f"{command.name!r}: {error}"
        )
