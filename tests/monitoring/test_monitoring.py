"""The metrics, and the files in config/ and docs/ that speak of them."""

import contextlib
import json
import re
import subprocess
import urllib.parse
import urllib.request

import msgspec
import numpy as np
import pytest
import yaml

from edged import EdgedError
from edged.daemon.metrics import Metrics
from edged.schema.status import ModelStatus, Traffic
from tests.support import graphs
from tests.support.checkout import CHECKOUT, output
from tests.support.daemon import Daemon, free_port, wait_until
from tests.support.reports import status

DASHBOARD = json.loads((CHECKOUT / "config/grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
RULES = yaml.safe_load((CHECKOUT / "config/alerts.yml").read_text())["groups"][0]["rules"]
# These have samples only on a Jetson.
NEED_A_BOARD = re.compile("gpu_load|temperature")
# Metrics that an operator has no use for on the dashboard. There are none today.
ON_NO_PANEL = set()


def exported():
    return dict(re.findall(r"^# TYPE (\w+) (\w+)", Metrics().render([], 0).decode(), re.MULTILINE))


def documented():
    rows = re.findall(r"^\| `(edged_\w+)` \| (\w+) \|(.*?)\|", (CHECKOUT / "docs/metrics.md").read_text(), re.MULTILINE)
    return {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}


def test_the_manual_lists_every_metric_with_its_type():
    assert {name: kind for name, (kind, _) in documented().items()} == exported()


def test_the_shares_of_recent_requests_appear_with_the_first_request():
    models = [status(name="unused"), status(name="used", traffic=Traffic(on_tensorrt=0, in_profile=0.25))]
    scrape = Metrics().render(msgspec.convert(models, list[ModelStatus]), 0).decode()
    assert re.findall(r"^edged_model_(\w+)_request_ratio(.*)", scrape, re.MULTILINE) == [
        ("tensorrt", '{model="used"} 0.0'),
        ("in_profile", '{model="used"} 0.25'),
    ]


def test_every_query_names_only_metrics_that_exist():
    parts = {"histogram": ["_bucket", "_sum", "_count"]}
    series = {name + part for name, kind in exported().items() for part in parts.get(kind, [""])} | {"up"}
    variables = [variable for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    for query in [each["expr"] for each in TARGETS + RULES] + [variable["query"] for variable in variables]:
        named = set(re.findall(r"\b(?:edged_\w+|up)\b", query))
        assert named
        assert named <= series, query


def test_every_metric_is_on_a_panel():
    shown = re.findall(r"\b(edged_\w+?)(?:_bucket|_sum|_count)?\b", " ".join(target["expr"] for target in TARGETS))
    assert set(exported()) - set(shown) == ON_NO_PANEL


def test_the_choice_of_boards_and_models_applies_to_every_panel():
    labels = {name: names for name, (_, names) in documented().items()}
    for target in TARGETS:
        for name, selector in re.findall(r"\b(edged_\w+?)(?:_bucket|_sum|_count)?\b({.*?})?", target["expr"]):
            assert ("$instance" in selector, "$model" in selector) == (True, "model" in labels[name]), target["expr"]


def test_every_alert_has_a_unit_test():
    tested = re.findall(r'alertname="(\w+)"', (CHECKOUT / "tests/monitoring/alerts_test.yml").read_text())
    assert tested == [rule["alert"] for rule in RULES]


@pytest.mark.external
def test_the_alerts_fire_when_they_should():
    output("promtool", "check", "config", CHECKOUT / "config/prometheus.yml")
    output("promtool", "test", "rules", CHECKOUT / "tests/monitoring/alerts_test.yml")


@pytest.fixture(scope="module")
def busy_daemon(tmp_path_factory):
    """It has built a model, answered a request and failed one."""
    folder = tmp_path_factory.mktemp("busy")
    model = graphs.parse("(float[4] x, int64[1] i) => (float[1] y) { r = Relu(x)  y = Gather(r, i) }")
    with Daemon(folder, {"metrics.listen": f"127.0.0.1:{free_port()}", "runtime.memory_limit": "2GiB"}) as daemon:
        daemon.client.load(graphs.save(model, folder / "m.onnx"), name="m", wait=True)
        daemon.client.infer("m", {"x": np.ones(4, np.float32), "i": np.int64([0])})
        with pytest.raises(EdgedError):
            daemon.client.infer("m", {"x": np.ones(4, np.float32), "i": np.int64([9])})
        yield daemon


@pytest.mark.external
def test_the_live_metrics_follow_the_conventions(busy_daemon):
    output("promtool", "check", "metrics", input=busy_daemon.http("GET", "/metrics")[1].decode())


@pytest.fixture
def ask_prometheus(busy_daemon, tmp_path):
    """A real one, with the example's settings."""
    settings = (CHECKOUT / "config/prometheus.yml").read_text().replace("15s", "1s")
    settings = settings.replace("127.0.0.1:9717", busy_daemon.settings["metrics.listen"])
    (tmp_path / "prometheus.yml").write_text(settings.replace("alerts.yml", str(CHECKOUT / "config/alerts.yml")))
    address, direct = f"127.0.0.1:{free_port()}", urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(query):
        with direct.open(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}") as answer:
            return json.load(answer)["data"]["result"]

    def has_scraped_twice():
        with contextlib.suppress(OSError):
            return ask("rate(edged_requests_total[1m])")

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *options], cwd=tmp_path) as process:
        try:
            wait_until(has_scraped_twice, "two scrapes")
            yield ask
        finally:
            process.kill()


@pytest.mark.external
def test_a_real_prometheus_scrapes_and_answers_the_dashboard(ask_prometheus):
    assert [sample["value"][1] for sample in ask_prometheus('sum(edged_requests_total{job="edged"})')] == ["2"]

    for target in TARGETS:
        query = re.sub(r"\$(instance|model)", ".*", target["expr"]).replace("$__rate_interval", "1m")
        samples = ask_prometheus(query)
        assert samples or NEED_A_BOARD.search(query), query
        for sample in samples:
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(sample["metric"]), query

    for name, (kind, labels) in documented().items():
        samples = ask_prometheus(name + "_count" * (kind == "histogram"))
        assert samples or NEED_A_BOARD.search(name), name
        assert all(set(sample["metric"]) - {"__name__", "job", "instance"} == labels for sample in samples), name
