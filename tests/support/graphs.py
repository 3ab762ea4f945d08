"""Terse builders of small models.

parse("(float[N,4] x) => (float[N,4] y) { t = Mul(x, w)  [act] y = Relu(t) }", w=seeded(4))
build([node("Relu", "x", "y")], {"x": "float[N,4]"}, {"y": "float[N,4]"})
"""

import re

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edged.graph.cpu import CpuSession
from edged.graph.walk import all_nodes


def seeded(*shape, seed=0, dtype=np.float32, scale=1.0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def node(operator, inputs, outputs, name=None, **attributes):
    """`operator` may have a domain. Names are lists, or separated by spaces. The name defaults to the first output."""
    domain, _, op_type = operator.rpartition(".")
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    name = outputs[0] if name is None else name
    return helper.make_node(op_type, inputs, outputs, name, domain=domain or None, **attributes)


def value(name, text):
    """`text` is "float[N,3,?]", "int64[]" for a scalar, or "float" for any rank."""
    kind, sizes = re.fullmatch(r"(\w+)(?:\[(.*)\])?", text).groups()
    shape = None if sizes is None else [_size(size.strip()) for size in sizes.split(",") if size]
    return helper.make_tensor_value_info(name, TensorProto.DataType.Value(kind.upper()), shape)


def _size(text):
    return None if text == "?" else int(text) if re.fullmatch(r"-?\d+", text) else text


def graph(nodes, inputs, outputs, weights=None):
    """Also serves as the body of an If, Loop or Scan."""
    ports = ([value(*item) for item in side.items()] for side in (inputs, outputs))
    return helper.make_graph(nodes, "graph", *ports, _initializers(weights or {}))


def build(nodes, inputs, outputs, weights=None, *, opset=17):
    return _model(graph(nodes, inputs, outputs, weights), opset)


def parse(text, *, opset=17, **weights):
    """A graph in ONNX's text syntax, from its signature on. Nodes without a [name] take their first output's."""
    parsed = onnx.parser.parse_graph(f"graph {text}")
    parsed.initializer.extend(_initializers(weights))
    for each in all_nodes(parsed):
        each.name = each.name or each.output[0]
    return _model(parsed, opset)


def _initializers(weights):
    return [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]


def _model(main, opset):
    domains = sorted({each.domain for each in all_nodes(main)} - {""})
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(
        main, opset_imports=imports, ir_version=max(8, helper.find_min_ir_version_for(imports[:1]))
    )


def save(model, path):
    path.write_bytes(model.SerializeToString())
    return path


def run(model, **inputs):
    """Outputs by name, from the CPU with no optimisation. `model` may be a path."""
    return CpuSession(model, optimize=False).run({name: np.asarray(array) for name, array in inputs.items()})
