import copy

from edged.graph.partition.digest import Digests
from edged.graph.weights import open_model, save_model
from tests.support.graphs import parse, seeded

WEIGHTS = seeded(32, 32)


def model(call="Sub(a, x)", weights=WEIGHTS):
    return parse(f"(float[1,32] x) => (float[1,32] y) {{ a = MatMul(x, w)  y = {call} }}", w=weights)


def test_where_the_weights_are_stored_makes_no_difference(tmp_path):
    digests = {Digests().of(model())}
    for name in ("one.onnx", "two.onnx"):
        save_model(model(), tmp_path / name)
        digests.add(Digests().of(open_model(tmp_path / name)))
    assert len(digests) == 1


def test_one_weight_one_edge_or_one_operator_does():
    other = copy.copy(WEIGHTS)
    other[-1, -1] += 1
    models = [model(), model(weights=other), model("Sub(x, a)"), model("Add(a, x)")]
    assert len(set(map(Digests().of, models))) == len(models)
