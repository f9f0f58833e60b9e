"""The files of a model directory: the index `model.json`, checksums, and the checks before a write.

`hybrid.pipeline.storage` defines what the index and the tensor files contain.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO

from hybrid.errors import HybridError
from hybrid.io.directory_transaction import RESERVED_PREFIX, check_writable, read_consistently, replace_files
from hybrid.io.overwrite import can_overwrite
from hybrid.language import Rules, portable_sources, read_rules

INDEX_NAME = "model.json"
_INDEX_SCHEMA = {"format": int, "rules": dict, "tensors": dict, "checksum": str}


@dataclass(frozen=True)
class ModelFiles:
    """The verified content of a model directory."""

    index: dict[str, Any]
    tensor_files: dict[str, bytes]
    """The content of each tensor file, by file name."""
    rules: Rules
    rules_edited: bool
    """Whether a rule file differs from the one that was saved."""


def check_destination(directory: Path, rules: Rules) -> None:
    """Raises `HybridError` if `directory` is unwritable, or if saving `rules` in it would destroy a file."""
    read_consistently(directory, INDEX_NAME, lambda: _check_overwrite(directory, rules))
    for path in directory, directory / "rules":
        try:
            check_writable(path)
        except OSError as error:
            raise HybridError(f"{path}: cannot write the model here: {error.strerror}") from error


def write_model_files(
    directory: Path, metadata: Mapping[str, Any], tensor_files: Mapping[str, bytes], rules: Rules, card: str
) -> None:
    """Writes a model atomically. The index holds `metadata`, which has a `format`, and the checksums."""
    check_destination(directory, rules)
    rule_files = _serialize_rules(rules)
    index = {
        **metadata,
        "rules": {name: _compute_checksum(content) for name, content in rule_files.items()},
        "tensors": {name: _compute_checksum(content) for name, content in tensor_files.items()},
    }
    index["checksum"] = _compute_checksum(_encode_json(index))
    files = {**rule_files, **tensor_files, "README.md": card.encode(), INDEX_NAME: _encode_json(index)}
    replace_files(directory, files, validate=lambda: _check_overwrite(directory, rules))


def read_model_files(directory: Path, max_format: int) -> ModelFiles:
    """Reads a model whose `format` is at most `max_format`. Raises `HybridError` for a corrupt file."""
    return read_consistently(directory, INDEX_NAME, lambda: _read_files(directory, max_format))


def _read_files(directory: Path, max_format: int) -> ModelFiles:
    index = _read_index(directory, max_format)
    tensor_files = {}
    for name, checksum in index["tensors"].items():
        if (
            not (path := directory / name).is_file()
            or _compute_checksum(content := path.read_bytes()) != checksum
        ):
            raise HybridError(f"{path}: this file is missing or corrupt; restore it or fit again")
        tensor_files[name] = content
    rules = read_rules(directory / next(iter(index["rules"])))
    checksums = [_compute_checksum(text.encode()) for text in rules.sources.values()]
    return ModelFiles(index, tensor_files, rules, checksums != list(index["rules"].values()))


def _check_overwrite(directory: Path, rules: Rules) -> None:
    if not directory.exists():
        return
    if directory.is_dir() and all(path.name.startswith(RESERVED_PREFIX) for path in directory.iterdir()):
        return
    index_path = directory / INDEX_NAME
    if not index_path.is_file():
        raise HybridError(f"{directory}: this is neither empty nor a model; choose another output directory")
    if (index := _parse_index(index_path)) is None:
        raise HybridError(
            f"{directory}: this is neither empty nor a model, since its {INDEX_NAME} belongs to another "
            "program or is corrupt; choose another output directory"
        )
    for name, content in _serialize_rules(rules).items():
        checksums = index["rules"].get(name), _compute_checksum(content)
        if not can_overwrite(path := directory / name, partial(_is_known_rule_file, checksums, rules)):
            raise HybridError(
                f"{path} has been edited, and a new model would overwrite it. "
                "Fit with that file as the rules, or move it away."
            )


def _is_known_rule_file(checksums: Collection[str | None], rules: Rules, file: BinaryIO) -> bool:
    """Returns whether `file` has one of `checksums`, or is a source of `rules`."""
    content = file.read()
    # The text is compared, not the path: the file may have been edited again since `rules` was read.
    text = TextIOWrapper(BytesIO(content), "utf-8-sig", "replace").read()
    return _compute_checksum(content) in checksums or text in rules.sources.values()


def _serialize_rules(rules: Rules) -> dict[str, bytes]:
    return {f"rules/{name}": text.encode() for name, text in portable_sources(rules).items()}


def _read_index(directory: Path, max_format: int) -> dict[str, Any]:
    path = directory / INDEX_NAME
    if not path.is_file():
        raise HybridError(
            f"{directory}: this is not a model: it has no {INDEX_NAME}; `hybrid fit` creates one"
        )
    if (index := _parse_index(path)) is None:
        raise HybridError(
            f"{path}: this file is corrupt or belongs to another program; "
            "restore it or fit again into an empty directory"
        )
    if index["format"] > max_format:
        raise HybridError(f"{path}: model format {index['format']} needs a newer release of hybrid")
    if index.pop("checksum") != _compute_checksum(_encode_json(index)):
        raise HybridError(f"{path}: this file is corrupt or was edited; restore it or fit again")
    return index


def _parse_index(path: Path) -> dict[str, Any] | None:
    """Returns the content of `path`, or None unless it has the keys that all model formats have."""
    try:
        index = json.loads(path.read_bytes())
    except ValueError:
        return None
    if isinstance(index, dict) and all(
        isinstance(index.get(key), value_type) for key, value_type in _INDEX_SCHEMA.items()
    ):
        return index
    return None


def _encode_json(value: object) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False, default=sorted).encode() + b"\n"


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
