"""The answering side of one upgraded connection."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec

from edged.errors import Busy, EdgedError, InvalidRequest, OutOfMemory, SequenceLost, TooLarge
from edged.limits.serving import PEAK_SECONDS
from edged.protocol import frames
from edged.protocol.arrays import TensorLayout, is_view, value_of
from edged.protocol.frames import (
    ERROR,
    REPEAT,
    RESULT,
    RUN,
    UNCHANGED,
    Ancillary,
    Error,
    Message,
    Result,
    Run,
    SpinReader,
)
from edged.protocol.memory import SharedMemory, attach, is_oversized
from edged.runtime.buffers import SharedRange
from edged.runtime.runner.backend_slot import BackendSlot
from edged.runtime.runner.model_instance import Host, ModelInstance
from edged.runtime.runner.multiplexer import Remainder
from edged.runtime.runner.predicting import Predictor
from edged.runtime.runner.request import Request
from edged.runtime.runner.sequence import Sequence, Step
from edged.runtime.runner.sequence_table import SequenceTable
from edged.schema.plan import OTHER
from edged.tensorfile import Tensors

log = logging.getLogger(__name__)

# A client that takes no answer for this many seconds is dropped.
SEND_TIMEOUT = 30.0
# Enough for a client in a tight loop, and nothing beside the time between two camera frames.
_POLL_SECONDS = 1e-4
# Beside a longer run, changing threads costs little.
_QUICK_SECONDS = 1e-3
# After this long without a step, a sequence is no tight loop, and a copy of its state costs little.
_PAUSE_SECONDS = 1.0
# The memory that an element of an inline output takes while it is encoded, with the copies of its text.
_JSON_BYTES = 40


class Connection:
    def __init__(self, sock: socket.socket, model: ModelInstance, host: Host, sequences: SequenceTable) -> None:
        self.sock = sock
        self.model = model
        # Its state ends with the connection, so such a connection never gives way to another.
        self.sequence: Sequence | None = None
        self._host, self._sequences = host, sequences
        self._predictor = Predictor(model, host.find)
        self._answer: Callable[[Request], tuple[list[Any] | None, BackendSlot]] = model.answer
        self._reader = SpinReader(_POLL_SECONDS)
        self._inputs: memoryview | None = None
        self._outputs: SharedMemory | None = None
        self._ranges: dict[str, SharedRange] = {}
        self._run: Run | None = None
        self._request: Request | None = None
        self._repeatable = False
        self._memory_id = 0
        # The bytes that the last answer took, and since when the memory for answers has been far larger.
        self._answer_bytes, self._oversized_since, self._shrinks = 0, 0.0, False
        self._result = Result([], "", "")
        self._heard = time.monotonic()

    @property
    def last_request(self) -> float:
        """When it began, by time.monotonic()."""
        request = self._request
        return max(self._heard, request.deadline - request.timeout) if request else self._heard

    @property
    def shared_bytes(self) -> int:
        return sum(each.size for each in self._ranges.copy().values())

    def watch(self, now: float) -> None:
        """Ends an idle sequence. Has the next answer come in new memory, if the old has become far too large."""
        if sequence := self.sequence:
            idle = now - (sequence.idle_since or now)
            if idle > self._host.limits.sequence_idle:
                self.end()
            elif idle > _PAUSE_SECONDS:
                sequence.leave_arena()
        if not (self._outputs and is_oversized(self._outputs.size, self._answer_bytes)):
            self._oversized_since = 0.0
        elif not self._oversized_since:
            self._oversized_since = now
        elif now - self._oversized_since > PEAK_SECONDS:
            self._shrinks, self._repeatable = True, False

    def end(self) -> None:
        """An answer on its way out still arrives; then the client asks the supervisor again."""
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RD)

    def expire(self) -> None:
        if request := self._request:
            self.model.expire(request)
            self._predictor.expire()

    def serve(self) -> None:
        try:
            frames.set_timeout(self.sock, socket.SO_SNDTIMEO, SEND_TIMEOUT)
            while True:
                self._serve_one(self._reader.read_header(self.sock))
                if (request := self._request) and request.has_queued and self._is_quick_repeat(request):
                    self.model.multiplexer.serve(self.sock, self._serve_repeat, self._host.limits.queue)
        except TooLarge as error:
            # The body was left unread, so the next frame cannot be found.
            self._abandon(error)
        except OSError:
            pass
        finally:
            self._forget_request()
            self._end_sequence()
            self._predictor.close()
            self._share("inputs", None)
            self._share("outputs", None)
            if self._outputs is not None:
                self._outputs.close()

    def _serve_one(self, message: Message) -> None:
        frames.send(self.sock, *self._answer_frame(message))

    def _is_quick_repeat(self, request: Request) -> bool:
        # A batch is made of requests that wait on their own threads.
        return self._repeatable and request.run_seconds < _QUICK_SECONDS and not self.model.command.max_batch

    def _serve_repeat(self, arrived: float) -> Remainder | None:
        """It runs on the multiplexer's thread, while that of the connection sleeps."""
        try:
            message = self.sock.recvmsg(*frames.READ_IF_THERE)
        except BlockingIOError:
            # Nothing was there after all, so there is no answer to send.
            return lambda: None
        request = self._request
        if not (message[0] == REPEAT and not message[1] and request and self._is_quick_repeat(request)):
            return partial(self._serve_one, message)
        request.arrived = arrived
        reply, descriptor = self._answer_frame(message)
        request.arrived = 0.0
        return None if reply is UNCHANGED else partial(frames.send, self.sock, reply, descriptor)

    def _answer_frame(self, message: Message) -> tuple[bytes, int | None]:
        """Reads the rest of a frame. Returns the reply, and the descriptor that goes with it."""
        start, ancillary, _, _ = message
        request = self._request if start == REPEAT and self._repeatable and not ancillary else None
        if request is None:
            frame = self._read_frame(start, ancillary)
        try:
            if request is None:
                request = self._new_request(*frame)
            values, slot = self._answer(request)
            if values is None and slot.reason == self._result.reason:
                reply, descriptor = UNCHANGED, None
            else:
                reply, descriptor = self._reply(request, values, slot)
        except ConnectionAbortedError:
            raise
        except Exception as error:
            # A client that is turned away soon asks the same again.
            if not isinstance(error, Busy):
                self._forget_request()
            if self.sequence:
                self.sequence.idle_since = time.monotonic()
            reply, descriptor = self._refusal(error), None
        return reply, descriptor

    def _read_frame(self, start: bytes, ancillary: Ancillary) -> tuple[int, bytes, int | None]:
        kind, length, descriptor = frames.finish_header(self.sock, start, ancillary)
        try:
            frames.check_json_size(length, self._host.limits.request_bytes)
            return kind, frames.read_exactly(self.sock, length), descriptor
        except BaseException:
            if descriptor is not None:
                os.close(descriptor)
            raise

    def _new_request(self, kind: int, body: bytes, descriptor: int | None) -> Request:
        self._forget_request()
        limits, self._heard = self._host.limits, time.monotonic()
        earlier, self._run = self._run, None
        if descriptor is not None:
            self._inputs = None
            self._share("inputs", None)
            self._memory_id = os.fstat(descriptor).st_ino
            self._inputs = attach(descriptor, limits.request_bytes)
            self._share("inputs", self._inputs)
        if kind != RUN:
            raise InvalidRequest(f"a frame of kind {kind} is no request; expected {RUN}")
        run = self._run = frames.decode(body, Run, "the request") if body else earlier
        if run is None:
            raise InvalidRequest("an empty request repeats the last one, but there is none")
        if any(tensor.items is not None or tensor.dtype == OTHER for tensor in run.inputs):
            raise InvalidRequest("inputs must be plain tensors")
        # Strings are copied out, and any number of tensors may claim the same bytes.
        frames.check_size(sum(tensor.size or 0 for tensor in run.inputs), limits.request_bytes)
        inputs = {tensor.name: value_of(tensor, self._inputs) for tensor in run.inputs}
        if len(inputs) < len(run.inputs):
            raise InvalidRequest("an input is given twice")
        timeout = min(run.timeout or limits.request_timeout, limits.request_timeout)
        request = self._request = (
            self._new_step(run, inputs, timeout)
            if run.sequence
            else Request(inputs, run.outputs, timeout, self._abandon)
        )
        request.time_segments, request.memory_id = run.time_segments, self._memory_id
        if earlier is None:
            self.model.recognise(request)
        self._answer = partial(self._predictor.answer, run.predict) if run.predict else self.model.answer
        self._repeatable = not run.sequence and all(map(is_view, run.inputs))
        return request

    def _new_step(self, run: Run, inputs: Tensors, timeout: float) -> Step:
        if run.predict:
            raise InvalidRequest("a prediction cannot be a step of a sequence")
        if run.time_segments:
            raise InvalidRequest("a step of a sequence cannot have time_segments, which would run it twice")
        if run.sequence == "start":
            self._end_sequence()
            self.sequence = self._sequences.begin(self.model, self.sock)
        elif not (self.sequence and self.sequence.has_begun):
            raise SequenceLost("this connection has no sequence to continue; start a new one")
        self.sequence.idle_since = None
        return Step(self.sequence, inputs, run.outputs, timeout, self._abandon)

    def _end_sequence(self) -> None:
        sequence, self.sequence = self.sequence, None
        if sequence is not None:
            self._sequences.end(sequence)

    def _reply(self, request: Request, values: list[Any] | None, slot: BackendSlot) -> tuple[bytes, int | None]:
        assert self._run is not None
        tensors, descriptor = self._result.outputs, None
        if values is not None:
            layout = self._lay_out(request, values, self._run.inline)
            self._answer_bytes = layout.size
            if self._outputs is None or self._outputs.size < layout.size or self._shrinks:
                with self.model.memory.room_for_answer(layout.size, self.model.command, request.timeout):
                    self._outputs, self._shrinks = SharedMemory(layout.size), False
                    self._share("outputs", self._outputs.view)
                descriptor, self._oversized_since = self._outputs.descriptor, 0.0
            elif self._oversized_since and not is_oversized(self._outputs.size, layout.size):
                self._oversized_since = 0.0
            layout.write(self._outputs.view)
            tensors = layout.tensors
            if all(map(is_view, tensors)):
                request.outputs = {tensor.name: value_of(tensor, self._outputs.view) for tensor in tensors}
            request.commit()
        result = Result(tensors, slot.name, slot.reason, request.segment_seconds)
        if descriptor is None and result == self._result:
            return UNCHANGED, None
        self._result = result
        return frames.frame(RESULT, msgspec.json.encode(result)), descriptor

    def _lay_out(self, request: Request, values: list[Any], inline: list[str]) -> TensorLayout:
        named = list(zip(request.output_names, values, strict=True))
        if not inline:
            return TensorLayout(named)
        elements = sum(getattr(value, "size", 0) for name, value in named if name in inline)
        with self.model.memory.room_for_answer(elements * _JSON_BYTES, self.model.command, request.timeout):
            return TensorLayout(named, inline)

    def _share(self, purpose: str, view: memoryview | None) -> None:
        """Offers a mapping to the GPU, in place of the earlier one for that purpose."""
        if earlier := self._ranges.pop(purpose, None):
            self.model.memory.shared.discard(earlier)
            earlier.close()
        if view is not None:
            self._ranges[purpose] = SharedRange(view)
            self.model.memory.shared.add(self._ranges[purpose])

    def _refusal(self, error: Exception) -> bytes:
        if isinstance(error, MemoryError):
            error = OutOfMemory("the runner could not allocate memory for this request")
        elif not isinstance(error, EdgedError):
            log.error("a request failed unexpectedly", exc_info=error)
            error = EdgedError(f"{type(error).__name__}: {error}")
        self.model.counters.failed(self.model.first_choice.name, error.code)
        return frames.frame(ERROR, msgspec.json.encode(Error(error.code, str(error))))

    def _abandon(self, error: EdgedError) -> None:
        with contextlib.suppress(OSError):
            self.sock.send(self._refusal(error), socket.MSG_DONTWAIT)

    def _forget_request(self) -> None:
        request, self._request = self._request, None
        if request is not None:
            self.model.release(request)


def expire_abandoned(connections: Iterable[Connection]) -> None:
    """Ends the requests of clients that have closed their connections. One that has only stopped sending may wait."""
    by_descriptor = {each.sock.fileno(): each for each in connections}
    for descriptor in frames.hung_up(by_descriptor):
        by_descriptor[descriptor].expire()
