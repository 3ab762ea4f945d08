"""Three daemons on simulated devices, and a real nginx with the configuration of docs/guides/fleet.md."""

import asyncio
import contextlib
import json
import re
import socket
import subprocess

import numpy as np
import pytest

import edged
from edged.config.settings import CacheSettings
from edged.errors import StoreError
from edged.pipeline.remote.server import Server
from edged.store.signing import SigningKey
from tests.simulator import simulated
from tests.support.checkout import CHECKOUT
from tests.support.daemon import TIMEOUT, edgectl, free_port, wait_until
from tests.support.workload import IMAGE, X, factor_of, mixed, scaler

pytestmark = pytest.mark.external

TOKEN = "a-token-for-the-test"


@contextlib.contextmanager
def nginx(folder, more=""):
    """Yields the settings that reach it. Its files are in `folder`/files."""
    port, certificate, key = free_port(), folder / "cache.pem", folder / "cache.key"
    (folder / "files").mkdir()
    (folder / "token").write_text(TOKEN)
    openssl = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=cache -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*openssl.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    (server,) = re.findall(r"```nginx\n(.*?)```", (CHECKOUT / "docs/guides/fleet.md").read_text(), re.DOTALL)
    server = server.replace("8443", f"127.0.0.1:{port}").replace("/etc/nginx", str(folder))
    server = server.replace("/srv/edged-cache", f"{folder}/files").replace("YOUR_TOKEN", TOKEN)
    temporary = "".join(f"{kind}_temp_path tmp; " for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log log; {temporary} {more} {server} }}"
    )
    process = subprocess.Popen(["nginx", "-p", folder, "-e", "stderr", "-c", "nginx.conf"])

    def listens():
        assert process.poll() is None
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(listens, "nginx")
        yield {"remote": f"https://127.0.0.1:{port}", "token_file": str(folder / "token"), "ca_file": str(certificate)}
    finally:
        process.terminate()
        process.wait()


def load(daemon, model):
    """Returns the build's status, once verified engines serve."""
    daemon.client.load(model, wait=True)
    return daemon.wait_for(model.stem, lambda status: status["build"]["state"] == "done")["build"]


def test_one_board_builds_and_the_others_fetch_only_what_they_can_trust(start_daemon, tmp_path):
    files, keys = tmp_path / "files", [SigningKey.create(tmp_path / name) for name in ("key", "unknown")]
    records = set()

    def new_record():
        (path,) = wait_until(lambda: set(files.glob("records-1/" + "?" * 64)) - records, "an upload")
        records.add(path)
        return path, json.loads(path.read_bytes().partition(b"\n")[2])

    def builds_locally(factor, reason):
        build = load(third, scaler(tmp_path, factor))
        assert (build["built"], reason in " ".join(build["cache_misses"])) == (1, True), build
        answer = third.client.infer(f"times{factor}", {"x": X})
        np.testing.assert_allclose(answer["y"], X * factor, rtol=0.01)
        assert answer.backend == "tensorrt"

    with simulated(tmp_path / "gpu") as device:
        with nginx(tmp_path) as access:
            settings = {f"cache.{name}": value for name, value in {**access, "trusted_keys": keys[0].public}.items()}
            first = start_daemon(settings | {"cache.signing_key": tmp_path / "key"}, device.env)
            second, third = (start_daemon(settings, device.env) for _ in range(2))
            assert load(first, mixed(tmp_path))["built"] == 2
            good, _ = new_record()
            expected = first.client.infer("mixed", {"x": IMAGE})["y"]
            for board in (second, third):
                build, answer = load(board, mixed(tmp_path)), board.client.infer("mixed", {"x": IMAGE})
                assert (build["built"], build["cached"], build["cache_misses"], answer.backend) == (
                    0,
                    2,
                    [],
                    "tensorrt",
                )
                assert board.metric("edged_remote_cache_lookups_total", outcome="fetched") == 1
                np.testing.assert_array_equal(answer["y"], expected)

            load(first, scaler(tmp_path, 2))
            path, record = new_record()
            engine = files / "sha256" / record["engines"][0]["checksums"]["engine.plan"]
            sound = engine.read_bytes()
            engine.write_bytes(sound[:100] + bytes([sound[100] ^ 1]) + sound[101:])
            builds_locally(2, "fails its checksum")
            engine.write_bytes(sound)

            overrides = [f"--set={k}={v}" for k, v in (settings | {"cache.signing_key": tmp_path / "unknown"}).items()]
            arguments = [scaler(tmp_path, 3), "--state-dir", tmp_path / "offline", "--json", *overrides]
            assert json.loads(edgectl("build", *arguments, env=device.env).stdout)["uploaded"]
            path, wrong = new_record()
            builds_locally(3, "not among cache.trusted_keys")

            load(first, scaler(tmp_path, 4))
            new_record()[0].write_bytes(good.read_bytes())
            builds_locally(4, "signed for another plan")

            # A trusted record whose engine multiplies by 2, and not by 3. Only verification can tell.
            wrong["engines"][0]["checksums"], wrong["sizes"] = record["engines"][0]["checksums"], record["sizes"]
            path.write_bytes(keys[0].sign(json.dumps(wrong).encode()))
            assert load(second, scaler(tmp_path, 3))["built"] == 1
            answer = second.client.infer("times3", {"x": X})
            np.testing.assert_allclose(answer["y"], X * 3, rtol=0.01)
            assert answer.backend == "tensorrt"

            requests = (tmp_path / "log").read_text()
            session = edged.InferenceSession(scaler(tmp_path, 6), socket_path=first.socket)
            name = session.name
            session.run(None, {"x": np.tile(X, (300, 1))})
            del session
            assert (
                first.wait_for(name, lambda status: status["build"]["state"] == "done")["profile_source"] == "traffic"
            )
            first.must("cache", "verify")
            assert (tmp_path / "log").read_text() == requests
            uploads = [board.metric("edged_remote_cache_uploads_total") for board in (first, second, third)]
            assert uploads == [3, 0, 0]

        builds_locally(5, "Cannot connect")
        with socket.create_server(("127.0.0.1", int(access["remote"].rpartition(":")[2]))) as silent:
            silent.settimeout(TIMEOUT)
            third.client.load(scaler(tmp_path, 7))
            with silent.accept()[0]:
                assert factor_of(third.client, "times7") == 7
                assert third.status("times7")["build"]["detail"] == "looking in the shared cache"
        for board in (first, second, third):
            shown = board.log + str([board.http("GET", route) for route in ("/v1/server", "/v1/models", "/metrics")])
            assert TOKEN not in shown
            assert (tmp_path / "key").read_text().splitlines()[1] not in shown
            board.close()


@pytest.mark.parametrize("left_out", [None, "token_file", "client_certificate", "ca_file"])
def test_a_guarded_server_needs_every_credential(tmp_path, left_out):
    both = tmp_path / "client.pem"
    with nginx(tmp_path, f"ssl_verify_client on; ssl_client_certificate {tmp_path}/cache.pem;") as access:
        both.write_text((tmp_path / "cache.pem").read_text() + (tmp_path / "cache.key").read_text())
        given = {name: value for name, value in {**access, "client_certificate": str(both)}.items() if name != left_out}
        with pytest.raises(StoreError, match=r"40[01]|certificate") if left_out else contextlib.nullcontext():
            asyncio.run(Server(access["remote"], CacheSettings(**given)).put("a/b", both))
    assert (tmp_path / "files/a/b").exists() == (left_out is None)
