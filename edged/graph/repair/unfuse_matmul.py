"""FusedMatMul is a MatMul with transposed operands and a scale."""

from __future__ import annotations

from onnx import NodeProto

from edged.graph.repair.editor import Change, Editor
from edged.graph.usage import attributes_of


def apply(node: NodeProto, edit: Editor) -> Change:
    settings = attributes_of(node)
    operands = [
        _arranged(name, bool(settings.get(f"transBatch{side}")), bool(settings.get(f"trans{side}")), edit)
        for side, name in zip("AB", node.input, strict=False)
    ]
    alpha = settings.get("alpha", 1)
    product = node.output[0] if alpha == 1 else edit.fresh("MatMul")
    edit.emit_as(node, "MatMul", operands, [product])
    if alpha != 1:
        edit.op("Mul", product, edit.like(product, alpha), out=node.output[0])
    return Change("unfuse-matmul", f"replaced {node.op_type} by MatMul, with its transposes and its scale")


def _arranged(name: str, batch_second: bool, transposed: bool, edit: Editor) -> str:
    """With `batch_second`, the rows come first and the batch axes after them."""
    rank = edit.rank(name)
    if not (batch_second or transposed) or (rank is not None and rank < 2):
        return name
    if rank is None:
        before, after = "i...j" if batch_second else "...ij", "...ji" if transposed else "...ij"
        return edit.op("Einsum", name, equation=f"{before}->{after}")
    order = [*range(1, rank - 1), 0, rank - 1] if batch_second else list(range(rank))
    return edit.op("Transpose", name, perm=[*order[:-2], order[-1], order[-2]] if transposed else order)
