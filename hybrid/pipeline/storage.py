"""Converts a model to and from its stored files. `docs/fitting.md` describes the format."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from hybrid.errors import HybridError
from hybrid.language import Rules
from hybrid.language.acceptance import Thresholds
from hybrid.perception.encoders.weights import BackboneSpec
from hybrid.perception.label_schema import LabelSchema
from hybrid.perception.parameters import Array, CalibrationParameters, HeadOutputs, HeadParameters
from hybrid.pipeline import schema
from hybrid.pipeline.fitted import FittedParameters, RuleCalibration, StoredImages, StoredPredictions
from hybrid.pipeline.model_directory import INDEX_NAME, read_model_files, write_model_files
from hybrid.supervision.rejections import ImageChecks

_TENSOR_SUFFIX = ".safetensors"


def save_model(
    directory: Path, fitted: FittedParameters, rules: Rules, calibration: RuleCalibration, card: str
) -> None:
    stored = schema.ModelSchema(
        format=schema.FORMAT, learned=_encode_fitted(fitted), settings=_encode_calibration(calibration)
    )
    tensor_files = {
        name + _TENSOR_SUFFIX: safetensors.numpy.save(dict(arrays))
        for name, arrays in _encode_tensors(fitted).items()
    }
    write_model_files(directory, msgspec.to_builtins(stored), tensor_files, rules, card)


def load_model(directory: Path) -> tuple[FittedParameters, Rules, RuleCalibration | None]:
    """Reads a model. The calibration is None if the rules were edited in place, or the format is older.

    Raises:
        HybridError: If a file is missing, corrupt or from a newer release.
    """
    files = read_model_files(directory, schema.FORMAT)
    tensors = {
        name.removesuffix(_TENSOR_SUFFIX): safetensors.numpy.load(content)
        for name, content in files.tensor_files.items()
    }
    try:
        if files.index["format"] == 1:
            from hybrid.pipeline.migration import migrate_format1  # imports torch

            migrate_format1(files.index, tensors)
        stored = msgspec.convert(files.index, schema.ModelSchema)
        fitted = _decode_fitted(stored.learned, tensors)
    except (msgspec.ValidationError, KeyError) as error:
        raise HybridError(f"{directory / INDEX_NAME}: does not match the model schema ({error})") from error
    if files.rules_edited or stored.settings is None:
        return fitted, files.rules, None
    return fitted, files.rules, _decode_calibration(stored.settings)


def _encode_tensors(fitted: FittedParameters) -> dict[str, Mapping[str, Array]]:
    predictions, images = fitted.predictions, fitted.images
    return {
        "heads": schema.encode_arrays(schema.HEAD_KEYS, fitted.head_parameters),
        "trust": schema.encode_arrays(schema.CALIBRATION_KEYS, fitted.calibration_parameters),
        "regions": {"quantiles": fitted.novelty_quantiles},
        "readings": schema.encode_arrays(schema.OUTPUT_KEYS, predictions.head_outputs),
        "trials": {
            "role": predictions.split_kinds,
            "photo": predictions.image_indices,
            "condition": predictions.checks.condition.astype(np.float32),
            "contrast": predictions.checks.contrast.astype(np.float32),
            "has_background": predictions.checks.has_background,
            "has_change": predictions.checks.has_change,
        },
        "photos": {
            "label": images.label_indices,
            "group": images.sample_groups,
            "content": images.fingerprints,
            "strangers": images.ood_fingerprints,
            "suspect": images.is_suspect,
        },
    }


def _encode_fitted(fitted: FittedParameters) -> schema.FittedParametersSchema:
    backbone, label_schema = fitted.backbone, fitted.label_schema
    return schema.FittedParametersSchema(
        backbone=schema.BackboneSchema(
            name=backbone.name,
            checksum=backbone.checksum,
            architecture=backbone.architecture,
            size=backbone.size,
            mean=backbone.mean,
            std=backbone.std,
            classifier=backbone.classifier,
            numerics=backbone.numerics,
            revision=backbone.revision,
        ),
        vocabulary=schema.StoredLabelSchema(
            classes=label_schema.classes, traits=label_schema.traits, taught=label_schema.derived_labels
        ),
        labels=fitted.labels,
        risk=fitted.risk,
        doubt=fitted.dependence_warning,
        findings=fitted.findings,
        regions=fitted.regions,
        independent=fitted.independent,
        rules_digest=fitted.rules_digest,
    )


def _decode_fitted(
    stored: schema.FittedParametersSchema, tensors: Mapping[str, Mapping[str, Array]]
) -> FittedParameters:
    backbone, label_schema = stored.backbone, stored.vocabulary
    rows, images = tensors["trials"], tensors["photos"]
    checks = ImageChecks(rows["condition"], rows["contrast"], rows["has_background"], rows["has_change"])
    return FittedParameters(
        backbone=BackboneSpec(
            name=backbone.name,
            checksum=backbone.checksum,
            architecture=backbone.architecture,
            size=backbone.size,
            mean=backbone.mean,
            std=backbone.std,
            classifier=backbone.classifier,
            numerics=backbone.numerics,
            revision=backbone.revision,
        ),
        label_schema=LabelSchema(label_schema.classes, label_schema.traits, label_schema.taught),
        labels=stored.labels,
        risk=stored.risk,
        dependence_warning=stored.doubt,
        findings=stored.findings,
        head_parameters=schema.decode_arrays(HeadParameters, schema.HEAD_KEYS, tensors["heads"]),
        calibration_parameters=schema.decode_arrays(
            CalibrationParameters, schema.CALIBRATION_KEYS, tensors["trust"]
        ),
        novelty_quantiles=tensors["regions"]["quantiles"],
        predictions=StoredPredictions(
            schema.decode_arrays(HeadOutputs, schema.OUTPUT_KEYS, tensors["readings"]),
            rows["role"],
            rows["photo"],
            checks,
        ),
        images=StoredImages(
            images["label"], images["group"], images["content"], images["strangers"], images["suspect"]
        ),
        regions=stored.regions,
        independent=stored.independent,
        rules_digest=stored.rules_digest,
    )


def _encode_calibration(calibration: RuleCalibration) -> schema.RuleCalibrationSchema:
    thresholds = calibration.thresholds
    stored = schema.ThresholdsSchema(
        confidence=thresholds.confidence,
        class_confidences=dict(thresholds.class_confidences),
        group_confidence=thresholds.group_confidence,
        novelty=thresholds.novelty,
        group_novelty=thresholds.group_novelty,
        conflict=thresholds.conflict,
        margin=thresholds.margin,
        contrast=thresholds.contrast,
        without_photos=sorted(thresholds.zero_shot_classes),
        without_heads=sorted(thresholds.traits_without_heads),
    )
    return schema.RuleCalibrationSchema(
        limits=stored, assurance=calibration.certificate, distrusted=calibration.disabled_heads
    )


def _decode_calibration(stored: schema.RuleCalibrationSchema) -> RuleCalibration:
    thresholds = Thresholds(
        confidence=stored.limits.confidence,
        class_confidences=stored.limits.class_confidences,
        group_confidence=stored.limits.group_confidence,
        novelty=stored.limits.novelty,
        group_novelty=stored.limits.group_novelty,
        conflict=stored.limits.conflict,
        margin=stored.limits.margin,
        contrast=stored.limits.contrast,
        zero_shot_classes=frozenset(stored.limits.without_photos),
        traits_without_heads=frozenset(stored.limits.without_heads),
    )
    return RuleCalibration(thresholds, stored.assurance, stored.distrusted)
