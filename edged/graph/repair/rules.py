"""The rules, in the order in which they apply."""

from __future__ import annotations

from onnx import ModelProto

from edged.graph.repair import names, open_sizes, order, sparse, weight_inputs
from edged.graph.repair.findings import merged
from edged.plan import Repair
from edged.tasks import GraphLimits


def repair_structure(model: ModelProto, limits: GraphLimits) -> list[Repair]:
    """Changes `model` in place, and none of its arithmetic. Afterwards it is sorted, and every name is unique."""
    rules = (sparse, names, weight_inputs, order, open_sizes)
    return merged(repair for rule in rules for repair in rule.repair(model))
