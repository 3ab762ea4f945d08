"""The activations that onnxruntime fuses into other nodes, and its own that never became standard."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import NodeProto

from edged.graph.repair.editor import Change, Editor
from edged.graph.usage import attributes_of

# Each activation's parameters, in the order of FusedConv's `activation_params`.
PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("", "HardSwish", "Identity", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("Affine", "HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}
# alpha * f(beta * x)
_SCALED = {"ParametricSoftplus": "Softplus", "ScaledTanh": "Tanh"}


def activate(edit: Editor, activation: str, source: str, out: str, settings: Mapping[str, float]) -> None:
    if activation in _SCALED:
        inner = edit.op(_SCALED[activation], edit.op("Mul", source, edit.like(source, settings.get("beta", 1))))
        edit.op("Mul", inner, edit.like(source, settings.get("alpha", 1)), out=out)
    elif activation == "Affine":
        scaled = edit.op("Mul", source, edit.like(source, settings.get("alpha", 1)))
        edit.op("Add", scaled, edit.like(source, settings.get("beta", 0)), out=out)
    elif activation == "HardSwish":
        edit.op("Mul", source, edit.op("HardSigmoid", source, alpha=1 / 6, beta=0.5), out=out)
    else:
        edit.ops(activation or "Identity", [source], [out], **settings)


def experimental(node: NodeProto, edit: Editor) -> Change:
    """Operators that early versions of ONNX tried out and dropped."""
    settings, source, out = attributes_of(node), node.input[0], node.output[0]
    if node.op_type == "ImageScaler":
        scaled = edit.op("Mul", source, edit.like(source, settings.get("scale", 1)))
        edit.op("Add", scaled, edit.like(source, [[[bias]] for bias in settings.get("bias", [0])]), out=out)
    elif node.op_type == "Scale":
        edit.op("Mul", source, edit.like(source, settings.get("scale", 1)), out=out)
    else:
        activate(edit, node.op_type, source, out, settings)
    return Change("experimental-operator", f"replaced {node.op_type} by standard arithmetic")
