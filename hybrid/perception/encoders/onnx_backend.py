"""The `ImageEncoder` that runs an 8-bit ConvNeXt in ONNX Runtime on the CPU."""

import hashlib
import os
from pathlib import Path
from typing import ClassVar

import numpy as np
import safetensors.numpy

from hybrid.io.cache import load_or_build
from hybrid.io.cpu import CPU_COUNT
from hybrid.perception.encoders.backends import EncoderConfig, Features, Pixels
from hybrid.perception.encoders.weights import BackboneSpec

QUANTIZED_ARCHITECTURES = ("convnext_tiny",)
"""The architectures whose 8-bit graph is tested against the float32 network."""


class OnnxInt8Backend:
    """Runs the graph that `hybrid.perception.encoders.convnext` builds."""

    identity_tag: ClassVar[str] = "True"  # "is quantized"; existing cache keys depend on this spelling
    thread_count: ClassVar[int] = CPU_COUNT

    def __init__(self, config: EncoderConfig) -> None:
        graph = _load_graph(config)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library is imported
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # one image per core is faster than all cores on one image
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    @staticmethod
    def is_applicable(spec: BackboneSpec, device: str | None) -> bool:
        return device is None and spec.architecture in QUANTIZED_ARCHITECTURES

    def compute_features(self, pixels: Pixels) -> Features:
        features: Features = self.compute_feature_maps(pixels).mean((1, 2))
        return features

    def compute_feature_maps(self, pixels: Pixels) -> Features:
        # One run per image: dynamic quantization would share its activation scales across a batch.
        return np.concatenate([self._session.run(None, {"pixels": image[None]})[0] for image in pixels])


def _load_graph(config: EncoderConfig) -> bytes:
    def build_graph() -> bytes:
        from hybrid.perception.encoders import convnext

        return convnext.build_graph(safetensors.numpy.load_file(config.locate_weights()), config.spec)

    # The builder's source is hashed, not imported, so that a cache hit does not import onnx.
    builder_hash = hashlib.sha256(Path(__file__).with_name("convnext.py").read_bytes()).hexdigest()
    return load_or_build(config.cache_directory / f"graph-{builder_hash[:16]}", build_graph)
