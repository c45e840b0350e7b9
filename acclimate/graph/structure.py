"""A network as a list of ONNX nodes and named arrays: easy to edit, and free of torch."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]

# The newest operator set that TensorRT 10.3 parses.
OPSET = 20
_IR_VERSION = 9


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def name(self) -> str:
        return f"{self.op}:{self.output}"


@dataclass(frozen=True)
class Port:
    """An input or output of a graph. The shape leaves out the batch, which is always dynamic."""

    name: str
    dtype: str
    shape: tuple[int, ...] = ()


@dataclass
class Graph:
    input: Port
    outputs: list[Port]
    nodes: list[Node]  # in execution order
    constants: dict[str, Array]
    rows: Port | None = None  # a second input: see rows.py

    @property
    def inputs(self) -> list[Port]:
        return [self.input, self.rows] if self.rows else [self.input]

    def copy(self) -> "Graph":
        outputs, nodes = list(self.outputs), list(self.nodes)
        return Graph(self.input, outputs, nodes, dict(self.constants), self.rows)

    def with_constants(self, values: Mapping[str, Array]) -> "Graph":
        """With new values for some constants, cast to the types that those have."""
        cast = {n: v.astype(self.constants[n].dtype, copy=False) for n, v in values.items()}
        return replace(self, constants=self.constants | cast)

    def add(self, op: str, inputs: Iterable[str], output: str, **attributes: Any) -> str:
        self.nodes.append(Node(op, tuple(inputs), (output,), attributes))
        return output

    def constant(self, name: str, value: Array) -> str:
        self.constants[name] = value
        return name

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    def consumers(self) -> defaultdict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                consumers[name].append(node)
        return consumers

    def upstream(self, names: Iterable[str]) -> list[Node]:
        """The nodes that it takes to compute `names`."""
        needed, nodes = set(names), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return nodes[::-1]

    def trimmed(self) -> "Graph":
        """Without the nodes and constants that no output depends on."""
        nodes = self.upstream(port.name for port in self.outputs)
        used = {name for node in nodes for name in node.inputs}
        constants = {name: value for name, value in self.constants.items() if name in used}
        return replace(self, nodes=nodes, constants=constants)

    def renamed(self, names: Mapping[str, str]) -> "Graph":
        def rename(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in old)

        def rename_port(port: Port) -> Port:
            return replace(port, name=names.get(port.name, port.name))

        return Graph(
            rename_port(self.input),
            [rename_port(port) for port in self.outputs],
            [replace(n, inputs=rename(n.inputs), outputs=rename(n.outputs)) for n in self.nodes],
            dict(zip(rename(self.constants), self.constants.values(), strict=True)),
            self.rows,
        )

    def cut_points(self) -> list[int]:
        """Indices of the nodes whose output is all that later nodes need from the frames."""
        last_use = {name: index for index, node in enumerate(self.nodes) for name in node.inputs}
        alive, cuts = {self.input.name}, []
        for index, node in enumerate(self.nodes):
            reads_frames = node.op != "Shape" and alive.intersection(node.inputs)
            if reads_frames:
                alive.update(node.outputs)
            alive = {name for name in alive if last_use.get(name, -1) > index}
            if alive == {node.output}:
                cuts.append(index)
        return cuts

    def to_onnx(self, external: Collection[str] = ()) -> onnx.ModelProto:
        """The constants named in `external` keep their name, type and shape but not their data."""
        initializers = [
            _placeholder(name, value) if name in external else numpy_helper.from_array(value, name)
            for name, value in self.constants.items()
        ]
        nodes = [_node_proto(node) for node in self.nodes]
        graph = helper.make_graph(
            nodes,
            "acclimate",
            [_value_info(port) for port in self.inputs],
            [_value_info(port) for port in self.outputs],
            initializers,
        )
        domains = sorted({"", *(node.domain for node in nodes)})
        opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    @classmethod
    def from_onnx(cls, model: onnx.ModelProto, external: Mapping[str, Array]) -> "Graph":
        """Data missing from the file comes from `external`, never from a path that it names."""
        constants = {}
        for tensor in model.graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                value = external[tensor.name].reshape(tensor.dims).astype(dtype, copy=False)
            else:
                value = numpy_helper.to_array(tensor)
            constants[tensor.name] = value
        nodes = [
            Node(
                ".".join(filter(None, [node.domain, node.op_type])),
                tuple(node.input),
                tuple(node.output),
                {attribute.name: _attribute_value(attribute) for attribute in node.attribute},
            )
            for node in model.graph.node
        ]
        outputs = [_port(value) for value in model.graph.output]
        frames, *rows = map(_port, model.graph.input)
        return cls(frames, outputs, nodes, constants, *rows[:1])


def onnx_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _node_proto(node: Node) -> onnx.NodeProto:
    domain, _, op = node.op.rpartition(".")
    return helper.make_node(
        op, node.inputs, node.outputs, node.name, domain=domain or None, **node.attributes
    )


def _placeholder(name: str, value: Array) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=value.shape, data_type=onnx_type(value.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="supplied-at-load")
    return tensor


def _value_info(port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, onnx_type(port.dtype), ["batch", *port.shape])


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value for dim in tensor.shape.dim[1:])
    return Port(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape)


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
