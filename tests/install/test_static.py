"""The units, the Dockerfile and the shell scripts, judged by the programs made for that."""

import re
import subprocess
import sys

import pytest

from tests.support.checkout import CHECKOUT, output

SERVICE = (CHECKOUT / "systemd/edged.service").read_text()


def verify(folder, service):
    (folder / "edged.service").write_text(service.replace("=/opt/edged/", f"={sys.prefix}/"))
    (folder / "edged.socket").write_text((CHECKOUT / "systemd/edged.socket").read_text())
    # Without this option, a misspelt key is reported but the status is 0.
    words = ["systemd-analyze", "verify", "--recursive-errors=no", folder / "edged.service", folder / "edged.socket"]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.external
def test_systemd_accepts_the_units(tmp_path):
    done = verify(tmp_path, SERVICE)
    assert done.returncode == 0, done.stderr
    assert verify(tmp_path, SERVICE.replace("WatchdogSec", "WatchDogSec")).returncode != 0


@pytest.mark.external
def test_the_service_is_exposed_no_more_than_2_5_of_10():
    output("systemd-analyze", "security", "--offline=true", "--threshold=25", CHECKOUT / "systemd/edged.service")


def test_no_hardening_cuts_off_the_gpu_or_the_governor():
    harmful = {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "PrivateUsers", "DynamicUser"}
    harmful |= {"ProtectControlGroups", "ProcSubset", "MemoryDenyWriteExecute", "LimitAS"}
    keys = set(re.findall(r"^(\w+)=", SERVICE, re.MULTILINE))
    assert "Delegate" in keys
    assert not keys & harmful


@pytest.mark.external
def test_hadolint():
    output("hadolint", CHECKOUT / "Dockerfile.l4t")


@pytest.mark.external
def test_shellcheck():
    output("shellcheck", "--external-sources", *output("git", "ls-files", "*.sh", cwd=CHECKOUT).split(), cwd=CHECKOUT)
