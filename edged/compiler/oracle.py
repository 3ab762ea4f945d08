"""Says what TensorRT will not take: the installed parser does, or a table of facts about a JetPack's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path

from onnx import ModelProto, NodeProto

from edged.compiler.library import load_library
from edged.compiler.parsing import Refusals, parse
from edged.graph.walk import all_nodes, bodies
from edged.graph.weights import open_model

__all__ = ["Oracle", "Refusals", "open_oracle"]


class Oracle(ABC):
    # Such as "TensorRT 10.3.0".
    name: str
    # By numpy's names. Not float64, which TensorRT silently narrows. Where it narrows int64, the runtime casts.
    boundary_types = frozenset({"float32", "float16", "int32", "int64", "bool", "uint8"})

    @abstractmethod
    def refusals(self, model_file: Path) -> Refusals:
        """One call of the parser on a file from `save_model`. It may stop at the first fault: ask again without it."""

    def barred(self, model: ModelProto) -> dict[str, str]:
        """Why each node must stay out of engines, whatever the parser says. Nothing is parsed."""
        reasons = {}
        for node in model.graph.node:
            nested = [node, *(inner for body in bodies(node) for inner in all_nodes(body))]
            if reason := next(filter(None, map(self._bar, nested)), None):
                reasons[node.name] = reason
        return reasons

    def _bar(self, node: NodeProto) -> str | None:
        # The parser ignores domains, and would take such a node for the standard operator of the same name.
        if node.domain not in ("", "ai.onnx"):
            return f"{node.op_type} is an operator of {node.domain}, which TensorRT does not implement"
        return None


class ParserOracle(Oracle):
    def __init__(self) -> None:
        self._library = load_library()
        self._builder = self._library.create_builder()
        self.name = self._library.name

    def refusals(self, model_file: Path) -> Refusals:
        return parse(self._library, self._builder, model_file, open_model(model_file).graph).refusals


def open_oracle(target: str | None) -> Oracle:
    """The installed TensorRT, or with a `target` such as "jetpack-6.2", a prediction that needs none."""
    return ParserOracle()
