"""mosec, with a route and a worker for each workload folder in $WORKLOADS. Its arguments are mosec's own."""

import os
from pathlib import Path
from typing import Any

import mosec
import numpy as np

from tools.bench.ways import open_session, unpack


class Model(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        folder = Path(os.environ["WORKLOAD"])
        self.session = open_session(folder / "model.onnx")
        with np.load(folder / "inputs0.npz") as example:
            # Broadcast, so that keeping the shapes keeps no memory.
            self.like = {name: np.broadcast_to(array.flat[0], array.shape) for name, array in example.items()}

    def deserialize(self, data: bytes) -> Any:
        return unpack(data, self.like)

    def forward(self, data: Any) -> Any:
        return self.session.run(None, data)

    def serialize(self, data: Any) -> bytes:
        return b"".join(array.data for array in data)


if __name__ == "__main__":
    server = mosec.Server()
    folders = map(Path, os.environ["WORKLOADS"].split(os.pathsep))
    server.register_runtime(
        {f"/{each.name}": [mosec.Runtime(Model, env=[{"WORKLOAD": str(each)}])] for each in folders}
    )
    server.run()
