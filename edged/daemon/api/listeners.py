"""Which routes are served where: all on the Unix socket, and some on the ports that the settings name."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from edged.config.settings import FrigateSettings, Settings
from edged.config.values import Address
from edged.daemon.api.access import check_not_a_browser
from edged.daemon.api.http.messages import Response
from edged.daemon.api.http.server import HttpListener, Request, Route
from edged.daemon.api.inference import Inference
from edged.daemon.api.management import Management
from edged.daemon.api.oip.routes import InferenceProtocol
from edged.daemon.metrics import CONTENT_TYPE, Metrics
from edged.daemon.models.manager import ModelManager
from edged.daemon.sockets import bound_unix_socket, tcp_socket
from edged.errors import InvalidSettings

if TYPE_CHECKING:
    from edged.daemon.api.frigate.listener import FrigateListener
    from edged.daemon.api.grpc.listener import GrpcListener

log = logging.getLogger(__name__)


class Listeners:
    def __init__(self, models: ModelManager, metrics: Metrics, reload: Callable[[], Awaitable[list[str]]]) -> None:
        self._models, self._metrics, self._settings = models, metrics, models.scheduler.holder
        # HTTP and gRPC share it, and so their sequences.
        self._inference = Inference(models)
        self._protocol = InferenceProtocol(models, self._inference)
        routes = [*Management(models, reload).routes(), *self._protocol.routes(), self._metrics_route()]
        self._local = HttpListener(routes, self._settings)
        self._ports: dict[str, tuple[Address, HttpListener]] = {}
        self._frigate: FrigateListener | None = None
        self._grpc: tuple[Address | Path, GrpcListener] | None = None

    async def start(self, sock: socket.socket) -> None:
        await self._local.start(sock)

    async def stop(self) -> None:
        await self._move_frigate(FrigateSettings())
        ports = [listener.stop() for _, listener in self._ports.values()]
        await asyncio.gather(self._local.stop(), self._move_grpc(None), *ports)

    async def move_ports(self, settings: Settings) -> None:
        grpc_before = self._grpc[0] if self._grpc else None
        await self._move_frigate(settings.frigate)
        try:
            await self._move_grpc(settings.grpc.listen)
            await self._listen("http.listen", settings.http.listen, self._protocol.routes(), self._check_origin)
        except InvalidSettings:
            await self._move_grpc(grpc_before)
            await self._move_frigate(self._settings.current.frigate)
            raise
        try:
            routes = [self._metrics_route(), *self._protocol.health_routes()]
            await self._listen("metrics.listen", settings.metrics.listen, routes, None)
        except InvalidSettings as error:
            log.warning("%s; metrics are on the Unix socket only", error)

    async def _move_frigate(self, wanted: FrigateSettings) -> None:
        """If the new address cannot be had, the old one stays."""
        old = self._frigate
        if old and old.settings == wanted:
            return
        self._frigate = None
        if old:
            await old.stop()
        if wanted.listen:
            from edged.daemon.api.frigate.listener import FrigateListener

            try:
                self._frigate = FrigateListener(self._models, wanted)
            except InvalidSettings:
                self._frigate = FrigateListener(self._models, old.settings) if old else None
                raise

    async def _move_grpc(self, address: Address | Path | None) -> None:
        """The old listener stays until the new address is bound, unless they share a port."""
        old = self._grpc[0] if self._grpc else None
        if address == old:
            return
        if address is None:
            await self._stop_grpc()
            return
        from edged.daemon.api.grpc.listener import GrpcListener

        if isinstance(address, Address) and isinstance(old, Address) and address.port == old.port:
            await self._stop_grpc()
        try:
            sock = tcp_socket(address) if isinstance(address, Address) else bound_unix_socket(address)
        except OSError as error:
            raise InvalidSettings(f"grpc.listen: cannot listen on {address}: {error.strerror or error}") from error
        await self._stop_grpc()
        self._grpc = address, GrpcListener(self._models, self._inference)
        await self._grpc[1].start(sock)
        log.info("grpc.listen is %s", Address(*sock.getsockname()[:2]) if isinstance(address, Address) else address)

    async def _stop_grpc(self) -> None:
        if self._grpc:
            (address, listener), self._grpc = self._grpc, None
            await listener.stop()
            if isinstance(address, Path):
                address.unlink(missing_ok=True)

    async def _listen(
        self,
        setting: str,
        address: Address | None,
        routes: list[Route],
        guard: Callable[[Request], None] | None,
    ) -> None:
        """Moves a listener. If the new address cannot be had, the old one stays."""
        old = self._ports.get(setting)
        if address == (old[0] if old else None):
            return
        # 0.0.0.0 cannot be bound while 127.0.0.1 holds the same port.
        same_port = old is not None and address is not None and old[0].port == address.port
        if same_port:
            await self._ports.pop(setting)[1].stop()
        try:
            sock = tcp_socket(address) if address else None
        except OSError as error:
            if same_port and old:
                await self._listen(setting, old[0], routes, guard)
            raise InvalidSettings(f"{setting}: cannot listen on {address}: {error.strerror}") from error
        if setting in self._ports:
            await self._ports.pop(setting)[1].stop()
        if address and sock:
            self._ports[setting] = address, HttpListener(routes, self._settings, guard)
            await self._ports[setting][1].start(sock)
            log.info("%s is %s", setting, Address(*sock.getsockname()[:2]))

    def _check_origin(self, request: Request) -> None:
        http = self._settings.current.http
        hosts = [*http.hosts, *([http.listen.host] if http.listen else [])]
        check_not_a_browser(request.headers.get("host", "localhost"), request.headers.get("origin"), hosts)

    def _metrics_route(self) -> Route:
        async def scrape(request: Request) -> Response:
            await self._models.pool.update_stats()
            cache_bytes = await self._models.cache.size()
            text = self._metrics.render(self._models.statuses(), cache_bytes)
            return Response(text, {"Content-Type": CONTENT_TYPE})

        return Route("GET", "/metrics", scrape)
