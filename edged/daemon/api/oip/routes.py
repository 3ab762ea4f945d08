"""The routes under /v2."""

import asyncio
import re
from collections.abc import Awaitable
from functools import lru_cache, partial

from edged.config import values
from edged.daemon.api.http.messages import Response, json_response
from edged.daemon.api.http.server import Request, Route
from edged.daemon.api.inference import Inference, InferenceRequest
from edged.daemon.api.oip import messages
from edged.daemon.api.oip.answers import HEADER_LENGTH, Answer
from edged.daemon.api.turns import LONG, Turns
from edged.daemon.models.manager import ModelManager
from edged.errors import InvalidRequest, TooLarge
from edged.protocol.frames import Result, check_json_size, check_size, decode
from edged.schema.status import ModelStatus

# The protocol says "no" to a health question with a status of 4xx.
_NO = 400
_HEADER_LENGTH, _LENGTH = HEADER_LENGTH.lower(), re.compile("[0-9]{1,15}")


class InferenceProtocol:
    def __init__(self, models: ModelManager, inference: Inference) -> None:
        self._models, self._inference, self._settings = models, inference, models.scheduler.holder
        self._long_json = Turns(self._settings)

    def health_routes(self) -> list[Route]:
        return [Route("GET", "/v2/health/live", self._live), Route("GET", "/v2/health/ready", self._ready)]

    def routes(self) -> list[Route]:
        routes = [Route("GET", "/v2", self._server), Route("GET", "/v2/", self._server), *self.health_routes()]
        routes += [
            Route("GET", "/v2/models/stats", self._all_statistics),
            Route("POST", "/v2/repository/index", self._index),
        ]
        for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            routes += [
                Route("POST", f"{model}/infer", self._infer, ends_with_client=True),
                Route("POST", f"{model}/predict", self._predict, ends_with_client=True),
                Route("GET", model, self._metadata),
                Route("GET", f"{model}/ready", self._model_ready),
                Route("GET", f"{model}/config", self._configuration),
                Route("GET", f"{model}/stats", self._statistics),
            ]
        return routes

    async def _server(self, request: Request) -> Response:
        return json_response(messages.SERVER)

    async def _index(self, request: Request) -> Response:
        text = bytearray()
        async for chunk in request.body.chunks():
            text += chunk
            if len(text) > LONG:
                raise TooLarge('a request for the index is empty, or {"ready": true}')
        asked = decode(text or b"{}", messages.IndexRequest, "the request")
        return json_response(messages.index(self._models.statuses(), bool(asked.ready)))

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        ready = self._models.is_ready()
        return json_response({"ready": ready}, 200 if ready else _NO)

    async def _model_ready(self, request: Request) -> Response:
        model = self._models.status(_name(request))
        return json_response({"name": model.name, "ready": model.ready}, 200 if model.ready else _NO)

    async def _metadata(self, request: Request) -> Response:
        return json_response(messages.metadata(await self._status_of(_name(request))))

    async def _configuration(self, request: Request) -> Response:
        return json_response(messages.configuration(await self._status_of(_name(request))))

    async def _statistics(self, request: Request) -> Response:
        await self._models.pool.update_stats()
        return json_response({"model_stats": [messages.statistics(await self._status_of(_name(request)))]})

    async def _all_statistics(self, request: Request) -> Response:
        await self._models.pool.update_stats()
        # This is also the route of the metadata of a model named "stats". The two answers share no key.
        metadata = messages.metadata(await self._status_of("stats")) if "stats" in self._models.names else {}
        return json_response(metadata | {"model_stats": list(map(messages.statistics, self._models.statuses()))})

    async def _status_of(self, name: str) -> ModelStatus:
        await self._models.wait_restored(name)
        return self._models.status(name)

    async def _infer(self, request: Request) -> Response | None:
        name = _name(request)
        held: list[asyncio.Semaphore] = []
        check_size(request.head.content_length or 0, self._settings.current.limits.request)
        self._models.check_loaded(name)
        try:
            text = await self._json_part(request, held)
            asked = _recently_asked(name, bytes(text)) if len(text) <= messages.SHORT else _Asked(name, text)
            step = messages.sequence_step(asked.message, request.connection.owner)
            inference = InferenceRequest(asked.run, request.body.read_into, step)
            return await self._inference.infer(name, inference, partial(asked.respond, request))
        finally:
            for turn in held:
                turn.release()

    async def _predict(self, request: Request) -> Response:
        name, size = _name(request), request.head.content_length
        if not size or "content-encoding" in request.headers:
            raise InvalidRequest("the body must be an encoded image, with a Content-Length and no Content-Encoding")
        threshold, timeout = request.query("threshold", values.share), request.query("timeout", values.duration)
        self._models.check_loaded(name)
        return Response(await self._inference.predict(name, request.body.read_into, size, threshold, timeout))

    async def _json_part(self, request: Request, held: list[asyncio.Semaphore]) -> bytearray:
        stated = request.headers.get(_HEADER_LENGTH)
        if stated is not None and not _LENGTH.fullmatch(stated):
            raise InvalidRequest(f"{HEADER_LENGTH} is {stated!r}; expected the number of bytes of JSON")
        text, size = bytearray(), None if stated is None else int(stated)
        while len(text) != size and (chunk := await request.body.read(LONG if size is None else size - len(text))):
            if len(text) <= LONG < len(text) + len(chunk):
                # The rest of the request is left unread meanwhile.
                refusal = f"{_name(request)!r} is busy with other long JSON requests; send large tensors in binary"
                await self._long_json.take(_name(request), held, refusal)
            text += chunk
            check_json_size(len(text), self._settings.current.limits.request)
        if size is not None and len(text) < size:
            raise InvalidRequest(f"the request ends {size - len(text)} bytes before it should")
        return text


class _Asked:
    """What the JSON of an inference says, and how its last result was answered."""

    def __init__(self, name: str, text: bytes | bytearray) -> None:
        self._name, self.message = name, decode(text, messages.InferRequest, "the request")
        self.run = messages.to_run(self.message)
        self._answer: Answer | None = None

    def respond(self, request: Request, result: Result, contents: list[memoryview]) -> Awaitable[Response | None]:
        if self._answer is None or self._answer.result != result:
            self._answer = Answer(self._name, self.message, result)
        return self._answer.send(request, contents)


_recently_asked = lru_cache(messages.REMEMBERED)(_Asked)


def _name(request: Request) -> str:
    return messages.checked_name(request.parameters["name"], request.parameters.get("version", ""))
