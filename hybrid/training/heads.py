"""Fits the heads to a set of labelled features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hybrid.perception.ood import compute_pairwise_cosine
from hybrid.perception.parameters import HeadParameters
from hybrid.training.logistic import LogisticObjective, minimize_objective

_SHRINKAGE = 0.2  # of the covariance towards a sphere; it also allows fewer images than features
_NORM_QUANTILE = 0.9
_RIDGE_PENALTY, _COSINE_STD_OFFSET = 1.0, 0.02


@dataclass(frozen=True)
class TrainingSet:
    """The features and set-valued targets of N images."""

    features: Tensor  # (N, D)
    label: Tensor  # (N,) the fitted class, or -1 where the label names none
    sample_group: Tensor  # (N,) equal for images that are not independent
    classes: Tensor  # (N, F) the classes that the label allows
    traits: Tensor  # (N, H) the trait values that it allows
    widths: Sequence[int]  # (T,) how many values each trait has

    def select_subset(self, mask: Tensor) -> Self:
        """Returns the images in `mask`, with only the classes that occur among them."""
        label = self.label[mask]
        class_indices = label[label >= 0].unique()
        return replace(
            self,
            features=self.features[mask],
            label=torch.searchsorted(class_indices, label).where(label >= 0, -1),
            sample_group=self.sample_group[mask],
            classes=self.classes[mask][:, class_indices],
            traits=self.traits[mask],
        )

    def compute_cluster_ids(self) -> Tensor:
        """(N,) equal for images of one group and one label."""
        pairs = self.sample_group * (self.classes.shape[1] + 1) + self.label
        return torch.searchsorted(pairs.unique(), pairs)

    def compute_sample_weights(self) -> Tensor:
        """Returns (N,) weights: each class sums to 1, and a cluster of n images counts as √n."""
        clusters = self.compute_cluster_ids()
        weights = clusters.bincount()[clusters].double().rsqrt()
        totals = (self.label + 1).bincount(weights)
        # A vague label counts no more than one image of the average class.
        totals[0] = totals[0].maximum(totals[1:].mean())
        return weights / totals[self.label + 1]

    def compute_center(self) -> Tensor:
        weights = self.compute_sample_weights()
        return weights @ normalize(self.features) / weights.sum()

    def make_class_objective(self) -> LogisticObjective:
        weights = self.compute_sample_weights() * self.classes.any(1)
        centred = normalize(self.features) - self.compute_center()
        return LogisticObjective(
            centred, self.classes, (weights / weights.sum())[:, None], [self.classes.shape[1]]
        )

    def make_trait_objective(self) -> LogisticObjective:
        weights = self.compute_sample_weights()
        columns = [compute_balanced_weights(weights, allowed) for allowed in self.split_trait_targets()]
        by_head = torch.stack(columns, dim=1) if columns else self.traits.double()
        return LogisticObjective(
            normalize(self.features) - self.compute_center(), self.traits, by_head, self.widths
        )

    def split_trait_targets(self) -> Sequence[Tensor]:
        return self.traits.split(list(self.widths), dim=1) if self.widths else ()


def compute_balanced_weights(weights: Tensor, allowed: Tensor) -> Tensor:
    """(N,) weights under which each of a trait's values is equally common, so that outputs are likelihoods.

    All are 0 unless the labels show every value.
    """
    fractions = allowed / allowed.sum(1, keepdim=True).clamp(min=1).double() * ~allowed.all(1, keepdim=True)
    totals = weights @ fractions
    if (totals == 0).any():
        return torch.zeros_like(weights)
    return weights * (fractions @ (1 / totals)) / len(totals)


def train_heads(training_set: TrainingSet, corruption_weight: Tensor) -> HeadParameters[Tensor]:
    """Fits the class and trait heads, and the class statistics of the OOD score.

    `corruption_weight` is copied into the result: it is the one head that is not trained on labels.
    """
    objective = training_set.make_class_objective()
    class_weight, class_bias = minimize_objective(objective)
    trait_weight, trait_bias = minimize_objective(training_set.make_trait_objective())

    has_class, center = training_set.label >= 0, training_set.compute_center()
    centred, labels = objective.features[has_class], training_set.label[has_class]
    weights, groups = training_set.compute_sample_weights()[has_class], training_set.sample_group[has_class]
    class_means = (torch.nn.functional.one_hot(labels).T * weights) @ centred
    whitening = _compute_whitening(centred - class_means[labels])
    whitened, masks = centred @ whitening, [labels == index for index in range(len(class_means))]
    return HeadParameters(
        center=center,
        class_weight=class_weight,
        class_bias=class_bias,
        trait_weight=trait_weight,
        trait_bias=trait_bias,
        class_means=class_means,
        whitening=whitening,
        median_projection=torch.stack(
            [_compute_median_projection(whitened[mask], weights[mask], groups[mask]) for mask in masks]
        ),
        pairwise_cosine=compute_pairwise_cosine(class_means + center, labels.bincount(weights.square())),
        max_log_norm=training_set.features[has_class].norm(dim=1).log().quantile(_NORM_QUANTILE),
        corruption_weight=corruption_weight,
        ridge_penalty=center.new_tensor(_RIDGE_PENALTY),
        cosine_std_offset=center.new_tensor(_COSINE_STD_OFFSET),
    )


def _compute_whitening(residuals: Tensor) -> Tensor:
    """Returns W with W W' = (S + _SHRINKAGE * mean(diag S) * I)^-1, for the covariance S of `residuals`."""
    covariance = residuals.T @ residuals / len(residuals)
    ridge = _SHRINKAGE * covariance.diagonal().mean() + 1e-8
    identity = torch.eye(len(covariance), dtype=covariance.dtype)
    factor = torch.linalg.cholesky(covariance + ridge * identity)
    inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return inverse.T


def _compute_median_projection(whitened: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Returns the median projection of a class's images, each on the mean of the other sample groups.

    On a mean that includes it, an image of a small class projects much further than a new image will.
    """
    weighted = whitened * weights[:, None]
    mean = weighted.sum(0)
    squared_norm: Tensor = mean.square().sum().clamp(min=1e-9)
    distinct, indices = groups.unique(return_inverse=True)
    if len(distinct) == 1:
        return squared_norm / 2
    other_means = mean - whitened.new_zeros(len(distinct), len(mean)).index_add(0, indices, weighted)
    other_means = other_means / (1 - indices.bincount(weights))[:, None]
    return torch.maximum((whitened * other_means[indices]).sum(1).median(), squared_norm / 4)
