"""Predictions by heads that were not trained on the image. All weights and thresholds are set on these."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybrid.arrays import Indices
from hybrid.errors import HybridError
from hybrid.perception.heads import Heads
from hybrid.perception.ood import MIN_VALIDATED_IMAGES, select_validated_rows
from hybrid.perception.parameters import HeadOutputs
from hybrid.pipeline.fitted import SplitKind
from hybrid.training.heads import TrainingSet, train_heads

IMAGE_FOLD_COUNT = 5
CLASS_FOLD_COUNT = 10
_TOO_FEW_IMAGES_MESSAGE = (
    "there are too few images to validate the model: at least two classes need two images each "
    "that are not copies of each other or from one burst"
)


@dataclass(frozen=True)
class Split:
    """The heads of one fold, and the images that they are validated on."""

    heads: Heads
    is_trained: Tensor  # (F,)
    indices: Tensor
    """Into the labelled images followed by the OOD samples."""

    def run_heads(self, features: Tensor) -> HeadOutputs[Tensor]:
        """Returns outputs with a column for every class, those that the fold lacks too."""
        outputs, columns = self.heads.compute_outputs(features), self.is_trained.nonzero()[:, 0]

        def expand_columns(values: Tensor, fill: float = 0) -> Tensor:
            return values.new_full((len(values), len(self.is_trained)), fill).index_copy(1, columns, values)

        return outputs._replace(
            logit=expand_columns(outputs.logit, -torch.inf),
            normalized_projection=expand_columns(outputs.normalized_projection),
            log_distance=expand_columns(outputs.log_distance),
            prototype_similarity=expand_columns(outputs.prototype_similarity),
            prototype_coefficients=expand_columns(outputs.prototype_coefficients),
        )


@dataclass(frozen=True)
class CrossValidationOutputs:
    """R predictions."""

    head_outputs: HeadOutputs[Tensor]
    split_kind: Tensor  # (R,)
    image_index: Tensor  # (R,) into the labelled images; -1 for an OOD sample
    splits: Sequence[Split] = ()
    """In the order of the rows."""

    def get_held_out_classes(self, class_indices: Tensor) -> Tensor:
        """Returns (R,) the class of each held-out row, from the images' (N,) classes; -1 for other rows."""
        return class_indices[self.image_index].where(self.split_kind == SplitKind.HELD_OUT, -1)


def run_cross_validation(
    training_set: TrainingSet,
    ood_features: Tensor,
    corruption_weight: Tensor,
    is_suspect: Tensor | None = None,
) -> CrossValidationOutputs:
    """Cross-validates over sample groups, and then over classes.

    Args:
        training_set: The N labelled images.
        ood_features: (S, D) of the user's OOD samples. Each is predicted by one fold.
        corruption_weight: The corruption head, which all folds share.
        is_suspect: (N,) the images that no head is trained on.

    Raises:
        HybridError: If too few images have a class that another fold also has.
    """
    features, image_count = torch.cat([training_set.features, ood_features]), len(training_set.label)
    splits, split_kinds = [], []
    for is_train, indices, kind in _generate_splits(training_set, len(ood_features)):
        is_train = is_train if is_suspect is None else is_train & ~is_suspect
        is_trained = torch.isin(torch.arange(training_set.classes.shape[1]), training_set.label[is_train])
        if is_trained.sum() >= 2 and (indices < image_count).any():
            heads = Heads(train_heads(training_set.select_subset(is_train), corruption_weight))
            splits.append(Split(heads, is_trained, indices))
            split_kinds.append(torch.where(indices < image_count, int(kind), int(SplitKind.OOD)))
    if not splits:
        raise HybridError(_TOO_FEW_IMAGES_MESSAGE)
    parts = [split.run_heads(features[split.indices]) for split in splits]
    indices = torch.cat([split.indices for split in splits])
    predictions = CrossValidationOutputs(
        HeadOutputs(*map(torch.cat, zip(*parts, strict=True))),
        torch.cat(split_kinds),
        indices.where(indices < image_count, -1),
        splits,
    )
    held_out_classes = predictions.get_held_out_classes(training_set.label)
    if len(select_validated_rows(predictions.head_outputs, held_out_classes)) < MIN_VALIDATED_IMAGES:
        raise HybridError(_TOO_FEW_IMAGES_MESSAGE)
    return predictions


def _generate_splits(training_set: TrainingSet, ood_count: int) -> Iterator[tuple[Tensor, Tensor, SplitKind]]:
    """Yields the training mask, the validation indices and the kind of each split."""
    labels = training_set.label
    folds = torch.from_numpy(
        assign_folds(training_set.sample_group.numpy(), labels.numpy(), IMAGE_FOLD_COUNT)
    )
    folds_with_ood = torch.cat([folds, torch.arange(ood_count) % IMAGE_FOLD_COUNT])
    for fold in range(IMAGE_FOLD_COUNT):
        yield folds != fold, (folds_with_ood == fold).nonzero()[:, 0], SplitKind.HELD_OUT
    # Classes are in taxonomy order, so no two siblings are left out at once. A fold of images is dropped
    # too, or these heads would have more data than the others.
    for fold in range(min(CLASS_FOLD_COUNT, training_set.classes.shape[1])):
        is_left_out = (labels >= 0) & (labels % CLASS_FOLD_COUNT == fold)
        yield (
            ~is_left_out & (folds != fold % IMAGE_FOLD_COUNT),
            is_left_out.nonzero()[:, 0],
            SplitKind.LEFT_OUT,
        )


def assign_folds(groups: Indices, labels: Indices, fold_count: int) -> Indices:
    """Returns (N,) folds by greedy stratified group k-fold: groups stay whole, and classes spread evenly."""
    fractions = np.zeros((groups.max() + 1, labels.max() + 2))
    np.add.at(fractions, (groups, labels), 1 / np.bincount(labels + 1)[labels + 1])
    totals, group_folds = np.zeros((fold_count, fractions.shape[1])), np.zeros(len(fractions), dtype=np.intp)
    for group in np.argsort(-fractions.max(axis=1), kind="stable"):
        group_folds[group] = np.argmin(totals @ fractions[group] + 1e-9 * totals.sum(axis=1))
        totals[group_folds[group]] += fractions[group]
    return group_folds[groups]
