"""Finds class labels that are probably wrong, so that the heads do not memorize them.

A label is suspect if two classifiers agree on another class:

- a class head that saw none of the image's sample group, by the criterion of confident learning (Northcutt
  et al., 2021): the other class has the highest probability, and at least its mean on its own images;
- the majority of the image's nearest neighbours (Wilson, 1972).
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from hybrid.training.cross_validation import IMAGE_FOLD_COUNT, assign_folds
from hybrid.training.heads import TrainingSet
from hybrid.training.logistic import minimize_objective

NEIGHBOUR_COUNT = 10
_BLOCK_SIZE = 512


def find_label_issues(training_set: TrainingSet) -> Tensor:
    """Returns (N,) the class that each image probably shows in place of its label, or -1."""
    labels, class_count = training_set.label, training_set.classes.shape[1]
    probabilities = _predict_out_of_fold(training_set)
    own = probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    is_validated = (labels >= 0) & (own > 0)  # 0 if the fold's head lacked the class
    members = one_hot(labels[is_validated], class_count).double()
    self_confidence = (own[is_validated] @ members / members.sum(0)).nan_to_num(1)
    top_probability, top_class = probabilities.max(1)
    is_candidate = is_validated & (top_class != labels) & (top_probability >= self_confidence[top_class])

    suggested = torch.full_like(labels, -1)
    unit = normalize(normalize(training_set.features) - training_set.compute_center())
    # A small class would be outvoted on its own images.
    is_candidate &= members.sum(0)[labels] > NEIGHBOUR_COUNT
    for block in is_candidate.nonzero()[:, 0].split(_BLOCK_SIZE):
        # The image's own burst votes too. Otherwise a scene that occurs once would be suspect as a whole.
        cosines = (unit[block] @ unit.T).scatter(1, block[:, None], -torch.inf)
        votes = labels[cosines.topk(min(NEIGHBOUR_COUNT, len(labels))).indices]
        has_majority = (votes == top_class[block, None]).double().mean(1) > 0.5
        is_outlier = (votes == labels[block, None]).sum(1) <= 1
        suggested[block] = top_class[block].where(has_majority & is_outlier, -1)
    return suggested


def _predict_out_of_fold(training_set: TrainingSet) -> Tensor:
    """Returns (N, F) class probabilities."""
    folds = torch.from_numpy(
        assign_folds(training_set.sample_group.numpy(), training_set.label.numpy(), IMAGE_FOLD_COUNT)
    )
    probabilities = torch.zeros(training_set.classes.shape, dtype=torch.float64)
    for fold in folds.unique():
        is_train = folds != fold
        classes = training_set.label[is_train & (training_set.label >= 0)].unique()
        if len(classes) > 1:
            subset, rows = training_set.select_subset(is_train), (~is_train).nonzero()
            weight, bias = minimize_objective(subset.make_class_objective())
            logits = (normalize(training_set.features[~is_train]) - subset.compute_center()) @ weight + bias
            probabilities[rows, classes] = logits.softmax(1)
    return probabilities
