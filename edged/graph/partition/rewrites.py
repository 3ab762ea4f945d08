"""Equivalent forms of nodes, for a TensorRT that refuses the original. None is applied before such a refusal."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from edged.graph.partition.editing import free_names, set_nodes
from edged.graph.partition.flow import Flow
from edged.graph.partition.types import Values, sizes_of
from edged.graph.repair.functions import by_definition
from edged.graph.repair.schemas import fits
from edged.graph.usage import attributes_of
from edged.graph.walk import all_nodes
from edged.graph.weights import to_array
from edged.plan import Repair

# Layers that ONNX defines by plain arithmetic, and that one TensorRT or another lacks, wholly or in some form.
_COMPOSITE = (
    *("Attention", "RotaryEmbedding", "LayerNormalization", "RMSNormalization", "GroupNormalization"),
    *("MeanVarianceNormalization", "Gelu", "Mish", "Swish", "HardSwish", "Celu", "CenterCropPad"),
)


class Editor:
    """Makes nodes and constants for a graph without changing it."""

    def __init__(self, flow: Flow, types: Values) -> None:
        self.flow, self.types, self.names = flow, types, free_names(flow.model.graph)
        self.constants: list[TensorProto] = []

    def integers(self, stem: str, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.array(values, np.int64), self.names.fresh(stem)))
        return self.constants[-1].name

    def on_axis(self, op_type: str, source: str, target: str, axis: int, name: str) -> NodeProto:
        """A Squeeze or an Unsqueeze."""
        name = self.names.fresh(name)
        if self.flow.opset < 13:
            return helper.make_node(op_type, [source], [target], name, axes=[axis])
        return helper.make_node(op_type, [source, self.integers(f"{name}/axes", [axis])], [target], name)

    def source(self, name: str) -> NodeProto:
        return self.flow.nodes[self.flow.producer[name]] if name in self.flow.producer else NodeProto()

    def value(self, name: str) -> Any:
        return to_array(self.flow.constants[name]).tolist() if name in self.flow.constants else None


class Rule(NamedTuple):
    operators: tuple[str, ...]
    # The nodes that take the place of one, or None where the rule does not fit it.
    replacement: Callable[[NodeProto, Editor], list[NodeProto] | None]
    detail: str
    # It cannot make an engine slower or less exact, so it is worth a try before the guilty node is known.
    harmless: bool = False


def _lifted(node: NodeProto, editor: Editor) -> list[NodeProto] | None:
    if len(sizes_of(editor.types.get(node.input[1])) or ()) != 3:
        return None
    signal, kernel, result = (editor.names.fresh(f"{node.name}/{role}_2d") for role in ("input", "kernel", "output"))
    settings = attributes_of(node)
    for name, sizes in settings.items():
        if isinstance(sizes, list):
            settings[name] = [0, sizes[0], 0, sizes[1]] if name == "pads" else [int(name != "output_padding"), *sizes]
    return [
        editor.on_axis("Unsqueeze", node.input[0], signal, 2, f"{node.name}/lift"),
        editor.on_axis("Unsqueeze", node.input[1], kernel, 2, f"{node.name}/lift_kernel"),
        helper.make_node(node.op_type, [signal, kernel, *node.input[2:]], [result], node.name, **settings),
        editor.on_axis("Squeeze", result, node.output[0], 2, f"{node.name}/lower"),
    ]


def _expanded(node: NodeProto, editor: Editor) -> list[NodeProto] | None:
    types = {name: editor.types[name].type for name in node.input if name in editor.types}
    graph = by_definition(node, editor.flow.opset, types, editor.names.fresh)
    if graph is None or not all(fits(inner, editor.flow.opset) for inner in all_nodes(graph)):
        return None
    for inner in all_nodes(graph):
        inner.name = editor.names.fresh(f"{node.name}/{inner.op_type}")
    return list(graph.node)


def _without_sequence(node: NodeProto, editor: Editor) -> list[NodeProto] | None:
    source, make = (
        editor.source(node.input[0]),
        functools.partial(helper.make_node, outputs=node.output, name=node.name),
    )
    if node.op_type == "ConcatFromSequence":
        settings, parts = attributes_of(node), _elements(source, editor)
        if not parts or not settings.get("new_axis"):
            return [make("Concat", parts, axis=settings["axis"])] if parts else None
        stacked = [editor.names.fresh(f"{node.name}/part") for _ in parts]
        steps = zip(parts, stacked, strict=True)
        lifts = [editor.on_axis("Unsqueeze", *step, settings["axis"], f"{node.name}/stack") for step in steps]
        return [*lifts, make("Concat", stacked, axis=settings["axis"])]
    place = editor.value(node.input[1])
    if not isinstance(place, int):
        return None
    if parts := _elements(source, editor):
        return [make("Identity", [parts[place]])] if -len(parts) <= place < len(parts) else None
    if source.op_type != "SplitToSequence":
        return None
    settings = {"axis": 0, "keepdims": 1} | attributes_of(source)
    if not any(source.input[1:]):
        index = editor.integers(f"{node.name}/index", [place] if settings["keepdims"] else place)
        return [make("Gather", [source.input[0], index], axis=settings["axis"])]
    sizes = editor.value(source.input[1])
    if isinstance(sizes, list) and -len(sizes) <= place < len(sizes):
        start, size = sum(sizes[:place]), sizes[place]
    elif isinstance(sizes, int) and place >= 0 and settings["keepdims"]:
        start, size = place * sizes, sizes
    else:
        return None
    limits = (editor.integers(f"{node.name}/limit", [value]) for value in (start, start + size, settings["axis"]))
    return [make("Slice", [source.input[0], *limits])]


def _elements(source: NodeProto, editor: Editor) -> list[str] | None:
    """Of a sequence that was made by listing or appending them."""
    appended: list[str] = []
    while source.op_type == "SequenceInsert" and not any(source.input[2:]):
        appended.append(source.input[1])
        source = editor.source(source.input[0])
    return [*source.input, *appended[::-1]] if source.op_type in ("SequenceConstruct", "SequenceEmpty") else None


RULES = {
    "lift-conv1d": Rule(("Conv", "ConvTranspose"), _lifted, "1-D convolutions run as 2-D ones of height 1", True),
    "unpack-sequences": Rule(
        ("SequenceAt", "ConcatFromSequence"), _without_sequence, "tensors are taken directly, and not from a sequence"
    ),
    **{f"expand-{op}": Rule((op,), _expanded, f"{op} runs as the arithmetic that defines it") for op in _COMPOSITE},
}


def rules_for(flow: Flow, types: Values, nodes: Iterable[int], *, on_suspicion: bool = False) -> list[str]:
    """The rules that would change one of these nodes."""
    chosen = [flow.nodes[index] for index in nodes]
    rules = {name: rule for name, rule in RULES.items() if rule.harmless or not on_suspicion}
    candidates = {name: [node for node in chosen if _concerns(rule, node)] for name, rule in rules.items()}
    if not any(candidates.values()):
        return []
    editor = Editor(flow, types)
    return [name for name, found in candidates.items() if any(RULES[name].replacement(node, editor) for node in found)]


def rewrite(flow: Flow, types: Values, name: str) -> Repair:
    """Edits the flow's model at every node that the rule fits, since a fault seldom keeps to one."""
    rule, editor = RULES[name], Editor(flow, types)
    replacements = {node.name: rule.replacement(node, editor) for node in flow.nodes if _concerns(rule, node)}
    flow.model.graph.initializer.extend(editor.constants)
    set_nodes(flow.model.graph, (new for node in flow.nodes for new in replacements.get(node.name) or [node]))
    return Repair(name, [name for name, nodes in replacements.items() if nodes], rule.detail)


def _concerns(rule: Rule, node: NodeProto) -> bool:
    return node.op_type in rule.operators and not node.domain
