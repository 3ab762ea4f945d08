"""The model.py of each model in Triton's repository."""

from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = Path(arguments["model_repository"], "weights.onnx")
        self.session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
        self.names = [spec.name for spec in self.session.get_outputs()]

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            arrays = self.session.run(self.names, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
            responses.append(backend.InferenceResponse(list(map(backend.Tensor, self.names, arrays))))
        return responses
