"""The available `ImageEncoder` implementations."""

from hybrid.perception.encoders.backends import ImageEncoder
from hybrid.perception.encoders.onnx_backend import OnnxInt8Backend
from hybrid.perception.encoders.torch_backend import TorchBackend
from hybrid.perception.encoders.weights import BackboneSpec

ENCODER_TYPES: tuple[type[ImageEncoder], ...] = (OnnxInt8Backend, TorchBackend)
"""In order of preference. The last one is applicable to every backbone."""


def select_encoder_type(spec: BackboneSpec, device: str | None) -> type[ImageEncoder]:
    """Returns the first of `ENCODER_TYPES` that can run `spec` on `device`."""
    return next(encoder_type for encoder_type in ENCODER_TYPES if encoder_type.is_applicable(spec, device))
