"""ConvNeXt as an ONNX graph with 8-bit matrix products, built directly from timm's weights.

Unlike an export, building the graph takes a second, needs no torch, and keeps the channels-last layout
throughout. Activations are quantized dynamically, so no calibration images are needed.
"""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from hybrid.perception.encoders.weights import BackboneSpec

type Array = NDArray[Any]

_EPSILON = 1e-6
_RUNTIME_DOMAIN = "com.microsoft"  # the domain of ONNX Runtime's fused operators


def build_graph(weights: Mapping[str, Array], spec: BackboneSpec) -> bytes:
    """Builds the ONNX model for `spec` from its timm `weights`.

    Returns:
        A serialized model from `pixels`, (1, H, W, 3) uint8, to a (1, H/32, W/32, D) feature map whose
        spatial mean is the features.
    """
    builder = _GraphBuilder(weights)
    x = builder.add_stem("pixels", np.array(spec.mean, np.float32), np.array(spec.std, np.float32))
    for stage in range(4):
        if stage:
            x = builder.add_layer_norm(x, f"stages.{stage}.downsample.0")
            x = builder.add_convolution(
                x, *builder.get_parameters(f"stages.{stage}.downsample.1"), strides=[2, 2]
            )
        blocks = (f"stages.{stage}.blocks.{block}" for block in count())
        for name in takewhile(lambda name: f"{name}.gamma" in weights, blocks):
            x = builder.add_block(x, name)
    inputs = [helper.make_tensor_value_info("pixels", TensorProto.UINT8, [1, "height", "width", 3])]
    outputs = [helper.make_tensor_value_info(builder.add_head_norm(x), TensorProto.FLOAT, None)]
    model = helper.make_model(
        helper.make_graph(builder.nodes, spec.architecture, inputs, outputs, builder.constants),
        opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid(_RUNTIME_DOMAIN, 1)],
        ir_version=9,
    )
    return bytes(model.SerializeToString())


def quantize_weight(weight: Array) -> tuple[NDArray[np.int8], Array]:
    """Quantizes an (N, K) weight so that no CPU saturates on it.

    x86 without VNNI accumulates the products of two adjacent weights in 16 bits. Bounding each pair's
    sum by 128 prevents saturation, and loses less precision than the usual reduction to 7 bits.

    Returns:
        The (K, N) int8 weight and its (N,) scales.
    """
    pair_sums = weight[:, 0::2] + weight[:, 1::2]
    scale = np.maximum(np.abs(weight).max(1), np.abs(pair_sums).max(1)).clip(1e-20) / 127
    return np.rint(weight.T / scale).astype(np.int8), scale


class _GraphBuilder:
    """Each `add_` method appends nodes, and returns the name of their (1, H, W, C) output."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = {name: array.astype(np.float32, copy=False) for name, array in weights.items()}
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_stem(self, pixels: str, mean: Array, std: Array) -> str:
        weight, bias = self.get_parameters("stem.0")
        weight = weight / std[:, None, None]  # the stem has no padding, so it absorbs the normalization
        bias = bias - (weight * mean[:, None, None]).sum((1, 2, 3))
        x = self.add_node("Cast", pixels, to=TensorProto.FLOAT)
        return self.add_layer_norm(self.add_convolution(x, weight / 255, bias, strides=[4, 4]), "stem.1")

    def add_block(self, x: str, name: str) -> str:
        gamma = self.weights[f"{name}.gamma"]
        y = self.add_convolution(x, *self.get_parameters(f"{name}.conv_dw"), group=len(gamma), pads=[3] * 4)
        y = self.add_node(
            "Gelu",
            self.add_linear(self.add_layer_norm(y, f"{name}.norm"), *self.get_parameters(f"{name}.mlp.fc1")),
        )
        weight, bias = self.get_parameters(f"{name}.mlp.fc2")
        return self.add_node("Add", x, self.add_linear(y, weight * gamma[:, None], bias * gamma))

    def add_head_norm(self, x: str) -> str:
        """Applies the post-pooling norm to each cell, with the standard deviation of the pooled vector."""
        weight, bias = self.get_parameters("head.norm")
        centred = self.add_node("Sub", x, self.add_node("ReduceMean", x, np.array([3], np.int64)))
        pooled = self.add_node("ReduceMean", centred, np.array([1, 2], np.int64))
        variance = self.add_node("ReduceMean", self.add_node("Mul", pooled, pooled))
        pooled_std = self.add_node("Sqrt", self.add_node("Add", variance, np.array(_EPSILON, np.float32)))
        return self.add_node(
            "Add", self.add_node("Mul", centred, self.add_node("Div", weight, pooled_std)), bias
        )

    def add_layer_norm(self, x: str, name: str) -> str:
        return self.add_node("LayerNormalization", x, *self.get_parameters(name), epsilon=_EPSILON)

    def add_convolution(self, x: str, weight: Array, bias: Array, **attributes: Any) -> str:
        # The runtime folds both transposes into its own blocked layout.
        x = self.add_node(
            "Conv", self.add_node("Transpose", x, perm=[0, 3, 1, 2]), weight, bias, **attributes
        )
        return self.add_node("Transpose", x, perm=[0, 2, 3, 1])

    def add_linear(self, x: str, weight: Array, bias: Array) -> str:
        no_zero_point = ""
        return self.add_node(
            "DynamicQuantizeMatMul", x, *quantize_weight(weight), no_zero_point, bias, domain=_RUNTIME_DOMAIN
        )

    def get_parameters(self, name: str) -> tuple[Array, Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def add_node(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def _add_constant(self, value: Array) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name
