"""Format 1 of the store and of bundles, written out by hand. These files must open in every later release."""

import hashlib
import json
import zipfile

import numpy as np
import onnx
import pytest

from tests.support.daemon import Daemon
from tests.support.workload import factor_of, scaler

OPTIONS = {
    "shapes": {"x": {"min": [1, 4], "opt": [2, 4], "max": [4, 4]}},
    "precision": "fp32",
    "require": None,
    "isolate": True,
    "max_batch": 4,
    "idle_unload": 600.0,
}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def stored(tmp_path):
    """A record, and its files by digest."""
    model = onnx.load(scaler(tmp_path, 2))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    np.savez(tmp_path / "s.npz", x=np.ones((2, 4), np.float32))
    files = [(tmp_path / name).read_bytes() for name in ("m.onnx", "w.bin", "s.npz")]
    model, weights, sample = map(sha256, files)
    record = {
        "name": "old",
        "model": model,
        "external": {"w.bin": weights},
        "samples": [sample],
        "options": OPTIONS,
        "seen_shapes": [{"x": [9, 4]}],
        "declared": False,
        "set_aside": None,
    }
    return record, {sha256(data): data for data in files}


def assert_whole(daemon):
    assert factor_of(daemon.client, "old") == 2
    status = daemon.status("old")
    assert OPTIONS.items() <= status["options"].items()
    assert status["profile"]["x"]["max"][0] >= 9


def test_a_state_folder(tmp_path, stored):
    record, files = stored
    daemon = Daemon(tmp_path / "daemon", {"providers": "cpu"})
    for folder in ("models", "blobs"):
        (daemon.state / folder).mkdir(parents=True)
    (daemon.state / "format").write_text("1\n")
    (daemon.state / "models" / f"{sha256(b'old')}.json").write_text(json.dumps(record))
    for digest, data in files.items():
        (daemon.state / "blobs" / digest).write_bytes(data)
    with daemon:
        assert_whole(daemon)


def test_a_bundle(start_daemon, tmp_path, stored):
    record, files = stored
    manifest = {
        "format": 1,
        "record": record,
        "facts": {"precision": "fp32", "optimization level": "3", "GPU": "another"},
        "engines": [{"ingredients": {"graph": "0" * 64}, "checksums": {"engine.plan": sha256(b"engine")}}],
        "ledger": {
            "outcomes": {"step": {"kind": "memory", "detail": "too large", "limit_bytes": 1}},
            "attempt": None,
            "power_losses": {},
            "adjustments": {"fp32_nodes": ["scale"], "demoted": {}},
        },
    }
    with zipfile.ZipFile(tmp_path / "old.edged", "w") as archive:
        for name, data in {"edged-bundle.json": json.dumps(manifest), sha256(b"engine"): b"engine", **files}.items():
            archive.writestr(name, data)
    daemon = start_daemon({"providers": "cpu"})
    daemon.must("cache", "import", tmp_path / "old.edged")
    assert_whole(daemon)
