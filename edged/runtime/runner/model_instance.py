"""A model inside the runner. It chooses the backend for each request, and changes backends between two requests."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn, Protocol

from msgspec.structs import replace

from edged.board.memory import return_free_memory
from edged.errors import DeadlineExceeded, EdgedError, NotReady, OutOfMemory
from edged.runtime.allocations import NoRoom, OverBudget
from edged.runtime.backend import Backend, DeviceFault, NoPlan, OutOfProfile
from edged.runtime.runner import batching
from edged.runtime.runner.backend_slot import BackendSlot, unbind
from edged.runtime.runner.counters import Counters
from edged.runtime.runner.memory import UNLIMITED, RunnerMemory
from edged.runtime.runner.model_memory import Footprint, ModelMemory
from edged.runtime.runner.multiplexer import Multiplexer
from edged.runtime.runner.opening import open_engines, open_whole
from edged.runtime.runner.request import Request
from edged.runtime.runner.request_queue import RequestQueue
from edged.runtime.runner.traffic import TrafficRecorder
from edged.schema.plan import RuntimeOptions
from edged.schema.runner import (
    IN_FALLBACK,
    IN_PLAN,
    RETIRED_SLOT,
    TENSORRT,
    BackendFault,
    FilesLost,
    LoadModel,
    ProfileMiss,
    RunnerLimits,
    RunnerMessage,
)
from edged.tensorfile import load_tensors

# Seconds that a run gets to end after it was interrupted, and that a reopened fallback stays beside its plan.
HANG_GRACE = 5.0
FALLBACK_LINGER = 60.0
# Memory is measured after a run that took this long. A shorter one cannot have touched much.
_MEASURED_SECONDS = 0.002


class Host(Protocol):
    options: RuntimeOptions
    limits: RunnerLimits
    busy: memoryview
    memory: RunnerMemory

    def notify(self, message: RunnerMessage) -> None: ...

    def die(self, fault: BackendFault) -> NoReturn: ...

    def spawn(self, target: Callable[..., None], *arguments: Any) -> None: ...

    def find(self, name: str) -> "ModelInstance | None": ...


class ModelInstance:
    def __init__(self, host: Host, command: LoadModel, counters: Counters | None = None) -> None:
        self.counters = counters or Counters()
        self.has_had_sequences = self.is_retired = False
        self.traffic = TrafficRecorder(command.flag)
        self.memory = ModelMemory(host.memory, self._use)
        self.multiplexer = Multiplexer(host.spawn)
        self._host = host
        self._overran: Request | None = None
        self._queue = RequestQueue()
        self._running: Request | None = None
        self._running_since = 0.0
        self._closed = False
        self._released: list[Request] = []
        self._command = command
        self._plan, self._fallback = self._open_slots(command)
        self._explain()

    @property
    def first_choice(self) -> BackendSlot:
        return self._plan or self._fallback

    @property
    def command(self) -> LoadModel:
        return self._command

    def _use(self) -> tuple[float, float]:
        last_used = max(self._fallback.last_used, self.first_choice.last_used)
        return self._running_since if self._running else 0.0, last_used

    def recognise(self, request: Request) -> None:
        """Marks the first request of a connection, if it has just ended another runner."""
        if faulted := self._command.faulted_requests:
            request.faulted_on = faulted.get(request.fingerprint())

    def change(self, command: LoadModel) -> None:
        old = self._command
        same = all(
            getattr(command, field) == getattr(old, field) for field in ("model_file", "provider", "plan", "mode")
        )
        # A rebuild gives new engines the paths of the old ones.
        same &= command.plan is None or command.version == old.version
        same &= command.priority == old.priority
        with self.memory.loading():
            slots = (self._plan, self._fallback) if same else self._open_slots(command)
        with self._queue.between_requests():
            if not same:
                self._close(self._plan, self._fallback)
            if (command.signature, command.flag) != (old.signature, old.flag):
                self.traffic = TrafficRecorder(command.flag)
            elif not command.keep_requests:
                self.traffic.forget_requests()
            self._command, (self._plan, self._fallback) = command, slots
            self._explain()

    def can_change_to(self, command: LoadModel) -> bool:
        """False where sequences may need this version, so that the new one must be an instance of its own."""
        return command.origin == self._command.origin or not (self._command.state_pairs or self.has_had_sequences)

    def retire(self) -> None:
        self.is_retired = True
        self._command = replace(self._command, slot=RETIRED_SLOT, keep_requests=False)
        self.traffic.forget_requests()

    def close(self) -> None:
        self._closed = True
        with self._queue.between_requests():
            self._close(self._plan, self._fallback)

    def free_memory(self, *, evict: bool) -> None:
        with self._queue.between_requests(), self._surviving_faults():
            if evict:
                self._close(self._plan, self._fallback)
            else:
                self.memory.trim()

    def answer(self, request: Request) -> tuple[list[Any] | None, BackendSlot]:
        """As `BackendSlot.run`, with the slot that was taken."""
        start = began = request.arrived or monotonic()
        request.deadline = start + request.timeout
        values: list[Any] | None
        if self._queue.enter(request, self._host.limits.queue):
            command, busy = self._command, self._host.busy
            self._running_since = began = monotonic()
            self._running = request
            busy[command.slot] = IN_PLAN if self._plan else IN_FALLBACK
            try:
                if self._closed:
                    raise ConnectionAbortedError("the model has left this runner")
                if self._released:
                    self._unbind_released()
                if request.checked_against is not command.signature:
                    request.check(command.signature)
                values, slot = (command.max_batch and self._run_batch(request, command.max_batch)) or self._run(request)
            finally:
                busy[command.slot] = 0
                self._running = None
                self._queue.leave()
        else:
            assert request.batched is not None
            (values, slot), request.batched = request.batched, None
        request.faulted_on = None
        slot.last_used = now = monotonic()
        self.counters.answered(slot.name, now - start)
        self._record(request, slot is self._plan, now)
        request.run_seconds = now - began
        if request.run_seconds > _MEASURED_SECONDS:
            self.memory.ran(request.run_seconds, now)
        return values, slot

    def _record(self, request: Request, on_tensorrt: bool, now: float) -> None:
        # A repeated request has the same shapes, but its flag may have another value.
        if request.shape_key is None or now >= self.traffic.next_copy or self.traffic.flag:
            missed = self._plan is not None and not on_tensorrt
            self.traffic.note(request, now, keep=self._command.keep_requests, missed=missed)
        self.traffic.recent.append((request.shape_key or ((), None), on_tensorrt))

    def release(self, request: Request) -> None:
        """Leaves the work to the next turn, so that a refusal never waits for a run."""
        if request.bound_to is not None:
            self._released.append(request)
            self._clean_up(monotonic())

    def expire(self, request: Request) -> None:
        self._queue.expire(request)

    def watch(self, now: float) -> None:
        """Ends a run that is past its deadline, and closes what has been idle."""
        self.multiplexer.watch(now)
        if self._running is not None:
            self._end_late_run(now)
            self._end_overrun()
        if self._released or self._unused(now) or self.memory.has_stale_peak(now):
            self._clean_up(now)
        if self.memory.take_stuck_peak(now):
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._reopen, daemon=True).start()

    def _reopen(self) -> None:
        # If it fails, the next request tries again and reports why.
        with self._queue.between_requests(), contextlib.suppress(EdgedError, ConnectionAbortedError):
            if not self._closed and self.first_choice.backend:
                self._close(self._plan, self._fallback)
                self.first_choice.open()

    def _end_late_run(self, now: float) -> None:
        with self._queue.mutex:
            request, timeout = self._running, self._host.limits.request_timeout
            if request is not None and now > request.deadline:
                # By the daemon's own timeout: an impatient client must not be able to end the runner.
                if now > self._running_since + timeout + HANG_GRACE:
                    request.abandon(_late(request))
                    self._host.die(self._fault(f"a request hung for over {timeout:g} s", fatal=True))
                for slot in filter(None, (self._plan, self._fallback)):
                    slot.interrupt()

    def _end_overrun(self) -> None:
        with self._queue.mutex:
            if self._running is not None and self.memory.is_overrunning():
                self._overran = self._running
                for slot in filter(None, (self._plan, self._fallback)):
                    slot.interrupt()

    def _clean_up(self, now: float) -> None:
        if self._queue.enter_if_free():
            try:
                self._unbind_released()
                if unused := self._unused(now):
                    self._close(*unused)
                if self.memory.has_stale_peak(now):
                    with self._surviving_faults():
                        self.memory.trim()
            finally:
                self._queue.leave()

    def _unbind_released(self) -> None:
        while self._released:
            with self._surviving_faults():
                unbind(self._released.pop())

    def _unused(self, now: float) -> list[BackendSlot]:
        if self._plan is None and not self._command.idle_unload:
            return []
        slots = [slot for slot in (self._plan, self._fallback) if slot and slot.backend]
        if self._command.idle_unload and all(now - slot.last_used > self._command.idle_unload for slot in slots):
            return slots
        return [slot for slot in slots if slot is not self.first_choice and now - slot.last_used > FALLBACK_LINGER]

    def _run(self, request: Request, *, is_retry: bool = False) -> tuple[list[Any] | None, BackendSlot]:
        try:
            if self._plan is not None:
                try:
                    if request.faulted_on == TENSORRT and self._command.may_fall_back:
                        request.faulted_on = None
                        self._fall_back("resent", "this request ended the runner when the plan ran it")
                    else:
                        return self._plan.run(request), self._plan
                except OverBudget:
                    raise
                except (OutOfProfile, DeviceFault, OutOfMemory) as error:
                    self._leave_plan(request, error)
            return self._fallback.run(request), self._fallback
        except EdgedError as error:
            self._die_if_sticky(error, request)
            if isinstance(error, DeviceFault):
                self._host.notify(self._fault(str(error)))
            if monotonic() > request.deadline:
                raise _late(request) from error
            if self._overran is request:
                self._overran = None
                self.memory.trim()
                raise OverBudget("the request went on growing when the runner had no memory left") from error
            if is_retry or not isinstance(error, NoRoom):
                raise
            shortage = error.detached()
        again, reopen = partial(self._run, request, is_retry=True), partial(self._close, self._plan, self._fallback)
        return self.memory.retry(again, shortage, self._command, request.deadline, reopen)

    def _leave_plan(self, request: Request, error: EdgedError) -> None:
        command = self._command
        self._die_if_sticky(error, request)
        if isinstance(error, OutOfProfile):
            shapes = {name: array.shape for name, array in request.inputs.items()}
            # No wider profile would help a branch that has no engines.
            if not isinstance(error, NoPlan):
                self._host.notify(ProfileMiss(command.name, command.version, shapes, self.traffic.branch_of(request)))
        else:
            self._host.notify(self._fault(str(error), out_of_memory=isinstance(error, OutOfMemory)))
        if not command.may_fall_back:
            self._record(request, False, monotonic())
            raise NotReady(f"{error}; the model was loaded with --require, so the fallback does not answer instead")
        self._fall_back("out_of_profile" if isinstance(error, OutOfProfile) else "fault", str(error))

    def _fall_back(self, code: str, reason: str) -> None:
        self._host.busy[self._command.slot] = IN_FALLBACK
        self._fallback.reason = reason
        self.counters.fell_back(code)

    def _run_batch(self, request: Request, max_rows: int) -> tuple[list[Any], BackendSlot] | None:
        others = self._queue.take(lambda waiting: batching.companions(request, waiting, max_rows))
        if not others:
            return None
        requests, slot = [request, *others], self.first_choice
        try:
            answers = batching.part(slot.open().run(batching.join(requests), request.output_names), requests)
            for member in requests:
                unbind(member)
        except Exception as error:
            # Run one by one, so that a bad request fails alone.
            self._queue.put_back(others)
            self._die_if_sticky(error)
            if monotonic() > request.deadline:
                raise _late(request) from error
            return None
        for other, values in zip(others, answers[1:], strict=True):
            other.output_names, other.batched = request.output_names, (values, slot)
            other.asleep.release()
        return answers[0], slot

    def _open_slots(self, command: LoadModel) -> tuple[BackendSlot | None, BackendSlot]:
        options, plan = self._host.options, command.plan

        def slot(
            name: str, opener: Callable[[LoadModel, RuntimeOptions], Backend], files: list[str], size: Footprint
        ) -> BackendSlot:
            def open_in_room(is_load: bool) -> Backend:
                request = None if is_load else self._running
                seconds = request.deadline - monotonic() if request else self._host.limits.request_timeout
                return self.memory.open(partial(opener, command, options), size, command, seconds, is_load=is_load)

            check_files = partial(self._check_files, files)
            return BackendSlot(name, open_in_room, check_files, in_place=command.shapes_follow_inputs)

        fallback = slot(command.provider, open_whole, [command.model_file], Footprint.of_fallback(command))
        engines = slot("tensorrt", open_engines, plan.files, Footprint.of_plan(command)) if plan else None
        first = engines or fallback
        self._host.busy[command.slot + 1] = 1
        try:
            backend = first.open(is_load=True)
            # On the CPU, the job that prepared the model has run it already.
            if command.smoke_inputs and first.name != "cpu":
                outputs = [spec.name for spec in command.signature.outputs]
                # A shortage says nothing against the backend, and the first request can have room made.
                with self._host.memory.allowing(UNLIMITED), contextlib.suppress(NoRoom, NoPlan):
                    backend.run(load_tensors(Path(command.smoke_inputs)), outputs)
        except Exception as error:
            self._die_if_sticky(error)
            self._close(first)
            raise
        finally:
            self._host.busy[command.slot + 1] = 0
        first.last_used = monotonic()
        return_free_memory()
        return engines, fallback

    def _check_files(self, files: list[str]) -> None:
        """Ends the connection if any is damaged: the client then waits while the supervisor restores the model."""
        from edged.store.cache import are_intact

        if not are_intact(files, self._command.engine_checksums):
            self._host.notify(FilesLost(self._command.name, self._command.version))
            raise ConnectionAbortedError("the model's files are damaged")

    def _explain(self) -> None:
        self.first_choice.reason = self._command.reason
        self.counters.standing_fallback = None if self._plan else self._command.reason_code

    def _close(self, *slots: BackendSlot | None) -> None:
        with self.memory.closing([slot.backend for slot in slots if slot and slot.backend]):
            for slot in filter(None, slots):
                with self._surviving_faults():
                    slot.close()

    @contextlib.contextmanager
    def _surviving_faults(self) -> Iterator[None]:
        try:
            yield
        except DeviceFault as error:
            self._die_if_sticky(error)

    def _die_if_sticky(self, error: Exception, request: Request | None = None) -> None:
        if isinstance(error, DeviceFault) and error.sticky:
            # Otherwise its client would go on sending it, and end one runner after another.
            if request and request.faulted_on:
                request.abandon(DeviceFault(f"this request has ended the runner twice: {error}"))
            self._host.die(self._fault(str(error), fatal=True, request=request.fingerprint() if request else None))

    def _fault(self, message: str, **details: Any) -> BackendFault:
        """A fault of the backend that is running."""
        command = self._command
        backend = TENSORRT if self._host.busy[command.slot] == IN_PLAN else command.provider
        return BackendFault(command.name, command.version, backend, message, **details)


def _late(request: Request) -> DeadlineExceeded:
    return DeadlineExceeded(f"the model did not answer within {request.timeout:g} s")
