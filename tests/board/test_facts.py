import pytest

from edged.board.identity import Identity, jetpack_of, read_identity
from edged.board.libraries import find_libraries
from edged.board.telemetry import Telemetry, read_telemetry
from tests.support.boards import RELEASES, Board


@pytest.mark.parametrize("jetpack", RELEASES)
def test_identity(tmp_path, jetpack):
    release = Board(tmp_path, jetpack).release
    assert read_identity(tmp_path) == (release.l4t, jetpack, release.model)


@pytest.mark.parametrize(
    ("l4t", "jetpack"),
    [("32.7.6", "4"), ("35.1.0", "5.0"), ("36.4", "6.1"), ("36.4.7", "6.2"), ("36.5.0", "6.2"), ("38.4.0", "7.1"),
     ("39.2.1", "7.2"), ("40.1.0", None)],
)  # fmt: skip
def test_point_releases(l4t, jetpack):
    assert jetpack_of(l4t) == jetpack


def test_another_machine_has_no_facts(tmp_path):
    assert read_identity(tmp_path) == Identity(None, None, None)
    assert read_telemetry(tmp_path) == Telemetry(None, {}, None)


def test_telemetry(tmp_path):
    board = Board(tmp_path, "6.2")
    for device, name, load in [("15340000.vic", "vic", 1000), ("17000000.gpu", "gpu", 457)]:
        board.write(f"sys/class/devfreq/{device}/device/of_node/name", name + "\0")
        board.write(f"sys/class/devfreq/{device}/device/load", f"{load}\n")
    zones = [("cpu-thermal", "48250"), ("GPU-therm", "-5000"), ("cv0-thermal", "-256000"), ("cv1-thermal", "")]
    for number, (kind, reading) in enumerate(zones):
        board.write(f"sys/devices/virtual/thermal/thermal_zone{number}/type", kind + "\n")
        board.write(f"sys/devices/virtual/thermal/thermal_zone{number}/temp", reading + "\n")
    assert read_telemetry(tmp_path) == (0.457, {"cpu": 48.25, "gpu": -5.0}, (1, "25W"))


def test_a_power_mode_without_a_name(tmp_path):
    Board(tmp_path, "6.2").write("var/lib/nvpmodel/status", "pmode:0009 fmode:quiet")
    assert read_telemetry(tmp_path).power_mode == (9, "mode 9")


def test_libraries_by_their_metadata(tmp_path):
    for entry in [
        "a/onnxruntime_gpu-1.23.0.dist-info",
        "b/onnxruntime_gpu-1.19.2.dist-info",
        "b/PyYAML-5.4.1-py3.10.egg-info",
    ]:
        (tmp_path / entry).mkdir(parents=True)
    assert find_libraries([tmp_path / "a", tmp_path / "absent", tmp_path / "b"]) == {
        "onnxruntime-gpu": ("1.23.0", tmp_path / "a"),
        "pyyaml": ("5.4.1", tmp_path / "b"),
    }
