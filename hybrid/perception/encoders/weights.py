"""Identifies a pretrained network, and locates or downloads its weights."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hybrid.errors import HybridError, UsageError
from hybrid.io.paths import compute_file_checksum

logger = logging.getLogger(__name__)

DEFAULT_BACKBONE = "timm/convnext_tiny.in12k_ft_in1k"
DEFAULT_REVISION = "aa096f03029c7f0ec052013f64c819b34f8ad790"
NUMERICS_VERSION = "whole-frame-1"
"""Identifies the preprocessing and arithmetic. Any change that alters features needs a new value."""

_WEIGHTS_FILE, _CONFIG_FILE = "model.safetensors", "config.json"
_MAX_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class BackboneSpec:
    """What a model stores about its backbone. `BackboneSpec(**asdict(spec))` survives JSON."""

    name: str
    """A timm model on huggingface.co, or a directory with its `config.json` and `model.safetensors`."""
    checksum: str
    architecture: str
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classifier: str
    """The name of the pretrained last layer in the weights, which need not contain it."""
    numerics: str = NUMERICS_VERSION
    revision: str | None = None
    """The hub commit of the weights; None for a local directory and in format 1."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))

    @classmethod
    def from_name(cls, name: str | os.PathLike[str] = DEFAULT_BACKBONE) -> Self:
        """Reads the specification of a timm model, downloading its files if they are not cached.

        Args:
            name: A hub repository, with or without the prefix `timm/`, or a local directory.

        Raises:
            HybridError: A file is unavailable, or `config.json` does not describe a timm model.
        """
        is_directory = isinstance(name, os.PathLike) or name.startswith(".") or Path(name).is_dir()
        name = (
            str(Path(name).resolve()) if is_directory else str(name) if "/" in str(name) else f"timm/{name}"
        )
        path = _locate_file(name, _CONFIG_FILE)
        try:
            config = json.loads(path.read_bytes())
            pretrained_config = config["pretrained_cfg"]
            input_fields = (
                config["architecture"],
                pretrained_config["input_size"][-1],
                pretrained_config["mean"],
                pretrained_config["std"],
            )
            classifier = str(pretrained_config.get("classifier") or "")
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path}: not the configuration of a timm model") from error
        revision = None if is_directory else path.parent.name  # the hub's cache has snapshots/COMMIT/FILE
        checksum = compute_file_checksum(_locate_file(name, _WEIGHTS_FILE, revision))
        return cls(name, checksum, *input_fields, classifier, revision=revision)

    def locate_weights(self, directory: Path | None = None) -> Path:
        """Returns the path of the weights, from `directory` if it is given, and else from `name`.

        Raises:
            HybridError: The file is unavailable, or does not match `checksum`.
        """
        path = _locate_file(
            str(directory.resolve()) if directory else self.name, _WEIGHTS_FILE, self.revision
        )
        if (actual_checksum := compute_file_checksum(path)) != self.checksum:
            raise HybridError(
                f"{path}: these are not the weights of {self.name} that the model was fitted on "
                f"(checksum {actual_checksum[:12]}, expected {self.checksum[:12]}). If the file is corrupt, "
                f"delete {path.resolve()} and download it again."
            )
        return path


def _locate_file(name: str, file_name: str, revision: str | None = None) -> Path:
    if not Path(name).is_absolute():
        return _download_file(
            name, file_name, revision or (DEFAULT_REVISION if name == DEFAULT_BACKBONE else "main")
        )
    if not (path := Path(name, file_name)).is_file():
        raise HybridError(f"{path}: no such file; --backbone must name the directory that contains it")
    return path


def _download_file(name: str, file_name: str, revision: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub
    from huggingface_hub import constants

    # The client reads its variables on import, which may have happened earlier, and prefers them to
    # arguments. A timeout above 2**31 milliseconds overflows in the socket's connect call.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        if isinstance(path := hub.try_to_load_from_cache(name, file_name, revision=revision), str):
            return Path(path)
        # This request fails immediately, whereas the download would retry for half a minute.
        url = hub.hf_hub_url(name, file_name, revision=revision)
        hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if file_name == _WEIGHTS_FILE:
            logger.info("Downloading %s. This happens once.", name)
        return Path(hub.hf_hub_download(name, file_name, revision=revision))
    except Exception as error:  # the client's errors have many types, which change between its releases
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        required_files = " and ".join(dict.fromkeys([file_name, _WEIGHTS_FILE]))
        raise HybridError(
            f"Cannot get {name} from {constants.ENDPOINT} ({cause}). Check the name and the "
            f"connection, or put its {required_files} in a directory and pass that as --backbone."
        ) from error
