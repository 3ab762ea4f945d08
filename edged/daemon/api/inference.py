"""Runs inference requests for any front end, through the supervisor's own connections to the runners.

Nothing here knows a transport. A front end decodes its request, and turns an `EdgedError` into its own kind of error.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from edged.daemon.api.loop_channel import LoopChannel
from edged.daemon.api.sequences import Sequences, SequenceStep
from edged.daemon.models.manager import ModelManager
from edged.errors import DeadlineExceeded, InvalidRequest, Unreachable
from edged.protocol import frames
from edged.protocol.channel import LATE_STEP_SECONDS, RECONNECTIONS, sequence_lost
from edged.protocol.frames import ENCODED, IMAGE, Predict, Result, Run, check_size

# Seconds after which an unused channel gives its memory back.
_LINGER = 10.0
_SPARE_BYTE = memoryview(bytearray(1))

T = TypeVar("T")
# Puts the next bytes of the binary inputs, which come in their order, into memory. It returns how many; 0 at the end.
ReadInto = Callable[[memoryview], Awaitable[int]]
# Takes the result and the bytes of its binary outputs, which are valid only until it returns.
Respond = Callable[[Result, list[memoryview]], Awaitable[T]]


class InferenceRequest(NamedTuple):
    # It must not change afterwards, as the same object is not encoded again.
    run: Run
    read_into: ReadInto
    step: SequenceStep | None = None


def reading(pieces: Iterable[bytes | memoryview]) -> ReadInto:
    """For inputs that are at hand. No piece may be empty, or hold bytes of two inputs."""
    unread = iter(pieces)

    async def read_into(memory: memoryview) -> int:
        piece = next(unread, b"")
        memory[: len(piece)] = piece
        if 0 < len(piece) < len(memory):
            # Other requests go on while a long input is copied.
            await asyncio.sleep(0)
        return len(piece)

    return read_into


async def first_output(result: Result, contents: list[memoryview]) -> bytes:
    return bytes(contents[0])


class Inference:
    def __init__(self, models: ModelManager) -> None:
        self._models, self._settings = models, models.scheduler.holder
        # Each model's unused channels, with the times since when, oldest first.
        self._idle: dict[str, list[tuple[LoopChannel, float]]] = {}
        self._sweeping: asyncio.TimerHandle | None = None
        self._sequences = Sequences(self._settings, LoopChannel)

    async def infer(self, name: str, request: InferenceRequest, respond: Respond[T]) -> T:
        run, read_into, step = request
        if step is not None:
            return await self._step(name, run, read_into, step, respond)
        channel = idle.pop()[0] if (idle := self._idle.get(name)) else LoopChannel()
        try:
            await self._write_inputs(run, read_into, channel)
            result = await self._exchange(name, channel, run.timeout, run.predict)
            answer = await respond(result, channel.contents(result))
        except BaseException:
            channel.close()
            raise
        if channel.is_oversized:
            channel.close()
        else:
            self._idle.setdefault(name, []).append((channel, time.monotonic()))
            if self._sweeping is None:
                self._sweep()
        return answer

    async def predict(
        self, name: str, image: ReadInto, size: int, threshold: float | None, timeout: float | None
    ) -> bytes:
        """Takes an encoded image of `size` bytes, which the runner decodes. Returns the prediction as JSON."""
        check_size(size, self._settings.current.limits.request)
        inputs = [frames.Tensor(IMAGE, "uint8", (size,), 0, size)]
        run = Run(inputs, timeout=timeout, predict=Predict(ENCODED, threshold, json=True))
        return await self.infer(name, InferenceRequest(run, image), first_output)

    async def _step(self, name: str, run: Run, read_into: ReadInto, step: SequenceStep, respond: Respond[T]) -> T:
        async with self._sequences.channel(name, step) as channel:
            await self._write_inputs(replace(run, sequence="start" if step.start else "continue"), read_into, channel)
            result = await (self._exchange if step.start else _continue)(name, channel, run.timeout)
            try:
                return await respond(result, channel.contents(result))
            except BaseException:
                # The step has counted, but its client does not know that, and would send it again.
                channel.close()
                raise

    async def _write_inputs(self, run: Run, read_into: ReadInto, channel: LoopChannel) -> None:
        if run is not channel.run:
            channel.describe(run)
        check_size(channel.input_bytes, self._settings.current.limits.request)
        memory = channel.reserve(channel.input_bytes)
        for offset, end in channel.input_places:
            while offset < end:
                if not (count := await read_into(memory[offset:end])):
                    raise InvalidRequest(f"the request ends {end - offset} bytes before it should")
                offset += count
        if await read_into(_SPARE_BYTE):
            raise InvalidRequest("the request has more bytes than its inputs' binary_data_size add up to")

    def _sweep(self) -> None:
        """Closes the channels that have lingered, and comes again when the next one will have."""
        now = time.monotonic()
        for idle in self._idle.values():
            while idle and now - idle[0][1] >= _LINGER:
                idle.pop(0)[0].close()
        self._idle, self._sweeping = {name: idle for name, idle in self._idle.items() if idle}, None
        if self._idle:
            oldest = min(idle[0][1] for idle in self._idle.values())
            self._sweeping = asyncio.get_running_loop().call_later(oldest + _LINGER - now, self._sweep)

    async def _exchange(
        self, name: str, channel: LoopChannel, timeout: float | None, predict: Predict | None = None
    ) -> Result:
        for _ in range(RECONNECTIONS):
            if channel.sock is None:
                ours, theirs = socket.socketpair()
                ours.setblocking(False)
                channel.connect(ours)
                with theirs:
                    await self._models.connect(name, theirs.fileno(), timeout, greet=False, predict=predict)
            try:
                return await channel.exchange_in_loop(timeout)
            except asyncio.TimeoutError:
                raise DeadlineExceeded(f"{name!r} did not answer within {timeout:g} s") from None
            except OSError:
                # The runner is being replaced, and the supervisor may not have noticed yet.
                await asyncio.sleep(0.05)
        raise Unreachable(f"the runner of {name!r} keeps going away")


async def _continue(name: str, channel: LoopChannel, timeout: float | None) -> Result:
    try:
        return await channel.exchange_in_loop(timeout and timeout + LATE_STEP_SECONDS)
    except (asyncio.TimeoutError, OSError) as error:
        raise sequence_lost(name, is_late=isinstance(error, asyncio.TimeoutError)) from None
