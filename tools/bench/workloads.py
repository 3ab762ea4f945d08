"""Writes each workload's model, two requests that differ in their first elements, and the answers to both.

It is a process of its own, so that the harness shares no pages of numpy or onnxruntime with the servers.

Usage: python -m tools.bench.workloads FOLDER NAME...
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tools.bench.ways import STAMP, Arrays, agrees, open_session
from tools.real_models import model_file

SYNTHETIC = {
    "tiny": "(float[1,16] x) => (float[1,16] y) { y = Relu(x) }",
    "frame": "(float[1,3,640,640] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }",
    "echo": "(float[1,3,640,640] x) => (float[1,3,640,640] y) { y = Relu(x) }",
}
TOKENS = {"minilm": 128, "minilm16": 16}


def write(folder: Path, name: str) -> None:
    folder.mkdir()
    model = folder / "model.onnx"
    if name in SYNTHETIC:
        onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {SYNTHETIC[name]}'), model)
    else:
        model.symlink_to(model_file("minilm" if name in TOKENS else name))
    session, random = open_session(model), np.random.default_rng(0)
    inputs: dict[str, Any]
    if name in TOKENS:
        ids = random.integers(1000, 20000, (1, TOKENS[name]))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    else:
        inputs = {spec.name: random.standard_normal(spec.shape, np.float32) for spec in session.get_inputs()}
    answers = []
    for variant in range(2):
        next(iter(inputs.values())).reshape(-1)[:STAMP] += 100 * variant
        answers.append(dict(zip([spec.name for spec in session.get_outputs()], session.run(None, inputs), strict=True)))
        np.savez(folder / f"inputs{variant}.npz", **inputs)
        np.savez(folder / f"outputs{variant}.npz", **answers[-1])
    if agrees(*answers):
        raise SystemExit(f"both requests to {name} have one answer, so a stale answer would pass")
    (folder / "tensors.json").write_text(json.dumps({"input": _described(inputs), "output": _described(answers[0])}))


def _described(arrays: Arrays) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(name, array.dtype.name, array.shape) for name, array in arrays.items()]


if __name__ == "__main__":
    for wanted in sys.argv[2:]:
        write(Path(sys.argv[1], wanted), wanted)
