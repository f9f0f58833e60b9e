"""Fits a model to labelled images, under a rule file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from hybrid.datasets.labels import LabelledImage, read_labels, read_ood_samples
from hybrid.errors import HybridError, UsageError
from hybrid.io.discovery import PathLike
from hybrid.io.text import normalize_name
from hybrid.language import Rules, ensure_rules
from hybrid.perception.encoders.backbone import (
    DEFAULT_BACKBONE,
    Backbone,
    BackboneSpec,
    ImageFeatures,
    stack_features,
)
from hybrid.perception.heads import to_arrays
from hybrid.perception.observation_model import ObservationModel
from hybrid.perception.ood import fit_novelty_quantiles
from hybrid.pipeline.classifier import collect_image_checks
from hybrid.pipeline.evidence_builder import EvidenceBuilder
from hybrid.pipeline.fitted import (
    FittedParameters,
    StoredImages,
    StoredPredictions,
    compute_fingerprints,
    compute_rules_digest,
)
from hybrid.pipeline.model import Model
from hybrid.pipeline.model_directory import check_destination
from hybrid.pipeline.regions.proposer import WholeImageProposer, crop_image
from hybrid.pipeline.regions.registry import RegionChoice, select_proposer
from hybrid.pipeline.regions.roi_features import get_region
from hybrid.pipeline.schema import FitMetrics
from hybrid.reasoning.program import Program
from hybrid.supervision.rejections import ImageChecks
from hybrid.training.calibration import infer_calibration_parameters
from hybrid.training.conditioning import measure_conditioning
from hybrid.training.corruption import fit_corruption_head
from hybrid.training.cross_validation import (
    CrossValidationOutputs,
    run_cross_validation,
)
from hybrid.training.heads import train_heads
from hybrid.training.image_selection import log_list, select_images
from hybrid.training.label_issues import find_label_issues
from hybrid.training.labelled_regions import extract_labelled_regions
from hybrid.training.sample_groups import SampleGroups, find_sample_groups
from hybrid.training.targets import TrainingData, build_training_data
from hybrid.training.trait_validation import validate_trait_heads
from hybrid.verification import require_verified_rules

_MAX_DISPLAYED_SUSPECTS = 50


@torch.inference_mode(False)
@torch.enable_grad()
def fit(
    rules: Rules | PathLike,
    photos: PathLike | Iterable[PathLike],
    output: PathLike | None = None,
    *,
    strangers: PathLike | None = None,
    risk: float = 0.05,
    backbone: PathLike = DEFAULT_BACKBONE,
    regions: RegionChoice = None,
    fixed_camera: bool = False,
    detections: PathLike | None = None,
    min_confidence: float | None = None,
    independent: bool = False,
) -> Model:
    """Fits a model. The same inputs give the same model.

    Args:
        rules: The rules, or their path. They need a `classes` statement.
        photos: Directories of class directories, or label tables. An unreadable image is logged and left out.
        output: A directory to save the model in.
        strangers: A directory of images that show none of the classes.
        risk: The fraction of answers that may be wrong. `model.assurance` says whether it is certified.
        backbone: A timm model on the hub, or a directory that holds one.
        regions, fixed_camera, detections, min_confidence: The region proposer, as in `Model.with_regions`.
            Every box of an image gets the image's label; an image without a box is left out.
        independent: States that the images hold no bursts or repeated subjects. Without it, a certificate
            needs a date or group for every image.

    Returns:
        The fitted model.

    Raises:
        UsageError: If an argument or the rule file is invalid.
        HybridError: If the rules fail a check, the labels are unusable, or `output` cannot be written.
    """
    if not 0 < risk < 1:
        raise UsageError(f"risk must be between 0 and 1, such as 0.05, not {risk}")
    rules = ensure_rules(rules)
    if not rules.taxonomy.root:
        raise UsageError(f"{rules.path}: a model needs rules with a `classes` statement")
    if output is not None:
        check_destination(Path(output), rules)
    proposer = select_proposer(None, regions, fixed_camera, detections, min_confidence)
    images = read_labels(photos, rules) + read_ood_samples(strangers)
    require_verified_rules(rules)

    network = Backbone(BackboneSpec.from_name(backbone))
    images, features = extract_labelled_regions(images, network, proposer)
    model = fit_from_features(rules, images, features, network, risk, independent, proposer.name)
    if output is not None:
        model.save(output)
    return model


def extract_labelled_features(images: Sequence[LabelledImage], backbone: Backbone) -> Sequence[ImageFeatures]:
    """Returns the features of each whole image, from the cache where possible."""
    return extract_labelled_regions(images, backbone, WholeImageProposer())[1]


def fit_from_features(
    rules: Rules,
    images: Sequence[LabelledImage],
    features: Sequence[ImageFeatures],
    backbone: Backbone,
    risk: float,
    independent: bool = False,
    proposer_name: str = WholeImageProposer.name,
) -> Model:
    """As `fit`, for `images` whose `features` have been extracted."""
    selected = select_images(images, features)
    images, features = selected.images, selected.features
    isolated_count = sum(not get_region(each).has_background for each in features)
    if 2 * isolated_count > len(features):
        raise HybridError(
            f"--fixed-camera needs several frames of each scene, but {isolated_count:,} of these "
            f"{len(features):,} images show a scene that no other does; fit without it"
        )

    program, groups = Program(rules), find_sample_groups(images, features, independent)
    data = build_training_data(program, images, stack_features(features), groups.ids)
    training_set, schema = data.training_set, data.label_schema
    crops = [
        crop_image(image.path, get_region(each).input_boxes[0])
        for image, each in zip(images, features, strict=True)
    ]
    corruption_weight = fit_corruption_head(crops, training_set.features, backbone)
    is_suspect = _report_label_issues(images, data)
    ood_features = stack_features(selected.ood_features).reshape(-1, training_set.features.shape[1])
    predictions = run_cross_validation(
        training_set, torch.from_numpy(ood_features), corruption_weight, is_suspect
    )
    trait_accuracies, trait_shifts = validate_trait_heads(data, predictions)
    label_noise = float(is_suspect.double().mean())
    parameters = infer_calibration_parameters(rules, data, predictions, trait_shifts, label_noise)
    held_out_classes = predictions.get_held_out_classes(training_set.label)
    quantiles = fit_novelty_quantiles(predictions.head_outputs, parameters, held_out_classes)
    builder = EvidenceBuilder(program, ObservationModel(rules, schema), parameters, quantiles)
    trusted_set = training_set.select_subset(~is_suspect)
    heads = train_heads(trusted_set, corruption_weight)

    labels = sorted({label for label in data.labels if label})
    label_indices = {label: index for index, label in enumerate(labels)}
    fit_metrics: FitMetrics = {
        "photos": dict(Counter(label or "traits only" for label in data.labels).most_common()),
        "strangers": len(selected.ood_features),
        "grouped_by": groups.grouping_method,
        "traits": trait_accuracies,
        "conditioning": measure_conditioning(
            trusted_set, heads, predictions, training_set.label, schema.classes
        ),
        "still": _find_static_labels(data.labels, features),
        "unreadable": selected.unreadable_count,
        "labelled_twice": selected.conflict_count,
        "duplicates": selected.duplicate_count,
        "suspect_labels": int(is_suspect.sum()),
    }
    fitted = FittedParameters(
        backbone=backbone.spec,
        label_schema=schema,
        labels=labels,
        risk=risk,
        dependence_warning=_describe_dependence(groups, independent),
        findings=fit_metrics,
        head_parameters=to_arrays(heads, np.float32),
        calibration_parameters=to_arrays(parameters, np.float64),
        novelty_quantiles=quantiles,
        predictions=StoredPredictions(
            to_arrays(predictions.head_outputs, np.float16),
            predictions.split_kind.numpy().astype(np.int8),
            predictions.image_index.numpy().astype(np.int32),
            _measure_image_checks(builder, predictions, [*features, *selected.ood_features]),
        ),
        images=StoredImages(
            np.array([label_indices.get(label or "", -1) for label in data.labels], dtype=np.int32),
            groups.ids.astype(np.int32),
            compute_fingerprints(each.pixel_digest for each in features),
            compute_fingerprints(each.pixel_digest for each in selected.ood_features),
            is_suspect.numpy(),
        ),
        regions=proposer_name,
        independent=independent,
        rules_digest=compute_rules_digest(rules),
    )
    return Model(fitted, rules, backbone=backbone)


def _report_label_issues(images: Sequence[LabelledImage], data: TrainingData) -> torch.Tensor:
    """Logs the suspect labels, and returns their (N,) mask."""
    suggested = find_label_issues(data.training_set)
    lines = [
        f"{image.path} is labelled {image.label}, but looks like {data.label_schema.classes[index]}"
        for image, index in zip(images, suggested.tolist(), strict=True)
        if index >= 0
    ]
    log_list("Suspect labels, which the heads are not trained on", lines, _MAX_DISPLAYED_SUSPECTS)
    return suggested >= 0


def _describe_dependence(groups: SampleGroups, independent: bool) -> str | None:
    if groups.dependence_warning or independent or not groups.ungrouped_count:
        return groups.dependence_warning
    return (
        f"{groups.ungrouped_count:,} images have no date or group; add a `date` or `group` column, "
        "or pass --independent if they hold no bursts or repeated subjects"
    )


def _measure_image_checks(
    builder: EvidenceBuilder,
    predictions: CrossValidationOutputs,
    features: Sequence[ImageFeatures],
) -> ImageChecks:
    """Returns a row for each prediction, measured with the heads of its own fold, in the stored precision."""
    rows, conditions = [], []
    for split in predictions.splits:
        split_rows = [features[index] for index in split.indices.tolist()]
        conditions.append(builder.compute_condition(stack_features(split_rows), split.run_heads, {})[1])
        rows += split_rows
    checks = collect_image_checks(rows, np.concatenate(conditions))
    return checks._replace(
        condition=checks.condition.astype(np.float32), contrast=checks.contrast.astype(np.float32)
    )


def _find_static_labels(labels: Sequence[str | None], features: Sequence[ImageFeatures]) -> list[str]:
    """Returns the labels, such as `empty`, in most of whose frames a fixed camera detected no change."""
    balance: Counter[str] = Counter()
    for label, each in zip(labels, features, strict=True):
        if label:
            balance[normalize_name(label)] += -1 if get_region(each).has_change else 1
    return sorted(+balance)
