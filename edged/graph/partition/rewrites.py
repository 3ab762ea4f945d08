"""Equivalent forms of nodes, for a TensorRT that refuses the original. None is applied before such a refusal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from edged.graph.partition.editing import free_names, set_nodes
from edged.graph.partition.types import Values, sizes_of
from edged.plan import Repair


class Editor:
    def __init__(self, model: ModelProto, types: Values) -> None:
        self.model, self.types, self.names = model, types, free_names(model.graph)
        self.opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))

    def on_axis(self, op_type: str, source: str, target: str, axis: int, name: str) -> NodeProto:
        """A Squeeze or an Unsqueeze."""
        name = self.names.fresh(name)
        if self.opset < 13:
            return helper.make_node(op_type, [source], [target], name, axes=[axis])
        axes = numpy_helper.from_array(np.array([axis], np.int64), self.names.fresh(f"{name}/axes"))
        self.model.graph.initializer.append(axes)
        return helper.make_node(op_type, [source, axes.name], [target], name)


class Rule(NamedTuple):
    matches: Callable[[NodeProto, Values], bool]
    replacement: Callable[[NodeProto, Editor], list[NodeProto]]
    detail: str


def _is_1d_convolution(node: NodeProto, types: Values) -> bool:
    is_convolution = node.op_type in ("Conv", "ConvTranspose") and not node.domain
    return is_convolution and len(sizes_of(types.get(node.input[1])) or ()) == 3


def _lifted(node: NodeProto, editor: Editor) -> list[NodeProto]:
    signal, kernel, result = (editor.names.fresh(f"{node.name}/{role}_2d") for role in ("input", "kernel", "output"))
    nodes = [
        editor.on_axis("Unsqueeze", node.input[0], signal, 2, f"{node.name}/lift"),
        editor.on_axis("Unsqueeze", node.input[1], kernel, 2, f"{node.name}/lift_kernel"),
        node,
        editor.on_axis("Squeeze", result, node.output[0], 2, f"{node.name}/lower"),
    ]
    node.input[:2], node.output[0] = [signal, kernel], result
    for attribute in node.attribute:
        if attribute.name == "pads":
            attribute.ints[:] = [0, attribute.ints[0], 0, attribute.ints[1]]
        elif attribute.ints:
            attribute.ints.insert(0, int(attribute.name != "output_padding"))
    return nodes


RULES = {"lift-conv1d": Rule(_is_1d_convolution, _lifted, "1-D convolutions run as 2-D ones of height 1")}


def rules_for(nodes: Iterable[NodeProto], types: Values) -> list[str]:
    return sorted({name for node in nodes for name, rule in RULES.items() if rule.matches(node, types)})


def rewrite(model: ModelProto, types: Values, name: str) -> Repair:
    """Applies a rule to every node that it fits, since a fault seldom keeps to one."""
    rule, editor = RULES[name], Editor(model, types)
    nodes, changed = [], []
    for node in model.graph.node:
        if rule.matches(node, types):
            changed.append(node.name)
            nodes += rule.replacement(node, editor)
        else:
            nodes.append(node)
    set_nodes(model.graph, nodes)
    return Repair(name, changed, rule.detail)
