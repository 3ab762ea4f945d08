"""The models that Frigate uses: finding them, taking them from Frigate, keeping them warm, and running its frames."""

import asyncio
import contextlib
import hashlib
import io
import logging
from collections.abc import Callable

from edged.daemon.api.frigate import messages
from edged.daemon.api.inference import Inference, InferenceRequest, first_output, reading
from edged.daemon.models.manager import ModelManager
from edged.errors import EdgedError, InvalidRequest, NotReady, TooLarge, UnknownModel
from edged.schema.models import Record
from edged.schema.vision import Vision
from edged.store.registry import check_name
from edged.text import size_text
from edged.vision.evidence import Evidence
from edged.vision.families import frigate

log = logging.getLogger(__name__)

_PREFIX = "frigate-"
_MAX_RECEIVED = 4
# Each pair of a model type and a frame size has a decoding graph of its own.
_MAX_FORMS = 4
_POLL_INTERVAL = 0.1

_Forms = dict[tuple[str, int, int], Vision]


class Detectors:
    def __init__(self, models: ModelManager) -> None:
        self._models, self._inference = models, Inference(models)
        # By model: the digest of its prepared form, and how its outputs are decoded.
        self._forms: dict[str, tuple[str, _Forms]] = {}
        self._pinned: set[str] = set()

    def loaded_for(self, file_name: str) -> list[str]:
        """The models that a name from Frigate can mean: a user's, as `edgectl load` names it, and then Frigate's."""
        check_name(file_name)
        names = dict.fromkeys([file_name, file_name.removesuffix(".onnx"), _PREFIX + file_name])
        return [name for name in names if name in self._models.names]

    def is_received(self, name: str) -> bool:
        return name in self._received()

    def name_to_receive(self, file_name: str, size: int) -> str:
        """Returns the name that Frigate's file gets, or raises if it cannot be taken."""
        settings, name = self._models.scheduler.settings, _PREFIX + file_name
        for each in (file_name, name):
            check_name(each)
        if not settings.frigate.accept_models:
            raise InvalidRequest(f"load {file_name!r} with edgectl or set frigate.accept_models, and restart Frigate")
        if "/" in file_name:
            raise InvalidRequest(f"{file_name!r} is a path; expected the name of a file")
        if size > (limit := settings.limits.upload):
            raise TooLarge(f"{file_name!r} has {size_text(size)}, and limits.upload is {size_text(limit)}")
        self._check_replaceable(name)
        return name

    async def receive(self, name: str, data: memoryview) -> None:
        models = self._models
        digest = await asyncio.to_thread(lambda: hashlib.sha256(data).hexdigest())
        async with models.cache.receiving():
            known = self._received().get(name)
            if not (known and known.model == digest and models.status(name).state not in ("failed", "set_aside")):
                blob = await asyncio.to_thread(lambda: models.store.blobs.add(io.BytesIO(data)))
                self._check_replaceable(name)
                record = Record(
                    name=name, model=blob, file_name=name.removeprefix(_PREFIX), from_frigate=True, plans_decoders=True
                )
                await models.load(record, is_wanted=lambda: True)
        try:
            await self.warm_up(name)
        except InvalidRequest:
            if self.is_received(name):
                await models.unload(name)
            raise
        for old in sorted(self._received().values(), key=lambda each: -(each.loaded_at or 0))[_MAX_RECEIVED:]:
            if old.name != name and self.is_received(old.name):
                await models.unload(old.name)

    async def warm_up(self, name: str) -> None:
        """Returns once frames are answered promptly. A handshake names no model type, so each that fits is tried."""
        try:
            await self._run_blank_frames(name)
        except (InvalidRequest, UnknownModel):
            raise
        except EdgedError as error:
            # This may pass, and Frigate would not ask again.
            log.warning("Frigate: %s", error)

    def pin(self, name: str) -> None:
        """Frigate is silent while nothing moves, and cannot wait for a model to return to memory."""
        self._pinned.add(name)
        self._models.pin(name, True)

    def unpin_all(self) -> None:
        while self._pinned:
            self._models.pin(self._pinned.pop(), False)

    async def detect(self, name: str, header: messages.Header, pixels: memoryview) -> bytes:
        size = messages.frame_size(header, len(pixels))
        evidence, forms = await self._described(name)
        if (vision := forms.get(form := (header.model_type, *size))) is None:
            vision = frigate.describe(evidence(), header.model_type, size)
            if (vision.height, vision.width) != size:
                raise InvalidRequest(
                    f"Frigate sends frames of {size[1]} x {size[0]}, and {name!r} takes {vision.width} x "
                    f"{vision.height}; correct the model's width and height in Frigate's settings"
                )
            if len(forms) >= _MAX_FORMS:
                raise InvalidRequest(f"{name!r} already serves {_MAX_FORMS} frame sizes and model types for Frigate")
            forms[form] = vision
        return await self._run(name, vision, header, pixels)

    async def _run(self, name: str, vision: Vision, header: messages.Header, pixels: bytes | memoryview) -> bytes:
        run, contents = messages.to_run(vision, header, pixels)
        run.timeout = self._models.scheduler.settings.runtime.request_timeout
        prediction = await self._inference.infer(name, InferenceRequest(run, reading(contents)), first_output)
        return messages.detections(prediction, suppress="flat" not in vision.outputs)

    async def _run_blank_frames(self, name: str) -> None:
        while name in self._models.names and name not in self._models.states:
            await asyncio.sleep(_POLL_INTERVAL)
        evidence, forms = await self._described(name)
        visions = list(forms.values())
        for model_type in () if forms else frigate.MODEL_TYPES:
            with contextlib.suppress(InvalidRequest):
                visions.append(frigate.describe(evidence(), model_type))
        errors: list[EdgedError] = []
        for vision in visions:
            try:
                await self._run(name, vision, *messages.blank_frame(vision))
            except EdgedError as error:
                errors.append(error)
        if not visions:
            raise InvalidRequest(f"the inputs and outputs of {name!r} fit none of Frigate's model types")
        # With open sides, the size that was tried is only a guess.
        if len(errors) == len(visions) and evidence().has_fixed_side:
            raise errors[0]

    async def _described(self, name: str) -> tuple[Callable[[], Evidence], _Forms]:
        if (prepared := await self._models.wait_restored(name)) is None:
            raise NotReady(f"{name!r} is not ready: {self._models.status(name).backend_reason}")
        if name not in self._forms or self._forms[name][0] != prepared.digest:
            self._forms = {each: known for each, known in self._forms.items() if each in self._models.names}
            self._forms[name] = prepared.digest, {}
        facts = prepared.facts
        metadata = facts.metadata.custom_metadata_map if facts.metadata else {}
        return lambda: Evidence(facts.signature, metadata, None, None), self._forms[name][1]

    def _received(self) -> dict[str, Record]:
        records = (state.versions[0].record for state in self._models.states.values())
        return {record.name: record for record in records if record.from_frigate}

    def _check_replaceable(self, name: str) -> None:
        state = self._models.states.get(name)
        if state and not all(version.record.from_frigate for version in state.versions):
            raise InvalidRequest(f"{name!r} was not loaded by Frigate, so Frigate cannot replace it")
        if not state and name in self._models.names:
            raise NotReady(f"{name!r} is being loaded already")
