"""Serves the gRPC methods on a socket, and gives errors their gRPC status."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from edged import errors
from edged.daemon.api.connections import Connection, Listener
from edged.daemon.api.grpc.call import Call, Status
from edged.daemon.api.grpc.http2 import Http2Connection
from edged.daemon.api.grpc.http2_frames import header_block
from edged.daemon.api.grpc.http2_stream import Stream
from edged.daemon.api.grpc.service import Service
from edged.daemon.api.inference import Inference
from edged.daemon.api.turns import Turns
from edged.daemon.models.manager import ModelManager

log = logging.getLogger(__name__)

_SERVICE = "/inference.GRPCInferenceService/"
_STREAM = _SERVICE + "ModelStreamInfer"
_NOT_GRPC = header_block({":status": "415"})
_STATUSES = {
    errors.InvalidRequest.code: Status.INVALID_ARGUMENT,
    errors.InferenceFailed.code: Status.INVALID_ARGUMENT,
    errors.InvalidModel.code: Status.FAILED_PRECONDITION,
    errors.SequenceLost.code: Status.FAILED_PRECONDITION,
    errors.PermissionDenied.code: Status.PERMISSION_DENIED,
    errors.UnknownModel.code: Status.NOT_FOUND,
    errors.TooLarge.code: Status.RESOURCE_EXHAUSTED,
    errors.Busy.code: Status.RESOURCE_EXHAUSTED,
    errors.OutOfMemory.code: Status.RESOURCE_EXHAUSTED,
    errors.StoreError.code: Status.RESOURCE_EXHAUSTED,
    errors.NotReady.code: Status.UNAVAILABLE,
    errors.Unreachable.code: Status.UNAVAILABLE,
    errors.DeadlineExceeded.code: Status.DEADLINE_EXCEEDED,
}


class GrpcListener(Listener):
    def __init__(self, models: ModelManager, inference: Inference) -> None:
        super().__init__(models.scheduler.holder)
        self._inflating, service = Turns(self.settings), Service(models, inference)
        # Each takes one request of a call, and answers it.
        self._methods: dict[str, Callable[[Call], Awaitable[None]]] = {
            **{_SERVICE + name: partial(service.query, name) for name in service.queries},
            _SERVICE + "ModelInfer": service.infer,
            _STREAM: service.infer_in_stream,
        }

    def new_connection(self) -> Connection:
        return Http2Connection(self, self._serve)

    async def _serve(self, stream: Stream) -> None:
        if not stream.headers.get(b"content-type", b"").startswith(b"application/grpc"):
            stream.end(_NOT_GRPC)
            return
        call, method = Call(stream, self._inflating), stream.headers.get(b":path", b"").decode(errors="replace")
        if method not in self._methods:
            call.end(Status.UNIMPLEMENTED, f"edged has no method {method}", errors.InvalidRequest.code)
            return
        deadline = None
        try:
            if (seconds := call.timeout()) is not None:
                deadline = asyncio.get_running_loop().call_later(seconds, _end_late_call, call, stream)
            if method != _STREAM:
                await self._answer(method, call)
            while method == _STREAM and await call.has_message():
                await self._answer(method, call)
                # Requests that are refused at once would never give way to other clients.
                if stream.buffer.data:
                    await asyncio.sleep(0)
            call.end(Status.OK)
        except errors.EdgedError as error:
            call.end(_STATUSES.get(error.code, Status.INTERNAL), str(error), error.code)
        except ConnectionError:
            raise
        except Exception as error:
            log.exception("%s failed", method)
            call.end(Status.INTERNAL, f"{type(error).__name__}: {error}", errors.EdgedError.code)
        finally:
            if deadline:
                deadline.cancel()

    async def _answer(self, method: str, call: Call) -> None:
        if self.is_stopping:
            raise errors.Unreachable("edged is stopping, or grpc.listen has changed; the request has not run")
        self.begin_request(call.connection, method)
        try:
            await self._methods[method](call)
        finally:
            while call.held:
                call.held.pop().release()
            self.end_request(call.connection, method)


def _end_late_call(call: Call, stream: Stream) -> None:
    if stream.task:
        stream.task.cancel()
    with contextlib.suppress(ConnectionError):
        call.end(Status.DEADLINE_EXCEEDED, "the call's deadline has passed", errors.DeadlineExceeded.code)
