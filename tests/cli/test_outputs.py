import json

import numpy as np
import pytest

from edged.cli.outputs import report_outputs, summarise
from edged.client.client import Outputs
from tests.support.graphs import seeded
from tests.support.reports import AWKWARD, AWKWARD_SHOWN

EVERY_KIND = {
    "logits": np.array([[0, 9, -1, 3, 4, 5, 8]], np.float32),
    "broken": np.array([1, np.nan, np.inf], np.float16),
    "count": np.array(2**62 + 1),
    "flags": np.array([True, False]),
    "boxes": np.zeros((0, 4), np.float32),
    "labels": np.array(["cat", "née"], object),
    "pieces": [np.array([1]), np.array([2, 3])],
    "by_label": [{"cat": 0.75}],
}


def answer(values):
    outputs = Outputs(values)
    outputs.backend, outputs.backend_reason = "cpu", "no GPU"
    return outputs


def test_every_kind_of_output_has_a_readable_summary(capsys):
    report_outputs(answer(EVERY_KIND), None, as_json=False)
    assert capsys.readouterr().out.splitlines() == [
        "logits: float32[1, 7]",
        "  values  0, 9, -1, 3, 4, 5, ...",
        "  range   -1 to 9, mean 4",
        "  top     class 1 (9), 6 (8), 5 (5), 4 (4), 3 (3)",
        "broken: float16[3]",
        "  values  1, nan, inf",
        "  warning 2 values NaN or infinite",
        "count: int64[]",
        "  values  4611686018427387905",
        "flags: bool[2]",
        "  values  True, False",
        "boxes: float32[0, 4]",
        "  values  none",
        "labels: string[2]",
        "  values  'cat', 'née'",
        "pieces: a sequence of 2 tensors",
        "  0: int64[1]",
        "    values  1",
        "  1: int64[2]",
        "    values  2, 3",
        'by_label: [{"cat": 0.75}]',
        "answered on cpu: no GPU",
    ]


def test_every_kind_of_output_is_saved_and_is_strict_json(capsys, tmp_path):
    report_outputs(answer(EVERY_KIND), tmp_path / "out.npz", as_json=True)
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert printed["backend"] == "cpu"
    assert printed["outputs"]["logits"]["top"][0] == {"class": 1, "score": 9}
    assert printed["outputs"]["broken"]["first"] == [1, None, None]
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_array_equal(saved["logits"], EVERY_KIND["logits"])
        assert (saved["labels"].tolist(), saved["pieces.1"].tolist()) == (["cat", "née"], [2, 3])
        assert json.loads(saved["by_label"].item()) == EVERY_KIND["by_label"]


@pytest.mark.parametrize(
    ("name", "array", "alone", "ranked"),
    [
        ("y", np.array([[0.2, 0.8], [0.9, 0.1]]), False, True),
        ("y", seeded(1, 1000, 1, 1), True, True),
        ("scores", seeded(1, 37), True, True),
        ("scores", seeded(1, 100), False, False),
        ("embedding", seeded(1, 384), True, False),
        ("logits", seeded(1, 49, 32), True, False),
        ("probability", np.array([[1.0]]), True, False),
        ("class", np.array([[1, 2]]), True, False),
    ],
)
def test_classes_are_ranked_only_where_they_seem_to_be_classes(name, array, alone, ranked):
    best = [entry["class"] for entry in summarise(name, array, alone=alone).get("top", [])]
    assert best[:1] == ([array[0].argmax()] if ranked else [])


def test_names_and_strings_stay_text(capsys):
    report_outputs(answer({AWKWARD: np.array([AWKWARD], object), "map": {AWKWARD: 1}}), None, as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"{AWKWARD_SHOWN}: string[1]"
    assert [line.isprintable() for line in lines] == [True] * 4
