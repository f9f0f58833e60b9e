"""Measures each trait head on held-out images and on left-out classes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybrid.arrays import Floats
from hybrid.pipeline.fitted import SplitKind
from hybrid.pipeline.schema import TraitAccuracy
from hybrid.training.cross_validation import CrossValidationOutputs
from hybrid.training.heads import compute_balanced_weights
from hybrid.training.targets import TrainingData

_SHIFT_FRACTION, _MIN_CLASS_COUNT, _FALSE_POSITIVE_RATE = 0.75, 3, 0.1


@dataclass(frozen=True)
class _TraitValidationSet:
    """One head's logits, with the values that the labels allow and balanced weights."""

    logits: Floats
    allowed: Floats
    weights: Floats
    class_count: int
    """The number of classes that show the rarest value."""

    def compute_accuracy(self, shift: Floats | float = 0.0) -> float | None:
        is_correct = np.take_along_axis(self.allowed, (self.logits + shift).argmax(1)[:, None], 1)[:, 0]
        return round(float(self.weights @ is_correct), 4) if self.weights.any() else None

    def estimate_shift(self) -> Floats:
        """Returns a bias for unseen classes, in which a head underestimates a rare value."""
        if self.class_count >= _MIN_CLASS_COUNT:
            # With the whole mean removed, an uninformative head would predict its trait half the time.
            return np.asarray(-_SHIFT_FRACTION * self.weights @ self.logits)
        shift, rare = np.zeros(self.logits.shape[1]), self.allowed.sum(0).argmin()
        negatives = self.logits[self.allowed[:, rare] == 0]
        if len(negatives):
            margins = np.delete(negatives, rare, axis=1).max(1) - negatives[:, rare]
            shift[rare] = np.quantile(margins, _FALSE_POSITIVE_RATE)
        return shift


def validate_trait_heads(
    data: TrainingData, predictions: CrossValidationOutputs
) -> tuple[dict[str, TraitAccuracy], Tensor]:
    """Returns each head's balanced accuracies, and (H,) `CalibrationParameters.trait_shifts`."""
    held_out = _build_validation_sets(data, predictions, SplitKind.HELD_OUT)
    left_out = _build_validation_sets(data, predictions, SplitKind.LEFT_OUT)
    shifts = [each.estimate_shift() for each in left_out]
    accuracies = {
        trait: TraitAccuracy(held_out=known.compute_accuracy(), left_out=unseen.compute_accuracy(shift))
        for trait, known, unseen, shift in zip(
            data.label_schema.traits, held_out, left_out, shifts, strict=True
        )
    }
    return accuracies, torch.from_numpy(np.concatenate([[], *shifts]))


def _build_validation_sets(
    data: TrainingData, predictions: CrossValidationOutputs, kind: SplitKind
) -> list[_TraitValidationSet]:
    training_set, sets = data.training_set, []
    weights = training_set.compute_sample_weights()
    blocks = (
        predictions.head_outputs.trait.split(list(training_set.widths), dim=1) if training_set.widths else ()
    )
    for logits, targets in zip(blocks, training_set.split_trait_targets(), strict=True):
        rows = (predictions.split_kind == kind) & logits.any(1)  # all 0 if the fold lacked a value
        indices = predictions.image_index[rows]
        allowed = targets[indices]
        informative = allowed & ~allowed.all(1, keepdim=True)
        class_count = min(len(training_set.label[indices][mask].unique()) for mask in informative.T)
        balanced = compute_balanced_weights(weights[indices], allowed).numpy()
        sets.append(
            _TraitValidationSet(logits[rows].numpy(), allowed.double().numpy(), balanced, class_count)
        )
    return sets
