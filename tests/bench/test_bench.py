"""The benchmark must be able to fail: on a wrong answer, and on a missed target."""

from xml.etree import ElementTree

import pytest

from tools.bench import chart, client, report, ways, workloads
from tools.bench.race import Score, score
from tools.bench.results import EDGED, IN_PROCESS, Results, time_text
from tools.bench.servers import TRITON


@pytest.mark.parametrize("name", workloads.SYNTHETIC)
def test_a_stale_answer_is_caught(tmp_path, monkeypatch, name):
    def stale(target):
        inputs, ask = ways.WAYS["session.run"](target)
        first = ask()
        return inputs, lambda: first

    monkeypatch.setitem(ways.WAYS, "stale", stale)
    workloads.write(tmp_path / name, name)
    target = str(tmp_path / name / "model.onnx"), name, str(tmp_path / name)
    assert all(client.connect("session.run", *target)() > 0 for _ in range(3))
    with pytest.raises(SystemExit, match="wrong answer"):
        client.connect("stale", *target)()


def test_concurrent_clients_share_their_elapsed_time():
    turn = [{"latencies": [1] * 60, "start": 10, "end": 12}, {"latencies": [2] * 39 + [9], "start": 11, "end": 14}]
    assert score([turn, turn]) == Score(p50=1, p99=9, per_second=25, requests=200)


def test_the_report_tells_met_from_missed_and_not_run():
    def scores(**p50s):
        return {way: Score(micros / 1e6, micros / 1e6, 1, 1) for way, micros in p50s.items()}

    tiny = {IN_PROCESS: scores(**{"session.run": 10}), EDGED: scores(bind=56, infer=70), TRITON: scores(a=900, b=490)}
    results = Results("make bench", "a board", latency={"tiny": tiny})
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.markdown(results).splitlines()]
    assert ["`bind`, tiny: p50 over in-process", "at most 5.5x", "5.60x", "**missed**"] in rows
    assert ["`infer`, tiny: Triton's best p50 over edged's", "at least 6x", "7.00x", "met"] in rows
    assert ["`bind`, echo: p50 over in-process", "at most 1.5x", "", "not run"] in rows
    bars = [
        float(shape.get("width"))
        for shape in ElementTree.fromstring(chart.svg(results.latency))
        if shape.get("height") == "14"
    ]
    assert [bar / max(bars) * 900 for bar in bars] == pytest.approx([10, 56, 70, 900, 490], abs=0.2)


def test_times_have_three_digits():
    texts = [time_text(seconds) for seconds in (8e-6, 123.4e-6, 999.9e-6, 0.0125, 2)]
    assert texts == ["8.00 µs", "123 µs", "1000 µs", "12.5 ms", "2.00 s"]
