"""The runner's threads: commands from the supervisor, transferred connections, and the check of deadlines."""

import contextlib
import logging
import os
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from edged.errors import Busy, EdgedError
from edged.protocol.frames import UPGRADE
from edged.runtime import allocations
from edged.runtime.providers import offered
from edged.runtime.runner.connection import Connection, expire_abandoned
from edged.runtime.runner.memory import UNLIMITED, RunnerMemory
from edged.runtime.runner.model_instance import ModelInstance
from edged.runtime.runner.sequence_table import SequenceTable
from edged.schema.runner import (
    BackendFault,
    Command,
    CommandResult,
    ConnectionTransfer,
    FreeMemory,
    GetStats,
    Hello,
    LoadModel,
    MemoryAnswer,
    MemoryBounds,
    Release,
    RunnerMessage,
    SaveRequests,
    Start,
    Stats,
    UnloadModel,
)
from edged.store.durable import store_errors
from edged.version import __version__

log = logging.getLogger(__name__)

WATCH_INTERVAL = 0.5
# With no connection there is no deadline to keep.
_IDLE_WATCH_INTERVAL = 2.0
# Seconds without a request after which a connection gives way to a new one, if there is no room for both.
GIVE_WAY_AFTER = 2.0
# When memory is short, a connection that shares this much is closed. Its client connects again.
_LARGE_CONNECTION = 1 << 20
# Addresses for a new thread's stack, which the memory limit must never refuse.
_THREAD_BYTES = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 8 << 20)
_GREETING = f"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE}\r\n\r\n".encode()


class Runner:
    def __init__(self, control: socket.socket, transfers: socket.socket, busy: memoryview) -> None:
        self.busy = busy
        self._control = control
        self._commands = control.makefile("rb")
        self._transfers = transfers
        self._send_lock = threading.Lock()
        self._models: dict[str, ModelInstance] = {}
        self._connections: set[Connection] = set()
        self._has_connected = threading.Event()
        self._sequences = SequenceTable(self)
        self.memory = RunnerMemory(self.notify, lambda: [model.memory for model in self._instances()])
        line = self._commands.readline()
        if (release := msgspec.json.decode(line, type=Release).release) != __version__:
            message = f"edged {__version__} is installed, but the daemon is still {release}; restart the daemon"
            self.die(BackendFault("", 0, "", message, fatal=True))
        start = msgspec.json.decode(line, type=Start)
        self.options, self.limits = start.runtime, start.limits
        allocations.room = self.memory.allowed
        self.memory.report()
        self.notify(Hello(offered(start.providers, self.options)))

    def run(self) -> None:
        """Returns when the supervisor has gone."""
        self.spawn(self._accept)
        self.spawn(self._watch)
        for line in self._commands:
            command = msgspec.json.decode(line, type=Command)
            if isinstance(command.action, LoadModel | UnloadModel | SaveRequests | FreeMemory):
                self.spawn(self._execute, command)
            else:
                self._execute(command)

    def notify(self, message: RunnerMessage) -> None:
        with self._send_lock, contextlib.suppress(OSError):
            self._control.sendall(msgspec.json.encode(message) + b"\n")

    def die(self, fault: BackendFault) -> NoReturn:
        self._send_stats()
        self.notify(fault)
        os._exit(1)

    def find(self, name: str) -> ModelInstance | None:
        return self._models.get(name)

    def _execute(self, command: Command) -> None:
        action, reply = command.action, CommandResult(command.id)
        try:
            if isinstance(action, LoadModel):
                self._load(action)
            elif isinstance(action, UnloadModel):
                self._unload(action.name, has_moved=action.has_moved)
            elif isinstance(action, SaveRequests):
                self._save_requests(action.name, Path(action.folder))
            elif isinstance(action, GetStats):
                self._send_stats()
            elif isinstance(action, FreeMemory):
                self._free_memory(action.name, evict=action.evict)
            elif isinstance(action, MemoryBounds):
                self.memory.set_bounds(action)
            elif isinstance(action, MemoryAnswer):
                self.memory.take_answer(action)
            else:
                self.limits = action
        except EdgedError as error:
            reply = CommandResult(command.id, error.code, str(error))
        except Exception as error:
            log.exception("a command failed unexpectedly")
            reply = CommandResult(command.id, EdgedError.code, f"{type(error).__name__}: {error}")
        self.notify(reply)

    def _load(self, command: LoadModel) -> None:
        try:
            old = self._models.get(command.name)
            if old and old.can_change_to(command):
                old.change(command)
            else:
                self._models[command.name] = ModelInstance(self, command, old.counters if old else None)
                if old:
                    self._retire(old)
            self._send_stats(only=command.name)
        finally:
            self.memory.end_load(command.name)

    def _instances(self, name: str | None = None) -> list[ModelInstance]:
        """The models, and the replaced versions that still have sequences."""
        every = [*self._models.copy().values(), *self._sequences.retired.copy()]
        return [model for model in every if name in (None, model.command.name)]

    def _retire(self, model: ModelInstance) -> None:
        self._sequences.retire(model)
        for connection in self._without_sequences():
            if connection.model is model:
                connection.end()

    def _without_sequences(self) -> list[Connection]:
        return [each for each in self._connections.copy() if each.sequence is None]

    def _free_memory(self, name: str, *, evict: bool) -> None:
        for model in self._instances(name):
            self._sequences.leave_arena(model)
            model.free_memory(evict=evict)
            for connection in self._large_connections(idle_for=0 if evict else GIVE_WAY_AFTER):
                if connection.model is model:
                    connection.end()

    def _large_connections(self, idle_for: float) -> list[Connection]:
        quiet = [each for each in self._without_sequences() if each.last_request <= time.monotonic() - idle_for]
        return [each for each in quiet if each.shared_bytes >= _LARGE_CONNECTION]

    def _unload(self, name: str, *, has_moved: bool) -> None:
        if model := self._models.pop(name, None):
            self._retire(model)
        for model in () if has_moved else self._instances(name):
            model.close()
            for connection in self._connections.copy():
                if connection.model is model:
                    connection.end()
        self._send_stats(only=name)

    def _save_requests(self, name: str, folder: Path) -> None:
        if model := self._models.get(name):
            with store_errors("write to", folder):
                model.traffic.save_requests(folder)

    def _send_stats(self, only: str | None = None) -> None:
        self.memory.account()
        counts, idle_shared, retired = {}, Counter[ModelInstance](), self._sequences.retired
        for connection in self._large_connections(idle_for=GIVE_WAY_AFTER):
            idle_shared[connection.model] += connection.shared_bytes
        for name, model in self._models.copy().items():
            if only not in (None, name):
                continue
            counts[name] = model.counters.drain()
            # In this order, so that a model that is reported as idle holds nothing of what it has just closed.
            counts[name].resident = model.first_choice.backend is not None or model.memory.is_closing
            holding = model.memory.holding(model.command, idle_shared[model])
            earlier = [each.memory.parts for each in self._instances(name) if each is not model] if retired else []
            counts[name].holding = replace(holding, parts=sum(earlier, holding.parts))
            model.traffic.drain(counts[name])
        self.notify(Stats(counts, self.memory.used(), self._sequences.model_names))

    def _accept(self) -> None:
        while True:
            message, descriptors, _, _ = socket.recv_fds(self._transfers, 4096, 1)
            if not message:
                return
            for descriptor in descriptors:
                sock = socket.socket(fileno=descriptor)
                try:
                    self._adopt(sock, msgspec.json.decode(message, type=ConnectionTransfer))
                except (OSError, RuntimeError, MemoryError):
                    sock.close()

    def _adopt(self, sock: socket.socket, transfer: ConnectionTransfer) -> None:
        model = self._models.get(transfer.name)
        if model is None:
            raise ConnectionAbortedError("the model left while its connection was on the way")
        count = len(self._without_sequences())
        if transfer.greet and count >= self.limits.connections and not self._make_room():
            message = f"the runner has {count} connections, which is limits.connections"
            sock.send(_refusal(Busy(message)), socket.MSG_DONTWAIT)
            raise ConnectionRefusedError(message)
        if transfer.greet:
            sock.send(_GREETING, socket.MSG_DONTWAIT)
        sock.setblocking(True)
        connection = Connection(sock, model, self, self._sequences)
        self._connections.add(connection)
        self._has_connected.set()
        if model.is_retired:
            connection.end()
        try:
            self.spawn(self._serve, connection)
        except RuntimeError:
            self._connections.discard(connection)
            raise

    def _make_room(self) -> bool:
        """So that nobody can lock others out by sitting on connections."""
        quietest = min(self._without_sequences(), key=lambda connection: connection.last_request, default=None)
        if quietest is not None:
            if time.monotonic() - quietest.last_request < GIVE_WAY_AFTER:
                return False
            self._connections.discard(quietest)
            quietest.end()
        return True

    def _serve(self, connection: Connection) -> None:
        try:
            connection.serve()
        finally:
            self._connections.discard(connection)
            connection.sock.close()

    def _watch(self) -> None:
        while True:
            self._has_connected.clear()
            if not self._connections:
                self._has_connected.wait(_IDLE_WATCH_INTERVAL - WATCH_INTERVAL)
            time.sleep(WATCH_INTERVAL)
            # A request may have taken all that the runner is allowed, for a moment.
            with contextlib.suppress(MemoryError):
                self._watch_once()

    def _watch_once(self) -> None:
        if self._connections:
            expire_abandoned(self._connections.copy())
        now = time.monotonic()
        self.memory.watch()
        for model in self._instances():
            model.watch(now)
        for connection in self._connections.copy():
            connection.watch(now)

    def spawn(self, target: Callable[..., None], *arguments: Any) -> None:
        def start(allowance: int) -> None:
            with self.memory.allowing(allowance):
                threading.Thread(target=target, args=arguments, daemon=True).start()

        try:
            start(_THREAD_BYTES)
        except RuntimeError:
            # A request has taken those addresses meanwhile.
            start(UNLIMITED)


def _refusal(error: EdgedError) -> bytes:
    body = msgspec.json.encode({"error": str(error), "code": error.code})
    head = f"HTTP/1.1 {error.http_status} Refused\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + body
