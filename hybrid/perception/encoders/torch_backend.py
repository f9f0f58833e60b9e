"""The `ImageEncoder` that runs any timm model in float32, on any torch device."""

from typing import Any, ClassVar

import numpy as np

from hybrid.errors import HybridError, UsageError
from hybrid.perception.encoders.backends import EncoderConfig, Features, Pixels
from hybrid.perception.encoders.weights import BackboneSpec


class TorchBackend:
    """Runs the network as published. It is also the reference implementation for `OnnxInt8Backend`."""

    identity_tag: ClassVar[str] = "False"  # "is quantized"; existing cache keys depend on this spelling
    thread_count: ClassVar[int] = 2  # torch has its own thread pool

    def __init__(self, config: EncoderConfig) -> None:
        spec, weights_path, device = config.spec, config.locate_weights(), config.device or "cpu"
        import timm
        import torch
        from safetensors.torch import load_file

        try:
            self._mean, self._std = 255 * torch.tensor([spec.mean, spec.std], device=device)
            self._mean.cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"torch cannot use the device {device!r}: {cause}") from error
        if not timm.is_model(spec.architecture):
            raise HybridError(f"{spec.name}: timm {timm.__version__} has no model {spec.architecture}")
        self._model: Any = timm.create_model(spec.architecture, num_classes=0)
        if missing_keys := self._model.load_state_dict(load_file(weights_path), strict=False).missing_keys:
            raise HybridError(
                f"{weights_path}: not the weights of a {spec.architecture}; {missing_keys[0]} is missing"
            )
        self._model.eval().requires_grad_(False).to(device)

    @staticmethod
    def is_applicable(spec: BackboneSpec, device: str | None) -> bool:
        return True

    def compute_features(self, pixels: Pixels) -> Features:
        return self._pool_activations(self._compute_activations(pixels))

    def compute_feature_maps(self, pixels: Pixels) -> Features | None:
        activations = self._compute_activations(pixels)  # (B, C, H, W) for a convolutional network
        if activations.ndim != 4 or activations.shape[1] != self._model.num_features:
            return None
        return np.stack([self._compute_feature_map(single) for single in activations.split(1)])

    def _compute_feature_map(self, activations: Any) -> Features:
        """Applies the head to each cell of (1, C, H, W), and shifts the mean to the pooled features."""
        cells = self._pool_activations(activations.flatten(2).permute(2, 1, 0)[..., None])
        shifted: Features = cells - cells.mean(0) + self._pool_activations(activations)
        return shifted.reshape(*activations.shape[2:], -1)

    def _compute_activations(self, pixels: Pixels) -> Any:
        normalized = (self._mean.new_tensor(pixels) - self._mean) / self._std
        return self._model.forward_features(normalized.permute(0, 3, 1, 2))

    def _pool_activations(self, activations: Any) -> Features:
        features: Features = self._model.forward_head(activations, pre_logits=True).cpu().numpy()
        return features
