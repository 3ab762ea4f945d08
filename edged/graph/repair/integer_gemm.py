"""Gemm of integers as MatMul, which has integer kernels, so that the values need not pass through floats."""

from __future__ import annotations

from onnx import NodeProto

from edged.graph.repair.editor import Change, Editor, padded
from edged.graph.repair.numbers import INTEGERS
from edged.graph.usage import attributes_of


def apply(node: NodeProto, edit: Editor) -> Change | None:
    settings, (a, b, c) = attributes_of(node), padded(node.input, 3)
    alpha, beta = settings.get("alpha", 1), settings.get("beta", 1)
    if (node.domain, node.op_type) != ("", "Gemm") or edit.element(a) not in INTEGERS or alpha % 1 or beta % 1:
        return None

    def scaled(name: str, factor: float) -> str:
        return name if factor == 1 else edit.op("Mul", name, edit.like(a, factor))

    operands = [
        edit.op("Transpose", name) if settings.get(flag) else name for name, flag in ((a, "transA"), (b, "transB"))
    ]
    product = edit.fresh("MatMul")
    edit.emit_as(node, "MatMul", operands, [product])
    terms = [scaled(product, alpha), *([scaled(c, beta)] if c else [])]
    edit.op("Add" if c else "Identity", *terms, out=node.output[0])
    return Change("integer-gemm", "replaced Gemm of integers by MatMul")
