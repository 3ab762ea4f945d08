"""The methods of inference.GRPCInferenceService."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from google.protobuf.json_format import ParseDict

from edged.daemon.api.grpc import tensors
from edged.daemon.api.grpc.call import Call
from edged.daemon.api.grpc.schema import MESSAGES
from edged.daemon.api.inference import Inference, InferenceRequest, reading
from edged.daemon.api.oip import messages
from edged.daemon.api.turns import LONG, Turns
from edged.daemon.models.manager import ModelManager
from edged.errors import EdgedError, UnknownModel
from edged.protocol.frames import Result
from edged.schema.status import ModelStatus

_recently_asked = lru_cache(messages.REMEMBERED)(tensors.Request)


class Service:
    def __init__(self, models: ModelManager, inference: Inference) -> None:
        self._models, self._inference = models, inference
        self._long_contents = Turns(models.scheduler.holder)
        # The methods other than inference. Each gives its response as plain data.
        self.queries: dict[str, Callable[[Any], Awaitable[dict[str, Any]]]] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._server,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._metadata,
            "ModelConfig": self._configuration,
            "ModelStatistics": self._statistics,
            "RepositoryIndex": self._index,
        }

    async def query(self, method: str, call: Call) -> None:
        answer = await self.queries[method](tensors.parse(f"{method}Request", await call.receive(LONG)))
        response = ParseDict(answer, MESSAGES[f"{method}Response"](), ignore_unknown_fields=True)
        await call.send([response.SerializeToString()], is_last=True)

    async def infer(self, call: Call) -> None:
        await self._infer(call, *await self._receive(call), in_stream=False)

    async def infer_in_stream(self, call: Call) -> None:
        """A request that fails is answered with its error, and the stream goes on."""
        request, raw = await self._receive(call)
        try:
            await self._infer(call, request, raw, in_stream=True)
        except EdgedError as error:
            await call.discard_rest()
            await call.send([request.failure_in_stream(error)], is_last=False)

    async def _receive(self, call: Call) -> tuple[tensors.Request, list[memoryview]]:
        name, rest, raw, raw_sizes = tensors.split(
            await call.receive(None, tensors.size_before_last_contents), call.unread
        )
        if (size := sum(map(len, rest))) > LONG:
            refusal = f"{name!r} is busy with other long typed contents; use raw_input_contents"
            await self._long_contents.take(name, call.held, refusal)
        decode = _recently_asked if size <= messages.SHORT else tensors.Request
        return decode(b"".join(rest), tuple(raw_sizes)), raw

    async def _infer(self, call: Call, request: tensors.Request, raw: list[memoryview], *, in_stream: bool) -> None:
        def respond(result: Result, contents: list[memoryview]) -> Awaitable[None]:
            return call.send(request.response(result, contents, in_stream=in_stream), is_last=not in_stream)

        async def read_into(memory: memoryview) -> int:
            return await read_at_hand(memory) or await call.read_rest_into(memory)

        name = messages.checked_name(request.message.model_name, request.message.model_version)
        self._models.check_loaded(name)
        step = messages.sequence_step(request.asked, call.connection.owner)
        if step and call.unread:
            # Steps wait for each other. Unread, they would use up the connection's window, which the first one needs.
            raw[-1] = memoryview(await call.receive_rest())
        read_at_hand = reading(request.pieces(raw))
        inference = InferenceRequest(request.run, read_into if call.unread else read_at_hand, step)
        await self._inference.infer(name, inference, respond)

    async def _live(self, request: Any) -> dict[str, Any]:
        return {"live": True}

    async def _ready(self, request: Any) -> dict[str, Any]:
        return {"ready": self._models.is_ready()}

    async def _server(self, request: Any) -> dict[str, Any]:
        return messages.SERVER

    async def _model_ready(self, request: Any) -> dict[str, Any]:
        try:
            return {"ready": self._models.status(messages.checked_name(request.name, request.version)).ready}
        except UnknownModel:
            # Clients ask this while they wait for a model to be loaded.
            return {"ready": False}

    async def _metadata(self, request: Any) -> dict[str, Any]:
        return messages.metadata(await self._status_of(request))

    async def _configuration(self, request: Any) -> dict[str, Any]:
        return {"config": messages.configuration(await self._status_of(request))}

    async def _statistics(self, request: Any) -> dict[str, Any]:
        await self._models.pool.update_stats()
        models = [await self._status_of(request)] if request.name else self._models.statuses()
        return {"model_stats": list(map(messages.statistics, models))}

    async def _index(self, request: Any) -> dict[str, Any]:
        return {"models": messages.index(self._models.statuses(), request.ready)}

    async def _status_of(self, request: Any) -> ModelStatus:
        await self._models.wait_restored(messages.checked_name(request.name, request.version))
        return self._models.status(request.name)
