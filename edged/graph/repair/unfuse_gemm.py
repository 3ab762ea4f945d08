"""FusedGemm is a Gemm and an activation."""

from __future__ import annotations

from onnx import NodeProto

from edged.graph.repair.activations import PARAMETERS, activate
from edged.graph.repair.editor import Change, Editor
from edged.graph.repair.findings import refusal
from edged.graph.usage import attributes_of


def apply(node: NodeProto, edit: Editor) -> Change:
    settings = attributes_of(node)
    activation = settings.get("activation", "")
    if activation not in PARAMETERS:
        cause = f"has the activation {activation!r}, which has no known meaning"
        raise refusal(node, cause, "load the model as it was before onnxruntime optimised it")
    product = edit.fresh("Gemm")
    own = {name: value for name, value in settings.items() if not name.startswith("activation")}
    edit.emit_as(node, "Gemm", node.input, [product], **own)
    given = {name: settings[key] for name in PARAMETERS[activation] if (key := f"activation_{name}") in settings}
    activate(edit, activation, product, node.output[0], given)
    return Change("unfuse-gemm", f"replaced FusedGemm by {', '.join(filter(None, ('Gemm', activation)))}")
