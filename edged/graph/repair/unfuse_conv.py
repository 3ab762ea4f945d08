"""FusedConv is a Conv, an optional addition and an activation. CUDA takes it with Relu only, and TensorRT never."""

from __future__ import annotations

from onnx import NodeProto

from edged.graph.repair.activations import PARAMETERS, activate
from edged.graph.repair.editor import Change, Editor, padded
from edged.graph.repair.findings import refusal
from edged.graph.usage import attributes_of


def apply(node: NodeProto, edit: Editor) -> Change:
    settings = attributes_of(node)
    activation, values = settings.pop("activation", ""), settings.pop("activation_params", [])
    if activation not in PARAMETERS or len(values) < len(PARAMETERS[activation]):
        cause = f"has the activation {activation!r} with the parameters {values}, which has no known meaning"
        raise refusal(node, cause, "load the model as it was before onnxruntime optimised it")
    result, added = edit.fresh("Conv"), padded(node.input, 4)[3]
    edit.emit_as(
        node, "Conv", node.input[:3], [result], **{name: each for name, each in settings.items() if each != []}
    )
    if added:
        result = edit.op("Add", result, added)
    activate(edit, activation, result, node.output[0], dict(zip(PARAMETERS[activation], values, strict=False)))
    parts = filter(None, ("Conv", added and "Add", activation))
    return Change("unfuse-conv", f"replaced FusedConv by {', '.join(parts)}")
