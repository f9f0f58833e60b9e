"""Finds suspected label errors, violated rules and confusable classes in labelled images."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from hybrid.arrays import Floats, Indices, Mask
from hybrid.datasets.labels import OOD_LABEL, read_labels
from hybrid.evaluation.evaluation_set import EvaluationSet
from hybrid.evaluation.rule_violations import TraitObservations, ViolatedRule, find_violated_rules
from hybrid.io.discovery import PathLike
from hybrid.io.text import normalize_name
from hybrid.language.evidence import read_cases
from hybrid.language.statements import Rule, Rules
from hybrid.perception.label_schema import LabelSchema
from hybrid.perception.parameters import HeadOutputs
from hybrid.pipeline.confusable_classes import suggest_disambiguation
from hybrid.pipeline.model import Model, ensure_model
from hybrid.pipeline.regions.registry import RegionChoice
from hybrid.pipeline.trait_descriptions import get_allowed_trait_values
from hybrid.training.conditioning import find_confusable_pairs


@dataclass(frozen=True)
class LabelIssue:
    """An image for which the class `looks_like` is more probable than its label."""

    input: str
    label: str
    probability: float
    """The posterior probability of `label`."""
    looks_like: str
    rival_probability: float


@dataclass(frozen=True)
class ConfusableClasses:
    """Two classes that the class head often confuses, with advice on separating them."""

    classes: tuple[str, str]
    swapped: float
    """The mean, over both classes, of the fraction of images that are predicted as the other."""
    advice: str


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. Each list is sorted with the most severe item first.

    The field names are the keys of the JSON record.
    """

    photos: int
    in_fit: int
    labels: Sequence[LabelIssue]
    unchecked: int
    """The number of images whose class had no training images for the heads that scored them."""
    rules: Sequence[ViolatedRule]
    untested: Sequence[Rule]
    """The rules that mention a context, or a trait with neither labels nor predictions."""
    alike: Sequence[ConfusableClasses]
    unreadable: dict[str, str]

    def record(self) -> dict[str, Any]:
        """Returns a JSON-serializable dict."""
        rules = [
            {
                "rule": violated.rule.name,
                "file": violated.rule.origin.file,
                "line": violated.rule.origin.line,
                "text": violated.rule.origin.text,
                "weight": violated.rule.weight and float(violated.rule.weight),
                "suggested_weight": violated.suggested_weight,
                "breaches": [asdict(violation) for violation in violated.violations],
            }
            for violated in self.rules
        ]
        return vars(self) | {
            "labels": [asdict(issue) for issue in self.labels],
            "rules": rules,
            "untested": [rule.name for rule in self.untested],
            "alike": [asdict(pair) for pair in self.alike],
        }


def audit(
    photos: PathLike | Iterable[PathLike],
    model: Model | PathLike | None = None,
    *,
    rules: Rules | PathLike | None = None,
    regions: RegionChoice = None,
    fixed_camera: bool = False,
    detections: PathLike | None = None,
    min_confidence: float | None = None,
) -> Audit:
    """Finds suspected label errors, rules that the images violate, and confusable classes.

    Args:
        photos: Directories with one subdirectory per class, or CSV label files. They may contain the model's
            training images.
        model: A model or its directory; by default the bundled model.
        rules: Rules or their path, to replace the model's own.
        regions, fixed_camera, detections, min_confidence: The region proposer; see `Model.with_regions`.

    Returns:
        The audit results.

    Raises:
        HybridError: If the model or the labels cannot be loaded, or the rules fail verification.
    """
    model = ensure_model(model).with_regions(regions, fixed_camera, detections, min_confidence)
    model = model if rules is None else model.with_rules(rules)
    evaluation_set = EvaluationSet(model, read_labels(photos, model.rules, allow_unknown_labels=True))
    head_outputs, taxonomy = evaluation_set.compute_head_outputs(), model.rules.taxonomy
    index_by_leaf = {leaf: index for index, leaf in enumerate(taxonomy.leaves)}
    leaf_indices = np.array([index_by_leaf.get(image.label or "", -1) for image in evaluation_set.images])

    label_issues, unchecked_count = _find_label_issues(evaluation_set, head_outputs)
    violated_rules, untested = find_violated_rules(
        model.rules, _build_trait_observations(evaluation_set, head_outputs, leaf_indices)
    )
    confusable_classes = _find_confusable_classes(model, head_outputs, leaf_indices)
    return Audit(
        len(leaf_indices),
        int(evaluation_set.in_fit.sum()),
        label_issues,
        unchecked_count,
        violated_rules,
        untested,
        confusable_classes,
        evaluation_set.unreadable,
    )


def _find_label_issues(
    evaluation_set: EvaluationSet, head_outputs: HeadOutputs[torch.Tensor]
) -> tuple[list[LabelIssue], int]:
    classifier, taxonomy = evaluation_set.model.classifier, evaluation_set.model.rules.taxonomy
    posterior = classifier.engine.program.believe(
        classifier.evidence_builder.build_evidence(head_outputs, {})[0]
    ).leaves
    fitted_mask: Mask = _compute_leaf_logits(evaluation_set.model, head_outputs).isfinite().numpy()
    label_issues, unchecked_count = [], 0
    for image, probabilities, is_fitted in zip(evaluation_set.images, posterior, fitted_mask, strict=True):
        if image.label is None:
            continue
        label_mask = ~is_fitted
        if image.label != OOD_LABEL and image.label not in taxonomy.other_leaves:
            label_mask = np.isin(np.arange(len(probabilities)), taxonomy.leaf_ranges[image.label])
            if not is_fitted[label_mask].any():
                unchecked_count += 1
                continue
        label_probability = float(probabilities[label_mask].sum())
        runner_up = np.where(label_mask, -1, probabilities).argmax()
        if not label_mask[runner_up] and probabilities[runner_up] > label_probability:
            label_issues.append(
                LabelIssue(
                    image.path,
                    image.label,
                    label_probability,
                    taxonomy.leaves[runner_up],
                    float(probabilities[runner_up]),
                )
            )
    # Sorted by margin: an image with no probable class is more often an outlier than mislabelled.
    label_issues.sort(key=lambda issue: issue.probability - issue.rival_probability)
    return label_issues, unchecked_count


def _build_trait_observations(
    evaluation_set: EvaluationSet, head_outputs: HeadOutputs[torch.Tensor], leaf_indices: Indices
) -> TraitObservations:
    rules, image_indices = evaluation_set.model.rules, np.flatnonzero(leaf_indices >= 0)
    label_log_likelihoods = read_cases(rules, [image.traits for image in evaluation_set.images]).log_trait
    predicted = _predict_traits(rules, evaluation_set.model.learned.label_schema, head_outputs, leaf_indices)
    return TraitObservations(
        [evaluation_set.images[index].path for index in image_indices],
        leaf_indices[image_indices],
        evaluation_set.sample_groups.ids[image_indices],
        {
            trait: _find_unique_argmax(label_log_likelihoods[image_indices, columns])
            for trait, columns in rules.trait_slices.items()
        },
        {trait: values[image_indices] for trait, values in predicted.items()},
    )


def _predict_traits(
    rules: Rules, label_schema: LabelSchema, head_outputs: HeadOutputs[torch.Tensor], leaf_indices: Indices
) -> dict[str, Indices]:
    """Returns each trait's predicted value indices, with -1 for classes that gave its head no labels.

    Heads that the model disables under `rules` are included, because they are the evidence against those
    rules.
    """
    columns = [
        (head, normalize_name(str(value))) for head, values in label_schema.traits.items() for value in values
    ]
    logits = dict(zip(columns, head_outputs.trait.numpy().T, strict=True))
    heads, predicted = {normalize_name(head): head for head in label_schema.traits}, {}
    for trait, values in rules.traits.items():
        head = heads.get(normalize_name(trait), "")
        keys = [(head, normalize_name(str(value))) for value in values]
        predicted[trait] = np.full(len(leaf_indices), -1)
        if logits.keys() >= set(keys):
            derived_labels, value_count = label_schema.derived_labels[head], len(label_schema.traits[head])
            supervised_classes = {
                normalize_name(name)
                for name in label_schema.classes
                if len(derived_labels.get(name, ())) < value_count
            }
            is_supervised = [normalize_name(name) in supervised_classes for name in rules.taxonomy.leaves]
            rows = np.array(is_supervised)[leaf_indices]
            predicted[trait][rows] = _find_unique_argmax(
                np.stack([logits[key][rows] for key in keys], axis=1)
            )
    return predicted


def _find_unique_argmax(log_likelihood: Floats) -> Indices:
    """Returns the index of each row's maximum, or -1 where it is tied."""
    is_best = log_likelihood == log_likelihood.max(axis=1, keepdims=True)
    return np.where(is_best.sum(axis=1) == 1, is_best.argmax(axis=1), -1)


def _find_confusable_classes(
    model: Model, head_outputs: HeadOutputs[torch.Tensor], leaf_indices: Indices
) -> list[ConfusableClasses]:
    taxonomy, allowed_values = model.rules.taxonomy, get_allowed_trait_values(model.classifier.engine.program)
    pairs = []
    for indices, swapped in find_confusable_pairs(
        _compute_leaf_logits(model, head_outputs), torch.from_numpy(leaf_indices)
    ).items():
        first, second = (taxonomy.leaves[index] for index in indices)
        pairs.append(
            ConfusableClasses(
                (first, second), swapped, suggest_disambiguation(first, second, taxonomy, allowed_values)
            )
        )
    return sorted(pairs, key=lambda pair: -pair.swapped)


def _compute_leaf_logits(model: Model, head_outputs: HeadOutputs[torch.Tensor]) -> torch.Tensor:
    """Returns the class head's logits as (N, K), with -inf for each leaf that it was not fitted on."""
    leaf_indices = model.classifier.evidence_builder.observation_model.leaf_indices
    leaf_logits = head_outputs.logit.new_full(
        (len(head_outputs.logit), len(model.rules.taxonomy.leaves)), -torch.inf
    )
    return leaf_logits.index_copy(
        1, leaf_indices[leaf_indices >= 0], head_outputs.logit[:, leaf_indices >= 0]
    )
