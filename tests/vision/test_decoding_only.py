"""A front end that prepares its own tensors has them decoded, by a description that it gives."""

import asyncio
import json

import numpy as np

from edged.client.files import gather_files
from edged.config.settings import Settings, SettingsHolder
from edged.daemon.api.inference import Inference, InferenceRequest, first_output, reading
from edged.daemon.background import BackgroundTasks
from edged.daemon.metrics import Metrics
from edged.daemon.models.manager import ModelManager
from edged.daemon.runners.spawn import spawn_runner
from edged.limits.cgroup import Delegation
from edged.pipeline.local_files import store_files
from edged.pipeline.scheduler import JobScheduler
from edged.protocol.frames import Predict, Run, Tensor
from edged.schema.options import LoadOptions
from edged.schema.plan import Signature
from edged.store.layout import Store
from edged.vision.recognition import recognise
from tests.support.detectors import colour_detector


def test_a_model_that_is_not_recognised_is_decoded_as_described(tmp_path):
    image = np.zeros((1, 3, 64, 64), np.float32)
    image[0, 1, 8:16, 16:24] = 1

    async def ask(store):
        scheduler = JobScheduler(SettingsHolder(Settings(providers=["cpu"])), store, Delegation(None, ""))
        models = ModelManager(store, scheduler, Metrics(), BackgroundTasks(), spawn_runner())
        try:
            files = gather_files(colour_detector(tmp_path / "m.onnx", metadata=False))
            async with models.cache.receiving():
                status = await models.load(store_files(store, "m", files, LoadOptions()), is_wanted=lambda: True)
            assert status.vision is None
            vision = recognise(Signature(status.inputs, status.outputs), family="yolov8")
            tensor = Tensor("images", "float32", image.shape, 0, image.nbytes)
            run = Run([tensor], predict=Predict(None, json=True, vision=vision, size=(128, 128)))
            request = InferenceRequest(run, reading([image.tobytes()]))
            answer = json.loads(await Inference(models).infer("m", request, first_output))
            await models.collect_garbage()
            assert len(models.names) == 2
            return answer
        finally:
            await models.close()

    with Store(tmp_path / "state").owned() as store:
        answer = asyncio.run(ask(store))
    assert (answer["classes"], answer["boxes"]) == ([1], [[32, 16, 48, 32]])
