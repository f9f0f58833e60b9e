"""Derives the training targets from the labels, through the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from hybrid.arrays import Floats, Indices
from hybrid.datasets.labels import LabelledImage
from hybrid.errors import HybridError
from hybrid.language.evidence import read_cases
from hybrid.perception.label_schema import LabelSchema
from hybrid.pipeline.trait_descriptions import compute_allowed_mask, get_allowed_trait_values
from hybrid.reasoning.program import Program
from hybrid.training.heads import TrainingSet, compute_balanced_weights

_MIN_CLASS_POSTERIOR = 0.99
"""The posterior from which a label and its traits count as one class."""


@dataclass(frozen=True)
class TrainingData:
    training_set: TrainingSet
    label_schema: LabelSchema
    labels: Sequence[str | None]
    """(N,) each image's label, narrowed to a class where its traits leave only one."""


def build_training_data(
    program: Program, images: Sequence[LabelledImage], features: Floats, groups: Indices
) -> TrainingData:
    """Turns labels into the classes and trait values that they allow."""
    rules, taxonomy = program.rules, program.rules.taxonomy
    probabilities, traits = _infer_label_posteriors(program, images)
    labels = [image.label for image in images]
    for index in np.flatnonzero(probabilities.max(axis=1) >= _MIN_CLASS_POSTERIOR):
        labels[index] = taxonomy.leaves[probabilities[index].argmax()]

    observed = set(labels) - taxonomy.other_leaves
    classes = {leaf: column for column, leaf in enumerate(taxonomy.leaves) if leaf in observed}
    if len(classes) < 2:
        raise HybridError(f"fitting needs images of at least two classes, and these show {len(classes)}")
    class_indices = {leaf: index for index, leaf in enumerate(classes)}
    possible = probabilities >= (1 - _MIN_CLASS_POSTERIOR) * probabilities.max(axis=1, keepdims=True)

    allowed = {
        trait: torch.from_numpy(compute_allowed_mask(traits[:, columns]))
        for trait, columns in rules.trait_slices.items()
    }
    equal = torch.ones(len(images), dtype=torch.float64)
    allowed = {
        trait: block for trait, block in allowed.items() if compute_balanced_weights(equal, block).any()
    }
    training_set = TrainingSet(
        features=torch.from_numpy(features),
        label=torch.tensor([class_indices.get(label or "", -1) for label in labels]),
        sample_group=torch.from_numpy(groups),
        classes=torch.from_numpy(possible[:, list(classes.values())]),
        traits=torch.cat([torch.zeros(len(images), 0, dtype=torch.bool), *allowed.values()], dim=1),
        widths=[block.shape[1] for block in allowed.values()],
    )
    unlabelled = {
        (label, trait)
        for label, image in zip(labels, images, strict=True)
        for trait in allowed
        if trait not in image.traits
    }
    allowed_values = get_allowed_trait_values(program)
    derived_labels = {
        trait: {leaf: allowed_values[trait][leaf] for leaf in classes if (leaf, trait) in unlabelled}
        for trait in allowed
    }
    schema = LabelSchema(
        list(classes), {trait: list(rules.traits[trait]) for trait in allowed}, derived_labels
    )
    return TrainingData(training_set, schema, labels)


def _infer_label_posteriors(program: Program, images: Sequence[LabelledImage]) -> tuple[Floats, Floats]:
    """(N, K) and (N, V) the posterior given each image's label and traits."""
    rules = program.rules
    cases: list[Mapping[str, object]] = [
        {**image.traits, **({image.label: True} if image.label else {})} for image in images
    ]
    evidence = read_cases(rules, cases)
    posterior = program.believe(evidence)
    if cores := program.clashes(evidence) if posterior.impossible.any() else {}:
        case, core = min(cores.items())
        more = f" ({len(cores) - 1} more labels break a rule)" * (len(cores) > 1)
        raise HybridError(f"{images[case].path}: its labels break the rules: {core}{more}")
    return posterior.leaves, posterior.traits
