"""Installs and starts each server, on loopback or a Unix socket, with one thread a model."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
import venv
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from edged.cli.private_daemon import answers
from edged.client import admin
from edged.client.files import gather_files
from edged.client.transport import Transport
from edged.schema.options import LoadOptions

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache" / "bench"
PEERS = {"triton": ["nvidia-pytriton==0.7.0", "tritonclient[grpc,http]"], "mosec": ["mosec==0.9.8"]}
TRITON, MOSEC = "Triton 2.51, python backend, CPU", "mosec 0.9.8"
_START_TIMEOUT = 120.0
_TRITON_TYPES = {"float32": "TYPE_FP32", "int64": "TYPE_INT64"}


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    # time.monotonic() just before it was started.
    started: float
    addresses: dict[str, str]

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def pss_bytes(self) -> int:
        return sum(process.memory_full_info().pss for process in self.processes())

    def idle_cpu_share(self, seconds: float) -> float:
        """Waits for edged's jobs to end: it probes the device after a start."""
        while True:
            time.sleep(1)
            if self.process.poll() is not None:
                raise SystemExit("a server ended while it was idle")
            with contextlib.suppress(psutil.NoSuchProcess):
                if not any("edged.jobs" in process.cmdline() for process in self.processes()):
                    before = self.cpu_seconds()
                    time.sleep(seconds)
                    after = self.cpu_seconds()
                    if before.keys() == after.keys():
                        return (sum(after.values()) - sum(before.values())) / seconds

    def cpu_seconds(self) -> dict[int, float]:
        # Each process's own clock, as clock_getcpuclockid(3) names it: /proc counts only in steps of 10 ms.
        seconds = {}
        for process in self.processes():
            with contextlib.suppress(OSError):  # A job may have just ended.
                seconds[process.pid] = time.clock_gettime(~process.pid << 3 | 2)
        return seconds


def peer_python(peer: str) -> Path:
    """Each peer has an environment of its own, with the same onnxruntime as edged."""
    packages = [*PEERS[peer], f"onnxruntime=={importlib.metadata.version('onnxruntime')}"]
    python, stamp = CACHE / peer / "bin" / "python", CACHE / peer / "installed"
    if not stamp.exists() or stamp.read_text().split() != packages:
        print(f"installing {' '.join(packages)}", file=sys.stderr)
        venv.create(CACHE / peer, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        stamp.write_text(" ".join(packages))
    return python


@contextlib.contextmanager
def edged(state: Path, *, with_grpc: bool = False) -> Iterator[Server]:
    """It serves whatever was loaded into `state` before."""
    http, metrics, grpc = _free_addresses(3)
    with tempfile.TemporaryDirectory(prefix="edged-") as folder:
        path = Path(folder, "edged.sock")
        settings = ["providers=[cpu]", "runtime.threads=1", f"http.listen={http}", f"metrics.listen={metrics}"]
        settings += [f"grpc.listen={grpc}"] if with_grpc else []
        command = [sys.executable, "-m", "edged.daemon.main", "--config=/dev/null", f"--socket={path}"]
        command += [f"--state-dir={state}", *(f"--set={setting}" for setting in settings)]
        addresses = {"socket": str(path), "http": http, "metrics": metrics, "grpc": grpc}
        with _running(command, {}, addresses, lambda: answers(path)) as up:
            yield up


def load(server: Server, name: str, workload: Path, max_batch: int | None = None) -> None:
    transport, files = Transport(Path(server.addresses["socket"])), gather_files(workload / "model.onnx", [])
    status = admin.upload(transport, name, files, LoadOptions(max_batch=max_batch))
    if status["warnings"]:
        raise SystemExit(f"{name}: {status['warnings'][0]}")


@contextlib.contextmanager
def triton(workloads: Sequence[Path]) -> Iterator[Server]:
    python, version = peer_python("triton"), sysconfig.get_python_version()
    home = python.parents[1] / f"lib/python{version}/site-packages/pytriton/tritonserver"
    stub = home / "backends/python/triton_python_backend_stub"
    if not stub.exists():
        stub.symlink_to(Path("../../python_backend_stubs", version, stub.name))
    environment = {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    http, grpc = _free_addresses(2)
    with tempfile.TemporaryDirectory(prefix="edged-") as repository:
        for workload in workloads:
            _add_to_repository(Path(repository, workload.name), workload)
        command = [str(home / "bin/tritonserver"), f"--model-repository={repository}", "--allow-metrics=false"]
        command.append(f"--backend-directory={home / 'backends'}")
        for protocol, address in (("http", http), ("grpc", grpc)):
            command += [f"--{protocol}-address=127.0.0.1", f"--{protocol}-port={address.partition(':')[2]}"]
        with _running(
            command, environment, {"http": http, "grpc": grpc}, lambda: fetch(http, "/v2/health/ready")
        ) as up:
            yield up


@contextlib.contextmanager
def mosec(workloads: Sequence[Path]) -> Iterator[Server]:
    [http] = _free_addresses(1)
    command = [str(peer_python("mosec")), "-m", "tools.bench.mosec_server", "--address=127.0.0.1"]
    command += [f"--port={http.partition(':')[2]}", "--timeout=60000", "--log-level=error"]
    environment = {"WORKLOADS": os.pathsep.join(map(str, workloads))}
    with _running(command, environment, {"http": http}, lambda: fetch(http, "/")) as up:
        yield up


def fetch(address: str, route: str) -> bool:
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{route}") as response:
            response.read()
    except OSError:
        return False
    return True


def _add_to_repository(folder: Path, workload: Path) -> None:
    (folder / "1").mkdir(parents=True)
    shutil.copyfile(Path(__file__).with_name("triton_model.py"), folder / "1/model.py")
    (folder / "weights.onnx").symlink_to(workload / "model.onnx")
    lines = ['backend: "python"', "instance_group { kind: KIND_CPU }"]
    for side, tensors in json.loads((workload / "tensors.json").read_text()).items():
        lines += [
            f'{side} {{ name: "{name}" data_type: {_TRITON_TYPES[kind]} dims: {dims} }}' for name, kind, dims in tensors
        ]
    (folder / "config.pbtxt").write_text("\n".join(lines))


@contextlib.contextmanager
def _running(
    command: list[str], environment: dict[str, str], addresses: dict[str, str], is_up: Callable[[], bool]
) -> Iterator[Server]:
    with tempfile.TemporaryFile() as log:
        started = time.monotonic()
        # In our own session: the scheduler would give a new one a share of the CPU that the baseline does not get.
        process = subprocess.Popen(command, env=os.environ | environment, cwd=ROOT, stdout=log, stderr=log)
        server = Server(process, started, addresses)
        try:
            while not is_up():
                if process.poll() is not None or time.monotonic() > started + _START_TIMEOUT:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.01)
            yield server
        finally:
            family = server.processes() if process.poll() is None else []
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
