"""The Gelu family in plain arithmetic, which every opset has and TensorRT fuses again."""

from __future__ import annotations

import math

from onnx import NodeProto

from edged.graph.repair.editor import Change, Editor, padded
from edged.graph.usage import attributes_of

# The first opset with a standard Gelu.
STANDARD_SINCE = 20


def apply(node: NodeProto, edit: Editor) -> Change:
    settings, inputs = attributes_of(node), list(node.input)
    if node.op_type == "GemmFastGelu":
        inputs[:2] = [edit.op("MatMul", *inputs[:2])]
    x, bias = padded(inputs, 2)
    if bias:
        x = edit.op("Add", x, bias)

    def times(name: str, factor: float) -> str:
        return edit.op("Mul", name, edit.like(x, factor))

    if node.op_type == "QuickGelu":
        alpha = settings.get("alpha", 1.702)
        curve, gate = "Sigmoid", edit.op("Sigmoid", x if alpha == 1 else times(x, alpha))
    else:
        if node.op_type.endswith("FastGelu") or settings.get("approximate") == "tanh":
            cubic = edit.op("Add", x, times(edit.op("Mul", edit.op("Mul", x, x), x), 0.044715))
            curve, step = "Tanh", edit.op("Tanh", times(cubic, math.sqrt(2 / math.pi)))
        else:
            curve, step = "Erf", edit.op("Erf", edit.op("Div", x, edit.like(x, math.sqrt(2))))
        gate = times(edit.op("Add", step, edit.like(x, 1)), 0.5)
    edit.emit_as(node, "Mul", [x, gate], node.output)
    return Change("expand-gelu", f"replaced {node.op_type} by {curve} and arithmetic")
