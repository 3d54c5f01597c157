"""Rounds an ONNX graph's matrices to int8, with standard operators only.

ONNX Runtime's own quantizer gives a whole batch one scale, so that a row's answer follows its neighbours.
Here each token has its own.
"""

from typing import Any

import numpy as np
from onnxscript import ir

from hfrecipes.export.base import INT8_STEPS, INT8_WEIGHT_STEPS


def quantize(model: ir.Model) -> None:
    """In place."""
    writer = _Writer(model.graph)
    for node in list(model.graph):
        is_lookup = node.op_type == "Gather" and not node.attributes.get_int("axis")
        if node.op_type in ("MatMul", "Gemm") and (weight := _matrix(node.inputs[1])) is not None:
            writer.replace(node, writer.product(node, weight))
        elif is_lookup and (table := _matrix(node.inputs[0])) is not None:
            writer.replace(node, writer.lookup(node, table))
    ir.passes.common.RemoveUnusedNodesPass()(model)


def _matrix(value: Any) -> np.ndarray | None:
    """The value, if it is a stored matrix of floats."""
    source = value.producer()
    if source and source.op_type == "Transpose":  # A weight that several layers share is stored untransposed.
        stored = _matrix(source.inputs[0])
        return None if stored is None else stored.T
    if value.const_value is None or value.const_value.dtype != ir.DataType.FLOAT:
        return None
    return value.const_value.numpy() if len(value.const_value.shape) == 2 else None


def _rounded(matrix: np.ndarray, axis: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The integers, and the scales that are shared along the axis."""
    scales = np.abs(matrix).max(axis, keepdims=True).clip(min=1e-12) / np.float32(steps)
    return np.round(matrix / scales).astype(np.int8), scales


class _Writer:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._nodes: list[ir.Node] = []
        self._constants: dict[tuple[object, ...], ir.Value] = {}
        self._activations: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def replace(self, node: ir.Node, output: ir.Value) -> None:
        ir.convenience.replace_nodes_and_values(self._graph, node, [node], self._nodes, node.outputs, [output])
        self._nodes = []

    def product(self, node: ir.Node, weight: np.ndarray) -> ir.Value:
        integers, scales = _rounded(weight.T if node.attributes.get_int("transB") else weight, 0, INT8_WEIGHT_STEPS)
        tokens, peaks = self._rounded_tokens(node.inputs[0])
        sums = self._op("MatMulInteger", tokens, self._constant(integers), self._constant(np.uint8(128)))
        sums = self._op("Cast", sums, to=ir.DataType.FLOAT)
        output = self._op("Mul", self._op("Mul", sums, self._constant(scales[0] / np.float32(INT8_STEPS))), peaks)
        return self._op("Add", output, node.inputs[2]) if len(node.inputs) == 3 else output

    def lookup(self, node: ir.Node, table: np.ndarray) -> ir.Value:
        integers, scales = _rounded(table, 1, INT8_STEPS)
        rows = self._op("Cast", self._op("Gather", self._constant(integers), node.inputs[1]), to=ir.DataType.FLOAT)
        return self._op("Mul", rows, self._op("Gather", self._constant(scales), node.inputs[1]))

    def _rounded_tokens(self, states: Any) -> tuple[ir.Value, ir.Value]:
        """Each token as bytes around 128, and its largest magnitude."""
        if states not in self._activations:
            peaks = self._op("ReduceMax", self._op("Abs", states), self._constant(np.array([-1])))
            peaks = self._op("Max", peaks, self._constant(np.float32(1e-12)))
            step, zero = self._constant(np.float32(1 / INT8_STEPS)), self._constant(np.uint8(128))
            self._activations[states] = self._op("QuantizeLinear", self._op("Div", states, peaks), step, zero), peaks
        return self._activations[states]

    def _op(self, kind: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        self._nodes.append(ir.node(kind, inputs, attributes))
        return self._nodes[-1].outputs[0]

    def _constant(self, values: np.ndarray | np.generic) -> ir.Value:
        """Equal ones are stored once."""
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._constants:
            tensor = ir.tensor(np.array(values, order="C"), name=f"int8_{len(self._constants)}")
            self._constants[key] = ir.val(tensor.name, tensor.dtype, values.shape, const_value=tensor)
            self._graph.register_initializer(self._constants[key])
        return self._constants[key]
