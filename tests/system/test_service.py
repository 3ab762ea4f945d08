"""The life of one installation under a real systemd. Each test starts where the one before it ended."""

import json
import re
import shlex

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from edged.version import __version__
from tests.support.checkout import CHECKOUT, dockerfile

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

INSTALL = "SUDO_USER=member /srv/edged/tools/install.sh --wheels /srv/wheels"
SETTINGS = "/etc/edged/edged.yaml"
CGROUP = "/sys/fs/cgroup/system.slice/edged.service"


def service(machine, fact):
    return machine.run(f"systemctl show --value --property {fact} edged.service")


def edgectl(machine, arguments):
    return json.loads(machine.run(f"edgectl {arguments} --json", "member"))


def journal(machine):
    return machine.run("journalctl --sync; journalctl --boot --unit edged --output cat")


def assert_answers(machine, name):
    compare = f"import numpy as n; n.testing.assert_allclose(n.load('out.npz')['y'], n.load('{name}.npz')['y'], 1e-4)"
    machine.run(f'edgectl infer {name} --input in.npz --output out.npz && python3 -c "{compare}"', "member")


def ended_build(machine, name):
    machine.wait_until(f'edgectl status {name} --json | grep -E \'"state": ?"(done|failed|skipped|cancelled)"\'')
    return edgectl(machine, f"status {name}")["build"]


def set_memory_limit(machine, limit):
    machine.run(f"sed -i 's/^  memory_limit:.*/  memory_limit: {limit}/' {SETTINGS}")


def test_a_dry_run_and_a_run_without_root_change_nothing(machine):
    assert "useradd" in machine.run(f"{INSTALL} --dry-run", "member")
    assert "run it with sudo" in machine.attempt(INSTALL, "member").err
    machine.run("test ! -e /opt/edged; test ! -e /etc/edged; ! id edged")


def test_install_and_start(machine):
    assert "edged is running" in machine.run(INSTALL)
    machine.run("systemctl stop edged.socket edged.service")
    assert service(machine, "Result") == "success"
    machine.run("systemctl start edged")
    assert service(machine, "ActiveState") == "active"
    assert "There is no CUDA driver" in machine.run("journalctl --sync; journalctl --unit edged-gpu")
    pid = service(machine, "MainPID")
    assert machine.run(f"ps -o user=,supgrp= -p {pid}").split() == ["edged", "video,render,edged"]
    assert machine.run("stat -c '%a %G' /run/edged/edged.sock") == "660 edged"
    assert machine.run(f"journalctl --sync; journalctl --quiet SYSLOG_IDENTIFIER=edged PRIORITY=6 _PID={pid}")


def test_completion(machine):
    script = "source /usr/local/share/bash-completion/completions/edgectl; COMP_WORDS=(edgectl doc); COMP_CWORD=1"
    assert machine.run(f'{script}; _edgectl_completion edgectl; echo "${{COMPREPLY[@]}}"') == "doctor"


def test_a_member_loads_from_a_private_home(machine):
    assert machine.attempt("runuser -u edged -- cat /home/member/first.onnx").status != 0
    status = edgectl(machine, "load first.onnx --wait")
    assert (status["ready"], status["build"]["state"], status["build"]["built"]) == (True, "done", 1)
    assert_answers(machine, "first")


def test_a_non_member_is_refused_and_told_how_to_join(machine):
    refused = machine.attempt("edgectl unload first", "outsider")
    assert refused.status == 1
    assert "group" in refused.err
    doctor = machine.attempt("edgectl doctor", "outsider")
    assert doctor.status == 1
    assert "sudo usermod --append --groups edged outsider" in doctor.out


def test_doctor_finds_every_layer_of_the_governor_in_force(machine):
    layers = {each["topic"]: each["level"] for each in edgectl(machine, "doctor") if "governor" in each["topic"]}
    assert "governor: cgroup" in layers
    assert set(layers.values()) == {"ok"}


def test_a_scrape(machine):
    metrics = machine.run("curl --silent --fail http://127.0.0.1:9717/metrics", "outsider")
    assert 'edged_requests_total{backend="cpu",model="first"} 1.0' in metrics
    assert 'edged_builds_total{outcome="done"} 1.0' in metrics


def test_reload_applies_good_settings_and_keeps_them_over_bad_ones(machine):
    pid = service(machine, "MainPID")
    set_memory_limit(machine, "300MiB")
    machine.run("systemctl reload edged")
    set_memory_limit(machine, "plenty")
    assert machine.attempt("systemctl reload edged").status != 0
    assert "build.memory_limit is 'plenty'" in journal(machine)
    findings = {each["topic"]: each for each in json.loads(machine.attempt("edgectl doctor --json").out)}
    assert "300 MiB" in findings["governor: watchdog"]["detail"]
    assert findings["settings"]["level"] == "problem"
    assert (service(machine, "ActiveState"), service(machine, "MainPID")) == ("active", pid)
    set_memory_limit(machine, "300MiB")


def test_the_cgroup_kills_an_oversized_job_and_the_service_goes_on(machine):
    """The supervisor is frozen meanwhile, since its own watch on the job would race with the kernel."""
    machine.run("""
        mkdir -p /run/systemd/system/edged.service.d
        printf '[Service]\\nWatchdogSec=1h\\n' > /run/systemd/system/edged.service.d/patient.conf
        systemctl daemon-reload
        systemctl restart edged""")
    assert ended_build(machine, "first")["cached"] == 1
    pid = service(machine, "MainPID")
    outcome = machine.run(f"""
        runuser --login member --command 'edgectl load greedy.onnx' 2>&1 &
        until grep -qs onnx /proc/"$(cat {CGROUP}/job-*/cgroup.procs 2>/dev/null)"/maps; do sleep 0.1; done
        kill -STOP {pid}
        until grep -q '^oom_group_kill 1' {CGROUP}/memory.events; do sleep 0.5; done
        kill -CONT {pid}
        wait $! || echo "exit status $?"
    """)
    assert "its limit is 300 MiB" in outcome
    assert outcome.endswith("exit status 1")
    assert "Memory cgroup out of memory" in machine.run("dmesg")
    assert (service(machine, "ActiveState"), service(machine, "MainPID")) == ("active", pid)
    assert_answers(machine, "first")
    set_memory_limit(machine, "600MiB")
    machine.run("rm -r /run/systemd/system/edged.service.d; systemctl daemon-reload")


def test_a_client_starts_the_service_through_its_socket(machine):
    machine.run("systemctl stop edged.service")
    assert [status["name"] for status in edgectl(machine, "ps")] == ["first"]


def test_wrong_settings_stop_the_service_with_their_cause(machine):
    set_memory_limit(machine, "plenty")
    assert machine.attempt("systemctl restart edged").status != 0
    assert "build.memory_limit is 'plenty'" in machine.attempt("edgectl ps", "member").err
    machine.wait_until("systemctl is-failed edged")
    assert (service(machine, "ExecMainStatus"), service(machine, "NRestarts")) == ("78", "0")
    assert "build.memory_limit is 'plenty'" in service(machine, "StatusText")
    set_memory_limit(machine, "600MiB")
    assert_answers(machine, "first")


def test_the_watchdog_restarts_a_hung_daemon(machine):
    assert "Watchdog timeout" not in journal(machine)
    machine.run(f"kill -STOP {service(machine, 'MainPID')}")
    machine.wait_until("[ $(systemctl show --value -p NRestarts edged) = 1 ] && systemctl is-active edged")
    assert "Watchdog timeout" in journal(machine)
    assert_answers(machine, "first")


def test_a_power_cut_during_a_build(machine):
    assert edgectl(machine, "load second.onnx")["ready"]
    machine.run("rm /home/member/second.onnx; sync /home/member")
    machine.run("""until grep -rqs '"attempt":\\[' /var/lib/edged/notes; do sleep 0.1; done""")
    machine.cut_power()
    machine.boot()

    machine.wait_until("systemctl is-active edged")
    assert_answers(machine, "second")
    first, second = ended_build(machine, "first"), ended_build(machine, "second")
    assert (first["state"], first["built"], first["cached"]) == ("done", 0, 1)
    assert (second["state"], second["built"]) == ("done", 1)


def test_an_upgrade_keeps_models_and_edited_settings(machine):
    machine.run(f"sed -i 's/{__version__}/{__version__}.post1/' /srv/edged/edged/version.py; {INSTALL}")
    assert f'version="{__version__}.post1"' in machine.run("curl --silent http://127.0.0.1:9717/metrics")
    machine.run(f"grep 'memory_limit: 600MiB' {SETTINGS}")
    assert_answers(machine, "first")


def write(machine, path, text):
    machine.run(f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} > {path}")


def drop_in(machine, name, line):
    write(machine, f"/run/systemd/system/edged.service.d/{name}.conf", f"[Service]\n{line}\n")
    machine.run("systemctl daemon-reload")


def configure(machine, then, **settings):
    write(machine, SETTINGS, json.dumps(settings))
    machine.run(f"systemctl {then} edged")


def forget_everything(machine):
    machine.run("systemctl stop edged.socket edged.service; find /var/lib/edged -mindepth 1 -delete")


@pytest.fixture(scope="module")
def signing(booted):
    """The settings of a board that uploads. Only verified plans are shared, so it gets the simulated device.

    The device's folder is one that the unit may write to already, so the sandbox stays as it was installed.
    """
    variables = "PYTHONPATH=/srv/edged/tests/simulator/site:/srv/edged SIMULATED_DEVICE=/var/cache/edged/device"
    create = "from tests.simulator import simulated; simulated('/var/cache/edged/device').__enter__()"
    booted.run(f'runuser -u edged -- env {variables} python3 -c "{create}"')
    drop_in(booted, "device", f"Environment={variables}")
    public = booted.run("edgectl cache keygen --output /etc/edged/signing.key; chown edged /etc/edged/signing.key")
    forget_everything(booted)
    booted.run("systemctl start edged")
    return {"trusted_keys": [public], "signing_key": "/etc/edged/signing.key"}


def load_verified(machine):
    """Returns how many engines were built, and how many were found."""
    status = edgectl(machine, "load first.onnx --wait")
    assert (status["backend"], status["verified"], status["build"]["state"]) == ("tensorrt", "yes", "done"), status
    return status["build"]["built"], status["build"]["cached"]


def upload_outcome(machine):
    """That of the first attempt since the service started."""
    counted = "curl --silent http://127.0.0.1:9717/metrics | grep '^edged_remote_cache_uploads_total.* [1-9]'"
    machine.wait_until(counted)
    return machine.run(counted).split('"')[1]


def assert_a_new_board_fetches(machine, cache):
    forget_everything(machine)
    configure(machine, "start", cache=cache | {"signing_key": "off"})
    assert load_verified(machine) == (0, 1)
    assert 'lookups_total{outcome="fetched"} 1.0' in machine.run("curl --silent http://127.0.0.1:9717/metrics")
    assert machine.run("grep -c '^..violation' /var/cache/edged/device/events || true") == "0"


def test_sharing_through_nginx_as_the_manual_says(machine, signing):
    """The upload trusts cache.ca_file, and the fetch trusts the system's authorities."""
    manual = "".join(page.read_text() for page in CHECKOUT.glob("docs/**/fleet.md"))
    [server] = re.findall(r"```nginx\n(.*?)```", manual, re.DOTALL)
    token = machine.run("openssl rand -hex 20")
    write(machine, "/etc/nginx/conf.d/edged.conf", server.replace("YOUR_TOKEN", token))
    machine.run(f"""
        echo 127.0.0.1 cache.example.com >> /etc/hosts
        openssl req -x509 -newkey ed25519 -nodes -subj /CN=cache -addext subjectAltName=DNS:cache.example.com \\
            -out /etc/nginx/cache.pem -keyout /etc/nginx/cache.key
        install -d -o www-data /srv/edged-cache
        systemctl start nginx
        cp /etc/nginx/cache.pem /etc/edged/ca.pem
        echo {token} > /etc/edged/token; chown edged /etc/edged/token; chmod 600 /etc/edged/token""")
    cache = signing | {"remote": "https://cache.example.com:8443", "token_file": "/etc/edged/token"}
    configure(machine, "reload", cache=cache | {"ca_file": "/etc/edged/ca.pem"})
    assert load_verified(machine) == (1, 0)
    assert upload_outcome(machine) == "done"
    assert machine.run("stat -c %U /srv/edged-cache/records-1/*") == "www-data"

    machine.run("mv /etc/edged/ca.pem /usr/local/share/ca-certificates/cache.crt; update-ca-certificates")
    assert_a_new_board_fetches(machine, cache)
    assert token not in journal(machine)
    machine.run("systemctl stop nginx; rm -r /srv/edged-cache")


def test_sharing_through_a_folder_that_is_mounted_while_the_service_runs(machine, signing):
    forget_everything(machine)
    machine.run("systemctl start edged; mount --mkdir -t tmpfs -o mode=2770,gid=edged shared /srv/edged-cache")
    cache = signing | {"remote": "/srv/edged-cache"}
    configure(machine, "reload", cache=cache)
    assert load_verified(machine) == (1, 0)
    assert upload_outcome(machine) == "done"
    assert machine.run("find /srv/edged-cache -type f -printf '%m %g\\n' | sort -u") == "660 edged"
    assert_a_new_board_fetches(machine, cache)


def test_sharing_through_another_folder_needs_the_drop_in_that_the_log_names(machine, signing):
    machine.run("mount --mkdir -t tmpfs -o mode=2770,gid=edged shared /mnt/engines")
    configure(machine, "restart", cache=signing | {"remote": "/mnt/engines"})
    assert upload_outcome(machine) == "failed"
    assert re.search("/mnt/engines is read-only.*ReadWritePaths=", journal(machine))
    drop_in(machine, "folder", "ReadWritePaths=/mnt/engines")
    machine.run("systemctl restart edged")
    assert upload_outcome(machine) == "done"
    machine.run("ls /mnt/engines/records-1/*")


def test_the_listeners_of_the_extras_need_only_their_settings(machine):
    grpc, frigate = "/run/edged-grpc/grpc.sock", "/run/edged-frigate/detector"
    configure(machine, "reload", grpc={"listen": f"unix:{grpc}"}, frigate={"listen": f"ipc://{frigate}"})
    x = {"name": "x", "datatype": "FP32", "shape": [1, 8, 16, 16]}
    message = service_pb2.ModelInferRequest(model_name="first", inputs=[x], raw_input_contents=[bytes(8192)])
    framed = message.ByteSize().to_bytes(5, "big") + message.SerializeToString()
    call = (
        f"echo {framed.hex().upper()} | basenc --base16 -d | curl --silent --http2-prior-knowledge --data-binary @- "
        f"--unix-socket {grpc} -H 'content-type: application/grpc' -H 'te: trailers' "
        "http://localhost/inference.GRPCInferenceService/ModelInfer | basenc --base16 --wrap 0"
    )
    answer = service_pb2.ModelInferResponse.FromString(bytes.fromhex(machine.run(call, "member"))[5:])
    # The model has no biases, so zeros reach its Sigmoid.
    assert np.frombuffer(answer.raw_output_contents[0], np.float32).tolist() == [0.5] * 8 * 12 * 12
    for path in (grpc, frigate):
        connect = f"python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('{path}')\""
        machine.run(connect, "member")
        assert "Permission denied" in machine.attempt(connect, "outsider").err


def test_uninstall_keeps_the_models_and_a_purge_does_not(machine):
    machine.run("cp -a /opt/edged /srv/environment; /srv/edged/tools/install.sh --uninstall")
    assert machine.attempt("pgrep --uid edged").out == ""
    assert machine.run("find /opt /usr/local/bin /usr/local/share /etc/systemd /etc/udev -name '*edge*'") == ""
    machine.run(f"test -s {SETTINGS}; ls /var/lib/edged/models/*")
    machine.run("/srv/edged/tools/install.sh --uninstall --purge")
    machine.run("test ! -e /var/lib/edged; test ! -e /etc/edged; ! getent passwd edged && ! getent group edged")


def test_the_last_stage_of_the_image(machine):
    """Its commands, with no container around them."""
    machine.run("mv /srv/environment /opt/edged; ln -s /srv/edged /src")
    machine.run(dockerfile("RUN")[1])
    [variables], [user], [entry], [health] = map(dockerfile, ("ENV", "USER", "ENTRYPOINT", "HEALTHCHECK"))
    inside = f"setpriv --reuid {user} --regid {user} --init-groups env {variables}"
    assert machine.attempt(f"{inside} {shlex.join(health)}").status != 0
    machine.run(f"{inside} {shlex.join(entry)} >/tmp/log 2>&1 &")
    machine.wait_until(f"{inside} {shlex.join(health)}")
