"""The routes under /v1, which `edgectl` and `edged.Client` use. They exist on the Unix socket only."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from edged.board.memory import read_memory
from edged.config import values
from edged.daemon.api.access import check_manager, peer_of
from edged.daemon.api.http.body import Body
from edged.daemon.api.http.messages import Response, json_response
from edged.daemon.api.http.server import Handler, Request, Route
from edged.daemon.models.manager import ModelManager
from edged.errors import InvalidRequest, TooLarge
from edged.pipeline.threads import scratch
from edged.protocol.frames import ENCODED, UPGRADE, Predict, decode
from edged.schema.models import CONFIG_FILES, MAX_CONFIG_BYTES, Conditions, Record
from edged.schema.status import ServerStatus, Upload
from edged.schema.vision import FORMATS
from edged.store.durable import store_errors
from edged.store.registry import check_name
from edged.text import size_text
from edged.version import __version__
from edged.vision.recognition import family_named

# Seconds between two reports of a build's progress.
_PROGRESS_INTERVAL = 0.05
_MAX_FILE_NAME = 255
_BYTES = {"Content-Type": "application/octet-stream"}


class Management:
    def __init__(self, models: ModelManager, reload: Callable[[], Awaitable[list[str]]]) -> None:
        self._models, self._reload = models, reload
        self._store, self._scheduler = models.store, models.scheduler

    def routes(self) -> list[Route]:
        model, managed = "/v1/models/{name}", self._for_managers
        return [
            Route("GET", "/v1/server", self._server),
            Route("POST", "/v1/server/reload", managed(self._reload_settings)),
            Route("GET", "/v1/models", self._list),
            Route("GET", model, self._status),
            Route("PUT", model, managed(self._load)),
            Route("DELETE", model, managed(self._unload)),
            Route("GET", f"{model}/history", self._history),
            Route("POST", f"{model}/rollback", managed(self._rollback)),
            Route("GET", f"{model}/frames", self._connect),
            Route("GET", f"{model}/lease", self._lease),
            Route("GET", f"{model}/build", self._follow_build),
            Route("POST", f"{model}/build", managed(self._rebuild)),
            Route("DELETE", f"{model}/build", managed(self._cancel)),
            Route("GET", f"{model}/example", managed(self._example)),
            Route("POST", f"{model}/baseline", managed(self._baseline)),
            Route("GET", f"{model}/bundle", managed(self._export)),
            Route("POST", "/v1/bundles", managed(self._import)),
            Route("GET", "/v1/cache", self._cache),
            Route("POST", "/v1/cache/verify", managed(self._verify)),
            Route("POST", "/v1/cache/prune", managed(self._prune)),
        ]

    def _for_managers(self, handler: Handler) -> Handler:
        async def checked(request: Request) -> Response | None:
            check_manager(peer_of(request.socket()), self._scheduler.settings.access.managers, os.geteuid())
            return await handler(request)

        return checked

    async def _server(self, request: Request) -> Response:
        memory = read_memory()
        return json_response(
            ServerStatus(
                version=__version__,
                pid=os.getpid(),
                state_dir=str(self._store.root),
                runner_pids=self._models.pool.pids,
                device=self._models.preparer.known_device,
                governor=self._scheduler.layers(),
                memory_total_bytes=memory.total,
                memory_available_bytes=memory.available,
            )
        )

    async def _reload_settings(self, request: Request) -> Response:
        return json_response({"problems": await self._reload()})

    async def _list(self, request: Request) -> Response:
        await self._models.pool.update_stats()
        return json_response(self._models.statuses(first_loads=True))

    async def _status(self, request: Request) -> Response:
        name = request.parameters["name"]
        if request.query("settled", str) is not None:
            await self._models.wait_restored(name, request.query("timeout", values.duration))
        await self._models.pool.update_stats()
        return json_response(self._models.status(name))

    async def _load(self, request: Request) -> Response:
        name, body = request.parameters["name"], self._upload(request)
        check_name(name)
        upload = decode(await body.line(), Upload, "the first line of the request")
        upload.options.check()
        if upload.options.family:
            family_named(upload.options.family)
        async with self._models.cache.receiving():
            record = Record(
                name=name,
                model=await self._receive(body, upload.model),
                external={location: await self._receive(body, size) for location, size in upload.external.items()},
                samples=[await self._receive(body, size) for size in upload.samples],
                options=upload.options,
                session=upload.session,
                plans_decoders=True,
                file_name=(request.query("file", str) or "")[:_MAX_FILE_NAME] or None,
            )
            expect = None if upload.expect is None else await self._receive(body, upload.expect)
            sizes = {file: request.query(file, values.whole(0, MAX_CONFIG_BYTES)) for file in CONFIG_FILES}
            configs = {file: await self._receive(body, size) for file, size in sizes.items() if size is not None}
            record = msgspec.structs.replace(record, configs=configs)
            conditions = Conditions(expect=expect, swap_when_built=upload.swap_when_built)
            return json_response(await self._models.load(record, conditions, is_wanted=request.is_connected))

    async def _history(self, request: Request) -> Response:
        return json_response(self._models.history(request.parameters["name"]))

    async def _rollback(self, request: Request) -> Response:
        return json_response(await self._models.rollback(request.parameters["name"], request.is_connected))

    async def _unload(self, request: Request) -> Response:
        await self._models.unload(request.parameters["name"])
        return json_response({"name": request.parameters["name"]})

    async def _connect(self, request: Request) -> None:
        if (asked := request.headers.get("upgrade")) != UPGRADE:
            raise InvalidRequest(f"the Upgrade header is {asked!r}; this edged speaks {UPGRADE}")
        timeout = request.query("timeout", values.duration)
        format = request.query("predict", values.choice(*FORMATS, ENCODED))
        predict = Predict(format) if format else None
        # A copy, since the client may leave, and its descriptor be used again, while the model is being restored.
        with request.socket().dup() as sock:
            await self._models.connect(request.parameters["name"], sock.fileno(), timeout, greet=True, predict=predict)
        request.connection.transport.abort()

    async def _lease(self, request: Request) -> None:
        """Answers with its headers at once, and then stays open for as long as the client has a session."""
        name = request.parameters["name"]
        self._models.check_loaded(name)
        request.start_response(_BYTES)
        await self._models.hold_lease(name, request.is_connected)

    async def _follow_build(self, request: Request) -> None:
        """The build's status, a line for each change, until it has ended or the model has gone."""
        name = request.parameters["name"]
        await self._models.pool.update_stats()
        self._models.status(name)
        request.start_response({"Content-Type": "application/x-ndjson"})
        async for status in self._models.follow_build(name):
            line, ended = msgspec.json.encode(status) + b"\n", status.ended
            await request.write(line)
            await asyncio.sleep(0 if ended else _PROGRESS_INTERVAL)

    async def _rebuild(self, request: Request) -> Response:
        return json_response(await self._models.rebuild(request.parameters["name"]))

    async def _cancel(self, request: Request) -> Response:
        return json_response(await self._models.cancel(request.parameters["name"]))

    async def _example(self, request: Request) -> None:
        """Inputs that are known to run, as .npz. They may be a user's own sample."""
        name = request.parameters["name"]
        prepared = await self._models.wait_restored(name)
        if prepared is None or prepared.example is None:
            raise InvalidRequest(f"edged cannot make up inputs for {name!r}; give them with --input")
        await _send_file(request, Path(prepared.example))

    async def _baseline(self, request: Request) -> Response:
        inputs, seconds = self._upload(request), request.query("duration", values.duration) or 1.0
        return json_response(await self._models.baseline(request.parameters["name"], inputs.chunks(), seconds))

    async def _export(self, request: Request) -> None:
        async with scratch(self._store) as folder:
            path = folder / "bundle"
            await self._models.export_bundle(request.parameters["name"], path)
            await _send_file(request, path)

    async def _import(self, request: Request) -> Response:
        async with self._models.cache.receiving():
            path = self._store.blobs.path(await self._receive(self._upload(request), request.head.content_length or 0))
            return json_response(
                await self._models.import_bundle(path, request.query("name", str), request.is_connected)
            )

    async def _cache(self, request: Request) -> Response:
        return json_response(await self._models.cache.items())

    async def _verify(self, request: Request) -> Response:
        return json_response(await self._models.verify_cache())

    async def _prune(self, request: Request) -> Response:
        return json_response(await self._models.cache.prune(request.query("keep", values.size) or 0))

    def _upload(self, request: Request) -> Body:
        settings, size = self._scheduler.settings, request.head.content_length
        if size is None or "content-encoding" in request.headers:
            raise InvalidRequest("an upload needs a Content-Length, and must not be compressed")
        if size > settings.limits.upload:
            raise TooLarge(
                f"the upload has {size_text(size)}, and limits.upload is {size_text(settings.limits.upload)}"
            )
        return request.body

    async def _receive(self, body: Body, size: int) -> str:
        with self._store.blobs.writer() as writer:
            async for chunk in body.chunks(size):
                await asyncio.to_thread(writer.write, chunk)
            return await asyncio.to_thread(writer.commit)


async def _send_file(request: Request, path: Path) -> None:
    with store_errors("read", path):
        file = path.open("rb")
    with file:
        request.start_response(_BYTES, os.fstat(file.fileno()).st_size)
        while chunk := await asyncio.to_thread(file.read, 1 << 20):
            await request.write(chunk)
